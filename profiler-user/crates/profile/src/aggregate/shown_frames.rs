//! `--frames`: which frames of an interpreted program's stacks are shown.

use std::str::FromStr;

use sgxprof_core::interpreted::Language;

use super::blame::StackFrame;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShownFrames {
    #[default]
    Mixed,
    App,
    Native,
}

/// What becomes of one frame.
pub(crate) enum FrameDisplay {
    Shown,
    Hidden,
    /// It shows as `[jit]`, since no native frame would be left to hold its time.
    Generated,
}

impl ShownFrames {
    /// Markers stay among the application's frames, so that a cut stack never passes for a whole one.
    pub(crate) fn display(self, frame: impl StackFrame, is_inlined: bool) -> FrameDisplay {
        match (self, frame.is_application()) {
            (Self::Mixed, _) | (Self::App, true) | (Self::Native, false) => FrameDisplay::Shown,
            (Self::App, false) if frame.is_marker() && !frame.is_nameless() => FrameDisplay::Shown,
            (Self::Native, true)
                if !is_inlined && frame.image() != Language::Python.image_name() =>
            {
                FrameDisplay::Generated
            }
            (Self::App, false) | (Self::Native, true) => FrameDisplay::Hidden,
        }
    }
}

impl FromStr for ShownFrames {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "mixed" => Ok(Self::Mixed),
            "app" => Ok(Self::App),
            "native" => Ok(Self::Native),
            _ => Err("give mixed, app or native"),
        }
    }
}
