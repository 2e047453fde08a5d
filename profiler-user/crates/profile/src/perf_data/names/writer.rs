//! Writes the definitions of one file, and keeps perf's copy of them up to date.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::BuildId;
use sgxprof_core::interpreted::{InterpretedFrame, Language};

use super::definition::{self, Definition};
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

    /// It must come before the sample that needs the new definitions.
    #[inline]
    pub fn write_new(&mut self, writer: &mut Writer, stamp: Stamp) {
        if !self.unwritten.is_empty() {
            definition::write(&self.unwritten, writer, stamp);
            self.written += self.unwritten.len() as u32;
            self.uncached.append(&mut self.unwritten);
        }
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
