//! The last sample of a process's first touches, which stands for all that have no other.
//!
//! Those are the pages since its last stack, and any whose samples were lost. With it, the samples of
//! `memory` add up to the exact count in any reader.

use sgxprof_core::event::{Event, EventSample, Group};
use sgxprof_core::ids::{Cpu, Task, ThreadName, Time};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Frame, Program, Sample, Trigger};

use super::Sink;
use super::context::Context;
use crate::events::FIRST_TOUCH;

pub(super) fn add_unsampled<S: Sink>(
    pages: u64,
    (program, process_name): (&Program, &ThreadName),
    time: Time,
    context: &Context<S>,
) {
    let event = EventSample {
        event: Event::Memory,
        group: Group::Fault,
        name: FIRST_TOUCH.into(),
        weight: u32::try_from(pages).unwrap_or(u32::MAX),
        nanos: None,
        own_nanos: None,
        address: None,
        region: Some("not sampled"),
        instruction: None,
        poll: None,
    };
    let sample = Sample {
        time,
        cpu: Cpu(0),
        task: Task { pid: program.pid, tid: program.pid.main_thread() },
        program,
        process_name,
        thread_name: None,
        trigger: Trigger::Event(&event),
        place: Place::Enclave,
        enclave: None,
        kernel_frames: &[],
        frames: &[Frame::Marker(Marker::Enclave)],
        flaw: None,
        label: None,
        file: None,
        for_perf: None,
    };
    context.with_sink(|sink| sink.add(&sample));
}
