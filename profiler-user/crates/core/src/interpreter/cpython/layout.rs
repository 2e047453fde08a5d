//! Where each version keeps the fields that we read. The offsets are those of its headers, for
//! x86-64 builds with the GIL.

use std::ops::RangeInclusive;

pub const MINOR_VERSIONS: RangeInclusive<u8> = 8..=15;

/// Every object has its type here.
pub const OBJECT_TYPE: u64 = 8;
/// The number of items in a `bytes` object, and of characters in a string.
pub const OBJECT_SIZE: u64 = 16;
pub const BYTES_DATA: u64 = 32;
/// A type's `tp_basicsize`.
pub const TYPE_BASIC_SIZE: u64 = 32;
/// A thread state's `next`.
pub const NEXT_THREAD: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub lists: ThreadLists,
    /// A thread state's `thread_id`, which is the thread's FS base with both glibc and musl.
    pub thread_id: u64,
    /// A thread state's pointer to its innermost frame, or to its innermost `_PyCFrame`.
    pub innermost: u64,
    pub frame: FrameLayout,
    pub code: CodeLayout,
    /// Where the text of an ASCII string begins, and that of any other.
    pub text: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadLists {
    /// In `_PyRuntime`.
    pub first_interpreter: u64,
    /// These two are in an interpreter's state.
    pub next_interpreter: u64,
    pub first_thread: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct FrameLayout {
    pub kind: FrameKind,
    pub code: u64,
    pub caller: u64,
    pub instruction: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// Up to 3.10 a frame is an object, and its instruction is a 32-bit index.
    Object,
    /// In 3.11 each native frame has a `_PyCFrame`, which points to its innermost Python frame and
    /// to the `_PyCFrame` before.
    UnderCFrame,
    /// From 3.12 each native frame puts an *entry frame* of its own into the chain.
    WithEntryFrames {
        /// The byte that is 3 or more in an entry frame.
        owner: u64,
        /// In 3.12 the thread state leads to its frames through a `_PyCFrame`.
        has_cframe: bool,
        /// From 3.15 the chain ends with a frame that runs nothing.
        has_base_frame: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct CodeLayout {
    /// The size of a code object without its instructions. From 3.11, those begin there.
    pub size: u64,
    pub first_line: u64,
    /// The pointers to the file, the name, from 3.11 the qualified name, and the line table lie
    /// side by side.
    pub file: u64,
    pub has_qualified_name: bool,
    /// `co_version`, which from 3.12 numbers the code objects as they are made.
    pub version: Option<u64>,
    pub lines: LineFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineFormat {
    /// `co_lnotab`, up to 3.9.
    Lnotab,
    /// `co_linetable` of 3.10.
    Ranges,
    /// `co_linetable` from 3.11.
    Locations,
}

impl Layout {
    /// From 3.13, the lists' offsets must be replaced by those that the build states.
    pub fn of(minor: u8) -> Self {
        let (first_interpreter, first_thread) = match minor {
            ..=10 => (32, 8),
            11 => (40, 16),
            _ => (40, 72),
        };
        let (thread_id, innermost) = match minor {
            ..=10 => (176, 24),
            11 => (152, 56),
            12 => (136, 56),
            13 | 14 => (152, 72),
            _ => (176, 72),
        };
        let with_entry_frames = FrameKind::WithEntryFrames {
            owner: if minor < 14 { 70 } else { 74 },
            has_cframe: minor == 12,
            has_base_frame: minor >= 15,
        };
        let (kind, code, caller, instruction) = match minor {
            ..=9 => (FrameKind::Object, 32, 24, 104),
            10 => (FrameKind::Object, 32, 24, 96),
            11 => (FrameKind::UnderCFrame, 32, 48, 56),
            _ => (with_entry_frames, 0, 8, 56),
        };
        let (size, first_line, file, lines) = match minor {
            ..=9 => (176, 40, 104, LineFormat::Lnotab),
            10 => (176, 40, 104, LineFormat::Ranges),
            11 => (184, 72, 112, LineFormat::Locations),
            12 => (192, 68, 112, LineFormat::Locations),
            13 => (200, 68, 112, LineFormat::Locations),
            _ => (208, 68, 112, LineFormat::Locations),
        };
        let (has_qualified_name, version) = (minor >= 11, (minor >= 12).then_some(92));
        Self {
            lists: ThreadLists { first_interpreter, next_interpreter: 0, first_thread },
            thread_id,
            innermost,
            frame: FrameLayout { kind, code, caller, instruction },
            code: CodeLayout { size, first_line, file, has_qualified_name, version, lines },
            text: if minor < 12 { [48, 72] } else { [40, 56] },
        }
    }

    /// Takes the lists' offsets from the `_Py_DebugOffsets` with which `_PyRuntime` begins from
    /// 3.13. `stated` reads a word of that. It fails if the build disagrees with us on any other.
    pub fn with_debug_offsets(
        self,
        minor: u8,
        stated: impl Fn(u64) -> Option<u64>,
    ) -> Option<Self> {
        let Self { frame, code, .. } = self;
        let FrameKind::WithEntryFrames { owner, .. } = frame.kind else { return None };
        let [of_threads, thread_id, of_frames, of_code, instructions] = match minor {
            13 => [168, 192, 232, 280, 344],
            14 => [192, 216, 256, 320, 384],
            _ => [192, 240, 320, 384, 448],
        };
        let expected = [
            (of_threads, NEXT_THREAD),
            (of_threads + 16, self.innermost),
            (thread_id, self.thread_id),
            (of_frames, frame.caller),
            (of_frames + 8, frame.code),
            (of_frames + 16, frame.instruction),
            (of_frames + 32, owner),
            (of_code, code.file),
            (instructions, code.size),
        ];
        let lists = ThreadLists {
            first_interpreter: stated(40)?,
            next_interpreter: stated(64)?,
            first_thread: stated(72)?,
        };
        let agrees = expected.into_iter().all(|(at, offset)| stated(at) == Some(offset));
        agrees.then_some(Self { lists, ..self })
    }
}
