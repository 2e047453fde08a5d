//! Mends the resume flag in interrupt frames.
//!
//! Hardware pushes RF as it stands, and QEMU sets it for every interrupt. A breakpoint on the
//! interrupted instruction would then be skipped. Interrupts gather on the instruction after a
//! transition, which is just where a profiler puts the breakpoints that count transitions.

use super::frame::Frame;
use crate::arch::{AddressSpace, Fields, Linear, Privilege, flags};

/// RF is set only between an IRETQ that loads it and the end of the next instruction.
#[derive(Default)]
pub struct ResumeFlag {
    set_at: Option<u64>,
}

impl ResumeFlag {
    pub fn before_iretq(&mut self, kernel: &AddressSpace, rsp: Linear) {
        let frame = kernel.read::<24>(rsp).ok();
        let (rip, rflags) = frame.map_or((0, 0), |frame| (frame.u64(0), frame.u64(16)));
        self.set_at = (rflags & flags::RESUME != 0).then_some(rip);
    }

    /// Corrects the frame that an interrupt has just pushed at `rsp`.
    pub fn after_interrupt(&mut self, kernel: &AddressSpace, rsp: Linear) {
        let (frame, _) = Frame::read(kernel, rsp);
        if self.set_at.take() != Some(frame.rip) && frame.privilege() == Privilege::User {
            frame.set_rflags(kernel, frame.rflags & !flags::RESUME);
        }
    }
}
