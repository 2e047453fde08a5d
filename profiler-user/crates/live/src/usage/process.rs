//! Follows the enclaves of one process from their first mapping to their last read.

use std::collections::HashMap;
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::runtime::gauge::GaugedEnclave;
use sgxprof_core::runtime::{self, HostProcess};
use sgxprof_core::usage::EnclaveUsage;

use super::AllUsage;
use super::peaks::{Extent, Peaks};
use crate::enclave_memory::{HeldEnclave, ProcessMemory, Residence, ResidentMemory};
use crate::images::{CpuBudget, ImageFinder, ProcessCode};
use crate::tuning::{LAST_STACK_SEARCH, PEAK_READ_PAUSES, STACK_SEARCH_PAUSES};

/// The most ended enclaves of one process that are recognised if they come again.
const MAX_REMEMBERED: usize = 1024;

/// An enclave's base and name.
type Identity = (Option<Addr>, Option<String>);

fn identity(enclave: &GaugedEnclave) -> Identity {
    (enclave.usage.base, enclave.usage.name.clone())
}

struct Followed {
    described: GaugedEnclave,
    peaks: Peaks,
    /// A runtime takes an enclave off its list just before it closes it.
    is_listed: bool,
}

impl Followed {
    fn read(&self, memory: &ResidentMemory, extent: Extent) -> Peaks {
        let mut peaks = self.peaks.clone();
        peaks.read((&self.described.usage, &*self.described.gauge), memory, extent);
        peaks
    }
}

pub struct ProcessUsage {
    residence: Residence,
    enclaves: Vec<Followed>,
    held: Vec<HeldEnclave>,
    /// The enclaves that have ended, and those of them that are still to be published.
    remembered: HashMap<Identity, Peaks>,
    ended: Vec<EnclaveUsage>,
    /// How many mappings of enclaves the process had made at `since`. All pauses grow from then on.
    mappings: u64,
    since: Time,
    next_listing: Time,
    next_read: Time,
    next_search: Time,
    budget: CpuBudget,
}

/// What one turn works with.
#[derive(Clone, Copy)]
struct Target<'a> {
    code: &'a ProcessCode,
    memory: &'a ProcessMemory,
    finder: &'a ImageFinder,
}

impl ProcessUsage {
    pub fn new(code: &ProcessCode, residence: Residence) -> Self {
        let now = code.machine.now();
        let inherits = code.regions.iter().any(|(_, region)| region.backing.is_enclave());
        Self {
            residence,
            enclaves: Vec::new(),
            held: Vec::new(),
            remembered: HashMap::new(),
            ended: Vec::new(),
            mappings: 0,
            since: now,
            // Most children of a process with an enclave call `exec` at once.
            next_listing: if inherits { now.plus(PEAK_READ_PAUSES.end) } else { Time::FOREVER },
            next_read: Time::FOREVER,
            next_search: now,
            budget: CpuBudget::default(),
        }
    }

    /// When [`Self::update`] has something to do, unless the process maps an enclave before.
    pub fn due(&self) -> Time {
        self.next_listing.min(self.next_read)
    }

    pub fn update(&mut self, code: &ProcessCode, finder: &ImageFinder, all: &AllUsage) {
        if self.due() == Time::FOREVER && code.enclave_mappings == self.mappings {
            return;
        }
        let now = code.machine.now();
        self.note_new_mappings(code, now);
        if self.due() > now {
            return;
        }
        let (Some(memory), Some(began)) = (&code.memory, self.budget.begin(now)) else {
            self.next_listing = self.next_listing.max(now.plus(PEAK_READ_PAUSES.end));
            self.next_read = self.next_read.max(now.plus(PEAK_READ_PAUSES.end));
            return;
        };
        let (target, age) = (Target { code, memory, finder }, now.since(self.since));
        self.read_ended(target);
        if self.next_listing <= now {
            self.list(target);
        }
        if self.next_search <= now && !self.enclaves.is_empty() {
            self.read_living(target, Extent::Usual);
            self.next_search = now.plus(within(age / 2, STACK_SEARCH_PAUSES));
        } else {
            self.read_living(target, Extent::WithoutStacks);
        }
        self.budget.end(began, code.machine.now());
        self.next_read = match self.enclaves.is_empty() {
            true => Time::FOREVER,
            false => now.plus(within(age / 8, PEAK_READ_PAUSES)),
        };
        self.publish(code, all);
    }

    /// Reads for the last time, at the end of the process or of the recording.
    pub fn finish(mut self, code: &ProcessCode, finder: &ImageFinder, all: &AllUsage) {
        self.note_new_mappings(code, code.machine.now());
        let Some(memory) = code.memory.as_deref().filter(|_| self.due() != Time::FOREVER) else {
            return;
        };
        let target = Target { code, memory, finder };
        self.read_ended(target);
        self.list(target);
        self.read_living(target, Extent::Last(&time_for_search(code)));
        self.read_ended(target);
        self.retire(|_| true);
        self.publish(code, all);
    }

    /// Gramine maps code all the time, but into one enclave.
    fn note_new_mappings(&mut self, code: &ProcessCode, now: Time) {
        let is_new = std::mem::replace(&mut self.mappings, code.enclave_mappings) != self.mappings;
        if is_new && !self.has_only_enclave() {
            (self.since, self.next_listing, self.next_search) = (now, now, now);
        }
    }

    fn has_only_enclave(&self) -> bool {
        self.enclaves.iter().any(|enclave| !enclave.described.is_replaceable)
    }

    /// Asks the runtime for its enclaves, and holds those that can be read.
    fn list(&mut self, target @ Target { code, memory, finder }: Target) {
        if memory.is_gone() {
            self.next_listing = Time::FOREVER;
            return;
        } else if self.has_only_enclave() {
            return;
        }
        let resident = ResidentMemory::new(memory, &self.residence);
        let ask = |host: &HostProcess| {
            let HostProcess { files, program, arguments, mappings, .. } = host;
            let (program, arguments, mappings) =
                (program.clone(), arguments.clone(), mappings.clone());
            let host =
                HostProcess { memory: &resident, files: *files, program, arguments, mappings };
            runtime::gauges(&host, code.hints.as_ref())
        };
        let listed = finder.with_host(code, ask).flatten();
        // A runtime lists an enclave some time after its first mapping.
        let now = code.machine.now();
        let age = now.since(self.since).max(PEAK_READ_PAUSES.start);
        let pause = if listed.is_some() { age / 8 } else { age * 4 };
        self.next_listing = now.plus(pause.max(PEAK_READ_PAUSES.start));
        // The list may then show an enclave's successor, which is not the one that is held.
        if self.held.iter().any(|held| held.has_ended(memory)) {
            return self.enclaves.iter_mut().for_each(|enclave| enclave.is_listed = false);
        }
        self.take_in(target, listed.unwrap_or_default());
        if self.has_only_enclave() {
            self.next_listing = Time::FOREVER;
        }
    }

    fn take_in(&mut self, target: Target, listed: Vec<GaugedEnclave>) {
        self.enclaves.iter_mut().for_each(|enclave| enclave.is_listed = false);
        let readable = listed.iter().filter(|enclave| enclave.range.is_some()).count();
        for mut described in listed {
            described.usage.pid = target.code.pid;
            let own = identity(&described);
            match self.enclaves.iter_mut().find(|known| identity(&known.described) == own) {
                Some(known) => (known.described, known.is_listed) = (described, true),
                None => {
                    self.retire(|enclave| enclave.described.usage.base == own.0);
                    let peaks =
                        self.remembered.remove(&own).map(Peaks::reloaded).unwrap_or_default();
                    self.enclaves.push(Followed { described, peaks, is_listed: true });
                }
            }
        }
        // Each of the others may still get its last read.
        let mut room = self.held.len();
        self.retire(|enclave| {
            let may_be_held = !enclave.is_listed && enclave.described.range.is_some() && room > 0;
            room -= usize::from(may_be_held);
            !enclave.is_listed && !may_be_held
        });
        if readable > self.held.len() {
            target.memory.hold_enclaves(&mut self.held);
        }
        if self.enclaves.iter().all(|enclave| enclave.described.range.is_none()) {
            self.held.clear();
        }
    }

    fn read_living(&mut self, target: Target, extent: Extent) {
        let residence = self.residence.clone();
        let memory = ResidentMemory::new(target.memory, &residence);
        let mut risen = Vec::new();
        for enclave in self.enclaves.iter_mut().filter(|enclave| enclave.is_listed) {
            let peaks = enclave.read(&memory, extent);
            if enclave.described.is_replaceable && peaks.values() != enclave.peaks.values() {
                risen.push((identity(&enclave.described), peaks));
            } else {
                enclave.peaks = peaks;
            }
        }
        // Another enclave may have come to its address, and then the words mean something else.
        if !risen.is_empty() {
            self.list(target);
        }
        for (own, peaks) in risen.into_iter().filter(|_| !target.memory.is_gone()) {
            let mut listed = self.enclaves.iter_mut().filter(|enclave| enclave.is_listed);
            if let Some(enclave) = listed.find(|enclave| identity(&enclave.described) == own) {
                enclave.peaks = peaks;
            }
        }
    }

    /// Gives the enclaves that the process has let go of their last read.
    fn read_ended(&mut self, target: Target) {
        let ended = self.held.extract_if(.., |held| held.has_ended(target.memory));
        for held in Vec::from_iter(ended) {
            let ranges = self.enclaves.iter().filter_map(|enclave| enclave.described.range.clone());
            let (ranges, mut found) = (Vec::from_iter(ranges), None);
            held.read_last(&ranges, (target.memory, &self.residence), |memory| {
                // Nothing says which enclave a descriptor has, but only that one can be read.
                let is_its = |enclave: &&mut Followed| {
                    let GaugedEnclave { range, gauge, .. } = &enclave.described;
                    range.is_some()
                        && (gauge.heap(memory).is_some() || gauge.threads(memory).is_some())
                };
                if let Some(enclave) = self.enclaves.iter_mut().find(is_its) {
                    enclave.peaks =
                        enclave.read(memory, Extent::Last(&time_for_search(target.code)));
                    found = Some(identity(&enclave.described));
                }
            });
            self.retire(|enclave| Some(identity(&enclave.described)) == found);
            self.next_listing = Time::default();
        }
    }

    fn retire(&mut self, mut has_ended: impl FnMut(&Followed) -> bool) {
        for enclave in self.enclaves.extract_if(.., |enclave| has_ended(enclave)) {
            self.ended.push(enclave.peaks.added_to(&enclave.described.usage, true));
            if self.remembered.len() < MAX_REMEMBERED {
                self.remembered.insert(identity(&enclave.described), enclave.peaks);
            }
        }
    }

    fn publish(&mut self, code: &ProcessCode, all: &AllUsage) {
        let figures = |enclave: &Followed| enclave.peaks.added_to(&enclave.described.usage, false);
        all.publish(
            code.pid,
            self.enclaves.iter().map(figures).collect(),
            std::mem::take(&mut self.ended),
        );
    }
}

fn within(pause: Duration, limits: std::ops::Range<Duration>) -> Duration {
    pause.clamp(limits.start, limits.end)
}

fn time_for_search(code: &ProcessCode) -> impl Fn() -> bool {
    let deadline = code.machine.now().plus(LAST_STACK_SEARCH);
    move || code.machine.now() < deadline
}
