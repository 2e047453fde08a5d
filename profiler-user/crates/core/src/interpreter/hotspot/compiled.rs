//! A compiled method, which HotSpot calls an nmethod, and the methods that are inlined in it.
//!
//! It has a sorted table of the addresses at which the JVM may stop it: calls and safepoints. Each
//! leads to a chain of scopes, from the innermost method outwards. A scope is three numbers: its
//! caller's scope, its method's place in the nmethod's metadata, and the index of a bytecode.

use super::code_cache::{Blob, BlobId, CodeCache};
use super::fields::{self, Offset};
use super::layout::{Jdk, TableLayout};
use super::numbers::Numbers;
use super::stops::{Evidence, ScopeOffset, Stops};
use crate::addr::Addr;
use crate::memory::Memory;

/// The most that is read of the code and of each table.
const MAX_TABLE_BYTES: u64 = 4 << 20;

/// The compilers inline to a depth of 15, but forced inlining can reach 100.
const MAX_SCOPES: usize = 256;

/// In a later state, its methods may have been unloaded.
const STATE_NOT_ENTRANT: i8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub method: Addr,
    /// The index of its bytecode, if that is known.
    pub index: Option<u16>,
}

pub struct CompiledMethod {
    id: BlobId,
    jdk: Jdk,
    method: Addr,
    code_start: Addr,
    stops: Stops,
    scopes: Vec<u8>,
    metadata: Vec<u8>,
}

impl CompiledMethod {
    /// The result counts only if [`Self::is_alive`] holds afterwards.
    pub fn read(blob: &Blob, cache: &CodeCache, memory: &dyn Memory) -> Option<Self> {
        let (at, start) = (&cache.layout.nmethod, blob.id.start());
        let pointer = |field: Offset| fields::read(field.of(start), memory).map(Addr);
        let from =
            |base, field: Offset| Some(Offset(fields::read(field.of(start), memory)?).of(base));
        let [metadata, scopes, stops] = match at.tables {
            TableLayout::InBlob { metadata_offset, scopes, end_offset } => {
                let (scopes, stops) = (pointer(scopes)?, from(start, at.pcs_offset)?);
                [
                    from(start, metadata_offset)?..scopes,
                    scopes..stops,
                    stops..from(start, end_offset)?,
                ]
            }
            TableLayout::Apart {
                mutable,
                mutable_size,
                metadata_offset,
                immutable,
                immutable_size,
                scopes_offset,
            } => {
                let (mutable, immutable) = (pointer(mutable)?, pointer(immutable)?);
                let scopes = from(immutable, scopes_offset)?;
                [
                    from(mutable, metadata_offset)?..from(mutable, mutable_size)?,
                    scopes..from(immutable, immutable_size)?,
                    from(immutable, at.pcs_offset)?..scopes,
                ]
            }
        };
        let bytes = |range: std::ops::Range<Addr>| {
            fields::bytes(range.start, range.end.above(range.start)?, MAX_TABLE_BYTES, memory)
        };
        let stops = bytes(stops)?;
        let stops = stops.as_chunks::<16>().0.iter().map(|entry| bytemuck::must_cast(*entry));
        let stops = stops.map(|[offset, scope, ..]: [u32; 4]| (offset, ScopeOffset(scope)));
        let stops = stops.filter(|(_, scope)| scope.0 != 0).collect();
        Some(Self {
            id: blob.id,
            jdk: cache.layout.jdk,
            method: pointer(at.method)?,
            code_start: blob.code.start,
            stops: Stops { code: bytes(blob.code.clone())?, scopes: stops },
            scopes: bytes(scopes)?,
            metadata: bytes(metadata)?,
        })
    }

    /// Whether its methods are sure to be loaded still.
    pub fn is_alive(&self, cache: &CodeCache, memory: &dyn Memory) -> bool {
        let state = fields::read::<i8>(cache.layout.nmethod.state.of(self.id.start()), memory);
        state.is_some_and(|state| state <= STATE_NOT_ENTRANT) && cache.holds(self.id, memory)
    }

    /// The methods at `pc`, from the innermost to its own, as far as the tables say.
    pub fn scopes_at(&self, pc: Addr) -> Vec<Scope> {
        let offset = pc.above(self.code_start).and_then(|offset| offset.try_into().ok());
        let scopes = offset.and_then(|offset| match self.stops.evidence_at(offset)? {
            Evidence::Scope(scope) => self.chain(scope),
            Evidence::Between([before, after]) => {
                Some(common(&self.chain(before)?, &self.chain(after)?))
            }
        });
        scopes.unwrap_or_else(|| vec![Scope { method: self.method, index: None }])
    }

    fn chain(&self, ScopeOffset(mut next): ScopeOffset) -> Option<Vec<Scope>> {
        let mut scopes = Vec::new();
        while next != 0 && scopes.len() < MAX_SCOPES {
            let bytes = self.scopes.get(next as usize..)?.iter().copied();
            let mut numbers = Numbers::new(bytes, self.jdk);
            next = numbers.unsigned()?;
            let place = numbers.unsigned()?.checked_sub(1)?;
            let method = u64::from_le_bytes(*self.metadata.as_chunks().0.get(place as usize)?);
            // It is stored plus 1, since -1 stands for the method's entry.
            let index = numbers.unsigned()?.saturating_sub(1).try_into().ok();
            scopes.push(Scope { method: Addr(method), index });
        }
        (next == 0 && scopes.last()?.method == self.method).then_some(scopes)
    }

    pub fn heap_bytes(&self) -> usize {
        let tables = size_of_val(&*self.stops.scopes) + self.scopes.len() + self.metadata.len();
        size_of::<Self>() + self.stops.code.len() + tables
    }
}

/// The outer frames that two chains share. The innermost of them may differ in its place.
fn common(one: &[Scope], other: &[Scope]) -> Vec<Scope> {
    let mut shared = Vec::new();
    for (one, other) in one.iter().rev().zip(other.iter().rev()) {
        if one.method == other.method {
            shared.push(Scope { index: one.index.filter(|_| one == other), ..*one });
        }
        if one != other {
            break;
        }
    }
    shared.reverse();
    shared
}
