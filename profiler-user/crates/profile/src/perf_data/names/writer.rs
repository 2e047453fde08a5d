//! Writes the definitions of one file, and keeps perf's copy of them up to date.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sgxprof_core::addr::{Addr, ElfAddr, FileOffset};
use sgxprof_core::generated_code::NamedCode;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::image::BuildId;
use sgxprof_core::interpreted::{InterpretedFrame, Language};
use sgxprof_core::sample::{Code, CodeLocation, Program, ProgramId};
use sgxprof_os::clock;

use super::definition::{self, Definition};
use super::generated::{BLOCK_BYTES, SampledCode, block_of};
use super::slots::{Slots, addresses_of};
use super::{StoredNames, new_id};
use crate::perf_data::{BuildIdCache, Map, Stamp, Writer};

/// perf's files are written anew at most once a second, and less often as they grow.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_PER_DEFINITION: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct NamesWriter {
    slots: Slots,
    ids: BTreeMap<Language, BuildId>,
    generated_code: Option<BuildId>,
    blocks: u64,
    unwritten: Vec<Definition>,
    /// The recording has these, and the cache does not.
    uncached: Vec<Definition>,
    /// Only the cache's thread looks into it.
    cached: Arc<Mutex<StoredNames>>,
    written: u32,
    next_update: Time,
}

impl NamesWriter {
    #[inline]
    pub fn address_of(&mut self, frame: &InterpretedFrame) -> Addr {
        self.slots.address_of(frame, &mut self.unwritten)
    }

    /// Maps the functions of a language into the process of `stamp`.
    pub fn map_language(
        &mut self,
        language: Language,
        writer: &mut Writer,
        cache: &BuildIdCache,
        stamp: Stamp,
    ) {
        let id = self.ids.entry(language).or_insert_with(|| {
            let id = new_id();
            self.unwritten.push(Definition::Language { language, id: id.clone() });
            id
        });
        let path = cache.path_of_copy(language.image_name().as_ref(), id);
        writer.map(stamp, &Map { build_id: Some(id), ..Map::bare(addresses_of(language), &path) });
    }

    /// It must come before the program's first sample in generated code.
    pub fn declare(&mut self, program: &Program) {
        let wall_clock_lead_nanos = nanos(clock::wall_clock_lead());
        let (program, pid) = (program.id.0, program.pid);
        self.unwritten.push(Definition::Program { program, pid, wall_clock_lead_nanos });
    }

    pub fn add_code(&mut self, program: ProgramId, entry: &NamedCode) {
        self.unwritten.push(Definition::Code { program: program.0, entry: entry.into() });
    }

    /// Maps the part of generated code that lies in the block of `at`, and returns that part.
    pub fn map_generated(
        &mut self,
        (at, code): (Addr, &Code),
        (program, sampled): (ProgramId, &mut SampledCode),
        writer: &mut Writer,
        cache: &BuildIdCache,
        stamp: Stamp,
    ) -> Range<Addr> {
        let id = self.generated_code.get_or_insert_with(|| {
            let id = new_id();
            self.unwritten.push(Definition::GeneratedCode { id: id.clone() });
            id
        });
        let block = block_of(at);
        let place = sampled.blocks.entry(block).or_insert_with(|| {
            // The first block stays empty, for the headers of the ELF file.
            self.blocks += 1;
            let offset = self.blocks * BLOCK_BYTES;
            self.unwritten.push(Definition::Block { program: program.0, at: block, offset });
            ElfAddr(offset)
        });
        let range = code.range.start.max(block)..code.range.end.min(block.plus(BLOCK_BYTES));
        let path = cache.path_of_copy(Language::Jit.image_name().as_ref(), id);
        let map = Map {
            offset: FileOffset(place.0 + (range.start.0 - block.0)),
            build_id: Some(id),
            in_enclave: code.location == CodeLocation::Enclave,
            ..Map::bare(range.clone(), &path)
        };
        writer.map(stamp, &map);
        range
    }

    /// It must come before the sample that needs the new definitions.
    #[inline]
    pub fn write_new(&mut self, writer: &mut Writer, stamp: Stamp) {
        if !self.unwritten.is_empty() {
            definition::write(&self.unwritten, writer, stamp);
            self.written += self.unwritten.len() as u32;
            self.uncached.append(&mut self.unwritten);
        }
    }

    /// The names and ids of its files in the cache.
    pub fn images(&self) -> Vec<(PathBuf, BuildId)> {
        let all = self.ids.iter().chain(self.generated_code.iter().map(|id| (&Language::Jit, id)));
        all.map(|(language, id)| (language.image_name().into(), id.clone())).collect()
    }

    pub fn update_cache_if_due(&mut self, cache: &BuildIdCache, now: Time) {
        if now >= self.next_update && !self.uncached.is_empty() {
            self.next_update = now.plus(LEAST_PAUSE + PAUSE_PER_DEFINITION * self.written);
            self.update_cache(cache);
        }
    }

    pub fn update_cache(&mut self, cache: &BuildIdCache) {
        if self.uncached.is_empty() {
            return;
        }
        let (new, cached) = (mem::take(&mut self.uncached), Arc::clone(&self.cached));
        cache.keep_names(move || {
            let mut names = cached.lock().unwrap_or_else(PoisonError::into_inner);
            for definition in new {
                names.define(definition);
            }
            names.files()
        });
    }
}
