//! The code of one recorded process, and the unwinding of its raw stacks.

use std::cell::OnceCell;
use std::ops::Range;

use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::address_map::AddressMap;
use sgxprof_core::image::MappedImage;
use sgxprof_core::marker::Marker;
use sgxprof_core::memory::{CopiedMemory, Memory, ReadError};
use sgxprof_core::place::Place;
use sgxprof_core::unwind::{
    CodeLookup, CodeMap, FrameState, Register, StackEnd, Unwinder, WalkInput,
};

use super::images::{ImageId, Images};
use crate::perf_data::markers;

/// What Gramine and the Intel SDK call the entry point of a TCS. Others have it as the ELF entry.
const ENTRY_SYMBOL: &str = "enclave_entry";

#[derive(Clone, Debug)]
pub struct Region {
    pub image: ImageId,
    pub place: Place,
    /// The base of its enclave, if the recording lists that.
    pub enclave: Option<Addr>,
    /// Whether it belongs to the enclave that the filter asks for.
    pub is_wanted: bool,
    /// Whether it is code that a program has made, and that no image names.
    pub is_generated: bool,
    /// Whether a perf map may name it.
    pub has_no_image: bool,
    /// An address of the mapping with its offset in the file.
    anchor: (Addr, FileOffset),
    placed: OnceCell<Option<MappedImage>>,
}

impl Region {
    pub fn new(start: Addr, offset: FileOffset, image: ImageId, place: Place) -> Self {
        let anchor = (start, offset);
        Self {
            image,
            place,
            enclave: None,
            is_wanted: false,
            is_generated: false,
            has_no_image: false,
            anchor,
            placed: OnceCell::new(),
        }
    }

    pub fn placed(&self, images: &Images) -> Option<&MappedImage> {
        self.placed.get_or_init(|| images.place(self.image, self.anchor.0, self.anchor.1)).as_ref()
    }
}

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    pub regions: AddressMap<Addr, Region>,
    entry: OnceCell<Option<Addr>>,
}

impl AddressSpace {
    /// Puts `region` over whatever lay in `range`.
    pub fn map(&mut self, range: Range<Addr>, region: Region) {
        self.regions.insert(range, region);
        self.entry.take();
    }

    pub fn at(&self, at: Addr) -> Option<&Region> {
        self.regions.get(at).map(|(_, region)| region)
    }

    /// Appends the frames of a copied stack, from the leaf on, and a marker if it is not whole.
    pub fn unwind(
        &self,
        (mut frame, bytes): (FrameState, &[u8]),
        images: &Images,
        unwinder: &mut Unwinder,
        chain: &mut Vec<Addr>,
    ) {
        let stack = CopiedMemory { start: Addr(frame.known(Register::RSP).unwrap_or(0)), bytes };
        let is_inside =
            self.at(frame.pc.addr()).is_some_and(|region| region.place == Place::Enclave);
        let entry =
            is_inside.then(|| *self.entry.get_or_init(|| self.find_entry(images))).flatten();
        let (code, mut frames) = (SpaceWithImages(self, images), Vec::new());
        let target = WalkInput { map: &code, stack: &stack, code: &code, entry };
        let end = unwinder.walk(&mut frame, 0, &target, &mut frames);
        chain.extend(frames.iter().map(|frame| frame.pc.for_lookup()));
        chain.extend((end != StackEnd::Whole).then(|| markers::address_of(Marker::Cut)));
    }

    fn find_entry(&self, images: &Images) -> Option<Addr> {
        let inside = self.regions.iter().filter(|(_, region)| region.place == Place::Enclave);
        let mut inside = inside.filter_map(|(_, region)| region.placed(images));
        let by_name = |mapped: &MappedImage| {
            Some(mapped.bias().apply(mapped.image.symbol(ENTRY_SYMBOL)?.start))
        };
        let by_header = |mapped: &MappedImage| mapped.bias().apply(mapped.image.headers.entry());
        inside.clone().find_map(by_name).or_else(|| inside.next().map(by_header))
    }
}

struct SpaceWithImages<'a>(&'a AddressSpace, &'a Images);

impl CodeMap for SpaceWithImages<'_> {
    fn code_at(&self, at: Addr) -> CodeLookup<'_> {
        let Some(region) = self.0.at(at) else { return CodeLookup::Nothing };
        region.placed(self.1).map_or(CodeLookup::Bare, |mapped| CodeLookup::Image(&mapped.loaded))
    }
}

impl Memory for SpaceWithImages<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let mapped = self.0.at(at).and_then(|region| region.placed(self.1));
        let mapped = mapped.ok_or(ReadError::Unreadable)?;
        mapped.image.read(mapped.bias().remove(at), into).ok_or(ReadError::Unreadable)
    }
}
