//! What is known of the registers and the frame before an instruction, and what that instruction
//! does to it.

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess};

use crate::unwind::flow::{Flow, register_operands};
use crate::unwind::frame::Register;
use crate::unwind::rule::{Cfa, Recovery, Rule};

const RSP: Register = Register::RSP;
const RBP: Register = Register::RBP;

/// Where the return address lies, from the CFA.
const RETURN_SLOT: i32 = -8;
/// Where a frame pointer points, from the CFA.
const FRAME_SLOT: i32 = -16;

/// What some code says about the state that was assumed for it. The last outweighs the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Open,
    Confirmed,
    Contradicted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RegisterValue {
    Unknown,
    /// What the caller had in this register.
    Callers,
    /// The address at this offset from the CFA.
    InFrame(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReturnAddress {
    OnStack,
    /// V8 pops it to add or drop arguments, and `vfork` to keep it from the child.
    In(Register),
    Lost,
    /// The code has cleared its caller's rbp without a copy, which marks the root of a stack.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterState {
    values: [RegisterValue; Register::COUNT],
    /// The offset from the CFA at which the caller's value is saved.
    saved: [Option<i32>; Register::COUNT],
    return_address: ReturnAddress,
    has_read_rbp: bool,
    /// Whether the last change of rsp has pushed the caller's rbp.
    has_rbp_on_top: bool,
}

impl RegisterState {
    fn unknown() -> Self {
        Self {
            values: [RegisterValue::Unknown; _],
            saved: [None; _],
            return_address: ReturnAddress::OnStack,
            has_read_rbp: false,
            has_rbp_on_top: false,
        }
    }

    pub fn at_entry() -> Self {
        let mut state = Self::unknown();
        for register in Register::callee_saved() {
            state.values[register.index()] = RegisterValue::Callers;
        }
        state.point(RSP, Some(RETURN_SLOT));
        state
    }

    /// Only the frame pointer is known.
    pub fn in_frame() -> Self {
        let mut state = Self { has_read_rbp: true, ..Self::unknown() };
        state.point(RBP, Some(FRAME_SLOT));
        state.saved[RBP.index()] = Some(FRAME_SLOT);
        state
    }

    fn get(&self, register: Register) -> RegisterValue {
        self.values[register.index()]
    }

    /// The offset from the CFA of the address `bytes` above the one in `base`.
    fn offset(&self, base: Register, bytes: i64) -> Option<i32> {
        let RegisterValue::InFrame(offset) = self.get(base) else { return None };
        bytes.checked_add(offset.into())?.try_into().ok()
    }

    /// The offset from the CFA of the instruction's operand in memory.
    fn operand(&self, instruction: &Instruction) -> Option<i32> {
        let is_plain = instruction.memory_index() == iced_x86::Register::None
            && !instruction.has_segment_prefix();
        let base = Register::from_decoded(instruction.memory_base()).filter(|_| is_plain)?;
        self.offset(base, instruction.memory_displacement64() as i64)
    }

    fn has_frame_pointer(&self) -> bool {
        [self.offset(RBP, 0), self.saved[RBP.index()]] == [Some(FRAME_SLOT); 2]
    }

    /// Whether the return address is on top of the stack.
    pub fn is_as_at_entry(&self) -> bool {
        self.return_address == ReturnAddress::OnStack && self.offset(RSP, 0) == Some(RETURN_SLOT)
    }

    pub fn may_call(&self) -> bool {
        self.return_address == ReturnAddress::None
            || self.has_frame_pointer()
            || self.offset(RSP, 0).is_some_and(|sp| sp % 16 == 0)
    }

    pub fn returning(&self) -> Verdict {
        match (self.return_address, self.offset(RSP, 0)) {
            _ if self.is_as_at_entry() => Verdict::Confirmed,
            (ReturnAddress::OnStack | ReturnAddress::Lost, None) => Verdict::Open,
            _ => Verdict::Contradicted,
        }
    }

    /// Judges a jump from this state to code that has `other`.
    pub fn joining(&self, other: &Self) -> Verdict {
        let depth = |state: &Self| (state.return_address, state.offset(RSP, 0));
        match (self.has_frame_pointer(), other.has_frame_pointer()) {
            (true, true) => Verdict::Confirmed,
            _ if other.rule().is_none() => Verdict::Open,
            (false, false) if depth(self) == depth(other) => Verdict::Confirmed,
            _ => Verdict::Contradicted,
        }
    }

    pub fn agreed_with(mut self, other: &Self) -> Self {
        for index in 0..Register::COUNT {
            if self.values[index] != other.values[index] {
                self.values[index] = RegisterValue::Unknown;
            }
            self.saved[index].take_if(|slot| Some(*slot) != other.saved[index]);
        }
        if self.return_address != other.return_address {
            self.return_address = ReturnAddress::Lost;
        }
        self.has_read_rbp |= other.has_read_rbp;
        self.has_rbp_on_top &= other.has_rbp_on_top;
        self
    }

    pub fn after(&self, instruction: &Instruction, effects: &mut InstructionInfoFactory) -> Self {
        let mut after = *self;
        if matches!(Flow::of(instruction), Flow::Call(_)) {
            for register in Register::all() {
                if register != RSP && !Register::callee_saved().contains(&register) {
                    after.overwrite(register);
                }
            }
            // The callee may have saved it.
            return Self { has_read_rbp: true, ..after };
        }
        for used in effects.info(instruction).used_registers() {
            let Some(register) = Register::from_decoded(used.register().full_register()) else {
                continue;
            };
            after.has_read_rbp |= register == RBP;
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                after.overwrite(register);
            }
        }
        after.apply(instruction, self);
        after.follow_return_address(instruction, self);
        // What lay in the part of the stack that has been given up is gone.
        if let (Some(old), Some(new)) = (self.offset(RSP, 0), after.offset(RSP, 0)) {
            for saved in &mut after.saved {
                saved.take_if(|slot| (old..new).contains(slot));
            }
        }
        after
    }

    /// Works out the registers that `instruction` has written.
    fn apply(&mut self, instruction: &Instruction, before: &Self) {
        let [first, second] = register_operands(instruction);
        let operand = before.operand(instruction);
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        let sp = |bytes: i32| before.offset(RSP, bytes.into());
        match (instruction.mnemonic(), first, second) {
            (Mnemonic::Push | Mnemonic::Pushfq, ..) => {
                let slot = sp(instruction.stack_pointer_increment());
                self.point(RSP, slot);
                if let Some(register) = first {
                    self.store(register, slot);
                }
                self.has_rbp_on_top = first == Some(RBP) && self.get(RBP) == RegisterValue::Callers;
            }
            (Mnemonic::Pop | Mnemonic::Popfq, ..) => {
                self.point(RSP, sp(instruction.stack_pointer_increment()));
                if let Some(register) = first {
                    self.load(register, sp(0));
                }
            }
            (Mnemonic::Leave, ..) => {
                self.point(RSP, before.offset(RBP, 8));
                self.load(RBP, before.offset(RBP, 0));
            }
            (Mnemonic::Mov, Some(to), Some(from)) => self.point(to, before.offset(from, 0)),
            (Mnemonic::Mov, None, Some(from)) => self.store(from, operand),
            (Mnemonic::Mov, Some(to), None) if instruction.code() == Code::Mov_r64_rm64 => {
                self.load(to, operand);
            }
            (Mnemonic::Lea, Some(to), _) => self.point(to, operand),
            (Mnemonic::Add, Some(to), _) => {
                self.point(to, immediate.and_then(|bytes| before.offset(to, bytes)));
            }
            (Mnemonic::Sub, Some(to), _) => {
                self.point(to, immediate.and_then(|bytes| before.offset(to, -bytes)));
            }
            // This is speculative load hardening, as in Open Enclave's allocator. The mask is zero
            // on every path that really runs.
            (Mnemonic::Or, Some(RSP), Some(_)) => self.point(RSP, sp(0)),
            _ => {}
        }
    }

    fn follow_return_address(&mut self, instruction: &Instruction, before: &Self) {
        use ReturnAddress::{In, Lost, OnStack};
        let [first, second] = register_operands(instruction);
        match (instruction.mnemonic(), first, before.return_address) {
            (Mnemonic::Pop, Some(register), _) if before.is_as_at_entry() => {
                self.return_address = In(register);
            }
            // The CFA moves with it. Only a caller with a frame pointer can allow that.
            (Mnemonic::Push, Some(register), In(holder)) if register == holder => self.restart(),
            (Mnemonic::Push, None, OnStack)
                if instruction.memory_base() == iced_x86::Register::RSP
                    && before.operand(instruction) == Some(RETURN_SLOT)
                    && before.get(RBP) == RegisterValue::Callers =>
            {
                self.restart();
            }
            (Mnemonic::Mov, Some(RBP), place) if second == Some(RSP) && before.has_rbp_on_top => {
                match place {
                    // V8's baseline code calls a builtin to set up its own frame.
                    In(_) => self.values[RBP.index()] = RegisterValue::Callers,
                    Lost => {
                        *self = Self::in_frame();
                        self.point(RSP, Some(FRAME_SLOT));
                    }
                    _ => {}
                }
            }
            (Mnemonic::Xor, ..)
                if [instruction.op0_register(), instruction.op1_register()]
                    .map(|register| Register::from_decoded(register.full_register()))
                    == [Some(RBP); 2]
                    && !before.has_read_rbp =>
            {
                self.return_address = ReturnAddress::None;
            }
            (_, _, OnStack) if self.offset(RSP, 0).is_some_and(|sp| sp > RETURN_SLOT) => {
                self.return_address = Lost;
            }
            _ => {}
        }
    }

    /// Counts the CFA from the top of the stack, where the return address now lies.
    fn restart(&mut self) {
        for value in self.values.iter_mut().filter(|value| **value != RegisterValue::Callers) {
            *value = RegisterValue::Unknown;
        }
        (self.saved, self.return_address) = ([None; _], ReturnAddress::OnStack);
        self.point(RSP, Some(RETURN_SLOT));
    }

    fn overwrite(&mut self, register: Register) {
        self.point(register, None);
        self.has_rbp_on_top &= register != RSP && register != RBP;
        if self.return_address == ReturnAddress::In(register) {
            self.return_address = ReturnAddress::Lost;
        }
    }

    fn point(&mut self, register: Register, offset: Option<i32>) {
        self.values[register.index()] =
            offset.map_or(RegisterValue::Unknown, RegisterValue::InFrame);
    }

    fn store(&mut self, register: Register, slot: Option<i32>) {
        for saved in &mut self.saved {
            saved.take_if(|offset| Some(*offset) == slot);
        }
        if self.get(register) == RegisterValue::Callers {
            self.saved[register.index()] = self.saved[register.index()].or(slot);
        }
    }

    fn load(&mut self, register: Register, slot: Option<i32>) {
        let restores =
            self.saved[register.index()].take_if(|offset| Some(*offset) == slot).is_some();
        self.values[register.index()] =
            if restores { RegisterValue::Callers } else { RegisterValue::Unknown };
    }

    pub fn rule(&self) -> Option<Rule> {
        let (cfa, return_address) = match self.return_address {
            ReturnAddress::OnStack => (self.cfa()?, Recovery::SavedAtOffset(RETURN_SLOT)),
            ReturnAddress::In(register) => (Cfa::Offset(RSP, 0), Recovery::InRegister(register)),
            ReturnAddress::None => (Cfa::Offset(RSP, 0), Recovery::Undefined),
            ReturnAddress::Lost => return None,
        };
        let mut registers = [Recovery::Undefined; Register::COUNT];
        registers[RSP.index()] = Recovery::Same;
        for register in Register::callee_saved() {
            let slot = self.saved[register.index()];
            let slot = slot.filter(|_| self.return_address == ReturnAddress::OnStack);
            // A saved copy also holds if a block that was found later changes the register. But one
            // in the red zone lies outside any copy of the stack.
            let is_above_sp = |slot| self.offset(RSP, 0).is_none_or(|sp| slot >= sp);
            registers[register.index()] = match self.get(register) {
                RegisterValue::Callers if !slot.is_some_and(is_above_sp) => Recovery::Same,
                _ => slot.map_or(Recovery::Undefined, Recovery::SavedAtOffset),
            };
        }
        Some(Rule { cfa, return_address, registers, is_signal_frame: false })
    }

    /// A frame pointer comes first, since V8's functions pop their callers' arguments. Any register
    /// but these would be lost in a call.
    fn cfa(&self) -> Option<Cfa> {
        let frame_pointer = self.has_frame_pointer().then_some(RBP);
        let mut bases = frame_pointer.into_iter().chain([RSP]).chain(Register::callee_saved());
        bases.find_map(|base| Some(Cfa::Offset(base, self.offset(base, 0)?.checked_neg()?)))
    }
}
