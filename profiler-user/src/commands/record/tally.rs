//! The counts that the closing summary reports.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::Serialize;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::cause::Cause;
use sgxprof_core::enclave::StateError;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::{Identity, ImageFacts, MappedImage, Shown, distinct_names};
use sgxprof_core::place::Place;
use sgxprof_core::sampler::{Boundary, CaptureHeader, WhyUnread};
use sgxprof_core::unwind::RulesId;
use sgxprof_live::processes::Process;
use sgxprof_os::cgroup::container_of;

/// The most enclaves that a summary lists.
const MAX_ENCLAVES: usize = 10_000;

/// The most images of all enclaves together.
const MAX_IMAGES: usize = 100_000;

/// With more functions than this, the half with the least time is counted as unknown.
const MAX_FUNCTIONS: usize = 50_000;

pub const UNKNOWN: &str = "[unknown]";

#[derive(Debug, Serialize)]
pub struct EnclaveFacts {
    pub pid: Pid,
    pub container: Option<String>,
    pub runtime: Option<&'static str>,
    /// Not known of a production enclave.
    pub base: Option<Addr>,
    pub debug: bool,
    pub simulated: bool,
    pub ssa_frame_size: Option<u64>,
    pub images: Vec<ImageFacts>,
}

#[derive(Debug, Serialize)]
pub struct TopFunction {
    pub name: String,
    pub place: Place,
    pub percent: f64,
}

/// A function by its image and its start.
type FunctionKey = Option<(RulesId, ElfAddr)>;

/// Some samples, and the sum of their periods.
#[derive(Clone, Copy, Default)]
struct Weight {
    samples: u64,
    time: Duration,
}

#[derive(Default)]
pub struct Tally {
    places: BTreeMap<Place, Weight>,
    pub degraded: BTreeMap<Cause, u64>,
    /// The two above, of the samples that are known to be in the file.
    settled: (BTreeMap<Place, Weight>, BTreeMap<Cause, u64>),
    /// The samples that a full disk has cost.
    pub without_room: u64,
    /// The CPU time of those, and of the ones that are not known to be in the file yet.
    pub time_without_room: Duration,
    unsettled_time: Duration,
    pub deepest: usize,
    /// The time on the instruction after an EENTER or an EEXIT.
    pub transitions: Duration,
    /// How often the kernel had to drop reports of process changes.
    pub changes_lost: u64,
    pub enclaves: BTreeMap<(Pid, Option<Addr>), EnclaveFacts>,
    images: usize,
    user_time: FxHashMap<(Place, FunctionKey), (Identity, Duration)>,
    kernel_time: BTreeMap<Addr, Duration>,
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.places.values().map(|it| it.samples).sum()
    }

    pub fn samples_in(&self, place: Place) -> u64 {
        self.places.get(&place).map_or(0, |it| it.samples)
    }

    pub fn time_in(&self, place: Place) -> Duration {
        self.places.get(&place).map_or(Duration::ZERO, |it| it.time)
    }

    /// Each place's part of the CPU time, from 0 to 1. Periods differ, so counts would not tell.
    pub fn shares(&self) -> BTreeMap<Place, f64> {
        let share = |weight: &Weight| weight.time.div_duration_f64(self.cpu_time());
        let places = self.places.iter().filter(|(_, weight)| !weight.time.is_zero());
        places.map(|(place, weight)| (*place, share(weight))).collect()
    }

    pub fn cpu_time(&self) -> Duration {
        self.places.values().map(|it| it.time).sum()
    }

    pub fn count(&mut self, place: Place, flaw: Option<Cause>, period: Duration) {
        self.unsettled_time += period;
        let weight = self.places.entry(place).or_default();
        weight.samples += 1;
        weight.time += period;
        if let Some(flaw) = flaw {
            *self.degraded.entry(flaw).or_default() += 1;
        }
    }

    /// All that has been counted is in the file.
    pub fn settle(&mut self) {
        self.settled = (self.places.clone(), self.degraded.clone());
        self.unsettled_time = Duration::ZERO;
    }

    /// The rest, which are `samples` of all events, will never get there.
    pub fn lose_unsettled(&mut self, samples: u64) {
        (self.places, self.degraded) = self.settled.clone();
        self.without_room += samples;
        self.time_without_room += std::mem::take(&mut self.unsettled_time);
    }

    pub fn charge_kernel(&mut self, at: Addr, period: Duration) {
        *self.kernel_time.entry(at).or_default() += period;
    }

    pub fn charge(
        &mut self,
        place: Place,
        image: Option<&MappedImage>,
        at: Addr,
        period: Duration,
    ) {
        let symbol =
            image.and_then(|it| Some((&it.image, it.image.symbols.at(it.bias().remove(at))?)));
        let key = symbol.map(|(image, symbol)| (image.rules.id, symbol.start));
        let name =
            || symbol.map_or(Identity::named(UNKNOWN), |(image, it)| image.symbols.identity(it));
        self.user_time.entry((place, key)).or_insert_with(|| (name(), Duration::ZERO)).1 += period;
        if self.user_time.len() > MAX_FUNCTIONS {
            let mut all: Vec<_> = self.user_time.drain().collect();
            all.sort_unstable_by_key(|(_, (_, time))| *time);
            self.user_time.extend(all.drain(MAX_FUNCTIONS / 2..));
            for ((place, _), (_, time)) in all {
                self.charge(place, None, at, time);
            }
        }
    }

    /// Adds what a sample has shown of its enclave.
    pub fn note_enclave(
        &mut self,
        header: &CaptureHeader,
        process: &Process,
        new_images: &[MappedImage],
    ) {
        let hints = process.findings.hints.as_ref();
        let (base, ssa_frame_size, simulated) = match (header.boundary, new_images.first()) {
            (Boundary::Inside { geometry, .. }, _) => {
                (Some(geometry.base), Some(geometry.frame_size), false)
            }
            (Boundary::Unread(WhyUnread::State(StateError::Production)), _) => (None, None, false),
            (_, Some(placed)) => {
                let listed = hints.iter().flat_map(|it| &it.enclaves).map(|it| it.base);
                let base = listed.filter(|base| *base <= placed.start()).max();
                // A runtime that lists no enclave has one image, at its base.
                let simulated = process.findings.is_simulated();
                (base.or((!simulated).then(|| placed.start())), None, simulated)
            }
            _ => return,
        };
        let pid = process.pid;
        if self.enclaves.len() < MAX_ENCLAVES || self.enclaves.contains_key(&(pid, base)) {
            let facts = self.enclaves.entry((pid, base)).or_insert_with(|| EnclaveFacts {
                pid,
                container: container_of(pid),
                runtime: None,
                base,
                debug: simulated || base.is_some(),
                simulated,
                ssa_frame_size,
                images: Vec::new(),
            });
            facts.runtime = facts.runtime.or(hints.map(|hints| hints.runtime));
            facts.ssa_frame_size = facts.ssa_frame_size.or(ssa_frame_size);
            let before = facts.images.len();
            new_images.iter().take(MAX_IMAGES - self.images).for_each(|placed| facts.add(placed));
            self.images += facts.images.len() - before;
        }
    }

    /// In rising order.
    pub fn kernel_addresses(&self) -> impl Iterator<Item = Addr> {
        self.kernel_time.keys().copied()
    }

    /// The functions with the most time of their own. `kernel_names` go with [`Self::kernel_addresses`].
    pub fn top<'a>(
        &'a self,
        kernel_names: impl Iterator<Item = Option<&'a str>>,
        most: usize,
    ) -> Vec<TopFunction> {
        let shown = self.user_time.iter().map(|((place, _), (it, _))| Shown::alone(it, *place));
        let names = distinct_names(&Vec::from_iter(shown));
        let user = self.user_time.iter().zip(&names);
        let user = user.map(|(((place, _), (_, time)), name)| ((&**name, *place), *time));
        let kernel = kernel_names.map(|name| (name.unwrap_or(UNKNOWN), Place::Kernel));
        let mut times: BTreeMap<_, Duration> = BTreeMap::new();
        for (function, time) in user.chain(kernel.zip(self.kernel_time.values().copied())) {
            *times.entry(function).or_default() += time;
        }
        let total: Duration = times.values().sum();
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        let top = |((name, place), time): ((&str, Place), Duration)| {
            let percent = (time.div_duration_f64(total) * 10_000.0).round() / 100.0;
            TopFunction { name: name.to_owned(), place, percent }
        };
        times.into_iter().take(most).map(top).collect()
    }
}

impl EnclaveFacts {
    fn add(&mut self, placed: &MappedImage) {
        let facts = ImageFacts::of(placed);
        if !self.images.contains(&facts) {
            self.images.push(facts);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_share_the_time_that_is_in_the_file_and_not_the_samples() {
        let mut tally = Tally::default();
        (0..9).for_each(|_| tally.count(Place::Enclave, None, Duration::from_secs(1)));
        tally.count(Place::Kernel, None, Duration::from_secs(3));
        tally.settle();
        tally.count(Place::Host, None, Duration::from_secs(5));
        tally.lose_unsettled(1);
        assert_eq!(tally.shares(), [(Place::Enclave, 0.75), (Place::Kernel, 0.25)].into());
    }

    #[test]
    fn overloads_are_apart_and_a_cold_part_is_with_its_function() {
        let source = "at _Z1fi; ret; at _Z1fl; ret; place _Z1fl.cold; ret";
        let image = MappedImage::new(
            sgxprof_core::runtime::assemble(source, true).into(),
            Default::default(),
        );
        let mut tally = Tally::default();
        for (name, seconds) in [("_Z1fi", 6), ("_Z1fl", 3), ("_Z1fl.cold", 1)] {
            let at = image.bias().apply(image.image.symbol(name).unwrap().start);
            tally.charge(Place::Host, Some(&image), at, Duration::from_secs(seconds));
        }
        let top = tally.top(std::iter::empty(), 5);
        let top = Vec::from_iter(top.iter().map(|it| (&*it.name, it.percent)));
        assert_eq!(top, [("f(int)", 60.0), ("f(long)", 40.0)]);
    }
}
