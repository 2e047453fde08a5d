//! The two kinds of address. Sums wrap, as they do in the CPU.

use std::ops::{Add, Sub};

use super::{Exception, require};

pub const PAGE_SIZE: u64 = 4096;

/// An address before paging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Linear(pub u64);

/// An address in the guest's RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Physical(pub u64);

impl Linear {
    /// An operand, which faults unless it is a multiple of `alignment`.
    pub fn aligned(address: u64, alignment: u64) -> Result<Self, Exception> {
        require(address.is_multiple_of(alignment)).map(|()| Self(address))
    }

    pub fn is_canonical(self) -> bool {
        matches!(self.0.cast_signed() >> 47, 0 | -1)
    }

    pub fn is_in_upper_half(self) -> bool {
        self.0.cast_signed() < 0
    }

    pub fn page(self) -> Self {
        Self(self.0 - self.offset_in_page())
    }

    pub fn offset_in_page(self) -> u64 {
        self.0 % PAGE_SIZE
    }
}

impl Add<u64> for Linear {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Add<u64> for Physical {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub<u64> for Linear {
    type Output = Self;

    fn sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}

impl Sub<u64> for Physical {
    type Output = Self;

    fn sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}
