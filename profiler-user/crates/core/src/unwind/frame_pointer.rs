//! The step to a caller by frame pointers, for code without `.eh_frame`.
//!
//! Nothing says that rbp is a frame pointer, so each step is checked against the machine code: the
//! function's prologue, and the call that precedes a return address.

use std::ops::Range;

use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::frame::{FrameState, Pc, Register, Slot};
use crate::unwind::return_address::ReturnKind;
use crate::unwind::rules::MappedRules;
use crate::unwind::{CutReason, UnwindMethod};

/// How far into a function [`frame_setup_len`] looks.
pub const PROLOGUE_BYTES: usize = 64;

/// The size of a PLT entry, which is a jump that leaves the stack alone.
const STUB_BYTES: u64 = 16;

/// The length of a function's first instructions up to and with `push rbp` and `mov rbp, rsp`.
pub fn frame_setup_len(prologue: &[u8]) -> Option<u64> {
    let push = prologue.iter().position(|byte| *byte == 0x55)?;
    let is_mov = |code: &[u8]| matches!(code, [0x48, 0x89, 0xe5] | [0x48, 0x8b, 0xec]);
    let mov = push + prologue[push..].windows(3).position(is_mov)?;
    Some(mov as u64 + 3)
}

/// The function that a frame is in, as far as symbols tell.
struct MappedFunction {
    range: Range<Addr>,
    framed_from: Option<Addr>,
}

/// The caller of `frame`, or `None` at the zero that marks the outermost frame.
pub fn caller(
    frame: &mut FrameState,
    method: UnwindMethod,
    image: Option<&MappedRules>,
    stack: &impl Memory,
    code: &impl Memory,
) -> Result<Option<FrameState>, CutReason> {
    let at = frame.pc.for_lookup();
    let function = image.and_then(|MappedRules { rules, bias }| {
        let plain = rules.plain_function_at(bias.remove(at))?;
        let framed_from = plain.framed_from.map(|from| bias.apply(from));
        Some(MappedFunction { range: bias.apply_range(&plain.range), framed_from })
    });

    // Generated code has had a closer look already.
    if let Pc::Interrupted(pc) = frame.pc
        && (image.is_some() || method == UnwindMethod::FramePointer)
        && let Some(slot) = unframed_return_slot(frame, pc, function.as_ref(), stack, code)?
    {
        let mut caller = FrameState::new(Pc::Return(Addr(stack.word(slot)?)));
        caller.set(Register::RBP, frame.slot(Register::RBP));
        return Ok(Some(caller.with(Register::RSP, slot.plus(8).0)));
    }

    let fp = Addr(frame.value(Register::RBP, stack)?);
    // In a leaf, a zero is more likely a variable of a function that keeps no frame pointer.
    if method == UnwindMethod::FramePointer && fp.0 == 0 && matches!(frame.pc, Pc::Return(_)) {
        return Ok(None);
    }
    let makes_no_frame = function.as_ref().is_some_and(|function| function.framed_from.is_none());
    if method == UnwindMethod::Auto && makes_no_frame {
        return Err(CutReason::NoRules);
    }
    check(frame, stack)?;
    let [saved_fp, return_address] = stack.words(fp)?;
    let return_address = Addr(return_address);
    if method == UnwindMethod::Auto && return_address.0 != 0 {
        let call = call_before(return_address, code);
        if call.is_none() && ReturnKind::of(return_address, code).is_none() {
            return Err(CutReason::BadFramePointer);
        }
        // Among code that has rules, a piece with neither rules nor a symbol may well leave rbp
        // to its caller. The frame is its own only if the call leads into it.
        if function.is_none()
            && let Some(MappedRules { rules, bias }) =
                image.filter(|image| !image.rules.eh_frame.is_empty())
            && !matches!(call, Some(Call::To(target))
                if target <= at && rules.eh_frame.gap_at(bias.remove(at)).contains(&bias.remove(target)))
        {
            return Err(CutReason::NoRules);
        }
    }
    let mut caller = FrameState::new(Pc::Return(return_address));
    caller.set(Register::RBP, Slot::Value(saved_fp));
    Ok(Some(caller.with(Register::RSP, fp.plus(16).0)))
}

/// Refuses an rbp that cannot point at a frame.
pub fn check(frame: &mut FrameState, stack: &impl Memory) -> Result<(), CutReason> {
    let fp = Addr(frame.value(Register::RBP, stack)?);
    let is_possible = fp.0.is_multiple_of(8) && fp >= frame.sp(stack)?;
    if is_possible { Ok(()) } else { Err(CutReason::BadFramePointer) }
}

/// Where the return address lies if the interrupted function has no frame at `pc`: before its
/// prologue, after its epilogue, or because it makes none. Following rbp would skip its caller.
fn unframed_return_slot(
    frame: &mut FrameState,
    pc: Addr,
    function: Option<&MappedFunction>,
    stack: &impl Memory,
    code: &impl Memory,
) -> Result<Option<Addr>, CutReason> {
    let sp = frame.sp(stack)?;
    let top = stack.word(sp)?;
    let mut next = [0; 3];
    let next = code.read(pc, &mut next).map(|()| next);
    let in_prologue =
        function.is_some_and(|function| function.framed_from.is_some_and(|from| pc < from));
    if in_prologue || next == Ok([0x48, 0x89, 0xe5]) {
        let pushed_rbp = top == frame.value(Register::RBP, stack)?;
        return Ok(Some(if pushed_rbp { sp.plus(8) } else { sp }));
    }
    let returning = matches!(next, Ok([0xc3, ..] | [0xf3, 0xc3, _]));
    let just_called = function.is_some_and(|function| function.range.start == pc);
    if returning || just_called {
        return Ok(Some(sp));
    }

    // The top word is the return address if it follows a call to this very function. Inside a
    // frame it could be left over from a deeper call, but then the frame's own word says so too.
    let leads_here = |return_address| match (call_before(Addr(return_address), code), function) {
        (Some(Call::To(target)), Some(function)) => target == function.range.start,
        (Some(Call::To(target)), None) => pc.above(target).is_some_and(|into| into < STUB_BYTES),
        _ => false,
    };
    if !leads_here(top) {
        return Ok(None);
    }
    let has_frame = function.is_some_and(|function| function.framed_from.is_some())
        && stack.word(Addr(frame.value(Register::RBP, stack)?).plus(8)).is_ok_and(leads_here);
    Ok((!has_frame).then_some(sp))
}

#[derive(Debug, PartialEq, Eq)]
enum Call {
    To(Addr),
    Indirect,
}

pub fn follows_call(return_address: Addr, code: &impl Memory) -> bool {
    call_before(return_address, code).is_some()
}

/// The call instruction that ends at `return_address`, if there is one.
fn call_before(return_address: Addr, code: &impl Memory) -> Option<Call> {
    let mut bytes = [0; 7];
    code.read(return_address.minus(7), &mut bytes).ok()?;
    if let [.., 0xe8, a, b, c, d] = bytes {
        return Some(Call::To(return_address.offset(i32::from_le_bytes([a, b, c, d]).into())));
    }
    (0..=5).any(|skip| is_indirect_call(&bytes[skip..])).then_some(Call::Indirect)
}

/// Whether `code` is exactly one `call r/m64` (opcode FF /2), without its prefixes.
fn is_indirect_call(code: &[u8]) -> bool {
    let [0xff, modrm, operand @ ..] = code else { return false };
    let (mode, opcode, base) = (modrm >> 6, modrm >> 3 & 7, modrm & 7);
    let has_sib = mode != 3 && base == 4;
    let base = if has_sib { operand.first().map_or(0, |sib| sib & 7) } else { base };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    opcode == 2 && operand.len() == usize::from(has_sib) + displacement
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::CopiedMemory;

    fn call(instruction: &[u8]) -> Option<Call> {
        let bytes = [&[0x90; 8], instruction].concat();
        let end = Addr(0x1000 + bytes.len() as u64);
        call_before(end, &CopiedMemory { start: Addr(0x1000), bytes: &bytes })
    }

    #[test]
    fn every_form_of_call_is_recognised() {
        assert_eq!(call(&[0xe8, 0xf3, 0xff, 0xff, 0xff]), Some(Call::To(Addr(0x1000))));
        let indirect: [&[u8]; 6] = [
            &[0xff, 0xd0],                   // call rax
            &[0x41, 0xff, 0xd4],             // call r12
            &[0xff, 0x50, 0x18],             // call [rax+0x18]
            &[0xff, 0x14, 0xc3],             // call [rbx+rax*8]
            &[0xff, 0x15, 1, 2, 3, 4],       // call [rip+...]
            &[0xff, 0x94, 0x24, 1, 2, 3, 4], // call [rsp+...]
        ];
        for instruction in indirect {
            assert_eq!(call(instruction), Some(Call::Indirect), "{instruction:x?}");
        }
        assert_eq!(call(&[0xff, 0xe0]), None, "jmp rax");
        assert_eq!(call(&[0xff, 0x50]), None, "half an instruction");
    }

    #[test]
    fn a_prologue_may_have_other_instructions_scheduled_into_it() {
        assert_eq!(frame_setup_len(&[0x55, 0x48, 0x89, 0xe5, 0x53]), Some(4));
        let endbr_and_xor = [0xf3, 0x0f, 0x1e, 0xfa, 0x55, 0x31, 0xc0, 0x48, 0x89, 0xe5];
        assert_eq!(frame_setup_len(&endbr_and_xor), Some(10));
        assert_eq!(frame_setup_len(&[0x55, 0x53, 0x48, 0x89, 0xfd]), None, "rbp holds an argument");
    }
}
