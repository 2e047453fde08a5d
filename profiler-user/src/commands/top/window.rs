//! One process's time by function, over the recent past.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::ids::Time;
use sgxprof_core::image::{Identity, Image, MappedImage, Shown, distinct_names};
use sgxprof_core::place::Place;
use sgxprof_core::unwind::RulesId;
use sgxprof_profile::model::UNKNOWN;

use super::snapshot::{Function, Hot, Share};

/// The window moves on in steps of this part of its length.
const SLICES: u32 = 10;

/// Further functions of a slice are counted as unknown.
const MAX_ENTRIES: usize = 20_000;

/// A snapshot has this many functions by their own time, and as many by their total.
const MAX_SHOWN: usize = 500;

/// Some address in the enclave that a sample was in, if that is known.
pub type Anchor = Option<Addr>;

/// One frame of a sample.
pub struct Site<'a> {
    pub place: Place,
    pub image: Option<&'a MappedImage>,
    pub at: Addr,
}

/// A function by its image and its start, as far as they are known.
type FunctionKey = (Place, Option<RulesId>, Option<ElfAddr>);

struct Entry {
    identity: Identity,
    place: Place,
    /// The last part of its file's path.
    image: String,
    own: Duration,
    total: Duration,
    /// The latest sample in `total`, in which a recursive function must count once.
    sample: u64,
}

struct Slice {
    start: Time,
    samples: FxHashMap<Anchor, u64>,
    entries: FxHashMap<(Anchor, FunctionKey), Entry>,
}

pub struct Window {
    length: Duration,
    slices: VecDeque<Slice>,
    samples: u64,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        Self { length, slices: VecDeque::new(), samples: 0 }
    }

    /// The stack goes from the leaf to the root.
    pub fn add<'a>(
        &mut self,
        time: Time,
        anchor: Anchor,
        period: Duration,
        stack: impl Iterator<Item = Site<'a>>,
    ) {
        if self.slices.back().is_none_or(|it| time.since(it.start) >= self.length / SLICES) {
            self.slices.retain(|it| time.since(it.start) <= self.length);
            let (samples, entries) = Default::default();
            self.slices.push_back(Slice { start: time, samples, entries });
        }
        let Slice { samples, entries, .. } = self.slices.back_mut().expect("one was just made");
        *samples.entry(anchor).or_default() += 1;
        self.samples += 1;
        for (depth, Site { place, image, at }) in stack.enumerate() {
            let mut symbol = image.and_then(|it| it.image.symbols.at(it.bias().remove(at)));
            let mut image = image.map(|it| &*it.image);
            let mut key = (place, image.map(|it| it.rules.id), symbol.map(|it| it.start));
            if entries.len() >= MAX_ENTRIES && !entries.contains_key(&(anchor, key)) {
                (key, image, symbol) = ((place, None, None), None, None);
            }
            let entry = entries.entry((anchor, key)).or_insert_with(|| {
                let identity = image.zip(symbol).map(|(image, it)| image.symbols.identity(it));
                Entry::new(place, image, identity)
            });
            if depth == 0 {
                entry.own += period;
            }
            if std::mem::replace(&mut entry.sample, self.samples) != self.samples {
                entry.total += period;
            }
        }
    }

    /// The functions of the samples whose anchors are `wanted`.
    pub fn hot(&self, now: Time, wanted: impl Fn(Anchor) -> bool) -> Hot {
        let mut sums: FxHashMap<_, (&Entry, Duration, Duration)> = FxHashMap::default();
        let (mut samples, mut whole) = (0, Duration::ZERO);
        for slice in self.slices.iter().filter(|it| now.since(it.start) <= self.length) {
            let counts = slice.samples.iter().filter(|(anchor, _)| wanted(**anchor));
            samples += counts.map(|(_, count)| count).sum::<u64>();
            for ((_, key), it) in slice.entries.iter().filter(|((anchor, _), _)| wanted(*anchor)) {
                let (_, own, total) =
                    sums.entry(key).or_insert((it, Duration::ZERO, Duration::ZERO));
                (*own, *total, whole) = (*own + it.own, *total + it.total, whole + it.own);
            }
        }
        let mut sums = Vec::from_iter(sums.into_values());
        sums.sort_unstable_by_key(|(_, own, total)| Reverse((*own, *total)));
        if let Some(rest) = sums.get_mut(MAX_SHOWN..) {
            rest.sort_unstable_by_key(|(_, _, total)| Reverse(*total));
        }
        let percent = |time: Duration| 100.0 * time.div_duration_f64(whole);
        sums.truncate(2 * MAX_SHOWN);
        let names = distinct_names(&Vec::from_iter(sums.iter().map(|(it, ..)| it.shown())));
        let functions = sums.into_iter().zip(names).map(|((it, own, total), name)| Share {
            function: Arc::new(Function { name, place: it.place, image: it.image.clone() }),
            own: percent(own),
            total: percent(total),
        });
        Hot { span: self.length, samples, functions: functions.collect() }
    }
}

impl Entry {
    fn new(place: Place, image: Option<&Image>, identity: Option<Identity>) -> Self {
        let unnamed = if place == Place::Kernel { "[kernel]" } else { UNKNOWN };
        let file = image.and_then(|it| it.name.file_name()).unwrap_or_default();
        Self {
            identity: identity.unwrap_or_else(|| Identity::named(unnamed)),
            place,
            image: file.to_string_lossy().into_owned(),
            own: Duration::ZERO,
            total: Duration::ZERO,
            sample: 0,
        }
    }

    fn shown(&self) -> Shown<'_, Place> {
        let Self { identity, place, image, .. } = self;
        Shown { name: &identity.name, place: *place, image, recording: 0, identity }
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::marker::Marker;
    use sgxprof_core::marker::Marker::{Eenter, Eexit, Jit};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(seconds: u32) -> Time {
        Time(0).plus(seconds * SECOND)
    }

    /// Markers stand for functions, since their image needs no file.
    fn add(window: &mut Window, second: u32, anchor: Anchor, millis: u64, stack: &[Marker]) {
        let image = Marker::image();
        let site =
            |it: &Marker| Site { place: Place::Enclave, image: Some(&image), at: it.address() };
        window.add(at(second), anchor, Duration::from_millis(millis), stack.iter().map(site));
    }

    fn shares(hot: &Hot) -> Vec<(&str, f64, f64)> {
        hot.functions.iter().map(|it| (&*it.function.name, it.own, it.total)).collect()
    }

    #[test]
    fn shares_are_of_time_and_a_recursion_counts_once() {
        let (mut window, image) = (Window::new(10 * SECOND), Marker::image());
        let site =
            |it: Marker| Site { place: Place::Enclave, image: Some(&image), at: it.address() };
        window.add(at(1), None, 3 * SECOND, [Jit, Eexit, Eexit].map(site).into_iter());
        window.add(at(5), None, SECOND, [Eexit].map(site).into_iter());
        let hot = window.hot(at(6), |_| true);
        assert_eq!(shares(&hot), [("[jit]", 75.0, 75.0), ("[eexit]", 25.0, 100.0)]);
        assert_eq!(hot.samples, 2);
    }

    #[test]
    fn old_samples_leave_the_shares_and_the_memory() {
        let mut window = Window::new(10 * SECOND);
        (0..100).for_each(|second| add(&mut window, second, None, 2, &[Jit]));
        assert_eq!(window.slices.len(), SLICES as usize + 1);
        add(&mut window, 105, None, 2, &[Eenter]);
        assert_eq!(shares(&window.hot(at(110), |_| true)), [("[eenter]", 100.0, 100.0)]);
        assert_eq!(window.hot(at(116), |_| true).samples, 0);
    }

    #[test]
    fn an_enclave_has_only_its_own_samples() {
        let mut window = Window::new(10 * SECOND);
        add(&mut window, 1, Some(Addr(0x1000)), 2, &[Jit]);
        add(&mut window, 1, Some(Addr(0x9000)), 2, &[Eenter]);
        let hot = window.hot(at(2), |anchor| anchor == Some(Addr(0x9000)));
        assert_eq!((hot.samples, shares(&hot)), (1, vec![("[eenter]", 100.0, 100.0)]));
    }

    #[test]
    fn overloads_have_names_of_their_own() {
        let image =
            sgxprof_core::runtime::assemble("at _Z1fi; ret; at _Z1fl; ret; at _Z1gi; ret", true);
        let image = MappedImage::new(image.into(), sgxprof_core::addr::Bias::default());
        let mut window = Window::new(10 * SECOND);
        for (name, seconds) in [("_Z1fi", 5), ("_Z1fl", 3), ("_Z1gi", 2)] {
            let address = image.bias().apply(image.image.symbol(name).unwrap().start);
            let site = Site { place: Place::Enclave, image: Some(&image), at: address };
            window.add(at(1), None, seconds * SECOND, [site].into_iter());
        }
        let hot = window.hot(at(2), |_| true);
        assert_eq!(
            shares(&hot),
            [("f(int)", 50.0, 50.0), ("f(long)", 30.0, 30.0), ("g", 20.0, 20.0)]
        );
    }
}
