//! The debugger list in a made-up process, and routines that are shaped like the SDK's.

use std::path::Path;

use crate::addr::Addr;
use crate::image::ImageInMemory;
use crate::mapping::Mapping;
use crate::memory::fake::FakeMemory;
use crate::runtime::fake::FakeHost;
use crate::runtime::routine::fake::{assemble, caller, stored, value};
use crate::runtime::{ListedEnclave, ListedImage, corrections, suggests_simulation};
use crate::unwind::{CutReason, Register, StackEnd};

pub const BASE: Addr = Addr(0x7000_0000);
const URTS: &str = "/usr/lib/libsgx_urts.so.2.0.108.0";
const MARKED: u64 = 0x83d0_ce23 << 32;

const DATA: Addr = Addr(0x11000);
const BSS: Addr = Addr(0x12000);
const HEAP: Addr = Addr(0x50_0000);
const NODE: Addr = Addr(0x50_1000);
const THREADS: Addr = Addr(0x50_2000);
const PATH: Addr = Addr(0x50_3000);

/// A process whose stripped `library` lists a debug enclave of 16 MiB with two threads.
pub fn with_enclave(library: &str, path: &str) -> FakeHost {
    let maps = vec![
        format!("10000-11000 r-xp 0 fe:00 7 {library}"),
        format!("11000-12000 rw-p 1000 fe:00 7 {library}"),
        "12000-14000 rw-p 0 00:00 0".into(),
        "500000-900000 rw-p 0 00:00 0 [heap]".into(),
    ];
    let mut host = FakeHost { maps, ..FakeHost::default() };
    host.memory.put_words(DATA, &[1, HEAP.0, BASE.0, PATH.0]);
    host.memory.put_words(BSS.plus(0x1010), &[NODE.0]);
    host.memory.put_words(NODE.minus(96), &[BASE.0, 16 << 20]);
    host.memory.put_words(NODE, &[0, BASE.0, THREADS.0, 2, PATH.0, 0, 0, BASE.0, 0, MARKED]);
    host.memory.put_words(THREADS, &[THREADS.0 + 32]);
    host.memory.put(PATH, path.as_bytes());
    host
}

#[test]
fn the_list_is_found_without_a_symbol() {
    let mut host = with_enclave(URTS, "/app/enclave.signed.so");
    // A production enclave, loaded from a buffer to an address above its ELRANGE.
    let (second, image) = (NODE.plus(0x400), Addr(0x9000_0000));
    host.memory.put_words(NODE, &[second.0]);
    host.memory
        .put_words(second, &[0, image.0, THREADS.0 + 32, 0, 0, 0, 0, 0x8000_0000, 0, MARKED]);

    let hints = host.inspect().unwrap();
    assert_eq!((hints.runtime, hints.simulated), ("intel-sgx-sdk", false));
    let enclaves = [
        ListedEnclave { base: BASE, size: Some(16 << 20), debug: Some(true), threads: Some(2) },
        ListedEnclave { base: Addr(0x8000_0000), size: None, debug: Some(false), threads: Some(1) },
    ];
    assert_eq!(hints.enclaves, enclaves);
    let first = ListedImage { header: BASE, path: Some("/app/enclave.signed.so".into()) };
    assert_eq!(hints.images, [first, ListedImage { header: image, path: None }]);
}

#[test]
fn the_nodes_of_older_versions_are_understood() {
    for rest in [[7, MARKED, 0], [MARKED, 0, 0]] {
        let mut host = with_enclave(URTS, "/e.so");
        host.memory.put_words(NODE.plus(56), &rest);
        let hints = host.inspect().unwrap();
        assert_eq!(hints.enclaves[0].base, BASE);
        assert_eq!(hints.images[0].path.as_deref(), Some(Path::new("/e.so")));
    }
}

#[test]
fn a_freed_node_is_no_enclave() {
    let mut host = with_enclave(URTS, "/e.so");
    host.memory.put_words(NODE.plus(16), &[0]);
    assert_eq!(host.inspect().unwrap().enclaves, []);
}

#[test]
fn only_the_simulator_suggests_a_simulation() {
    for (library, simulated) in [(URTS, false), ("/sdk/libsgx_urts_sim.so", true)] {
        let host = with_enclave(library, "/e.so");
        assert_eq!(host.inspect().unwrap().simulated, simulated);
        let (mapping, _) = Mapping::parse(host.maps[0].as_bytes()).unwrap();
        assert_eq!(suggests_simulation(&mapping), simulated);
    }
    assert_eq!(with_enclave("/libsgx_urts.so/libother.so", "/e.so").inspect(), None);
}

#[test]
fn cyclic_lists_end() {
    let mut host = with_enclave(URTS, "/e.so");
    host.memory.put_words(NODE, &[NODE.0]);
    host.memory.put_words(THREADS, &[THREADS.0]);
    let enclaves = host.inspect().unwrap().enclaves;
    assert_eq!((enclaves.len(), enclaves[0].threads), (1, None));
}

#[test]
fn a_long_list_and_data_full_of_pointers_cost_a_bounded_number_of_reads() {
    let mut host = with_enclave(URTS, "/e.so");
    host.maps[1] = format!("11000-400000 rw-p 1000 fe:00 7 {URTS}");
    host.maps.remove(2);
    let node = |index: u64| HEAP.0 + 0x10000 + 80 * index;
    host.memory.put_words(DATA, &(0..20_000).map(node).collect::<Vec<_>>());
    for index in 0..3000 {
        let words = [node(index + 1), BASE.0, node(0), 2, 0, 0, 0, BASE.0, 0, MARKED];
        host.memory.put_words(Addr(node(index)), &words);
    }
    assert_eq!(host.inspect().unwrap().enclaves.len(), 1024);
    assert!(host.memory.reads.get() < 80_000, "{:?}", host.memory.reads);
}

#[test]
fn a_damaged_node_gives_a_sane_enclave_or_none() {
    let mut random = fastrand::Rng::with_seed(5);
    let listed = (0..300).filter(|_| {
        let mut host = with_enclave(URTS, "/e.so");
        for _ in 0..random.usize(1..4) {
            let word = random.choice([0, u64::MAX, NODE.0, PATH.0, MARKED]).unwrap();
            host.memory.put_words(NODE.plus(8 * random.u64(..10)), &[word]);
        }
        let hints = host.inspect().unwrap();
        assert!(
            hints
                .enclaves
                .iter()
                .zip(&hints.images)
                .all(|(enclave, image)| enclave.base <= image.header)
        );
        !hints.enclaves.is_empty()
    });
    assert!((1..300).contains(&listed.count()));
}

const ENCLAVE: &str = "
    .data; at g_global_data
    .text
    function
        sub rsp, 40; .cfi_def_cfa_offset 48
        at in_handler; call 1f
    end_function
    function
        at in_other_function; ret
    end_function

    .section .nipx, \"ax\"
    1: function
        mov rcx, rdi; push rax; at continuing; mov rcx, [rcx+0x88]
        at nearly_continued; mov [rax], rcx; pop rcx; pop rsp; xchg rax, rsp; ret 128
    end_function
    function
        push rbp; mov rbp, rsp; and rsp, -64; mov rax, 0x4f434944
        at in_ocall; mov rbp, [rdx+0x98]; at leaving; mov rbx, [rax-8]; at left; enclu
    end_function
    function
        mov [rsp+8], rdi; mov rsp, [rbx+8]; lfence; mov rdi, [rsp+0x98]
        at in_oret; mov rbp, [rsp+0x58]; at late_in_oret; mov rsp, rbp; pop rbp; ret
    end_function
    function
        push rbx; push rcx; push rdx; mov rbx, rdi; mov rcx, rsi; enclu
        at after_leaf; jnz .+0x5c; at still_after_leaf; pop rdx; pop rcx; pop rbx; at leaf_done; ret
    end_function
    function
        mov rsp, rsi; mov rax, 9; at before_edeccssa; enclu; at after_edeccssa; jmp rdx
    end_function
    function
        at before_mitigation; mov rsp, [rdi+0x20]; mov byte ptr [rsi], 1
        at in_mitigation; mov rbp, [rsp-0xb0]; jmp [rsp-0x88]
    end_function
";

const SIMULATED: &str = "
    function
        at entering; xchg rax, rsp; push rcx; push rbp; mov rbp, rsp
        mov rsp, rbp; pop rbp; pop rbx; at exiting; call 1f; 1: ud2
    end_function
    .data; at g_global_data_sim
";

const CUT: Result<[u64; 2], StackEnd> = Err(StackEnd::Cut(CutReason::NoRules));

fn leaf(pushed_bytes: i64) -> Result<[u64; 2], StackEnd> {
    Ok([stored(value(Register::RSP, pushed_bytes)), value(Register::RBP, 0)])
}

fn frame_at(pointer: u64) -> Result<[u64; 2], StackEnd> {
    Ok([stored(pointer + 8), stored(pointer)])
}

fn info_at(address: u64) -> Result<[u64; 2], StackEnd> {
    Ok([stored(address + 136), stored(address + 40)])
}

fn below_the_red_zone() -> Result<[u64; 2], StackEnd> {
    Ok([-0x88, -0xb0].map(|offset| stored(value(Register::RSP, offset))))
}

fn in_register(register: Register) -> Result<[u64; 2], StackEnd> {
    Ok([value(register, 0), value(Register::RBP, 0)])
}

#[test]
fn a_stripped_enclaves_handler_leads_into_the_interrupted_code() {
    let image = assemble(ENCLAVE, false);
    assert_eq!(caller(&image, "in_handler"), info_at(value(Register::RSP, 48)));
    assert_eq!(caller(&image, "in_other_function"), leaf(0));
    assert_eq!(caller(&image, "continuing"), info_at(value(Register::RCX, 0)));
    assert_eq!(caller(&image, "nearly_continued"), CUT);
}

#[test]
fn a_notification_leads_into_the_interrupted_code_exactly_once() {
    let image = assemble(ENCLAVE, false);
    assert_eq!(caller(&image, "before_edeccssa"), Err(StackEnd::Whole));
    for label in ["after_edeccssa", "before_mitigation"] {
        assert_eq!(caller(&image, label), info_at(value(Register::RDI, 0)));
    }
    assert_eq!(caller(&image, "in_mitigation"), below_the_red_zone());
}

#[test]
fn an_ocall_and_its_return_go_by_the_frame_that_their_rules_omit() {
    let image = assemble(ENCLAVE, false);
    for label in ["in_ocall", "late_in_oret"] {
        assert_eq!(caller(&image, label), frame_at(value(Register::RBP, 0)));
    }
    assert_eq!(caller(&image, "in_oret"), frame_at(stored(value(Register::RSP, 0x58))));
    assert_eq!([caller(&image, "leaving"), caller(&image, "left")], [CUT; 2]);
}

#[test]
fn an_older_enclaves_routines_have_symbols_and_no_rules() {
    let older = "
        .data; at g_global_data
        .section .nipx, \"ax\"
        mitigation: mov rsp, [rdi+0x20]
        .ct_enable: mov byte ptr [rax], 1
        __ct_begin: place in_mitigation; mov rbp, [rsp-0xb0]; jmp [rsp-0x88]
        do_ocall: place called; push rbp; mov rbp, rsp; mov rax, 0x4f434944
            place in_ocall; mov rbp, [rdx+0x98]; enclu
        enclave_entry: endbr64; .cfi_startproc
            xchg rax, rsp; push rcx; push rbp; mov rbp, rsp; place in_entry; enclu; .cfi_endproc
    ";
    let image = assemble(older, true);
    assert_eq!(caller(&image, "in_entry"), Err(StackEnd::Whole));
    assert_eq!(caller(&image, "called"), leaf(0));
    assert_eq!(caller(&image, "in_ocall"), frame_at(value(Register::RBP, 0)));
    assert_eq!(caller(&image, "in_mitigation"), below_the_red_zone());
}

#[test]
fn an_enclave_without_a_file_is_corrected_from_its_memory() {
    let file = assemble(ENCLAVE, false);
    let (source, mut memory) = (file.content.source().unwrap(), FakeMemory::default());
    for segment in file.headers.segments() {
        memory.put(BASE.plus(segment.extent.address.0), &segment.extent.read(source).unwrap());
    }
    // This is e_entry.
    memory.put_words(BASE.plus(24), &[file.symbol("left").unwrap().start.0]);
    let image = ImageInMemory::at(BASE, &memory).unwrap().into_image(None);
    assert!(corrections(&file).len() > 10);
    assert_eq!(corrections(&image), corrections(&file));
}

#[test]
fn the_pushes_around_an_enclu_leaf_are_counted() {
    let image = assemble(ENCLAVE, false);
    let callers =
        ["after_leaf", "still_after_leaf", "leaf_done"].map(|label| caller(&image, label));
    assert_eq!(callers, [leaf(24), leaf(24), leaf(0)]);
}

#[test]
fn a_simulated_enclave_leads_on_into_its_host() {
    let image = assemble(&[ENCLAVE, SIMULATED].concat(), false);
    assert_eq!(caller(&image, "entering"), in_register(Register::RCX));
    assert_eq!(
        [caller(&image, "exiting"), caller(&image, "left")],
        [in_register(Register::RBX); 2]
    );
}

#[test]
fn the_c_librarys_assembly_has_callers() {
    let tlibc = "
        .text
        __memset: nop; at in_memset; ret; .size __memset, .-__memset
        alloca: pop rdx; at in_alloca; jmp rdx; .size alloca, .-alloca
    ";
    let image = assemble(&[ENCLAVE, tlibc].concat(), true);
    assert_eq!(caller(&image, "in_memset"), leaf(0));
    assert_eq!(caller(&image, "in_alloca"), in_register(Register::RDX));
}

#[test]
fn a_stripped_urts_has_callers_at_its_own_aep_and_while_it_loads_a_simulation() {
    let urts = "
        function
            lea rcx, [rip+1f]; mov rax, 2; enclu; ret
        end_function
        1: at aep; enclu; ud2
        at sgx_create_enclave; function
            push rbx; push rcx; push rdx; mov rbx, rdi; mov rcx, rsi
            push rax; push rbx; push rcx; push rdx; pop rdx; pop rcx; pop rsi; pop rdi
            at adding_a_page; call 1b; pop rdx; pop rcx; pop rbx; ret
        end_function
    ";
    let image = assemble(urts, false);
    assert_eq!(caller(&image, "aep"), frame_at(value(Register::RBP, 0)));
    assert_eq!(caller(&image, "adding_a_page"), leaf(24));
    let other = assemble(&urts.replace("sgx_create_enclave", "other"), false);
    assert_eq!(caller(&other, "adding_a_page"), leaf(0));
}
