//! Where execution goes after an instruction.

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::frame::Register;

/// The targets are addresses as the decoder counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Branch(u64),
    Jump(u64),
    IndirectJump,
    /// It has no target if it is indirect.
    Call(Option<u64>),
    Return,
    /// A trap, which compilers put where execution must not go on.
    Stop,
    Invalid,
}

impl Flow {
    pub fn of(instruction: &Instruction) -> Self {
        let target = instruction.near_branch_target();
        match (instruction.mnemonic(), instruction.flow_control()) {
            (Mnemonic::INVALID, _) => Self::Invalid,
            (Mnemonic::Hlt, _) => Self::Stop,
            (Mnemonic::Syscall, _) | (_, FlowControl::Next) => Self::Next,
            (_, FlowControl::ConditionalBranch) => Self::Branch(target),
            (_, FlowControl::UnconditionalBranch) => Self::Jump(target),
            (_, FlowControl::IndirectBranch) => Self::IndirectJump,
            (_, FlowControl::Call) => Self::Call(instruction.is_call_near().then_some(target)),
            (_, FlowControl::IndirectCall) => Self::Call(None),
            (_, FlowControl::Return) => Self::Return,
            _ => Self::Stop,
        }
    }

    /// Whether the next instruction can only be reached from elsewhere.
    pub fn ends_block(self) -> bool {
        !matches!(self, Self::Next | Self::Branch(_) | Self::Call(_))
    }
}

/// Whether it is one of those that fill the room between functions.
pub fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

/// The first two operands, as far as they are whole general registers.
pub fn register_operands(instruction: &Instruction) -> [Option<Register>; 2] {
    [0, 1].map(|n| {
        Register::from_decoded(instruction.op_register(n))
            .filter(|_| instruction.op_kind(n) == iced_x86::OpKind::Register)
    })
}
