//! The registers that SGX saves, replaces and restores.

/// Bits of rflags.
pub mod flags {
    pub const CARRY: u64 = 1 << 0;
    pub const ZERO: u64 = 1 << 6;
    pub const TRAP: u64 = 1 << 8;
    pub const DIRECTION: u64 = 1 << 10;
    pub const NESTED_TASK: u64 = 1 << 14;
    pub const RESUME: u64 = 1 << 16;
    pub const ALIGNMENT_CHECK: u64 = 1 << 18;
    pub const ID: u64 = 1 << 21;
    /// CF, PF, AF, ZF, SF and OF.
    pub const ARITHMETIC: u64 = 0x8d5;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8_to_r15: [u64; 8],
    pub rflags: u64,
    pub rip: u64,
    pub fs_base: u64,
    pub gs_base: u64,
}

impl Registers {
    /// The sixteen general registers in the order of their encoding; all others are zero.
    pub fn from_general(general: [u64; 16]) -> Self {
        let [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8_to_r15 @ ..] = general;
        Self { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8_to_r15, ..Self::default() }
    }

    pub fn general(&self) -> [u64; 16] {
        let low = [self.rax, self.rcx, self.rdx, self.rbx, self.rsp, self.rbp, self.rsi, self.rdi];
        std::array::from_fn(|index| [&low, &self.r8_to_r15][index / 8][index % 8])
    }

    /// Replaces the flags in `mask` by those of `value`.
    pub fn set_flags(&mut self, mask: u64, value: u64) {
        self.rflags = self.rflags & !mask | value & mask;
    }
}
