//! The step out of generated code that has not set its frame pointer yet, or no longer has it.
//!
//! Nothing says where such a function begins, and its code can change at any time. So the next few
//! instructions are read with each sample: they show a prologue that is still to come, or a return
//! that needs no frame. Following rbp from there would skip the caller.

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic};

use super::CutReason;
use super::flow::{Flow, register_operands};
use super::frame::{FrameState, Pc, Register, Slot};
use crate::addr::Addr;
use crate::memory::Memory;

/// How much code is read at once. The next window begins where this one ends, or at a jump's target.
const WINDOW_BYTES: usize = 64;
/// V8's interpreter runs up to 125 bytes, with a jump among them, before it sets up a frame.
const MAX_WINDOWS: usize = 4;

/// The decoder allocates its tables when it is first used, which must not be in a reader.
pub fn prepare_decoder() {
    let _ = Decoder::new(64, &[], DecoderOptions::NONE);
}

/// Where a function that has no frame keeps its return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// At this offset from rsp.
    Stack(i64),
    Register(Register),
    /// On top of the stack, or under a copy of rbp. Or else the frame has been set up.
    InBaselinePrologue,
    /// At this offset from rsp, if the jump ahead is a tail call. If it is a `switch`, there is a frame.
    StackIfTailCall(i64),
}

/// What the instructions from the interrupted one on do to the stack.
#[derive(Default)]
struct Effects {
    /// How far they have moved rsp, unless that depends on a register.
    moved: Option<i64>,
    popped: Option<(Register, i64)>,
    /// What the last push has put on top of the stack, as long as that is there.
    pushed: Option<Register>,
    is_first: bool,
    has_loaded_r12: bool,
}

impl Effects {
    /// Where the word on top of the stack has come from.
    fn top(&self) -> Option<Place> {
        match (self.pushed, self.popped) {
            (Some(pushed), Some((popped, slot))) if pushed == popped => Some(Place::Stack(slot)),
            (Some(pushed), _) => Some(Place::Register(pushed)),
            (None, _) => self.moved.map(Place::Stack),
        }
    }

    /// Returns the answer, once `instruction` has settled it.
    fn add(&mut self, instruction: &Instruction) -> Option<Option<Place>> {
        const RBP: Option<Register> = Some(Register::RBP);
        const RSP: Option<Register> = Some(Register::RSP);
        let ([first, second], top) = (register_operands(instruction), self.top());
        let is_first = std::mem::take(&mut self.is_first);
        let has_loaded_r12 = std::mem::take(&mut self.has_loaded_r12);
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        let mut move_by = |bytes: Option<i64>| {
            self.moved = self.moved.zip(bytes).map(|(moved, bytes)| moved.wrapping_add(bytes));
        };
        match (instruction.mnemonic(), first, second) {
            (Mnemonic::Ret, ..) => return Some(top),
            (Mnemonic::Mov, RBP, RSP) if is_first || self.pushed == RBP => {
                return Some(self.moved.map(|moved| Place::Stack(moved.wrapping_add(8))));
            }
            (Mnemonic::Push, ..) => {
                move_by(Some(-8));
                self.pushed = first;
            }
            (Mnemonic::Leave, ..) | (_, RBP, _) | (_, _, RBP) => return Some(None),
            _ if instruction.memory_base() == iced_x86::Register::RBP => return Some(None),
            (Mnemonic::Call, ..) if has_loaded_r12 => return Some(Some(Place::InBaselinePrologue)),
            (Mnemonic::Pop, ..) => {
                let slot = if let Some(Place::Stack(slot)) = top { Some(slot) } else { None };
                move_by(Some(8));
                (self.popped, self.pushed) = (first.zip(slot), None);
            }
            (Mnemonic::Cmp | Mnemonic::Test, ..) => {}
            (mnemonic, RSP, _) => {
                move_by(match mnemonic {
                    Mnemonic::Add => immediate,
                    Mnemonic::Sub => immediate.map(i64::wrapping_neg),
                    _ => None,
                });
                self.pushed = None;
            }
            _ => self.has_loaded_r12 = is_load_of_bytecode(instruction),
        }
        None
    }
}

/// V8's baseline code begins by loading its bytecode into r12, and calling a builtin that sets up its
/// frame.
fn is_load_of_bytecode(instruction: &Instruction) -> bool {
    instruction.code() == iced_x86::Code::Mov_r64_imm64
        && instruction.op0_register() == iced_x86::Register::R12
}

/// Returns `None` if the code at `pc` has a frame, as far as can be seen.
fn look_ahead(mut pc: Addr, code: &impl Memory) -> Option<Place> {
    let mut effects = Effects { moved: Some(0), is_first: true, ..Effects::default() };
    'windows: for _ in 0..MAX_WINDOWS {
        let mut window = [0; WINDOW_BYTES];
        let len = code.read_until_unreadable(pc, &mut window);
        let mut decoder = Decoder::with_ip(64, &window[..len], pc.0, DecoderOptions::NONE);
        loop {
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes {
                continue 'windows;
            }
            if let Some(answer) = effects.add(&instruction) {
                return answer;
            }
            match Flow::of(&instruction) {
                Flow::Next | Flow::Branch(_) => pc = Addr(instruction.next_ip()),
                Flow::Jump(target) => {
                    pc = Addr(target);
                    continue 'windows;
                }
                // It is a stub that leads to far code.
                Flow::IndirectJump if instruction.is_ip_rel_memory_operand() => {
                    return effects.top();
                }
                // Only a `switch` has an index.
                Flow::IndirectJump if instruction.memory_index() == iced_x86::Register::None => {
                    let Place::Stack(offset) = effects.top()? else { return None };
                    return Some(Place::StackIfTailCall(offset));
                }
                _ => return None,
            }
        }
    }
    None
}

/// Whether the call that returns to `pc` is that of V8's baseline prologue.
fn follows_baseline_prologue(pc: Addr, code: &impl Memory) -> bool {
    const LOAD_BYTES: usize = 10;
    let mut bytes = [0; LOAD_BYTES + 7];
    let is_call = |len: usize| bytes.len() - len - LOAD_BYTES;
    // The call is a direct one, or goes through V8's table at r13.
    let starts = [5, 7].map(is_call);
    code.read(pc.minus(bytes.len() as u64), &mut bytes).is_ok()
        && starts.into_iter().any(|start| {
            let (load, call) = bytes[start..].split_at(LOAD_BYTES);
            load.starts_with(&[0x49, 0xbc]) && matches!(call, [0xe8, _, _, _, _] | [0x41, 0xff, ..])
        })
}

/// The caller of generated code that has no frame at the moment. Only the innermost frame and its
/// caller can be such. `is_return_address` has the last word. It is an error if the code may or may not
/// have a frame.
pub fn unframed_caller(
    frame: &mut FrameState,
    stack: &impl Memory,
    code: &impl Memory,
    mut is_return_address: impl FnMut(Addr) -> bool,
) -> Option<Result<FrameState, CutReason>> {
    let place = match frame.pc {
        Pc::Interrupted(pc) => look_ahead(pc, code)?,
        Pc::Return(pc) => {
            follows_baseline_prologue(pc, code).then_some(Place::InBaselinePrologue)?
        }
    };
    let sp = frame.sp(stack).ok()?;
    let (slot, caller_sp) = match place {
        Place::Register(register) => (frame.slot(register), sp),
        Place::Stack(offset) | Place::StackIfTailCall(offset) => {
            (Slot::SavedAt(sp.offset(offset)), sp.offset(offset).plus(8))
        }
        Place::InBaselinePrologue => {
            let has_pushed_rbp = stack.word(sp).ok()? == frame.value(Register::RBP, stack).ok()?;
            let slot = if has_pushed_rbp { sp.plus(8) } else { sp };
            (Slot::SavedAt(slot), slot.plus(8))
        }
    };
    let pc = Some(Addr(slot.read(stack).ok()?)).filter(|pc| is_return_address(*pc))?;
    // In a frame, the word could be left over from an earlier call.
    if matches!(place, Place::StackIfTailCall(_)) {
        return Some(Err(CutReason::NoRules));
    }
    let mut caller = FrameState::new(Pc::Return(pc)).with(Register::RSP, caller_sp.0);
    caller.set(Register::RBP, frame.slot(Register::RBP));
    Some(Ok(caller))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::Bias;
    use crate::memory::fake::FakeMemory;
    use crate::runtime::assemble;

    /// Each line has instructions, and may have a `|` and the place of the return address before them.
    #[track_caller]
    fn expect(listing: &str) {
        let lines = Vec::from_iter(listing.lines().filter_map(|line| line.split_once('|')));
        let labelled = lines.iter().zip(0..).map(|((code, _), n)| format!("at line{n}; {code}\n"));
        let image = assemble(&(String::from_iter(labelled) + "int3; at end"), true);
        let address = |label: &str| image.symbol(label).unwrap().start;
        let (start, mut memory) = (address("line0"), FakeMemory::default());
        memory.put(Addr(start.0), &image.bytes(start, address("end").0 - start.0).unwrap());
        for ((code, expected), n) in lines.iter().zip(0..) {
            let found =
                match look_ahead(Bias::default().apply(address(&format!("line{n}"))), &memory) {
                    None => "frame".into(),
                    Some(Place::Stack(offset)) => format!("rsp+{offset}"),
                    Some(Place::Register(register)) => format!("r{}", register.index()),
                    Some(Place::InBaselinePrologue) => "baseline".into(),
                    Some(Place::StackIfTailCall(offset)) => format!("rsp+{offset} or frame"),
                };
            assert_eq!(found, expected.trim(), "{code}");
        }
    }

    #[test]
    fn each_instruction_of_an_optimised_function_finds_its_caller() {
        expect(
            "mov ebx, [rcx - 12]; test byte ptr [rbx + 22], 32; jnz .-1000 | rsp+0
            push rbp                    | rsp+0
            mov rbp, rsp                | rsp+8
            push rsi; sub rsp, 16       | frame
            call rax                    | frame
            1: dec rax; jnz 1b          | frame
            mov rsp, rbp                | frame
            pop rbp                     | frame
            cmp rcx, 2; jg 2f           | rsp+0
            ret 16                      | rsp+0
            2: pop r10                  | rsp+0
            lea rsp, [rsp + 8 * rcx]    | r10
            push r10                    | r10
            ret                         | rsp+0",
        );
    }

    #[test]
    fn jumps_are_followed_to_a_prologue_but_not_through_a_table() {
        expect(
            "jmp 1f                     | rsp+0
            jmp [rip + 2]               | rsp+0
            jmp [rax + 8 * rdx]         | frame
            2: jmp 2b; .fill 200        | frame
            1: push rbp; mov rbp, rsp   | rsp+0
            .fill 300, 1, 0x90; ret     | frame",
        );
    }

    #[test]
    fn a_prologue_is_found_beyond_the_first_window_wherever_that_ends() {
        let checks = "cmp word ptr [r10 + 11], 187; jne .+1000 | rsp+0\n".repeat(9);
        let shifts = "nop | rsp+0\n".repeat(13);
        expect(&format!(
            "{shifts}{checks}
            jmp 1f; .fill 15            | rsp+0
            1: push rbp; mov rbp, rsp   | rsp+0"
        ));
    }

    #[test]
    fn a_jump_that_may_be_a_tail_call_cuts_the_stack_if_a_return_address_is_on_top() {
        expect(
            "pop rbp                    | frame
            mov rcx, [rcx + 39]         | rsp+0 or frame
            jmp rcx                     | rsp+0 or frame
            jmp [r13 + 4096]            | rsp+0 or frame",
        );
        let (code, caller, sp) = (Addr(0x1100), Addr(0x5000), Addr(0x9000));
        let mut memory = FakeMemory::default();
        memory.put(code, &[0xff, 0xe1]);
        for (top, cut) in [(caller.0, Some(Some(CutReason::NoRules))), (7, None)] {
            memory.put_words(sp, &[top]);
            let mut frame = FrameState::new(Pc::Interrupted(code)).with(Register::RSP, sp.0);
            let found = unframed_caller(&mut frame, &memory, &memory, |pc| pc == caller);
            assert_eq!(found.map(Result::err), cut);
        }
    }

    #[test]
    fn baseline_code_has_no_frame_until_its_first_call_has_made_one() {
        expect("mov ebx, 16; movabs r12, 1 << 40; call .-1000 | baseline \n call rax | frame");
        let (code, caller, sp, rbp) = (Addr(0x1100), Addr(0x5000), Addr(0x9000), 0x9100);
        let mut memory = FakeMemory::default();
        memory.put(code.minus(15), &[0x49, 0xbc, 1, 2, 3, 4, 5, 6, 7, 8, 0xe8, 0, 0, 0, 0]);
        let stacks = [([caller.0, 0], Some(8)), ([rbp, caller.0], Some(16)), ([1, caller.0], None)];
        for (words, above) in stacks {
            memory.put_words(sp, &words);
            let frame = FrameState::new(Pc::Return(code)).with(Register::RSP, sp.0);
            let mut frame = frame.with(Register::RBP, rbp);
            let found = unframed_caller(&mut frame, &memory, &memory, |pc| pc == caller);
            let found =
                found.map(Result::unwrap).map(|found| (found.pc, found.known(Register::RSP)));
            assert_eq!(found, above.map(|above| (Pc::Return(caller), Some(sp.0 + above))));
        }
    }
}
