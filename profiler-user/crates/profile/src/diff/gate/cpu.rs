//! Judges the total of CPU time, and says how much that varies between unchanged runs.
//!
//! The constants come from runs of unchanged programs on a busy virtual machine, which
//! docs/ci.md describes.

use std::ops::AddAssign;

use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::counted;

use super::figure::Figure;
use super::{Check, Judge, functions};
use crate::diff::amounts::scale;
use crate::diff::noise::{Amount, Scale};
use crate::model::{Cell, EventProfile, Profile, StackId, Stacks, Unit};

/// The relative standard deviation of a long run's user time.
const LONG_RUN_SPREAD: f64 = 0.015;
/// Brief disturbances add this, divided by the run's CPU seconds, to the relative variance.
const DISTURBANCE_SECONDS: f64 = 0.0002;
/// The kernel's time varies so many times as much, since it depends on what other programs do.
const KERNEL_SPREAD: f64 = 3.0;
/// A program that leaves its CPU comes back to cold caches. It may take this much more CPU time for
/// each doubling of its elapsed time per CPU second, up to [`MAX_DOUBLINGS`].
const COLD_CACHE_COST: f64 = 0.06;
const MAX_DOUBLINGS: f64 = 2.0;
/// A pass means nothing if more of the new run's time is missing.
const MAX_LOST_SHARE: f64 = 0.1;

/// How the kernel's functions begin whose time is the machine's more than the program's. A hypervisor
/// supplies a page when it is first cleared, and interrupts and switches come with others' load.
const MACHINE_FUNCTIONS: [&str; 9] = [
    "asm_common_interrupt",
    "asm_sysvec_",
    "clear_page",
    "finish_task_switch",
    "folio_zero_user",
    "handle_softirqs",
    "kernel_init_pages",
    "post_alloc_hook",
    "prep_new_page",
];

/// CPU time, in parts that vary differently. sgxprof's own is in none of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTime {
    /// All but `machine`.
    pub steady: Amount,
    /// The part of `steady` that is the kernel's.
    kernel: f64,
    machine: f64,
}

impl AddAssign for CpuTime {
    fn add_assign(&mut self, other: Self) {
        self.steady += other.steady;
        self.kernel += other.kernel;
        self.machine += other.machine;
    }
}

impl CpuTime {
    fn of(stacks: &Stacks, cells: &[Cell]) -> Self {
        let mut steady = Amount::default();
        for cell in cells {
            steady += Amount::even(cell.weight.value, cell.weight.samples);
        }
        let functions = stacks.calls(cells[0].stack).map(|id| &stacks[id]);
        let mut in_kernel = functions.take_while(|function| function.place == Place::Kernel);
        let is_machines = |name: &str| MACHINE_FUNCTIONS.iter().any(|it| name.starts_with(it));
        match stacks.leaf(cells[0].stack).map(|leaf| leaf.place) {
            Some(Place::Profiler) => Self::default(),
            _ if in_kernel.any(|function| is_machines(&function.identity.name)) => {
                Self { machine: steady.value, ..Self::default() }
            }
            Some(Place::Kernel) => Self { steady, kernel: steady.value, machine: 0.0 },
            _ => Self { steady, ..Self::default() },
        }
    }
}

/// Each stack of `cpu` with its time.
pub fn times(profile: &Profile) -> impl Iterator<Item = (StackId, CpuTime)> {
    let cells = profile.events[&Event::Cpu].cells.chunk_by(|a, b| a.stack == b.stack);
    cells.map(|cells| (cells[0].stack, CpuTime::of(&profile.stacks, cells)))
}

/// What is known of how the two runs would differ if the program were the same.
pub struct Variation {
    scales: [Scale; 2],
    /// The relative variance of each run's user time.
    variances: [f64; 2],
    /// How much larger the new run's figures may be for known reasons, as a fraction of the old.
    pub allowance: f64,
}

impl Variation {
    pub fn figure(&self, times: [CpuTime; 2]) -> Figure {
        let variance = |side: usize| {
            let CpuTime { steady, kernel, .. } = times[side];
            let in_kernel = kernel / steady.value.max(1.0);
            self.variances[side] * (1.0 + (KERNEL_SPREAD - 1.0) * in_kernel).powi(2)
        };
        let figure = Figure::new(times.map(|time| time.steady), self.scales);
        let discount = figure.carried_over(times[0].steady.value) * self.allowance;
        Figure { variance: variance(0) + variance(1), discount, ..figure }
    }
}

pub fn checks(judge: Judge) -> Result<Vec<Check>, String> {
    let profiles = judge.diff.profiles;
    let recorded = profiles.map(|profile| &profile.events[&Event::Cpu]);
    let totals = profiles.map(|profile| {
        let mut total = CpuTime::default();
        times(profile).for_each(|(_, time)| total += time);
        total
    });
    let [Some(old), Some(new)] = [0, 1].map(|side| {
        let total = recorded[side].total.value as f64;
        scale(judge.diff, side, Event::Cpu, total, false).filter(|_| total > 0.0)
    }) else {
        return Err(too_few(recorded));
    };
    let seconds = profiles.map(cpu_seconds);
    let variation = Variation {
        scales: [old, new],
        variances: seconds.map(|it| LONG_RUN_SPREAD.powi(2) + DISTURBANCE_SECONDS / it),
        allowance: cold_caches(profiles) + lost_share(profiles[0]),
    };

    let mut figure = variation.figure(totals);
    for (side, amount) in figure.amounts.iter_mut().enumerate() {
        let value = amount.value + totals[side].machine;
        // The periods of a whole run follow the kernel's account, so their sum is no estimate.
        let is_exact = profiles[side].totals.is_some()
            && profiles[side].is_whole_run
            && profiles[side].filter.is_none();
        let grain = variation.scales[side].usual_weight;
        let squares = if is_exact { grain * grain } else { amount.squares.max(grain * value) };
        *amount = Amount { value, squares };
    }
    // The machine's time counts only where it has grown by more than the whole old run took.
    let by_machine = totals[1].machine - figure.carried_over(totals[0].machine);
    figure.discount += by_machine.clamp(0.0, figure.carried_over(figure.amounts[0].value));
    let total = judge.total(recorded[0].unit, &figure);

    let failed = functions::failures(judge, variation, totals);
    if !total.failed && failed.is_empty() {
        if !total.is_telling() {
            return Err(too_few(recorded));
        }
        if lost_share(profiles[1]) > MAX_LOST_SHARE {
            return Err("the samples of new miss much of its CPU time; lower -F".into());
        }
    }
    Ok([total].into_iter().chain(failed).collect())
}

fn too_few([old, new]: [&EventProfile; 2]) -> String {
    format!(
        "old has {} and new has {}, which is too little to show even a doubling; give the program \
         more work",
        counted(old.total.samples, "sample"),
        counted(new.total.samples, "sample")
    )
}

/// An event such as perf's `cycles` does not tell, so the recording's length stands in.
fn cpu_seconds(profile: &Profile) -> f64 {
    match &profile.events[&Event::Cpu] {
        cpu if cpu.unit == Unit::Nanoseconds => cpu.total.value as f64 / 1e9,
        _ => profile.seconds().unwrap_or(1.0),
    }
}

fn cold_caches(profiles: [&Profile; 2]) -> f64 {
    let stretch = |profile: &Profile| Some((profile.seconds()? / cpu_seconds(profile)).max(1.0));
    let doublings = stretch(profiles[1]).zip(stretch(profiles[0])).map(|(new, old)| new / old);
    COLD_CACHE_COST * doublings.map_or(0.0, |ratio| ratio.log2().clamp(0.0, MAX_DOUBLINGS))
}

/// The CPU time that no sample stands for, as a fraction of that which they do.
fn lost_share(profile: &Profile) -> f64 {
    let lost = profile.totals.iter().filter(|_| profile.filter.is_none());
    lost.filter_map(|totals| totals.lost_nanos).sum::<u64>() as f64 / 1e9 / cpu_seconds(profile)
}
