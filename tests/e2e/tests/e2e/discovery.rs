//! Enclaves and their code come and go, and each sample gets the names of its own moment.

use std::collections::BTreeSet;

use e2e::{Lab, Profile, Sample, counted};
use xtask::workloads::Workloads;

use crate::shares::whole_in_enclave;

/// Builds `first.so` and `second.so`, whose working functions are `in_first` and `in_second`.
pub fn build_plugins(lab: &Lab) {
    for name in ["first", "second"] {
        let (path, renamed) = (lab.path(format!("{name}.so")), format!("-DNAME=in_{name}"));
        Workloads::Plugin.build_as(&path, &[renamed]).unwrap();
    }
}

/// The name of the file of the enclave's entry point.
fn enclave_file(sample: &Sample) -> Option<&str> {
    let entry = sample.frames.iter().find(|frame| frame.name == "enclave_entry")?;
    entry.file.rsplit('/').next()
}

/// Each of two threads has run in an enclave of its own.
#[track_caller]
fn expect_a_thread_in_each_enclave(profile: &Profile) {
    let threads = ["enclave.elf", "enclave-fp.elf"].map(|file| {
        let named = profile.only(|sample| enclave_file(sample) == Some(file)).at_least(100);
        let threads: BTreeSet<_> = named.samples.iter().map(|sample| sample.tid).collect();
        assert_eq!(threads.len(), 1, "{file} is in {threads:?}");
        let thread = profile.only(|sample| threads.contains(&sample.tid));
        thread.expect(97.0, "whole", whole_in_enclave);
        threads
    });
    assert_ne!(threads[0], threads[1]);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn enclaves_share_a_process_reuse_an_address_or_are_inherited() {
    let lab = Lab::new().without_kernel_names();
    let script = r#"
        n=0
        for how in "--beside $ENCLAVE_FP" "--then $ENCLAVE_FP --base-zero --image-gap-pages 16" --fork; do
            start profiler$n sgxprof record -a -F 1999 -o $n.data --summary $n.json
            await profiler$n ^Recording
            enclave-host "$ENCLAVE" shares --rounds 2000 $how
            kill -INT ${pid[profiler$n]}
            finish profiler$n
            n=$((n + 1))
        done
    "#;
    lab.in_guest(counted(), script);
    expect_a_thread_in_each_enclave(&lab.profile("0.data"));
    let [first, second] = &lab.summary("0.json").enclaves[..] else { panic!() };
    assert!(first.pid == second.pid && first.base != second.base, "{first:?} {second:?}");
    expect_a_thread_in_each_enclave(&lab.profile("1.data"));
    lab.profile("2.data").workers().at_least(300).expect(98.0, "whole", whole_in_enclave);

    // The readers hear of a process within a few ticks. Loading its images takes 16 or more.
    for file in ["0.json", "1.json", "2.json"] {
        let degraded = lab.summary(file).degraded;
        assert!(degraded.get("not_attached") < Some(&14), "{file}: {degraded:?}");
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn code_in_the_heap_is_jit_or_the_image_that_lies_there_now() {
    let lab = Lab::new().without_kernel_names();
    build_plugins(&lab);
    let runs = [
        "jit --rounds 2000 --heap-pages 2000",
        "plugins --rounds 2 --parameter 400000000 --heap-pages 4 --plugin first.so --plugin second.so",
    ]
    .map(|workload| format!(r#"-- enclave-host "$ENCLAVE" {workload} --executable-heap"#));
    let [jit, plugins] = lab.record(counted(), runs.each_ref().map(String::as_str));
    jit.profile.workers().at_least(150).expect(98.0, "whole", |it| it.is_whole("jit [jit]"));

    let profile = plugins.profile.workers().at_least(1000);
    let whole = |sample: &Sample, which| {
        sample.is_whole(&format!("plugins call_{which} plugin_entry in_{which}"))
    };
    profile.expect(100.0, "not under the other plugin's caller", |sample| {
        !(sample.has("call_first") && sample.has("in_second")
            || sample.has("call_second") && sample.has("in_first"))
    });
    for which in ["first", "second"] {
        profile.expect(40.0, which, |sample| whole(sample, which));
    }
    let degraded = &plugins.summary.degraded;
    let others = profile.count(|sample| sample.has("[cut]"));
    assert!(degraded.values().sum::<usize>() >= others, "{others} are cut: {degraded:?}");
}
