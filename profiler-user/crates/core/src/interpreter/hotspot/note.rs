//! What a reader notes of one frame, and how that is packed into a [`RawFrame`].

use crate::addr::Addr;
use crate::interpreter::RawFrame;

/// The flags in a raw position. Below them is an address, or a count above an index.
const INTERPRETED: u64 = 1 << 63;
const HAS_INDEX: u64 = 1 << 62;
const HAS_COLLECTIONS: u64 = 1 << 61;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    Interpreted {
        method: Addr,
        version: u64,
        /// The index of its current bytecode.
        index: Option<u16>,
        /// How many collections had begun.
        collections: Option<u32>,
    },
    /// A compiled method or a stub.
    Generated { blob: Addr, version: u32, pc: Addr },
}

impl Note {
    pub fn collections(self) -> Option<u32> {
        if let Self::Interpreted { collections, .. } = self { collections } else { None }
    }

    pub fn to_raw(self, anchor: Addr) -> RawFrame {
        let (function, version, position) = match self {
            Self::Interpreted { method, version, index, collections } => {
                let index = index.map_or(0, |index| HAS_INDEX | u64::from(index));
                let count = collections.map_or(0, |count| HAS_COLLECTIONS | u64::from(count) << 16);
                (method, version, INTERPRETED | index | count)
            }
            Self::Generated { blob, version, pc } => (blob, version.into(), pc.0 & !INTERPRETED),
        };
        RawFrame { anchor, function, version, position }
    }

    pub fn from_raw(&RawFrame { function, version, position, .. }: &RawFrame) -> Self {
        if position & INTERPRETED == 0 {
            return Self::Generated { blob: function, version: version as u32, pc: Addr(position) };
        }
        Self::Interpreted {
            method: function,
            version,
            index: (position & HAS_INDEX != 0).then_some(position as u16),
            collections: (position & HAS_COLLECTIONS != 0).then_some((position >> 16) as u32),
        }
    }
}
