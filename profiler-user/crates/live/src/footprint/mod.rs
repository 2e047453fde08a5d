//! Which pages of each enclave have been touched, and how many are in the EPC.
//!
//! All of it comes from the kernel. So it holds for any runtime and for production enclaves, and it
//! pages nothing in. A probe notes each page as the driver maps it, and those notes outlive the enclave.

mod driver_state;
mod earlier;
mod page_tables;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use bytemuck::must_cast;
use parking_lot::Mutex;
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::mapping::Backing;
use sgxprof_core::usage::{self, EnclaveUsage, Figure};
use sgxprof_ebpf::footprint::{Footprint, Group, PageBits};
use sgxprof_ebpf::kernel::Offsets;

use self::driver_state::DriverState;
use self::earlier::EarlierEnclave;
use self::page_tables::PageSet;
use crate::bpf::{EbpfPrograms, KernelMemory, TouchMaps, TouchProbe};
use crate::machine::Machine;
use crate::tuning::SWEEP_INTERVAL;

const NO_ROOM: &str =
    "the enclaves on this machine have touched more than sgxprof can keep track of";

const BPF_NOEXIST: u64 = 1;

pub struct Footprints {
    kernel: KernelMemory,
    offsets: Offsets,
    state: Mutex<State>,
    /// The processes that are profiled, each with the time of its end. The merging thread takes this lock.
    profiled: Mutex<HashMap<Pid, Option<Time>>>,
}

struct State {
    maps: TouchMaps,
    /// By their serials.
    enclaves: BTreeMap<u64, Enclave>,
    /// Why the earlier touches of some processes are not known.
    doubts: HashMap<Pid, String>,
    /// The enclaves that have been cleared from the kernel's maps since the last interval.
    ended: Vec<EnclaveUsage>,
}

struct Enclave {
    /// Only the parts that never change are up to date.
    footprint: Footprint,
    doubt: Option<String>,
    /// When a sweep found that it had ended.
    ended: Option<Time>,
}

impl Enclave {
    fn pid(&self) -> Pid {
        Pid(self.footprint.pid as u32)
    }

    fn holds(&self, pid: Pid, at: Addr) -> bool {
        self.pid() == pid && at.0.wrapping_sub(self.footprint.base) < self.footprint.size
    }
}

impl Footprints {
    /// Sets the probe. The processes that may become targets must be listed after this.
    pub(crate) fn new(programs: &mut EbpfPrograms) -> Result<Self> {
        let TouchProbe { maps, kernel, offsets } = programs.probe_touches()?;
        let (enclaves, doubts, ended) = Default::default();
        let state = Mutex::new(State { maps, enclaves, doubts, ended });
        Ok(Self { kernel, offsets, state, profiled: Mutex::default() })
    }

    /// Takes in the enclaves that these processes have already.
    pub(crate) fn add_earlier(
        &self,
        programs: &mut EbpfPrograms,
        machine: &dyn Machine,
        mut processes: Vec<Pid>,
    ) {
        let has_enclave =
            |pid| machine.mappings(pid).iter().any(|(own, _)| own.backing == Backing::Enclave);
        processes.retain(|pid| has_enclave(*pid) && !machine.is_mirror(*pid));
        if processes.is_empty() {
            return;
        }
        let state = &mut *self.state.lock();
        let enclaves = earlier::find(programs, &self.kernel, &processes);
        let enclaves = enclaves.unwrap_or_else(|error| {
            let doubt = earlier::unseen(&format!("{error:#}"));
            state.doubts.extend(processes.iter().map(|pid| (*pid, doubt.clone())));
            BTreeMap::new()
        });
        for (serial, EarlierEnclave { footprint, mapped, doubt }) in enclaves {
            // This fails if a fault has come first.
            let _ = state.maps.footprints.insert(
                serial,
                must_cast::<_, [u8; _]>(footprint),
                BPF_NOEXIST,
            );
            let has_room = mapped.into_iter().all(|(number, bits)| {
                let key: [u8; _] = must_cast(Group { serial, number, is_earlier: 1 });
                state.maps.touched.insert(key, bits, 0).is_ok()
            });
            let doubt = doubt.or((!has_room).then(|| NO_ROOM.into()));
            state.enclaves.insert(serial, Enclave { footprint, doubt, ended: None });
        }
    }

    /// Why the earlier touches of some target are not known.
    pub(crate) fn any_doubt(&self) -> Option<String> {
        let (state, profiled) = (self.state.lock(), self.profiled.lock());
        let own = state.enclaves.values().filter(|enclave| profiled.contains_key(&enclave.pid()));
        let unlisted = state.doubts.iter().filter(|(pid, _)| profiled.contains_key(pid));
        own.filter_map(|enclave| enclave.doubt.as_ref())
            .chain(unlisted.map(|(_, doubt)| doubt))
            .next()
            .cloned()
    }

    /// It must be told of each process that is profiled, and then of its end.
    pub(crate) fn note_process(&self, pid: Pid, end: Option<Time>) {
        self.profiled.lock().insert(pid, end);
    }

    fn driver<'a>(&'a self, serial: u64, enclave: &'a Enclave) -> DriverState<'a, KernelMemory> {
        DriverState {
            kernel: &self.kernel,
            offsets: &self.offsets,
            serial,
            footprint: &enclave.footprint,
        }
    }

    /// Whether an enclave's page is in the EPC, so that reading it pages nothing in. It is `None` if the
    /// process has no enclave there that has been entered.
    pub fn is_resident(&self, pid: Pid, at: Addr) -> Option<bool> {
        let ask = |state: &State| {
            let mut there = state.enclaves.iter().filter(|(_, enclave)| enclave.holds(pid, at));
            there.find_map(|(serial, enclave)| self.driver(*serial, enclave).is_resident(at))
        };
        let state = &mut *self.state.lock();
        ask(state).or_else(|| ask(state.with_new_enclaves()))
    }

    /// Whether the process had entered an enclave by `time`, apart from those that it had before we began.
    pub(crate) fn has_entered_new_enclave(&self, pid: Pid, time: Time) -> bool {
        let mut state = self.state.lock();
        let mut all = state.with_new_enclaves().enclaves.values();
        all.any(|enclave| enclave.pid() == pid && (1..time.0).contains(&enclave.footprint.since))
    }

    /// Clears the enclaves that have ended from the kernel's maps. All processes that began by
    /// `merged` have been noted.
    pub(crate) fn sweep(&self, now: Time, merged: Time) {
        let mut state = self.state.lock();
        let state = state.with_new_enclaves();
        for (serial, enclave) in &mut state.enclaves {
            if enclave.ended.is_none() && self.driver(*serial, enclave).has_ended() {
                enclave.ended = Some(now);
            }
        }
        let is_past = |end: Option<Time>| end.is_some_and(|end| merged.since(end) > SWEEP_INTERVAL);
        if state.enclaves.values().any(|enclave| is_past(enclave.ended)) {
            let figures = self.figures(state, |enclave| is_past(enclave.ended));
            usage::update(&mut state.ended, &figures);
            state.clear(|enclave| is_past(enclave.ended));
        }
        let has_enclave = |pid: &Pid| state.enclaves.values().any(|enclave| enclave.pid() == *pid);
        self.profiled.lock().retain(|pid, end| !is_past(*end) || has_enclave(pid));
    }

    /// The figures of the profiled enclaves that have lived since the previous call.
    pub(crate) fn take_figures(&self) -> Vec<EnclaveUsage> {
        let mut state = self.state.lock();
        let state = state.with_new_enclaves();
        let mut all = std::mem::take(&mut state.ended);
        usage::update(&mut all, &self.figures(state, |_| true));
        all
    }

    fn figures(&self, state: &State, is_wanted: impl Fn(&Enclave) -> bool) -> Vec<EnclaveUsage> {
        let profiled = self.profiled.lock();
        let is_wanted =
            |enclave: &Enclave| is_wanted(enclave) && profiled.contains_key(&enclave.pid());
        let wanted =
            BTreeMap::from_iter(state.enclaves.iter().filter(|(_, enclave)| is_wanted(enclave)));
        drop(profiled);
        let touched = state.touched(|group| wanted.contains_key(&group.serial));
        let figures = |(serial, enclave): (&u64, &Enclave)| {
            let words = touched.get(serial).into_iter().flat_map(PageSet::values).flatten();
            let bytes = words.map(|word| u64::from(word.count_ones()) * PAGE).sum();
            let latest = state.footprint(*serial);
            let at_last_fault = latest.unwrap_or(enclave.footprint).resident_pages;
            let resident = self.driver(*serial, enclave).resident_pages().unwrap_or(at_last_fault);
            EnclaveUsage {
                pid: enclave.pid(),
                base: Some(Addr(enclave.footprint.base)),
                size: Figure::exact(enclave.footprint.size),
                touched: match state.doubt(enclave, latest.as_ref()) {
                    None => Figure::exact(bytes),
                    Some(why) => Figure::lower_bound(bytes, why),
                },
                resident: Figure::exact(resident * PAGE),
                ..EnclaveUsage::default()
            }
        };
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_by_key(|(_, enclave)| enclave.footprint.since);
        wanted.into_iter().map(figures).collect()
    }
}

impl State {
    fn footprint(&self, serial: u64) -> Option<Footprint> {
        self.maps.footprints.get(&serial, 0).ok().map(must_cast)
    }

    fn with_new_enclaves(&mut self) -> &mut Self {
        let serials = self.maps.footprints.keys().map_while(Result::ok);
        for serial in Vec::from_iter(serials.filter(|serial| !self.enclaves.contains_key(serial))) {
            // The program writes the size last.
            if let Some(footprint) = self.footprint(serial).filter(|footprint| footprint.size != 0)
            {
                let doubt = self.doubts.get(&Pid(footprint.pid as u32)).cloned();
                self.enclaves.insert(serial, Enclave { footprint, doubt, ended: None });
            }
        }
        self
    }

    /// Why an enclave may have touched more pages than are known.
    fn doubt<'a>(&self, enclave: &'a Enclave, latest: Option<&Footprint>) -> Option<&'a str> {
        let is_tracked = latest.is_some_and(|latest| latest.untracked_faults == 0);
        enclave.doubt.as_deref().or((!is_tracked).then_some(NO_ROOM))
    }

    fn groups(&self) -> impl Iterator<Item = Group> {
        self.maps.touched.keys().map_while(Result::ok).map(must_cast)
    }

    /// The touched pages of some groups, by their enclaves' serials.
    fn touched(&self, is_wanted: impl Fn(&Group) -> bool) -> HashMap<u64, PageSet> {
        let mut all: HashMap<u64, PageSet> = HashMap::new();
        for group in self.groups().filter(is_wanted) {
            let bits: PageBits = self.maps.touched.get(&must_cast(group), 0).unwrap_or_default();
            let union = all.entry(group.serial).or_default().entry(group.number).or_default();
            union.iter_mut().zip(bits).for_each(|(word, more)| *word |= more);
        }
        all
    }

    fn clear(&mut self, is_past: impl Fn(&Enclave) -> bool) {
        let past = BTreeMap::from_iter(self.enclaves.extract_if(.., |_, enclave| is_past(enclave)));
        // A removal fails only for a key that is not there.
        for group in Vec::from_iter(self.groups().filter(|group| past.contains_key(&group.serial)))
        {
            let _ = self.maps.touched.remove(&must_cast(group));
        }
        for serial in past.keys() {
            let _ = self.maps.footprints.remove(serial);
        }
    }
}
