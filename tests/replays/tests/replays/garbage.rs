//! Enclaves whose stacks or unwind rules are nonsense.

use crate::replay::Replay;
use crate::stacks::{HOST, in_enclave};

#[test]
fn a_walk_through_garbage_ends_in_a_cut_and_names_its_cause() {
    for (trace, leaf, cause) in [
        ("looping-stack", "in_a_circle", "stack_loop"),
        ("endless-stack", "without_end", "too_deep"),
        ("costly-rules", "with_costly_rules", "bad_unwind_rules"),
        ("wild-stack", "off_its_stack", "unreadable_stack"),
    ] {
        let stacks = Replay::of(trace).expect(trace);
        stacks.expect_all(|stack| {
            let above_cut = stack.strip_prefix(&format!("{HOST};[cut];"));
            above_cut.is_some_and(|frames| frames.split(';').all(|name| name == in_enclave(leaf)))
        });
        assert!(stacks.facts.flaws.contains_key(cause), "{trace}: {:?}", stacks.facts.flaws);
    }
}

#[test]
fn an_overwritten_ssa_costs_the_hosts_callers_only() {
    let expected = in_enclave("enclave_entry enclave_main wild_ssa");
    let stacks = Replay::of("wild-ssa").expect("wild-ssa");
    stacks.expect_all(|stack| stack == format!("[cut];enter_enclave;{expected}"));
}
