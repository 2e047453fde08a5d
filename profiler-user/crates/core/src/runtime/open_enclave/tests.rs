use super::list::*;
use crate::addr::Addr;
use crate::runtime::fake::FakeHost;
use crate::runtime::{Hints, ListedEnclave, ListedImage, gauges};

const PROGRAM: &str = "/app/host";
const HEAD_AT: Addr = Addr(0x5_3040);
const HEAP: u64 = 0x10_0000;
const BASE: u64 = 0x7000_0000;
const SIZE: u64 = 0x100_0000;
const DEVICE: &str = "70000000-71000000 r-xs 00000000 00:05 9 /dev/sgx_enclave";
const SHARED: &str = "70000000-71000000 r-xs 00000000 00:01 9 /dev/zero (deleted)";

/// A host whose list is empty.
fn host(enclave_mapping: &str) -> FakeHost {
    let maps = [
        "50000-52000 r-xp 00000000 fe:00 42 /app/host",
        "52000-53000 rw-p 00002000 fe:00 42 /app/host",
        "53000-54000 rw-p 00000000 00:00 0",
        "100000-900000 rw-p 00000000 00:00 0 [heap]",
        enclave_mapping,
    ];
    let mut host = FakeHost {
        arguments: vec![PROGRAM],
        maps: maps.map(String::from).into(),
        symbols: [((PROGRAM, HEAD), 0x3040)].into(),
        ..FakeHost::default()
    };
    host.memory.put_words(HEAD_AT, &[0]);
    host
}

/// Puts an enclave with three threads at the head of the list.
fn add_enclave(host: &mut FakeHost, node: u64, next: u64, start: u64, flags: u64, path: &str) {
    let (text, tcss) = (node + 0x80, node + 0x60);
    let fields = [ENCLAVE_MAGIC, 2, next, text, path.len() as u64, start, SIZE, tcss, 3, flags, 0];
    host.memory.put_words(Addr(node), &fields);
    host.memory.put(Addr(text), path.as_bytes());
    host.memory.put_words(Addr(tcss), &[start + 0x8000]);
    host.memory.put_words(Addr(start + 0x8000), &[0, 0, 0x9000]);
    host.memory.put_words(HEAD_AT, &[node]);
}

fn add_module(host: &mut FakeHost, enclave: u64, node: u64, next: u64, start: u64, path: &str) {
    let fields = [MODULE_MAGIC, 1, next, node + 0x80, path.len() as u64, start, 0x1000, enclave];
    host.memory.put_words(Addr(node), &fields);
    host.memory.put(Addr(node + 0x80), path.as_bytes());
    host.memory.put_words(Addr(enclave + 80), &[node]);
}

fn enclave(base: u64) -> ListedEnclave {
    ListedEnclave { base: Addr(base), size: Some(SIZE), debug: Some(true), threads: Some(3) }
}

fn image(header: u64, path: &str) -> ListedImage {
    ListedImage { header: Addr(header), path: Some(path.into()) }
}

#[test]
fn enclaves_and_modules_are_found_with_or_without_the_symbol() {
    let mut host = host(DEVICE);
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/app/a b.signed");
    add_module(&mut host, HEAP, HEAP + 0x100, 0, BASE + 0x5000, "/app/libm.so");
    add_enclave(&mut host, HEAP + 0x200, HEAP, BASE + SIZE, DEBUG, "/app/second");
    host.memory.put_words(Addr(0x5_2000), &[HEAP + 0x100, HEAP + 0x80, u64::MAX]);
    let expected = Some(Hints {
        runtime: "open-enclave",
        enclaves: vec![enclave(BASE + SIZE), enclave(BASE)],
        images: vec![
            image(BASE + SIZE, "/app/second"),
            image(BASE, "/app/a b.signed"),
            image(BASE + 0x5000, "/app/libm.so"),
        ],
        ..Hints::default()
    });
    assert_eq!(host.inspect(), expected);
    host.symbols.clear();
    assert_eq!(host.inspect(), expected);
    host.memory.put_words(HEAD_AT, &[0]);
    assert_eq!(host.inspect(), None);
}

#[test]
fn a_production_enclave_has_a_runtime_and_nothing_else() {
    let expected = Hints { runtime: "open-enclave", ..Hints::default() };
    assert_eq!(host(DEVICE).inspect(), Some(expected));
}

#[test]
fn an_enclave_at_base_zero_has_its_image_further_up() {
    let mut host = host(DEVICE);
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/app/enclave");
    host.memory.put_words(Addr(BASE + 0x8010), &[BASE + 0x9000]);
    let hints = host.inspect().unwrap();
    assert_eq!(hints.enclaves, [ListedEnclave { size: None, ..enclave(0) }]);
    assert_eq!(hints.images, [image(BASE, "/app/enclave")]);
}

#[test]
fn a_simulation_is_known_from_its_first_mapping_on() {
    let mut host = host(SHARED);
    assert!(host.inspect().unwrap().simulated);
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG | SIMULATED, "/app/enclave");
    assert!(host.inspect().unwrap().simulated);
    // A real enclave, beside a JIT that shares its memory.
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/app/enclave");
    assert!(!host.inspect().unwrap().simulated);
}

#[test]
fn ego_is_known_by_its_main_image() {
    let mut host = host(DEVICE);
    host.arguments.push("/opt/ego/share/ego-enclave-fips140:bin/my:server");
    let hints = host.inspect().unwrap();
    assert_eq!((hints.runtime, hints.files[1].to_str()), ("ego", Some("bin/my:server")));

    host.arguments[1] = "enclave.signed:payload";
    assert_eq!(host.inspect().unwrap().runtime, "open-enclave");
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/tmp/ego-bundle1/ego-enclave");
    assert_eq!(host.inspect().unwrap().runtime, "ego");
}

#[test]
fn a_cyclic_or_endless_list_ends() {
    let mut host = host(DEVICE);
    add_enclave(&mut host, HEAP, HEAP, BASE, DEBUG, "/app/enclave");
    add_module(&mut host, HEAP, HEAP + 0x100, HEAP + 0x100, BASE + 0x5000, "/app/libm.so");
    let hints = host.inspect().unwrap();
    assert_eq!((hints.enclaves.len(), hints.images.len()), (1, 2));

    for node in (HEAP + 0x200..).step_by(0x100).take(2 * MAX_NODES) {
        add_module(&mut host, HEAP, node, node - 0x100, BASE, "m");
    }
    assert_eq!(host.inspect().unwrap().images.len(), MAX_NODES);
}

#[test]
fn the_search_for_the_head_is_bounded() {
    let mut host = host(DEVICE);
    host.symbols.clear();
    host.maps.push("80000000-f000000000 rw-p 00000000 fe:00 43 /app/data".into());
    host.memory.put_words(Addr(0x8000_0000), &[HEAP; 4 * MAX_FOLLOWED]);
    assert_eq!(host.inspect(), None);
    let reads = host.memory.reads.get();
    assert!((MAX_FOLLOWED..2 * MAX_FOLLOWED).contains(&reads), "{reads}");
}

#[test]
fn a_damaged_list_never_panics() {
    let mut random = fastrand::Rng::with_seed(31);
    let with_module = (0..500).filter(|_| {
        let mut host = host(DEVICE);
        add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/app/enclave");
        add_module(&mut host, HEAP, HEAP + 0x100, 0, BASE + 0x5000, "/app/libm.so");
        for _ in 0..3 {
            let word = [0, HEAP, HEAP + 0x100, u64::MAX, random.u64(..)][random.usize(..5)];
            host.memory.put_words(Addr(HEAP + 8 * random.u64(..40)), &[word]);
        }
        host.inspect().unwrap().images.len() == 2
    });
    assert!((100..500).contains(&with_module.count()));
}

#[test]
fn the_list_is_not_looked_for_in_a_process_of_the_intel_sdk() {
    let mut host = host(DEVICE);
    add_enclave(&mut host, HEAP, 0, BASE, DEBUG, "/app/enclave");
    let listed = |runtime: Option<_>| {
        let hints = runtime.map(|runtime| Hints { runtime, ..Hints::default() });
        gauges(&host.host(), hints.as_ref()).map(|enclaves| enclaves.len())
    };
    let runtimes = [None, Some("open-enclave"), Some("intel-sgx-sdk")];
    assert_eq!(runtimes.map(listed), [Some(1), Some(1), None]);
}
