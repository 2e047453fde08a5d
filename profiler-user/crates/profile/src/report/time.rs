//! Where the time went.

use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::{percent, time};

use super::section::{Column, Section};
use crate::model::{Cell, EventProfile, Profile, Row, Stacks, UNKNOWN};
use crate::perf_data::Producer;

/// The SGX driver's function for a page fault in an enclave. It also evicts pages to make room.
pub const FAULT_HANDLER: &str = "sgx_vma_fault";

const BAR_WIDTH: u64 = 30;

/// The times are in nanoseconds. What is absent was not measured.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Times {
    /// The program's own CPU time: the sum of the next four, without `profiler_nanos`.
    pub cpu_nanos: Option<u64>,
    pub enclave_nanos: Option<u64>,
    pub host_nanos: Option<u64>,
    /// It leaves out paging, if that was measured.
    pub kernel_nanos: Option<u64>,
    pub paging_nanos: Option<u64>,
    /// What the targets' threads spent in our probes.
    pub profiler_nanos: Option<u64>,
    /// Only a file of perf has this and the next, which are then parts of `cpu_nanos` too.
    pub guest_kernel_nanos: Option<u64>,
    pub guest_user_nanos: Option<u64>,
    /// It leaves out `idle_nanos`.
    pub blocked_nanos: Option<u64>,
    /// What a runtime's helper threads spent waiting for work.
    pub idle_nanos: Option<u64>,
}

pub fn bar(part: u64, whole: u64) -> String {
    "█".repeat((part as f64 / whole.max(1) as f64 * BAR_WIDTH as f64).round() as usize)
}

pub fn is_paging(stacks: &Stacks, cell: &Cell) -> bool {
    let functions = stacks.calls(cell.stack).map(|id| &stacks[id]);
    let mut in_kernel = functions.take_while(|function| function.place == Place::Kernel);
    in_kernel.any(|function| &*function.identity.name == FAULT_HANDLER)
}

/// The parts into which CPU time is divided. The page has them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimePart {
    Enclave,
    Host,
    Kernel,
    Paging,
    Profiler,
    GuestKernel,
    GuestUser,
}

impl TimePart {
    /// Paging is a part of its own only if it can be told from the kernel's other work.
    pub fn of(stacks: &Stacks, cell: &Cell, sees_paging: bool) -> Self {
        match stacks.leaf(cell.stack).map_or(Place::Host, |leaf| leaf.place) {
            Place::Enclave => Self::Enclave,
            Place::Host => Self::Host,
            Place::Kernel if sees_paging && is_paging(stacks, cell) => Self::Paging,
            Place::Kernel => Self::Kernel,
            Place::Profiler => Self::Profiler,
            Place::GuestKernel => Self::GuestKernel,
            Place::GuestUser => Self::GuestUser,
        }
    }
}

/// It takes stacks, and names for the kernel's frames if there are any.
pub fn sees_paging(profile: &Profile) -> bool {
    let (stacks, origin) = (&profile.stacks, &profile.origin);
    let mut in_kernel =
        stacks.functions().iter().filter(|function| function.place == Place::Kernel);
    let has_names = in_kernel.any(|function| &*function.name != UNKNOWN);
    let mut ticks = profile.events.get(&Event::Cpu).into_iter().flat_map(|cpu| &cpu.cells);
    origin.producer == Producer::Sgxprof
        && origin.has_stacks
        && (has_names || ticks.all(|cell| TimePart::of(stacks, cell, false) != TimePart::Kernel))
}

impl Times {
    pub fn of(profile: &Profile) -> Self {
        let waits = profile.measured(Event::OffCpu);
        let blocked_nanos = waits.and_then(|waits| Row::total(Event::OffCpu, &waits.rows).1);
        let idle_nanos = waits.and_then(|waits| Some(waits.idle.as_ref()?.nanos()));
        let Some(cpu) = profile.cpu_time() else {
            return Self { blocked_nanos, idle_nanos, ..Self::default() };
        };
        let (sees_paging, mut sums) = (sees_paging(profile), [0u64; 7]);
        for cell in &cpu.cells {
            let sum = &mut sums[TimePart::of(&profile.stacks, cell, sees_paging) as usize];
            *sum = sum.saturating_add(cell.weight.value);
        }
        let [enclave, host, kernel, paging, profiler, guest_kernel, guest_user] = sums;
        let seen = |place, nanos| (nanos > 0 || profile.origin.sees(place)).then_some(nanos);
        let has_cost = profile.totals.iter().any(|totals| totals.cost.is_some());
        Self {
            cpu_nanos: Some(cpu.total.value.saturating_sub(profiler)),
            enclave_nanos: seen(Place::Enclave, enclave),
            host_nanos: seen(Place::Host, host),
            kernel_nanos: seen(Place::Kernel, kernel),
            guest_kernel_nanos: seen(Place::GuestKernel, guest_kernel),
            guest_user_nanos: seen(Place::GuestUser, guest_user),
            paging_nanos: sees_paging.then_some(paging),
            // Recordings that do not store their cost have this time in the program's functions.
            profiler_nanos: (profiler > 0 || has_cost).then_some(profiler),
            blocked_nanos,
            idle_nanos,
        }
    }

    /// The time of all ticks, of which every share is a part.
    pub fn sampled_nanos(&self) -> Option<u64> {
        Some(self.cpu_nanos?.saturating_add(self.profiler_nanos.unwrap_or(0)))
    }

    pub fn section(&self, profile: &Profile) -> Section {
        let is_perfs =
            |cpu: &&EventProfile| cpu.name.is_some() || profile.origin.producer == Producer::Perf;
        if let Some(sampled) = profile.events.get(&Event::Cpu).filter(is_perfs) {
            return super::places::section(profile, sampled);
        }
        let [amount, share] = ["time", "of CPU"].map(Column::figure);
        let columns = [Column::text("place"), amount, share, Column::extra("")];
        let mut section = Section::new("Where the time went", &columns);
        let cpu = self.sampled_nanos().unwrap_or(0);
        let lacks = |event, option| match profile.events.get(&event) {
            _ if profile.origin.producer == Producer::Gramine => {
                "Gramine's profiler does not see it"
            }
            None => option,
            Some(_) if event == Event::Cpu => "needs kernel stacks with names",
            Some(_) => "see off-cpu below",
        };
        let on_cpu = [
            ("enclave", self.enclave_nanos),
            ("host", self.host_nanos),
            ("kernel", self.kernel_nanos),
            ("paging", self.paging_nanos),
        ];
        let missing =
            |place: &str, why: &str| [place, "not measured", "", why].map(String::from).into();
        let ours =
            self.profiler_nanos.filter(|nanos| *nanos > 0).map(|nanos| ("profiler", Some(nanos)));
        let guests = [
            (Place::GuestKernel, self.guest_kernel_nanos),
            (Place::GuestUser, self.guest_user_nanos),
        ];
        let guests =
            guests.into_iter().filter_map(|(place, nanos)| Some((place.name(), Some(nanos?))));
        section.rows.extend(on_cpu.into_iter().chain(guests).chain(ours).map(|(place, nanos)| {
            let Some(nanos) = nanos else {
                return missing(place, lacks(Event::Cpu, "record -e cpu"));
            };
            vec![place.into(), time(nanos), percent(nanos, cpu), bar(nanos, cpu)]
        }));
        section.rows.push(match self.blocked_nanos {
            Some(nanos) => {
                let of = match self.idle_nanos {
                    Some(idle) => format!("without {} of idle helpers", time(idle)),
                    None => "summed over all threads".into(),
                };
                vec!["blocked".into(), time(nanos), String::new(), of]
            }
            None => missing("blocked", lacks(Event::OffCpu, "record -e cpu,off-cpu")),
        });
        section
    }
}
