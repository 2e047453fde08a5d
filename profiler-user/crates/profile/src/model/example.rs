//! Profiles for tests, from text.

use std::time::Duration;

use sgxprof_core::event::Event;
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::image::Identity;
use sgxprof_core::place::Place;

use super::{Cell, Frame, Function, Profile, StackId, Thread, ThreadId, Unit, Weight};

/// The period of each sample.
pub const PERIOD: u64 = 1_000_000;

impl Profile {
    /// One second of one thread. Each stack goes from the root to the leaf, and comes with its number
    /// of samples. A name is the host's unless it begins with `e:` or `k:`; `[name]` is a marker.
    pub fn example(event: Event, stacks: &[(&[&str], u64)]) -> Self {
        let thread = Thread { pid: Pid(7), tid: Tid(7), name: "app".into(), label: None };
        let duration = Some(Duration::from_secs(1));
        Self { duration, threads: vec![thread], ..Self::default() }.with(event, stacks)
    }

    /// Adds another event.
    pub fn with(mut self, event: Event, stacks: &[(&[&str], u64)]) -> Self {
        let samples_of_event = self.events.entry(event).or_default();
        samples_of_event.unit = if event == Event::Aex { Unit::Count } else { Unit::Nanoseconds };
        for (names, samples) in stacks {
            let stack = names.iter().fold(StackId::default(), |callers, name| {
                let function = self.stacks.function(function(name));
                let frame = self.stacks.frame(Frame { function, source: None, is_inlined: false });
                self.stacks.push(callers, frame)
            });
            let weight = Weight { samples: *samples, value: samples * PERIOD };
            samples_of_event.cells.push(Cell { stack, thread: ThreadId(0), slot: 0, weight });
            samples_of_event.total += weight;
        }
        samples_of_event.cells.sort_by_key(|cell| cell.stack);
        samples_of_event.by_thread.insert(ThreadId(0), samples_of_event.total);
        self
    }
}

fn function(name: &str) -> Function {
    let (place, image, name) = match name.split_at_checked(2) {
        Some(("e:", name)) => (Place::Enclave, "enclave.so", name),
        Some(("k:", name)) => (Place::Kernel, "[kernel]", name),
        _ => (Place::Host, "app", name),
    };
    let is_marker = name.starts_with('[');
    let image = if is_marker { "" } else { image };
    Function { is_marker, ..Function::new(Identity::of_symbol(name), place, image.into()) }
}
