//! Builds stacks a frame at a time. An image's symbols and DWARF name the frames at an address.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::image::{Identity, Image, is_rust};
use sgxprof_core::place::Place;
use sgxprof_os::image_file;

use super::code::{CodeAddress, RecordedCode};
use super::dwarf::{Declaration, Dwarf, Scope};
use super::images::{ImageId, Images};
use super::space::Region;
use super::{Frame, FrameId, Function, ReadOptions, SourceLine, StackId, Stacks};
use crate::aggregate::{UNKNOWN, identity_at};
use crate::debug_info::PartSearch;

const OVERWRITTEN: &str = "its file was overwritten meanwhile; run this again";

pub(super) type ImageDwarfs = FxHashMap<ImageId, Result<Option<Dwarf>>>;

#[derive(Default)]
pub struct FrameNamer {
    pub stacks: Stacks,
    reads_dwarf: bool,
    keeps_code: bool,
    dwarfs: ImageDwarfs,
    /// The frames at each address that has been named, from the outermost on.
    named: FxHashMap<(ImageId, Place, Option<ElfAddr>), Box<[FrameId]>>,
    markers: HashMap<(String, Place), FrameId>,
}

impl FrameNamer {
    pub fn new(options: &ReadOptions) -> Self {
        Self { reads_dwarf: !options.no_inline, keeps_code: options.keeps_code, ..Self::default() }
    }

    /// Returns the stacks, and their code if that was asked for.
    pub fn finish(self, images: Images) -> (Stacks, Option<RecordedCode>) {
        let Self { mut stacks, keeps_code, dwarfs, named, .. } = self;
        let later = images.later_builds();
        let mut builds = FxHashMap::default();
        for ((image, ..), frames) in named.iter().filter(|_| !later.is_empty()) {
            let build = later.get(image).copied().unwrap_or(0);
            for frame in frames {
                let first = builds.entry(stacks[*frame].function).or_insert(build);
                *first = build.min(*first);
            }
        }
        stacks.seal(|function| builds.get(&function).copied().unwrap_or(0));
        let code = keeps_code.then(|| {
            let mut addresses = FxHashMap::default();
            for ((image, _, at), frames) in named {
                let Some(at) = at else { continue };
                addresses.extend(frames.iter().map(|frame| (*frame, CodeAddress { image, at })));
            }
            RecordedCode { images, dwarfs, addresses }
        });
        (stacks, code)
    }

    /// Puts the frames at an address on top of a stack.
    pub fn push(&mut self, stack: StackId, region: &Region, at: Addr, images: &Images) -> StackId {
        let found = region.placed(images).map(|mapped| (&*mapped.image, mapped.bias().remove(at)));
        let (stacks, &Region { image: id, place, .. }) = (&mut self.stacks, region);
        let frames = self.named.entry((id, place, found.map(|(_, at)| at))).or_insert_with(|| {
            let file: Arc<str> = images.name(id).into();
            let functions = found.map(|(image, at)| {
                let search = images.part_search(id);
                let search = search.as_ref();
                let read = || if self.reads_dwarf { read_dwarf(image, search) } else { Ok(None) };
                let dwarf = self.dwarfs.entry(id).or_insert_with(read);
                let dwarf = dwarf.as_mut().ok().and_then(Option::as_mut);
                functions_at(image, &file, dwarf.map(|dwarf| (dwarf, search)), at)
            });
            let functions = functions.unwrap_or_else(|| vec![(Identity::named(UNKNOWN), None)]);
            let frame = |(depth, (identity, source))| {
                let function = stacks.function(Function::new(identity, place, Arc::clone(&file)));
                let frame = Frame { function, source, is_inlined: depth > 0 };
                if self.keeps_code { stacks.distinct_frame(frame) } else { stacks.frame(frame) }
            };
            functions.into_iter().rev().enumerate().map(frame).collect()
        });
        frames.iter().fold(stack, |callers, frame| stacks.push(callers, *frame))
    }

    /// Puts a frame that has no image on top of a stack.
    pub fn push_marker(&mut self, stack: StackId, name: &str, place: Place) -> StackId {
        let frame = *self.markers.entry((name.into(), place)).or_insert_with(|| {
            let function = self.stacks.function(Function::without_image(name, place));
            self.stacks.frame(Frame { function, source: None, is_inlined: false })
        });
        self.stacks.push(stack, frame)
    }

    /// Why images lack lines and inlined functions that their files have.
    pub fn notes(&self, images: &Images) -> BTreeSet<String> {
        let notes = |(id, dwarf): (&ImageId, &Result<Option<Dwarf>>)| {
            let name = images.name(*id);
            let why = match dwarf {
                Ok(Some(dwarf)) if dwarf.has_changed() => OVERWRITTEN.into(),
                Ok(Some(dwarf)) => return dwarf.notes(name).collect(),
                Ok(None) => return Vec::from_iter(images.note_on_link(*id)),
                Err(error) if error.to_string() == OVERWRITTEN => OVERWRITTEN.into(),
                Err(error) => format!("{error:#}. Rebuild or reinstall it, and record again"),
            };
            vec![format!("The DWARF of {name} cannot be read: {why}.")]
        };
        self.dwarfs.iter().filter(|_| self.reads_dwarf).flat_map(notes).collect()
    }
}

fn read_dwarf(image: &Image, search: Option<&PartSearch>) -> Result<Option<Dwarf>> {
    let file = image.dwarf_file().and_then(image_file::on_disk);
    let dwarf = file.map_or(Ok(None), |file| Dwarf::read(file, search));
    ensure!(image.is_unchanged(), OVERWRITTEN);
    dwarf
}

/// Returns the functions from the innermost on, each with the line that the address has in it. There is always one.
pub(super) fn functions_at(
    image: &Image,
    file: &str,
    dwarf: Option<(&mut Dwarf, Option<&PartSearch>)>,
    at: ElfAddr,
) -> Vec<(Identity, Option<SourceLine>)> {
    let (symbol, by_rules) = (image.symbols.at(at), image.rules.function_at(at));
    let bounds =
        Vec::from_iter(symbol.map(|symbol| symbol.range()).into_iter().chain(by_rules.clone()));
    let mut scopes =
        dwarf.map(|(dwarf, search)| dwarf.scopes(at, &bounds, search)).unwrap_or_default();
    let Scope { function, source } = scopes.pop().unwrap_or_default();
    let mut outermost = identity_at(image, file, at);
    match (symbol, &function) {
        (Some(_), Some(declaration)) => add_definition(&mut outermost, declaration),
        (None, Some(declaration)) => outermost = declared(declaration).unwrap_or(outermost),
        (_, None) => {}
    }
    let inlined = scopes.into_iter().map(|Scope { function, source }| {
        (function.as_ref().and_then(declared).unwrap_or_else(|| Identity::named(UNKNOWN)), source)
    });
    inlined.chain([(outermost, source)]).collect()
}

fn declared(declaration: &Declaration) -> Option<Identity> {
    let mangled = declaration.linkage_name.as_deref().map(Identity::of_symbol);
    let mut identity = mangled.or_else(|| declaration.name.as_deref().map(Identity::named))?;
    add_definition(&mut identity, declaration);
    Some(identity)
}

/// Only a function whose name may not be its own needs to be known by where it is defined. In Rust a
/// name has its whole path, and is shared only by the closures of one function.
fn add_definition(identity: &mut Identity, declaration: &Declaration) {
    let is_unique = match declaration.linkage_name.as_deref().is_some_and(is_rust) {
        true => !identity.name.contains("{{closure}}"),
        false => declaration.is_external,
    };
    match &declaration.source {
        _ if is_unique => identity.file = None,
        Some(SourceLine { file, line }) => {
            (identity.file, identity.line) = (Some(Arc::clone(file)), Some(*line));
        }
        None => {}
    }
}
