//! ENCLU, the instruction of user space and of enclaves.

mod dynamic;
mod keys;
mod transition;

pub use self::transition::Thread;
use super::Sgx;
use crate::arch::{AddressSpace, Exception, FxState, Registers};

const EREPORT: u32 = 0;
const EGETKEY: u32 = 1;
const EENTER: u32 = 2;
pub(super) const ERESUME: u32 = 3;
const EEXIT: u32 = 4;
const EACCEPT: u32 = 5;
const EMODPE: u32 = 6;
const EACCEPTCOPY: u32 = 7;
const EDECCSSA: u32 = 9;

/// What a CPU must do, besides taking the new registers, to finish an instruction.
#[derive(Debug, PartialEq, Eq)]
pub enum Completion {
    Plain,
    /// It entered or left an enclave, which takes time.
    Transition,
    /// A transition that loads this state too.
    Resume(Box<FxState>),
}

impl Sgx {
    /// Runs the leaf that eax names, on a CPU that is in an enclave if it has a `thread`.
    /// `registers.rip` has passed the instruction already.
    pub fn enclu(
        &mut self,
        thread: &mut Option<Thread>,
        registers: &mut Registers,
        space: &AddressSpace,
    ) -> Result<Completion, Exception> {
        match (registers.rax as u32, thread.as_mut()) {
            (EREPORT, Some(inside)) => {
                self.ereport(inside.enclave, registers, space)?;
                Ok(Completion::Plain)
            }
            (EGETKEY, Some(inside)) => {
                self.egetkey(inside.enclave, registers, space)?.report(registers);
                Ok(Completion::Plain)
            }
            (EENTER, None) => {
                *thread = Some(self.eenter(registers, space)?);
                Ok(Completion::Transition)
            }
            (ERESUME, None) => {
                let (resumed, state) = self.eresume(registers, space)?;
                *thread = Some(resumed);
                Ok(state.map_or(Completion::Transition, |state| Completion::Resume(state.into())))
            }
            (EEXIT, Some(inside)) => {
                self.eexit(inside, registers, space.memory)?;
                *thread = None;
                Ok(Completion::Transition)
            }
            (EACCEPT, Some(inside)) => {
                self.eaccept(inside.enclave, registers, space)?.report(registers);
                Ok(Completion::Plain)
            }
            (EMODPE, Some(inside)) => {
                self.emodpe(inside.enclave, registers, space)?;
                Ok(Completion::Plain)
            }
            (EACCEPTCOPY, Some(inside)) => {
                self.eacceptcopy(inside.enclave, registers, space)?.report(registers);
                Ok(Completion::Plain)
            }
            (EDECCSSA, Some(inside)) => {
                self.edeccssa(inside, space)?;
                Ok(Completion::Plain)
            }
            _ => Err(Exception::PROTECTION),
        }
    }
}
