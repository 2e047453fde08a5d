//! The modes of `--call-graph`, their limits and their cuts.

use sgxprof_core::place::CallGraph;
use sgxprof_core::unwind::UnwindMethod;

use crate::replay::{Replay, Targets};
use crate::stacks::{HOST, in_enclave, whole};

const FP: CallGraph = CallGraph::Unwind(UnwindMethod::FramePointer);

const LEVELS: &str =
    "shares level_1 level_2 level_3 level_4 level_5 level_6 level_7 level_8 level_9";
const LEAVES: [&str; 3] = ["share_60", "share_30", "share_10"];

/// The descent and the way back take under 2% of a round, but a deep trace has only some ten ticks.
const AT_THE_BOTTOM: u64 = 95;

/// Whether it is a whole stack of the workload `shares`, in one of its leaves.
pub fn is_whole_in_shares(stack: &str) -> bool {
    LEAVES.iter().any(|leaf| stack == whole(&format!("{LEVELS} {leaf}")))
}

/// Whether the program can be at this stack: it is `deepest`, or that of one of its callers.
pub fn leads_to(deepest: &str, stack: &str) -> bool {
    format!("{deepest};").starts_with(&format!("{stack};"))
}

fn recursion(depth: usize) -> String {
    format!("recursion {}recursion_leaf", "recurse ".repeat(depth))
}

/// Whether the workload `trees` can be at this stack.
fn is_in_one_tree(stack: &str) -> bool {
    ["oak", "elm"].iter().any(|tree| {
        let path = format!("trees {tree}_1 {tree}_2 {tree}_3 {tree}_4 {tree}_5 {tree}_6");
        leads_to(&whole(&path), stack)
    })
}

#[test]
fn two_call_trees_that_take_turns_are_never_mixed() {
    for trace in ["trees", "trees-fp"] {
        let stacks = Replay::of(trace).expect(trace);
        stacks.expect_all(is_in_one_tree);
        for tree in ["oak_1", "elm_1"] {
            stacks.expect_share(25, |stack| stack.contains(tree));
        }
    }
}

#[test]
fn fp_mixes_no_trees_either() {
    let stacks = Replay::of("trees-fp").call_graph(FP).expect("trees-fp.fp");
    stacks.expect_all(|stack| !(stack.contains("oak") && stack.contains("elm")));
    // A walk by frame pointers misses the caller during the few instructions of a prologue.
    stacks.expect_share(80, is_in_one_tree);
}

#[test]
fn frames_of_many_sizes_are_whole_without_frame_pointers() {
    let stacks = Replay::of("shares").expect("shares");
    stacks.expect_share(99, is_whole_in_shares);
    let [most, middle, least] = LEAVES.map(|leaf| stacks.count(|stack| stack.contains(leaf)));
    assert!(most > middle && middle > least && least > 0, "{most}, {middle} and {least} ticks");
}

#[test]
fn recursion_is_whole_300_deep_over_40_kib_and_1000_deep() {
    for (replay, name, depth) in [
        (Replay::of("recursion-300"), "recursion-300", 300),
        (Replay::of("recursion-300-fp").call_graph(FP), "recursion-300-fp.fp", 300),
        (Replay::of("recursion-1000").targets(Targets::Running), "recursion-1000.running", 1000),
    ] {
        let (stacks, deepest) = (replay.expect(name), whole(&recursion(depth)));
        stacks.expect_all(|stack| leads_to(&deepest, stack));
        stacks.expect_share(AT_THE_BOTTOM, |stack| stack == deepest);
    }
}

#[test]
fn a_stack_that_is_copied_while_its_image_loads_is_cut_at_64_kib() {
    let stacks = Replay::of("recursion-1000").expect("recursion-1000");
    // A frame of `recurse` takes 160 bytes.
    let is_cut_there = |stack: &str| {
        stack.contains("[cut]") && (400..=410).contains(&stack.matches("recurse_[e]").count())
    };
    stacks.expect_all(|stack| is_cut_there(stack) || leads_to(&whole(&recursion(1000)), stack));
    assert_eq!((stacks.count(is_cut_there), stacks.facts.flaws["copy_too_short"]), (1, 1));
}

#[test]
fn stacks_reach_1024_frames_and_mark_the_cut() {
    let cut = in_enclave(&format!("[cut] {}recursion_leaf", "recurse ".repeat(1023)));
    for (replay, name) in [
        (Replay::of("recursion-1500"), "recursion-1500.running"),
        (Replay::of("recursion-1500-fp").call_graph(FP), "recursion-1500-fp.fp.running"),
    ] {
        let stacks = replay.targets(Targets::Running).expect(name);
        stacks.expect_share(AT_THE_BOTTOM, |stack| stack == format!("{HOST};{cut}"));
        assert_eq!(stacks.facts.flaws["too_deep"], stacks.count(|stack| stack.contains("[cut]")));
    }
}

#[test]
fn auto_follows_expressions_and_any_register() {
    let odd = whole("odd_frames cfa_by_expression cfa_in_r12 odd_leaf");
    Replay::of("odd-frames").expect("odd-frames").expect_share(99, |stack| stack == odd);
    let misaligned = whole("misaligned_pointer frame_with_misaligned_pointer odd_leaf");
    let stacks = Replay::of("misaligned-pointer").expect("misaligned-pointer");
    stacks.expect_share(99, |stack| stack == misaligned);
}

#[test]
fn auto_falls_back_to_frame_pointers() {
    Replay::of("shares-no-tables").expect("shares-no-tables").expect_share(99, is_whole_in_shares);
    let missing = whole("missing_table frame_without_table odd_leaf");
    Replay::of("missing-table").expect("missing-table").expect_share(99, |stack| stack == missing);
}

#[test]
fn fp_follows_good_pointers_and_stops_at_bad_ones() {
    let good = Replay::of("shares-fp").call_graph(FP).expect("shares-fp.fp");
    good.expect_share(99, is_whole_in_shares);
    let above_host = |names| format!("{HOST};{}", in_enclave(names));
    let misaligned =
        Replay::of("misaligned-pointer").call_graph(FP).expect("misaligned-pointer.fp");
    let cut = above_host("[cut] frame_with_misaligned_pointer odd_leaf");
    misaligned.expect_share(99, |stack| stack == cut);
    // The record that points at itself holds a true return address, which may be used or not.
    let circular = Replay::of("circular-pointer").call_graph(FP).expect("circular-pointer.fp");
    let cuts = [
        above_host("[cut] frame_with_circular_pointer odd_leaf"),
        above_host("[cut] circular_pointer frame_with_circular_pointer odd_leaf"),
    ];
    circular.expect_share(99, |stack| cuts.iter().any(|cut| cut == stack));
}

#[test]
fn none_stores_the_instruction_alone() {
    let stacks = Replay::of("shares").call_graph(CallGraph::None).expect("shares.none");
    assert_eq!(stacks.count(|stack| stack.contains(';')), 0);
    stacks.expect_share(90, |stack| LEAVES.iter().any(|leaf| stack == in_enclave(leaf)));
}

#[test]
fn dwarf_stores_a_stack_that_a_report_unwinds() {
    let stacks = Replay::of("shares").call_graph(CallGraph::Dwarf(8192)).expect("shares.dwarf");
    stacks.expect_share(99, |stack| is_whole_in_shares(&format!("{HOST};{stack}")));
}

#[test]
fn a_32_bit_process_gets_its_leaf_and_a_marked_cut() {
    let auto = Replay::of("32-bit").expect("32-bit");
    let fp = Replay::of("32-bit").call_graph(FP).expect("32-bit.fp");
    for stacks in [auto, fp] {
        stacks.expect_share(90, |stack| LEAVES.iter().any(|leaf| stack == format!("[cut];{leaf}")));
        stacks.expect_all(|stack| stack.starts_with("[cut];") && stack.split(';').count() == 2);
    }
}
