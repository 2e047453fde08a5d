//! The SGX model's counters, and the two ways to read them.

use std::arch::x86_64::__cpuid_count;
use std::fmt;

/// One counter. Its number is its place in the counter file, and its CPUID subleaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Aex,
    AexPageFaults,
    Eenter,
    Eresume,
    Eexit,
    Edbgrd,
    PageIns,
    Evictions,
}

impl Counter {
    pub const COUNT: usize = Self::Evictions as usize + 1;
    /// This leaf, in the range kept for hypervisors, returns a counter in edx:eax.
    pub const CPUID_LEAF: u32 = 0x4000_5300;
    /// The model puts this in ebx, to tell itself from another CPU.
    pub const CPUID_SIGNATURE: u32 = u32::from_le_bytes(*b"SGXM");
}

/// Totals since boot, over all CPUs and enclaves. An instruction that fails is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Asynchronous exits, whatever their cause.
    pub aex: u64,
    /// Those of `aex` that a page fault caused.
    pub aex_page_faults: u64,
    pub eenter: u64,
    pub eresume: u64,
    pub eexit: u64,
    pub edbgrd: u64,
    /// Pages loaded back into the EPC (ELDU and ELDB), SECS pages included.
    pub page_ins: u64,
    /// Pages written out of the EPC (EWB), SECS pages included.
    pub evictions: u64,
}

impl Counters {
    /// The counters now, or `None` outside the emulated machine. It needs no privilege.
    pub fn in_guest() -> Option<Self> {
        let cpuid = |counter| __cpuid_count(Counter::CPUID_LEAF, counter as u32);
        (cpuid(Counter::Aex).ebx == Counter::CPUID_SIGNATURE).then(|| {
            Self::from_fn(|counter| {
                let answer = cpuid(counter);
                u64::from(answer.edx) << 32 | u64::from(answer.eax)
            })
        })
    }

    /// Reads the file that the model keeps up to date: a little-endian word for each counter.
    pub fn from_file(bytes: &[u8]) -> Option<Self> {
        let words = bytes.as_chunks().0.get(..Counter::COUNT)?;
        Some(Self::from_fn(|counter| u64::from_le_bytes(words[counter as usize])))
    }

    /// What was counted after `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let (now, then) = (self.named(), earlier.named());
        Self::from_fn(|counter| now[counter as usize].1 - then[counter as usize].1)
    }

    fn from_fn(value: impl Fn(Counter) -> u64) -> Self {
        Self {
            aex: value(Counter::Aex),
            aex_page_faults: value(Counter::AexPageFaults),
            eenter: value(Counter::Eenter),
            eresume: value(Counter::Eresume),
            eexit: value(Counter::Eexit),
            edbgrd: value(Counter::Edbgrd),
            page_ins: value(Counter::PageIns),
            evictions: value(Counter::Evictions),
        }
    }

    fn named(&self) -> [(&'static str, u64); Counter::COUNT] {
        [
            ("aex", self.aex),
            ("aex_page_faults", self.aex_page_faults),
            ("eenter", self.eenter),
            ("eresume", self.eresume),
            ("eexit", self.eexit),
            ("edbgrd", self.edbgrd),
            ("page_ins", self.page_ins),
            ("evictions", self.evictions),
        ]
    }
}

/// One line of JSON.
impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.named().map(|(name, value)| format!("\"{name}\": {value}"));
        write!(f, "{{{}}}", fields.join(", "))
    }
}
