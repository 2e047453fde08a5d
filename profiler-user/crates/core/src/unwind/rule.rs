//! One row of call frame information, and the step from a frame to its caller that it describes.

use gimli::{EndianSlice, Evaluation, EvaluationResult, LittleEndian, Location, Value};

use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::CutReason;
use crate::unwind::eh_frame::EhFrame;
use crate::unwind::frame::{FrameState, Pc, Register, Slot};

/// A DWARF expression, by its place in `.eh_frame`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expression {
    pub start: u32,
    pub len: u16,
}

/// How to find the canonical frame address: the caller's rsp before its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cfa {
    Offset(Register, i32),
    /// It is a register plus an offset, rounded up to a multiple of the last field. Only a
    /// correction gives it.
    RoundedUp(Register, i32, u8),
    /// It lies 16 bytes above a frame pointer that is saved at this offset from rsp. Only a
    /// correction gives it.
    SavedFrame(i32),
    /// The word at this offset from the register points at a record of the caller, which offsets
    /// count from. Only a correction gives it.
    Record(Register, i32),
    /// It is rsp, which is on the host's stack. Only a correction gives it.
    Host,
    /// The frame has to be searched, which [`Rule::caller`] cannot do. Only a correction gives it.
    CopiedRecord,
    Expression(Expression),
}

/// How to find the caller's value of a register. Offsets count from the CFA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Undefined,
    Same,
    SavedAtOffset(i32),
    IsOffset(i32),
    InRegister(Register),
    /// It is saved at this offset from another register. Only a correction gives it.
    SavedNear(Register, i32),
    SavedAtExpression(Expression),
    IsExpression(Expression),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub cfa: Cfa,
    pub return_address: Recovery,
    pub registers: [Recovery; Register::COUNT],
    /// The frame below was interrupted, and made no call.
    pub is_signal_frame: bool,
}

impl Rule {
    /// The length of its DWARF expressions, which bounds their steps and their reads.
    pub(crate) fn expression_bytes(&self) -> u32 {
        let of = |recovery: &Recovery| match recovery {
            Recovery::SavedAtExpression(code) | Recovery::IsExpression(code) => code.len.into(),
            _ => 0,
        };
        let of_cfa = if let Cfa::Expression(code) = self.cfa { code.len.into() } else { 0 };
        self.registers
            .iter()
            .chain([&self.return_address])
            .map(of)
            .fold(of_cfa, u32::saturating_add)
    }

    /// The caller of `frame`, or `None` if the rule says that it has none.
    pub fn caller(
        &self,
        frame: &mut FrameState,
        eh_frame: &EhFrame,
        memory: &impl Memory,
    ) -> Result<Option<FrameState>, CutReason> {
        if self.return_address == Recovery::Undefined {
            return Ok(None);
        }
        let cfa = Addr(match self.cfa {
            Cfa::Offset(base, offset) => {
                frame.value(base, memory)?.wrapping_add_signed(offset.into())
            }
            Cfa::RoundedUp(base, offset, alignment) => {
                let cfa = frame.value(base, memory)?.wrapping_add_signed(offset.into());
                cfa.checked_next_multiple_of(alignment.into()).ok_or(CutReason::BadRules)?
            }
            Cfa::SavedFrame(offset) => {
                memory.word(frame.sp(memory)?.offset(offset.into()))?.wrapping_add(16)
            }
            Cfa::Record(base, offset) => {
                memory.word(Addr(frame.value(base, memory)?).offset(offset.into()))?
            }
            Cfa::Host => frame.sp(memory)?.0,
            Cfa::CopiedRecord => return Err(CutReason::BadRules),
            Cfa::Expression(code) => evaluate(eh_frame.expression(code), None, frame, memory)?,
        });
        let mut recover = |recovery, same: Option<Register>| {
            let mut evaluate = |code| evaluate(eh_frame.expression(code), Some(cfa), frame, memory);
            Ok(match recovery {
                Recovery::Undefined => Slot::Unknown,
                Recovery::SavedAtOffset(offset) => Slot::SavedAt(cfa.offset(offset.into())),
                Recovery::IsOffset(offset) => Slot::Value(cfa.offset(offset.into()).0),
                Recovery::SavedAtExpression(code) => Slot::SavedAt(Addr(evaluate(code)?)),
                Recovery::IsExpression(code) => Slot::Value(evaluate(code)?),
                Recovery::InRegister(other) => frame.slot(other),
                Recovery::SavedNear(base, offset) => {
                    Slot::SavedAt(Addr(frame.value(base, memory)?).offset(offset.into()))
                }
                Recovery::Same => match same.ok_or(CutReason::BadRules)? {
                    Register::RSP => Slot::Value(cfa.0),
                    register => frame.slot(register),
                },
            })
        };

        let pc = Addr(recover(self.return_address, None).and_then(|slot| slot.read(memory))?);
        let mut caller = FrameState::new(if self.is_signal_frame {
            Pc::Interrupted(pc)
        } else {
            Pc::Return(pc)
        });
        for (register, &recovery) in Register::all().zip(&self.registers) {
            if recovery == Recovery::Undefined {
                continue;
            }
            // A register that cannot be recovered matters only if a later rule asks for it.
            caller.set(register, recover(recovery, Some(register)).unwrap_or(Slot::Unknown));
        }
        Ok(Some(caller))
    }
}

type DwarfBytes<'a> = EndianSlice<'a, LittleEndian>;

struct ExpressionStorage;

impl<'a> gimli::EvaluationStorage<DwarfBytes<'a>> for ExpressionStorage {
    type Stack = [Value; 32];
    type ExpressionStack = [(DwarfBytes<'a>, DwarfBytes<'a>); 0];
    type Result = [gimli::Piece<DwarfBytes<'a>>; 1];
}

fn evaluate(
    code: &[u8],
    cfa: Option<Addr>,
    frame: &mut FrameState,
    memory: &impl Memory,
) -> Result<u64, CutReason> {
    // Wasmtime's fibers name a register where DWARF wants its value, which GCC's unwinder allows.
    let (code, initial) = match (code, cfa) {
        ([first, rest @ ..], None)
            if let Some(number) = first.checked_sub(gimli::DW_OP_reg0.0)
                && let Some(register) = Register::from_dwarf(number.into()) =>
        {
            (rest, Some(frame.value(register, memory)?))
        }
        _ => (code, cfa.map(|cfa| cfa.0)),
    };
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation =
        Evaluation::<_, ExpressionStorage>::new_in(DwarfBytes::new(code, LittleEndian), encoding);
    // Only an expression that loops takes more steps than it has bytes.
    evaluation.set_max_iterations(code.len() as u32);
    if let Some(initial) = initial {
        evaluation.set_initial_value(initial);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| CutReason::BadRules)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. } => {
                let mut bytes = [0; 8];
                memory.read(Addr(address), &mut bytes[..size.into()])?;
                evaluation.resume_with_memory(Value::Generic(u64::from_le_bytes(bytes)))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = match Register::from_dwarf(register.0) {
                    Some(register) => frame.value(register, memory)?,
                    // The rules for a PLT compute with rip.
                    None if register == gimli::X86_64::RA => frame.pc.addr().0,
                    None => return Err(CutReason::BadRules),
                };
                evaluation.resume_with_register(Value::Generic(value))
            }
            _ => return Err(CutReason::BadRules),
        };
    }
    match evaluation.as_result() {
        [gimli::Piece { location: Location::Address { address }, .. }] => Ok(*address),
        _ => Err(CutReason::BadRules),
    }
}
