//! Readers under thrashing, without real-time priority, under quotas and cpusets, and as CPUs come and go.

mod delays;
mod hotplug;
mod mirrors;
mod placement;
mod priority;
mod thrashing;

use e2e::{Lab, Profile, Summary};
use machine::Vm;

/// What the scripts here share. `$in GROUP COMMAND...` runs a command in a cgroup, and `$(record NAME)`
/// is a command that leaves NAME.data and NAME.json.
const SHELL: &str = r#"
    echo '+cpu +cpuset' >/sys/fs/cgroup/cgroup.subtree_control
    # group NAME FILE VALUE: makes a cgroup with that setting.
    group() { mkdir -p /sys/fs/cgroup/$1; echo "$3" >/sys/fs/cgroup/$1/$2; }
    echo 'echo $$ >/sys/fs/cgroup/$1/cgroup.procs; shift; exec "$@"' >/run/in
    in='sh /run/in'
    record() { echo sgxprof record -o $1.data --summary $1.json; }
    # Finishes a job, and frees its name.
    end() { finish $1; rm $PIPES/$1.{in,out}; }
"#;

#[track_caller]
fn in_guest(lab: &Lab, vm: Vm, script: &str) -> machine::Counters {
    lab.in_guest(vm, &[SHELL, script].concat())
}

fn two_cpus() -> Vm {
    Vm::new().cpus(2).slow_clock()
}

/// The worker threads' samples and the summary of one run. The two must agree on the total.
#[track_caller]
fn results(lab: &Lab, name: &str) -> (Profile, Summary) {
    let (profile, summary) =
        (lab.profile(&format!("{name}.data")), lab.summary(&format!("{name}.json")));
    println!("{name}: degraded {:?}, lost {:?}", summary.degraded, summary.lost);
    let profile = profile.event("cpu-clock");
    assert_eq!(profile.samples.len(), summary.samples.total);
    (profile.workers(), summary)
}

fn notices(summary: &Summary, words: &str) -> usize {
    summary.notices.iter().filter(|it| it.contains(words)).count()
}

fn degraded(summary: &Summary, cause: &str) -> usize {
    summary.degraded.get(cause).copied().unwrap_or(0)
}
