//! Frames that stand for a fact instead of for code.
//!
//! perf drops a chain with an unknown context marker, and shows a mapping without symbols as
//! `[unknown]`. So each marker is a symbol of one small ELF file, mapped into every process.

use crate::addr::{Addr, Bias, ElfAddr, FileOffset};
use crate::image::{BuildId, Content, Extent, Image, Placed, stub};

/// The last page below 2^47, which Linux never gives to a process that has not asked for it.
const MAPPED_AT: Addr = Addr(0x7fff_ffff_f000);
const TEXT_AT: u64 = 0x100;
const SYMBOL_LEN: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl Marker {
    const ALL: [Self; 6] =
        [Self::Enclave, Self::Unconfirmed, Self::Cut, Self::Eenter, Self::Eexit, Self::Jit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enclave => "[enclave]",
            Self::Unconfirmed => "[unconfirmed]",
            Self::Cut => "[cut]",
            Self::Eenter => "[eenter]",
            Self::Eexit => "[eexit]",
            Self::Jit => "[jit]",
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

    /// The image that holds all markers.
    pub fn image() -> Placed {
        let functions = Self::ALL.map(|it| (it.name().as_bytes(), ElfAddr(it.start()), SYMBOL_LEN));
        let id = BuildId::derived(&functions.map(|(name, ..)| name));
        let len = TEXT_AT + Self::ALL.len() as u64 * SYMBOL_LEN;
        let code = Extent { offset: FileOffset(0), address: ElfAddr(0), len };
        let bytes = stub::names_only(&id, code, &functions);
        let image = Image::load("[sgxprof]".into(), Content::Generated(bytes), |_| None);
        Placed::new(image.expect("we wrote it").into(), Bias::between(ElfAddr(0), MAPPED_AT))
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
