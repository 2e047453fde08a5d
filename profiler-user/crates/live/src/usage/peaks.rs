//! Turns the reads of one enclave's gauge into figures, each of which says how sure it is.

use sgxprof_core::runtime::gauge::{Gauge, Stack, StackSearch};
use sgxprof_core::usage::{EnclaveUsage, Figure};

use crate::enclave_memory::{Obstacle, ResidentMemory};

/// During a recording, a search ends below this many unused pages, or after this many in all.
const MAX_UNUSED_PAGES: u64 = 2;
const MAX_PAGES: u64 = 256;
/// The last search reads this many pages however long that takes: twice the usual stack.
const GRANTED_PAGES: u64 = 128;

const RUNNING: &str = "the enclave went on running after it was last read";
const ENDED: &str =
    "the enclave ended after it was last read, and could not be kept for a last read";
const EVICTED: &str = "the EPC is short, and sgxprof reads no page that may have been evicted";
const UNSAFE: &str = "the EPC is short, and the enclave cannot be read safely";
const UNKNOWN: &str =
    "the runtime has not started, or keeps its figures in another way than expected";
const TOO_LARGE: &str = "the stacks are too large to be searched to their ends";
const REPLACED: &str = "a stack was replaced while it was read";
const RELOADED: &str =
    "the process has loaded this enclave more than once, and some may have been missed";

/// How much is read.
#[derive(Clone, Copy)]
pub enum Extent<'a> {
    WithoutStacks,
    Usual,
    /// The function says whether there is still time.
    Last(&'a dyn Fn() -> bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peaks {
    heap: Figure,
    stack: Figure,
    threads: Figure,
    /// The most threads that the host has shown at once.
    seen_threads: u64,
    stack_doubt: Option<&'static str>,
    is_reloaded: bool,
}

impl Peaks {
    pub fn values(&self) -> [Option<u64>; 3] {
        [&self.heap, &self.stack, &self.threads].map(|figure| figure.value)
    }

    /// `described` has the reasons for the peaks that cannot be read.
    pub fn read(
        &mut self,
        (described, gauge): (&EnclaveUsage, &dyn Gauge),
        memory: &ResidentMemory,
        extent: Extent,
    ) {
        self.seen_threads = self.seen_threads.max(gauge.threads_now(memory).unwrap_or(0));
        memory.take_obstacle();
        let judged =
            |figure| judge(figure, memory.take_obstacle(), matches!(extent, Extent::Last(_)));
        if described.heap.peak.reason.is_none() {
            raise(&mut self.heap, judged(gauge.heap(memory).map(Figure::exact)));
        }
        if described.stack.peak.reason.is_none() && !matches!(extent, Extent::WithoutStacks) {
            let stack = judged(self.search_stacks(gauge, memory, extent));
            raise(&mut self.stack, stack);
        }
        let slots = match &described.threads.peak.reason {
            Some(reason) => Figure::unknown(reason),
            None => judged(gauge.threads(memory)),
        };
        raise(&mut self.threads, with_seen_threads(slots, self.seen_threads));
    }

    fn search_stacks(
        &mut self,
        gauge: &dyn Gauge,
        memory: &ResidentMemory,
        extent: Extent,
    ) -> Option<Figure> {
        let (stacks, known) = (gauge.stacks(memory)?, self.stack.value.unwrap_or(0));
        self.stack_doubt = self.stack_doubt.or(stacks.iter().find_map(|stack| stack.doubt));
        let (mut pages, mut is_cut) = (0, false);
        let search = StackSearch::run(&stacks, known, memory, |unused| {
            pages += 1;
            is_cut = match extent {
                Extent::Last(has_time) => pages > GRANTED_PAGES && !has_time(),
                _ => unused >= MAX_UNUSED_PAGES || pages > MAX_PAGES,
            };
            !is_cut
        });
        // The memory of a stack that has gone meanwhile may hold anything.
        let remain = |now: Vec<Stack>| {
            stacks.iter().all(|stack| now.iter().any(|other| other.range.end == stack.range.end))
        };
        if search.depth > known && !gauge.stacks(memory).is_some_and(remain) {
            return Some(Figure::unknown(REPLACED));
        }
        let doubt = match (search.is_complete, is_cut, extent) {
            (true, ..) => self.stack_doubt,
            (false, true, Extent::Last(_)) => Some(TOO_LARGE),
            (false, true, _) => Some(RUNNING),
            (false, false, _) => Some(UNKNOWN),
        };
        Some(match doubt {
            Some(doubt) if search.depth == 0 => Figure::unknown(doubt),
            Some(doubt) => Figure::lower_bound(search.depth, doubt),
            None => Figure::exact(search.depth),
        })
    }

    /// The process has loaded the same file at the same address again.
    pub fn reloaded(self) -> Self {
        Self { is_reloaded: true, ..self }
    }

    /// The enclave's figures, with these peaks.
    pub fn added_to(&self, described: &EnclaveUsage, has_ended: bool) -> EnclaveUsage {
        let mut usage = described.clone();
        let resources = [&mut usage.heap, &mut usage.stack, &mut usage.threads];
        for (resource, peak) in resources.into_iter().zip([&self.heap, &self.stack, &self.threads])
        {
            if peak.value.is_some() || resource.peak.reason.is_none() {
                resource.peak = match (peak.value, peak.reason.as_deref()) {
                    (_, Some(RUNNING)) if has_ended => {
                        Figure { reason: Some(ENDED.into()), ..*peak }
                    }
                    (Some(value), None) if self.is_reloaded => Figure::lower_bound(value, RELOADED),
                    _ => peak.clone(),
                };
            }
        }
        usage
    }
}

/// What a read is worth. After an obstacle, a gauge may have overlooked something.
fn judge(read: Option<Figure>, obstacle: Option<Obstacle>, is_last: bool) -> Figure {
    let doubt = match obstacle {
        Some(Obstacle::Evicted) => Some(EVICTED),
        Some(Obstacle::Unsafe) => Some(UNSAFE),
        Some(Obstacle::Gone) => Some(RUNNING),
        None => (!is_last).then_some(RUNNING),
    };
    match (read, doubt) {
        (None, _) if obstacle.is_none() => Figure::unknown(UNKNOWN),
        (Some(figure), None) => figure,
        (Some(figure), Some(_)) if obstacle.is_none() && figure.at_least => figure,
        (Some(Figure { value: Some(value), at_most: false, .. }), Some(doubt)) => {
            Figure::lower_bound(value, doubt)
        }
        (_, doubt) => Figure::unknown(doubt.unwrap_or(UNKNOWN)),
    }
}

/// The threads that the host has shown are a lower bound of their own.
fn with_seen_threads(slots: Figure, seen: u64) -> Figure {
    match (slots.value, &slots.reason) {
        (Some(used), _) if slots.at_most && seen >= used => Figure::exact(used),
        (Some(used), Some(reason)) if slots.at_most && seen > 1 => {
            Figure::upper_bound(used, format!("{reason}, and {seen} were seen in use at once"))
        }
        (used, Some(reason)) if seen > used.unwrap_or(0) => Figure::lower_bound(seen, reason),
        _ => slots,
    }
}

/// A peak never falls. If a read fails, what was known is a lower bound from then on.
fn raise(peak: &mut Figure, read: Figure) {
    *peak = match peak.value.filter(|_| !peak.at_most) {
        Some(known) if read.value.is_none_or(|value| value < known) => {
            Figure::lower_bound(known, read.reason.as_deref().unwrap_or(RELOADED))
        }
        _ => read,
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_read_without_an_obstacle_is_exact() {
        let read = || Some(Figure::exact(8));
        assert_eq!(judge(read(), None, true), Figure::exact(8));
        assert_eq!(judge(read(), None, false), Figure::lower_bound(8, RUNNING));
        assert_eq!(judge(read(), Some(Obstacle::Evicted), true), Figure::lower_bound(8, EVICTED));
        assert_eq!(judge(None, Some(Obstacle::Unsafe), true), Figure::unknown(UNSAFE));
        assert_eq!(judge(None, None, true), Figure::unknown(UNKNOWN));
        let upper = || Some(Figure::upper_bound(8, "spare"));
        assert_eq!(judge(upper(), None, false), Figure::unknown(RUNNING));
        assert_eq!(judge(upper(), Some(Obstacle::Evicted), true), Figure::unknown(EVICTED));
    }

    #[test]
    fn a_peak_outlasts_a_failed_read_and_says_that_the_enclave_has_ended() {
        let mut peaks = Peaks::default();
        raise(&mut peaks.heap, Figure::lower_bound(8, RUNNING));
        let heap = |peaks: &Peaks| peaks.added_to(&EnclaveUsage::default(), true).heap.peak;
        assert_eq!(heap(&peaks), Figure::lower_bound(8, ENDED));
        raise(&mut peaks.heap, Figure::unknown(EVICTED));
        assert_eq!(heap(&peaks), Figure::lower_bound(8, EVICTED));
        raise(&mut peaks.heap, Figure::exact(9));
        assert_eq!(heap(&peaks), Figure::exact(9));
        assert_eq!(heap(&peaks.reloaded()), Figure::lower_bound(9, RELOADED));
    }

    #[test]
    fn used_slots_are_exact_once_as_many_threads_were_seen() {
        let upper = || Figure::upper_bound(4, "spare");
        assert_eq!(with_seen_threads(upper(), 4), Figure::exact(4));
        assert_eq!(with_seen_threads(upper(), 0), upper());
        assert!(with_seen_threads(upper(), 3).reason.unwrap().contains("3 were seen"));
        let production = || Figure::unknown("production");
        assert_eq!(with_seen_threads(production(), 3), Figure::lower_bound(3, "production"));
        assert_eq!(with_seen_threads(production(), 0), production());
    }
}
