//! Open Enclave's entry, exit and exception code, and the frames that it overwrites so that a
//! debugger sees one stack. Only exported names are used inside an enclave, which may be stripped.

use std::ops::Range;

use crate::addr::{ElfAddr, PAGE};
use crate::image::Image;
use crate::runtime::Corrections;
use crate::runtime::routine::{FRAMED, NO_CALLER, Routine, Stage, by_name, pushed};
use crate::unwind::{Correction, Register};

/// The distance from a TCS to the host's rbp in its first SSA frame, which a simulation fills in
/// too.
const HOST_RBP_AT: i32 = 2 * PAGE as i32 - 184 + 152;

/// The host's function needs only its rbp.
const AT_HOST: Option<Correction> = Some(Correction::AtHost(Register::RCX));

/// rbx is the TCS, and the record is the thread's data. The frame's own record will not do: where
/// the vDSO has an enclave entry, it is overwritten with one further out, to which no rsp is known.
const ENTERED: Option<Correction> = Some(Correction::Entered {
    record: (Register::RBP, -24),
    pc_at: 0xc0,
    sp: (Register::RBP, 16),
    rbp: (Register::RBX, HOST_RBP_AT),
});

/// The way to the host in a simulation. A real enclave's stack ends here.
const ENTER: &[Stage] = &[
    ("", AT_HOST),
    ("49 89 8b c0 00 00 00", AT_HOST), // mov [r11 + 0xc0], rcx
    ("41 51 48 89 e5", NO_CALLER),     // push r9; mov rbp, rsp
    ("4c 89 5d e8", ENTERED),          // mov [rbp - 24], r11
    ("48 8b 55 e8", NO_CALLER),        // mov rdx, [rbp - 24]
];

/// The stages of `oe_asm_exit`, which is called or jumped to.
const EXIT: &[Stage] = &[
    ("", NO_CALLER),
    ("49 8b ac 24 e0 0f 00 00", AT_HOST), // mov rbp, [r12 + 0xfe0]
];

/// The AEP of a host that enters without the vDSO, as EGo always does. It states a leaf's rules,
/// and runs in the frame of the function that entered.
const AEP: &[Stage] = &[("| 0f 01 d7", FRAMED)]; // enclu

/// The registers of an `oe_context_t` that follow its flags.
const CONTEXT: [Register; 8] = [
    Register::RAX,
    Register::RBX,
    Register::RCX,
    Register::RDX,
    Register::RBP,
    Register::RSP,
    Register::RDI,
    Register::RSI,
];

const fn context(base: Option<Register>) -> Correction {
    Correction::Context { base, offset: 8, low: CONTEXT }
}

const CONTINUE_EXECUTION: &[Stage] = &[
    ("", Some(context(Some(Register::RDI)))),
    ("48 8b 7f 38", NO_CALLER), // mov rdi, [rdi + 56]
];

const ROUTINES: [(&str, &[Stage]); 4] = [
    ("oe_enter", ENTER),
    // Only the thread's data has the interrupted rip yet.
    ("oe_exception_dispatcher", &[("", NO_CALLER)]),
    ("oe_continue_execution", CONTINUE_EXECUTION),
    // This ends an OCALL, and changes rsp and rbp one after the other.
    ("oe_longjmp", &[("", NO_CALLER)]),
];

/// These routines of musl have no rules and leave the stack alone. Their names are not exported.
const LIBC: [(&str, &[Stage]); 3] = [
    ("memset", &[("| 48 0f b6 c6", pushed(0))]), // movzx rax, sil
    ("memcpy", &[("| 48 89 f8 48 83 fa 08", pushed(0))]), // mov rax, rdi; cmp rdx, 8
    ("memmove", &[("| 48 89 f8 48 29 f0", pushed(0))]), // mov rax, rdi; sub rax, rsi
];

pub fn corrections(image: &Image) -> Corrections {
    // Few of these state a size, and their labels are symbols too.
    let named = |name| function_at(image, image.symbol(name)?.start);
    let after = |name| last_target(image, named(name)?);
    let routines = ROUTINES.map(|(name, stages)| (named(name), stages));
    let aep = named("OE_AEP").or_else(|| pointed_at(image, "OE_AEP_ADDRESS"));
    let routines = (routines.into_iter().chain([(after("oe_enter"), EXIT), (aep, AEP)]))
        .filter_map(|(code, stages)| Some(Routine::read(image, code?)?.corrections(stages)));
    let functions = [
        // The handlers' caller puts the interrupted rip and rbp in its frame, but no rsp.
        (after("oe_exception_dispatcher"), context(None)),
        // During an OCALL, this host function's frame leads into a debug enclave.
        (named("__oe_host_stack_bridge"), Correction::CopiedRecord),
    ];
    let functions =
        functions.into_iter().filter_map(|(range, correction)| Some((range?, correction)));
    let libc = if named("oe_enter").is_some() { by_name(image, &LIBC) } else { Vec::new() };
    let libc =
        libc.into_iter().filter(|(code, _)| image.rules.eh_frame.function_at(code.start).is_none());
    routines.flatten().chain(functions).chain(libc).collect()
}

/// The function that begins at `start`.
pub fn function_at(image: &Image, start: ElfAddr) -> Option<Range<ElfAddr>> {
    image.rules.eh_frame.function_at(start).filter(|function| function.start == start)
}

fn pointed_at(image: &Image, variable: &str) -> Option<Range<ElfAddr>> {
    let mut pointer = [0; 8];
    image.read(image.symbol(variable)?.start, &mut pointer)?;
    function_at(image, ElfAddr(u64::from_le_bytes(pointer)))
}

/// What `routine` calls or jumps to, before the endless loop that closes it.
fn last_target(image: &Image, routine: Range<ElfAddr>) -> Option<Range<ElfAddr>> {
    let mut code = [0; 7];
    image.read(ElfAddr(routine.end.0.checked_sub(7)?), &mut code)?;
    let [0xe8 | 0xe9, distance @ .., 0xeb, 0xfe] = code else { return None };
    let distance = i64::from(i32::from_le_bytes(distance)) - 2;
    function_at(image, ElfAddr(routine.end.0.checked_add_signed(distance)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::{Addr, Bias};
    use crate::memory::fake::FakeMemory;
    use crate::runtime::routine::fake::{assemble, caller, stored, value};
    use crate::unwind::{
        CodeRange, CutReason, EhFrame, FrameState, MappedRules, Pc, RecentFirst, Rules, StackEnd,
        UnwindMethod, Unwinder, WalkInput,
    };

    const ENCLAVE: &str = r"
        at _start; .cfi_startproc; .byte 0xe9; .long .Lenter - . - 4; end_function
        at oe_enter; .Lenter: function
            mov [r11 + 0xc0], rcx; push r9; mov rbp, rsp
        at half_framed; mov [rbp - 24], r11
        at in_main; mov rdx, [rbp - 24]
            .byte 0xe9; .long .Lexit - . - 4; jmp .; end_function
        .Lexit: function; at leaving; mov rbp, [r12 + 0xfe0]; at exiting; ud2; end_function

        at oe_exception_dispatcher; function; call .Lhandle; jmp .; end_function
        .Lhandle: function; push rbp; .cfi_def_cfa_offset 16; at handling; ud2; end_function
        at oe_continue_execution; function; mov rdi, [rdi + 56]; at returning; ret; end_function

        .type memset, @function; at memset; movzx rax, sil; at filling; ret; .size memset, . - memset
    ";

    const HOST: &str = r"
        at __oe_host_stack_bridge; function
            .cfi_def_cfa rbp, 16; .cfi_offset rbp, -16; nop; at bridging; ret; end_function
        at outer; function; .cfi_undefined rip; nop; at called; ret; end_function
        .Laep: .cfi_startproc; at resuming; enclu; ud2; end_function
        .data; at OE_AEP_ADDRESS; .quad .Laep
    ";

    /// The frames from `label` on, where rsp is 0x20_0000 and rbp lies four words above it.
    fn walk(
        image: &Image,
        label: &str,
        stack: [u64; 6],
        entry: Option<Addr>,
    ) -> (Vec<Pc>, StackEnd) {
        let mut memory = FakeMemory::default();
        memory.put_words(Addr(0x20_0000), &stack);
        if let Some(entry) = entry {
            let mut code = [0; 5];
            image.read(ElfAddr(entry.0), &mut code).unwrap();
            memory.put(entry, &code);
        }
        let loaded = MappedRules { rules: image.rules.clone(), bias: Bias::default() };
        let map = [CodeRange { range: Addr(0)..Addr(1 << 20), image: Some(loaded) }];
        let frame = FrameState::new(Pc::Interrupted(at(image, label)));
        let mut frame = frame.with(Register::RSP, 0x20_0000).with(Register::RBP, 0x20_0020);
        let (target, mut chain) = (
            WalkInput { map: &RecentFirst::new(&map), stack: &memory, code: &memory, entry },
            Vec::new(),
        );
        let end = Unwinder::new(UnwindMethod::Auto).walk(&mut frame, 0, &target, &mut chain);
        (chain.iter().map(|frame| frame.pc).collect(), end)
    }

    fn at(image: &Image, label: &str) -> Addr {
        Bias::default().apply(image.symbol(label).unwrap().start)
    }

    #[test]
    fn a_real_enclaves_stack_ends_where_its_entry_point_jumps_or_in_its_exit() {
        let image = assemble(ENCLAVE, false);
        for label in ["in_main", "exiting"] {
            let (chain, end) = walk(&image, label, [0; 6], Some(at(&image, "_start")));
            assert_eq!((chain.len(), end), (1, StackEnd::Whole), "{label}");
        }
    }

    #[test]
    fn a_simulated_entry_or_exit_leads_to_the_host() {
        let image = assemble(ENCLAVE, false);
        let in_place = [value(Register::RCX, 0), value(Register::RBP, 0)];
        assert_eq!(caller(&image, "oe_enter"), Ok(in_place));
        assert_eq!(caller(&image, "exiting"), Ok(in_place));
        assert_eq!(caller(&image, "leaving"), Err(StackEnd::Cut(CutReason::NoRules)));
        assert_eq!(caller(&image, "half_framed"), Err(StackEnd::Cut(CutReason::NoRules)));
        let rip = stored(stored(value(Register::RBP, -24)) + 0xc0);
        let rbp = stored(value(Register::RBX, 0x1fe0));
        assert_eq!(caller(&image, "in_main"), Ok([rip, rbp]));

        let other_layout = assemble(&ENCLAVE.replace("0xc0", "0xc8"), false);
        assert_eq!(caller(&other_layout, "in_main"), Err(StackEnd::Cut(CutReason::NoRules)));
    }

    /// A host without symbols has no correction, so an OCALL's walk arrives here.
    #[test]
    fn an_entry_does_not_lead_to_the_frame_of_a_vdso_that_has_returned() {
        let image = assemble(ENCLAVE, false);
        let (rbp, tcs, thread_data, host_rip) = (0x20_0020, 0x30_0000, 0x40_0000, 0x50_0010);
        let mut memory = FakeMemory::default();
        memory.put_words(Addr(rbp - 24), &[thread_data]);
        memory.put_words(Addr(thread_data + 0xc0), &[host_rip]);
        let mut vdso = Rules::new(EhFrame::default(), Vec::new(), ElfAddr(0));
        vdso.is_vdso = true;
        let map = [(0, image.rules.clone()), (0x50_0000, vdso.into())].map(|(start, rules)| {
            let image = Some(MappedRules { rules, bias: Bias::default() });
            CodeRange { range: Addr(start)..Addr(start + (1 << 20)), image }
        });
        let frame =
            FrameState::new(Pc::Interrupted(at(&image, "in_main"))).with(Register::RBX, tcs);
        let mut frame = frame.with(Register::RSP, rbp - 32).with(Register::RBP, rbp);
        let target =
            WalkInput { map: &RecentFirst::new(&map), stack: &memory, code: &memory, entry: None };
        let mut chain = Vec::new();
        let end = Unwinder::new(UnwindMethod::Auto).walk(&mut frame, 0, &target, &mut chain);
        assert_eq!((chain.len(), end), (1, StackEnd::Cut(CutReason::NoRules)));
    }

    #[test]
    fn a_handler_leads_to_the_interrupted_code() {
        let image = assemble(ENCLAVE, false);
        let context =
            |base, offset: i64| Ok([0x88, 0x28].map(|field| stored(value(base, offset + field))));
        assert_eq!(caller(&image, "handling"), context(Register::RSP, 16));
        assert_eq!(caller(&image, "oe_continue_execution"), context(Register::RDI, 0));
        for label in ["oe_exception_dispatcher", "returning"] {
            assert_eq!(caller(&image, label), Err(StackEnd::Cut(CutReason::NoRules)), "{label}");
        }
    }

    #[test]
    fn musls_memset_has_a_caller_when_it_is_called_through_a_pointer() {
        let expected = [stored(value(Register::RSP, 0)), value(Register::RBP, 0)];
        assert_eq!(caller(&assemble(ENCLAVE, false), "filling"), Ok(expected));
    }

    #[test]
    fn the_aep_of_a_direct_entry_is_in_the_frame_that_entered() {
        let expected = [8, 0].map(|offset| stored(value(Register::RBP, offset)));
        assert_eq!(caller(&assemble(HOST, false), "resuming"), Ok(expected));
    }

    #[test]
    fn an_ocall_leads_to_the_hosts_frames_and_not_into_the_enclave() {
        let image = assemble(HOST, false);
        let [called, outer] = ["called", "outer"].map(|label| at(&image, label).0);
        let (rbp, enclave_rbp, enclave_rip) = (0x20_0100, 0x7000_8000, 0x7000_1000);
        for stack in [
            [0, 0, 0, 0, rbp, called],
            [0, 0, rbp, called, rbp, enclave_rip],
            [rbp, called, rbp, outer, enclave_rbp, enclave_rip],
        ] {
            let (chain, end) = walk(&image, "bridging", stack, None);
            assert_eq!((&chain[1..], end), (&[Pc::Return(Addr(called))][..], StackEnd::Whole));
        }
        let (chain, end) = walk(&image, "bridging", [0, called, 0, 0, rbp, enclave_rip], None);
        assert_eq!((chain.len(), end), (1, StackEnd::Cut(CutReason::BadReturnAddress)));
    }
}
