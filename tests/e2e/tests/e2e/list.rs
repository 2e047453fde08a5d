//! `sgxprof list`.

use e2e::{Image, Lab, printed};
use machine::Vm;
use serde::Deserialize;

use crate::containers::{ENGINE, ID};

#[derive(Debug, Deserialize)]
pub struct Listing {
    pub version: u32,
    pub enclaves: Vec<Listed>,
    pub notices: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Listed {
    pub pid: i32,
    pub process: String,
    pub container: Option<String>,
    pub runtime: Option<String>,
    pub base: Option<String>,
    pub size: Option<u64>,
    pub committed: Option<u64>,
    pub resident: Option<u64>,
    pub debug: Option<bool>,
    pub simulated: bool,
    pub threads: Option<u32>,
    pub images: Vec<Image>,
}

#[track_caller]
pub fn listing(lab: &Lab, file: &str) -> Listing {
    let text = lab.read(file);
    println!("{text}");
    serde_json::from_str(&text).unwrap()
}

#[track_caller]
fn expect_place(enclave: &Listed, output: &str) {
    assert_eq!(enclave.base, Some(format!("{:#x}", printed::<u64>(output, "base"))));
    assert_eq!(enclave.size, Some(printed(output, "size")));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_list_follows_three_enclaves_and_tells_size_from_resident_pages() {
    const EPC: u64 = 8 << 20;
    let lab = Lab::new().with("ID", ID);
    let script = r#"
        idle() { await $1 ^ready; kill -STOP -- -${pid[$1]}; }
        sgxprof list --json >none.json
        start paged enclave-host "$ENCLAVE" shares --production --heap-pages 3000
        idle paged
        start threads enclave-host "$ENCLAVE" shares --threads 3 --base-zero --image-gap-pages 16
        idle threads
        start boxed "${contained[@]}" docker-$ID.scope ./host enclave.elf shares
        idle boxed
        sgxprof list --json >three.json
        sgxprof list >three.txt
        kill -KILL ${pid[threads]}
        finish threads 137
        sgxprof list --json >two.json
    "#;
    lab.in_guest(Vm::new().cpus(1).epc_mib((EPC >> 20) as u32), &[ENGINE, script].concat());
    let none = listing(&lab, "none.json");
    assert!(none.version == 1 && none.enclaves.is_empty());

    let three = listing(&lab, "three.json");
    let [paged, threads, boxed] = &three.enclaves[..] else { panic!() };
    assert!(three.notices.is_empty());
    for (enclave, name) in [(paged, "paged"), (threads, "threads"), (boxed, "boxed")] {
        expect_place(enclave, &lab.read(&format!("{name}.log")));
        assert!(enclave.runtime.is_none() && !enclave.simulated);
    }
    assert_eq!((paged.debug, paged.threads, paged.images.len()), (Some(false), None, 0));
    assert!(paged.committed > Some(3000 * 4096) && paged.resident < Some(EPC));
    assert_eq!((threads.debug, threads.threads, &threads.container), (Some(true), Some(3), &None));
    assert_eq!(threads.images[0].address, "0x10000");
    assert_eq!((&*boxed.process, boxed.container.as_deref()), ("host", Some(ID)));
    assert_eq!(boxed.images[0].path.as_deref(), Some("/run/app/enclave.elf".as_ref()));
    assert_eq!(boxed.images[0].build_id, threads.images[0].build_id);

    let table = lab.read("three.txt");
    println!("{table}");
    assert!(
        table.lines().count() == 6 && table.contains(&ID[..12]) && table.contains("production")
    );
    let left = listing(&lab, "two.json").enclaves.into_iter().map(|it| it.pid);
    assert_eq!(Vec::from_iter(left), [paged.pid, boxed.pid]);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn two_enclaves_of_a_process_are_apart_unless_the_driver_cannot_be_asked() {
    let script = r#"
        start two enclave-host "$ENCLAVE" shares --beside "$ENCLAVE_FP"
        await two ^ready
        await two ^ready
        kill -STOP ${pid[two]}
        sgxprof list --json >asked.json
        mount -t tmpfs hidden /sys/kernel/btf
        sgxprof list --json >without.json
    "#;
    for kernel in ["6.1", "7"] {
        let lab = Lab::new();
        lab.in_guest(Vm::new().cpus(1).kernel(kernel), script);
        let [first, second] = &listing(&lab, "asked.json").enclaves[..] else { panic!() };
        for enclave in [first, second] {
            assert_eq!((enclave.threads, enclave.images.len()), (Some(1), 1));
            assert_eq!(enclave.base.as_ref(), Some(&enclave.images[0].address));
            assert!(enclave.resident.is_some() && enclave.resident == enclave.committed);
        }
        let without = listing(&lab, "without.json");
        let [both] = &without.enclaves[..] else { panic!() };
        assert_eq!((both.debug, both.size, both.resident), (Some(true), None, None));
        assert!(both.images.len() == 2 && without.notices[0].contains("no BTF"));
    }
}
