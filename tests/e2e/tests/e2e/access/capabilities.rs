//! Recording without root, with the capabilities of docs/containers.md.

use e2e::counted;

use super::{expect_all_events, expect_said, expect_whole, in_guest};
use crate::doctor::Diagnosis;
use crate::list::listing;
use crate::shares::{whole_from, whole_in_enclave};

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn six_are_enough_and_each_that_is_missing_is_named() {
    let lab = in_guest(
        counted(),
        r#"
        without() { granted $usual,-$1; }
        refused paranoid $(granted $usual) sgxprof record
        attached admin '' $(granted $usual,-bpf,-perfmon,+sys_admin)
        sysctl -q kernel.perf_event_paranoid=2
        attached ambient '' $(granted $usual)
        for it in bpf perfmon; do refused $it $(without $it) sgxprof record -d 1; done
        for it in sys_ptrace dac_read_search sys_nice; do attached $it '' $(without $it); done
        $(without syslog) sgxprof record -o syslog.data -- dd if=/dev/zero of=/dev/null bs=1M count=300 2>syslog.log
        doctor blind 1 $(without perfmon)
        $(granted +bpf,+perfmon) sgxprof record -o two.data -- program shares 0.1 2>two.log

        setcap cap_bpf,cap_perfmon,cap_sys_ptrace,cap_dac_read_search,cap_sys_nice,cap_syslog=ep /run/bin/sgxprof
        WORK=$WALK attached file '-e all' "${nobody[@]}"
        "${nobody[@]}" sgxprof record -o command.data -- grep ^CapPrm /proc/self/status >command.log
        chmod 666 /dev/sgx_enclave
        # In a PID namespace an enclave is read through a mirror, which must get the capabilities too.
        unshare --pid --fork --mount-proc "${nobody[@]}" sgxprof record -F 1999 -o mirror.data \
            -- enclave-host /run/app/enclave.elf shares --rounds 600 2>mirror.log
        doctor six 0 "${nobody[@]}"
        start idle enclave-host "$ENCLAVE" shares --on-input
        await idle ^size
        "${nobody[@]}" sgxprof list --json >list.json
        "#,
    );
    expect_said(&lab, "paranoid", &["perf_event_paranoid=2", "CAP_SYS_ADMIN"]);
    expect_whole(&lab, "admin");
    expect_whole(&lab, "ambient");
    assert_eq!(lab.summary("ambient.json").notices, [""; 0]);
    for name in ["bpf", "perfmon", "sys_ptrace", "dac_read_search", "sys_nice", "syslog"] {
        expect_said(&lab, name, &[&format!("CAP_{}", name.to_uppercase())]);
    }
    for name in ["sys_ptrace", "dac_read_search"] {
        let workers = lab.profile(&format!("{name}.data")).workers().at_least(100);
        workers.expect(95.0, "without its frames", |it| it.has("[enclave]") || it.has("[cut]"));
    }
    Diagnosis::read(&lab, "blind").has("privileges", "failed", "lacks CAP_PERFMON");
    let own = lab.profile("two.data").at_least(40);
    own.expect(90.0, "of its own command", |it| whole_from("main", it));

    expect_all_events(&lab, "file");
    let mirrored = lab.profile("mirror.data").workers().at_least(200);
    mirrored.expect(80.0, "whole, once the mirror is ready", whole_in_enclave);
    assert_eq!(lab.read("command.log"), "CapPrm:\t0000000000000000\n");
    Diagnosis::read(&lab, "six").has_only(&[("mirrors", "warning", "CAP_DAC_OVERRIDE")]);
    let listing = listing(&lab, "list.json");
    assert!(listing.notices.is_empty() && listing.enclaves[0].resident.is_some());
}
