//! Targets that end, change or hold garbage, and paths that they supply.

mod garbage;
mod lifecycle;
mod output;
mod paths;
mod stuck_file;
mod wild;

use e2e::{Lab, Profile, Sample, Summary, printed};

/// Each round of a workload takes one random number, so the checksum follows from their count.
#[track_caller]
fn expect_unharmed(lab: &Lab, job: &str) {
    let output = lab.read(&format!("{job}.log"));
    let next = |state: u32, _| state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    let rounds: u64 = printed(&output, "rounds");
    assert!(rounds > 0, "{job} has done nothing");
    assert_eq!(printed::<u32>(&output, "checksum"), (0..rounds).fold(1, next), "{job}");
}

fn is_marked(sample: &Sample) -> bool {
    sample.has("[cut]") || sample.has("[enclave]")
}

/// The summary has every sample of the file, and a cause for each that is not whole.
#[track_caller]
fn expect_all_counted(profile: &Profile, summary: &Summary) {
    println!("degraded: {:?}, lost: {:?}", summary.degraded, summary.lost);
    assert_eq!(summary.samples.total, profile.samples.len());
    assert_eq!(summary.degraded.values().sum::<usize>(), profile.count(is_marked));
}
