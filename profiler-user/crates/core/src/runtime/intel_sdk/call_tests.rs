//! Sites, names and suspended threads, in files that are shaped like the SDK's.

use super::sites::switchless_number;
use super::tests::{BASE, with_enclave};
use super::{IntelSdk, Runtime};
use crate::addr::Addr;
use crate::memory::fake::FakeMemory;
use crate::runtime::boundary::{CallKind, HostFrame, Operand, Role};
use crate::runtime::edl::VDSO_ENTRY;
use crate::runtime::edl::tests::{Mapped, add_vdso, linked, named};
use crate::runtime::fake::FakeHost;
use crate::unwind::{Pc, Register};

const URTS: &str = "/lib/libsgx_urts.so.2";
const ENCLAVE: &str = "/app/enclave.so";
const TABLE_AT: Addr = Addr(0x50_1000 + 96);
const TCS: Addr = Addr(BASE.0 + 0x8000);

/// A stripped uRTS, whose ENCLU is `enclu`.
pub fn urts(host: &mut FakeHost, path: &'static str, enclu: &str, text: &str) -> Mapped {
    let source = format!(
        r#"
        mov rax, 2
        function; lea rcx, [rip + 1f]; mov rax, 2; at enters; {enclu}; at leaves; ret; end_function
        1: at resumes; {enclu}; ud2
        2: function; at ecall_ends; ret; end_function
        .globl sgx_ecall_switchless; routine sgx_ecall_switchless, "mov r8d, 1; jmp 2b"
        .fill 80, 1, 0xcc
        .section .rodata; .asciz "{text}"
        "#
    );
    Mapped::new(host, path, 0x100_0000, linked(&source, false))
}

pub fn own_sites(urts: &Mapped) -> Vec<(Addr, Role)> {
    let sites = [("enters", Role::Enter), ("leaves", Role::Exit), ("resumes", Role::Resume)];
    sites.map(|(label, role)| (urts.at(label), role)).into()
}

#[test]
fn the_vdso_is_used_only_by_a_real_urts_that_knows_it_and_finds_it() {
    for (path, enclu, known, offered, uses_vdso) in [
        (URTS, "enclu", VDSO_ENTRY, VDSO_ENTRY, true),
        (URTS, "enclu", VDSO_ENTRY, "__vdso_time", false),
        (URTS, "enclu", "", VDSO_ENTRY, false),
        ("/lib/libsgx_urts_sim.so", "cmp rax, 4; push rdi; call .", VDSO_ENTRY, VDSO_ENTRY, false),
    ] {
        let mut host = FakeHost::default();
        let urts = urts(&mut host, path, enclu, known);
        add_vdso(&mut host, offered);
        let sites = host.inspect().unwrap().module().unwrap().boundary_sites(&host.host()).unwrap();
        let own = if uses_vdso { Vec::new() } else { own_sites(&urts) };
        assert_eq!((sites.uses_vdso, sites.own, sites.switchless), (uses_vdso, own, Vec::new()));
    }
}

#[test]
fn switchless_calls_get_probes_where_the_library_is_linked() {
    let mut host = FakeHost::default();
    let urts = urts(&mut host, URTS, "enclu", "");
    let source = r#"
        routine start, "call sgx_set_switchless_itf@PLT; jmp sgx_ecall_switchless@PLT"
        routine process_switchless_call, "place serves; call rax; place served; ret"
    "#;
    let app = Mapped::new(&mut host, "/app/host", 0x200_0000, linked(source, true));
    let [ocalls, ecalls] = &IntelSdk.boundary_sites(&host.host()).unwrap().switchless[..] else {
        panic!()
    };
    assert_eq!((ocalls.begins, &ocalls.ends), (app.at("serves"), &vec![app.at("served")]));
    assert_eq!(ocalls.number, Operand::register(0));
    assert_eq!(ecalls.begins, urts.at("sgx_ecall_switchless"));
    assert_eq!(
        (ecalls.kind, &ecalls.ends),
        (CallKind::SwitchlessEcall, &vec![urts.at("ecall_ends")])
    );

    let handover = r#"routine sl_uswitchless_do_switchless_ecall, "ret""#;
    let source = [&untrusted("my_app", ""), source, handover].concat();
    host.maps.pop();
    let app = Mapped::new(&mut host, "/app/host", 0x200_0000, linked(&source, true));
    let ecalls = &IntelSdk.boundary_sites(&host.host()).unwrap().switchless[1];
    assert_eq!(ecalls.begins, app.at("sl_uswitchless_do_switchless_ecall"));
    let names = IntelSdk.call_names(&host.host());
    assert_eq!(named(&names, None, CallKind::SwitchlessEcall)[..2], ECALLS);
}

/// The host's side of an EDL with two ECALLs and two OCALLs, whose names end in `mark`.
fn untrusted(edl: &str, mark: &str) -> String {
    format!(
        r#"
        .file "{edl}_u.c"
        .globl print{mark}; routine print{mark}, "ret"
        routine {edl}_print{mark}, "ret"
        routine {edl}_wait{mark}, "ret"
        object ocall_table_{edl}, 2, {edl}_print{mark}, {edl}_wait{mark}
        routine seal{mark}, "lea rdx, [rip + ocall_table_{edl}]; xor esi, esi; jmp sgx_ecall@PLT"
        routine open{mark}, "mov esi, 1; lea rax, [rip + ocall_table_{edl}]; call sgx_ecall@PLT"
        "#
    )
}

const TRUSTED: &str = r#"
    .file "my_app_t.c"
    routine sgx_seal, "ret"
    routine sgx_open, "ret"
    object g_ecall_table, 2, sgx_seal, 0, sgx_open, 1
    routine sgx_ocall, "ret"
    routine print, "xor edi, edi; call sgx_ocall"
    routine wait, "mov edi, 1; call sgx_ocall"
    routine grow_heap, "mov edi, -6; call sgx_ocall"
"#;

const ECALLS: [(u64, &str); 2] = [(0, "seal"), (1, "open")];
const OCALLS: [(u64, &str); 2] = [(0, "print"), (1, "wait")];

fn with_host(source: &str, symbols: bool) -> (FakeHost, Mapped) {
    let mut host = with_enclave(URTS, ENCLAVE);
    let app = Mapped::new(&mut host, "/app/host", 0x200_0000, linked(source, symbols));
    (host, app)
}

#[test]
fn a_sole_edl_has_names_before_its_enclave_is_built() {
    let (mut host, app) = with_host(&untrusted("my_app", ""), true);
    host.maps.drain(..4);
    let names = IntelSdk.call_names(&host.host());
    assert_eq!(
        [CallKind::Ecall, CallKind::Ocall].map(|kind| named(&names, None, kind)),
        [ECALLS, OCALLS]
    );
    let callee = |kind, number| &names[0].calls[&(kind, number)];
    assert_eq!(callee(CallKind::Ocall, 0).handler, Some(app.at("print")));
    assert_eq!(callee(CallKind::Ocall, 1).handler, Some(app.at("my_app_wait")));
    assert_eq!(callee(CallKind::Ocall, 0xffff_fffa).name, "EDMM_ALLOC");
    assert_eq!(callee(CallKind::SwitchlessOcall, app.at("my_app_wait").0).name, "wait");
    let number = switchless_number(app.at("ocall_table_my_app"), 1);
    assert_eq!(callee(CallKind::SwitchlessEcall, number).name, "open");
}

#[test]
fn of_two_edls_an_enclave_has_that_whose_table_it_was_given() {
    let (mut host, _) = with_host(&untrusted("my_app", ""), true);
    let other = Mapped::new(&mut host, "/lib/b.so", 0x300_0000, linked(&untrusted("b", "2"), true));
    assert_eq!(named(&IntelSdk.call_names(&host.host()), Some(TCS), CallKind::Ecall), []);
    host.memory.put_words(TABLE_AT, &[other.at("ocall_table_b").0]);
    let names = IntelSdk.call_names(&host.host());
    assert_eq!(named(&names, Some(TCS), CallKind::Ecall), [(0, "seal2"), (1, "open2")]);
    assert_eq!(named(&names, Some(TCS), CallKind::Ocall), [(0, "print2"), (1, "wait2")]);
    assert_eq!(named(&names, None, CallKind::Ocall), []);
}

#[test]
fn the_enclave_of_a_stripped_library_does_not_get_the_programs_names() {
    let (mut host, _) = with_host(&untrusted("my_app", ""), true);
    Mapped::new(&mut host, "/lib/quote.so", 0x300_0000, linked(&untrusted("qe", "2"), false));
    let names = IntelSdk.call_names(&host.host());
    assert_eq!([None, Some(TCS)].map(|tcs| named(&names, tcs, CallKind::Ecall)), [[], []]);
}

#[test]
fn a_stripped_hosts_names_come_from_the_enclaves_file_unless_that_was_replaced() {
    let (mut host, _) = with_host(&untrusted("my_app", ""), false);
    host.memory.put_words(TABLE_AT, &[0x200_4000]);
    host.images.insert(ENCLAVE, linked(TRUSTED, true).into());
    let names = IntelSdk.call_names(&host.host());
    assert_eq!(
        [CallKind::Ecall, CallKind::Ocall].map(|kind| named(&names, Some(TCS), kind)),
        [ECALLS, OCALLS]
    );
    let first = switchless_number(Addr(0x200_4000), 0);
    assert_eq!(
        named(&names, None, CallKind::SwitchlessEcall),
        [(first, "seal"), (first + 1, "open")]
    );

    Mapped::copy(&mut host, "/app/older.so", BASE, linked("nop", true));
    assert_eq!(named(&IntelSdk.call_names(&host.host()), Some(TCS), CallKind::Ecall), []);
}

#[test]
fn the_enclaves_file_takes_a_prefix_off_and_gives_no_other_name() {
    for (from, to, expected) in [("seal", "my_app_seal", "seal"), ("seal", "sign", "sign")] {
        let (mut host, _) = with_host(&untrusted("my_app", "").replace(from, to), true);
        host.images.insert(ENCLAVE, linked(TRUSTED, true).into());
        assert_eq!(
            named(&IntelSdk.call_names(&host.host()), Some(TCS), CallKind::Ecall)[0].1,
            expected
        );
    }
}

#[test]
fn a_function_into_which_a_proxy_may_be_inlined_names_no_ecall() {
    let (host, _) = with_host(&untrusted("my_app", "").replace("my_app_u.c", "<artificial>"), true);
    let names = IntelSdk.call_names(&host.host());
    assert_eq!(named(&names, None, CallKind::Ecall), []);
    assert_eq!(named(&names, None, CallKind::Ocall), OCALLS);
}

#[test]
fn a_thread_in_an_ocall_has_the_frames_of_its_innermost_ecall() {
    let (data, top) = (BASE.plus(0xc000), BASE.0 + 0x7000);
    let mut memory = FakeMemory::default();
    memory.put_words(TCS, &[0, 0, 0x9000, 0, 0x100, 0, 0xc000, 0xc000]);
    let (outer, inner) = (top - 0x400, top - 0x800);
    for (context, previous) in [(outer, top), (inner, outer)] {
        let saved = [0x4f43_4944, 0, previous, 15, 14, 13, 12, context + 0x200, 0, 0, 3];
        memory.put_words(Addr(context + 32), &saved);
        memory.put_words(Addr(context + 0x200), &[context + 0x240, 0x1234]);
        memory.put_words(Addr(previous - 16), &[previous - BASE.0]);
    }
    for (context, host_frame) in [(inner, 0x6c00), (outer, 0x7000)] {
        memory.put_words(data, &[data.0, context, top]);
        let mut found = IntelSdk.suspended(TCS, &memory).unwrap();
        assert_eq!(found.entered_from, HostFrame::WithFramePointer(Addr(host_frame)));
        assert_eq!((found.frame.pc, found.entry), (Pc::Return(Addr(0x1234)), BASE.plus(0x100)));
        let registers = [Register::RSP, Register::RBP, Register::RBX, Register::R15];
        let values = registers.map(|register| found.frame.value(register, &memory).unwrap());
        assert_eq!(values, [context + 0x210, context + 0x240, 3, 15]);
    }
    // In these cases its ECALL goes on, it has never run, and the context is not one.
    for words in [[data.0, top, top], [0; 3], [data.0, outer - 8, top]] {
        memory.put_words(data, &words);
        assert_eq!(IntelSdk.suspended(TCS, &memory), None);
    }
    assert_eq!(IntelSdk.suspended(TCS, &FakeMemory::default()), None);
}
