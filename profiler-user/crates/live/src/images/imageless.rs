//! Resolves code that neither a file's mapping nor a header accounts for. It has been moved from an
//! image, or else generated.

use std::ops::Range;
use std::sync::Arc;

use sgxprof_core::addr::{Addr, Bias};
use sgxprof_core::image::MappedImage;
use sgxprof_core::mapping::{Backing, Mapping};

use super::finder::ImageFinder;
use super::moved::copy_around;
use super::process::ProcessCode;
use super::regions::Region;
use super::replaced::Watch;
use super::search::Wanted;

/// The readers hear of an enclave's generated code in blocks of this size. Until they have, each sample
/// there costs a copy of its stack. An image that comes into a block loses a round of samples.
const BLOCK_BYTES: u64 = 256 << 10;

/// How many mappings on either side of moved code are asked for the file that it came from.
const NEIGHBOURS: usize = 2;

/// A range that shrinks to what the answer covers, and its region.
type Place<'a> = (&'a mut Range<Addr>, &'a mut Region);

impl ImageFinder {
    /// This is for an enclave, real or simulated, after a search for a header has failed.
    pub(super) fn without_header(
        &self,
        process: &mut ProcessCode,
        (range, region): Place,
        wanted @ Wanted { address, floor, .. }: Wanted,
    ) -> Option<MappedImage> {
        let memory = process.memory.as_deref()?;
        let block = Addr(address.0 - address.0 % BLOCK_BYTES);
        *range = block.max(range.start)..block.plus(BLOCK_BYTES).min(range.end);
        *range = process.searches.without_images(range.clone(), wanted, self.machine.now(), memory);
        let moved = self.moved_image(process, (range, region), address);
        if moved.is_none() {
            region.watch = Watch::Generated { floor };
        }
        moved
    }

    /// The image whose code has been copied to `address`.
    pub(super) fn moved_image(
        &self,
        process: &ProcessCode,
        (range, region): Place,
        address: Addr,
    ) -> Option<MappedImage> {
        let memory = process.memory.as_deref().filter(|_| !region.was_generated)?;
        // An enclave's image is found by its header, if it has kept its addresses.
        let loaded = match region.backing.is_enclave() {
            true => Vec::new(),
            false => self.files_around(process, address),
        };
        let in_place = loaded.iter().find_map(|mapped| {
            copy_around(mapped, address, range, memory).map(|copy| (mapped.clone(), copy))
        });
        region.is_displaced = in_place.is_none();
        let (mapped, copy) = in_place.or_else(|| {
            let all = loaded.iter().chain(process.regions.images());
            let mut images = Vec::from_iter(all.map(|mapped| Arc::clone(&mapped.image)));
            images.retain(|image| image.content.file().is_some());
            images.dedup_by_key(|image| Arc::as_ptr(image));
            self.indexes.find(&images, address, range, memory)
        })?;
        // The kernel does not report a write to memory that is executable too.
        let word = address.min(copy.end.minus(8)).max(copy.start);
        region.watch = Watch::word(Some(word), memory, self.machine.now());
        *range = copy;
        Some(mapped)
    }

    /// The images that still have other segments next to `address`, and the program.
    fn files_around(&self, process: &ProcessCode, address: Addr) -> Vec<MappedImage> {
        let mappings = self.machine.mappings(process.pid);
        let own = mappings.partition_point(|(mapping, _)| mapping.range.end <= address);
        let (below, above) = mappings.split_at(own);
        let near = below.iter().rev().take(NEIGHBOURS).chain(above.iter().skip(1).take(NEIGHBOURS));
        let program = self.machine.program(process.pid);
        let is_program = |mapping: &Mapping| mapping.backing.path() == program.as_deref();
        let program = mappings.iter().find(|(mapping, _)| is_program(mapping));
        near.chain(program).filter_map(|(mapping, _)| self.image_of(process, mapping)).collect()
    }

    /// `mapping` may be that of any segment.
    fn image_of(&self, process: &ProcessCode, mapping: &Mapping) -> Option<MappedImage> {
        let Backing::File { path, inode, zero } = &mapping.backing else { return None };
        let image = self.files.of_mapping(process, &mapping.range, path, *inode).ok()?;
        let offset = mapping.range.start.above(*zero)?;
        let mut extents = image.headers.segments().map(|segment| segment.extent);
        let own = extents.find(|own| {
            (own.offset.page_start().0..own.offset.plus(own.len).0).contains(&offset)
        })?;
        drop(extents);
        Some(MappedImage::new(image, Bias::between(own.address, zero.plus(own.offset.0))))
    }
}
