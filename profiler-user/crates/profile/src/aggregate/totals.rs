//! What live samples add to the totals of a file or of a whole recording.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::cause::Cause;
use sgxprof_core::event::{Event, EventSample, Group, Row};
use sgxprof_core::ids::{Pid, nanos};
use sgxprof_core::image::MappedImage;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Frame, Sample, SampledEnclave, Trigger};
use sgxprof_os::kernel::KernelSymbols;

use super::naming::{FunctionKey, place_of};
use super::{Function, FunctionSums, IdleSigns, IdleSums, Sums, Weight};
use crate::schema::{
    Enclave, Estimate, EventTotals, FunctionEstimate, IdlePart, ListedImage, LongEvent, by_key,
};

const MAX_ENCLAVES: usize = 10_000;
/// The most images of all enclaves together.
const MAX_IMAGES: usize = 100_000;
/// The most functions that are kept apart for one event.
const MAX_FUNCTIONS: usize = 10_000;

const LISTED_FUNCTIONS: usize = 20;
const LISTED_LONG_EVENTS: usize = 10;

pub struct SampleTotals {
    pub ticks: TickCounts,
    events: BTreeMap<Event, EventSamples>,
    enclaves: Sums<(Pid, Option<Addr>), SampledFacts>,
    /// The images that may still be listed. An eviction of enclaves frees some.
    spare_images: usize,
}

/// The samples of `cpu`.
#[derive(Clone, Debug, Default)]
pub struct TickCounts {
    by_place: [Weight; 4],
    pub degraded: BTreeMap<Cause, u64>,
    /// The time in enclaves that fell on the instruction after an EENTER or an EEXIT.
    pub transition_nanos: u64,
}

impl TickCounts {
    pub fn of(&self, place: Place) -> Weight {
        self.by_place[place as usize]
    }

    pub fn total(&self) -> Weight {
        self.by_place.into_iter().sum()
    }

    /// A place's part of the CPU time, from 0 to 1. Periods differ, so counts would not tell.
    pub fn share(&self, place: Place) -> f64 {
        self.of(place).value as f64 / self.total().value.max(1) as f64
    }
}

struct SampledFacts {
    enclave: Enclave,
    samples: u64,
}

impl Default for SampleTotals {
    fn default() -> Self {
        let (ticks, events) = Default::default();
        let enclaves = Sums::new(MAX_ENCLAVES, |facts: &SampledFacts| facts.samples);
        Self { ticks, events, enclaves, spare_images: MAX_IMAGES }
    }
}

impl SampleTotals {
    /// `new_images` are the images of enclaves that this sample is the first of its file to show.
    #[inline]
    pub fn add(&mut self, sample: &Sample, new_images: &[MappedImage]) {
        if let Some(enclave) = sample.enclave {
            self.add_enclave(sample, enclave, new_images);
        }
        match sample.trigger {
            Trigger::Tick { period, is_transition } => {
                let ticks = &mut self.ticks;
                ticks.by_place[sample.place as usize] += Weight::of_sample(nanos(period));
                if is_transition && sample.place == Place::Enclave {
                    ticks.transition_nanos += nanos(period);
                }
                if let Some(flaw) = sample.flaw {
                    *ticks.degraded.entry(flaw).or_default() += 1;
                }
            }
            Trigger::Event(event) => self.events.entry(event.event).or_default().add(sample, event),
        }
    }

    fn add_enclave(&mut self, sample: &Sample, seen: SampledEnclave, new_images: &[MappedImage]) {
        let SampledEnclave { base, ssa_frame_size, is_simulated } = seen;
        let (program, is_debug) = (sample.program, is_simulated || base.is_some());
        // From outside a debug enclave, only its images tell something new.
        if is_debug && ssa_frame_size.is_none() && new_images.is_empty() {
            return;
        }
        if new_images.len() > self.spare_images {
            let listed = self.enclaves.iter().map(|(_, facts)| facts.enclave.images.len());
            self.spare_images = MAX_IMAGES - listed.sum::<usize>();
        }
        let new = || {
            let enclave = Enclave {
                pid: program.pid,
                container: program.container.clone(),
                base,
                debug: is_debug,
                simulated: is_simulated,
                ..Enclave::default()
            };
            SampledFacts { enclave, samples: 0 }
        };
        let SampledFacts { enclave, samples } = self.enclaves.entry((program.pid, base), new);
        *samples += 1;
        enclave.ssa_frame_size = enclave.ssa_frame_size.or(ssa_frame_size);
        if enclave.runtime.is_none() {
            enclave.runtime = program.runtime.map(String::from);
        }
        for image in new_images.iter().take(self.spare_images).map(ListedImage::of) {
            if !enclave.images.contains(&image) {
                enclave.images.push(image);
                self.spare_images -= 1;
            }
        }
    }

    /// The samples of all events, `cpu` included.
    pub fn samples(&self) -> u64 {
        self.ticks.total().samples + self.events.values().map(|event| event.samples).sum::<u64>()
    }

    /// Every reason for which a sample of any event had an incomplete stack.
    pub fn causes(&self) -> impl Iterator<Item = Cause> {
        let of_events = self.events.values().flat_map(|event| event.degraded.keys());
        self.ticks.degraded.keys().chain(of_events).copied()
    }

    /// They are sorted by process and base.
    pub fn enclaves(&self) -> Vec<Enclave> {
        let mut all = Vec::from_iter(self.enclaves.iter().map(|(_, facts)| facts.enclave.clone()));
        all.sort_unstable_by_key(|enclave| (enclave.pid, enclave.base));
        all
    }

    /// The parts of an event's exact rows in which a runtime's helper threads waited for work.
    pub fn idle_parts(&self, event: Event, rows: &[Row]) -> Vec<IdlePart> {
        self.events.get(&event).map_or(Vec::new(), |sums| sums.idle.parts(rows))
    }

    /// The fields of an event's totals that come from its samples. The kernel's counters give the rest.
    pub fn of_event(&self, event: Event) -> EventTotals {
        let Some(sums) = self.events.get(&event) else { return EventTotals::default() };
        let estimate = |weight: Weight| Estimate {
            count: weight.samples,
            nanos: sgxprof_core::event::is_timed(event).then_some(weight.value),
        };
        let functions =
            FunctionSums::ranked([&sums.functions], |()| true, &KernelSymbols::default());
        let functions = functions.into_iter().take(LISTED_FUNCTIONS).map(|sum| FunctionEstimate {
            name: sum.function.name.to_string(),
            file: sum.file().map(String::from),
            line: sum.line,
            estimate: estimate(sum.weight.own),
        });
        let details = sums.details.iter().map(|(name, sum)| (name.to_string(), estimate(*sum)));
        EventTotals {
            samples: sums.samples,
            degraded: by_key(&sums.degraded),
            functions: functions.collect(),
            details: details.collect(),
            longest: sums.longest.clone(),
            ..EventTotals::default()
        }
    }
}

/// The samples of one event other than `cpu`. In its weights, `samples` counts the events that the
/// samples stand for.
struct EventSamples {
    samples: u64,
    degraded: BTreeMap<Cause, u64>,
    functions: FunctionSums,
    /// Faults by region, or exceptions by instruction.
    details: BTreeMap<&'static str, Weight>,
    /// The longest comes first.
    longest: Vec<LongEvent>,
    idle: IdleSums,
    /// It saves naming every frame of every sample.
    idle_signs: FxHashMap<FunctionKey, IdleSigns>,
}

impl Default for EventSamples {
    fn default() -> Self {
        let (samples, degraded, details, longest, idle, idle_signs) = Default::default();
        let functions = FunctionSums::with_limit(MAX_FUNCTIONS);
        Self { samples, degraded, functions, details, longest, idle, idle_signs }
    }
}

impl EventSamples {
    fn add(&mut self, sample: &Sample, event: &EventSample) {
        let weight = Weight { samples: event.weight.into(), value: event.period() };
        self.samples += 1;
        if let Some(flaw) = sample.flaw {
            *self.degraded.entry(flaw).or_default() += 1;
        }
        if IdleSigns::can_show_in(event.event) {
            let is_idle = self.is_idle(sample, event);
            let nanos = event.nanos.unwrap_or(0);
            self.idle.add((event.group, &event.name), is_idle, event.weight, nanos);
            if is_idle {
                return;
            }
        }
        if let Some(detail) = event.region.or(event.instruction) {
            *self.details.entry(detail).or_default() += weight;
        }
        let is_applications =
            !event.group.is_apart() && self.functions.add_application((), sample, weight);
        if !is_applications && matches!(event.group, Group::Exit | Group::Fault) {
            self.functions.add_interrupted((), sample, weight);
        }
        let rank = self.longest.partition_point(|long| long.sample.nanos >= event.nanos);
        if event.nanos.is_some() && rank < LISTED_LONG_EVENTS && !event.group.is_apart() {
            let name = |frame| Function::of_frame(frame, place_of(frame)).name.to_string();
            let long = LongEvent {
                pid: sample.task.pid,
                tid: sample.task.tid,
                time_nanos: sample.time.0,
                sample: event.clone(),
                stack: sample.frames.iter().rev().map(name).collect(),
                sources: sources(sample.frames),
            };
            self.longest.insert(rank, long);
            self.longest.truncate(LISTED_LONG_EVENTS);
        }
    }

    fn is_idle(&mut self, sample: &Sample, event: &EventSample) -> bool {
        if self.idle_signs.len() >= MAX_FUNCTIONS {
            self.idle_signs.clear();
        }
        let of_frame = |frame: &Frame| {
            let new = || IdleSigns::of(&Function::of_frame(frame, place_of(frame)));
            *self.idle_signs.entry(FunctionKey::of(frame)).or_insert_with(new)
        };
        let native = sample.frames.iter().filter(|frame| matches!(frame, Frame::Native { .. }));
        let marker = Function::without_image(&format!("[{}]", event.title()), Place::Host);
        (native.map(of_frame).sum::<IdleSigns>() | IdleSigns::of(&marker)).is_idle()
    }
}

/// The file and line of each interpreted frame, from the root on. It is empty if there is none.
fn sources(frames: &[Frame]) -> Vec<Option<String>> {
    let source = |frame: &Frame| {
        let Frame::Interpreted(frame) = frame else { return None };
        let line = frame.line.map(|line| format!(":{line}")).unwrap_or_default();
        Some(format!("{}{line}", frame.function.file.as_ref()?))
    };
    let all = Vec::from_iter(frames.iter().rev().map(source));
    if all.iter().any(Option::is_some) { all } else { Vec::new() }
}
