//! The addresses that stand for markers in a perf.data.
//!
//! perf drops a chain with an unknown context marker, and shows a mapping without symbols as
//! `[unknown]`. So each such frame is a symbol of a small generated ELF file, which is mapped into
//! the process at an address that Linux never gives to one.

use std::collections::HashMap;

use sgxprof_core::addr::{Addr, Bias, ElfAddr, FileOffset, PAGE};
use sgxprof_core::image::{BuildId, Content, Extent, Image, MappedImage, stub};
use sgxprof_core::marker::Marker;
use sgxprof_core::text::printable;

const MARKER_IMAGE: &str = "[sgxprof]";

/// The last page below 2^47 holds every [`Marker`]. The markers of events follow it, a page each.
const MARKERS_AT: Addr = Addr(0x7fff_ffff_f000);
const EVENT_MARKERS_AT: Addr = Addr(MARKERS_AT.0 + PAGE);

pub const MAX_EVENT_MARKERS: usize = 4096;
/// The target chooses the names, so longer ones are cut.
const MAX_NAME_BYTES: usize = 1024;

const TEXT_AT: u64 = 0x100;
const SYMBOL_LEN: u64 = 16;

/// A frame lies in the middle of its symbol, since some readers step back from a return address.
fn frame_in(page: Addr, symbol: u64) -> Addr {
    page.plus(TEXT_AT + symbol * SYMBOL_LEN + SYMBOL_LEN / 2)
}

pub fn address_of(marker: Marker) -> Addr {
    frame_in(MARKERS_AT, marker as u64)
}

pub(crate) fn marker_at(address: Addr) -> Option<Marker> {
    Marker::ALL.into_iter().find(|marker| address_of(*marker) == address)
}

pub(crate) fn is_in_marker_page(address: Addr) -> bool {
    address.page_start() == MARKERS_AT
}

/// Whether it is the frame of an event, such as `[ocall write]`.
pub fn is_event_marker(address: Addr) -> bool {
    let end = EVENT_MARKERS_AT.plus(PAGE * (MAX_EVENT_MARKERS as u64 + 1));
    (EVENT_MARKERS_AT..end).contains(&address)
}

/// The image that holds every [`Marker`].
pub(super) fn marker_image() -> MappedImage {
    image_of(MARKER_IMAGE, &Marker::ALL.map(Marker::name), ElfAddr(0), MARKERS_AT)
}

/// The image that recordings of each format version refer to. Version 1 has no `[sgxprof]`.
pub fn marker_images_of_all_versions() -> [MappedImage; 2] {
    let names = &Marker::ALL.map(Marker::name)[..Marker::Profiler as usize];
    [image_of(MARKER_IMAGE, names, ElfAddr(0), MARKERS_AT), marker_image()]
}

/// An image of one page, whose address and offset in its file are both `page`.
fn image_of(file: &str, names: &[&str], page: ElfAddr, at: Addr) -> MappedImage {
    let starts = (page.0 + TEXT_AT..).step_by(SYMBOL_LEN as usize).map(ElfAddr);
    let names = Vec::from_iter(names.iter().map(|name| name.as_bytes()));
    let functions = names.iter().zip(starts).map(|(name, start)| (*name, start, SYMBOL_LEN));
    let len = TEXT_AT + names.len() as u64 * SYMBOL_LEN;
    let code = Extent { offset: FileOffset(page.0), address: page, len };
    let bytes = stub::names_only(&BuildId::derived(&names), code, &Vec::from_iter(functions));
    let image = Image::load(file.into(), Content::Generated(bytes), |_| None);
    MappedImage::new(image.expect("we wrote it").into(), Bias::between(page, at))
}

/// The markers of events, whose names turn up during a recording. Each has a file of its own, which is the same in
/// every recording. Beyond the limit, further names share the frame `[other]`.
pub struct NamedFrames {
    limit: usize,
    frames: HashMap<String, NamedFrame>,
}

pub struct NamedFrame {
    pub address: Addr,
    pub image: MappedImage,
}

impl Default for NamedFrames {
    fn default() -> Self {
        Self { limit: MAX_EVENT_MARKERS, frames: HashMap::new() }
    }
}

impl NamedFrames {
    pub fn get(&mut self, name: &str) -> &NamedFrame {
        let mut name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        if !self.frames.contains_key(name) {
            if self.frames.len() >= self.limit {
                name = "[other]";
            }
            let at = EVENT_MARKERS_AT.plus(PAGE * self.frames.len() as u64);
            // perf tells the symbols of files with one name apart by their addresses alone.
            let page = ElfAddr(PAGE * (u64::from(crc32fast::hash(name.as_bytes())) + 1));
            self.frames.entry(name.into()).or_insert_with(|| NamedFrame {
                address: frame_in(at, 0),
                image: image_of(MARKER_IMAGE, &[&printable(name)], page, at),
            });
        }
        &self.frames[name]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_at(mapped: &MappedImage, address: Addr) -> String {
        let symbols = &mapped.image.symbols;
        symbols.name(symbols.at(mapped.bias().remove(address)).unwrap())
    }

    #[test]
    fn each_marker_is_named_from_its_address_and_the_one_before() {
        let mapped = marker_image();
        for marker in Marker::ALL {
            for address in [address_of(marker), address_of(marker).minus(1)] {
                assert_eq!(name_at(&mapped, address), marker.name());
            }
        }
        assert!(mapped.image.build_id.is_some());
    }

    #[test]
    fn names_beyond_the_limit_share_one_frame_and_a_long_one_is_cut() {
        let mut frames = NamedFrames { limit: 2, ..NamedFrames::default() };
        let long = "é".repeat(MAX_NAME_BYTES);
        let names = ["a", &long, "c", "d", "a"].map(|name| {
            let NamedFrame { address, image } = frames.get(name);
            name_at(image, *address)
        });
        assert_eq!(names, ["a", &long[..MAX_NAME_BYTES], "[other]", "[other]", "a"]);
        assert_eq!(frames.frames.len(), 3);
    }
}
