//! A process for tests: its pages, enclaves and mirrors are kept in memory, and the test decides
//! when they change, when the machine pages, and when the process ends.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::{Pid, Tid, Time};
use sgxprof_core::memory::ReadError;

use super::ProcessMemory;
use super::access::{MappedMirror, MirrorMemory, MirrorProcess, ProcessAccess};
use super::maps::TooManyMappings;
pub use super::read_problem::NoMirror;
use super::spans::Spans;

/// How the machine behaves. By default it has never paged, and its mirrors are ready at once.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    pub has_paged_before_start: bool,
    /// Whether ksgxd is at work now. As on Linux, that is noticed only when somebody checks.
    pub is_paging: bool,
    pub lacks_preemption: bool,
    /// How long a mirror takes to answer.
    pub mirror_delay: Duration,
    pub mirror_refusal: Option<NoMirror>,
    pub mirror_stays_in_own_cgroup: bool,
}

/// What has been done to the process so far.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// The reads of enclaves that went through the process itself.
    pub direct_reads: usize,
    pub mirror_reads: usize,
    pub mirrors_started: usize,
    pub mirrors_running: usize,
    /// How often all of its spans were listed.
    pub reviews: usize,
    /// What the user would be told about an enclave that has gone unread.
    pub notice: Option<String>,
}

/// A handle on the process. Its clones, and each memory that it opens, see every change.
#[derive(Clone)]
pub struct ScriptedProcess {
    pid: Pid,
    clock: Arc<dyn Fn() -> Time + Send + Sync>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    pages: Pages,
    /// Every enclave that there has been. Its index identifies it.
    enclaves: Vec<ScriptedEnclave>,
    has_ended: bool,
    has_noticed_paging: bool,
    has_found_out_preemption: bool,
    conditions: Conditions,
    activity: Activity,
}

struct ScriptedEnclave {
    span: Range<Addr>,
    /// Once the process has let go of the enclave, these are the pages that a mirror still shows.
    last_pages: Option<Pages>,
}

#[derive(Default)]
struct Pages(BTreeMap<Addr, Box<[u8; PAGE as usize]>>);

/// Splits `len` bytes at page borders. Each part is a page, the range in it, and the range in the bytes.
fn parts(at: Addr, len: usize) -> impl Iterator<Item = (Addr, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (next, start) = (at.plus(done as u64), done);
        let (offset, size) = ((next.0 % PAGE) as usize, next.left_in_page() as usize);
        done = len.min(done + size);
        (start < len).then(|| (next.page_start(), offset..offset + done - start, start..done))
    })
}

impl Pages {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        for (page, in_page, in_bytes) in parts(at, into.len()) {
            into[in_bytes]
                .copy_from_slice(&self.0.get(&page).ok_or(ReadError::Unreadable)?[in_page]);
        }
        Ok(())
    }

    fn take(&mut self, range: &Range<Addr>) -> Self {
        Self(self.0.extract_if(range.clone(), |_, _| true).collect())
    }
}

impl State {
    /// The indices and spans of the enclaves that the process has now, in the order of addresses.
    fn live_enclaves(&self) -> Vec<(usize, Range<Addr>)> {
        let all = self.enclaves.iter().enumerate();
        let live = all.filter(|(_, enclave)| enclave.last_pages.is_none() && !self.has_ended);
        let mut live = Vec::from_iter(live.map(|(index, enclave)| (index, enclave.span.clone())));
        live.sort_by_key(|(_, span)| span.start);
        live
    }

    fn enclave_at(&self, at: Addr) -> Option<(usize, Range<Addr>)> {
        self.live_enclaves().into_iter().find(|(_, span)| span.contains(&at))
    }

    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        if self.has_ended { Err(ReadError::Gone) } else { self.pages.read(at, into) }
    }
}

impl ScriptedProcess {
    /// The clock must not call back into the process. Waiting for a mirror does not advance it.
    pub fn new(pid: Pid, clock: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self { pid, clock: Arc::new(clock), state: Arc::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn open_memory(&self) -> ProcessMemory {
        self.check_for_imminent_paging();
        ProcessMemory::new(self.pid, Box::new(self.clone()))
    }

    /// Writes bytes, inside an enclave or outside. A page is readable once something was put there.
    pub fn put(&self, at: Addr, bytes: &[u8]) {
        let pages = &mut self.state().pages.0;
        for (page, in_page, in_bytes) in parts(at, bytes.len()) {
            let page = pages.entry(page).or_insert_with(|| Box::new([0; _]));
            page[in_page].copy_from_slice(&bytes[in_bytes]);
        }
    }

    /// Makes the pages that start in this range unreadable.
    pub fn remove_pages(&self, range: &Range<Addr>) {
        self.state().pages.take(range);
    }

    pub fn add_enclave(&self, span: Range<Addr>) {
        self.state().enclaves.push(ScriptedEnclave { span, last_pages: None });
    }

    /// Moves the end of the enclave that holds `at`.
    pub fn grow_enclave(&self, at: Addr, end: Addr) {
        let mut state = self.state();
        let (index, _) = state.enclave_at(at).expect("an enclave holds the address");
        state.enclaves[index].span.end = end;
    }

    /// Takes the enclave that holds `at` from the process, with its pages.
    pub fn remove_enclave(&self, at: Addr) {
        let mut state = self.state();
        let (index, span) = state.enclave_at(at).expect("an enclave holds the address");
        state.enclaves[index].last_pages = Some(state.pages.take(&span));
    }

    /// Ends the process, or has it call `exec`. Its mirrors end with it.
    pub fn end(&self) {
        self.state().has_ended = true;
    }

    pub fn change_conditions(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.state().conditions);
    }

    pub fn activity(&self) -> Activity {
        self.state().activity.clone()
    }
}

impl fmt::Debug for ScriptedProcess {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "scripted process {}", self.pid)
    }
}

impl ProcessAccess for ScriptedProcess {
    fn is_gone(&self) -> bool {
        self.state().has_ended
    }

    fn read_directly(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let mut state = self.state();
        state.activity.direct_reads += 1;
        state.read(at, into)
    }

    fn read_ordinary(&self, _: Tid, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let (state, end) = (self.state(), at.plus(into.len() as u64));
        if state.live_enclaves().iter().any(|(_, span)| at < span.end && span.start < end) {
            return Err(ReadError::Unreadable);
        }
        state.read(at, into)
    }

    fn has_sgx_driver(&self) -> bool {
        true
    }

    fn find_span(&self, _: Tid, at: Addr) -> Result<Option<Range<Addr>>, TooManyMappings> {
        Ok(self.state().enclave_at(at).map(|(_, span)| span))
    }

    fn has_paged_since_boot(&self) -> bool {
        let state = self.state();
        state.conditions.has_paged_before_start || state.has_noticed_paging
    }

    fn has_paged_since_start(&self) -> bool {
        self.state().has_noticed_paging
    }

    fn check_for_paging(&self) {
        let mut state = self.state();
        state.has_noticed_paging |= state.conditions.is_paging;
    }

    fn is_paging_over(&self) -> bool {
        self.check_for_paging();
        !self.state().conditions.is_paging
    }

    fn is_known_to_preempt(&self) -> bool {
        let state = self.state();
        state.has_found_out_preemption && !state.conditions.lacks_preemption
    }

    fn now(&self) -> Time {
        (self.clock)()
    }

    fn check_for_imminent_paging(&self) {
        self.check_for_paging();
    }

    fn find_out_preemption(&self) -> bool {
        self.state().has_found_out_preemption = true;
        self.is_known_to_preempt()
    }

    fn live_thread(&self) -> Tid {
        self.pid.main_thread()
    }

    fn spans(&self) -> Spans {
        let mut state = self.state();
        state.activity.reviews += 1;
        Spans(state.live_enclaves().into_iter().map(|(_, span)| span).collect())
    }

    /// As on Linux, an enclave that replaces another gets the same number.
    fn descriptors(&self) -> Vec<RawFd> {
        (3..).take(self.state().live_enclaves().len()).collect()
    }

    fn start_mirror(&self) -> Result<Box<dyn MirrorProcess>, NoMirror> {
        let (began, descriptors) = (self.now(), self.descriptors());
        let mut state = self.state();
        state.activity.mirrors_started += 1;
        state.activity.mirrors_running += 1;
        Ok(Box::new(ScriptedMirror {
            target: self.clone(),
            began,
            conditions: state.conditions.clone(),
            descriptors,
            enclaves: state.live_enclaves(),
            life: Arc::default(),
        }))
    }

    fn may_mirror_in_own_cgroup(&self) -> bool {
        !self.has_paged_since_start()
    }

    fn report_missing_mirror(&self, why: NoMirror) {
        self.state().activity.notice = Some(why.notice(self.pid));
    }
}

#[derive(Debug)]
struct ScriptedMirror {
    target: ScriptedProcess,
    began: Time,
    /// These are the conditions at its start.
    conditions: Conditions,
    descriptors: Vec<RawFd>,
    enclaves: Vec<(usize, Range<Addr>)>,
    /// Its memory can be read for as long as this exists.
    life: Arc<()>,
}

impl MirrorProcess for ScriptedMirror {
    fn has_answered(&self, patience: Duration) -> bool {
        self.conditions.mirror_delay <= patience.max(self.target.now().since(self.began))
    }

    fn take_answer(&mut self) -> Result<MappedMirror, NoMirror> {
        let is_in_own_cgroup = self.conditions.mirror_stays_in_own_cgroup;
        if let Some(why) = self.conditions.mirror_refusal {
            return Err(why);
        } else if is_in_own_cgroup && !self.target.may_mirror_in_own_cgroup() {
            return Err(NoMirror::Cgroup);
        }
        let (enclaves, spans) = self.enclaves.iter().cloned().unzip();
        let (target, life) = (self.target.clone(), Arc::downgrade(&self.life));
        let memory = ScriptedMirrorMemory { target, enclaves, spans: Spans(spans), life };
        Ok(MappedMirror { memory: Arc::new(memory), is_in_own_cgroup })
    }

    fn descriptors(&self) -> &[RawFd] {
        &self.descriptors
    }

    fn has_targets_enclaves(&self) -> bool {
        let state = self.target.state();
        self.enclaves.iter().all(|(index, _)| state.enclaves[*index].last_pages.is_none())
    }

    fn is_in_targets_cgroup(&self) -> bool {
        !self.conditions.mirror_stays_in_own_cgroup
    }
}

impl Drop for ScriptedMirror {
    fn drop(&mut self) {
        if let Ok(mut state) = self.target.state.lock() {
            state.activity.mirrors_running -= 1;
        }
    }
}

#[derive(Debug)]
struct ScriptedMirrorMemory {
    target: ScriptedProcess,
    /// The index of the enclave in each span.
    enclaves: Vec<usize>,
    spans: Spans,
    life: Weak<()>,
}

impl MirrorMemory for ScriptedMirrorMemory {
    fn spans(&self) -> &Spans {
        &self.spans
    }

    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let is_mapped = self.spans.cover(&(at..at.plus(into.len() as u64)));
        assert!(is_mapped, "a read of an unmapped address can deadlock a mirror");
        if self.is_gone() {
            return Err(ReadError::Gone);
        }
        let mut state = self.target.state();
        state.activity.mirror_reads += 1;
        let enclave = self.enclaves[self.spans.0.partition_point(|span| span.end <= at)];
        state.enclaves[enclave].last_pages.as_ref().unwrap_or(&state.pages).read(at, into)
    }

    fn is_gone(&self) -> bool {
        self.life.strong_count() == 0 || self.target.is_gone()
    }
}
