//! The step from a function that may have overwritten its own frame record.

use super::frame::{FrameState, Pc, Register};
use super::{CutReason, MappedRules};
use crate::addr::Addr;
use crate::memory::Memory;

/// How many words below its record the copy may lie.
const MAX_WORDS: u64 = 16;

/// How far above the record the caller's may lie.
const MAX_CALLER_BYTES: u64 = 16 << 10;

/// Takes the record at rbp or else the nearest below it that leads to a function of the same image,
/// just above on the same stack. Where the compiler puts the copy is its own choice.
pub fn caller(
    frame: &mut FrameState,
    image: &MappedRules,
    stack: &impl Memory,
) -> Result<FrameState, CutReason> {
    let (sp, fp) = (frame.sp(stack)?, Addr(frame.value(Register::RBP, stack)?));
    for record in
        (0..=MAX_WORDS).map(|words| fp.minus(8 * words)).take_while(|record| *record >= sp)
    {
        let [saved_fp, pc] = stack.words(record)?.map(Addr);
        let stated = image.bias.remove(pc);
        if saved_fp.above(fp).is_some_and(|bytes| (16..MAX_CALLER_BYTES).contains(&bytes))
            && image.rules.function_at(stated).is_some_and(|function| function.start != stated)
        {
            let caller = FrameState::new(Pc::Return(pc)).with(Register::RBP, saved_fp.0);
            return Ok(caller.with(Register::RSP, fp.plus(16).0));
        }
    }
    Err(CutReason::BadReturnAddress)
}
