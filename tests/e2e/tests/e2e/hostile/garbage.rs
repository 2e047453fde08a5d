//! Processes that hold nonsense, all at once beside one that does not.

use std::fs;
use std::process::Command;

use e2e::{Lab, Sample, counted, printed};
use machine::workspace_root;
use xtask::process::Run;
use xtask::workloads::Workloads;

use super::{expect_all_counted, expect_unharmed};
use crate::list::listing;
use crate::shares::whole_in_enclave;

/// Each workload, the function that it spins in, and why its stack ends there.
const STACKS: [(&str, &str, &str); 4] = [
    ("looping_stack", "in_a_circle", "stack_loop"),
    ("endless_stack", "without_end", "too_deep"),
    ("costly_rules", "with_costly_rules", "bad_unwind_rules"),
    ("wild_stack", "off_its_stack", "unreadable_stack"),
];

/// Libraries whose code runs as it should, and whose headers or tables are absurd.
fn build_plugins(lab: &Lab) {
    const SEGMENT_COUNT: usize = 56;
    const CODE: [u8; 8] = [1, 0, 0, 0, 5, 0, 0, 0];
    const FRAME_TABLE: [u8; 4] = 0x6474_e550_u32.to_le_bytes();
    Workloads::Plugin.build_as(&lab.path("plugin.so"), &["-DNAME=in_plugin"]).unwrap();
    let sound = fs::read(lab.path("plugin.so")).unwrap();
    let segments = (0..usize::from(sound[SEGMENT_COUNT])).map(|index| 64 + 56 * index);
    let segment =
        |start: &[u8]| segments.clone().find(|at| sound[*at..].starts_with(start)).unwrap();
    let word = |at: usize| u64::from_le_bytes(*sound[at..].first_chunk().unwrap());
    let write = |name, changes: &[(usize, &[u8])]| {
        let mut bytes = sound.clone();
        changes.iter().for_each(|(at, new)| bytes[*at..][..new.len()].copy_from_slice(new));
        fs::write(lab.path(name), bytes).unwrap();
    };
    // Its code would reach over all the host's.
    write("vast.so", &[(segment(&CODE) + 32, &(1_u64 << 47).to_le_bytes())]);
    write("countless.so", &[(SEGMENT_COUNT, &[0xff; 2])]);
    let others = segments.clone().filter(|at| *at != 64 && *at != segment(&CODE));
    write("endless.so", &Vec::from_iter(others.map(|at| (at + 32, &[0xff; 16][..]))));
    let noise = Vec::from_iter((0..100_u8).map(|it| it.wrapping_mul(167)));
    write("noisy.so", &[(word(segment(&FRAME_TABLE) + 8) as usize + 60, &noise)]);
}

fn build(lab: &Lab) {
    let garbage = ["-DGARBAGE", "garbage.c", "garbage.S"];
    Workloads::Enclave.build_as(&lab.path("garbage.elf"), &garbage).unwrap();
    for arguments in ["wild_tcs.c -o wild_tcs", "cyclic_list.c -shared -fPIC -o list.so"] {
        let (source, options) = arguments.split_once(' ').unwrap();
        let mut cc = Command::new("cc");
        cc.arg(workspace_root().join("tests/enclaves").join(source)).args(options.split(' '));
        cc.current_dir(lab.path("")).run().unwrap();
    }
    build_plugins(lab);
}

/// The names of the user frames that are neither markers nor the host's.
fn names_inside(sample: &Sample) -> impl Iterator<Item = &str> {
    let is_inside =
        |file: &str| [".elf", ".so", "[enclave-image]"].iter().any(|it| file.ends_with(it));
    sample.frames.iter().filter(move |it| is_inside(&it.file)).map(|it| it.name.as_str())
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn garbage_costs_bounded_time_and_memory_and_its_neighbour_nothing() {
    let lab = Lab::new();
    build(&lab);
    let script = r#"
        hold() { await $1 ^ready; kill -STOP ${pid[$1]}; echo $1 ${pid[$1]} >>pids; }
        enclave() { start $1 enclave-host "${@:2}" --until-eof; hold $1; }
        low="--base-zero --image-gap-pages 16"
        enclave healthy "$ENCLAVE" shares
        renice -n -5 -p $(ls /proc/${pid[healthy]}/task)
        for name in looping_stack endless_stack costly_rules wild_stack wild_ssa; do
            enclave $name garbage.elf $name
        done
        plugins="garbage.elf plugins --parameter 8000000 --heap-pages 4 --executable-heap $low"
        enclave headers $plugins --plugin vast.so --plugin countless.so
        enclave tables $plugins --plugin endless.so --plugin noisy.so
        start wild_tcs ./wild_tcs; hold wild_tcs
        start unmapped_tcs ./wild_tcs unmapped; hold unmapped_tcs

        for name in fifo device log sparse; do cp "$ENCLAVE_FP" /run/$name; done
        LD_PRELOAD=./list.so LISTED=/run/fifo start listed enclave-host /run/fifo shares $low \
            --plugin /run/device --plugin /run/log --plugin /run/sparse --until-eof
        hold listed
        rm /run/{fifo,device,log}
        mkfifo /run/fifo
        mknod /run/device c 1 5
        ln -s /proc/kmsg /run/log
        truncate -s 1T /run/sparse
        # It goes on as soon as anybody opens the FIFO.
        start writer bash -c 'exec 3>/run/fifo; : >opened'
        timeout 0.05 cat /proc/kmsg >/dev/null || true

        all=$(cut -d' ' -f2 pids)
        # The host's files cost the guest work, so both commands run once beforehand and write to its memory.
        sgxprof list >/dev/null
        kill -CONT ${pid[healthy]}
        HOME=/run sgxprof record -p ${pid[healthy]} -d 0.05 -o /run/warm-up.data
        kill -STOP ${pid[healthy]}
        echo began $EPOCHREALTIME >/run/times
        sgxprof list --json >/run/list.json
        echo listed $EPOCHREALTIME >>/run/times
        start profiler env HOME=/run sgxprof record -a -F 999 -d 1.5 -o /run/perf.data --summary /run/summary.json
        await profiler ^Recording
        echo recording $EPOCHREALTIME >>/run/times
        kill -CONT $all
        await profiler ' samples'
        finish profiler
        echo recorded $EPOCHREALTIME >>/run/times
        cp -r /run/{.debug,perf.data,summary.json,list.json,times} .
        kill ${pid[wild_tcs]} ${pid[unmapped_tcs]} ${pid[writer]}
        for job in wild_tcs unmapped_tcs writer; do finish $job 143; done
        for job in ${!pid[@]}; do finish $job; done
    "#;
    lab.in_guest(counted(), script);
    let (profile, summary) = (lab.profile("perf.data"), lab.summary("summary.json"));
    let pid = |job| printed::<i32>(&lab.read("pids"), job);
    let of = |job| {
        println!("{job}:");
        let pid = pid(job);
        profile
            .only(|it| it.pid == pid && it.frames.last().is_some_and(|it| !it.is_kernel()))
            .at_least(15)
    };
    of("healthy").at_least(100).expect(98.0, "whole", whole_in_enclave);
    expect_all_counted(&profile, &summary);
    assert!(summary.lost.is_empty());

    for (job, leaf, cause) in STACKS {
        let samples = of(job);
        samples.expect(80.0, "cut", |it| it.has("[cut]") && names_inside(it).all(|it| it == leaf));
        assert!(summary.degraded.contains_key(cause), "{cause}");
        expect_unharmed(&lab, job);
    }
    of("wild_ssa").expect(90.0, "without host callers", |it| {
        it.passes("[cut] enclave_entry enclave_main wild_ssa") && !it.has("host_ecall")
    });
    for job in ["wild_tcs", "unmapped_tcs"] {
        of(job).expect(100.0, "with no frame of an enclave", |it| {
            matches!(
                it.chain_from("main")[..],
                [_, "[enclave]"] | [_, "[enclave]", "[unconfirmed]"]
            )
        });
    }
    let true_names = "enclave_entry enclave_main plugins load_next ocall switch_to_host call_first \
        call_second plugin_entry in_plugin [unknown]";
    for job in ["headers", "tables"] {
        of(job).expect(100.0, "with the host's callers and no wrong name", |it| {
            it.passes("host_thread host_ecall")
                && names_inside(it).all(|name| true_names.split(' ').any(|it| it == name))
        });
    }
    of("listed").expect(95.0, "whole, from memory", |it| {
        it.above_whole_host_chain().is_some_and(|chain| chain == ["[unknown]"; 13])
    });
    ["healthy", "wild_ssa", "listed"].iter().for_each(|job| expect_unharmed(&lab, job));
    assert!(!lab.path("opened").exists(), "the FIFO was opened");

    let listed = listing(&lab, "list.json").enclaves;
    let enclave = |job| listed.iter().find(|it| it.pid == pid(job)).unwrap();
    assert_eq!(listed.len(), 9);
    assert!(enclave("healthy").images[0].path.as_ref().unwrap().ends_with("enclave.elf"));
    assert_eq!(enclave("listed").runtime.as_deref(), Some("open-enclave"));
    assert_eq!(Vec::from_iter(enclave("listed").images.iter().map(|it| &it.path)), [&None]);

    // The guest's seconds are counted instructions.
    let time = |key| printed::<f64>(&lab.read("times"), key);
    let (listing, recording) =
        (time("listed") - time("began"), time("recorded") - time("recording"));
    let peak = summary.cost["peak_resident_bytes"].as_u64().unwrap() >> 20;
    println!("list: {listing:.2} s; record -d 1.5: {recording:.2} s and {peak} MiB");
    assert!(recording < 5.0 && listing < 5.0 && peak < 100);
}
