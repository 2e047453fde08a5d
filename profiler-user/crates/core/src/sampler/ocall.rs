//! A host thread that serves an OCALL has a second stack: its caller's, which waits in the enclave.

use sgxprof_ebpf::counters::Kind;
use sgxprof_ebpf::thread::{State, ThreadState};

use super::{Boundary, Parking, Process, Sampler, WhyUnconfirmed, WhyUnread};
use crate::addr::Addr;
use crate::enclave::{StateError, Tcs};
use crate::memory::{Memory, ReadError};
use crate::place::{CallGraph, Place};
use crate::runtime::boundary::{HostFrame, SuspendedThread};
use crate::sampler::record::{RawSample, UserState};
use crate::unwind::{FrameSearch, Register};

/// Gramine gives each thread but the first a stack of 2 MiB on the host, and uses less than half.
const MAX_FROM_STACK_TOP: u64 = 1 << 20;

/// What is known of the enclave's side of an OCALL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ocall {
    /// The TCS's entry point, if the capture has the enclave's frames.
    pub entry: Result<Addr, WhyUnread>,
    pub splice: Splice,
}

/// Where the enclave's frames go among the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Splice {
    /// They go above all, since the handler has returned.
    Leaf,
    /// They go above the frame that the capture's search finds, or else below all.
    FoundOrRoot,
    /// Without that frame, the OCALL is some other thread's. Under a library OS, it is the frame of
    /// the loader's assembly in which the host's stack ends.
    Found,
    /// They go below all, and the thread has only just left them.
    Exit,
}

impl Sampler {
    /// The parts of a thread that is not in its enclave, but may be in an OCALL.
    pub(super) fn parts_outside<M: Memory>(
        &mut self,
        sample: &RawSample,
        at: ThreadState,
        user: &UserState,
        process: &Process<M>,
        parking: &mut impl Parking,
    ) {
        let unwinds = matches!(self.call_graph, CallGraph::Unwind(_));
        let has_ended = sample.is(Kind::Ocall);
        let is_certain = has_ended || at.is(State::InOcall);
        // The threads of a library OS are on the host for nothing but their enclave.
        let os = self.rooted_in_enclave(process);
        let listed = || os?.listed_tcs(sample.task, process.memory?);
        let tcs = if at.tcs == 0 { listed().unwrap_or_default() } else { Addr(at.tcs) };
        let is_likely = (at.is(State::Unknown) || os.is_some()) && tcs.0 != 0;
        if !(has_ended || (unwinds && (is_certain || is_likely))) {
            return self.host_part_alone(user, process, parking);
        }
        let certain = self.capture.parts.len();
        let suspended = match self.may_read_enclaves {
            true => suspended(tcs, is_certain || os.is_some(), process, parking),
            false => Err(WhyUnread::State(StateError::Paging)),
        };
        let search = match suspended.map(|suspended| suspended.entered_from) {
            _ if has_ended => None,
            Ok(HostFrame::None { stack_top })
                if is_certain || is_on_stack(sample, user, stack_top) =>
            {
                None
            }
            Ok(HostFrame::Holding(at)) => Some(FrameSearch::holding(at)),
            Ok(HostFrame::WithFramePointer(at)) => Some(FrameSearch::with_frame_pointer(at)),
            Err(_) if is_certain => {
                (process.runtime.is_none_or(|runtime| runtime.keeps_entry_frame()))
                    .then(|| FrameSearch::holding(Addr(at.host_sp)))
            }
            Err(why) if os.is_some() && why != WhyUnread::State(StateError::NotFound) => None,
            Err(_) | Ok(HostFrame::Gone | HostFrame::None { .. }) => {
                return self.host_part_alone(user, process, parking);
            }
        };
        self.capture.header.search = search;
        // A raw stack or a lone instruction leaves no room for a second one.
        if unwinds {
            self.host_part_alone(user, process, parking);
        }
        let after_host = self.capture.parts.len();
        let read = suspended.and_then(|suspended| self.caller_part(suspended, process, parking));
        // A failed read proves something only while the thread is parked.
        let entry = match parking.confirm() {
            Ok(()) if parking.since_the_tick() => self.confirmed(read),
            _ if read == Err(WhyUnread::NotAttached) => read,
            confirmed => {
                let why = confirmed.err().unwrap_or(WhyUnconfirmed::Late);
                Err(self.unconfirmed(why, tcs, &process.memory))
            }
        };
        if entry.is_err() {
            self.capture.header.label = None;
            self.capture.truncate(after_host);
            if after_host == certain {
                self.host_part_alone(user, process, parking);
            }
        }
        let splice = match search {
            _ if has_ended => Splice::Leaf,
            _ if self.capture.header.boundary == Boundary::Exiting => Splice::Exit,
            Some(_) if !is_certain => Splice::Found,
            // A new thread can have the TCS of one that is ending, and its stack's addresses too.
            None if !is_certain && os.is_some() && entry.is_ok() => Splice::Found,
            _ => Splice::FoundOrRoot,
        };
        self.capture.header.boundary = Boundary::InOcall(Ocall { entry, splice });
    }

    fn caller_part<M: Memory>(
        &mut self,
        suspended: SuspendedThread,
        process: &Process<M>,
        parking: &impl Parking,
    ) -> Result<Addr, WhyUnread> {
        let memory = process.memory.ok_or(WhyUnread::NotAttached)?;
        if !parking.since_the_tick() {
            return Err(WhyUnread::Unconfirmed(WhyUnconfirmed::SwitchedOut));
        }
        let label = process.label.zip(suspended.fs_base);
        self.capture.header.label =
            label.and_then(|(plan, fs_base)| plan.read(fs_base, suspended.entry, memory));
        // The search was for a frame of the host.
        let search = self.capture.header.search.take();
        let read = self.with_read_ahead(memory, suspended.entry, |sampler, stack| {
            sampler.part(Place::Enclave, suspended.frame, Some(suspended.entry), stack, process);
            sampler.read_program(Place::Enclave, process);
            sampler.read_interpreter(Place::Enclave, || suspended.fs_base, process);
            Ok(())
        });
        self.capture.header.search = search;
        read.map(|()| suspended.entry).map_err(WhyUnread::State)
    }
}

/// A thread that is ending has given its TCS back, and a new one may have it already.
fn is_on_stack(sample: &RawSample, user: &UserState, top: Addr) -> bool {
    let is_near = |sp: u64| sp.abs_diff(top.0) < MAX_FROM_STACK_TOP;
    sample.task.tid == sample.task.pid.main_thread()
        || user.frame.known(Register::RSP).is_some_and(is_near)
}

fn suspended<M: Memory>(
    tcs: Addr,
    is_expected: bool,
    process: &Process<M>,
    parking: &impl Parking,
) -> Result<SuspendedThread, WhyUnread> {
    let (memory, runtime) = process.memory.zip(process.runtime).ok_or(WhyUnread::NotAttached)?;
    if let Some(why) =
        parking.lost().or((!parking.since_the_tick()).then_some(WhyUnconfirmed::Late))
    {
        return Err(WhyUnread::Unconfirmed(why));
    }
    runtime.suspended(tcs, memory).ok_or_else(|| {
        WhyUnread::State(match is_expected.then(|| Tcs::read(tcs, memory)) {
            None | Some(Ok(_)) => StateError::NotFound,
            Some(Err(ReadError::Gone)) => StateError::Gone,
            Some(Err(_)) => StateError::Production,
        })
    })
}
