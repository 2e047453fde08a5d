//! A runtime's helper threads while they wait for work.
//!
//! Gramine has two such threads in every process, and the SDKs have workers for switchless calls.
//! They sleep for as long as the program runs, and would outweigh all of its own calls and waits.
//! Only a stack that shows the helper's own loop counts, so the program's waits never do, nor does
//! what a helper waits for while it serves the program.

use std::iter::Sum;
use std::ops::BitOr;

use sgxprof_core::event::{Event, Group, Row};
use sgxprof_core::place::Place;

use super::{Function, Sums};
use crate::schema::IdlePart;

/// The recorder keeps no more names apart either.
const MAX_ROWS: usize = 10_001;

/// How the name of a helper's file begins, the functions of its loop, and the functions or markers in
/// which it waits for work. A wait without a loop is enough by itself.
type Helper = (&'static str, &'static [&'static str], &'static [&'static str]);

const HELPERS: [Helper; 7] = [
    // Gramine's threads for timers, and for messages from its other processes.
    (
        "libsysdb.so",
        &["libos_async_worker", "ipc_worker_wrapper", "ipc_worker_main"],
        &["PalStreamsWaitEvents", "_PalStreamsWaitEvents"],
    ),
    // Its threads for exitless calls. Nothing else in its host sleeps in this way, so even the end of
    // a stack tells.
    (
        "loader",
        &["rpc_thread_loop", "gramine_raw_syscalls_code_begin"],
        &["[sleeping in nanosleep]", "[waiting for a CPU in nanosleep]"],
    ),
    // The Intel SDK's workers for switchless calls, the thread that wakes them, and the one that adds
    // TCSs.
    ("", &["run_worker"], &["sleep_this_thread"]),
    ("", &["worker_waker"], &["usleep"]),
    ("libsgx_urts", &["CEnclave::fill_tcs_mini_pool_fn"], &["se_event_wait"]),
    // Occlum's thread that interrupts its programs now and then.
    ("libocclum-pal", &["thread_func"], &["pal_thread_counter_wait_zero"]),
    // Open Enclave's workers for switchless calls.
    (
        "",
        &[],
        &[
            "oe_host_worker_wait",
            "oe_enclave_worker_wait",
            "[ocall oe_sgx_sleep_switchless_worker_ocall]",
        ],
    ),
];

/// What some frames show of each of [`HELPERS`], in one bit each.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct IdleSigns {
    loops: u8,
    waits: u8,
}

impl IdleSigns {
    pub fn can_show_in(event: Event) -> bool {
        matches!(event, Event::Ocall | Event::OffCpu)
    }

    pub fn of(function: &Function) -> Self {
        let mut signs = Self::default();
        if function.is_application || function.place == Place::Kernel {
            return signs;
        }
        let name = function.identity.name.split('.').next().unwrap_or_default();
        for (bit, (image, loops, waits)) in HELPERS.into_iter().enumerate() {
            let is_wait = waits.contains(&name);
            let is_loop = loops.contains(&name) && function.image.starts_with(image);
            signs.loops |= u8::from(is_loop || is_wait && loops.is_empty()) << bit;
            signs.waits |= u8::from(is_wait) << bit;
        }
        signs
    }

    pub fn is_idle(self) -> bool {
        self.loops & self.waits != 0
    }
}

impl BitOr for IdleSigns {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { loops: self.loops | other.loops, waits: self.waits | other.waits }
    }
}

impl Sum for IdleSigns {
    fn sum<I: Iterator<Item = Self>>(signs: I) -> Self {
        signs.fold(Self::default(), Self::bitor)
    }
}

/// What some samples stand for.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    samples: u64,
    count: u64,
    nanos: u64,
}

/// For each row of an event, the samples of idle helpers and the others.
#[derive(Debug)]
pub(crate) struct IdleSums(Sums<(Group, String), [Tally; 2]>);

impl Default for IdleSums {
    fn default() -> Self {
        Self(Sums::new(MAX_ROWS, |[idle, other]| idle.nanos.saturating_add(other.nanos)))
    }
}

impl IdleSums {
    /// Adds a sample that stands for `count` events of `nanos` each.
    pub fn add(&mut self, row: (Group, &str), is_idle: bool, count: u32, nanos: u64) {
        let tallies = self.0.entry((row.0, row.1.into()), Default::default);
        let tally = &mut tallies[usize::from(!is_idle)];
        tally.samples += 1;
        tally.count = tally.count.saturating_add(count.into());
        tally.nanos = tally.nanos.saturating_add(nanos.saturating_mul(count.into()));
    }

    /// The recorder counts each row without knowing its threads. A long wait always has a sample of its
    /// own, so the idle part is usually known exactly. If not, the samples give its share of the row.
    pub fn parts(&self, rows: &[Row]) -> Vec<IdlePart> {
        let part = |row: &Row| {
            let sums = self.0.get(&(row.kind, row.name.clone()));
            let [idle, other] = sums.filter(|[idle, _]| idle.samples > 0)?;
            let exact = idle.count == idle.samples;
            let of = |all: u64, idle: u64, other: u64| match exact {
                true => idle.min(all),
                false => {
                    let sampled = (u128::from(idle) + u128::from(other)).max(1);
                    (u128::from(all) * u128::from(idle) / sampled) as u64
                }
            };
            let count = of(row.count, idle.count, other.count);
            Some(IdlePart {
                kind: row.kind,
                name: row.name.clone(),
                count: count.min(row.count.saturating_sub(other.samples)),
                nanos: of(row.nanos?, idle.nanos, other.nanos),
                exact,
            })
        };
        rows.iter().filter_map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::function;

    fn is_idle(stack: &str) -> bool {
        stack.split(';').map(|name| IdleSigns::of(&function(name))).sum::<IdleSigns>().is_idle()
    }

    #[test]
    fn only_a_helper_that_waits_for_work_is_idle() {
        for stack in [
            "e:libos_async_worker@libsysdb.so;e:_PalStreamsWaitEvents@libpal.so;[ocall poll]",
            "e:ipc_worker_main.cold@libsysdb.so;e:PalStreamsWaitEvents@libpal.so",
            "rpc_thread_loop@loader;[sleeping in nanosleep]",
            "[cut];gramine_raw_syscalls_code_begin@loader;[sleeping in nanosleep]",
            "run_worker;sleep_this_thread;syscall",
            "worker_waker;usleep@libc.so.6",
            "_switchless_ocall_worker;oe_host_worker_wait",
            "[enclave];[ocall oe_sgx_sleep_switchless_worker_ocall]",
        ] {
            assert!(is_idle(stack), "{stack}");
        }
        for stack in [
            "e:main;e:libos_syscall_poll@libsysdb.so;e:_PalStreamsWaitEvents@libpal.so;[ocall poll]",
            "e:ipc_worker_wrapper@libsysdb.so;e:PalStreamRead@libpal.so;[ocall read]",
            "e:ipc_worker_main;e:poll;e:_PalStreamsWaitEvents@libpal.so",
            "rpc_thread_loop@loader;sgx_ocall_poll@loader;[sleeping in ppoll]",
            "rpc_thread_loop;[sleeping in nanosleep]",
            "run_worker;[sleeping in nanosleep]",
            "main;sleep_this_thread",
            "sgx_ecall@loader;e:[enclave];sgx_ocall_poll@loader;[ocall poll]",
        ] {
            assert!(!is_idle(stack), "{stack}");
        }
    }
}
