//! The rates of the TSC and of the APIC timer, which Linux takes from CPUID if it can.

use std::arch::x86_64::_rdtsc;
use std::time::{Duration, Instant};

pub const CPUID_LEAF: u32 = 0x15;

/// QEMU's APIC timer counts at this rate.
const CRYSTAL_HZ: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    /// Each instruction lasts a nanosecond. Linux would take a third of its boot to measure that.
    Instructions,
    /// The guest's time passes at a quarter of the host's, since both rates are overstated.
    ///
    /// The emulated CPU is many times slower than a real one, but the scheduler's tick and its idea
    /// of a warm cache stay the same. A slower clock moves them back towards their true proportion.
    Slow,
}

impl Clock {
    /// The leaf's rax to rdx: the TSC's rate over the crystal's as a fraction, and the crystal's
    /// rate, which has 32 bits.
    pub fn cpuid(self) -> [u64; 4] {
        match self {
            Self::Instructions => [1, 1, CRYSTAL_HZ, 0],
            Self::Slow => [100, (host_gigahertz() * 100.0).round() as u64, 4 * CRYSTAL_HZ, 0],
        }
    }
}

fn host_gigahertz() -> f64 {
    // SAFETY: every x86-64 CPU has RDTSC. The guest's TSC is the host's.
    let now = || (Instant::now(), unsafe { _rdtsc() });
    let (began, first) = now();
    std::thread::sleep(Duration::from_millis(200));
    let (ended, last) = now();
    last.wrapping_sub(first) as f64 / (ended - began).as_nanos() as f64
}
