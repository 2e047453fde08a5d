//! The collector's part of `--label`: keeps the readers' plans right, vouches for what they have
//! read.

mod shares;

use std::ops::Range;
use std::time::{Duration, Instant};

use sgxprof_core::addr::Addr;
use sgxprof_core::enclave::StateError;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{Image, MappedImage, thread_local};
use sgxprof_core::label::{Enclave, Finder, Label, LabelPlan, Missing, Route, Value, Wanted};
use sgxprof_core::memory::Memory;
use sgxprof_core::sampler::{Boundary, CaptureHeader, Generation, Ocall, WhyUnread};
use sgxprof_os::clock;
pub use shares::LabelSummary;

use self::shares::Shares;
use super::Chain;
use crate::images::{Discovery, is_still_loaded};
use crate::processes::{Process, Region};

/// A library need never be sampled, so while there is no label the runtime is asked again and
/// again what it has loaded. The pauses double between these bounds.
const PAUSES: Range<Duration> = Duration::from_millis(10)..Duration::from_secs(1);

/// A pause also lasts this many times as long as the search before it, if that loaded nothing.
const PAUSE_PER_SEARCH: u32 = 20;

/// How long one search goes on loading images.
const LOAD_TIME: Duration = Duration::from_millis(100);

/// Its programs share one enclave, and nothing tells whose FS base a thread has.
const MANY_PROGRAMS: &str = "occlum";

/// What is kept of one process.
#[derive(Debug, Default)]
pub struct Labelling {
    pub plan: LabelPlan,
    /// A reader with an older view has read no label.
    told_from: Generation,
    /// A reader with an older view has gone by a route that has since been given up.
    valid_from: Generation,
    /// That of the images from which the routes were worked out.
    searched: Generation,
    next_search: Time,
    pause: Duration,
}

pub struct Labeller {
    finder: Finder,
    shares: Shares,
}

impl Labeller {
    pub fn new(wanted: Wanted) -> Self {
        Self { finder: Finder::new(wanted), shares: Shares::default() }
    }

    pub fn symbol(&self) -> &str {
        &self.finder.wanted.symbol
    }

    /// Makes the readers read labels in this process.
    pub fn prepare(process: &mut Process, generation: &mut Generation) {
        if !std::mem::replace(&mut process.labelling.plan.is_on, true) {
            process.labelling.told_from = generation.advance();
        }
    }

    /// The label of a sample, which is counted too. Assembling its chain has shown any new code.
    pub fn label(
        &mut self,
        header: &CaptureHeader,
        chain: &Chain,
        process: &mut Process,
        discovery: &mut Discovery,
        generation: &mut Generation,
    ) -> Option<Value> {
        Self::prepare(process, generation);
        let value = as_read(header, chain, process)
            .and_then(|label| self.vouch(label, header, process, discovery, generation));
        self.shares.add(value, header.event.is_none().then_some(header.period));
        value.ok()
    }

    /// Brings the routes up to date, and refuses what was read by another one.
    fn vouch(
        &mut self,
        Label { entry, value }: Label,
        header: &CaptureHeader,
        process: &mut Process,
        discovery: &mut Discovery,
        generation: &mut Generation,
    ) -> Result<Value, Missing> {
        let state = &process.labelling;
        let is_settled = matches!(value, Ok(_) | Err(Missing::NotSet | Missing::Unreadable));
        let is_new = state.plan.route(entry) == Err(Missing::NotReady);
        if is_new || (!is_settled && header.time >= state.next_search) {
            let (began, loaded) = (Instant::now(), process.findings.latest);
            drop_replaced(process, generation, |_| true);
            discovery.preload_listed(process, began + LOAD_TIME, generation);
            if let Boundary::Inside { geometry, .. } = header.boundary {
                discovery.resolve(process, entry, geometry.base, header.time, generation);
            }
            self.update(entry, process, generation);
            let state = &mut process.labelling;
            state.pause = (state.pause * 2).clamp(PAUSES.start, PAUSES.end);
            // The next search does not load the same images again.
            let cost =
                if process.findings.latest == loaded { began.elapsed() } else { Duration::ZERO };
            let pause = state.pause.max(cost * PAUSE_PER_SEARCH);
            state.next_search = clock::now().plus(pause);
        } else if process.findings.latest > state.searched {
            self.update(entry, process, generation);
            // More images are likely to follow.
            process.labelling.pause = Duration::ZERO;
        }
        let is_current = header.generation >= process.labelling.valid_from;
        value.and_then(|value| is_current.then_some(value).ok_or(Missing::NotReady))
    }

    /// Works out the routes of this enclave and of the process's others.
    fn update(&mut self, entry: Addr, process: &mut Process, generation: &mut Generation) {
        drop_replaced(process, generation, thread_local::has_variables);
        let others = process.labelling.plan.entries().filter(|it| *it != entry);
        for entry in others.chain([entry]).collect::<Vec<_>>() {
            let route = self.route(entry, process);
            let had_route = process.labelling.plan.route(entry).is_ok();
            // The last samples of an enclave that is gone were read by a good route.
            if had_route && process.memory.as_deref().word(entry).is_err() {
                continue;
            }
            let state = &mut process.labelling;
            if state.plan.set(entry, route) {
                let now = generation.advance();
                state.valid_from = if had_route { now } else { state.valid_from };
            }
        }
        process.labelling.searched = *generation;
    }

    fn route(&mut self, entry: Addr, process: &Process) -> Result<Route, Missing> {
        if process.findings.hints.as_ref().is_some_and(|it| it.runtime == MANY_PROGRAMS) {
            return Err(Missing::UnknownLayout);
        }
        let enclave = Enclave { entry, images: &images_of(entry, process) };
        self.finder.route(&enclave, &process.memory.as_deref())
    }

    pub fn finish(self) -> LabelSummary {
        self.shares.summary(self.finder.wanted.symbol)
    }
}

fn as_read(header: &CaptureHeader, chain: &Chain, process: &Process) -> Result<Label, Missing> {
    match header.boundary {
        _ if process.findings.is_simulated() => Err(Missing::Simulated),
        _ if chain.is_others_ocall => Err(Missing::Outside),
        Boundary::Inside { entry, .. } | Boundary::InOcall(Ocall { entry: Ok(entry), .. }) => {
            // The reader had not been told yet, or the runtime has saved no FS base.
            let is_told = header.generation >= process.labelling.told_from;
            let unread = process.labelling.plan.route(entry).err().unwrap_or(Missing::NoStorage);
            let unread = if is_told { unread } else { Missing::NotReady };
            Ok(header.label.unwrap_or(Label { entry, value: Err(unread) }))
        }
        Boundary::Unread(why) | Boundary::InOcall(Ocall { entry: Err(why), .. }) => {
            let is_production = why == WhyUnread::State(StateError::Production);
            Err(if is_production { Missing::Production } else { Missing::Unconfirmed })
        }
        Boundary::Outside | Boundary::Exiting => Err(Missing::Outside),
    }
}

/// Forgets those of the `suspect` images in enclaves that other code has replaced.
fn drop_replaced(process: &mut Process, generation: &mut Generation, suspect: fn(&Image) -> bool) {
    let start = |region: &Region| {
        let placed = region.ready.as_ref()?.image.as_ref()?;
        (region.backing.is_enclave() && suspect(&placed.image)).then_some(region.range.start)
    };
    for start in process.space.regions().filter_map(start).collect::<Vec<_>>() {
        is_still_loaded(process, start, clock::now(), generation);
    }
}

/// Of an enclave that no runtime lists, only the image with the entry point is known to be its own.
fn images_of(entry: Addr, process: &Process) -> Vec<MappedImage> {
    let hints = process.findings.hints.as_ref();
    let enclaves = hints.iter().flat_map(|hints| &hints.enclaves);
    let own = enclaves.clone().filter(|it| it.base <= entry).max_by_key(|it| it.base);
    let next = enclaves.map(|it| it.base).filter(|base| *base > entry).min();
    let extent = own.and_then(|own| {
        let end = own.size.map(|size| own.base.plus(size)).or(next).unwrap_or(Addr(u64::MAX));
        Some(own.base..end).filter(|it| it.contains(&entry))
    });
    // An image that has been unloaded stays in memory. A runtime that guesses at files has no
    // full list.
    let list = hints.filter(|it| it.files.is_empty() && !it.images.is_empty()).map(|it| &it.images);
    let is_loaded = |at| list.is_none_or(|list| list.iter().any(|it| it.header == at));

    let regions = process.space.regions().filter(|it| it.backing.is_enclave());
    let mut images: Vec<_> = regions
        .filter_map(|region| {
            let placed = region.ready.as_ref()?.image.as_ref()?;
            let is_inside = extent.as_ref().is_some_and(|it| it.contains(&placed.start()));
            (region.range.contains(&entry) || (is_inside && is_loaded(placed.start())))
                .then(|| placed.clone())
        })
        .collect();
    images.sort_by_key(MappedImage::start);
    images.dedup_by_key(|it| (it.start(), it.image.rules.id));
    images
}
