//! How software learns of SGX: CPUID leaf 0x12 and IA32_FEATURE_CONTROL.

use std::sync::atomic::Ordering;

use guest_init::Counter;

use super::Sgx;
use crate::arch::structures::{Attributes, MISC_EXINFO, Secs};

const SGX_LEAF: u32 = 0x12;

pub const FEATURE_CONTROL_MSR: u32 = 0x3a;
/// Locked, with SGX and flexible launch control enabled.
pub const FEATURE_CONTROL: u32 = 1 | 1 << 17 | 1 << 18;

pub fn answers_cpuid(leaf: u32) -> bool {
    matches!(leaf, SGX_LEAF | Counter::CPUID_LEAF)
}

impl Sgx {
    /// eax, ebx, ecx and edx for a leaf that the model [answers](answers_cpuid).
    pub fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let halves = |word: u64| (word as u32, (word >> 32) as u32);
        match (leaf, subleaf) {
            (SGX_LEAF, 0) => {
                let (sgx1, sgx2, edeccssa) = (1 << 0, 1 << 1, 1 << 11);
                [sgx1 | sgx2 | edeccssa, MISC_EXINFO, 0, Secs::SIZE_BITS << 8 | 31]
            }
            (SGX_LEAF, 1) => [0, 32, 64, 96].map(|shift| (Attributes::SUPPORTED.0 >> shift) as u32),
            (SGX_LEAF, 2) => {
                let (start, size) = self.epc.extent();
                let ((start_low, start_high), (size_low, size_high)) =
                    (halves(start.0), halves(size));
                let (is_section, is_protected) = (1, 1);
                [start_low | is_section, start_high, size_low | is_protected, size_high]
            }
            (Counter::CPUID_LEAF, index) if (index as usize) < Counter::COUNT => {
                let (low, high) = halves(self.counters[index as usize].load(Ordering::Relaxed));
                [low, Counter::CPUID_SIGNATURE, 0, high]
            }
            _ => [0; 4],
        }
    }
}
