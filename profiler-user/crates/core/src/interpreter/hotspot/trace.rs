//! Follows machine code forwards, to see where it will take its return address from.
//!
//! HotSpot has no unwind rules for prologues, epilogues, adapters and stubs. But every path
//! through such code leaves the stack the same way, so one path is enough. Nothing is run: each
//! register holds a [`Value`], in terms of the registers at the first instruction.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::value::Value;
use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::{Register, register_operands};

const MAX_INSTRUCTION_BYTES: usize = 15;
const WINDOW_BYTES: usize = 48;

/// A stub that saves every register stores about 20 words.
const MAX_STORES: usize = 48;
const REMEMBERED_BRANCHES: usize = 16;

/// How a trace has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Return,
    /// It is a direct jump out of the blob.
    JumpOut,
    JumpToRegister(Register),
    JumpThroughMemory,
    /// The code cannot be followed.
    Lost,
}

/// Which way a trace goes at a conditional branch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Branches {
    /// Compilers put the likely path there.
    FallThrough,
    /// It takes each forward branch once, which skips slow paths and leaves loops.
    Forward,
}

pub struct Trace<'a> {
    memory: &'a dyn Memory,
    code: Range<Addr>,
    branches: Branches,
    pub pc: Addr,
    window: (Addr, usize, [u8; WINDOW_BYTES]),
    registers: [Value; Register::COUNT],
    /// Each has an address and a word.
    stores: [(Value, Value); MAX_STORES],
    store_count: usize,
    unknowns: u16,
    taken: [Addr; REMEMBERED_BRANCHES],
    /// The register that the last pop has filled, and its word.
    pub last_popped: Option<(Register, Value)>,
    /// Whether rbp has been put on the stack, as in a prologue.
    pub saved_rbp: bool,
}

impl<'a> Trace<'a> {
    pub fn new(pc: Addr, code: Range<Addr>, branches: Branches, memory: &'a dyn Memory) -> Self {
        let mut registers = [Value::NONE; _];
        Register::all().for_each(|register| registers[register.index()] = Value::of(register));
        Self {
            memory,
            code,
            branches,
            pc,
            window: (pc, 0, [0; _]),
            registers,
            stores: [(Value::NONE, Value::NONE); _],
            store_count: 0,
            unknowns: 0,
            taken: [Addr(0); _],
            last_popped: None,
            saved_rbp: false,
        }
    }

    pub fn get(&self, register: Register) -> Value {
        self.registers[register.index()]
    }

    pub fn set(&mut self, register: Register, value: Value) {
        self.registers[register.index()] = value;
    }

    pub fn sp(&self) -> Value {
        self.get(Register::RSP)
    }

    /// Whether the last pop has taken a frame down.
    pub fn has_popped_rbp(&self) -> bool {
        matches!(self.last_popped, Some((Register::RBP, _)))
    }

    /// The word at `address`, after the stores so far.
    pub fn load(&self, address: Value) -> Value {
        let stored = self.stores[..self.store_count].iter().find(|(at, _)| *at == address);
        stored.map(|(_, word)| *word).or_else(|| address.loaded()).unwrap_or(Value::NONE)
    }

    /// Decodes the instruction at `pc`.
    pub fn peek(&mut self) -> Result<Instruction, Exit> {
        let left = self.code.end.above(self.pc).ok_or(Exit::Lost)? as usize;
        let (start, len, bytes) = &mut self.window;
        let needed = left.min(MAX_INSTRUCTION_BYTES);
        let held = self.pc.above(*start).and_then(|skip| len.checked_sub(skip as usize));
        if held.is_none_or(|held| held < needed) {
            (*start, *len) = (self.pc, left.min(WINDOW_BYTES));
            self.memory.read(*start, &mut bytes[..*len]).map_err(|_| Exit::Lost)?;
        }
        let bytes = &bytes[(self.pc.0 - start.0) as usize..*len];
        let instruction = Decoder::with_ip(64, bytes, self.pc.0, DecoderOptions::NONE).decode();
        if instruction.is_invalid() { Err(Exit::Lost) } else { Ok(instruction) }
    }

    /// Passes the instruction that [`Self::peek`] has given. A call changes nothing, since code
    /// keeps what it needs across its calls.
    pub fn pass(&mut self, instruction: &Instruction) -> Result<(), Exit> {
        let (at, target) = (self.pc, Addr(instruction.near_branch_target()));
        self.pc = Addr(instruction.next_ip());
        match instruction.flow_control() {
            FlowControl::Next => return self.apply(instruction).ok_or(Exit::Lost),
            FlowControl::Call | FlowControl::IndirectCall | FlowControl::XbeginXabortXend => {}
            FlowControl::Return => return Err(Exit::Return),
            FlowControl::UnconditionalBranch if self.code.contains(&target) => self.pc = target,
            FlowControl::UnconditionalBranch => return Err(Exit::JumpOut),
            FlowControl::IndirectBranch => {
                let register = register_operands(instruction)[0];
                return Err(register.map_or(Exit::JumpThroughMemory, Exit::JumpToRegister));
            }
            FlowControl::ConditionalBranch => {
                let is_forward = (self.pc..self.code.end).contains(&target);
                if self.branches == Branches::Forward && is_forward && !self.taken.contains(&at) {
                    self.taken.rotate_right(1);
                    (self.taken[0], self.pc) = (at, target);
                }
            }
            FlowControl::Interrupt | FlowControl::Exception => return Err(Exit::Lost),
        }
        Ok(())
    }

    fn apply(&mut self, instruction: &Instruction) -> Option<()> {
        match instruction.mnemonic() {
            Mnemonic::Hlt => return None,
            Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Bt | Mnemonic::Nop => {}
            Mnemonic::Push | Mnemonic::Pushfq => {
                let word = self.operand(instruction, 0);
                self.set(Register::RSP, self.sp().plus(-8));
                self.store(self.sp(), word)?;
            }
            Mnemonic::Pop | Mnemonic::Popfq => {
                let word = self.pop();
                self.last_popped =
                    register_operands(instruction)[0].map(|register| (register, word));
                self.write(instruction, word)?;
            }
            Mnemonic::Leave => {
                self.set(Register::RSP, self.get(Register::RBP));
                let word = self.pop();
                self.set(Register::RBP, word);
                self.last_popped = Some((Register::RBP, word));
            }
            Mnemonic::Mov => {
                let word = self.operand(instruction, 1);
                self.write(instruction, word)?;
            }
            Mnemonic::Lea => {
                let address = self.address(instruction).unwrap_or_else(|| self.unknown());
                self.write(instruction, address)?;
            }
            // Code that aligns rsp must work if it is aligned already.
            Mnemonic::And if register_operands(instruction)[0] == Some(Register::RSP) => {}
            // No code does arithmetic on a saved rbp or a return address.
            _ if instruction.op0_kind() != OpKind::Register => {}
            mnemonic => {
                let constant = instruction.try_immediate(1).ok().map(|word| word as i32);
                let word = match (mnemonic, constant) {
                    (Mnemonic::Add, Some(bytes)) => self.operand(instruction, 0).plus(bytes),
                    (Mnemonic::Sub, Some(bytes)) => {
                        self.operand(instruction, 0).plus(bytes.wrapping_neg())
                    }
                    _ => self.unknown(),
                };
                self.write(instruction, word)?;
            }
        }
        Some(())
    }

    fn pop(&mut self) -> Value {
        let word = self.load(self.sp());
        self.set(Register::RSP, self.sp().plus(8));
        word
    }

    fn unknown(&mut self) -> Value {
        self.unknowns = self.unknowns.saturating_add(1);
        Value::unknown(self.unknowns)
    }

    fn address(&self, instruction: &Instruction) -> Option<Value> {
        let base = Register::from_decoded(instruction.memory_base())?;
        let has_index = instruction.memory_index() != iced_x86::Register::None;
        (!has_index).then(|| self.get(base).plus(instruction.memory_displacement64() as i32))
    }

    fn operand(&mut self, instruction: &Instruction, operand: u32) -> Value {
        let word = match instruction.op_kind(operand) {
            OpKind::Memory if instruction.memory_size().size() == 8 => {
                self.address(instruction).map(|address| self.load(address))
            }
            _ => {
                register_operands(instruction)[operand as usize].map(|register| self.get(register))
            }
        };
        word.filter(|word| *word != Value::NONE).unwrap_or_else(|| self.unknown())
    }

    /// Writes the first operand.
    fn write(&mut self, instruction: &Instruction, word: Value) -> Option<()> {
        if instruction.op0_kind() == OpKind::Memory {
            return self.address(instruction).map_or(Some(()), |address| self.store(address, word));
        }
        let written = instruction.op0_register();
        if let Some(register) = Register::from_decoded(written.full_register()) {
            let word = if written.is_gpr64() { word } else { self.unknown() };
            self.set(register, word);
        }
        Some(())
    }

    fn store(&mut self, address: Value, word: Value) -> Option<()> {
        self.saved_rbp |=
            word == Value::of(Register::RBP) && address.above(Register::RSP).is_some();
        let known = self.stores[..self.store_count].iter().position(|(at, _)| *at == address);
        let index = known.unwrap_or(self.store_count);
        *self.stores.get_mut(index)? = (address, word);
        self.store_count = self.store_count.max(index + 1);
        Some(())
    }
}
