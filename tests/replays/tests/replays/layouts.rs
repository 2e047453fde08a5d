//! The enclave's geometry and its image are found by the architecture alone.

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::Pid;
use sgxprof_core::mapping::{Backing, Mapping};

use crate::call_graphs::is_whole_in_shares;
use crate::replay::{Replay, read_trace};
use crate::stacks::HOST;

/// The process, and the lowest address at which it has mapped its enclave. The image lies there.
fn lowest_mapping(trace: &str) -> (Pid, Addr) {
    let trace = read_trace(trace);
    let process = &trace.steps.last().unwrap().processes[0];
    let lines = trace.bytes(process.maps).split(|byte| *byte == b'\n');
    let mut mappings = lines.filter_map(Mapping::parse).map(|(mapping, _)| mapping);
    (process.pid, mappings.find(|mapping| mapping.backing == Backing::Enclave).unwrap().range.start)
}

#[test]
fn odd_layouts_give_whole_stacks_and_the_true_geometry() {
    for (trace, ssa_frame_pages, image_gap_pages, threads) in
        [("far-ssa", 3, 37, 3), ("base-zero", 1, 16, 1), ("shares", 1, 0, 1)]
    {
        let stacks = Replay::of(trace).expect(trace);
        stacks.expect_share(99, is_whole_in_shares);
        assert_eq!(stacks.facts.enclave_threads.len(), threads, "{trace}");
        let (pid, image_start) = lowest_mapping(trace);
        let [enclave] = &stacks.facts.enclaves[..] else { panic!("{:?}", stacks.facts.enclaves) };
        assert_eq!((enclave.pid, enclave.debug), (pid, true));
        assert_eq!(enclave.base, Some(image_start.minus(image_gap_pages * PAGE)));
        assert_eq!(enclave.base == Some(Addr(0)), trace == "base-zero");
        assert_eq!(enclave.ssa_frame_size, Some(ssa_frame_pages * PAGE));
        let [image] = &enclave.images[..] else { panic!("{enclave:?}") };
        assert_eq!(image.address, image_start);
        assert_eq!(image.path.as_deref(), Some("/run/replay/enclave.elf"));
        assert_eq!(image.build_id.as_ref().map(|id| id.to_string().len()), Some(40), "{image:?}");
    }
}

#[test]
fn a_production_enclave_is_one_frame_under_its_host_caller() {
    let stacks = Replay::of("production").expect("production");
    stacks.expect_share(99, |stack| stack == format!("{HOST};[enclave]"));
    let hidden = stacks.count(|stack| stack.ends_with("[enclave]"));
    assert_eq!(stacks.facts.flaws["production_enclave"], hidden);
    assert!(matches!(&stacks.facts.enclaves[..], [enclave] if !enclave.debug));
}
