//! Replacements for the rules of hand-written assembly, where they are wrong or missing.

use super::Cut;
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
    /// The code handles an exception. The interrupted registers lie in the layout of an SSA's
    /// GPRSGX, `offset` bytes from `base`, or else from the CFA that its rules give.
    Handler { base: Option<Register>, offset: i32 },
}

impl Correction {
    pub(super) fn apply(self, stated: Option<Result<Rule, Cut>>) -> Result<Rule, Cut> {
        let stated = stated.unwrap_or(Err(Cut::NoRules));
        let rule = |cfa, return_address| {
            let mut registers = [Recovery::Undefined; Register::COUNT];
            registers[Register::RSP.index()] = Recovery::Same;
            Rule { cfa, return_address, registers, is_signal_frame: false }
        };
        match self {
            Self::Outermost => Ok(rule(Cfa::Offset(Register::RSP, 0), Recovery::Undefined)),
            Self::NoCaller => Err(Cut::NoRules),
            Self::Deeper(bytes) => {
                let mut stated = stated?;
                let Cfa::Offset(base, size) = stated.cfa else { return Err(Cut::BadRules) };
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
            Self::Handler { base, offset } => {
                let cfa = match base {
                    Some(base) => Cfa::Offset(base, 0),
                    None => stated?.cfa,
                };
                let mut handler = rule(cfa, Recovery::SavedAtOffset(offset + 136));
                for (register, word) in Register::in_ssa_order().zip(0..) {
                    handler.registers[register.index()] =
                        Recovery::SavedAtOffset(offset + 8 * word);
                }
                Ok(Rule { is_signal_frame: true, ..handler })
            }
        }
    }
}
