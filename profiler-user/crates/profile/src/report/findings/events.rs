//! Findings on calls, paging, exceptions and locks, under any runtime.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::json;
use sgxprof_core::addr::PAGE;
use sgxprof_core::event::{Event, Group};
use sgxprof_core::text::{counted, grouped, memory_size, time};

use super::signs::Sign;
use super::{Evidence, Finding, Stake, remedies};
use crate::model::{Cell, EventProfile, Row, Weight};
use crate::report::breakdown::{Layer, Layers};
use crate::report::time::{Times, is_paging};
use crate::schema::PagedEnclave;

/// A call that does less than this costs about as much in its two transitions as in its work.
const SHORT_CALL_NANOS: u64 = 20_000;
const CALLS_PER_SECOND: f64 = 5000.0;
/// Where threads queue for the host's one handler, as in Fortanix EDP, a short call lasts longer.
/// At this rate the transitions matter whatever a call waits for.
const QUEUED_CALL_NANOS: u64 = 1_000_000;
const QUEUED_CALLS_PER_SECOND: f64 = 20_000.0;
/// A program's start-up makes fewer calls, and emulates fewer instructions.
const MIN_CALLS: u64 = 2000;
const MIN_EXCEPTIONS: u64 = 200;
const EXCEPTIONS_PER_SECOND: f64 = 100.0;

const MIN_PAGE_INS: u64 = 1000;
const PAGING_SHARE: f64 = 0.02;
/// Samples cannot tell a page-in from a first touch, which every start has many of.
const SAMPLED_PAGING_SHARE: f64 = 0.2;
const MIN_PAGING_SAMPLES: u64 = 100;

const LOCK_SHARE: f64 = 0.1;
const MIN_LOCK_SAMPLES: u64 = 5;
/// Parts of the names of functions that take a lock, in lower case.
const LOCKING: &[&str] = &[
    "mutex_lock",
    "mutex_timedlock",
    "mutex::lock",
    "mutex>::lock",
    "mutex<t>::lock",
    "mutex).lock",
    "lll_lock_wait",
    "lock_contended",
    "rwlock",
    "rwmutex",
];
/// The same for functions that wait for something else, possibly with a lock among their callers.
const AWAITING: &[&str] =
    &["cond_wait", "cond_timedwait", "cond_clockwait", "condvar", "sleep", "join"];

impl<'a> Evidence<'a> {
    /// The cells of an event whose stacks have the marker `[name]`.
    fn marked(&self, sampled: &'a EventProfile, name: &str) -> impl Iterator<Item = &'a Cell> {
        let (stacks, marker) = (self.stacks, format!("[{name}]"));
        let has_it =
            move |cell: &&Cell| stacks.calls(cell.stack).any(|id| *stacks[id].name == marker);
        sampled.cells.iter().filter(has_it)
    }

    fn per_second(&self, count: u64) -> u64 {
        (count as f64 / self.elapsed).round() as u64
    }

    fn rate(&self, count: u64, sampled: &EventProfile) -> String {
        let about = if sampled.is_exact { "" } else { "about " };
        format!("{about}{} a second", grouped(self.per_second(count)))
    }

    pub(super) fn short_calls(&self, event: Event) -> Option<Finding> {
        let sampled = self.profile.measured(event)?;
        let probes =
            self.profile.totals_of(event).and_then(|totals| totals.probe_nanos).unwrap_or(0);
        let many = |nanos: u64, per_second: f64| {
            let limit = nanos.saturating_add(probes);
            let is_short = |row: &&Row| {
                row.kind == Group::Call && row.p50_nanos.is_some_and(|p50| p50 < limit)
            };
            let short = sampled.rows.iter().filter(is_short);
            let count = short.clone().map(|row| row.count).fold(0, u64::saturating_add);
            let is_many = count >= MIN_CALLS && count as f64 >= per_second * self.seconds;
            let own = |row: &Row| {
                let nanos = row.own_nanos.or(row.nanos).unwrap_or(0);
                nanos.saturating_sub(probes.saturating_mul(row.count))
            };
            let nanos = short.clone().map(own).fold(0, u64::saturating_add);
            is_many.then_some((count, nanos)).zip(short.max_by_key(|row| row.count))
        };
        let ((count, nanos), top) = many(SHORT_CALL_NANOS, CALLS_PER_SECOND)
            .or_else(|| many(QUEUED_CALL_NANOS, QUEUED_CALLS_PER_SECOND))?;
        let is_for_file = self.has_gramine() && matches!(&*top.name, "pread" | "pwrite" | "fsync");
        let (kind, calls, remedy) = match event {
            Event::Ocall => {
                ("short_ocalls", "OCALLs", remedies::short_ocalls(self.profile, is_for_file))
            }
            _ => ("short_ecalls", "ECALLs", remedies::short_ecalls(self.profile)),
        };
        let text = format!(
            "Many short {calls}: {}, each of which has to leave and enter the enclave. The most frequent is {} ({}, typically {}){}.",
            self.rate(count, sampled),
            top.name,
            counted(top.count, "call"),
            time(top.p50_nanos?),
            self.mostly_in(self.marked(sampled, &top.title(event)), &top.name)
        );
        // An ECALL's time includes its transitions, and an OCALL's does not.
        let transitions = (event == Event::Ocall && self.has_ticks()).then(|| {
            let part = count as f64 / Row::total(event, &sampled.rows).0.max(count) as f64;
            let layers = Layers::new(self.profile);
            let cells = self.profile.cpu_time().into_iter().flat_map(|cpu| &cpu.cells);
            let crossing = cells.filter(|cell| layers.of(cell.stack) == Layer::Transitions);
            (crossing.map(|cell| cell.weight).sum::<Weight>().value as f64 * part) as u64
        });
        let numbers = json!({
            "calls": count,
            "calls_per_second": self.per_second(count),
            "call_nanos": nanos,
            "transition_nanos": transitions,
            "top_call": top.name,
            "top_call_count": top.count,
            "top_call_p50_nanos": top.p50_nanos,
        });
        let stake = Stake::Elapsed(nanos.saturating_add(transitions.unwrap_or(0)));
        Some(Finding::new(kind, stake, text, remedy, numbers))
    }

    pub(super) fn page_ins(&self) -> Option<Finding> {
        let sampled = self.profile.measured(Event::Epc)?;
        let row =
            sampled.rows.iter().find(|row| row.name == "page-in" && row.count >= MIN_PAGE_INS)?;
        let waiting = sampled.rows.iter().filter(|row| matches!(&*row.name, "page-in" | "retry"));
        let nanos = waiting.filter_map(|row| row.nanos).fold(0, u64::saturating_add);
        let paging = self.profile.totals_of(Event::Epc).and_then(|totals| totals.paging.as_ref());
        let pages = |count: fn(&PagedEnclave) -> u64| {
            Some(paging?.enclaves.iter().map(count).fold(0, u64::saturating_add))
        };
        let repeated = pages(|enclave| enclave.repeated_pages);
        // An enclave that is built larger than the EPC pages each of its pages in once.
        if (nanos as f64) < PAGING_SHARE * self.seconds * 1e9
            || repeated.is_some_and(|pages| pages < MIN_PAGE_INS / 10)
        {
            return None;
        }
        let sizes = || {
            let size = |pages: u64| memory_size(pages.saturating_mul(PAGE));
            let (faulted, again) =
                (size(pages(|enclave| enclave.distinct_pages)?), size(repeated?));
            let epc = memory_size(paging?.epc_bytes?);
            let scope = if sampled.is_exact { "Faults" } else { "In the whole recording, faults" };
            Some(format!(
                " {scope} hit {faulted} of enclave memory, {again} of it more than once, and the EPC \
                 holds {epc} for all enclaves of the machine."
            ))
        };
        let text = format!(
            "The working set is larger than the EPC: {} ({}) took {}{}.{}",
            counted(row.count, "page-in"),
            self.rate(row.count, sampled),
            time(nanos),
            self.mostly_in(self.marked(sampled, "epc page-in"), ""),
            sizes().unwrap_or_default()
        );
        let bytes = |pages: Option<u64>| pages.map(|pages| pages.saturating_mul(PAGE));
        let numbers = json!({
            "page_ins": row.count,
            "page_ins_per_second": self.per_second(row.count),
            "faulted_bytes": bytes(pages(|enclave| enclave.distinct_pages)),
            "repeated_bytes": bytes(repeated),
            "epc_bytes": paging.and_then(|paging| paging.epc_bytes),
        });
        let remedy = remedies::PAGING.into();
        Some(Finding::new("epc_paging", Stake::Elapsed(nanos), text, remedy, numbers))
    }

    pub(super) fn sampled_paging(&self, times: &Times) -> Option<Finding> {
        let lacks_epc = self.profile.measured(Event::Epc).is_none();
        let sampled = self.profile.measured(Event::Cpu).filter(|_| lacks_epc)?;
        let all = times.paging_nanos.and(times.sampled_nanos())?;
        // The fault that adds a page to the enclave is no sign of a full EPC.
        let cells = (sampled.cells.iter()).filter(|cell| {
            is_paging(self.stacks, cell) && !self.signs.has(cell.stack, Sign::Growth)
        });
        let Weight { samples, value } = cells.clone().map(|cell| cell.weight).sum();
        let share = value as f64 / all as f64;
        (share >= SAMPLED_PAGING_SHARE && samples >= MIN_PAGING_SAMPLES).then(|| {
            let (percent, mostly_in) = (share * 100.0, self.mostly_in(cells, ""));
            let text =
                format!("Enclave page faults take {percent:.0}% of the CPU time{mostly_in}.");
            let (remedy, numbers) = (remedies::POSSIBLE_PAGING.into(), json!({"samples": samples}));
            Finding::new("epc_paging", Stake::Cpu(value), text, remedy, numbers)
        })
    }

    pub(super) fn emulation(&self) -> Option<Finding> {
        let sampled = self.profile.measured(Event::Aex)?;
        let instructions = [
            ("CPUID", remedies::CPUID),
            ("RDTSC", remedies::RDTSC),
            ("RDTSCP", remedies::RDTSC),
            ("SYSCALL", remedies::syscall(self.has_gramine())),
        ];
        let counts = instructions.map(|(name, remedy)| {
            let in_stacks =
                self.marked(sampled, name).map(|cell| cell.weight).sum::<Weight>().value;
            // The summary of `record` has no stacks, but its totals have the same estimate.
            let totals = self.profile.totals_of(Event::Aex).filter(|_| sampled.cells.is_empty());
            let in_totals = totals.and_then(|totals| totals.details.get(name));
            (in_totals.map_or(in_stacks, |estimate| estimate.count), name, remedy)
        });
        let is_many = |count: u64| {
            count >= MIN_EXCEPTIONS && count as f64 >= EXCEPTIONS_PER_SECOND * self.seconds
        };
        let exceptions =
            sampled.rows.iter().find(|row: &&Row| row.name == "exception" && is_many(row.count))?;
        let is_common = |count: u64| count > 0 && count >= exceptions.count / 10;
        let mut found = Vec::from_iter(counts.into_iter().filter(|(count, ..)| is_common(*count)));
        found.sort_by_key(|(count, ..)| Reverse(*count));
        let (count, rate) =
            (counted(exceptions.count, "exception"), self.rate(exceptions.count, sampled));
        let figure = format!("{count} ({rate}), each of which leaves and enters the enclave twice");
        let handling = self.cpu_weight(Sign::Exception);
        let stake = if handling.samples > 0 { Stake::Cpu(handling.value) } else { Stake::Unknown };
        let instructions = BTreeMap::from_iter(found.iter().map(|(count, name, _)| (name, count)));
        let numbers = json!({
            "exceptions": exceptions.count,
            "exceptions_per_second": self.per_second(exceptions.count),
            "instructions": instructions,
        });
        let Some((_, commonest, _)) = found.first() else {
            let text = format!("The enclave handles {figure}.");
            return Some(Finding::new(
                "exceptions",
                stake,
                text,
                remedies::EXCEPTIONS.into(),
                numbers,
            ));
        };
        let names = found.iter().map(|(_, name, _)| name).join(" and ");
        let mostly_in = self.mostly_in(self.marked(sampled, commonest), "");
        let text = format!("The runtime emulates {names} in a loop: {figure}{mostly_in}.");
        let remedy = found.iter().map(|(.., remedy)| remedy).dedup().join(" ");
        Some(Finding::new("emulated_instruction", stake, text, remedy, numbers))
    }

    /// A lock in an enclave waits in an OCALL, so either event shows it.
    pub(super) fn lock(&self) -> Option<Finding> {
        let has = |parts: &[&str], name: &str| parts.iter().any(|part| name.contains(part));
        let takes_lock = Vec::from_iter(self.stacks.functions().iter().map(|function| {
            let name = (!function.is_marker).then(|| function.identity.name.to_lowercase())?;
            (has(AWAITING, &name).then_some(false)).or(has(LOCKING, &name).then_some(true))
        }));
        let is_for_lock = |cell: &&Cell| {
            self.stacks.calls(cell.stack).find_map(|id| takes_lock[id.index()]) == Some(true)
        };
        [Event::OffCpu, Event::Ocall].into_iter().find_map(|event| {
            let is_asleep = |cell: &&Cell| {
                let leaf = self.stacks.leaf(cell.stack);
                event == Event::Ocall || leaf.is_some_and(|leaf| leaf.name.starts_with("[sleeping"))
            };
            let cells = self.profile.measured(event)?.cells.iter();
            let cells = cells.filter(is_asleep).filter(is_for_lock);
            let waited: Weight = cells.clone().map(|cell| cell.weight).sum();
            let threads = waited.value as f64 / 1e9 / self.elapsed;
            let is_much = waited.samples >= MIN_LOCK_SAMPLES && threads * self.elapsed >= LOCK_SHARE * self.seconds;
            is_much.then(|| {
                let text = format!(
                    "A lock is contended: threads waited about {} for it{}. On average, {threads:.1} threads were waiting at any moment.",
                    time(waited.value),
                    self.mostly_in(cells, "")
                );
                let numbers = json!({"samples": waited.samples, "waiting_threads": threads});
                let stake = Stake::Elapsed(waited.value);
                Finding::new("contended_lock", stake, text, remedies::LOCK.into(), numbers)
            })
        })
    }
}
