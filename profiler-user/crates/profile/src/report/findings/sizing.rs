//! Findings on an enclave's size and threads, and on forks, each of which builds another.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::json;
use sgxprof_core::event::Event;
use sgxprof_core::text::{counted, memory_size, time};
use sgxprof_core::usage::EnclaveUsage;

use super::signs::Sign;
use super::{CPU_SHARE, Evidence, Finding, GRAMINE, LONG_START_NANOS, Stake, remedies};
use crate::model::{Cell, EventProfile, Phase, Phases, Until, Weight, gramine_function};
use crate::report::phases::Forks;

/// A server starts a worker or two, and that is all.
const MANY_FORKS: u64 = 3;

const OVERSIZE_FACTOR: u64 = 4;
/// An enclave of Gramine's default size has less than this to spare.
const MIN_UNUSED_BYTES: u64 = 256 << 20;
const SMALLEST_ADVISED_BYTES: u64 = 64 << 20;

const MIN_SLOT_SAMPLES: u64 = 5;

fn is_gramines(usage: &EnclaveUsage) -> bool {
    usage.runtime.as_deref() == Some(GRAMINE)
}

/// What an enclave was given, and what it has used of that.
fn size_and_use(usage: &EnclaveUsage) -> Option<(u64, u64)> {
    let of_heap = usage.heap.configured.value.zip(usage.heap.peak.value);
    of_heap.or(usage.size.value.zip(usage.touched.exact_value()))
}

impl<'a> Evidence<'a> {
    fn usages(&self) -> impl Iterator<Item = &'a EnclaveUsage> + use<'a> {
        self.profile.totals.iter().flat_map(|totals| &totals.memory)
    }

    pub(super) fn forks(&self) -> Option<Finding> {
        let phases = &self.profile.phases;
        let (forks, total) = (Forks::of(self.profile)?, phases.of_forks());
        let is_much = forks.count >= Some(MANY_FORKS) || total.value >= LONG_START_NANOS;
        if !is_much || !self.matters(total) {
            return None;
        }
        let in_children = Phases::sum(&phases.children);
        let of = |phase| {
            let sides = [&phases.in_parents, &in_children];
            sides.iter().filter_map(|side| side.get(&phase)).copied().sum::<Weight>().value
        };
        let (building, copying) = (
            of(Phase::Building),
            of(Phase::Collecting) + of(Phase::Sending) + of(Phase::Receiving),
        );
        let percent = self.percent(total.value);
        let at_least = if forks.until == Some(Until::Built) { "at least " } else { "" };
        let each = forks.count.zip(forks.cpu_nanos_per_fork).map(|(count, nanos)| {
            format!(
                " There {} {}, at {at_least}{} each.",
                if count == 1 { "was" } else { "were" },
                counted(count, "fork"),
                time(nanos)
            )
        });
        let text = format!(
            "Forks take {at_least}{percent:.0}% of the CPU time{}. Each starts Gramine anew and \
             copies the parent's memory.{}",
            self.mostly_in(self.cpu_cells(Sign::Fork), ""),
            each.unwrap_or_default()
        );
        let numbers = json!({
            "percent": percent,
            "forks": forks.count,
            "cpu_nanos_per_fork": forks.cpu_nanos_per_fork,
            "elapsed_nanos_per_fork": forks.elapsed_nanos_per_fork,
            "building_nanos": building,
            "copying_nanos": (forks.until != Some(Until::Built)).then_some(copying),
        });
        let remedy = remedies::fork(building as f64 / total.value as f64);
        Some(Finding::new("fork", Stake::Cpu(total.value), text, remedy, numbers))
    }

    /// Enclaves that are configured alike are judged by the one that has used most.
    pub(super) fn oversized_enclave(&self) -> Option<Finding> {
        let Phases { starts, children, .. } = &self.profile.phases;
        let built = starts.iter().chain(children);
        let built =
            built.filter_map(|start| Some((start.pid, *start.phases.get(&Phase::Building)?)));
        let built = BTreeMap::from_iter(built);
        let per_process = self.usages().counts_by(|usage| usage.pid);
        let mut alike = BTreeMap::<_, (&EnclaveUsage, u64, Weight, u64)>::new();
        // The stacks do not tell which of a process's enclaves was being built.
        for usage in self.usages().filter(|usage| per_process[&usage.pid] == 1) {
            let Some((size, used)) = size_and_use(usage) else { continue };
            let (_, most_used, building, count) =
                alike.entry((size, &usage.name)).or_insert((usage, 0, Weight::default(), 0));
            *most_used = used.max(*most_used);
            *building += built.get(&usage.pid).copied().unwrap_or_default();
            *count += u64::from(built.contains_key(&usage.pid));
        }
        let found = alike.into_iter().filter_map(|((size, _), (usage, used, building, count))| {
            let advised =
                used.checked_mul(2)?.checked_next_power_of_two()?.max(SMALLEST_ADVISED_BYTES);
            let is_oversized =
                size / OVERSIZE_FACTOR >= used && size - used >= MIN_UNUSED_BYTES && advised < size;
            let value = (building.value as f64 * (1.0 - advised as f64 / size as f64)) as u64;
            let matters = value >= LONG_START_NANOS || self.matters(Weight { value, ..building });
            (is_oversized && matters).then(|| {
                let text = format!(
                    "The enclave is far larger than its use: it has {}, of which the program was \
                     seen to use {}. Building it{} takes {:.0}% of the CPU time.",
                    memory_size(size),
                    memory_size(used),
                    if count > 1 { format!(" {}", counted(count, "time")) } else { String::new() },
                    self.percent(building.value)
                );
                let numbers = json!({
                    "percent": self.percent(value),
                    "configured_bytes": size,
                    "used_bytes": used,
                    "advised_bytes": advised,
                    "enclaves": count,
                    "building_nanos": building.value,
                });
                let (runtime, setting) = (usage.runtime.as_deref(), usage.heap.setting.as_deref());
                let remedy = remedies::smaller_enclave(runtime, setting, advised);
                Finding::new("oversized_enclave", Stake::Cpu(value), text, remedy, numbers)
            })
        });
        found.max_by_key(|finding| finding.at_stake_nanos)
    }

    pub(super) fn memory_growth(&self) -> Option<Finding> {
        // Without EDMM, building the enclave would have added these pages.
        let is_later = |cell: &&Cell| {
            ![Sign::Loading, Sign::Fork].iter().any(|sign| self.signs.has(cell.stack, *sign))
        };
        let weight = |sign| self.cpu_cells(sign).filter(is_later).map(|cell| cell.weight).sum();
        let (total, removing): (Weight, Weight) = (weight(Sign::Growth), weight(Sign::Shrinking));
        if !self.matters(total) {
            return None;
        }
        let gives_back = removing.value >= total.value / 10;
        let percent = self.percent(total.value);
        let text = format!(
            "{} under EDMM takes {percent:.0}% of the CPU time{}. Each page costs an exit from the \
             enclave.",
            if gives_back { "Adding and removing memory" } else { "Adding memory" },
            self.mostly_in(self.cpu_cells(Sign::Growth).filter(is_later), "")
        );
        let faults = self.profile.measured(Event::Epc).map(|epc| {
            epc.rows.iter().find(|row| row.name == "dynamic add").map_or(0, |row| row.count)
        });
        let numbers = json!({
            "percent": percent,
            "adding_nanos": total.value - removing.value,
            "removing_nanos": removing.value,
            "added_pages": faults,
            "peak_bytes": self.usages().filter_map(|usage| usage.heap.peak.value).max(),
        });
        let remedy = remedies::memory_growth(self.has_gramine(), gives_back);
        Some(Finding::new("memory_growth", Stake::Cpu(total.value), text, remedy, numbers))
    }

    /// Gramine starts a thread in the host first. If that finds no slot it ends, and `clone` fails.
    pub(super) fn refused_threads(&self) -> Option<Finding> {
        // The threads that serve exitless calls need no slot. They spin, so `cpu` shows them.
        let mut names = self.stacks.functions().iter().filter_map(gramine_function);
        if !self.has_ticks() || names.any(|name| name == "rpc_thread_loop") {
            return None;
        }
        let processes = &self.profile.totals.as_ref()?.processes;
        let most = BTreeMap::from_iter(processes.iter().map(|it| (it.pid, it.most_threads)));
        let short = self.usages().filter(|usage| is_gramines(usage)).filter_map(|usage| {
            let (slots, threads) =
                (usage.threads.configured.value?, u64::from((*most.get(&usage.pid)?)?));
            // A thread outlives its use of a slot by a moment.
            let had_spare = usage.threads.peak.exact_value().is_some_and(|peak| peak < slots);
            (threads > slots && !had_spare).then_some((threads, slots, usage.pid))
        });
        let (threads, slots, pid) = short.max()?;
        let text = format!(
            "The enclave has too few threads: process {pid} had {threads} at once, and the enclave \
             has slots for {slots}. A thread that finds no slot fails to start, so the program \
             does without it or gives up."
        );
        let numbers = json!({"pid": pid, "configured_threads": slots, "process_threads": threads});
        let remedy = remedies::gramine_threads(threads);
        Some(Finding::new("too_few_threads", Stake::Unknown, text, remedy, numbers))
    }

    /// An ECALL that finds no slot fails at once, which leaves no trace. Only a caller that tries
    /// again, or that the Intel SGX SDK makes wait under EDMM, spends time on it.
    pub(super) fn awaited_threads(&self) -> Option<Finding> {
        let (pid, slots, setting) = self.usages().find_map(|usage| {
            let (slots, setting) =
                (usage.threads.configured.value?, usage.threads.setting.as_ref()?);
            let is_full = !is_gramines(usage) && usage.threads.peak.value? >= slots;
            is_full.then_some((usage.pid, slots, setting))
        })?;
        let without_slot = |event: &EventProfile| {
            let cells = event.cells.iter().filter(|cell| self.signs.lacks_slot(cell.stack));
            cells.map(|cell| cell.weight).sum::<Weight>()
        };
        let searching = self.profile.cpu_time().map(without_slot).unwrap_or_default();
        let waits = self.profile.measured(Event::OffCpu).map(without_slot);
        let waits_long = waits.is_some_and(|Weight { samples, value }| {
            samples >= MIN_SLOT_SAMPLES && value as f64 >= CPU_SHARE * self.seconds * 1e9
        });
        let processes = &self.profile.totals.as_ref()?.processes;
        let threads = processes.iter().find(|it| it.pid == pid).and_then(|it| it.most_threads);
        if !(waits_long || self.matters(searching))
            || threads.is_some_and(|it| u64::from(it) <= slots)
        {
            return None;
        }
        let nanos = searching.value.saturating_add(waits.unwrap_or_default().value);
        let text = format!(
            "The enclave may have too few threads: it has used all of its {}, and the host's \
             threads spent {} looking or waiting for a free one. An ECALL that finds none fails.",
            counted(slots, "slot"),
            time(nanos)
        );
        let numbers = json!({
            "pid": pid,
            "configured_threads": slots,
            "process_threads": threads,
            "searching_nanos": searching.value,
            "waiting_nanos": waits.map(|waits| waits.value),
        });
        let stake = if waits.is_some() { Stake::Elapsed(nanos) } else { Stake::Cpu(nanos) };
        Some(Finding::new("too_few_threads", stake, text, remedies::more_threads(setting), numbers))
    }
}
