//! One process's time by function, over the recent past.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::sample::Sample;
use sgxprof_profile::aggregate::{
    FunctionSums, FunctionWeight, KernelIndex, MissingNames, NativePart, ShownFrames, Weight,
};

use super::snapshot::{FunctionShare, HotFunctions};

/// The window moves on in steps of this part of its length.
const SLICES: u32 = 10;

/// The most functions that one slice keeps apart.
const MAX_FUNCTIONS: usize = 20_000;

/// A snapshot has this many functions by their own time, and as many by their total.
const MAX_SHOWN: usize = 500;

/// Some address in the enclave that a sample was in, if that is known.
pub type EnclaveAddr = Option<Addr>;

struct Slice {
    start: Time,
    ticks: FxHashMap<EnclaveAddr, Weight>,
    functions: FunctionSums<EnclaveAddr>,
}

pub struct Window {
    length: Duration,
    frames: ShownFrames,
    slices: VecDeque<Slice>,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        Self { length, frames: ShownFrames::Mixed, slices: VecDeque::new() }
    }

    pub fn showing(self, frames: ShownFrames) -> Self {
        Self { frames, ..self }
    }

    pub fn add(&mut self, sample: &Sample, enclave: EnclaveAddr, period: Duration) {
        let age = |slice: &Slice| sample.time.since(slice.start);
        if self.slices.back().is_none_or(|slice| age(slice) >= self.length / SLICES) {
            self.slices.retain(|slice| age(slice) <= self.length);
            let (ticks, functions) = (
                FxHashMap::default(),
                FunctionSums::with_limit(MAX_FUNCTIONS).showing(self.frames),
            );
            self.slices.push_back(Slice { start: sample.time, ticks, functions });
        }
        let slice = self.slices.back_mut().expect("one was just made");
        let weight = Weight::of_sample(nanos(period));
        *slice.ticks.entry(enclave).or_default() += weight;
        slice.functions.add_stack(enclave, sample, weight);
    }

    /// The functions of the samples whose enclaves are wanted.
    pub fn hot(
        &self,
        now: Time,
        kernel: &KernelIndex,
        is_wanted: impl Fn(EnclaveAddr) -> bool,
    ) -> HotFunctions {
        let slices = self.slices.iter().filter(|slice| now.since(slice.start) <= self.length);
        let ticks = slices.clone().flat_map(|slice| &slice.ticks);
        let all: Weight = ticks.filter(|(at, _)| is_wanted(**at)).map(|(_, weight)| *weight).sum();
        let tables = slices.map(|slice| &slice.functions);
        let mut sums = FunctionSums::ranked(tables, is_wanted, kernel);
        let missing_names = MissingNames::of_ranked(&sums, self.frames).notes(all.value, &[]);
        if let Some(rest) = sums.get_mut(MAX_SHOWN..) {
            rest.sort_by_key(|sum| Reverse(sum.weight.total.value));
        }
        // Two parts of one function can be on a stack at once, and so add up to more than all.
        let percent =
            |weight: Weight| 100.0 * weight.value.min(all.value) as f64 / all.value as f64;
        let share = |sum: FunctionWeight| FunctionShare {
            own: percent(sum.weight.own),
            total: percent(sum.weight.total),
            source: sum.source(),
            part: (NativePart::shown(&sum.parts, all.value).next())
                .map(|part| format!("{:.1}% {}", percent(part.own), part.words())),
            function: Arc::new(sum.function),
        };
        let functions = sums.into_iter().take(2 * MAX_SHOWN).map(share).collect();
        HotFunctions { span: self.length, samples: all.samples, functions, missing_names }
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::marker::Marker;
    use sgxprof_core::marker::Marker::{Eenter, Eexit, Jit};
    use sgxprof_core::place::Place;
    use sgxprof_core::sample::{Frame, Program};
    use sgxprof_profile::perf_data::example::tick;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(seconds: u32) -> Time {
        Time(0).plus(seconds * SECOND)
    }

    /// Markers stand for functions, since they need no image.
    fn add(window: &mut Window, second: u32, enclave: EnclaveAddr, millis: u64, stack: &[Marker]) {
        let (program, frames) =
            (Program::default(), Vec::from_iter(stack.iter().copied().map(Frame::Marker)));
        let sample = Sample { time: at(second), place: Place::Enclave, ..tick(&program, &frames) };
        window.add(&sample, enclave, Duration::from_millis(millis));
    }

    fn shares(hot: &HotFunctions) -> Vec<(&str, f64, f64)> {
        hot.functions.iter().map(|share| (&*share.function.name, share.own, share.total)).collect()
    }

    #[test]
    fn shares_are_of_time_and_a_recursion_counts_once() {
        let mut window = Window::new(10 * SECOND);
        add(&mut window, 1, None, 3000, &[Jit, Eexit, Eexit]);
        add(&mut window, 5, None, 1000, &[Eexit]);
        let hot = window.hot(at(6), &KernelIndex::default(), |_| true);
        assert_eq!(shares(&hot), [("[jit]", 75.0, 75.0), ("[eexit]", 25.0, 100.0)]);
        assert_eq!(hot.samples, 2);
    }

    #[test]
    fn old_samples_leave_the_shares_and_the_memory() {
        let mut window = Window::new(10 * SECOND);
        for second in 0..100 {
            add(&mut window, second, None, 2, &[Jit]);
        }
        assert_eq!(window.slices.len(), SLICES as usize + 1);
        add(&mut window, 105, None, 2, &[Eenter]);
        assert_eq!(
            shares(&window.hot(at(110), &KernelIndex::default(), |_| true)),
            [("[eenter]", 100.0, 100.0)]
        );
        assert_eq!(window.hot(at(116), &KernelIndex::default(), |_| true).samples, 0);
    }

    #[test]
    fn an_enclave_has_only_its_own_samples() {
        let mut window = Window::new(10 * SECOND);
        add(&mut window, 1, Some(Addr(0x1000)), 2, &[Jit]);
        add(&mut window, 1, Some(Addr(0x9000)), 2, &[Eenter]);
        let hot =
            window.hot(at(2), &KernelIndex::default(), |enclave| enclave == Some(Addr(0x9000)));
        assert_eq!((hot.samples, shares(&hot)), (1, vec![("[eenter]", 100.0, 100.0)]));
    }
}
