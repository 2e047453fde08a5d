//! A word that can be worked out from a frame's registers and its stack.

use bytemuck::{Pod, Zeroable};

use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::{CutReason, FrameState, Register, Slot};

/// It is a register plus the first offset. Each load then reads the word at that address, and adds
/// the next offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Value {
    /// Numbers beyond those of the registers stand for different unknown words.
    base: u16,
    loads: u16,
    offsets: [i32; 3],
}

impl Value {
    pub const NONE: Self = Self::unknown(0);

    pub fn of(register: Register) -> Self {
        Self { base: register.index() as u16, loads: 0, offsets: [0; _] }
    }

    /// Each `number` gives a word that equals no other.
    pub const fn unknown(number: u16) -> Self {
        Self { base: number.saturating_add(Register::COUNT as u16), loads: 0, offsets: [0; _] }
    }

    pub fn plus(mut self, bytes: i32) -> Self {
        let offset = &mut self.offsets[usize::from(self.loads)];
        *offset = offset.wrapping_add(bytes);
        self
    }

    /// The word at this address.
    pub fn loaded(self) -> Option<Self> {
        let loads = self.loads + 1;
        (usize::from(loads) < self.offsets.len()).then_some(Self { loads, ..self })
    }

    pub fn register(self) -> Option<Register> {
        Register::from_dwarf(self.base)
    }

    /// How far it lies above `register`, if it takes no load.
    pub fn above(self, register: Register) -> Option<i32> {
        (self.register() == Some(register) && self.loads == 0).then_some(self.offsets[0])
    }

    pub fn read(self, frame: &mut FrameState, stack: &dyn Memory) -> Result<u64, CutReason> {
        self.slot(frame, stack)?.read(&stack)
    }

    /// Leaves the last load for whoever needs it.
    pub fn slot(self, frame: &mut FrameState, stack: &dyn Memory) -> Result<Slot, CutReason> {
        let register = self.register().ok_or(CutReason::UnknownRegister)?;
        let mut slot = frame.slot(register);
        for (step, offset) in self.offsets[..=usize::from(self.loads)].iter().enumerate() {
            if step > 0 {
                slot = Slot::SavedAt(Addr(slot.read(&stack)?));
            }
            if *offset != 0 {
                let word =
                    if step == 0 { frame.value(register, &stack) } else { slot.read(&stack) };
                slot = Slot::Value(word?.wrapping_add_signed((*offset).into()));
            }
        }
        Ok(slot)
    }
}
