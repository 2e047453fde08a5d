//! The host's side of a sample: its registers, and its stack as the kernel copied it and as it is now.

use std::cell::Cell;
use std::ops::Range;

use super::record::UserState;
use crate::addr::{Addr, PAGE};
use crate::memory::{CopiedMemory, Memory, ReadError};
use crate::unwind::{FrameState, NativeFrame, Register};

/// After an AEX, the host's other registers hold synthetic values.
pub(super) fn host_frame(user: &UserState) -> FrameState {
    user.aex.map_or(user.frame, |aex| {
        FrameState::new(user.frame.pc)
            .with(Register::RSP, aex.host_sp)
            .with(Register::RBP, aex.host_bp)
    })
}

/// The parts of a stack to which a system call may write, one for each argument. A call such as `stat`
/// goes on after a tick, and fills in its caller's buffer before the thread is parked.
#[derive(Default)]
pub(super) struct ResultBuffers([Range<Addr>; 6]);

impl ResultBuffers {
    /// `frames` are the host's frames of a thread that is in the kernel. A buffer's length is unknown,
    /// but it ends before the return address of the frame that holds it.
    pub fn of(user: &UserState, frames: &[NativeFrame]) -> Self {
        // SYSCALL leaves its return address in rcx.
        if user.frame.known(Register::RCX) != Some(user.frame.pc.addr().0) {
            return Self::default();
        }
        let buffer = |argument| {
            let start = Addr(user.frame.known(argument)?);
            let holder = frames.windows(2).find(|pair| (pair[0].sp..pair[1].sp).contains(&start));
            Some(start..holder.filter(|_| start >= user.stack.start)?[1].sp.minus(8))
        };
        Self(Register::system_call_arguments().map(|argument| buffer(argument).unwrap_or_default()))
    }

    fn hold(&self, at: Addr) -> bool {
        self.0.iter().any(|buffer| buffer.contains(&at))
    }
}

/// Whether the stack is still as the kernel copied it, apart from the `results`.
pub(super) fn unchanged(copy: CopiedMemory, results: &ResultBuffers, memory: &impl Memory) -> bool {
    let mut buffer = [0; PAGE as usize];
    copy.bytes.chunks(buffer.len()).zip((0..).step_by(buffer.len())).all(|(then, offset)| {
        let (start, now) = (copy.start.plus(offset), &mut buffer[..then.len()]);
        let is_explained = |((now, then), index)| now == then || results.hold(start.plus(index));
        memory.read(start, now).is_ok()
            && (now == then || now.iter().zip(then).zip(0..).all(is_explained))
    })
}

/// A host stack: the kernel's copy of its top, and the live memory for the rest.
pub(super) struct HostStack<'a, M> {
    pub window: CopiedMemory<'a>,
    pub live: Option<&'a M>,
    /// Whether a copy for a worker goes on in the live memory. That read is mostly of no use,
    /// and if any thread is in a call such as `mmap`, it stops the reader until that thread's next turn.
    pub copies_live: bool,
    pub read_live: Cell<bool>,
}

impl<'a, M> HostStack<'a, M> {
    pub fn new(user: Option<&UserState<'a>>, live: Option<&'a M>) -> Self {
        Self {
            window: user.map_or(CopiedMemory { start: Addr(0), bytes: &[] }, |user| user.stack),
            live,
            copies_live: true,
            read_live: Cell::new(false),
        }
    }

    /// The kernel copies nothing of a stack that is just growing, and logs a warning if we read the
    /// page that it does not have yet.
    fn live_at(&self, at: Addr) -> Option<&'a M> {
        let is_new_page =
            self.window.bytes.is_empty() && at.page_start() == self.window.start.page_start();
        self.live.filter(|_| !is_new_page)
    }
}

impl<M: Memory> Memory for HostStack<'_, M> {
    #[inline(always)]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.window.read(at, into).or_else(|outside| {
            self.read_live.set(true);
            self.live_at(at).ok_or(outside)?.read(at, into)
        })
    }

    fn read_until_unreadable(&self, at: Addr, into: &mut [u8]) -> usize {
        let skip = at.above(self.window.start).unwrap_or(u64::MAX);
        let held = self.window.bytes.get(skip as usize..).unwrap_or_default();
        let len = held.len().min(into.len());
        into[..len].copy_from_slice(&held[..len]);
        match self.live_at(at) {
            Some(live) if self.copies_live && len < into.len() => {
                self.read_live.set(true);
                len + live.read_until_unreadable(at.plus(len as u64), &mut into[len..])
            }
            _ => len,
        }
    }
}
