//! The model of SGX1, SGX2 and AEX-Notify, after the operation sections of the SDM, volume 3D.
//!
//! One [`Sgx`] serves all CPUs, one instruction at a time, so the conflicts that hardware reports
//! between concurrent instructions never arise. An instruction that faults changes nothing, except
//! in the registers that it was given: the caller drops those.

mod aex;
mod discovery;
mod enclave;
mod encls;
mod enclu;
mod epc;
mod guard;
mod status;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, Ordering};

use guest_init::Counter;

pub use self::discovery::{FEATURE_CONTROL, FEATURE_CONTROL_MSR, answers_cpuid};
pub use self::enclu::{Completion, Thread};
use self::epc::Epc;
use crate::arch::Physical;

pub type CounterWords = [AtomicU64; Counter::COUNT];

/// The state that all CPUs share.
pub struct Sgx {
    epc: Epc,
    counters: &'static CounterWords,
    tlb_generation: u64,
}

impl Sgx {
    pub fn new(epc_start: Physical, epc_size: u64, counters: &'static CounterWords) -> Self {
        let epc = Epc::new(epc_start, epc_size);
        Self { epc, counters, tlb_generation: 0 }
    }

    fn count(&self, counter: Counter) {
        self.counters[counter as usize].fetch_add(1, Ordering::Relaxed);
    }
}
