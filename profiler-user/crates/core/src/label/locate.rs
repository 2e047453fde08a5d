//! Finds the image of an enclave that has the variable, and where its loader has put it.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::plan::{Guard, TlsStorage};
use super::{LabelLocation, LabelSpec, MissingLabel, glibc};
use crate::addr::Addr;
use crate::image::thread_local::{TlsModel, TlsRelocation, TlsVariable};
use crate::image::{Image, MappedImage, thread_local};
use crate::memory::Memory;
use crate::unwind::RulesId;

const REMEMBERED_IMAGES: usize = 4096;

/// This stage of musl's loader has to be exported, so it marks an image as musl.
const MUSL_SYMBOL: &str = "__dls3";

/// What one image's file says.
struct TlsFacts {
    variables: Vec<TlsVariable>,
    /// Whether any symbol has the name.
    has_name: bool,
    is_program: bool,
    is_glibc: bool,
    is_musl: bool,
    uses: OnceCell<Vec<TlsRelocation>>,
}

impl TlsFacts {
    fn of(image: &Image, name: &str) -> Self {
        Self {
            variables: thread_local::variables(image, name),
            has_name: image.symbol(name).is_some(),
            is_program: thread_local::is_program(image),
            is_glibc: image.symbol(glibc::LOADER_STATE).is_some(),
            is_musl: image.symbol(MUSL_SYMBOL).is_some(),
            uses: OnceCell::new(),
        }
    }
}

type ImageWithFacts<'a> = (&'a MappedImage, &'a TlsFacts);

pub struct LabelLocator {
    pub wanted: LabelSpec,
    facts: HashMap<RulesId, TlsFacts>,
}

impl LabelLocator {
    pub fn new(wanted: LabelSpec) -> Self {
        Self { wanted, facts: HashMap::new() }
    }

    /// `images` are those of the enclave with this entry point, each once.
    pub fn location(
        &mut self,
        entry: Addr,
        images: &[MappedImage],
        memory: &impl Memory,
    ) -> Result<LabelLocation, MissingLabel> {
        if self.facts.len() > REMEMBERED_IMAGES {
            self.facts.clear();
        }
        for MappedImage { image, .. } in images {
            let read = || TlsFacts::of(image, &self.wanted.symbol);
            self.facts.entry(image.rules.id).or_insert_with(read);
        }
        let known = images.iter().map(|placed| (placed, &self.facts[&placed.image.rules.id]));
        let known: Vec<ImageWithFacts> = known.collect();

        // A main image's variable hides those of libraries, as it does for the program itself.
        let is_main = |(placed, facts): &ImageWithFacts| facts.is_program || holds(placed, entry);
        let defining = known.iter().filter(|(_, facts)| !facts.variables.is_empty());
        let (in_main, in_libraries): (Vec<ImageWithFacts>, Vec<ImageWithFacts>) =
            defining.partition(|image| is_main(image));
        let (owner, variable) = match if in_main.is_empty() { &in_libraries[..] } else { &in_main }
        {
            [] if known.iter().any(|(_, facts)| facts.has_name) => {
                return Err(MissingLabel::NotThreadLocal);
            }
            [] => return Err(MissingLabel::NotFound),
            [(owner, facts)] if facts.variables.len() == 1 => (*owner, &facts.variables[0]),
            _ => return Err(MissingLabel::Ambiguous),
        };
        let kind = self.wanted.type_of(variable.size)?;

        let found = if !in_main.is_empty() {
            // Only one program can own the place below the FS base.
            let is_rival =
                |(placed, facts): &&ImageWithFacts| facts.is_program && !holds(placed, entry);
            let is_alone = known.iter().filter(is_rival).count() <= 1;
            let offset = thread_local::offset_in_main(&owner.image, variable).filter(|_| is_alone);
            offset.map(TlsStorage::Static).zip(guard(owner, memory))
        } else if let Some((libc, _)) = known.iter().find(|(_, facts)| facts.is_glibc) {
            glibc::storage(libc, owner, variable.offset, memory)
        } else {
            by_relocations(&known, owner, variable, memory).zip(guard(owner, memory))
        };
        let (storage, guard) = found.ok_or(MissingLabel::UnknownLayout)?;
        Ok(LabelLocation { guard, storage, kind, size: variable.size })
    }
}

fn holds(placed: &MappedImage, at: Addr) -> bool {
    placed.image.headers.code_at(placed.bias().remove(at)).is_some()
}

fn guard(placed: &MappedImage, memory: &impl Memory) -> Option<Guard> {
    let distinctive = placed.image.headers.distinctive_word();
    let at = distinctive.map_or(placed.start(), |at| placed.bias().apply(at));
    Some(Guard { at, word: memory.word(at).ok()? })
}

/// Goes by what the loader has written down for the code that uses the variable.
fn by_relocations(
    known: &[ImageWithFacts],
    owner: &MappedImage,
    variable: &TlsVariable,
    memory: &impl Memory,
) -> Option<TlsStorage> {
    let has_musl = known.iter().any(|(_, facts)| facts.is_musl);
    let by = |placed: &MappedImage, used: &TlsRelocation| {
        // How far the variable lies from what the relocation is about.
        let base = match &used.symbol {
            None if placed.start() == owner.start() => variable.offset,
            Some(name) if variable.is_global && *name == variable.name => 0,
            _ => return None,
        };
        let further = base.cast_signed().wrapping_sub(used.addend);
        let at = placed.bias().apply(used.at);
        let word =
            memory.word(if used.model == TlsModel::Descriptor { at.plus(8) } else { at }).ok()?;
        let module = match (used.model, word.cast_signed()) {
            (TlsModel::Offset | TlsModel::Descriptor, below @ ..=-1) => {
                return Some(TlsStorage::Static(below.wrapping_add(further)));
            }
            (TlsModel::Module, 1..) => word,
            (TlsModel::Descriptor, 1..) => memory.word(Addr(word)).ok()?,
            _ => return None,
        };
        has_musl.then_some(TlsStorage::Musl { module, offset: variable.offset })
    };
    let (own, others): (Vec<&ImageWithFacts>, Vec<_>) =
        known.iter().partition(|(placed, _)| placed.start() == owner.start());
    own.into_iter().chain(others).find_map(|(placed, facts)| {
        let uses = facts.uses.get_or_init(|| thread_local::uses(&placed.image).unwrap_or_default());
        uses.iter().find_map(|used| by(placed, used))
    })
}
