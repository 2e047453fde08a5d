//! Writes the names and mappings that a sample needs, just before it and only once.
//!
//! The enclave device's own mappings are never written: perf would let them replace our images.

use std::path::Path;

use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::image::MappedImage;
use sgxprof_core::marker::{Marker, NamedMarkers};
use sgxprof_core::place::CallGraph;
use sgxprof_core::unwind::Pc;
use sgxprof_live::processes::{Process, Region};
use sgxprof_profile::perf_data::{BuildIdCache, Kept, Map, Stamp, Writer};

pub struct Announcer {
    pub cache: BuildIdCache,
    pub markers: MappedImage,
    named: NamedMarkers,
    /// Counts the files of the recording.
    pub file: u64,
    /// perf's own unwinder needs the segment with `.eh_frame` too.
    all_segments: bool,
}

impl Announcer {
    pub fn new(cache: BuildIdCache, call_graph: CallGraph) -> Self {
        Self {
            cache,
            markers: Marker::image(),
            named: NamedMarkers::default(),
            file: 0,
            all_segments: matches!(call_graph, CallGraph::Dwarf(_)),
        }
    }

    /// Returns the images of enclaves that are new to the file.
    pub fn announce(
        &mut self,
        writer: &mut Writer,
        stamp: Stamp,
        process: &mut Process,
        frames: &[Pc],
    ) -> Vec<MappedImage> {
        process.turn_to_file(self.file);
        let mut new_images = Vec::new();
        for tid in [process.pid.main_thread(), stamp.task.tid] {
            if let Some(name) = process.unannounced_name(tid) {
                writer.comm(
                    Stamp { task: sgxprof_core::ids::Task { tid, ..stamp.task }, ..stamp },
                    &name,
                );
            }
        }
        if !std::mem::replace(&mut process.told.has_markers, true) {
            self.image(writer, stamp, &self.markers.clone(), None, false);
        }
        let mut done = std::ops::Range::default();
        for pc in frames {
            if done.contains(&pc.for_lookup()) {
                continue;
            }
            let Some(Region { range, backing, ready: Some(ready), .. }) =
                process.space.at_mut(pc.for_lookup())
            else {
                continue;
            };
            done = range.clone();
            if std::mem::replace(&mut ready.announced, true) {
                continue;
            }
            let in_enclave = backing.is_enclave();
            new_images.extend(ready.image.clone().filter(|_| in_enclave));
            match &ready.image {
                Some(placed) => self.image(writer, stamp, placed, Some(range), in_enclave),
                None => {
                    // A file that we could not match must not lend its names.
                    let path = if backing.is_anonymous() { "//anon" } else { "[unknown-code]" };
                    let (range, path) = (range.clone(), Path::new(path));
                    writer.map(
                        stamp,
                        &Map {
                            range,
                            offset: FileOffset(0),
                            path,
                            build_id: None,
                            is_code: true,
                            in_enclave,
                        },
                    );
                }
            }
        }
        new_images
    }

    /// The frame that shows `name`. It must follow [`Self::announce`].
    pub fn marker(
        &mut self,
        writer: &mut Writer,
        stamp: Stamp,
        process: &mut Process,
        name: &str,
    ) -> Addr {
        let (frame, placed) = self.named.get(name);
        if process.told.named_markers.insert(frame) {
            self.image(writer, stamp, &placed, None, false);
        }
        frame
    }

    /// Code is mapped only `within` the region, since other code may have replaced the rest.
    fn image(
        &mut self,
        writer: &mut Writer,
        stamp: Stamp,
        placed: &MappedImage,
        within: Option<&std::ops::Range<Addr>>,
        in_enclave: bool,
    ) {
        let Kept { path, id, description } = self.cache.keep(&placed.image);
        description.iter().for_each(|it| it.write(writer, stamp));
        for segment in placed.image.headers.segments().filter(|it| it.is_code || self.all_segments)
        {
            let loaded = placed.bias().apply_range(&segment.extent.addresses());
            let first_page = loaded.start.page_start();
            let mut range = first_page..loaded.end.page_end();
            if let Some(within) = within.filter(|_| segment.is_code) {
                range = range.start.max(within.start)..range.end.min(within.end);
            }
            if !range.is_empty() {
                let offset = segment.extent.offset.page_start().plus(range.start.0 - first_page.0);
                let build_id = id.as_ref();
                writer.map(
                    stamp,
                    &Map {
                        range,
                        offset,
                        path: &path,
                        build_id,
                        is_code: segment.is_code,
                        in_enclave,
                    },
                );
            }
        }
    }
}
