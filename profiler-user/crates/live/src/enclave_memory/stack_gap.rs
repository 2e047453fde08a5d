//! The unmapped addresses below the main thread's stack, into which that stack grows.
//!
//! A read there does more than fail. Before Linux 6.4 it grows the target's stack, and later kernels
//! log a warning with a call trace. Besides a wild pointer, a thread's own stack pointer lies there
//! from when it makes room for a large frame until it first writes to it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Tid;
use sgxprof_core::mapping::RawMapping;

use super::maps::{TooManyMappings, find_in_mappings};

const ANYWHERE: Range<Addr> = Addr(0)..Addr(u64::MAX);

/// The highest address that a stack can have.
const STACKS_END: Addr = Addr(0x7fff_ffff_f000);
/// Some kernels put the vDSO up to this far above the stack.
const VDSO_DISTANCE: u64 = 4 << 20;

/// Where the gap was last seen. It may have shrunk since. After an `exec` that the reader has not
/// heard of yet, the new stack lies either in that gap or above the old stack.
#[derive(Debug)]
pub struct StackGap {
    start: AtomicU64,
    end: AtomicU64,
    /// From here up, nothing was mapped.
    above_stack: AtomicU64,
}

impl Default for StackGap {
    /// The gap could be anywhere, so the first read looks for it.
    fn default() -> Self {
        let (start, end) = (ANYWHERE.start.0.into(), ANYWHERE.end.0.into());
        Self { start, end, above_stack: STACKS_END.0.into() }
    }
}

impl StackGap {
    /// Whether any part of `range` is in the gap now. It allocates nothing.
    #[inline]
    pub fn overlaps(&self, thread: Tid, range: &Range<Addr>) -> bool {
        let overlaps = |gap: Range<Addr>| range.start < gap.end && gap.start < range.end;
        let is_above = || (self.above_stack.load(Relaxed)..STACKS_END.0).contains(&range.start.0);
        (overlaps(Addr(self.start.load(Relaxed))..Addr(self.end.load(Relaxed))) || is_above())
            && self.look_up(thread).is_some_and(overlaps)
    }

    #[cold]
    fn look_up(&self, thread: Tid) -> Option<Range<Addr>> {
        let mut finder = GapFinder::default();
        let gap = match find_in_mappings(thread, |mapping| finder.add(&mapping)) {
            // The thread has ended, and another can still tell.
            Ok(None) if finder.mappings == 0 => return None,
            Ok(None) if finder.is_in_exec() => return Some(ANYWHERE),
            Ok(found) => found.unwrap_or_default(),
            Err(TooManyMappings) => Range::default(),
        };
        self.start.store(gap.start.0, Relaxed);
        self.end.store(gap.end.0, Relaxed);
        let top = if gap.is_empty() { STACKS_END } else { finder.previous_end };
        self.above_stack.store(top.plus(VDSO_DISTANCE).0, Relaxed);
        Some(gap)
    }
}

/// Goes through mappings, which come in order. `mprotect` can split the stack, and only one of its
/// parts has the name, so the gap is the last one before that part.
#[derive(Default)]
struct GapFinder {
    last_gap: Range<Addr>,
    previous_end: Addr,
    /// The kernel's page of system calls does not count.
    mappings: usize,
}

impl GapFinder {
    fn add(&mut self, mapping: &RawMapping) -> Option<Range<Addr>> {
        if self.previous_end < mapping.range.start {
            self.last_gap = self.previous_end..mapping.range.start;
        }
        self.previous_end = mapping.range.end;
        self.mappings += usize::from(mapping.name != "[vsyscall]");
        (mapping.name == "[stack]").then(|| self.last_gap.clone())
    }

    /// Early in `exec` the stack is the only mapping. It has no name yet, and is about to move.
    fn is_in_exec(&self) -> bool {
        self.mappings == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_lies_below_every_part_of_the_stack() {
        let lines = [
            "1-2 r-xp 0 00:05 9 /program",
            "4-5 rw-p 0 00:00 0",
            "8-9 rwxp 0 00:00 0",
            "9-b rw-p 0 00:00 0 [stack]",
            "d-e r-xp 0 00:00 0 [vdso]",
        ];
        let mut finder = GapFinder::default();
        let gap = lines.iter().find_map(|line| finder.add(&RawMapping::parse(line.as_bytes())?));
        assert_eq!(gap, Some(Addr(5)..Addr(8)));
    }

    #[test]
    fn a_process_in_exec_is_told_from_one_that_has_no_stack() {
        let mut finder = GapFinder::default();
        let mut is_in_exec_after = |line: &str| {
            assert_eq!(finder.add(&RawMapping::parse(line.as_bytes()).unwrap()), None);
            finder.is_in_exec()
        };
        assert!(is_in_exec_after("7fffffffe000-7ffffffff000 rw-p 0 00:00 0"));
        assert!(is_in_exec_after("ffffffffff600000-ffffffffff601000 --xp 0 00:00 0 [vsyscall]"));
        assert!(!is_in_exec_after("1-2 r-xp 0 00:05 9 /program"));
    }

    #[test]
    fn the_gap_of_a_new_program_is_found_above_the_old_stack() {
        let (thread, gap) = (sgxprof_os::procfs::own_pid().main_thread(), StackGap::default());
        let stack = gap.look_up(thread).unwrap().end;
        // As it was for a program whose stack lay 64 MiB lower.
        gap.end.store(stack.minus(64 << 20).0, Relaxed);
        gap.above_stack.store(stack.minus(32 << 20).0, Relaxed);
        assert!(gap.overlaps(thread, &(stack.minus(8)..stack)));
        assert!(gap.above_stack.load(Relaxed) > stack.0);
    }

    #[test]
    fn what_the_stack_has_grown_into_is_no_longer_in_the_gap() {
        let (thread, gap) = (sgxprof_os::procfs::own_pid().main_thread(), StackGap::default());
        let stack = gap.look_up(thread).unwrap().end;
        assert!(gap.overlaps(thread, &(stack.minus(4)..stack.plus(4))));
        // As it was when the stack was a page shorter.
        gap.end.store(stack.plus(4096).0, Relaxed);
        assert!(!gap.overlaps(thread, &(stack..stack.plus(8))));
        assert_eq!(gap.end.load(Relaxed), stack.0);
    }
}
