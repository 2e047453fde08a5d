//! Profiles for tests, from text.

use std::time::Duration;

use sgxprof_core::event::Event;
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::image::Identity;
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::place::Place;

use super::{
    Cell, EventProfileBuilder, Frame, Function, Notes, Profile, SourceLine, StackId, Thread,
    ThreadId, Unit, Weight,
};
use crate::schema::EventTotals;

/// The period of each sample.
pub const PERIOD: u64 = 1_000_000;

/// One sample of an event other than `cpu`: its stack as below, its thread, and its JSON.
pub type ExampleSample<'a> = (&'a [&'a str], u32, serde_json::Value);

impl Profile {
    /// Adds an event in the way of a reader. `totals` are the recorder's counts, if it has any.
    pub fn with_samples(
        mut self,
        event: Event,
        samples: &[ExampleSample],
        totals: Option<&EventTotals>,
    ) -> Self {
        let mut builder = EventProfileBuilder::default();
        for (names, thread, json) in samples {
            let notes: Notes = serde_json::from_value(json.clone()).unwrap();
            let markers = Vec::from_iter(notes.markers(event));
            let stack = self.stack(names.iter().copied().chain(markers.iter().map(|it| &**it)));
            let period = notes.nanos.unwrap_or(1) * json["weight"].as_u64().unwrap();
            let cell = Cell { stack, weight: Weight::of_sample(period), ..Cell::default() };
            while self.threads.len() <= *thread as usize {
                let tid = Tid(7 + self.threads.len() as u32);
                self.threads.push(Thread { tid, ..self.threads[0].clone() });
            }
            builder.add(cell, ThreadId(*thread), notes, self.stacks.is_idle(stack, event));
        }
        self.events.insert(event, builder.finish(event, totals, false));
        self
    }

    fn stack<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> StackId {
        names.fold(StackId::default(), |callers, name| {
            let (function, source) = named(name);
            let function = self.stacks.function(function);
            let frame = self.stacks.frame(Frame { function, source, is_inlined: false });
            self.stacks.push(callers, frame)
        })
    }

    /// One second of one thread. Each stack goes from the root to the leaf, and comes with its number
    /// of samples. A name is the host's unless it begins with `e:` or `k:`; `[name]` is a marker.
    pub fn example(event: Event, stacks: &[(&[&str], u64)]) -> Self {
        let thread =
            Thread { pid: Pid(7), tid: Tid(7), name: "app".into(), label: None, host: None };
        let duration = Some(Duration::from_secs(1));
        Self { duration, threads: vec![thread], ..Self::default() }.with(event, stacks)
    }

    /// Adds another event.
    pub fn with(mut self, event: Event, stacks: &[(&[&str], u64)]) -> Self {
        let stacks =
            Vec::from_iter(stacks.iter().map(|it| (self.stack(it.0.iter().copied()), &it.1)));
        let samples_of_event = self.events.entry(event).or_default();
        samples_of_event.unit = Unit::of(event);
        for (stack, samples) in stacks {
            let weight = Weight { samples: *samples, value: samples * PERIOD };
            samples_of_event.cells.push(Cell { stack, weight, count: *samples, ..Cell::default() });
            samples_of_event.total += weight;
        }
        samples_of_event.cells.sort_by_key(|cell| cell.stack);
        samples_of_event.count_by_thread.insert(ThreadId(0), samples_of_event.total.samples);
        samples_of_event.by_thread.insert(ThreadId(0), samples_of_event.total);
        self
    }
}

/// `name@image` is in that image, and `name@file.py:7` is that line of a function in Python.
fn named(text: &str) -> (Function, Option<SourceLine>) {
    let (place, image, text) = match text.split_at_checked(2) {
        Some(("e:", text)) => (Place::Enclave, "enclave.so", text),
        Some(("k:", text)) => (Place::Kernel, "[kernel]", text),
        _ => (Place::Host, "app", text),
    };
    let (name, image) = text.split_once('@').unwrap_or((text, image));
    if let Some((file, line)) = image.rsplit_once(':') {
        let frame = InterpretedFrame::example(name, file, 0);
        let function = Function { place, ..Function::of_interpreted(&frame) };
        return (function, SourceLine::new(file.into(), line.parse().unwrap()));
    }
    let is_marker = name.starts_with('[') && !text.contains('@');
    let image = if is_marker { "" } else { image };
    (Function { is_marker, ..Function::new(Identity::of_symbol(name), place, image.into()) }, None)
}

pub fn function(text: &str) -> Function {
    named(text).0
}
