//! The events whose stacks were taken: their frames, their records, and what they add up to.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::cause;
use sgxprof_core::event::Group;
use sgxprof_core::event::poll::Poll;
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::image::{Identity, Shown, distinct_names};
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::boundary::Callee;
use sgxprof_core::sampler::Capture;
use sgxprof_ebpf::counters::{Event, Key, Kind};
use sgxprof_ebpf::events::RawEvent;
use sgxprof_ebpf::thread::{Cause, State};

use super::naming::{RowName, illegal_instruction};
use crate::pipeline;
use crate::pipeline::Chain;
use crate::processes::Process;

const MAX_FUNCTIONS: usize = 10_000;
const LONGEST: usize = 10;

/// One sample of an event. Its JSON goes into the record.
#[derive(Clone, Debug, Serialize)]
pub struct Described {
    #[serde(skip)]
    pub event: Event,
    #[serde(skip)]
    title: String,
    /// An OCALL's function in the host.
    #[serde(skip)]
    pub handler: Option<Addr>,
    #[serde(rename = "kind")]
    group: Group,
    name: String,
    /// How many events it stands for.
    weight: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) nanos: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    own_nanos: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    region: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instruction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) poll: Option<Poll>,
}

impl Described {
    /// A wait can give two: its sleep, and then its time without a CPU.
    pub fn all(
        capture: &Capture,
        callee: Option<Callee>,
        chain: &Chain,
        process: &Process,
    ) -> Vec<Self> {
        let Some(RawEvent { key, weight, nanos, detail, at, .. }) = capture.header.event else {
            return Vec::new();
        };
        let described = |key: &Key, nanos| {
            let row = RowName::of(key, callee.as_ref())?;
            Some(Self {
                title: row.title(),
                handler: callee.as_ref().and_then(|it| it.handler),
                event: row.event,
                group: row.group,
                name: row.name,
                weight,
                nanos: Some(nanos),
                own_nanos: None,
                address: None,
                region: None,
                instruction: None,
                poll: capture.polls.first().map(Poll::from),
            })
        };
        let Some(mut it) = described(&key, nanos) else { return Vec::new() };
        match Kind::of(key.kind) {
            Some(Kind::Sleep) => {
                let runnable = described(&Key { kind: Kind::Runnable as u32, ..key }, detail);
                let slept = Self { nanos: Some(nanos.saturating_sub(detail)), ..it };
                let both = [Some(slept), runnable].into_iter().flatten();
                let mut both: Vec<_> = both.filter(|it| it.nanos != Some(0)).collect();
                both.iter_mut().skip(1).for_each(|it| it.poll = None);
                return both;
            }
            Some(Kind::Ecall) => it.own_nanos = Some(nanos.saturating_sub(detail)),
            Some(Kind::Fault) => {
                it.address = Some(Addr(detail));
                it.region = region(Addr(detail), at.is(State::Inside), chain, process);
            }
            Some(Kind::Aex) => {
                it.nanos = None;
                let leaf = chain.user.first().filter(|_| key.number == Cause::Exception as u64);
                it.instruction = leaf.and_then(|pc| {
                    let mut code = [0; 3];
                    pipeline::MachineCode(process).read(pc.addr(), &mut code).ok()?;
                    illegal_instruction(code)
                });
            }
            _ => {}
        }
        vec![it]
    }

    /// The names of the frames above its chain, from the leaf on.
    pub fn frames(&self) -> impl Iterator<Item = String> {
        let detail = self.region.or(self.instruction);
        [Some(&*self.title), detail].into_iter().flatten().map(|name| format!("[{name}]"))
    }

    /// Nanoseconds, or for an exit a count.
    pub fn period(&self) -> u64 {
        self.nanos.unwrap_or(1).saturating_mul(self.weight.into())
    }

    pub(super) fn title(&self) -> &str {
        &self.title
    }
}

/// Whatever is neither an image nor the stack counts as heap. So without the whole stack, there is
/// no telling.
fn region(page: Addr, by_code: bool, chain: &Chain, process: &Process) -> Option<&'static str> {
    let images = process.space.regions().filter(|it| it.backing.is_enclave());
    let mut images = images.filter_map(|it| it.ready.as_ref()?.image.as_ref());
    if !by_code {
        Some("thread state")
    } else if chain.search.is_some_and(|search| search.result().is_some()) {
        Some("stack")
    } else if images.any(|placed| placed.has_page(page)) {
        Some("image")
    } else {
        (chain.flaw.is_none() && chain.search.is_some()).then_some("heap")
    }
}

/// What samples add up to.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Estimate {
    pub count: u64,
    /// Absent for exits.
    pub nanos: Option<u64>,
}

impl Estimate {
    fn add(&mut self, sample: &Described) {
        self.count += u64::from(sample.weight);
        self.nanos = sample.nanos.map(|_| self.nanos.unwrap_or(0).saturating_add(sample.period()));
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Long {
    pub pid: Pid,
    pub tid: Tid,
    /// When it ended.
    pub time_nanos: u64,
    #[serde(flatten)]
    pub sample: Described,
    /// From the root to the leaf.
    pub stack: Vec<String>,
}

/// The functions that exits or faults have interrupted.
#[derive(Debug, Default)]
pub struct Functions(HashMap<Identity, Estimate>);

impl Functions {
    pub fn by_name(&self) -> BTreeMap<String, Estimate> {
        let names = distinct_names(&Vec::from_iter(self.0.keys().map(|it| Shown::alone(it, ()))));
        let mut sums = BTreeMap::<_, Estimate>::new();
        for (name, it) in names.into_iter().zip(self.0.values()) {
            let sum = sums.entry(name).or_default();
            sum.count += it.count;
            sum.nanos = it.nanos.map(|nanos| sum.nanos.unwrap_or(0).saturating_add(nanos));
        }
        sums
    }
}

#[derive(Debug, Default)]
pub struct Samples {
    pub total: u64,
    pub degraded: BTreeMap<cause::Cause, u64>,
    pub functions: Functions,
    /// By region or by instruction.
    pub details: BTreeMap<&'static str, Estimate>,
    /// Sorted, the longest first.
    pub longest: Vec<Long>,
}

#[derive(Debug, Default)]
pub struct Sampled(pub(super) BTreeMap<Event, Samples>);

impl Sampled {
    pub fn total(&self) -> u64 {
        self.0.values().map(|it| it.total).sum()
    }

    /// `functions` are those of the chain's frames, from the leaf on.
    pub fn add(
        &mut self,
        sample: Described,
        capture: &Capture,
        flaw: Option<cause::Cause>,
        mut functions: impl DoubleEndedIterator<Item = Identity> + Clone,
    ) {
        let it = self.0.entry(sample.event).or_default();
        it.total += 1;
        flaw.into_iter().for_each(|flaw| *it.degraded.entry(flaw).or_default() += 1);
        if let Some(detail) = sample.region.or(sample.instruction) {
            it.details.entry(detail).or_default().add(&sample);
        }
        let place = it.longest.partition_point(|long| long.sample.nanos >= sample.nanos);
        if sample.nanos.is_some() && place < LONGEST && !sample.group.is_apart() {
            let (task, time_nanos) = (capture.header.task, capture.header.time.0);
            let (stack, sample) =
                (functions.clone().rev().map(|it| it.name.to_string()).collect(), sample.clone());
            it.longest
                .insert(place, Long { pid: task.pid, tid: task.tid, time_nanos, sample, stack });
            it.longest.truncate(LONGEST);
        }
        if matches!(sample.group, Group::Exit | Group::Fault)
            && let Some(function) = functions.next()
            && (it.functions.0.len() < MAX_FUNCTIONS || it.functions.0.contains_key(&function))
        {
            it.functions.0.entry(function).or_default().add(&sample);
        }
    }
}
