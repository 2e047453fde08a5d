//! Finds a function's argument in a frame, by its machine code alone.
//!
//! An argument arrives in a register, and the compiler then moves it where it likes. So this follows
//! every path through the function, and keeps the places that have the argument on all of them. Once
//! the function has no use for it, its caller may still have the copy that it passed.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};

use super::flow::{Flow, register_operands};
use super::frame::{FrameState, Register};
use crate::addr::Addr;
use crate::memory::Memory;

/// Where a frame has a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Register(Register),
    /// The word at this offset from the frame's rsp.
    Stack(i64),
}

impl Holder {
    pub fn read(self, frame: &mut FrameState, stack: &impl Memory) -> Option<u64> {
        match self {
            Self::Register(register) => frame.value(register, stack).ok(),
            Self::Stack(offset) => stack.word(frame.sp(stack).ok()?.offset(offset)).ok(),
        }
    }
}

/// Where the function has the argument that came in `register`, before each instruction at which it
/// still has it. `code` is the whole function.
pub fn received(code: &[Instruction], register: Register) -> Vec<(Addr, Holder)> {
    let before = follow(code, register, |_, _, after| after);
    let held = |(instruction, copies): (&Instruction, Option<Copies>)| {
        Some((Addr(instruction.ip()), copies?.holder()?))
    };
    code.iter().zip(before).filter_map(held).collect()
}

/// Where the function has what it has passed in `register`, by the return address of each call.
pub fn passed(code: &[Instruction], register: Register) -> Vec<(Addr, Holder)> {
    let argument = Holder::Register(register);
    // This follows whatever the register holds, and so begins anew when that changes.
    let before = follow(code, register, |instruction, before, after| {
        let anew = Copies { registers: 0, slot: None, ..after }.with(argument);
        match before.moved_by(instruction) {
            _ if after.has(argument) => after,
            Some([_, from]) => anew.with(from),
            None => anew,
        }
    });
    let mut factory = InstructionInfoFactory::new();
    let held = |(call, copies): (&Instruction, Option<Copies>)| {
        matches!(Flow::of(call), Flow::Call(_)).then_some(())?;
        Some((Addr(call.next_ip()), copies?.after(call, &mut factory).holder()?))
    };
    code.iter().zip(before).filter_map(held).collect()
}

/// The copies that all paths to each instruction have. `amend` is given an instruction, and the
/// copies before and after it.
fn follow(
    code: &[Instruction],
    register: Register,
    amend: impl Fn(&Instruction, Copies, Copies) -> Copies,
) -> Vec<Option<Copies>> {
    let index_of = |ip| code.binary_search_by_key(&ip, Instruction::ip).ok();
    let mut before: Vec<Option<Copies>> = vec![None; code.len()];
    let mut pending = vec![(0, Copies::NONE.with(Holder::Register(register)))];
    let mut factory = InstructionInfoFactory::new();
    // A visit that goes on has taken a place away, so this ends.
    while let Some((index, arriving)) = pending.pop() {
        let Some(known) = before.get_mut(index) else { continue };
        let joined = known.map_or(arriving, |known| known.common_with(arriving));
        if known.replace(joined) == Some(joined) {
            continue;
        }
        let (instruction, flow) = (&code[index], Flow::of(&code[index]));
        let after = amend(instruction, joined, joined.after(instruction, &mut factory));
        match flow {
            Flow::Branch(target) | Flow::Jump(target) => {
                pending.extend(index_of(target).map(|index| (index, after)));
            }
            // Unless it has given up its frame for a tail call, it may go anywhere in the function.
            Flow::IndirectJump if after.sp != Some(0) => return Vec::new(),
            _ => {}
        }
        pending.extend((!flow.ends_block()).then_some((index + 1, after)));
    }
    before
}

/// The places that have one value. Offsets count from rsp at the function's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Copies {
    registers: u16,
    slot: Option<i64>,
    sp: Option<i64>,
    /// It is known while rbp is a frame pointer.
    bp: Option<i64>,
}

impl Copies {
    const NONE: Self = Self { registers: 0, slot: None, sp: Some(0), bp: None };

    fn with(self, place: Holder) -> Self {
        match place {
            Holder::Register(it) => Self { registers: self.registers | 1 << it.index(), ..self },
            Holder::Stack(offset) => Self { slot: self.slot.or(Some(offset)), ..self },
        }
    }

    fn has(self, place: Holder) -> bool {
        match place {
            Holder::Register(register) => self.registers & 1 << register.index() != 0,
            Holder::Stack(offset) => self.slot == Some(offset),
        }
    }

    fn common_with(self, other: Self) -> Self {
        let same = |own: Option<i64>, others| own.filter(|_| own == others);
        Self {
            registers: self.registers & other.registers,
            slot: same(self.slot, other.slot),
            sp: same(self.sp, other.sp),
            bp: same(self.bp, other.bp),
        }
    }

    fn holder(self) -> Option<Holder> {
        let registers = Register::callee_saved().into_iter().chain(Register::all());
        let on_stack = || Some(Holder::Stack(self.slot?.wrapping_sub(self.sp?)));
        registers.map(Holder::Register).find(|place| self.has(*place)).or_else(on_stack)
    }

    fn offset_of(self, base: iced_x86::Register, displacement: u64) -> Option<i64> {
        let start = match base {
            iced_x86::Register::RSP => self.sp?,
            iced_x86::Register::RBP => self.bp?,
            _ => return None,
        };
        Some(start.wrapping_add(displacement as i64))
    }

    /// The destination and the source of a move of one word among the registers and the stack.
    fn moved_by(self, instruction: &Instruction) -> Option<[Holder; 2]> {
        let in_memory = |operand| {
            let is_plain = instruction.op_kind(operand) == OpKind::Memory
                && instruction.memory_index() == iced_x86::Register::None
                && !instruction.has_segment_prefix();
            let (base, offset) = (instruction.memory_base(), instruction.memory_displacement64());
            self.offset_of(base, offset).filter(|_| is_plain).map(Holder::Stack)
        };
        match register_operands(instruction).map(|operand| operand.map(Holder::Register)) {
            _ if instruction.mnemonic() != Mnemonic::Mov => None,
            [None, None] => None,
            [to, from] => Some([to.or_else(|| in_memory(0))?, from.or_else(|| in_memory(1))?]),
        }
    }

    fn after(self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let mut next = self;
        if let Flow::Call(_) = Flow::of(instruction) {
            let kept = Register::callee_saved().map(|register| 1 << register.index());
            next.registers &= kept.iter().sum::<u16>();
            next.slot = self.slot.filter(|slot| self.sp.is_some_and(|sp| *slot >= sp));
            return next;
        }
        let writes = |access| {
            use OpAccess::{CondRead, NoMemAccess, Read};
            !matches!(access, Read | CondRead | NoMemAccess)
        };
        let info = factory.info(instruction);
        for memory in info.used_memory().iter().filter(|memory| writes(memory.access())) {
            if let Some(start) = self.offset_of(memory.base(), memory.displacement()) {
                let len = memory.memory_size().size() as i64;
                next.slot =
                    next.slot.filter(|slot| !(1 - len..8).contains(&start.wrapping_sub(*slot)));
            }
        }
        for used in info.used_registers().iter().filter(|used| writes(used.access())) {
            let Some(register) = Register::from_decoded(used.register().full_register()) else {
                continue;
            };
            next.registers &= !(1 << register.index());
            match register {
                Register::RSP => next.sp = self.sp_after(instruction),
                Register::RBP => next.bp = None,
                _ => {}
            }
        }
        match self.moved_by(instruction) {
            Some([to, from]) if self.has(from) => next.with(to),
            Some([Holder::Register(Register::RBP), Holder::Register(Register::RSP)]) => {
                Self { bp: self.sp, ..next }
            }
            _ => next,
        }
    }

    fn sp_after(self, instruction: &Instruction) -> Option<i64> {
        let is_constant =
            matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
        let step = match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pop => instruction.stack_pointer_increment().into(),
            Mnemonic::Add if is_constant => instruction.immediate(1) as i64,
            Mnemonic::Sub if is_constant => -(instruction.immediate(1) as i64),
            _ => return None,
        };
        Some(self.sp?.wrapping_add(step))
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;
    use crate::addr::Bias;
    use crate::runtime::{assemble, boundary};

    const RBX: Option<Holder> = Some(Holder::Register(Register::RBX));

    /// What `find` says of rdi at the label `here` of each function.
    fn found<const N: usize>(
        find: impl Fn(&[Instruction], Register) -> Vec<(Addr, Holder)>,
        bodies: [&str; N],
    ) -> [Option<Holder>; N] {
        let function = |(body, n): (&&str, u32)| {
            let body = body.replace("here", &format!("place here{n}"));
            format!("at f{n}; {body}; 9: ret; .size f{n}, . - f{n}\n")
        };
        let image = assemble(&String::from_iter(bodies.iter().zip(0..).map(function)), true);
        std::array::from_fn(|n| {
            let [function, here] =
                ["f", "here"].map(|it| image.symbol(&format!("{it}{n}")).unwrap());
            let all =
                find(&boundary::instructions(&image, &function, Bias::default()), Register::RDI);
            all.iter().find(|(at, _)| at.0 == here.start.0).map(|(_, holder)| *holder)
        })
    }

    #[test]
    fn an_argument_is_followed_through_registers_and_the_stack() {
        let holders = found(
            received,
            [
                "nop; here",
                "push rbx; mov rax, rdi; mov rbx, rax; call 9f; here",
                "sub rsp, 40; mov [rsp + 8], rdi; mov [rsp + 16], rax; push rax; call 9f; here",
                "push rbp; mov rbp, rsp; sub rsp, 32; mov [rbp - 24], rdi; call 9f; here",
                "push rax; mov [rsp], rdi; call 9f; mov rbx, [rsp]; mov [rsp], rax; here",
            ],
        );
        let (rdi, stack) = (Some(Holder::Register(Register::RDI)), |at| Some(Holder::Stack(at)));
        assert_eq!(holders, [rdi, RBX, stack(16), stack(8), RBX]);
    }

    #[test]
    fn an_argument_that_any_path_loses_is_not_found() {
        let holders = found(
            received,
            [
                "call 9f; here",
                "mov ebx, edi; call 9f; here",
                "mov rbx, rdi; call 9f; jz 1f; mov bl, 1; 1: here",
                "mov rbx, rdi; 1: call 9f; here; add rbx, 8; jnz 1b",
                "push rax; mov [rsp], rdi; mov byte ptr [rsp + 7], 0; call 9f; here",
                "mov [rsp - 16], rdi; call 9f; here",
                "push rax; mov [rsp], rdi; sub rsp, rax; call 9f; here",
                "push rbx; mov rbx, rdi; jz 1f; jmp rax; 1: call 9f; here",
            ],
        );
        assert_eq!(holders, [None; 8]);
    }

    #[test]
    fn a_caller_has_what_it_copied_into_the_register() {
        let holders = found(
            passed,
            [
                "mov rdi, rbx; xor esi, esi; call rax; here",
                "push rax; mov rdi, [rsp + 8]; jz 9f; call rax; here",
                "mov rdi, rax; mov rbx, rdi; call rax; here",
                "mov rdi, rbx; add rdi, 8; call rax; here",
                "mov rdi, rbx; mov rbx, rax; call rax; here",
                "jz 1f; mov rdi, rbx; 1: call rax; here",
                "mov rdi, rbx; call rax; call rax; here",
            ],
        );
        assert_eq!(holders, [RBX, Some(Holder::Stack(8)), RBX, None, None, None, None]);
    }

    #[test]
    fn any_code_gives_ordered_places() {
        let mut random = fastrand::Rng::with_seed(14);
        for _ in 0..2000 {
            let bytes = Vec::from_iter((0..random.usize(..80)).map(|_| random.u8(..)));
            let code = Vec::from_iter(Decoder::new(64, &bytes, DecoderOptions::NONE));
            for find in [received, passed] {
                assert!(find(&code, Register::RDI).is_sorted_by_key(|(at, _)| *at));
            }
        }
    }
}
