//! Why a sample is not whole. The keys are part of the JSON summary.

use crate::enclave::StateError;
use crate::sampler::{WhyUnconfirmed, WhyUnread};
use crate::unwind::CutReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub key: &'static str,
    pub text: &'static str,
}

const fn cause(key: &'static str, text: &'static str) -> Cause {
    Cause { key, text }
}

impl Cause {
    pub const PRODUCTION: Self =
        cause("production_enclave", "in a production enclave, which cannot be read");
    pub const RULES_NOT_READY: Self = cause("rules_not_ready", "cut: the image was still loading");
    pub const HOST_UNCONFIRMED: Self = cause(
        "host_stack_unconfirmed",
        "cut: the thread ran on before its outer host frames were read",
    );
    pub const IS_32_BIT: Self = cause("32_bit_process", "cut: 32-bit stacks are not unwound");
    pub const REMAPPED: Self = cause("code_replaced", "cut: the code had just been replaced");

    pub const RING_FULL: Self = cause("ring_full", "lost: a reader could not run; lower -F");
    pub const PROCESS_STUCK: Self =
        cause("process_stuck", "lost: a read of the target's files or memory did not return");
    pub const DISK_FULL: Self =
        cause("disk_full", "lost: the disk was full; free space, or use -o");
    pub const QUEUE_FULL: Self =
        cause("queue_full", "lost: sgxprof fell behind, on a slow disk or a slow image; lower -F");
}

impl From<WhyUnread> for Cause {
    fn from(hidden: WhyUnread) -> Self {
        match hidden {
            WhyUnread::NotAttached => {
                cause("not_attached", "in an enclave whose process was not open yet")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::Late) => {
                cause("reader_late", "unconfirmed: the thread ran on before it was read")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::Migrated) => {
                cause("thread_migrated", "unconfirmed: the thread moved to another CPU")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::SwitchedOut) => cause(
                "reader_interrupted",
                "unconfirmed: the reader had to wait, and the thread ran",
            ),
            WhyUnread::Unconfirmed(WhyUnconfirmed::Realtime) => {
                cause("realtime_thread", "unconfirmed: a real-time thread cannot be held still")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::Elsewhere) => {
                cause("reader_elsewhere", "unconfirmed: the reader could not run on that CPU")
            }
            WhyUnread::State(StateError::Production) => Self::PRODUCTION,
            WhyUnread::State(StateError::Gone) => {
                cause("process_ended", "in an enclave whose process then ended")
            }
            WhyUnread::State(StateError::Resumed) => {
                cause("thread_resumed", "unconfirmed: the thread had resumed")
            }
            WhyUnread::State(StateError::ReadLimit) => {
                cause("word_limit", "not read: the enclave's limit of words a second was reached")
            }
            WhyUnread::State(StateError::Paging) => {
                cause("epc_short", "not read: the EPC was short, and there was no safe way")
            }
            WhyUnread::State(StateError::NotFound) => {
                cause("state_not_found", "unconfirmed: no SSA frame held the exit")
            }
        }
    }
}

impl From<CutReason> for Cause {
    fn from(cut: CutReason) -> Self {
        match cut {
            CutReason::TooDeep => cause("too_deep", "cut: deeper than 1,024 frames"),
            CutReason::NoRules => {
                cause("no_unwind_rules", "cut: code with neither .eh_frame nor a frame pointer")
            }
            CutReason::BadRules => {
                cause("bad_unwind_rules", "cut: damaged or unsupported .eh_frame")
            }
            CutReason::UnknownRegister => {
                cause("unknown_register", "cut: a rule needs a register that was not saved")
            }
            CutReason::BadFramePointer => {
                cause("bad_frame_pointer", "cut: rbp was not a frame pointer")
            }
            CutReason::BadReturnAddress => {
                cause("bad_return_address", "cut: a return address led to no code")
            }
            CutReason::Loop => cause("stack_loop", "cut: the stack led in a circle"),
            CutReason::UnreadableStack => {
                cause("unreadable_stack", "cut: the stack led to unreadable memory")
            }
            CutReason::CopyTooShort => {
                cause("copy_too_short", "cut: deeper than the copy of the stack")
            }
        }
    }
}
