//! A process's memory, read only in ways that cannot harm it.
//!
//! | An address in | Is read |
//! |---|---|
//! | an enclave, on a machine that has never evicted a page | through the process's `/proc/pid/mem` |
//! | an enclave, on any other machine | through a [`Mirror`](Mirror)'s, or not at all |
//! | the gap below the main thread's stack | not at all |
//! | anything else | by a call that the kernel refuses for devices and enclaves |
//!
//! So an enclave's memory that we have not heard of yet goes unread.

mod access;
mod maps;
mod mirror;
pub mod obstacle;
mod pressure;
mod spans;
mod stack_gap;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Tid, Time};
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_os::procfs::device;
use sgxprof_os::{clock, procfs};

use self::access::MemoryFile;
use self::maps::TooManyMappings;
pub use self::mirror::Mirror;
use self::mirror::{Keeper, MirrorMemory};
use self::spans::Spans;
use self::stack_gap::StackGap;

/// The spans are read again this often, so that a mirror lets go of an enclave that has ended.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Unless a new span is known of, the pause after a review is this many times as long as the review.
const PAUSE_FACTOR: u32 = 20;

/// A read waits for a mirror that is younger than the first, and a command's start for one that is
/// younger than the second. A mirror that takes longer is used once it is there.
const USUAL_MIRROR_START: Duration = Duration::from_millis(100);
const SLOW_MIRROR_START: Duration = Duration::from_secs(10);

/// Where the enclaves are, and what they are read through. It is replaced whole.
#[derive(Debug, Default)]
struct Routes {
    spans: Spans,
    mirror: Option<Arc<MirrorMemory>>,
}

/// What ordinary threads keep of a process.
#[derive(Debug, Default)]
struct Upkeep {
    keeper: Keeper,
    reviewed: Time,
    pause: Duration,
    /// Routes that a reader may still hold. Were it the last holder, it would have to free them.
    retired: Vec<Arc<Routes>>,
}

#[derive(Debug)]
pub struct ProcessMemory {
    pid: Pid,
    file: MemoryFile,
    routes: ArcSwap<Routes>,
    stack_gap: StackGap,
    /// Whether an enclave is known to lie outside the spans.
    has_new_span: AtomicBool,
    /// Whether a read outside the spans has failed since the last review.
    has_missed: AtomicBool,
    /// Whether there is a mirror for the present spans, or is known to be none.
    is_settled: AtomicBool,
    barred_reads: AtomicU64,
    upkeep: Mutex<Upkeep>,
}

/// Why an address was not read.
enum Failure {
    Read(ReadError),
    /// It is an enclave's, and there is no safe way to it.
    Barred,
}

impl ProcessMemory {
    pub fn open(pid: Pid) -> io::Result<Self> {
        pressure::look();
        Ok(Self {
            pid,
            file: MemoryFile::open(pid)?,
            routes: ArcSwap::default(),
            stack_gap: StackGap::default(),
            has_new_span: AtomicBool::new(false),
            has_missed: AtomicBool::new(false),
            is_settled: AtomicBool::new(false),
            barred_reads: AtomicU64::new(0),
            upkeep: Mutex::default(),
        })
    }

    /// Whether no enclave may be read now, because the machine could hang.
    #[inline]
    pub fn bars_enclaves() -> bool {
        pressure::has_been_short() && !pressure::kernel_preempts() && pressure::bars_reads()
    }

    #[inline]
    pub fn epc_has_been_short() -> bool {
        pressure::has_been_short_of_late()
    }

    /// How many reads have failed for want of a safe way, and so say nothing of the enclave.
    pub fn barred_reads(&self) -> u64 {
        self.barred_reads.load(Relaxed)
    }

    /// Whether the process has ended, or has left the program whose memory this is.
    pub fn is_gone(&self) -> bool {
        self.file.is_gone()
    }

    /// An enclave's code has been mapped here, possibly where another's was.
    pub fn note_enclave_code(&self, range: &Range<Addr>) {
        self.has_new_span.fetch_or(!self.routes.load().spans.cover(range), Relaxed);
        self.upkeep().keeper.suspect_new_enclave();
    }

    fn upkeep(&self) -> MutexGuard<'_, Upkeep> {
        self.upkeep.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the spans and the mirror up to date. It waits for nothing.
    pub fn tend(&self) {
        if !self.has_new_span.load(Relaxed) && self.routes.load().spans.is_empty() {
            return;
        }
        pressure::glance();
        let mut upkeep = self.upkeep();
        let wait = if self.has_missed.load(Relaxed) { Duration::ZERO } else { REVIEW_INTERVAL };
        self.review_if_due(&mut upkeep, wait);
        upkeep.keeper.watch_charge();
        self.advance_mirror(&mut upkeep, Duration::ZERO);
    }

    /// Waits until it is known whether the enclaves can be read, before a command begins.
    pub fn await_mirror(&self) {
        self.tend();
        let mut upkeep = self.upkeep();
        self.advance_mirror(&mut upkeep, SLOW_MIRROR_START);
        if upkeep.keeper.is_starting() {
            obstacle::note(self.pid, obstacle::NoMirror::Slow);
        }
    }

    /// Reads the spans again if `wait` has passed since the last time, and returns whether it did.
    fn review_if_due(&self, upkeep: &mut Upkeep, wait: Duration) -> bool {
        let began = clock::now();
        let is_due = self.has_new_span.swap(false, Relaxed)
            || began.since(upkeep.reviewed) >= wait.max(upkeep.pause);
        if is_due {
            self.has_missed.store(false, Relaxed);
            let spans = if self.is_gone() { Spans::default() } else { Spans::of(self.pid) };
            upkeep.keeper.review(self.pid, spans != self.routes.load().spans);
            self.publish(upkeep, Some(spans));
            upkeep.reviewed = clock::now();
            upkeep.pause = PAUSE_FACTOR * upkeep.reviewed.since(began);
        }
        is_due
    }

    /// It waits for a new mirror until that is `patience` old.
    fn advance_mirror(&self, upkeep: &mut Upkeep, patience: Duration) {
        if pressure::has_been_short() {
            // Readers read nothing until somebody has asked this.
            pressure::kernel_preempts();
            upkeep.keeper.advance(self.pid, &self.routes.load().spans, patience);
            self.publish(upkeep, None);
            if let Some(why) = upkeep.keeper.refusal.filter(|_| self.barred_reads() > 0) {
                obstacle::note(self.pid, why);
            }
        }
    }

    fn publish(&self, upkeep: &mut Upkeep, spans: Option<Spans>) {
        let (old, mirror) = (self.routes.load_full(), upkeep.keeper.memory());
        if spans.is_some() || old.mirror.as_ref().map(Arc::as_ptr) != mirror.map(Arc::as_ptr) {
            let spans = spans.unwrap_or_else(|| old.spans.clone());
            self.routes.store(Arc::new(Routes { spans, mirror: mirror.cloned() }));
            upkeep.retired.push(old);
        }
        self.is_settled.store(upkeep.keeper.is_settled(), Relaxed);
        upkeep.retired.retain(|it| Arc::strong_count(it) > 1);
    }

    /// `span` holds `at`.
    #[inline]
    fn read_enclave(
        &self,
        routes: &Routes,
        span: &Range<Addr>,
        at: Addr,
        into: &mut [u8],
    ) -> Result<(), Failure> {
        let range = at..at.plus(into.len() as u64);
        if range.end > span.end {
            return Err(Failure::Read(ReadError::Unreadable));
        }
        if !pressure::has_been_short() {
            return self.file.read(at, into).map_err(Failure::Read);
        }
        let mirror = routes.mirror.as_ref().filter(|it| it.spans.cover(&range));
        match mirror.filter(|_| !pressure::bars_reads()).map(|it| it.file.read(at, into)) {
            Some(result @ (Ok(()) | Err(ReadError::Unreadable))) => result.map_err(Failure::Read),
            _ if self.is_gone() => Err(Failure::Read(ReadError::Gone)),
            _ => {
                self.barred_reads.fetch_add(1, Relaxed);
                Err(Failure::Barred)
            }
        }
    }

    #[inline]
    fn read_ordinary(&self, thread: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        if self.stack_gap.overlaps(thread, &(at..at.plus(into.len() as u64))) {
            return Err(ReadError::Unreadable);
        }
        access::read_ordinary(thread, at, into)
    }

    /// A process whose main thread has ended answers only to the id of another.
    fn read_outside_enclaves(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let result = match self.read_ordinary(self.pid.main_thread(), at, into) {
            Err(ReadError::Gone) => self.read_ordinary(procfs::live_thread(self.pid), at, into),
            result => result,
        };
        // Its id may mean another program by now.
        if self.is_gone() { Err(ReadError::Gone) } else { result }
    }

    /// The same memory for a reader, which can wait for nothing. If the sample's thread is in an
    /// enclave, `tcs` is where the kernel saw it enter.
    #[inline]
    pub fn for_sample(&self, thread: Tid, tcs: Option<Addr>) -> SampleMemory<'_> {
        pressure::glance();
        let (routes, was_barred) = (self.routes.load(), Cell::new(false));
        let own_span = tcs.and_then(|it| routes.spans.at(it)).cloned().unwrap_or_default();
        let mut memory =
            SampleMemory { of: self, routes, thread, own_span, is_span_new: false, was_barred };
        if let Some(tcs) = tcs.filter(|_| memory.own_span.is_empty()) {
            memory.find_new_span(tcs);
        }
        memory
    }
}

impl From<Failure> for ReadError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Read(error) => error,
            Failure::Barred => Self::Unreadable,
        }
    }
}

impl Memory for ProcessMemory {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        if self.has_new_span.load(Relaxed) {
            self.review_if_due(&mut self.upkeep(), Duration::ZERO);
        }
        if self.routes.load().spans.at(at).is_none() {
            let result = self.read_outside_enclaves(at, into);
            let may_be_new = result == Err(ReadError::Unreadable) && device::has_driver();
            if !(may_be_new && self.review_if_due(&mut self.upkeep(), Duration::ZERO)) {
                return result;
            }
        }
        pressure::look();
        if pressure::has_been_short() {
            self.advance_mirror(&mut self.upkeep(), USUAL_MIRROR_START);
        }
        let routes = self.routes.load();
        let span = routes.spans.at(at).ok_or(ReadError::Unreadable)?;
        let result = self.read_enclave(&routes, span, at, into);
        if matches!(result, Err(Failure::Barred)) {
            self.advance_mirror(&mut self.upkeep(), Duration::ZERO);
        }
        Ok(result?)
    }
}

/// A process's memory during one sample. It takes no lock, and allocates nothing.
pub struct SampleMemory<'a> {
    of: &'a ProcessMemory,
    routes: Guard<Arc<Routes>>,
    thread: Tid,
    /// That of the sample's enclave, or else empty.
    own_span: Range<Addr>,
    /// Whether the collector has yet to hear of it.
    is_span_new: bool,
    was_barred: Cell<bool>,
}

impl SampleMemory<'_> {
    #[cold]
    fn find_new_span(&mut self, tcs: Addr) {
        if device::has_driver() && self.of.read_ordinary(self.thread, tcs, &mut [0]).is_err() {
            match spans::look_up(self.thread, tcs) {
                Ok(span) => {
                    (self.is_span_new, self.own_span) = (span.is_some(), span.unwrap_or_default())
                }
                Err(TooManyMappings) => self.was_barred.set(true),
            }
            self.of.has_new_span.fetch_or(self.is_span_new, Relaxed);
            self.of.has_missed.store(true, Relaxed);
        }
    }

    #[inline(never)]
    fn read_by_route(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let own_span = Some(&self.own_span).filter(|it| it.contains(&at));
        let Some(span) = own_span.or_else(|| self.routes.spans.at(at)) else {
            let result = match self.of.read_ordinary(self.thread, at, into) {
                // A thread runs on for a while after it has given up its memory.
                Err(ReadError::Gone) => self.of.read_ordinary(self.of.pid.main_thread(), at, into),
                result => result,
            };
            return result.inspect_err(|_| self.of.has_missed.store(true, Relaxed));
        };
        self.of.read_enclave(&self.routes, span, at, into).map_err(|failure| {
            self.was_barred.update(|it| it || matches!(failure, Failure::Barred));
            failure.into()
        })
    }

    /// Whether a read has failed for want of a safe way, and so says nothing of the enclave.
    #[inline]
    pub fn was_barred(&self) -> bool {
        self.was_barred.get()
    }

    /// Whether the collector has something to do before the next sample.
    #[inline]
    pub fn awaits_collector(&self) -> bool {
        self.is_span_new || (self.was_barred() && !self.of.is_settled.load(Relaxed))
    }
}

impl Memory for SampleMemory<'_> {
    /// The usual case comes first, which saves a sample 2%.
    #[inline]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let Range { start, end } = self.own_span;
        if start <= at
            && at < end
            && into.len() as u64 <= end.0 - at.0
            && !pressure::has_been_short()
        {
            return self.of.file.read(at, into);
        }
        self.read_by_route(at, into)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_program_that_follows_an_exec_is_not_read_for_the_first() {
        let script = "echo; read line; exec sh -c 'echo; read line'";
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (pid, mut lines) =
            (Pid(child.id()), BufReader::new(child.stdout.take().unwrap()).lines());
        let mut first_mapping = || {
            lines.next();
            procfs::mappings(pid)[0].0.range.start
        };
        let (before, memory) = (first_mapping(), ProcessMemory::open(pid).unwrap());
        assert!(memory.word(before).is_ok());
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        assert_eq!(memory.word(first_mapping()), Err(ReadError::Gone));
        child.wait().unwrap();
    }
}
