//! The codes that some leaves return in rax instead of faulting.

use crate::arch::{Registers, flags};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    InvalidSigStruct = 1,
    InvalidAttribute = 2,
    AlreadyBlocked = 3,
    InvalidMeasurement = 4,
    NotBlockable = 5,
    PageInvalid = 6,
    InvalidSignature = 8,
    MacMismatch = 9,
    PageNotBlocked = 10,
    NotTracked = 11,
    SlotOccupied = 12,
    ChildPresent = 13,
    EnclaveActive = 14,
    TrackingIncomplete = 17,
    PageIsSecs = 18,
    PageAttributesMismatch = 19,
    PageNotModifiable = 20,
    PageNotDebuggable = 21,
    InvalidCpuVersion = 32,
    InvalidSecurityVersion = 64,
    InvalidKeyName = 256,
}

impl Status {
    /// Sets rax, and ZF for an error or CF for a mere remark.
    pub fn report(self, registers: &mut Registers) {
        let flag = match self {
            Self::Success => 0,
            Self::AlreadyBlocked | Self::NotBlockable | Self::PageIsSecs | Self::SlotOccupied => {
                flags::CARRY
            }
            _ => flags::ZERO,
        };
        registers.rax = self as u64;
        registers.set_flags(flags::ARITHMETIC, flag);
    }
}
