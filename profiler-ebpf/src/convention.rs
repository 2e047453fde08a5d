//! How a runtime says why it enters or leaves an enclave. The programs know no runtime: user space
//! describes each one in these terms.

/// A test of rdi, in which every known runtime passes its reason.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
pub struct Match {
    pub mask: u64,
    pub value: u64,
}

impl Match {
    pub const ALWAYS: Self = Self { mask: 0, value: 0 };
    pub const NEVER: Self = Self { mask: 0, value: 1 };

    /// Tests that the low half of the register has this value.
    pub const fn int(value: i32) -> Self {
        Self { mask: u32::MAX as u64, value: value as u32 as u64 }
    }

    #[inline(always)]
    pub const fn fits(self, rdi: u64) -> bool {
        rdi & self.mask == self.value
    }
}

/// This bit is set in a call's number that was read from memory, to keep it apart from numbers in rdi.
pub const INDIRECT: u64 = 1 << 32;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
pub struct Convention {
    /// Matches an entry that ends an OCALL. Any other begins an ECALL.
    pub resumes: Match,
    /// Matches an exit that ends an ECALL or a handler. Any other begins an OCALL.
    pub returns: Match,
    /// Matches an entry after an AEX whose handler will leave again, for an ERESUME to follow.
    pub handles: Match,
    /// Matches an entry after an AEX that delivers a signal, and shows no exception.
    pub signals: Match,
    /// These match an ECALL or an OCALL whose number is the 32 bits of host memory at rsi, plus [`INDIRECT`].
    pub indirect_ecall: Match,
    pub indirect_ocall: Match,
    /// Any other call's number is `(rdi >> number_shift) & number_mask`.
    pub number_shift: u32,
    pub number_mask: u32,
    /// This is non-zero if a number means the same in all enclaves of a process.
    pub numbers_are_fixed: u32,
    /// This is non-zero if the thread that leaves for an OCALL need not be the one that serves it.
    pub ocalls_change_thread: u32,
}

impl Convention {
    /// For an unknown runtime, the programs find exits and exceptions, but no calls.
    pub const UNKNOWN: Self = Self {
        resumes: Match::ALWAYS,
        returns: Match::ALWAYS,
        handles: Match::ALWAYS,
        signals: Match::NEVER,
        indirect_ecall: Match::NEVER,
        indirect_ocall: Match::NEVER,
        number_shift: 0,
        number_mask: u32::MAX,
        numbers_are_fixed: 0,
        ocalls_change_thread: 0,
    };

    #[inline(always)]
    pub const fn number(&self, rdi: u64) -> u64 {
        (rdi >> (self.number_shift & 63)) & self.number_mask as u64
    }
}

/// What it means that a thread is about to run a probed instruction.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
pub enum Role {
    /// EENTER, or what simulates it, with the TCS in rbx.
    Enter,
    /// The AEP, with the TCS in rbx.
    Resume,
    /// An ENCLU that is both. rax tells which.
    EnterOrResume,
    /// The target of EEXIT.
    Exit,
    /// The target of EEXIT in the vDSO, whose frame leads to the TCS.
    VdsoExit,
    /// A target of EEXIT that only OCALLs have.
    Ocall,
    /// A target of EEXIT that OCALLs never have.
    Return,
    /// A host thread begins to serve an OCALL that has not left the enclave.
    SwitchlessOcall,
    /// A host thread hands an ECALL to a thread that is inside already.
    SwitchlessEcall,
    /// A switchless call of either kind is over.
    SwitchlessEnd,
}

/// Its value is `base + index * scale + displacement`. With a `width`, that is an address in host
/// memory, and the value is read from there.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::NoUninit))]
pub struct Operand {
    /// `base` and `index` are the DWARF numbers of registers.
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    /// This is 0, 4 or 8 bytes.
    pub width: u8,
    pub displacement: i32,
}

impl Operand {
    pub const fn register(number: u8) -> Self {
        Self { base: number, index: 0, scale: 0, width: 0, displacement: 0 }
    }
}
