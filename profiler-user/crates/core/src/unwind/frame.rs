//! The registers of one stack frame, as far as they are known.

use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::CutReason;

/// A general register, numbered as DWARF does for x86-64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(u8);

impl Register {
    pub const COUNT: usize = 16;
    pub const RAX: Self = Self(0);
    pub const RDX: Self = Self(1);
    pub const RCX: Self = Self(2);
    pub const RBX: Self = Self(3);
    pub const RSI: Self = Self(4);
    pub const RDI: Self = Self(5);
    pub const RBP: Self = Self(6);
    pub const RSP: Self = Self(7);
    pub const R11: Self = Self(11);
    pub const R15: Self = Self(15);

    pub(crate) fn from_dwarf(number: u16) -> Option<Self> {
        (usize::from(number) < Self::COUNT).then_some(Self(number as u8))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// Every layout lists r8 to r15 together and in order.
    pub fn numbered() -> impl Iterator<Item = Self> {
        (8..Self::COUNT as u8).map(Self)
    }

    /// The registers that a function keeps for its caller, apart from rsp: rbx, rbp and r12 to r15.
    pub(crate) fn callee_saved() -> [Self; 6] {
        [Self::RBX, Self::RBP, Self(12), Self(13), Self(14), Self::R15]
    }

    /// The registers that hold the arguments of a system call: rdi, rsi, rdx, r10, r8 and r9.
    pub(crate) fn system_call_arguments() -> [Self; 6] {
        [Self::RDI, Self::RSI, Self::RDX, Self(10), Self(8), Self(9)]
    }

    /// Instructions number the 64-bit registers in the same order as an SSA does.
    pub(crate) fn from_decoded(register: iced_x86::Register) -> Option<Self> {
        register.is_gpr64().then(|| Self::SSA_ORDER[register.number()])
    }

    /// Lists the `low` registers, and then r8 to r15.
    const fn all_from(low: [Self; 8]) -> [Self; Self::COUNT] {
        let (mut all, mut index) = ([Self::RAX; _], 0);
        while index < Self::COUNT {
            all[index] = if index < low.len() { low[index] } else { Self(index as u8) };
            index += 1;
        }
        all
    }

    const SSA_ORDER: [Self; Self::COUNT] = Self::all_from([
        Self::RAX,
        Self::RCX,
        Self::RDX,
        Self::RBX,
        Self::RSP,
        Self::RBP,
        Self::RSI,
        Self::RDI,
    ]);

    /// The order of an SSA's GPRSGX.
    pub(crate) fn in_ssa_order() -> impl Iterator<Item = Self> {
        Self::SSA_ORDER.into_iter()
    }

    /// The order of Linux's `sigcontext`.
    pub(crate) fn in_sigcontext_order() -> impl Iterator<Item = Self> {
        let low = [
            Self::RDI,
            Self::RSI,
            Self::RBP,
            Self::RBX,
            Self::RDX,
            Self::RAX,
            Self::RCX,
            Self::RSP,
        ];
        Self::numbered().chain(low)
    }

    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }
}

/// What is known of a register. Each word of an enclave costs an EDBGRD, so a saved register is
/// read only when a rule asks for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slot {
    #[default]
    Unknown,
    Value(u64),
    SavedAt(Addr),
}

impl Slot {
    pub fn read(self, memory: &impl Memory) -> Result<u64, CutReason> {
        match self {
            Self::Unknown => Err(CutReason::UnknownRegister),
            Self::Value(value) => Ok(value),
            Self::SavedAt(at) => Ok(memory.word(at)?),
        }
    }
}

/// The address at which a frame's code stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pc {
    /// The instruction that was about to run.
    Interrupted(Addr),
    /// The instruction after a call.
    Return(Addr),
}

impl Pc {
    pub fn addr(self) -> Addr {
        let (Self::Interrupted(addr) | Self::Return(addr)) = self;
        addr
    }

    /// An address inside the instruction that the frame is running. A call may be the last
    /// instruction of its function, so a return address can belong to the next one.
    pub fn for_lookup(self) -> Addr {
        match self {
            Self::Interrupted(addr) => addr,
            Self::Return(addr) => addr.minus(1),
        }
    }
}

/// A frame that a walk has passed. Its part of the stack goes from `sp` up to its caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NativeFrame {
    pub pc: Pc,
    /// It is zero if it is not known.
    pub sp: Addr,
}

impl From<Pc> for NativeFrame {
    fn from(pc: Pc) -> Self {
        Self { pc, sp: Addr(0) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FrameState {
    pub pc: Pc,
    pub called_vdso: bool,
    /// `values` has a bit for each register whose word is its value, and `saved` has one for each
    /// whose word is its address.
    values: u16,
    saved: u16,
    words: [u64; Register::COUNT],
}

impl PartialEq for FrameState {
    fn eq(&self, other: &Self) -> bool {
        (self.pc, self.called_vdso) == (other.pc, other.called_vdso)
            && Register::all().all(|register| self.slot(register) == other.slot(register))
    }
}

impl Eq for FrameState {}

impl FrameState {
    /// A frame whose registers are all unknown.
    pub fn new(pc: Pc) -> Self {
        Self { pc, called_vdso: false, values: 0, saved: 0, words: [0; _] }
    }

    /// A frame whose registers all lie from `at` on, as in an SSA's GPRSGX.
    pub(crate) fn saved_as_in_ssa(pc: Pc, at: Addr) -> Self {
        let mut frame = Self { saved: u16::MAX, ..Self::new(pc) };
        for (word, register) in Register::SSA_ORDER.iter().enumerate() {
            frame.words[register.index()] = at.plus(word as u64 * 8).0;
        }
        frame
    }

    /// A frame whose registers are all known, in the order of their numbers.
    pub fn with_values(pc: Pc, words: [u64; Register::COUNT]) -> Self {
        Self { values: u16::MAX, words, ..Self::new(pc) }
    }

    pub fn with(mut self, register: Register, value: u64) -> Self {
        self.set(register, Slot::Value(value));
        self
    }

    /// Says that `registers` are saved side by side, from `at` on.
    pub(crate) fn with_saved(
        mut self,
        registers: impl IntoIterator<Item = Register>,
        at: Addr,
    ) -> Self {
        for (register, word) in registers.into_iter().zip(0..) {
            self.set(register, Slot::SavedAt(at.plus(8 * word)));
        }
        self
    }

    #[inline]
    pub fn slot(&self, register: Register) -> Slot {
        let (word, bit) = (self.words[register.index()], 1 << register.index());
        match (self.values & bit, self.saved & bit) {
            (0, 0) => Slot::Unknown,
            (0, _) => Slot::SavedAt(Addr(word)),
            _ => Slot::Value(word),
        }
    }

    #[inline]
    pub fn set(&mut self, register: Register, slot: Slot) {
        let bit = 1 << register.index();
        self.forget(bit);
        match slot {
            Slot::Unknown => {}
            Slot::Value(value) => {
                (self.words[register.index()], self.values) = (value, self.values | bit)
            }
            Slot::SavedAt(at) => {
                (self.words[register.index()], self.saved) = (at.0, self.saved | bit)
            }
        }
    }

    /// Forgets each register that has its bit set in `registers`.
    #[inline]
    pub(super) fn forget(&mut self, registers: u16) {
        self.values &= !registers;
        self.saved &= !registers;
    }

    /// The register's value if it takes no read.
    pub fn known(&self, register: Register) -> Option<u64> {
        match self.slot(register) {
            Slot::Value(value) => Some(value),
            Slot::Unknown | Slot::SavedAt(_) => None,
        }
    }

    #[inline]
    pub fn value(&mut self, register: Register, memory: &impl Memory) -> Result<u64, CutReason> {
        if let Some(value) = self.known(register) {
            return Ok(value);
        }
        let value = self.slot(register).read(memory)?;
        self.set(register, Slot::Value(value));
        Ok(value)
    }

    pub fn sp(&mut self, memory: &impl Memory) -> Result<Addr, CutReason> {
        self.value(Register::RSP, memory).map(Addr)
    }

    pub(super) fn position(&mut self, memory: &impl Memory) -> NativeFrame {
        NativeFrame { pc: self.pc, sp: self.sp(memory).unwrap_or_default() }
    }

    /// Reads every saved register, so that the frame outlives the moment of `memory`.
    pub fn detach(&mut self, memory: &impl Memory) {
        for register in Register::all() {
            if self.value(register, memory).is_err() {
                self.set(register, Slot::Unknown);
            }
        }
    }
}
