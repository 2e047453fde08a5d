//! Follows one thread in and out of its enclave, and one TCS through its calls.

use crate::ERESUME;
use crate::convention::{Convention, Role};

numbered! {
    pub enum State {
        /// No probe has seen the thread. If it has a TCS, a tick found it there.
        Unknown = 0,
        Outside,
        Inside,
        InOcall,
        /// An exception's handler has left, and its AEX is counted. An ERESUME follows.
        Handled,
    }
}

numbered! {
    /// Why an AEX happened.
    pub enum Cause {
        Unknown = 0,
        Timer,
        Interrupt,
        PageFault,
        Exception,
        OurTimer,
    }
}

/// Where a thread is, relative to its enclave. Readers get this with each record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct ThreadState {
    pub tcs: u64,
    /// The host's rsp and rbp at the entry.
    pub host_sp: u64,
    pub host_bp: u64,
    pub state: u64,
}

impl ThreadState {
    #[inline(always)]
    pub const fn is(&self, state: State) -> bool {
        self.state == state as u64
    }
}

/// The registers at a probed instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbedRegisters {
    pub rax: u64,
    pub rbx: u64,
    pub rdi: u64,
    pub rsp: u64,
    pub rbp: u64,
}

/// What a thread has done at a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Nothing,
    /// The thread resumes from an AEX with this [`Cause`].
    Resumed(u32),
    /// The thread enters to handle an AEX with this [`Cause`].
    Handling(u32),
    Entered,
    LeftForOcall,
    Returned,
}

/// Follows one thread from probe to probe.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BoundaryTracker {
    pub at: ThreadState,
    /// The [`Cause`] of the AEX that the thread has yet to resume from.
    pub cause: u32,
    /// How many handlers have entered and not left.
    handlers: u32,
}

impl BoundaryTracker {
    #[inline(always)]
    pub fn step(
        &mut self,
        role: Role,
        hit: &ProbedRegisters,
        convention: &Convention,
    ) -> Transition {
        match role {
            Role::EnterOrResume if hit.rax == ERESUME => self.resume(hit),
            Role::Resume => self.resume(hit),
            Role::Enter | Role::EnterOrResume => self.enter(hit, convention),
            Role::Exit | Role::VdsoExit => self.exit(convention.returns.fits(hit.rdi), convention),
            Role::Return => self.exit(true, convention),
            Role::Ocall => self.exit(false, convention),
            Role::SwitchlessOcall | Role::SwitchlessEcall | Role::SwitchlessEnd => {
                Transition::Nothing
            }
        }
    }

    #[inline(always)]
    fn resume(&mut self, hit: &ProbedRegisters) -> Transition {
        let is_counted = self.at.is(State::Handled);
        let cause = self.go_inside(hit);
        if is_counted { Transition::Nothing } else { Transition::Resumed(cause) }
    }

    #[inline(always)]
    fn enter(&mut self, hit: &ProbedRegisters, convention: &Convention) -> Transition {
        let never_left = self.at.is(State::Inside) && self.at.tcs == hit.rbx;
        let cause = self.go_inside(hit);
        if !never_left {
            self.handlers = 0;
            return Transition::Entered;
        }
        self.handlers += u32::from(convention.handles.fits(hit.rdi));
        // An interrupt can come while the kernel deals with an exception, which itself has no trace.
        let keeps_cause = cause == Cause::PageFault as u32 || convention.signals.fits(hit.rdi);
        Transition::Handling(if keeps_cause { cause } else { Cause::Exception as u32 })
    }

    #[inline(always)]
    fn go_inside(&mut self, hit: &ProbedRegisters) -> u32 {
        let state = State::Inside as u64;
        self.at = ThreadState { tcs: hit.rbx, host_sp: hit.rsp, host_bp: hit.rbp, state };
        core::mem::take(&mut self.cause)
    }

    #[inline(always)]
    fn exit(&mut self, returns: bool, convention: &Convention) -> Transition {
        let (state, transition) = match (returns, self.handlers) {
            (true, 0) => (State::Outside, Transition::Returned),
            (true, _) => (State::Handled, Transition::Nothing),
            _ if convention.ocalls_change_thread != 0 => (State::Outside, Transition::LeftForOcall),
            _ => (State::InOcall, Transition::LeftForOcall),
        };
        self.handlers = self.handlers.saturating_sub(1);
        self.at.state = state as u64;
        transition
    }
}

/// The deepest nesting of calls whose outer ones are not forgotten.
const MAX_OPEN_CALLS: u64 = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Call {
    pub number: u64,
    pub began: u64,
    /// For an ECALL this is the time in its finished OCALLs. For an OCALL it is the host's rsp at the entry.
    pub detail: u64,
    /// This is twice the depth, plus one for an OCALL.
    place: u64,
}

/// The open calls of one TCS. ECALLs and OCALLs alternate, which mends a transition that was missed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Calls {
    depth: u64,
    open: [Call; MAX_OPEN_CALLS as usize],
}

impl Calls {
    #[inline(always)]
    pub fn innermost(&mut self, is_ocall: bool) -> Option<&mut Call> {
        let depth = self.depth;
        let call = &mut self.open[(depth % MAX_OPEN_CALLS) as usize];
        (depth > 0 && call.place == 2 * depth + u64::from(is_ocall)).then_some(call)
    }

    #[inline(always)]
    pub fn begin(&mut self, is_ocall: bool, number: u64, began: u64, detail: u64) {
        let depth = self.depth + u64::from(self.innermost(is_ocall).is_none());
        let place = 2 * depth + u64::from(is_ocall);
        self.depth = depth;
        self.open[(depth % MAX_OPEN_CALLS) as usize] = Call { number, began, detail, place };
    }

    #[inline(always)]
    pub fn end(&mut self, is_ocall: bool, now: u64) -> Option<Call> {
        let call = *self.innermost(is_ocall)?;
        self.depth -= 1;
        if is_ocall && let Some(ecall) = self.innermost(false) {
            ecall.detail += now.wrapping_sub(call.began);
        }
        Some(call)
    }

    /// Tells for each call that has not ended whether it is an OCALL.
    pub fn unfinished(&self) -> impl Iterator<Item = bool> {
        let is_open = |call: &&Call| (1..=self.depth).contains(&(call.place / 2));
        self.open.iter().filter(is_open).map(|call| call.place % 2 == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::convention::Match;

    const SDK: Convention = Convention {
        returns: Match::int(-1),
        handles: Match::int(-3),
        signals: Match::int(-32),
        ..Convention::UNKNOWN
    };
    const TIMER: u32 = Cause::Timer as u32;
    const EXCEPTION: u32 = Cause::Exception as u32;

    /// Each hit is a role, rdi, and the cause that was traced before it.
    fn steps<const N: usize>(hits: [(Role, i64, u32); N]) -> [Transition; N] {
        let mut thread = BoundaryTracker::default();
        hits.map(|(role, rdi, cause)| {
            thread.cause = cause;
            thread.step(
                role,
                &ProbedRegisters { rbx: 0x1000, rdi: rdi as u64, ..ProbedRegisters::default() },
                &SDK,
            )
        })
    }

    #[test]
    fn an_exception_is_one_exit_and_its_handler_is_no_call() {
        use {Role::*, Transition::*};
        let hits = [(Enter, 0, 0), (Enter, -3, TIMER), (Resume, 0, TIMER), (Exit, -1, 0)];
        let [a, b, c, d] = hits;
        assert_eq!(
            steps([a, b, c, d, (Resume, 0, 0), (Resume, 0, 0), (Exit, -1, 0)]),
            [Entered, Handling(EXCEPTION), Resumed(TIMER), Nothing, Nothing, Resumed(0), Returned]
        );
    }

    #[test]
    fn a_signal_keeps_its_cause_and_a_notification_needs_no_exit() {
        use {Role::*, Transition::*};
        assert_eq!(
            steps([(Resume, 0, 0), (Enter, -32, TIMER), (Enter, 6, 0), (Exit, -1, 0)]),
            [Resumed(0), Handling(TIMER), Handling(EXCEPTION), Returned]
        );
    }

    #[test]
    fn an_ecall_knows_the_time_of_its_own_ocalls() {
        let mut calls = Calls::default();
        assert_eq!(calls.end(true, 5), None);
        calls.begin(false, 1, 10, 0);
        calls.begin(true, 2, 20, 0);
        calls.begin(false, 3, 25, 0);
        assert!(calls.unfinished().eq([false, true, false]));
        assert_eq!(calls.end(true, 28), None);
        assert_eq!(calls.end(false, 30).map(|call| (call.number, call.detail)), Some((3, 0)));
        assert_eq!(calls.end(true, 50).map(|call| call.number), Some(2));
        assert_eq!(calls.end(false, 60).map(|call| (call.number, call.detail)), Some((1, 30)));
        assert_eq!(calls.unfinished().count(), 0);
    }

    #[test]
    fn calls_nested_too_deeply_are_forgotten_and_never_mistaken() {
        let mut calls = Calls::default();
        for depth in 0..20 {
            calls.begin(depth % 2 == 1, depth, 0, 0);
        }
        for depth in (0..20).rev() {
            let number = calls.end(depth % 2 == 1, 0).map(|call| call.number);
            assert_eq!(number, (depth >= 12).then_some(depth));
        }
    }
}
