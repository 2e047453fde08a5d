//! ELF images: their rules and names, and which file an enclave's code came from.

mod elf;
mod loaded;
mod store;
mod symbols;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
pub use elf::{BuildId, Extent, Headers, Source};
pub use loaded::InMemory;
pub use store::{Store, open_regular};
pub use symbols::Symbols;

use crate::addr::{Addr, Bias, ElfAddr, FileOffset};
use crate::unwind::{EhFrame, Loaded, PROLOGUE_BYTES, PlainFunction, Rules, frame_setup_len};

pub const VDSO: &str = "[vdso]";

/// What perf can be pointed at to get an image's names.
#[derive(Debug)]
pub enum Content {
    File(File),
    /// An image that no file holds, such as the vDSO.
    Generated(Vec<u8>),
    /// An image that is only in an enclave's memory. It gives stacks but no names.
    Missing,
}

impl Content {
    pub fn source(&self) -> Option<&dyn Source> {
        match self {
            Self::File(file) => Some(file),
            Self::Generated(bytes) => Some(bytes),
            Self::Missing => None,
        }
    }
}

#[derive(Debug)]
pub struct Image {
    /// A file's path, or else a name in square brackets.
    pub name: PathBuf,
    pub content: Content,
    pub headers: Headers,
    pub build_id: Option<BuildId>,
    pub symbols: Symbols,
    pub rules: Arc<Rules>,
}

impl Image {
    /// Fails only if the headers are unusable. A damaged table costs just what it holds.
    pub fn from_content(name: PathBuf, content: Content) -> Result<Self> {
        let source = content.source().ok_or_else(|| anyhow::anyhow!("it has no content"))?;
        let headers = Headers::read(source)?;
        let sections = headers.sections(source).unwrap_or_default();
        let eh_frame = sections.named(".eh_frame").or_else(|| headers.eh_frame(source));
        let eh_frame = read_eh_frame(source, &headers, eh_frame);
        let symbols = Symbols::read(source, &sections, headers.ctx, &eh_frame).unwrap_or_default();
        let plain = plain_functions(source, &headers, &symbols, &eh_frame);
        let mut rules = Rules::new(eh_frame, plain, headers.entry());
        rules.is_vdso = name == Path::new(VDSO);
        let rules = Arc::new(rules);
        Ok(Self { name, build_id: headers.build_id(source), content, headers, symbols, rules })
    }

    /// The bytes that the image places at `address`.
    pub fn read(&self, address: ElfAddr, into: &mut [u8]) -> Option<()> {
        let extent = self.headers.loaded_from(address).filter(|it| it.len >= into.len() as u64)?;
        self.content.source()?.read_at(extent.offset, into).ok()
    }

    /// The bias of an executable mapping of the file, from `offset` at `start`.
    pub fn bias_of_mapping(&self, start: Addr, offset: FileOffset) -> Option<Bias> {
        let covers = |code: &Extent| {
            (code.offset.page_start()..code.offset.plus(code.len)).contains(&offset)
        };
        let code = self.headers.code().find(covers)?;
        Some(Bias::between(code.address, start.plus(code.offset.0).minus(offset.0)))
    }
}

fn read_eh_frame(source: &dyn Source, headers: &Headers, extent: Option<Extent>) -> EhFrame {
    let read =
        |extent: Extent| Some(EhFrame::new(extent.read(source).ok()?.into(), extent.address));
    extent.filter(|_| headers.ctx.is_big()).and_then(read).unwrap_or_default()
}

fn plain_functions(
    source: &dyn Source,
    headers: &Headers,
    symbols: &Symbols,
    eh_frame: &EhFrame,
) -> Vec<PlainFunction> {
    let framed_from = |start: ElfAddr, end: ElfAddr| {
        let len = end.above(start)?.min(PROLOGUE_BYTES as u64);
        let prologue = source.bytes(headers.loaded_from(start)?.offset, len).ok()?;
        Some(start.plus(frame_setup_len(&prologue)?))
    };
    symbols
        .iter()
        .map(|symbol| symbol.range())
        .filter(|range| eh_frame.function_at(range.start).is_none())
        .map(|range| PlainFunction { framed_from: framed_from(range.start, range.end), range })
        .collect()
}

/// An image at its place in a process.
#[derive(Clone, Debug)]
pub struct Placed {
    pub image: Arc<Image>,
    pub loaded: Loaded,
}

impl Placed {
    pub fn new(image: Arc<Image>, bias: Bias) -> Self {
        Self { loaded: Loaded { rules: Arc::clone(&image.rules), bias }, image }
    }

    pub fn bias(&self) -> Bias {
        self.loaded.bias
    }
}
