//! The definitions of one recording, once they have been read.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::generated_code::NamedCode;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::BuildId;
use sgxprof_core::interpreted::{InterpretedFrame, InterpretedFunction, Language};
use sgxprof_core::sample::ProgramId;

use super::definition::{Definition, DefinitionReader};
use super::elf::{self, Symbol};
use super::generated::{self, BLOCK_BYTES};
use super::slots::{FRAME_BYTES, addresses_of, language_at, slot_of};
use super::{USER_SPACE_END, is_names_id};
use crate::perf_data::{GeneratedFile, MappingRecord};

/// The frames of interpreters stay below a third of this.
const MAX_DEFINITIONS: usize = 10_000_000;

#[derive(Debug, Default)]
pub struct StoredNames {
    reader: DefinitionReader,
    definitions: usize,
    languages: BTreeMap<Language, BuildId>,
    functions: BTreeMap<Addr, Arc<InterpretedFunction>>,
    frames: BTreeMap<Addr, InterpretedFrame>,
    generated_code: Option<BuildId>,
    programs: HashMap<Pid, ProgramId>,
    blocks: BTreeMap<ElfAddr, (ProgramId, Addr)>,
    code: HashMap<ProgramId, Vec<Arc<NamedCode>>>,
    /// What the time of day was ahead of the samples' clock.
    pub wall_clock_lead: Option<Duration>,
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
            Definition::GeneratedCode { id } if is_names_id(&id) => {
                self.generated_code.get_or_insert(id);
            }
            Definition::Language { .. } | Definition::GeneratedCode { .. } => {}
            Definition::Program { program, pid, wall_clock_lead_nanos } => {
                self.programs.insert(pid, ProgramId(program));
                self.wall_clock_lead = Some(Duration::from_nanos(wall_clock_lead_nanos));
            }
            Definition::Block { program, at, offset } => {
                let is_in_user_space = |value| (BLOCK_BYTES..USER_SPACE_END.0).contains(&value);
                if offset.is_multiple_of(BLOCK_BYTES)
                    && is_in_user_space(offset)
                    && at < USER_SPACE_END
                {
                    self.blocks.entry(ElfAddr(offset)).or_insert((ProgramId(program), at));
                }
            }
            Definition::Code { program, entry } => {
                self.code.entry(ProgramId(program)).or_default().push(Arc::new(entry.into()));
            }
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

    /// The program that the process runs at the point to which the recording has been read.
    pub fn program_of(&self, pid: Pid) -> Option<ProgramId> {
        self.programs.get(&pid).copied()
    }

    /// The entries are in no order.
    pub fn code_of(&self, program: ProgramId) -> &[Arc<NamedCode>] {
        self.code.get(&program).map_or(&[], Vec::as_slice)
    }

    /// The files from which perf takes the same names.
    pub fn files(&self) -> Vec<GeneratedFile> {
        let file = |(language, id): (&Language, &BuildId)| GeneratedFile {
            name: language.image_name().into(),
            id: id.clone(),
            bytes: self.elf_of(*language, id),
        };
        let generated = self.generated_code.iter().map(|id| GeneratedFile {
            name: Language::Jit.image_name().into(),
            id: id.clone(),
            bytes: self.elf_of_generated_code(id),
        });
        self.languages.iter().map(file).chain(generated).collect()
    }

    fn elf_of_generated_code(&self, id: &BuildId) -> Vec<u8> {
        let blocks = self.blocks.iter().map(|(place, (program, at))| (*program, (*at, *place)));
        let symbols = (blocks.into_group_map().into_iter())
            .flat_map(|(program, blocks)| generated::symbols(self.code_of(program), &blocks));
        elf::with_lines(id, &symbols.sorted_by_key(|symbol| symbol.range.start).collect_vec())
    }

    fn elf_of(&self, language: Language, id: &BuildId) -> Vec<u8> {
        let addresses = addresses_of(language);
        let in_file = |at: Addr| ElfAddr((at.0 - addresses.start.0) & !(FRAME_BYTES - 1));
        let by_slot = self.frames.range(addresses.clone()).chunk_by(|(at, _)| slot_of(**at));
        let symbols = by_slot.into_iter().map(|(slot, frames)| {
            let function = &*self.functions[&slot];
            let lines = Vec::from_iter(frames.map(|(at, frame)| (in_file(*at), frame.line)));
            let end = lines.last().map_or(in_file(slot), |(at, _)| at.plus(FRAME_BYTES));
            let (name, file) = (Arc::clone(&function.name), function.file.clone());
            Symbol { name, file, range: in_file(slot)..end, lines }
        });
        elf::with_lines(id, &Vec::from_iter(symbols))
    }
}
