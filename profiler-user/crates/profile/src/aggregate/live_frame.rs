//! The frames of a live sample, the kernel's and the others alike.

use sgxprof_core::addr::Addr;
use sgxprof_core::image::Identity;
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Code, Frame, Sample};

use super::blame::StackFrame;
use super::kernel_names::KernelName;
use super::naming::{FunctionKey, place_of};
use super::{FrameDisplay, Function, ShownFrames, UNKNOWN};

const KERNEL: &str = "[kernel]";

#[derive(Clone, Copy)]
pub(super) enum LiveFrame<'a> {
    Kernel(Addr),
    User(&'a Frame<'a>, Place),
    /// See [`Function::of_hidden_frames`].
    Hidden(Place),
}

const GENERATED: &Frame = &Frame::Marker(Marker::Jit);

impl<'a> LiveFrame<'a> {
    /// All frames, from the leaf on. The leaf is in the sample's own place, and there always is one.
    pub fn all(sample: &Sample<'a>) -> impl Iterator<Item = Self> + Clone + use<'a> {
        let &Sample { kernel_frames, frames, place, .. } = sample;
        let frames = match (kernel_frames, frames) {
            ([], []) => &[Frame::Native { at: Addr(0), code: None }],
            _ => frames,
        };
        let user = frames.iter().enumerate().map(move |(depth, frame)| {
            let is_leaf = depth == 0 && kernel_frames.is_empty();
            let is_interpreted = matches!(frame, Frame::Interpreted(_));
            Self::User(frame, if is_leaf && !is_interpreted { place } else { place_of(frame) })
        });
        kernel_frames.iter().copied().map(Self::Kernel).chain(user)
    }

    /// The frames outside the kernel, from the innermost on.
    pub fn of_user(sample: &Sample<'a>) -> impl Iterator<Item = Self> + Clone + use<'a> {
        sample.frames.iter().map(|frame| Self::User(frame, place_of(frame)))
    }

    #[inline]
    pub fn shown(self, frames: ShownFrames) -> Option<Self> {
        match frames.display(self, self.interpreted().is_some_and(|frame| frame.is_inlined)) {
            FrameDisplay::Shown => Some(self),
            FrameDisplay::Hidden => None,
            FrameDisplay::Generated => Some(Self::User(GENERATED, self.place())),
        }
    }

    #[inline]
    pub fn key(self) -> (Place, FunctionKey) {
        match self {
            Self::Kernel(at) => (Place::Kernel, FunctionKey::Kernel(at)),
            Self::User(frame, place) => (place, FunctionKey::of(frame)),
            Self::Hidden(place) => (place, FunctionKey::Hidden),
        }
    }

    /// A function of the kernel gets its name later.
    pub fn function(self) -> Function {
        match self {
            Self::Kernel(_) => kernel_function(None),
            Self::User(frame, place) => Function::of_frame(frame, place),
            Self::Hidden(place) => Function::of_hidden_frames(place),
        }
    }

    pub fn interpreted(self) -> Option<&'a InterpretedFrame> {
        if let Self::User(Frame::Interpreted(frame), _) = self { Some(frame) } else { None }
    }

    pub fn is_cut(self) -> bool {
        matches!(self, Self::User(Frame::Marker(Marker::Cut), _))
    }
}

pub(super) fn kernel_function(name: Option<KernelName>) -> Function {
    let (name, module) = name.unwrap_or((UNKNOWN, None));
    Function::new(Identity::named(name), Place::Kernel, module.unwrap_or(KERNEL).into())
}

impl StackFrame for LiveFrame<'_> {
    #[inline]
    fn is_application(self) -> bool {
        self.interpreted().is_some_and(|frame| frame.function.is_application)
    }

    #[inline]
    fn is_nameless(self) -> bool {
        match self {
            Self::User(Frame::Native { at, code }, _) => {
                let mapped = code.and_then(|code| code.image.as_ref());
                mapped.is_none_or(|it| it.image.symbols.at(it.bias().remove(*at)).is_none())
            }
            Self::User(Frame::Marker(marker), _) => *marker == Marker::Jit,
            Self::User(Frame::Interpreted(_), _) | Self::Kernel(_) | Self::Hidden(_) => false,
        }
    }

    fn is_marker(self) -> bool {
        matches!(self, Self::User(Frame::Marker(_), _) | Self::Hidden(_))
    }

    fn place(self) -> Place {
        match self {
            Self::User(_, place) | Self::Hidden(place) => place,
            Self::Kernel(_) => Place::Kernel,
        }
    }

    fn image(&self) -> &str {
        match self {
            Self::Kernel(_) => KERNEL,
            Self::User(Frame::Native { code: Some(Code { image: Some(mapped), .. }), .. }, _) => {
                mapped.image.name.file_name().and_then(|name| name.to_str()).unwrap_or(UNKNOWN)
            }
            Self::User(Frame::Interpreted(frame), _) => frame.function.language.image_name(),
            Self::User(..) | Self::Hidden(_) => "",
        }
    }
}
