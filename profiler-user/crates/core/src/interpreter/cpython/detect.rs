//! Recognises CPython and its version. All of that is in its file, so the process need not have
//! started it yet.

use std::sync::Arc;

use super::code::CodeReader;
use super::evaluator::Evaluator;
use super::functions::Functions;
use super::layout::{FrameKind, Layout, MINOR_VERSIONS, TYPE_BASIC_SIZE};
use super::threads::Threads;
use super::{CPython, Reader};
use crate::addr::ElfAddr;
use crate::image::{Image, MappedImage};
use crate::interpreter::{Candidate, Detection};
use crate::text::printable;

/// The first word of `_PyRuntime` from 3.13. The version and a flag for free threading follow.
const DEBUG_COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");

/// Before 3.11 no variable has the version, but each one added functions to the API.
const NEW_FUNCTIONS: [(&str, u8); 3] =
    [("Py_NewRef", 10), ("PyCMethod_New", 9), ("PyConfig_Read", 8)];

/// The release level of a candidate for a release, after which no layout changes.
const RELEASE_CANDIDATE: u8 = 0xc;

/// The most of a file without symbols that is searched for its version.
const MAX_SEARCHED_BYTES: u64 = 64 << 20;

pub fn detect(&Candidate { image: mapped, in_enclave, .. }: &Candidate) -> Detection {
    let image = &*mapped.image;
    let runtime = runtime(image);
    if runtime.is_none() && image.symbol("PyEval_EvalFrameEx").is_none() {
        return Detection::Other;
    }
    match runtime.ok_or_else(too_old).and_then(|runtime| reader(mapped, runtime)) {
        Ok(reader) => {
            let (reader, functions) = (Arc::new(reader), Functions::new(mapped));
            Detection::Found(Box::new(CPython { reader, functions, in_enclave }))
        }
        Err(what) => Detection::Unsupported(format!(
            "{} is {what}, so only its native frames are shown. sgxprof reads Python frames from \
             the releases of CPython 3.{} to 3.{} that have a GIL.",
            printable(&image.name.to_string_lossy()),
            MINOR_VERSIONS.start(),
            MINOR_VERSIONS.end(),
        )),
    }
}

fn too_old() -> String {
    format!("a Python before 3.{}", MINOR_VERSIONS.start())
}

/// From 3.10 `_PyRuntime` has a section to itself, which even a static program keeps when it is
/// stripped.
fn runtime(image: &Image) -> Option<ElfAddr> {
    let by_section = || {
        let source = image.content.source().filter(|_| image.is_stripped)?;
        Some(image.headers.sections(source).ok()?.named(".PyRuntime")?.address)
    };
    image.symbol("_PyRuntime").map(|symbol| symbol.start).or_else(by_section)
}

pub(super) fn word_in_file(image: &Image, at: ElfAddr) -> Option<u64> {
    let mut bytes = [0; 8];
    image.read(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
}

/// The error says what the image is instead.
fn reader(mapped: &MappedImage, runtime: ElfAddr) -> Result<Reader, String> {
    let image = &*mapped.image;
    let stated = |offset| word_in_file(image, runtime.plus(offset));
    let has_debug_offsets = stated(0) == Some(DEBUG_COOKIE);
    let version = match has_debug_offsets {
        true => stated(8),
        false => image.symbol("Py_Version").and_then(|symbol| word_in_file(image, symbol.start)),
    };
    let minor = match version.map(u64::to_le_bytes) {
        Some([level, _, minor, 3, ..]) if level >> 4 >= RELEASE_CANDIDATE => minor,
        Some([_, _, minor, major, ..]) => {
            return Err(format!("an early build of CPython {major}.{minor}"));
        }
        None => minor_version_without_variable(image).ok_or_else(too_old)?,
    };
    if !MINOR_VERSIONS.contains(&minor) {
        return Err(format!("CPython 3.{minor}"));
    }
    if has_debug_offsets && stated(16) != Some(0) {
        return Err(format!("a free-threaded build of CPython 3.{minor}"));
    }

    let unusual = || format!("an unusual build of CPython 3.{minor}");
    let layout = match minor {
        ..=12 => Layout::of(minor),
        _ => Layout::of(minor).with_debug_offsets(minor, stated).ok_or_else(unusual)?,
    };
    // A build that traces references has larger objects, and so do some forks.
    let code_size = (image.symbol("PyCode_Type"))
        .and_then(|code_type| word_in_file(image, code_type.start.plus(TYPE_BASIC_SIZE)));
    if code_size.is_some_and(|size| size != layout.code.size) {
        return Err(unusual());
    }
    let evaluator = Evaluator::find(mapped);
    if layout.frame.kind == FrameKind::Object && !evaluator.is_exact {
        return Err(format!("a static CPython 3.{minor} without symbols"));
    }
    let threads = Threads::new(mapped.bias().apply(runtime));
    Ok(Reader { layout, evaluator, threads, code: CodeReader::default() })
}

fn minor_version_without_variable(image: &Image) -> Option<u8> {
    let by_function = NEW_FUNCTIONS.iter().find(|(name, _)| image.symbol(name).is_some());
    by_function.map(|(_, minor)| *minor).or_else(|| {
        // This is the tag of its compiled files, as in `os.cpython-311.pyc`.
        const TAG: &[u8] = b"cpython-3";
        let source = image.content.source()?;
        let segments = image.headers.segments().map(|it| it.extent.first(MAX_SEARCHED_BYTES));
        segments.take(4).filter_map(|segment| segment.read(source).ok()).find_map(|bytes| {
            memchr::memmem::find_iter(&bytes, TAG).find_map(|at| {
                let digits = bytes[at + TAG.len()..].split(|byte| *byte == 0).next()?;
                str::from_utf8(digits).ok()?.parse().ok()
            })
        })
    })
}
