//! Why a sample is not whole. The keys are part of the JSON summary.

use crate::enclave::StateError;
use crate::interpreter::MissingFrames;
use crate::sampler::{WhyUnconfirmed, WhyUnread};
use crate::unwind::CutReason;

/// The text begins with what has become of the sample: `cut`, `unconfirmed`, `not read` or `lost`.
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
        cause("production_enclave", "not read: the CPU lets nobody read a production enclave");
    pub const RULES_NOT_READY: Self =
        cause("rules_not_ready", "cut: sgxprof was still loading the image's unwind tables");
    pub const HOST_UNCONFIRMED: Self = cause(
        "host_stack_unconfirmed",
        "cut: the thread ran on before its outer host frames were read",
    );
    pub const IS_32_BIT: Self = cause("32_bit_process", "cut: 32-bit stacks are not unwound");
    pub const REMAPPED: Self =
        cause("code_replaced", "cut: other code had just been mapped at that address");

    pub const RING_FULL: Self = cause(
        "ring_full",
        "lost: sgxprof could not empty the kernel's sample buffer in time; lower -F",
    );
    pub const PROCESS_STUCK: Self =
        cause("process_stuck", "lost: a read of the target's files or memory did not return");
    pub const DISK_FULL: Self =
        cause("disk_full", "lost: the disk was full; free space, or use -o");
    pub const QUEUE_FULL: Self =
        cause("queue_full", "lost: sgxprof fell behind, on a slow disk or a slow image; lower -F");
}

impl From<WhyUnread> for Cause {
    fn from(why: WhyUnread) -> Self {
        match why {
            WhyUnread::NotAttached => {
                cause("not_attached", "not read: sgxprof had not opened the enclave's process yet")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::Late) => {
                cause("reader_late", "unconfirmed: the thread ran on before its stack was read")
            }
            WhyUnread::Unconfirmed(WhyUnconfirmed::Migrated) => cause(
                "thread_migrated",
                "unconfirmed: the thread moved to another CPU while its stack was read",
            ),
            WhyUnread::Unconfirmed(WhyUnconfirmed::SwitchedOut) => cause(
                "reader_interrupted",
                "unconfirmed: sgxprof was interrupted while it read the stack, and the thread ran on",
            ),
            WhyUnread::Unconfirmed(WhyUnconfirmed::Realtime) => cause(
                "realtime_thread",
                "unconfirmed: sgxprof cannot pause a real-time thread to read its stack",
            ),
            WhyUnread::Unconfirmed(WhyUnconfirmed::Elsewhere) => cause(
                "reader_elsewhere",
                "unconfirmed: sgxprof could not run on the thread's CPU, so the thread ran on",
            ),
            WhyUnread::State(StateError::Production) => Self::PRODUCTION,
            WhyUnread::State(StateError::Gone) => {
                cause("process_ended", "not read: the enclave's process ended first")
            }
            WhyUnread::State(StateError::Resumed) => cause(
                "thread_resumed",
                "unconfirmed: the thread was back in the enclave before its registers were read",
            ),
            WhyUnread::State(StateError::ReadLimit) => cause(
                "word_limit",
                "not read: sgxprof reached its limit of reads a second from one enclave; lower -F",
            ),
            WhyUnread::State(StateError::Paging) => cause(
                "epc_short",
                "not read: the enclave may be paging, and a read could have hung the machine",
            ),
            WhyUnread::State(StateError::NotFound) => cause(
                "state_not_found",
                "unconfirmed: the interrupted registers were not in the thread's save area (SSA)",
            ),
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
                cause("unknown_register", "cut: .eh_frame needs a register that was not saved")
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
                cause("copy_too_short", "cut: deeper than the part of the stack that was copied")
            }
        }
    }
}

impl From<MissingFrames> for Cause {
    fn from(missing: MissingFrames) -> Self {
        match missing {
            MissingFrames::NotReady => cause(
                "interpreter_not_ready",
                "not read: sgxprof had not found the interpreter yet, so its frames are missing",
            ),
            MissingFrames::Unconfirmed => cause(
                "interpreter_unconfirmed",
                "unconfirmed: the thread ran on before its interpreted frames were read",
            ),
            MissingFrames::Inconsistent => cause(
                "interpreter_inconsistent",
                "not read: the interpreter's frames were unreadable, or did not fit the stack",
            ),
            MissingFrames::Replaced => cause(
                "function_replaced",
                "unconfirmed: an interpreted function was freed before its name was confirmed",
            ),
            MissingFrames::TooDeep => CutReason::TooDeep.into(),
        }
    }
}
