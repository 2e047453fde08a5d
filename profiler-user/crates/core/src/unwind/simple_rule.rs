//! The rule of nearly every frame, in a form that takes a few instructions to apply.

use super::frame::{FrameState, NativeFrame, Pc, Register, Slot};
use super::rule::{Cfa, Recovery, Rule};
use crate::addr::Addr;
use crate::memory::Memory;

/// The calling convention has six registers for a function to keep.
const MAX_SAVED: usize = 6;

/// The CFA lies at an offset from a register, and all that is saved at an offset from the CFA.
#[derive(Clone, Copy, Debug)]
pub struct SimpleRule {
    base: Register,
    cfa: i32,
    return_address: i32,
    /// A bit for each register that the caller no longer has.
    lost: u16,
    saved_len: u8,
    saved: [(Register, i16); MAX_SAVED],
}

impl SimpleRule {
    pub fn of(rule: &Rule) -> Option<Self> {
        let (Cfa::Offset(base, cfa), Recovery::SavedAtOffset(return_address), false) =
            (rule.cfa, rule.return_address, rule.is_signal_frame)
        else {
            return None;
        };
        let mut simple =
            Self { base, cfa, return_address, lost: 0, saved_len: 0, saved: [(base, 0); _] };
        for (register, recovery) in Register::all().zip(rule.registers) {
            match recovery {
                Recovery::Same => {}
                _ if register == Register::RSP => return None,
                Recovery::Undefined => simple.lost |= 1 << register.index(),
                Recovery::SavedAtOffset(offset) => {
                    *simple.saved.get_mut(usize::from(simple.saved_len))? =
                        (register, offset.try_into().ok()?);
                    simple.saved_len += 1;
                }
                _ => return None,
            }
        }
        Some(simple)
    }

    /// Turns `frame` into its caller, and returns what it was. If anything is amiss, it leaves that
    /// to the full rule.
    #[inline]
    pub fn step(&self, frame: &mut FrameState, stack: &impl Memory) -> Option<NativeFrame> {
        let passed = NativeFrame { pc: frame.pc, sp: frame.sp(stack).ok()? };
        let base = match self.base {
            Register::RSP => passed.sp,
            other => Addr(frame.value(other, stack).ok()?),
        };
        let cfa = base.offset(self.cfa.into());
        if cfa <= passed.sp {
            return None;
        }
        let pc = stack.word(cfa.offset(self.return_address.into())).ok().filter(|pc| *pc != 0)?;
        frame.pc = Pc::Return(Addr(pc));
        frame.forget(self.lost);
        frame.set(Register::RSP, Slot::Value(cfa.0));
        for (register, offset) in &self.saved[..self.saved_len.into()] {
            frame.set(*register, Slot::SavedAt(cfa.offset((*offset).into())));
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::fake::FakeMemory;
    use crate::unwind::EhFrame;

    #[test]
    fn it_finds_the_same_caller_as_the_full_rule() {
        let (mut random, mut stack) = (fastrand::Rng::with_seed(8), FakeMemory::default());
        stack.put_words(Addr(0x1000), &[(); 512].map(|()| 0x1000 + 8 * random.u64(..600)));
        let stepped = (0..5000).filter(|_| {
            let any = |random: &mut fastrand::Rng| Register::from_dwarf(random.u16(..16)).unwrap();
            let registers = [(); _].map(|()| match random.u8(..100) {
                0 => Recovery::InRegister(any(&mut random)),
                1..20 => Recovery::SavedAtOffset(8 * random.i32(-9..2)),
                20..30 => Recovery::Undefined,
                _ => Recovery::Same,
            });
            let cfa = Cfa::Offset(any(&mut random), 8 * random.i32(-2..40));
            let rule = Rule {
                cfa,
                return_address: Recovery::SavedAtOffset(-8),
                registers,
                is_signal_frame: false,
            };
            let mut frame = FrameState::new(Pc::Interrupted(Addr(1)));
            for register in Register::all() {
                let at = 0x1000 + 8 * random.u64(..600);
                frame.set(
                    register,
                    [Slot::Unknown, Slot::Value(at), Slot::SavedAt(Addr(at))][random.usize(..3)],
                );
            }
            let mut simple = frame;
            let Some(_) = SimpleRule::of(&rule).and_then(|form| form.step(&mut simple, &stack))
            else {
                return false;
            };
            let full = rule.caller(&mut frame, &EhFrame::default(), &stack).unwrap().unwrap();
            assert_eq!(simple.pc, full.pc);
            assert!(
                Register::all().all(|register| simple.slot(register).read(&stack)
                    == full.slot(register).read(&stack))
            );
            true
        });
        assert!(stepped.count() > 300);
    }
}
