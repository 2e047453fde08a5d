//! Once pages have been evicted, an enclave is read through a mirror or not at all.

use e2e::{Lab, counted, printed};

use super::{degraded, in_guest, notices, results};

/// `walker NAME COMMAND...` starts an enclave that walks over more than the EPC, and `recorded NAME [SECONDS]`
/// records it and ends it.
const SHELL: &str = r#"
    walk="enclave-host $ENCLAVE heap_walk --heap-pages 4400 --churn --until-eof"
    walker() { start "$@"; await $1 ^ready; }
    recorded() { $(record $1) -p ${pid[$1]} -d ${2:-0.25}; end $1; }
"#;

fn paging(script: &str) -> Lab {
    let lab = Lab::new().without_kernel_names();
    in_guest(
        &lab,
        counted().epc_mib(16).kernel_arg("preempt=voluntary"),
        &[SHELL, script].concat(),
    );
    lab
}

/// A sample whose reader had to wait for a page is unconfirmed, but none is left unread.
#[track_caller]
fn expect_stacks(lab: &Lab, name: &str) {
    let (profile, summary) = results(lab, name);
    profile.only(|it| it.passes("enclave_entry enclave_main heap_walk")).at_least(10);
    assert_eq!((degraded(&summary, "epc_short"), notices(&summary, "not read")), (0, 0));
}

#[track_caller]
fn expect_unread(lab: &Lab, name: &str, cause: &str) {
    let (profile, summary) = results(lab, name);
    assert_eq!(profile.count(|it| it.has("enclave_entry")), 0, "{name}");
    assert!(degraded(&summary, "epc_short") >= 10 && notices(&summary, cause) == 1, "{summary:?}");
    assert_eq!(degraded(&summary, "production_enclave"), 0);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_device_is_known_by_its_number_wherever_its_node_lies() {
    let lab = paging(
        r#"
        mkdir /run/jail; mount --rbind / /run/jail; mount --make-rprivate /run/jail
        mknod /run/other c 10 $(stat -c %Lr /dev/sgx_enclave)
        mount -t tmpfs none /run/jail/dev; cp -a /run/other /run/jail/dev/sgx_enclave
        walker jailed chroot /run/jail $walk
        sgxprof list --json >list.json
        recorded jailed

        mkdir /run/dev; cp "$(command -v sleep)" /run/dev/sgx_enclave
        start impostor /run/dev/sgx_enclave 1000
        sgxprof list --json >impostor.json
        "#,
    );
    expect_stacks(&lab, "jailed");
    assert!(lab.read("list.json").contains("enclave.elf"));
    assert!(!lab.read("impostor.json").contains(r#""pid""#));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn many_mappings_a_neighbour_and_an_ended_main_thread_keep_their_stacks() {
    let lab = paging(
        r#"
        walker many $walk --image-gap-pages 30000 --map-gap --by-page
        # Each reading of so many mappings takes a tenth of a second here.
        recorded many 1.5
        walker two ${walk/4400/2300} --beside $ENCLAVE_FP; await two ^ready; recorded two
        walker headless $walk --end-main-thread
        sgxprof list --json >list.json
        recorded headless
        uname -r >release
        "#,
    );
    expect_stacks(&lab, "many");
    expect_stacks(&lab, "two");
    assert_eq!(lab.summary("two.json").enclaves.len(), 2);
    assert!(lab.read("list.json").contains(r#""pid""#));
    let release = lab.read("release");
    match Vec::from_iter(release.split('.').map_while(|it| it.parse::<u32>().ok())) >= vec![6, 9] {
        true => expect_stacks(&lab, "headless"),
        false => expect_unread(&lab, "headless", "main thread has ended"),
    }
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn without_a_mirror_nothing_is_read_even_while_the_epc_is_calm() {
    let lab = paging(
        r#"
        calm="enclave-host $ENCLAVE recursion --parameter 100 --churn --until-eof"
        walker unpaged $calm --close-device; recorded unpaged
        walker closed $calm --close-device
        walker isgx $calm
        walker evicting $walk; end evicting
        recorded closed
        sed s/sgx_enclave/isgx/ /proc/misc >/run/misc; mount --bind /run/misc /proc/misc
        recorded isgx
        "#,
    );
    results(&lab, "unpaged").0.only(|it| it.has("recurse")).at_least(10);
    expect_unread(&lab, "closed", "has closed its descriptor");
    expect_unread(&lab, "isgx", "the driver isgx");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn evicted_pages_stay_charged_to_the_target() {
    let lab = paging(
        r#"
        echo +memory >/sys/fs/cgroup/cgroup.subtree_control
        for name in target joining kept_out contained; do group $name memory.max max; done
        shmem() { echo $1 $(sed -n 's/^shmem //p' /sys/fs/cgroup/$1/memory.stat) >>shmem; }
        walker target $in target ${walk/4400/6000}
        $in joining $(record joining) --cgroup target -d 0.5; shmem joining
        $in kept_out unshare --cgroup $(record kept_out) -p ${pid[target]} -d 0.25; shmem kept_out
        $in kept_out unshare --cgroup sgxprof doctor --json >doctor.json || true
        shmem target; end target
        rmdir /sys/fs/cgroup/target

        # Here ksgxd cannot be seen, and the target is in a cgroup that cannot be entered.
        group target memory.max max
        unshare --pid --fork --mount-proc bash -c "
            sleep 1000 | $in target ${walk/4400/6000} >/run/ready &
            until grep -q ready /run/ready; do sleep 0.02; done
            $in contained unshare --cgroup --mount bash -c '
                umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
                $(record contained) -d 1'
            $(declare -f shmem); shmem contained"
        "#,
    );
    expect_stacks(&lab, "joining");
    let processes = lab.profile("joining.data").samples.into_iter().map(|it| it.command);
    assert_eq!(processes.filter(|it| it.contains("mirror")).count(), 0);
    expect_unread(&lab, "kept_out", "--cgroupns=host");
    assert!(lab.read("doctor.json").contains("--cgroupns=host"));
    assert_eq!(notices(&lab.summary("contained.json"), "--cgroupns=host"), 1);
    let mebibytes = |name| printed::<u64>(&lab.read("shmem"), name) >> 20;
    assert_eq!([mebibytes("joining"), mebibytes("kept_out")], [0, 0]);
    assert!(mebibytes("target") >= 7 && mebibytes("contained") <= 3, "{}", lab.read("shmem"));
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_switch_of_the_preemption_mode_is_followed_without_a_mount_of_debugfs() {
    let lab = paging(
        r#"
        umount /sys/kernel/debug; mkdir /run/debug; mount -t debugfs debugfs /run/debug
        walker target $walk
        start profiler $(record switched) -p ${pid[target]}; await profiler ^Recording
        for mode in voluntary none voluntary; do
            echo $mode >/run/debug/sched/preempt; sleep 0.2
        done
        kill -INT ${pid[profiler]}; finish profiler; end target
        "#,
    );
    let (profile, summary) = results(&lab, "switched");
    let telling = profile.only(|it| it.has("heap_walk") || it.user_leaf() == "[enclave]");
    let mut were_read = Vec::from_iter(telling.samples.iter().map(|it| it.has("heap_walk")));
    were_read.dedup();
    assert_eq!(were_read, [true, false, true]);
    assert!(degraded(&summary, "epc_short") >= 10);
    assert_eq!(notices(&summary, "does not preempt"), 1);
}
