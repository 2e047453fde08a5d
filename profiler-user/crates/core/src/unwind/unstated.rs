//! The step out of code that states no rules. Nobody vouches for such a step, so it counts only if it
//! leads to a return address.

use std::ops::Range;

use super::derived::{Derived, ImageCode};
use super::frame::{FrameState, Pc, Register};
use super::return_address::{ReturnKind, sigreturn_rule};
use super::rule::Cfa;
use super::rules::{CodeLookup, CodeMap, MappedRules};
use super::{CutReason, UnwindMethod, Unwinder, WalkInput, frame_pointer, generated};
use crate::addr::{Addr, Bias, ElfAddr};
use crate::memory::Memory;

/// The lengths of `push rbp; mov rbp, rsp`, without and with an `endbr64`.
const PLAIN_PROLOGUE_BYTES: [u64; 2] = [4, 8];

/// An image's code as a process has it.
struct Loaded<'a, M>(&'a M, Bias);

impl<M: Memory> ImageCode for Loaded<'_, M> {
    fn read_code(&self, at: ElfAddr, into: &mut [u8]) -> Option<()> {
        self.0.read(self.1.apply(at), into).ok()
    }

    fn code_ranges(&self) -> Vec<Range<ElfAddr>> {
        Vec::new()
    }
}

impl Unwinder {
    /// Works out the rules that a frame at `pc` needs. Returns false if that is another unwinder's job.
    pub(super) fn prepare_unstated(
        &self,
        pc: Pc,
        MappedRules { rules, bias }: &MappedRules,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
    ) -> bool {
        let at = bias.remove(pc.for_lookup());
        // A function that begins by setting up a frame pointer has that at each of its calls.
        let has_frame_pointer = || {
            let function = rules.plain_function_at(at).filter(|_| matches!(pc, Pc::Return(_)));
            let prologue = function.and_then(|own| own.framed_from?.above(own.range.start));
            prologue.is_some_and(|len| PLAIN_PROLOGUE_BYTES.contains(&len))
        };
        if !matches!(rules.pieces.at(at), Derived::NotYet) || has_frame_pointer() {
            return true;
        }
        if self.derives {
            let code = target.map.image_code(pc.for_lookup());
            let code = code.unwrap_or_else(|| Box::new(Loaded(target.code, *bias)));
            rules.pieces.derive(at, &rules.eh_frame, &*code);
        }
        self.derives
    }

    /// Returns `None` at the root. `is_near_leaf` says that this frame or its callee was interrupted.
    pub(super) fn unstated_caller(
        &mut self,
        frame: &mut FrameState,
        image: Option<&MappedRules>,
        is_near_leaf: bool,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
    ) -> Result<Option<FrameState>, CutReason> {
        let WalkInput { stack, code, .. } = *target;
        if let Some(image) = image {
            return self.caller_in_image(frame, image, target).or_else(|cut| {
                let rule = sigreturn_rule(frame.pc, code).ok_or(cut)?;
                rule.caller(frame, &image.rules.eh_frame, stack)
            });
        }
        let is_return_address = |pc| self.is_return_address(pc, target);
        if is_near_leaf
            && let Some(caller) = generated::unframed_caller(frame, stack, code, is_return_address)
        {
            return caller.map(Some);
        }
        frame_pointer::caller(frame, UnwindMethod::Auto, None, stack, code)
    }

    fn caller_in_image(
        &mut self,
        frame: &mut FrameState,
        image: &MappedRules,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
    ) -> Result<Option<FrameState>, CutReason> {
        let WalkInput { stack, code, .. } = *target;
        let at = image.bias.remove(frame.pc.for_lookup());
        let derived = match image.rules.pieces.at(at) {
            Derived::Rules(derived) if !derived.is_empty() => Some(derived),
            _ => None,
        };
        let is_leaf = matches!(frame.pc, Pc::Interrupted(_));
        let Some(rule) = derived.and_then(|derived| derived.rule_at(at)) else {
            // Code that is understood elsewhere is in the midst of moving its stack here.
            if is_leaf && derived.is_some() {
                return Err(CutReason::NoRules);
            }
            let caller =
                frame_pointer::caller(frame, UnwindMethod::Auto, Some(image), stack, code)?;
            return match caller {
                Some(caller) if is_leaf && !self.is_return_address(caller.pc.addr(), target) => {
                    Err(CutReason::BadReturnAddress)
                }
                caller => Ok(caller),
            };
        };
        let has_frame_pointer = rule.cfa == Cfa::Offset(Register::RBP, 16);
        if has_frame_pointer {
            frame_pointer::check(frame, stack)?;
        }
        match rule.caller(frame, &image.rules.eh_frame, stack)? {
            Some(caller) if !self.is_return_address(caller.pc.addr(), target) => {
                Err(if has_frame_pointer { CutReason::BadFramePointer } else { CutReason::NoRules })
            }
            caller => Ok(caller),
        }
    }

    fn is_return_address(
        &mut self,
        pc: Addr,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
    ) -> bool {
        let at = pc.minus(1);
        match target.map.code_at(at) {
            CodeLookup::Image(image) => self.cache.at(at, image).return_kind(pc, target.code),
            CodeLookup::Bare | CodeLookup::NotReady => ReturnKind::of(pc, target.code),
            CodeLookup::Nothing => None,
        }
        .is_some()
    }
}
