//! Where an image's symbols and debug information come from, if not from its own tables.

use anyhow::Result;

use super::code_sample::CodeSample;
use super::{
    BuildId, DebugLink, FileVersion, GoTable, Headers, ImageFile, Sections, Source, Symbols,
    mini_debug,
};
use crate::unwind::EhFrame;

/// The largest `.debug_frame`. It is unpacked while samples wait, and stays in memory.
const MAX_DEBUG_FRAME_BYTES: u64 = 256 << 20;

/// An image's own bytes, with their headers.
pub(super) type OwnFile<'a> = (&'a dyn Source, &'a Headers, &'a Sections);

/// What a file says about the separate file that has its symbols or its DWARF.
pub struct DebugFileQuery<'a> {
    pub build_id: Option<&'a BuildId>,
    pub link: Option<DebugLink>,
    pub(super) own: OwnFile<'a>,
}

impl DebugFileQuery<'_> {
    /// Whether `file` has the same sections of code as the image's own. If those have content, it
    /// must be the same too.
    pub fn fits(&self, file: &dyn Source, headers: &Headers, sections: &Sections) -> bool {
        let (source, own_headers, own) = self.own;
        (own.headers.is_empty() || own.code().eq(sections.code()))
            && (sections.named(".text").is_none()
                || CodeSample::of(source, own_headers).matches(file, headers))
    }

    pub fn lacks_symbols(&self) -> bool {
        !self.own.2.has_symbols()
    }

    pub fn has_mini_debug_info(&self) -> bool {
        self.own.2.named(mini_debug::SECTION).is_some()
    }

    /// Whether a file with these sections has something that the image's own lacks.
    pub fn gains_from(&self, sections: &Sections) -> bool {
        let own = self.own.2;
        (self.lacks_symbols() && sections.has_symbols())
            || (!own.has_dwarf() && sections.has_dwarf())
            || (own.debug(".debug_frame").is_none() && sections.debug(".debug_frame").is_some())
    }
}

/// A debug file that has been found or made.
pub(super) struct DebugFile {
    pub file: Box<dyn ImageFile>,
    /// It is from before the file was read.
    pub version: Option<FileVersion>,
    pub sections: Sections,
}

impl DebugFile {
    pub fn new(file: Box<dyn ImageFile>) -> Option<Self> {
        let version = file.version().ok();
        let sections = Headers::read(&*file).ok()?.sections(&*file).ok()?;
        Some(Self { file, version, sections })
    }

    pub fn symbols(&self, eh_frame: &EhFrame) -> Option<Symbols> {
        let symbols = self.sections.has_symbols().then(|| Symbols::read(&*self.file, eh_frame));
        symbols?.ok().filter(|symbols| !symbols.is_empty())
    }

    pub fn has_more_than_symbols(&self) -> bool {
        self.sections.has_dwarf() || self.sections.debug(".debug_frame").is_some()
    }

    /// Makes one from the names that a stripped file keeps elsewhere: in Go's table of functions, or
    /// in MiniDebugInfo.
    pub fn made_from(
        own: OwnFile,
        build_id: Option<&BuildId>,
        exported: &Symbols,
    ) -> Result<Option<Self>> {
        let (source, headers, sections) = own;
        // The same program must always give the same file. Its copy gets the right id.
        let id = build_id.cloned().unwrap_or_else(|| BuildId::derived(&[]));
        let of_go =
            GoTable::read(source, headers).and_then(|go| go.names_file(&id, headers, exported));
        let mini = || Some(mini_debug::debug_file(sections.named(mini_debug::SECTION)?, own));
        Ok(of_go.map(Ok).or_else(mini).transpose()?.and_then(|file| Self::new(Box::new(file))))
    }
}

/// The content of `.debug_frame`, from the image's own file or else from its debug file.
pub(super) fn debug_frame(own: OwnFile, separate: Option<&DebugFile>) -> Result<Option<Vec<u8>>> {
    let (source, headers, sections) = own;
    // Go's entries say nothing of rbp or of its switches of stacks. Its table of functions does.
    if !headers.ctx.is_big()
        || sections.named(".gopclntab").or(sections.named(".go.buildinfo")).is_some()
    {
        return Ok(None);
    }
    let separate = separate.map(|debug| (&*debug.file as &dyn Source, &debug.sections));
    let mut files = [(source, sections)].into_iter().chain(separate);
    let read = |(file, sections): (&dyn Source, &Sections)| {
        Some(sections.debug(".debug_frame")?.read(file, MAX_DEBUG_FRAME_BYTES))
    };
    files.find_map(read).transpose()
}
