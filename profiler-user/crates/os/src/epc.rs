//! The enclave page cache (EPC) of the CPU that we run on.

use std::arch::x86_64::{__cpuid, __cpuid_count};

/// The sum of the sections that CPUID leaf 0x12 lists, or `None` without SGX.
pub fn epc_bytes() -> Option<u64> {
    const SIZE_BITS: u64 = (1 << 52) - (1 << 12);
    // A leaf that the CPU lacks answers with another's values.
    let has_sgx = __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx >> 2 & 1 != 0;
    let sections = (2..66).filter(|_| has_sgx).map(|section| __cpuid_count(0x12, section));
    let sizes = sections.take_while(|section| section.eax & 0xf == 1);
    let bytes = sizes
        .map(|section| (u64::from(section.edx) << 32 | u64::from(section.ecx)) & SIZE_BITS)
        .sum();
    (bytes > 0).then_some(bytes)
}
