use super::*;
use crate::runtime::assemble;
use crate::unwind::frame::Register;
use crate::unwind::rule::{Cfa, Recovery};

/// Code that begins at an address.
struct Bytes(ElfAddr, Vec<u8>);

impl ImageCode for Bytes {
    fn read_code(&self, at: ElfAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.1.get(at.above(self.0)? as usize..)?.get(..into.len())?);
        Some(())
    }

    fn code_ranges(&self) -> Vec<Range<ElfAddr>> {
        Vec::from_iter([self.0..self.0.plus(self.1.len() as u64)])
    }
}

impl Bytes {
    /// If it `is_named`, it is one function with a symbol.
    fn derived(&self, is_named: bool) -> Pieces {
        let ranges = self.code_ranges().into_iter().filter(|_| is_named);
        let functions = ranges.map(|range| PlainFunction { range, framed_from: None });
        let pieces = Pieces::new(&Vec::from_iter(functions));
        pieces.derive(self.0, &EhFrame::default(), self);
        pieces
    }
}

/// Such as `rsp+16 rbx@-16`. A register that is in place is left out, and a lost one has a `?`.
fn describe(rule: &Rule) -> String {
    let name =
        |register: Register| ["rax", "rdx", "rcx", "rbx", "", "", "rbp", "rsp"][register.index()];
    let mut text = match (rule.cfa, rule.return_address) {
        (_, Recovery::Undefined) => return "root".into(),
        (_, Recovery::InRegister(register)) => format!("in {}", name(register)),
        (Cfa::Offset(base, size), _) => format!("{}+{size}", name(base)),
        _ => panic!("{rule:?}"),
    };
    for register in [Register::RBX, Register::RBP] {
        match rule.registers[register.index()] {
            Recovery::SavedAtOffset(slot) => text += &format!(" {}@{slot}", name(register)),
            Recovery::Undefined => text += &format!(" {}?", name(register)),
            _ => {}
        }
    }
    text
}

/// Each line has instructions, and may have a `|` and the rule before the first of them.
#[track_caller]
fn expect(is_named: bool, listing: &str) {
    let lines =
        Vec::from_iter(listing.lines().map(|line| line.split_once('|').unwrap_or((line, ""))));
    let labelled = lines.iter().zip(0..).map(|((code, _), n)| format!("at line{n}; {code}\n"));
    let image = assemble(&(String::from_iter(labelled) + ".fill 16, 1, 0xcc; at end"), true);
    let address = |label: &str| image.symbol(label).unwrap().start;
    let start = address("line0");
    let code = Bytes(start, image.bytes(start, address("end").0 - start.0).unwrap());
    let pieces = code.derived(is_named);
    for ((code, expected), n) in lines.iter().zip(0..).filter(|((_, rule), _)| !rule.is_empty()) {
        let at = address(&format!("line{n}"));
        let Derived::Rules(rules) = pieces.at(at) else { panic!("{code} is in no piece") };
        assert_eq!(rules.rule_at(at).map_or("none".into(), describe), expected.trim(), "{code}");
    }
}

#[test]
fn a_kernel_that_realigns_its_stack_is_followed_through_rbx() {
    let listing = "
        sub rsp, 96                     | rsp+8
        mov [rsp], rbx                  | rsp+104
        mov rbx, rsp                    | rsp+104 rbx@-104
        and rsp, -64                    | rsp+104 rbx@-104
        1: vfmadd231pd ymm0, ymm1, ymm2 | rbx+104 rbx@-104
        jne 1b                          | rbx+104 rbx@-104
        mov rsp, rbx                    | rbx+104 rbx@-104
        mov rbx, [rsp]                  | rsp+104 rbx@-104
        add rsp, 96                     | rsp+104
        ret                             | rsp+8";
    expect(true, listing);
}

#[test]
fn a_register_is_found_only_if_it_was_saved() {
    expect(true, "push rbx; xor ebx, ebx \n pop rbx; ret | rsp+16 rbx@-16");
    expect(true, "xor ebx, ebx \n ret | rsp+8 rbx?");
    expect(true, "push rbx; add rsp, 8; sub rsp, 24 \n add rsp, 24; ret | rsp+32");
}

#[test]
fn hardening_against_speculation_leaves_the_stack_where_it_is() {
    expect(true, "push rbx; or rsp, rsi \n pop rbx; ret | rsp+16 rbx@-16");
    expect(true, "push rbx; or rsp, 8 | none \n pop rbx; ret | none");
}

#[test]
fn code_that_does_not_behave_like_a_function_gets_no_rules() {
    let label_inside_a_frame = "xor ebx, ebx | none \n pop rbx | none \n ret | none";
    let never_returns = "push rbx | none \n jmp rax | none \n ret | none";
    let paths_disagree = "jz 1f | none \n push rbx | none \n 1: ret | none";
    let switches_stacks = "xor ebx, ebx | none \n mov rsp, rdi | none \n ret | none";
    let cold_part = "mov edi, 1 | none \n call rax | none \n jmp .-1000 | none";
    for code in [label_inside_a_frame, never_returns, paths_disagree, switches_stacks, cold_part] {
        expect(true, code);
    }
}

#[test]
fn the_cases_of_a_switch_have_the_frame_of_its_jump() {
    let listing = "
        push rbx; cmp edi, 3; ja 1f; jmp [rax + 8 * rdi]
        xor ebx, ebx; jmp 1f        | rsp+16 rbx@-16
        call rax; ud2               | rsp+16 rbx@-16
        pop rbx; ret                | rsp+16 rbx@-16
        1: pop rbx; ret             | rsp+16 rbx@-16";
    expect(true, listing);
    expect(false, listing);
}

#[test]
fn functions_without_symbols_are_told_apart() {
    let listing = "
        push rbx; cmp edi, 3; ja 1f; jmp rax
        1: call 9f; pop rbx; ret; nop   | rsp+16 rbx@-16
        sub rsp, 24                     | rsp+8
        call 8f                         | rsp+32
        push rbp                        | rsp+8
        2: call rax; jmp 2b             | rsp+16 rbp@-16
        jmp rdx                         | rsp+8
        8: push rax; call 9f            | rsp+8
        hlt                             | rsp+16
        9: ret                          | rsp+8";
    expect(false, listing);
}

#[test]
fn clearing_rbp_without_a_copy_begins_a_stack() {
    let clone = "
        syscall; test eax, eax; jnz 1f  | rsp+8
        xor ebp, ebp; pop rdi
        call r9; hlt                    | root
        1: ret                          | rsp+8";
    expect(true, clone);
    expect(false, "xor rbp, rbp; and rsp, -16 \n call 1f | root \n 1: jmp rax | rsp+8");
    expect(true, "push rbp; xor ebp, ebp \n call rax; pop rbp; ret | rsp+16 rbp@-16");
    expect(true, "xor ebp, ebp \n ret | none");
}

#[test]
fn a_builtin_may_set_up_its_frame_late_and_drop_its_arguments() {
    let listing = "
        .fill 80, 1, 0x90; jz 1f    | rsp+8
        push rbp                    | rsp+8
        mov rbp, rsp                | rsp+16 rbp@-16
        2: push rax; dec rcx; jnz 2b| rbp+16 rbp@-16
        call rcx                    | rbp+16 rbp@-16
        leave                       | rbp+16 rbp@-16
        pop rcx                     | rsp+8
        add rsp, rdx                | in rcx
        push rcx                    | in rcx
        ret                         | rsp+8
        1: push rdx; push [rsp + 8] | rsp+8
        mov [rsp + 16], rax; jmp rcx| rsp+8";
    expect(true, listing);
}

#[test]
fn a_builtin_may_set_up_or_leave_the_frame_of_its_caller() {
    let prologue = "
        pop rcx; push rbp           | rsp+8
        mov rbp, rsp                | in rcx
        push rsi; push rcx          | in rcx
        ret                         | rsp+8";
    expect(true, prologue);
    let epilogue = "
        push rax; call rdx          | rbp+16 rbx? rbp@-16
        mov rsp, rbp; pop rbp
        ret                         | rsp+8 rbx?";
    expect(true, epilogue);
}

#[test]
fn any_bytes_give_ordered_rules_within_the_code() {
    let mut random = fastrand::Rng::with_seed(8);
    let mut with_rules = 0;
    for _ in 0..3000 {
        let mut bytes: Vec<_> = (0..random.usize(..24)).map(|_| random.u8(..)).collect();
        bytes.extend([0xc3; 16]);
        let code = Bytes(ElfAddr([0, u64::MAX - 30][random.usize(..2)]), bytes);
        let pieces = code.derived(random.bool());
        for Piece { range, rules } in pieces.named.iter().chain(pieces.unnamed.get().unwrap()) {
            let rows = rules.get().unwrap().rows.iter();
            let edges = rows.clone().flat_map(|(row, _)| [row.start, row.end]);
            assert!([range.start].into_iter().chain(edges).chain([range.end]).is_sorted());
            with_rules += usize::from(rows.len() > 0);
        }
    }
    assert!(with_rules > 100, "{with_rules}");
}
