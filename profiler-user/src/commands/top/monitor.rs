//! The collector's sink: it keeps the recent samples, and sends a snapshot for each refresh.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Pid, Time, nanos};
use sgxprof_core::image::MappedImage;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sampler::{Boundary, Capture, Generation};
use sgxprof_core::text::counted;
use sgxprof_live::bpf::Driver;
use sgxprof_live::images::Discovery;
use sgxprof_live::inventory::Candidate;
use sgxprof_live::pipeline::{Interpreter, Notices, Pipeline, RateNotice, Sink, image_at};
use sgxprof_live::processes::{Process, Table};
use sgxprof_os::{clock, procfs};
use sgxprof_profile::schema::missing_time;
use tokio::sync::watch;

use super::counts::Meter;
use super::rows::{Activity, Interval};
use super::snapshot::{Figure, Row, Snapshot};
use super::window::Site;

/// How far back the functions' shares go, unless refreshes are further apart.
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Pace {
    /// The time until the first snapshot, and between two.
    pub first: Duration,
    pub delay: Duration,
    pub frequency: u32,
}

pub struct Monitor {
    interpreter: Interpreter,
    events: EventSet,
    refusal: Option<String>,
    notices: Notices,
    rate_notice: RateNotice,
    driver: Result<Driver>,
    epc_bytes: Figure,
    markers: MappedImage,
    meter: Meter,
    activities: HashMap<Pid, Activity>,
    /// Each process's enclaves when its runtime was last asked.
    asked: HashMap<Pid, Vec<Addr>>,
    pace: Pace,
    started: Time,
    due: Time,
    /// The ends of the last interval. Samples arrive a little later than counts.
    sampled_until: Time,
    counted_until: Time,
    swept: Time,
    /// The CPU time of the samples that were lost until the last snapshot.
    missing: Duration,
    snapshots: watch::Sender<Option<Snapshot>>,
}

impl Monitor {
    /// The pipeline must start right after this.
    pub fn new(
        pipeline: &Pipeline,
        interpreter: Interpreter,
        events: EventSet,
        pace: Pace,
        snapshots: watch::Sender<Option<Snapshot>>,
    ) -> Self {
        let (driver, epc_bytes, now) = (Driver::load(), epc_bytes(), clock::now());
        Self {
            interpreter,
            events,
            refusal: pipeline.refusal.clone(),
            notices: pipeline.all_notices.clone(),
            rate_notice: pipeline.rate_notice.clone(),
            driver,
            epc_bytes,
            markers: Marker::image(),
            meter: Meter::default(),
            activities: HashMap::new(),
            asked: HashMap::new(),
            pace,
            started: now,
            due: now.plus(pace.first),
            sampled_until: now,
            counted_until: now,
            swept: now,
            missing: Duration::ZERO,
            snapshots,
        }
    }

    fn snapshot(&mut self, until: Time, table: &mut Table) -> Snapshot {
        let Interpreter { discovery, watcher, .. } = &self.interpreter;
        let (now, counters) = (clock::now(), watcher.as_ref().map(|it| it.counters()));
        let rows = counters.iter().flat_map(|it| it.rows());
        let gains = self.meter.read(rows.map(|(_, row)| (row.key, row.count)));

        let mut candidates = BTreeMap::new();
        table.for_each(|it, _| drop(candidates.insert(it.pid, Candidate::new(it.pid))));
        let no_driver = match &mut self.driver {
            Ok(driver) => sgxprof_live::inventory::ask_driver(driver, &mut candidates)
                .err()
                .map(|it| format!("{it:#}")),
            Err(error) => Some(format!("{error:#}")),
        };
        let interval = Interval {
            until,
            sampled: until.since(std::mem::replace(&mut self.sampled_until, until)),
            counted: now.since(std::mem::replace(&mut self.counted_until, now)),
            gains: &gains,
            events: self.events,
            watcher: watcher.as_ref().ok_or(self.refusal.as_deref().unwrap_or_default()),
            no_driver: no_driver.as_deref(),
        };
        let idle = Activity::new(WINDOW.max(self.pace.delay));
        let (mut rows, mut notices) = (Vec::<Row>::new(), self.notices.texts());
        self.asked.retain(|pid, _| candidates.contains_key(pid));
        table.for_each(|process, _| {
            let candidate = &candidates[&process.pid];
            ask_runtime(process, candidate, discovery, &mut self.asked);
            if candidate.has_enclave(process) {
                let activity = self.activities.get(&process.pid).unwrap_or(&idle);
                rows.extend(interval.row(&candidate.enclaves(process), activity));
                notices.extend(interval.gaps(process.pid));
            }
        });
        self.activities.values_mut().for_each(Activity::begin_interval);
        if gains.homeless > 0 {
            let events = counted(gains.homeless, "event");
            notices.push(format!("The rates lack {events}, for which the kernel had no room."));
        }
        let missing = table.accounts.sums().missing;
        let lately = missing - std::mem::replace(&mut self.missing, missing);
        notices.extend(missing_time(nanos(lately)));
        notices.extend(self.rate_notice.get());
        notices.sort();
        let (elapsed, frequency) = (until.since(self.started), self.pace.frequency);
        Snapshot { elapsed, frequency, epc_bytes: self.epc_bytes.clone(), rows, notices }
    }
}

/// A real enclave's runtime is asked only when the driver has news, since reads can page.
/// Nothing but its runtime tells of a simulation's enclaves.
fn ask_runtime(
    process: &mut Process,
    candidate: &Candidate,
    discovery: &Discovery,
    asked: &mut HashMap<Pid, Vec<Addr>>,
) {
    let bases = Vec::from_iter(candidate.bases());
    let may_simulate = bases.is_empty() && process.may_simulate;
    if may_simulate || asked.get(&process.pid) != Some(&bases) {
        discovery.inspect(process);
        asked.insert(process.pid, bases);
    }
}

impl Sink for Monitor {
    fn interpreter(&mut self) -> &mut Interpreter {
        &mut self.interpreter
    }

    fn add(
        &mut self,
        capture: &mut Capture,
        process: &mut Process,
        generation: &mut Generation,
    ) -> Result<()> {
        self.interpreter.assemble(capture, process, generation);
        let (header, chain, process) = (&capture.header, self.interpreter.chain(), &*process);
        if header.event.is_some() {
            return Ok(());
        }
        let frames = chain.user.iter().map(|pc| pc.for_lookup());
        let enclave_code = |at| process.space.at(at).filter(|it| it.backing.is_enclave());
        let anchor = match header.boundary {
            Boundary::Inside { geometry, .. } => Some(geometry.base),
            _ => frames.clone().find_map(enclave_code).map(|it| it.range.start),
        };
        let place = self.interpreter.place(header, process);
        let mut sites = frames.filter(|at| *at != Marker::Cut.address()).map(|at| {
            let is_inside = Marker::is_at(at) || enclave_code(at).is_some();
            let place = match place {
                Place::Profiler => place,
                _ if is_inside => Place::Enclave,
                _ => Place::Host,
            };
            Site { place, image: image_at(at, process, &self.markers), at }
        });
        let leaf = if place == Place::Kernel { None } else { sites.next() };
        let leaf = leaf.unwrap_or(Site { place, image: None, at: Addr(0) });
        let new = || Activity::new(WINDOW.max(self.pace.delay));
        let activity = self.activities.entry(process.pid).or_insert_with(new);
        activity.charge(anchor, place, header.period);
        activity.window.add(header.time, anchor, header.period, [leaf].into_iter().chain(sites));
        Ok(())
    }

    fn end_round(&mut self, until: Time, table: &mut Table) -> Result<()> {
        if until.since(self.swept) > WINDOW {
            self.activities.retain(|pid, _| procfs::entry(*pid, "").exists());
            self.swept = until;
        }
        if until >= self.due {
            // Rounds end late, which must not add up. But after a stall there is nothing to catch up.
            let delay = self.pace.delay;
            self.due = self.due.plus(delay).max(until.plus(delay / 2));
            let snapshot = self.snapshot(until, table);
            self.snapshots.send_replace(Some(snapshot));
        }
        Ok(())
    }
}

fn epc_bytes() -> Figure {
    sgxprof_os::epc::epc_bytes().map(|it| it as f64).ok_or_else(|| "this CPU has no SGX".into())
}
