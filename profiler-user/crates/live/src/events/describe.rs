//! Says what an event was, from its capture and its stack.

use sgxprof_core::addr::Addr;
use sgxprof_core::event::EventSample;
use sgxprof_core::event::poll::Poll;
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::boundary::Callee;
use sgxprof_core::sampler::Capture;
use sgxprof_ebpf::counters::{Key, Kind};
use sgxprof_ebpf::events::RawEvent;
use sgxprof_ebpf::thread::{Cause, State};

use super::naming::{RowName, illegal_instruction};
use crate::images::ProcessCode;
use crate::stacks::{CallStack, Entry};

/// A wait can give two samples: its sleep, and then its time without a CPU.
pub fn describe(
    capture: &Capture,
    callee: Option<&Callee>,
    stack: &CallStack,
    process: &ProcessCode,
) -> Vec<EventSample> {
    let Some(RawEvent { key, weight, nanos, detail, at, .. }) = capture.header.event else {
        return Vec::new();
    };
    let sample_of = |key: &Key, nanos| {
        let RowName { event, group, name } = RowName::of(key, callee)?;
        let (own_nanos, address, region, instruction) = Default::default();
        let (nanos, poll) = (Some(nanos), capture.polls.first().map(Poll::from));
        Some(EventSample {
            event,
            group,
            name,
            weight,
            nanos,
            own_nanos,
            address,
            region,
            instruction,
            poll,
        })
    };
    let Some(mut sample) = sample_of(&key, nanos) else { return Vec::new() };
    match Kind::of(key.kind) {
        Some(Kind::Sleep) => {
            sample.nanos = Some(nanos.saturating_sub(detail));
            let runnable = sample_of(&Key { kind: Kind::Runnable as u32, ..key }, detail);
            let mut both = Vec::from_iter([sample].into_iter().chain(runnable));
            both.retain(|sample| sample.nanos != Some(0));
            if let Some(second) = both.get_mut(1) {
                second.poll = None;
            }
            return both;
        }
        Some(Kind::Ecall) => sample.own_nanos = Some(nanos.saturating_sub(detail)),
        Some(kind @ (Kind::Fault | Kind::Touch)) => {
            sample.nanos = sample.nanos.filter(|_| kind == Kind::Fault);
            sample.address = Some(Addr(detail));
            sample.region = region(Addr(detail), at.is(State::Inside), stack, process);
        }
        // A simulation's exception looks like an AEX to the probes.
        Some(Kind::Aex) if process.is_simulated() => return Vec::new(),
        Some(Kind::Aex) => {
            sample.nanos = None;
            let mut code = [0; 3];
            if key.number == Cause::Exception as u64
                && let Some(Entry::Native(leaf)) = stack.user.first()
                && process.read(leaf.pc.addr(), &mut code).is_ok()
            {
                sample.instruction = illegal_instruction(code);
            }
        }
        _ => {}
    }
    vec![sample]
}

/// Whatever is neither an image nor the stack counts as heap. So without the whole stack, there is
/// no telling.
fn region(
    page: Addr,
    by_code: bool,
    stack: &CallStack,
    process: &ProcessCode,
) -> Option<&'static str> {
    if !by_code {
        Some("thread state")
    } else if stack.search.is_some_and(|search| search.result().is_some()) {
        Some("stack")
    } else if process.regions.enclave_images().any(|image| image.has_page(page)) {
        Some("image")
    } else {
        (stack.flaw.is_none() && stack.search.is_some()).then_some("heap")
    }
}
