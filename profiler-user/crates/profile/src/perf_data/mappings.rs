//! Writes the mappings that a sample's frames need.
//!
//! The enclave device's own mappings are never written, since perf would let them replace those of
//! the images.

use std::ops::Range;

use rustc_hash::FxHashSet;
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::address_map::AddressMap;
use sgxprof_core::generated_code::CodeNames;
use sgxprof_core::ids::ThreadName;
use sgxprof_core::image::MappedImage;
use sgxprof_core::interpreted::Language;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sample::{Code, CodeLocation, Program};
use sgxprof_core::sampler::Generation;

use super::markers::NamedFrame;
use super::names::{ANONYMOUS, NamesWriter, SampledCode, UNKNOWN_CODE};
use super::{BuildIdCache, Map, Stamp, StoredImage, Writer};

/// What the open file has been given of one program.
#[derive(Default)]
pub struct ProgramState {
    pub name: Option<ThreadName>,
    pub code: AddressMap<Addr, Generation>,
    pub named_frames: FxHashSet<Addr>,
    pub languages: Vec<Language>,
    /// It is absent until a frame has no image.
    pub sampled: Option<SampledCode>,
}

/// Writes mappings for one sample, and stores their images in the cache.
pub struct MappingWriter<'a> {
    pub writer: &'a mut Writer,
    pub cache: &'a mut BuildIdCache,
    pub stamp: Stamp,
}

impl MappingWriter<'_> {
    #[cold]
    pub fn code(&mut self, code: &Code, new_enclave_images: &mut Vec<MappedImage>) {
        let in_enclave = code.location == CodeLocation::Enclave;
        if let Some(mapped) = &code.image {
            new_enclave_images.extend(in_enclave.then(|| mapped.clone()));
            self.image(mapped, Some(&code.range), in_enclave);
        }
    }

    /// The file gets the entries of perf maps that the frame may lie in.
    pub fn without_image(
        &mut self,
        (at, code): (Addr, &Code),
        program: &Program,
        state: &mut ProgramState,
        code_names: Option<&CodeNames>,
        names: &mut NamesWriter,
    ) {
        let sampled = state.sampled.get_or_insert_with(|| {
            names.declare(program);
            SampledCode::default()
        });
        for entry in sampled.sample(at, self.stamp.time, code_names) {
            names.add_code(program.id, entry);
        }
        if state.code.get(at).is_some_and(|(_, since)| *since == code.since) {
            return;
        }
        let bare_path = match code.location {
            // perf can still find a map that the process writes after the recording.
            CodeLocation::Anonymous => Some(ANONYMOUS),
            // A file that we could not match must not lend its names.
            CodeLocation::File => Some(UNKNOWN_CODE),
            CodeLocation::Enclave => None,
        };
        let range = match bare_path.filter(|_| code_names.is_none()) {
            Some(path) => {
                self.writer.map(self.stamp, &Map::bare(code.range.clone(), path.as_ref()));
                code.range.clone()
            }
            None => names.map_generated(
                (at, code),
                (program.id, sampled),
                self.writer,
                self.cache,
                self.stamp,
            ),
        };
        state.code.insert(range, code.since);
    }

    pub fn named_frame(&mut self, program: &mut ProgramState, frame: &NamedFrame) -> Addr {
        if program.named_frames.insert(frame.address) {
            self.image(&frame.image, None, false);
        }
        frame.address
    }

    /// Code is mapped only `within` a range, since other code may have replaced the rest.
    pub fn image(&mut self, mapped: &MappedImage, within: Option<&Range<Addr>>, in_enclave: bool) {
        let StoredImage { path, id, description } = self.cache.keep(&mapped.image);
        if let Some(description) = description {
            description.write(self.writer, self.stamp);
        }
        // perf's own unwinder needs the segment with `.eh_frame` too.
        let needs_data = matches!(self.writer.format().call_graph, CallGraph::Dwarf(_));
        let segments = mapped.image.headers.segments();
        for segment in segments.filter(|segment| segment.is_code || needs_data) {
            let loaded = mapped.bias().apply_range(&segment.extent.addresses());
            // Code that a program has moved need not lie at the same place within a page.
            let first_page = loaded.start.minus(segment.extent.offset.0 % PAGE);
            let mut range = first_page..loaded.end.page_end();
            if let Some(within) = within.filter(|_| segment.is_code) {
                range = range.start.max(within.start)..range.end.min(within.end);
            }
            if !range.is_empty() {
                let offset = segment.extent.offset.page_start().plus(range.start.0 - first_page.0);
                let (path, build_id, is_code) = (&path, id.as_ref(), segment.is_code);
                let map = Map { range, offset, path, build_id, is_code, in_enclave };
                self.writer.map(self.stamp, &map);
            }
        }
    }
}
