//! Replacements for the rules of hand-written assembly, where they are wrong or missing.

use super::CutReason;
use super::frame::Register;
use super::rule::{Cfa, Recovery, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Correction {
    /// The code begins a stack.
    Outermost,
    /// Its caller cannot be found, whatever its rules say.
    NoCaller,
    /// Its rules are right, but for this many more bytes of stack.
    Deeper(i32),
    /// An ordinary frame, whose CFA lies `size` bytes above `base`. The caller's rbp is in place,
    /// or else saved at this offset from the CFA. The other registers are lost.
    Plain { base: Register, size: i32, saved_rbp: Option<i32> },
    /// An ordinary frame, whose frame pointer is saved `offset` bytes above rsp. The caller's
    /// registers but rbp are lost.
    SavedFrame { offset: i32 },
    /// The code runs with the rsp of the code that it will resume, whose rip and rbp lie at these
    /// offsets from it. The other registers are lost.
    Resuming { rip: i32, rbp: i32 },
    /// The code handles an exception. The interrupted registers lie in the layout of an SSA's
    /// GPRSGX, `offset` bytes from `base`, or else from the CFA that its rules give.
    Handler { base: Option<Register>, offset: i32 },
    /// This is like [`Self::Handler`], but `offset` counts from its CFA rounded up to a multiple of
    /// `alignment`.
    AlignedHandler { alignment: u8, offset: i32 },
    /// The caller's registers lie in the layout of Linux's `sigcontext`, `offset` bytes from
    /// `base`.
    Sigcontext { base: Register, offset: i32 },
    /// The caller goes on at `pc` with `sp`, whose offsets count from rsp. Its other registers are
    /// in place.
    Intact { pc: Recovery, sp: Recovery },
    /// This is like [`Self::Handler`], but the layout is `low`, r8 to r15, and rip.
    Context { base: Option<Register>, offset: i32, low: [Register; 8] },
    /// The code was entered on another stack. Each pair is a register and an offset that lead to a
    /// word: the address of a record with the caller's rip at `pc_at`, and its rsp and rbp.
    Entered { record: (Register, i32), pc_at: i32, sp: (Register, i32), rbp: (Register, i32) },
    /// The code has the host's rsp and rbp, and its rip in this register. A real enclave's stack
    /// ends here.
    AtHost(Register),
    /// The function may overwrite the record that rbp points at, once it has a copy in its frame.
    /// Its caller lies in the same image, and has a frame pointer.
    CopiedRecord,
}

impl Correction {
    pub(super) fn apply(self, stated: Option<Result<Rule, CutReason>>) -> Result<Rule, CutReason> {
        let stated = stated.unwrap_or(Err(CutReason::NoRules));
        let rule = |cfa, return_address| {
            let mut registers = [Recovery::Undefined; Register::COUNT];
            registers[Register::RSP.index()] = Recovery::Same;
            Rule { cfa, return_address, registers, is_signal_frame: false }
        };
        match self {
            Self::Outermost => Ok(rule(Cfa::Offset(Register::RSP, 0), Recovery::Undefined)),
            Self::NoCaller => Err(CutReason::NoRules),
            Self::Deeper(bytes) => {
                let mut stated = stated?;
                let Cfa::Offset(base, size) = stated.cfa else { return Err(CutReason::BadRules) };
                stated.cfa = Cfa::Offset(base, size.wrapping_add(bytes));
                // What it has saved stays where it is.
                for recovery in &mut stated.registers {
                    if let Recovery::SavedAtOffset(offset) = recovery {
                        *offset = offset.wrapping_sub(bytes);
                    }
                }
                Ok(stated)
            }
            Self::Plain { base, size, saved_rbp } => {
                let mut plain = rule(Cfa::Offset(base, size), Recovery::SavedAtOffset(-8));
                plain.registers[Register::RBP.index()] =
                    saved_rbp.map_or(Recovery::Same, Recovery::SavedAtOffset);
                Ok(plain)
            }
            Self::SavedFrame { offset } => {
                let mut framed = rule(Cfa::SavedFrame(offset), Recovery::SavedAtOffset(-8));
                framed.registers[Register::RBP.index()] = Recovery::SavedAtOffset(-16);
                Ok(framed)
            }
            Self::Resuming { rip, rbp } => {
                let mut resuming =
                    rule(Cfa::Offset(Register::RSP, 0), Recovery::SavedAtOffset(rip));
                resuming.registers[Register::RBP.index()] = Recovery::SavedAtOffset(rbp);
                Ok(Rule { is_signal_frame: true, ..resuming })
            }
            Self::Handler { base, offset } => {
                let cfa = match base {
                    Some(base) => Cfa::Offset(base, 0),
                    None => stated?.cfa,
                };
                Ok(saved(cfa, offset, Register::in_ssa_order(), 136))
            }
            Self::AlignedHandler { alignment, offset } => {
                let Cfa::Offset(base, size) = stated?.cfa else { return Err(CutReason::BadRules) };
                let cfa = Cfa::RoundedUp(base, size, alignment);
                Ok(saved(cfa, offset, Register::in_ssa_order(), 136))
            }
            Self::Sigcontext { base, offset } => {
                Ok(saved(Cfa::Offset(base, 0), offset, Register::in_sigcontext_order(), 128))
            }
            Self::Intact { pc, sp } => {
                let mut registers = [Recovery::Same; Register::COUNT];
                registers[Register::RSP.index()] = sp;
                let cfa = Cfa::Offset(Register::RSP, 0);
                Ok(Rule { cfa, return_address: pc, registers, is_signal_frame: true })
            }
            Self::Context { base, offset, low } => {
                let cfa =
                    base.map_or(stated.map(|rule| rule.cfa), |base| Ok(Cfa::Offset(base, 0)))?;
                Ok(saved(cfa, offset, low.into_iter().chain(Register::numbered()), 128))
            }
            Self::Entered { record, pc_at, sp, rbp } => {
                let cfa = Cfa::Record(record.0, record.1);
                let mut entered = rule(cfa, Recovery::SavedAtOffset(pc_at));
                entered.registers[Register::RSP.index()] = Recovery::SavedNear(sp.0, sp.1);
                entered.registers[Register::RBP.index()] = Recovery::SavedNear(rbp.0, rbp.1);
                Ok(entered)
            }
            Self::AtHost(pc) => {
                let mut at_host = rule(Cfa::Host, Recovery::InRegister(pc));
                at_host.registers[Register::RBP.index()] = Recovery::Same;
                Ok(at_host)
            }
            Self::CopiedRecord => stated.map(|stated| match stated.cfa {
                Cfa::Offset(Register::RBP, 16) => Rule { cfa: Cfa::CopiedRecord, ..stated },
                _ => stated,
            }),
        }
    }
}

/// The rule for a record at `offset` from the CFA, with the registers in `order` and rip `rip_at`
/// bytes into it.
fn saved(cfa: Cfa, offset: i32, order: impl Iterator<Item = Register>, rip_at: i32) -> Rule {
    let mut registers = [Recovery::Undefined; Register::COUNT];
    for (register, word) in order.zip(0..) {
        registers[register.index()] = Recovery::SavedAtOffset(offset + 8 * word);
    }
    let return_address = Recovery::SavedAtOffset(offset + rip_at);
    Rule { cfa, return_address, registers, is_signal_frame: true }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::Addr;
    use crate::memory::fake::FakeMemory;
    use crate::unwind::{EhFrame, FrameState, Pc};

    /// The caller's pc, rsp and rbx. rsp is 0x1000, and each word of the stack holds its address.
    fn caller(correction: Correction) -> (Pc, u64, u64) {
        let mut stack = FakeMemory::default();
        stack.put_words(Addr(0x1000), &Vec::from_iter((0x1000..0x1200).step_by(8)));
        let stated = Correction::Plain { base: Register::RSP, size: 24, saved_rbp: None };
        let rule = correction.apply(Some(stated.apply(None))).unwrap();
        let mut frame = FrameState::new(Pc::Interrupted(Addr(1)))
            .with(Register::RSP, 0x1000)
            .with(Register::RBX, 7);
        let mut caller = rule.caller(&mut frame, &EhFrame::default(), &stack).unwrap().unwrap();
        let [sp, rbx] =
            [Register::RSP, Register::RBX].map(|register| caller.value(register, &stack).unwrap());
        (caller.pc, sp, rbx)
    }

    #[test]
    fn a_sigcontext_has_the_layout_of_linux() {
        let at = |register: libc::c_int| 0x1028 + 8 * register as u64;
        assert_eq!(
            caller(Correction::Sigcontext { base: Register::RSP, offset: 40 }),
            (Pc::Interrupted(Addr(at(libc::REG_RIP))), at(libc::REG_RSP), at(libc::REG_RBX))
        );
    }

    #[test]
    fn an_aligned_context_lies_above_the_cfa() {
        assert_eq!(
            caller(Correction::AlignedHandler { alignment: 64, offset: -16 }),
            (Pc::Interrupted(Addr(0x1030 + 136)), 0x1030 + 32, 0x1030 + 24)
        );
    }

    #[test]
    fn an_intact_caller_keeps_its_registers() {
        let (pc, sp) = (Recovery::SavedAtOffset(8), Recovery::IsOffset(16));
        assert_eq!(
            caller(Correction::Intact { pc, sp }),
            (Pc::Interrupted(Addr(0x1008)), 0x1010, 7)
        );
    }
}
