//! Frames that stand for a fact instead of for code.
//!
//! perf drops a chain with an unknown context marker, and shows a mapping without symbols as
//! `[unknown]`. So each marker is a symbol of one small ELF file, mapped into every process.

use std::collections::HashMap;

use crate::addr::{Addr, Bias, ElfAddr, FileOffset, PAGE};
use crate::image::{BuildId, Content, Extent, Image, MappedImage, stub};
use crate::place::Place;

/// The last page below 2^47, which Linux never gives to a process that has not asked for it.
const MAPPED_AT: Addr = Addr(0x7fff_ffff_f000);
const TEXT_AT: u64 = 0x100;
const SYMBOL_LEN: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Marker {
    /// Enclave frames that could not be read.
    Enclave,
    /// The thread may have run during the read.
    Unconfirmed,
    /// Outer frames are missing here.
    Cut,
    Eenter,
    Eexit,
    /// Code in an enclave that belongs to no image.
    Jit,
    /// The time that our own probes took.
    Profiler,
}

impl Marker {
    pub const ALL: [Self; 7] = [
        Self::Enclave,
        Self::Unconfirmed,
        Self::Cut,
        Self::Eenter,
        Self::Eexit,
        Self::Jit,
        Self::Profiler,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enclave => "[enclave]",
            Self::Unconfirmed => "[unconfirmed]",
            Self::Cut => "[cut]",
            Self::Eenter => "[eenter]",
            Self::Eexit => "[eexit]",
            Self::Jit => "[jit]",
            Self::Profiler => "[sgxprof]",
        }
    }

    /// Whose code it stands for.
    pub fn place(self) -> Place {
        match self {
            Self::Cut => Place::Host,
            Self::Profiler => Place::Profiler,
            _ => Place::Enclave,
        }
    }

    fn start(self) -> u64 {
        TEXT_AT + self as u64 * SYMBOL_LEN
    }

    /// The middle of its symbol, since some readers step back from a return address.
    pub fn address(self) -> Addr {
        MAPPED_AT.plus(self.start() + SYMBOL_LEN / 2)
    }

    pub fn is_at(address: Addr) -> bool {
        address.page_start() == MAPPED_AT
    }

    pub fn at(address: Addr) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.address() == address)
    }

    /// The image that holds all markers.
    pub fn image() -> MappedImage {
        image_of(&Self::ALL.map(Self::name), ElfAddr(0), MAPPED_AT)
    }

    /// The image that recordings of each format version refer to. Version 1 has no `[sgxprof]`.
    pub fn images_of_all_versions() -> [MappedImage; 2] {
        let names = Self::ALL.map(Self::name);
        [image_of(&names[..Self::Profiler as usize], ElfAddr(0), MAPPED_AT), Self::image()]
    }
}

/// One page, whose address and offset in its file are both `page`.
fn image_of(names: &[&str], page: ElfAddr, at: Addr) -> MappedImage {
    let starts = (page.0 + TEXT_AT..).step_by(SYMBOL_LEN as usize).map(ElfAddr);
    let names: Vec<_> = names.iter().map(|name| name.as_bytes()).collect();
    let functions: Vec<_> =
        names.iter().zip(starts).map(|(it, at)| (*it, at, SYMBOL_LEN)).collect();
    let len = TEXT_AT + names.len() as u64 * SYMBOL_LEN;
    let code = Extent { offset: FileOffset(page.0), address: page, len };
    let bytes = stub::names_only(&BuildId::derived(&names), code, &functions);
    let image = Image::load("[sgxprof]".into(), Content::Generated(bytes), |_| None);
    MappedImage::new(image.expect("we wrote it").into(), Bias::between(page, at))
}

/// Markers whose names turn up during a recording, such as those of calls. Each has a file of its
/// own, which is the same in every recording.
#[derive(Default)]
pub struct NamedMarkers(HashMap<String, (Addr, MappedImage)>);

impl NamedMarkers {
    /// Each takes one of the pages above that of the other markers.
    pub const MOST: usize = 4096;

    pub fn is_at(address: Addr) -> bool {
        (MAPPED_AT.plus(PAGE)..MAPPED_AT.plus(PAGE * (Self::MOST as u64 + 2))).contains(&address)
    }

    /// Its frame, and the image that has it.
    pub fn get(&mut self, name: &str) -> (Addr, MappedImage) {
        let has_room = self.0.len() < Self::MOST || self.0.contains_key(name);
        let name = if has_room { name } else { "[other]" };
        let at = MAPPED_AT.plus(PAGE * (self.0.len() as u64 + 1));
        // perf tells the symbols of files with one name apart by their addresses alone.
        let page = ElfAddr(PAGE * (u64::from(crc32fast::hash(name.as_bytes())) + 1));
        let frame = at.plus(TEXT_AT + SYMBOL_LEN / 2);
        let new = || (frame, image_of(&[&crate::text::printable(name)], page, at));
        self.0.entry(name.to_owned()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_marker_is_named_from_its_address_and_the_one_before() {
        let placed = Marker::image();
        let symbols = &placed.image.symbols;
        for marker in Marker::ALL {
            for address in [marker.address(), marker.address().minus(1)] {
                let symbol = symbols.at(placed.bias().remove(address)).unwrap();
                assert_eq!(symbols.name(symbol), marker.name());
            }
        }
        assert!(placed.image.build_id.is_some());
    }
}
