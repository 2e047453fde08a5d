//! One type for each address space, and the only conversions between them.

use std::ops::Range;

use derive_more::{Debug, Display};

pub const PAGE: u64 = 4096;

/// A virtual address in a profiled process, or in the kernel.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[debug("{self}")]
#[display("{_0:#x}")]
pub struct Addr(pub u64);

/// An address as an ELF file states it, before loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddr(pub u64);

/// A distance from an enclave's base, as the fields of a TCS give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EnclaveOffset(pub u64);

/// A position in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileOffset(pub u64);

/// What loading added to each address of an ELF image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bias(u64);

// Addresses come from the target, so sums wrap: a wild result fails the read that follows.
impl Addr {
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    pub fn minus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }

    pub fn offset(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }

    /// The distance up from `lower`, unless this address lies below it.
    pub fn above(self, lower: Self) -> Option<u64> {
        self.0.checked_sub(lower.0)
    }

    pub fn page_start(self) -> Self {
        Self(self.0 & !(PAGE - 1))
    }

    /// Rounds up to a page boundary.
    pub fn page_end(self) -> Self {
        Self(self.0.saturating_add(PAGE - 1)).page_start()
    }

    pub fn left_in_page(self) -> u64 {
        PAGE - self.0 % PAGE
    }
}

impl ElfAddr {
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }

    pub fn above(self, lower: Self) -> Option<u64> {
        self.0.checked_sub(lower.0)
    }
}

impl FileOffset {
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }

    pub fn page_start(self) -> Self {
        Self(self.0 & !(PAGE - 1))
    }
}

impl Bias {
    /// The bias that puts `stated` at `loaded`.
    pub fn between(stated: ElfAddr, loaded: Addr) -> Self {
        Self(loaded.0.wrapping_sub(stated.0))
    }

    pub fn apply(self, stated: ElfAddr) -> Addr {
        Addr(stated.0.wrapping_add(self.0))
    }

    pub fn apply_range(self, stated: &Range<ElfAddr>) -> Range<Addr> {
        self.apply(stated.start)..self.apply(stated.end)
    }

    pub fn remove(self, loaded: Addr) -> ElfAddr {
        ElfAddr(loaded.0.wrapping_sub(self.0))
    }
}

/// An address is written as a hexadecimal string, because many JSON readers round large numbers.
impl serde::Serialize for Addr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl std::str::FromStr for Addr {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
        digits
            .and_then(|digits| u64::from_str_radix(digits, 16).ok())
            .map(Self)
            .ok_or("it is no address such as 0x7f00")
    }
}

impl<'de> serde::Deserialize<'de> for Addr {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// The item that holds `at`, among items that are sorted and do not overlap.
pub fn find_in_ranges<T, A: Ord>(items: &[T], at: A, range: impl Fn(&T) -> Range<A>) -> Option<&T> {
    let after = items.partition_point(|item| range(item).start <= at);
    items[..after].last().filter(|item| at < range(item).end)
}
