//! Makes the guest's time pass at a quarter of the host's.
//!
//! The emulated CPU is many times slower than a real one, but the scheduler's tick and its idea of
//! a warm cache stay the same. A slower clock moves them back towards their true proportion. Linux
//! takes the rates of the TSC and of the APIC timer from CPUID, so it is enough to overstate both.

use std::arch::x86_64::_rdtsc;
use std::time::{Duration, Instant};

pub const CPUID_LEAF: u32 = 0x15;

/// QEMU's APIC timer counts at 1 GHz, and the field has 32 bits.
const CLAIMED_CRYSTAL_HZ: u64 = 4_000_000_000;

/// The leaf's rax to rdx: the TSC's rate over the crystal's as a fraction, and the crystal's rate.
pub fn cpuid() -> [u64; 4] {
    // SAFETY: every x86-64 CPU has RDTSC. The guest's TSC is the host's.
    let now = || (Instant::now(), unsafe { _rdtsc() });
    let (began, first) = now();
    std::thread::sleep(Duration::from_millis(200));
    let (ended, last) = now();
    let gigahertz = last.wrapping_sub(first) as f64 / (ended - began).as_nanos() as f64;
    [100, (gigahertz * 100.0).round() as u64, CLAIMED_CRYSTAL_HZ, 0]
}
