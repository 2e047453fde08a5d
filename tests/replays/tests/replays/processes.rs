//! Processes that fork, call `exec` and map other code, and the ways to choose them.

use crate::call_graphs::is_whole_in_shares;
use crate::replay::{Replay, Targets};
use crate::stacks::Stacks;

/// Checks the stacks of `programs/processes.c`, and returns how many of them are cut.
#[track_caller]
fn expect_true_names(stacks: &Stacks) -> u64 {
    let phases = [
        "before_fork",
        "in_child",
        "after_exec",
        "call_first;plugin_entry;in_first",
        "call_second;plugin_entry;in_second",
    ]
    .map(|calls| format!("_start;program_main;{calls}"));
    for phase in &phases {
        stacks.expect_share(5, |stack| stack == phase);
    }
    // Until a reader hears of a change it goes by the old code, so only its leaves are trusted.
    let is_cut = |stack: &str| ["[cut];after_exec", "[cut];in_second"].contains(&stack);
    let is_known = |stack: &str| is_cut(stack) || phases.iter().any(|phase| phase == stack);
    assert_eq!(stacks.count(|stack| !is_known(stack) && !stack.ends_with("_[k]")), 0);
    stacks.count(is_cut)
}

#[test]
fn each_sample_has_the_names_of_its_own_program_and_mappings() {
    let cut = expect_true_names(&Replay::of("processes").expect("processes"));
    assert!(cut <= 2, "{cut} ticks are cut, at two changes");
}

#[test]
fn a_reader_that_lags_behind_the_changes_gives_no_wrong_stack() {
    let stacks = Replay::of("processes").steps_per_round(4).expect("processes.lagging");
    let cut = expect_true_names(&stacks);
    assert!(cut <= 2 * 4, "{cut} ticks are cut, at two changes");
}

#[test]
fn a_running_enclave_is_whole_from_the_first_tick() {
    let stacks = Replay::of("shares").targets(Targets::Running).expect("shares.running");
    stacks.expect_share(99, is_whole_in_shares);
}

#[test]
fn a_new_enclave_is_found_by_its_mappings() {
    let stacks = Replay::of("shares").targets(Targets::AnyEnclave).expect("shares.any-enclave");
    stacks.expect_share(99, is_whole_in_shares);
}
