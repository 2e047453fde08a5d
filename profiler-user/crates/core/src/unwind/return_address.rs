//! Tells a return address from other words, by the code around it. So stripped programs need nothing
//! more.

use super::correction::Correction;
use super::frame::{Pc, Register};
use super::frame_pointer::follows_call;
use super::rule::Rule;
use crate::addr::Addr;
use crate::memory::Memory;

const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// `mov rax, 15; syscall`. musl states no rules for it.
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
/// Where a thread can stand in it, the end included.
const SIGRETURN_STOPS: [u64; 3] = [0, 7, 9];
/// The kernel's `ucontext` has the registers at this offset.
const SIGCONTEXT_OFFSET: i32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnKind {
    AfterCall,
    /// A library has put it on a new stack, for the first function of a coroutine.
    CoroutineRoot,
    /// The kernel has put it there, for a signal's handler.
    Sigreturn,
}

impl ReturnKind {
    /// Returns `None` if nothing returns to `pc`.
    pub fn of(pc: Addr, code: &impl Memory) -> Option<Self> {
        // Whatever precedes the other kinds can look like a call.
        let mut bytes = [0; 16];
        code.read_until_unreadable(pc, &mut bytes);
        if bytes.starts_with(&SIGRETURN) {
            return Some(Self::Sigreturn);
        }
        let is_root = match bytes.strip_prefix(ENDBR64).unwrap_or(&bytes) {
            // glibc's `__start_context`: mov rsp, rbx; mov rdi, [rsp]; test rdi, rdi.
            [0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24, 0x48, 0x85, 0xff, ..] => true,
            // The end of Boost's `make_fcontext`: xor rdi, rdi; call _exit; hlt.
            [0x48, 0x31, 0xff, 0xe8, _, _, _, _, 0xf4, ..] => !follows_call(pc, code),
            _ => false,
        };
        match is_root {
            true => Some(Self::CoroutineRoot),
            false => follows_call(pc, code).then_some(Self::AfterCall),
        }
    }
}

/// The rule for the frame at `pc`, if that returns from a signal's handler.
pub fn sigreturn_rule(pc: Pc, code: &impl Memory) -> Option<Rule> {
    let stops = if matches!(pc, Pc::Return(_)) { &[0][..] } else { &SIGRETURN_STOPS };
    let is_into = |into: &u64| {
        let mut bytes = [0; _];
        code.read(pc.addr().minus(*into), &mut bytes).is_ok() && bytes == SIGRETURN
    };
    let context = Correction::Sigcontext { base: Register::RSP, offset: SIGCONTEXT_OFFSET };
    stops.iter().any(is_into).then(|| context.apply(None).ok())?
}
