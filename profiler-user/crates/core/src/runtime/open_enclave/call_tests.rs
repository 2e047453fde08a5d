//! Sites, names and suspended threads, in files that are shaped like Open Enclave's.

use super::{OpenEnclave, Runtime};
use crate::addr::Addr;
use crate::memory::fake::FakeMemory;
use crate::runtime::boundary::{BoundarySites, CallKind, HostFrame, INDIRECT, Role};
use crate::runtime::edl::VDSO_ENTRY;
use crate::runtime::edl::tests::{Mapped, add_vdso, linked, named};
use crate::runtime::fake::FakeHost;
use crate::unwind::{Pc, Register};

const BASE: u64 = 0x7000_0000;
const TCS: Addr = Addr(BASE + 0x8000);
const DEVICE: &str = "70000000-71000000 r-xs 0 00:05 9 /dev/sgx_enclave";
const SHARED: &str = "72000000-73000000 r-xs 0 00:01 9 /dev/zero (deleted)";

const LIBRARY: &str = r#"
    function
        pushfq; at enters; enclu; at leaves; popfq
        mov r8, [rbx + 72]; at jumps; jmp r8; at comes_back; popfq
        enclu; ud2
    end_function
    .cfi_startproc; at resumes; enclu; ud2; end_function
    routine oe_handle_call_host_function, "place serves; call rax; ret"
    routine _switchless_ocall_worker, "place works; call oe_handle_call_host_function; ret"
    routine oe_switchless_call_enclave_function, "ret"
    routine HandleThreadWait, "ret"
    object oe_enclave_list_head, 0
    .section .rodata; .asciz "__vdso_sgx_enter_enclave"
"#;

fn untrusted(edl: &str) -> String {
    format!(
        r#"
        .globl {edl}_print; routine {edl}_print, "ret"
        routine ocall_{edl}_print, "ret"
        object _{edl}_ocall_function_table, ocall_{edl}_print, 0
        .section .rodata; {edl}_name: .asciz "{edl}_seal"
        object _{edl}_ecall_info_table, {edl}_name
        "#
    )
}

fn process(source: &str, symbols: bool, maps: &[&str]) -> (FakeHost, Mapped) {
    let mut host = FakeHost { arguments: vec!["/app/host"], ..FakeHost::default() };
    let image = linked(&[LIBRARY, source].concat(), symbols);
    let program = Mapped::new(&mut host, "/app/host", 0x100_0000, image);
    host.maps.extend(maps.iter().map(|line| line.to_string()));
    (host, program)
}

fn boundary_sites(host: &FakeHost) -> BoundarySites {
    host.inspect().unwrap().module().unwrap().boundary_sites(&host.host()).unwrap()
}

#[test]
fn a_stripped_host_is_watched_where_it_enters() {
    let direct = [("enters", Role::Enter), ("leaves", Role::Exit), ("resumes", Role::Resume)];
    let simulated = [("jumps", Role::Enter), ("comes_back", Role::Exit)];
    for (maps, offered, argument, uses_vdso, own) in [
        (&[DEVICE][..], VDSO_ENTRY, "", true, &[][..]),
        (&[DEVICE], "", "", false, &direct),
        (&[DEVICE], VDSO_ENTRY, "ego-enclave:server", false, &direct),
        (&[SHARED], VDSO_ENTRY, "", false, &simulated),
        (&[DEVICE, SHARED], VDSO_ENTRY, "", true, &simulated),
        (&[DEVICE, SHARED], "", "", false, &direct),
    ] {
        let (mut host, program) = process("", false, maps);
        host.arguments.push(argument);
        add_vdso(&mut host, offered);
        let own: Vec<_> = own.iter().map(|(label, role)| (program.at(label), *role)).collect();
        assert_eq!(
            (boundary_sites(&host).uses_vdso, boundary_sites(&host).own),
            (uses_vdso, own),
            "{maps:?}"
        );
    }
}

#[test]
fn the_librarys_own_choice_of_entry_holds() {
    let (mut host, _) = process("object oe_sgx_is_vdso_enabled, 0", true, &[DEVICE]);
    add_vdso(&mut host, VDSO_ENTRY);
    assert_eq!((boundary_sites(&host).uses_vdso, boundary_sites(&host).own.len()), (false, 3));
}

#[test]
fn too_many_entries_give_a_reason_and_no_partial_count() {
    let sites = boundary_sites(&process(".text; pushfq; enclu; popfq", false, &[DEVICE]).0);
    assert!(sites.own.is_empty() && sites.no_ecalls.is_some() && sites.no_ocalls.is_some());
}

#[test]
fn a_sole_edl_has_names_before_its_enclave_is_built() {
    let (host, program) = process(&untrusted("a"), true, &[DEVICE]);
    let names = OpenEnclave.call_names(&host.host());
    assert_eq!(named(&names, None, CallKind::Ecall), [(INDIRECT, "a_seal")]);
    assert_eq!(named(&names, None, CallKind::Ocall), [(INDIRECT, "a_print")]);
    let handler = |number| names[0].calls[&(CallKind::Ocall, number)].handler.unwrap();
    assert_eq!(
        [INDIRECT, 0x8002].map(handler),
        ["a_print", "HandleThreadWait"].map(|label| program.at(label))
    );

    let begins: Vec<_> =
        boundary_sites(&host).switchless.iter().map(|sites| sites.begins).collect();
    assert_eq!(
        begins,
        ["works", "oe_switchless_call_enclave_function"].map(|label| program.at(label))
    );
    assert_eq!(named(&names, None, CallKind::SwitchlessOcall)[0], (0, "a_print"));
    assert_eq!(
        named(&names, None, CallKind::SwitchlessEcall),
        [(program.at("a_name").0, "a_seal")]
    );
}

/// Lists one enclave, in a list that has no end.
fn add_instance(host: &mut FakeHost, program: &Mapped, table: u64) {
    let (entry, instance, path) = (0x50_0000, 0x50_0100, 0x50_0080);
    host.memory.put_words(program.at("oe_enclave_list_head"), &[entry]);
    host.memory.put_words(Addr(entry), &[entry, 0, instance]);
    host.memory.put(Addr(path), b"/app/enclave");
    host.memory.put_words(Addr(instance), &[0x20dc_9846_3a5a_d8b8, path, 0, BASE, 1 << 24, TCS.0]);
    host.memory.put_words(Addr(instance + 0x900), &[table]);
}

#[test]
fn of_two_edls_an_enclave_has_that_whose_table_it_was_given() {
    let (mut host, program) = process(&(untrusted("a") + &untrusted("b")), true, &[DEVICE]);
    add_instance(&mut host, &program, program.at("_b_ocall_function_table").0);
    let names = OpenEnclave.call_names(&host.host());
    assert_eq!(named(&names, Some(TCS), CallKind::Ecall), [(INDIRECT, "b_seal")]);
    assert_eq!(named(&names, Some(TCS), CallKind::Ocall), [(INDIRECT, "b_print")]);
    assert_eq!(named(&names, None, CallKind::Ocall), []);

    assert_eq!(boundary_sites(&host).switchless[0].begins, program.at("serves"));
    let bridges = ["a_print", "b_print"].map(|name| (program.at(&format!("ocall_{name}")).0, name));
    assert_eq!(named(&names, None, CallKind::SwitchlessOcall), bridges);
}

#[test]
fn a_production_enclaves_file_has_names_too() {
    let (mut host, program) = process("", true, &[DEVICE]);
    add_instance(&mut host, &program, 0);
    let trusted = r#"
        .file "a_t.c"
        routine ecall_seal, "ret"
        object oe_ecalls_table, ecall_seal
        routine oe_call_host_function, "ret"
        routine print, "mov edi, 7; call oe_call_host_function"
    "#;
    host.images.insert("/app/enclave", linked(trusted, true).into());
    let names = OpenEnclave.call_names(&host.host());
    assert_eq!(named(&names, Some(TCS), CallKind::Ecall), [(INDIRECT, "seal")]);
    assert_eq!(named(&names, Some(TCS), CallKind::Ocall), [(INDIRECT + 7, "print")]);
}

#[test]
fn only_a_thread_that_has_left_for_an_ocall_is_suspended() {
    let (data, buffer) = (Addr(BASE + 0xc000), BASE + 0x6000);
    let thread = |depth: u64, states: [u64; 2], cssa: u64| {
        let mut memory = FakeMemory::default();
        memory.put_words(TCS, &[0, 0, 0x9000, 2 << 32 | cssa, 0x100, 0, 0xc000, 0xc000]);
        memory.put_words(data.plus(168), &[0xc90a_fe90_6c5d_19a3, depth]);
        memory.put_words(data.plus(240), &[buffer]);
        memory.put_words(data.plus(296), &states);
        memory.put_words(Addr(buffer), &[1, 2, 0x1234, 3, 12, 13, 14, 15]);
        memory.put_words(TCS.minus(4096 + 16), &[0x5000, 0]);
        memory
    };
    let memory = thread(1, [5, 0], 0);
    let mut found = OpenEnclave.suspended(TCS, &memory).unwrap();
    assert_eq!(found.entered_from, HostFrame::Holding(Addr(0x5040)));
    assert_eq!((found.frame.pc, found.entry), (Pc::Return(Addr(0x1234)), Addr(BASE + 0x100)));
    let registers = [Register::RSP, Register::RBP, Register::RBX, Register::R15];
    assert_eq!(
        registers.map(|register| found.frame.value(register, &memory).unwrap()),
        [1, 2, 3, 15]
    );

    for (why, depth, states, cssa, is_suspended) in [
        ("it has returned", 0, [5, 0], 0, false),
        ("it runs", 1, [2, 0], 0, false),
        ("a handler has made the OCALL", 1, [4, 0], 0, true),
        ("a handler was interrupted", 1, [4, 0], 1, false),
        ("the OCALL follows an emulated CPUID", 1, [2, 3], 0, true),
    ] {
        let found = OpenEnclave.suspended(TCS, &thread(depth, states, cssa));
        assert_eq!(found.is_some(), is_suspended, "{why}");
    }
}
