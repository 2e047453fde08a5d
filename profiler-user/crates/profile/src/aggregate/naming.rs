//! What a piece of code is called. The summary, `top` and `report` all go by this.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::image::{FunctionToName, Identity, Image, MappedImage, distinct_names};
use sgxprof_core::interpreted::{InterpretedFrame, InterpretedFunction};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::sample::{Code, CodeLocation, Frame};
use sgxprof_core::unwind::RulesId;

use super::blame::StackFrame;
use super::libraries::CodeOrigin;

pub const UNKNOWN: &str = "[unknown]";
const HIDDEN: &str = "[native]";

/// Two builds of a program have equal functions. Names may hold any character.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    /// The demangled name, with what it takes to tell it from other functions of that name.
    pub name: Arc<str>,
    pub place: Place,
    /// The name of its file, without a folder. It is empty for a marker.
    pub image: Arc<str>,
    /// Whether it stands for a fact, as `[cut]` and `[ocall write]` do.
    pub is_marker: bool,
    /// Whether it is a function of a program in Python, Java or the like, and not its runtime's.
    pub is_application: bool,
    pub identity: Identity,
}

impl Function {
    pub fn new(identity: Identity, place: Place, image: Arc<str>) -> Self {
        let name = Arc::clone(&identity.name);
        Self { name, place, image, is_marker: false, is_application: false, identity }
    }

    /// Its file and first line tell it from namesakes. `diff` pairs functions without their lines.
    pub fn of_interpreted(frame: &InterpretedFrame) -> Self {
        let InterpretedFunction { language, name, file, first_line, is_application } =
            &*frame.function;
        let (name, file, line) = (Arc::clone(name), file.clone(), first_line.map(u32::from));
        let identity = Identity { name, file, line, ..Identity::default() };
        let place = place_of(&Frame::Interpreted(frame));
        let function = Self::new(identity, place, language.image_name().into());
        Self { is_application: *is_application, ..function }
    }

    /// It stands for a stack of which `--frames app` leaves nothing.
    pub(crate) fn of_hidden_frames(place: Place) -> Self {
        Self::without_image(HIDDEN, place)
    }

    /// Generated code that nothing has named.
    pub fn of_generated_code(place: Place) -> Self {
        Self::without_image(Marker::Jit.name(), place)
    }

    /// A marker, or [`UNKNOWN`] for an address that lies in no image.
    pub(crate) fn without_image(name: &str, place: Place) -> Self {
        Self { is_marker: name != UNKNOWN, ..Self::new(Identity::named(name), place, "".into()) }
    }

    /// Whether it tells what an event was, as `[ocall write]` and `[heap]` do.
    pub fn is_event_marker(&self) -> bool {
        let name = &*self.identity.name;
        self.is_marker && name != HIDDEN && Marker::ALL.iter().all(|marker| marker.name() != name)
    }

    pub(super) fn of_frame(frame: &Frame, place: Place) -> Self {
        match *frame {
            Frame::Native { at, code: Some(Code { image: Some(mapped), .. }) } => {
                let file = mapped.image.name.file_name().unwrap_or_default().to_string_lossy();
                let identity = identity_at(&mapped.image, &file, mapped.bias().remove(at));
                Self::new(identity, place, file.into())
            }
            Frame::Native { code: Some(code), .. } if is_generated(code) => {
                Self::of_generated_code(place)
            }
            Frame::Native { .. } => Self::without_image(UNKNOWN, place),
            Frame::Interpreted(frame) => Self { place, ..Self::of_interpreted(frame) },
            Frame::Marker(marker) => Self::without_image(marker.name(), place),
        }
    }

    /// The input of [`shown_names`], for a function of the recording with this index. A script's
    /// `main` needs no addition for the sake of its interpreter's.
    pub fn shown(&self, recording: usize) -> FunctionToName<'_, (Place, bool)> {
        let (Self { identity, image, .. }, place) = (self, (self.place, self.is_application));
        FunctionToName { name: &identity.name, place, image, recording, identity }
    }
}

impl StackFrame for &Function {
    fn is_application(self) -> bool {
        self.is_application
    }

    /// These are the names that [`identity_at`] and [`Function::of_frame`] make up.
    fn is_nameless(self) -> bool {
        let name = &*self.identity.name;
        let is_offset = name.strip_prefix(&*self.image).is_some_and(|rest| rest.starts_with("+0x"));
        !self.is_application && (is_offset || name == UNKNOWN || name == Marker::Jit.name())
    }

    fn is_marker(self) -> bool {
        self.is_marker
    }

    fn place(self) -> Place {
        self.place
    }

    fn image(&self) -> &str {
        &self.image
    }
}

/// Gives namesakes names of their own. A script's `parse` keeps its plain name beside that of a library,
/// of which a recording may or may not have a sample.
pub(crate) fn shown_names(all: &[FunctionToName<(Place, bool)>]) -> Vec<String> {
    let is_own = |at: &usize| {
        let FunctionToName { place: (_, is_application), identity, .. } = all[*at];
        is_application
            && CodeOrigin::of(&identity.name, identity.file.as_deref()) == CodeOrigin::Own
    };
    let (mut names, own) = (distinct_names(all), Vec::from_iter((0..all.len()).filter(is_own)));
    for (at, name) in own.iter().zip(distinct_names(&Vec::from_iter(own.iter().map(|at| all[*at]))))
    {
        names[*at] = name;
    }
    names
}

/// A file's name without its folders, and the line if it is known, as in `app.py:12`.
pub fn source_words(file: &str, line: Option<u32>) -> String {
    // The name of a package's first file alone would not say which package it is.
    let parts = if file.ends_with("/__init__.py") { 2 } else { 1 };
    let start = file.rmatch_indices('/').nth(parts - 1).map_or(0, |(at, _)| at + 1);
    // The name of a module of Node.js is no path.
    let start = if file.starts_with("node:") { 0 } else { start };
    let line = line.map(|line| format!(":{line}")).unwrap_or_default();
    format!("{}{line}", &file[start..])
}

/// A function without a symbol is called by its `file` and its start, as in `libz.so.1+0x31f0`.
pub(crate) fn identity_at(image: &Image, file: &str, at: ElfAddr) -> Identity {
    match (image.symbols.at(at), image.rules.function_at(at)) {
        (Some(symbol), _) => image.symbols.identity(symbol),
        (None, Some(function)) => Identity::named(&format!("{file}+{:#x}", function.start.0)),
        (None, None) => Identity::named(UNKNOWN),
    }
}

/// Tells functions apart without naming them, which is cheap enough for every sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum FunctionKey {
    /// An image, and the start of a function in it.
    Native(RulesId, ElfAddr),
    /// Code of an image that belongs to no known function.
    InImage(RulesId),
    /// A hash of the name. The target does not know the hash's key, so it cannot make two collide.
    Interpreted(u64),
    Marker(Marker),
    /// The kernel's symbols are read only at the end, so until then each address counts by itself.
    Kernel(Addr),
    Unknown,
    /// See [`Function::of_hidden_frames`].
    Hidden,
}

impl FunctionKey {
    #[inline]
    pub fn of(frame: &Frame) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        match *frame {
            Frame::Native { at, code: Some(Code { image: Some(mapped), .. }) } => {
                Self::in_image(mapped, at)
            }
            Frame::Native { code: Some(code), .. } if is_generated(code) => {
                Self::Marker(Marker::Jit)
            }
            Frame::Native { .. } => Self::Unknown,
            Frame::Interpreted(frame) => Self::Interpreted(HASHER.hash_one(&frame.function)),
            Frame::Marker(marker) => Self::Marker(marker),
        }
    }

    /// This must divide an image as [`identity_at`] does.
    #[inline]
    fn in_image(mapped: &MappedImage, at: Addr) -> Self {
        let (Image { symbols, rules, .. }, at) = (&*mapped.image, mapped.bias().remove(at));
        let by_rules = || Some(rules.function_at(at)?.start);
        let start = symbols.at(at).map(|symbol| symbol.start).or_else(by_rules);
        start.map_or(Self::InImage(rules.id), |start| Self::Native(rules.id, start))
    }
}

fn is_generated(code: &Code) -> bool {
    code.image.is_none() && code.location != CodeLocation::File
}

/// Whose code a frame is. The leaf's place is the sample's own.
pub(super) fn place_of(frame: &Frame) -> Place {
    match frame {
        Frame::Marker(marker) => marker.place(),
        Frame::Native { code: Some(Code { location: CodeLocation::Enclave, .. }), .. }
        | Frame::Interpreted(InterpretedFrame { in_enclave: true, .. }) => Place::Enclave,
        Frame::Native { .. } | Frame::Interpreted(_) => Place::Host,
    }
}
