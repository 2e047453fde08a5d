//! The definitions of one recording, once they have been read.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use itertools::Itertools;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::image::BuildId;
use sgxprof_core::interpreted::{InterpretedFrame, InterpretedFunction, Language};

use super::definition::{Definition, DefinitionReader};
use super::elf::{self, Symbol};
use super::is_names_id;
use super::slots::{FRAME_BYTES, addresses_of, language_at, slot_of};
use crate::perf_data::{GeneratedFile, MappingRecord};

/// The writer stays below half of this.
const MAX_DEFINITIONS: usize = 10_000_000;

#[derive(Debug, Default)]
pub struct StoredNames {
    reader: DefinitionReader,
    definitions: usize,
    languages: BTreeMap<Language, BuildId>,
    functions: BTreeMap<Addr, Arc<InterpretedFunction>>,
    frames: BTreeMap<Addr, InterpretedFrame>,
}

impl StoredNames {
    /// Takes note of the mapping, if it holds definitions.
    pub fn add(&mut self, mapping: &MappingRecord) -> Result<()> {
        for definition in self.reader.read(mapping) {
            self.define(definition);
        }
        ensure!(self.definitions <= MAX_DEFINITIONS, "it defines over {MAX_DEFINITIONS} frames");
        Ok(())
    }

    pub(super) fn define(&mut self, definition: Definition) {
        self.definitions += 1;
        match definition {
            Definition::Language { language, id } if is_names_id(&id) => {
                self.languages.entry(language).or_insert(id);
            }
            Definition::Language { .. } => {}
            Definition::Function { at, function } => {
                if let Some(language) = language_at(at) {
                    self.functions
                        .entry(at)
                        .or_insert_with(|| function.in_language(language).into());
                }
            }
            Definition::Frame { at, line, inlined: is_inlined, enclave: in_enclave } => {
                if let Some(function) = self.functions.get(&slot_of(at)).cloned() {
                    let frame = InterpretedFrame { function, line, is_inlined, in_enclave };
                    self.frames.entry(at).or_insert(frame);
                }
            }
        }
    }

    pub fn frame_at(&self, at: Addr) -> Option<&InterpretedFrame> {
        self.frames.get(&at)
    }

    /// The files from which perf takes the same names.
    pub fn files(&self) -> Vec<GeneratedFile> {
        let file = |(language, id): (&Language, &BuildId)| GeneratedFile {
            name: language.image_name().into(),
            id: id.clone(),
            bytes: self.elf_of(*language, id),
        };
        self.languages.iter().map(file).collect()
    }

    fn elf_of(&self, language: Language, id: &BuildId) -> Vec<u8> {
        let addresses = addresses_of(language);
        let in_file = |at: Addr| ElfAddr((at.0 - addresses.start.0) & !(FRAME_BYTES - 1));
        let by_slot = self.frames.range(addresses.clone()).chunk_by(|(at, _)| slot_of(**at));
        let symbols = by_slot.into_iter().map(|(slot, frames)| {
            let function = &*self.functions[&slot];
            let lines = Vec::from_iter(frames.map(|(at, frame)| (in_file(*at), frame.line)));
            let end = lines.last().map_or(in_file(slot), |(at, _)| at.plus(FRAME_BYTES));
            let (name, file) = (&*function.name, function.file.as_deref());
            Symbol { name, file, range: in_file(slot)..end, lines }
        });
        elf::with_lines(id, &Vec::from_iter(symbols))
    }
}
