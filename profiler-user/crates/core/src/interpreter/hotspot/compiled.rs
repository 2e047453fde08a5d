//! A compiled method, which HotSpot calls an nmethod, and the methods that are inlined in it.
//!
//! It has a sorted table of the addresses at which the JVM may stop it: calls and safepoints. Each
//! leads to a chain of scopes, from the innermost method outwards. A scope is three numbers: its
//! caller's scope, its method's place in the nmethod's metadata, and the index of a bytecode.

use std::collections::{HashSet, VecDeque};

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};

use super::code_cache::{Blob, BlobId, CodeCache};
use super::fields::{self, Offset};
use super::layout::{Jdk, TableLayout};
use super::numbers::Numbers;
use crate::addr::Addr;
use crate::memory::Memory;
use crate::unwind::Pc;

/// The most that is read of the code and of each table.
const MAX_TABLE_BYTES: u64 = 4 << 20;

/// The compilers inline to a depth of 15, but forced inlining can reach 100.
const MAX_SCOPES: usize = 256;

/// How far the search for the next call or safepoint goes.
const MAX_SEARCHED_INSTRUCTIONS: usize = 2048;

/// In a later state, its methods may have been unloaded.
const STATE_NOT_ENTRANT: i8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub method: Addr,
    pub index: u16,
}

pub struct CompiledMethod {
    id: BlobId,
    jdk: Jdk,
    pub method: Addr,
    code_start: Addr,
    code: Vec<u8>,
    /// Offsets into the code, each with the offset of its innermost scope.
    stops: Vec<(u32, u32)>,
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
        let stops = stops.map(|[offset, scope, ..]: [u32; 4]| (offset, scope));
        Some(Self {
            id: blob.id,
            jdk: cache.layout.jdk,
            method: pointer(at.method)?,
            code_start: blob.code.start,
            code: bytes(blob.code.clone())?,
            stops: stops.filter(|(_, scope)| *scope != 0).collect(),
            scopes: bytes(scopes)?,
            metadata: bytes(metadata)?,
        })
    }

    /// Whether its methods are sure to be loaded still.
    pub fn is_alive(&self, cache: &CodeCache, memory: &dyn Memory) -> bool {
        let state = fields::read::<i8>(cache.layout.nmethod.state.of(self.id.start()), memory);
        state.is_some_and(|state| state <= STATE_NOT_ENTRANT) && cache.holds(self.id, memory)
    }

    /// The methods at `pc`, from the innermost to its own. It is `None` if the tables do not say.
    pub fn scopes_at(&self, pc: Pc) -> Option<Vec<Scope>> {
        let offset = u32::try_from(pc.addr().above(self.code_start)?).ok()?;
        let mut next = self.stop_at(offset).or_else(|| self.next_stop(offset))?;
        let mut scopes = Vec::new();
        while next != 0 && scopes.len() < MAX_SCOPES {
            let mut numbers =
                Numbers::new(self.scopes.get(next as usize..)?.iter().copied(), self.jdk);
            next = numbers.unsigned()?;
            let place = numbers.unsigned()?.checked_sub(1)?;
            let method = u64::from_le_bytes(*self.metadata.as_chunks().0.get(place as usize)?);
            // It is stored plus 1, since -1 stands for the method's entry.
            let index = numbers.unsigned()?.saturating_sub(1).try_into().ok()?;
            scopes.push(Scope { method: Addr(method), index });
        }
        (next == 0 && scopes.last()?.method == self.method).then_some(scopes)
    }

    fn stop_at(&self, offset: u32) -> Option<u32> {
        let found = self.stops.binary_search_by_key(&offset, |(offset, _)| *offset);
        found.ok().map(|index| self.stops[index].1)
    }

    /// The scope of the stop that the fewest instructions lead to. Branches count, since each check
    /// of a null pointer, a bound or a type branches to a call that has the check's scope.
    fn next_stop(&self, from: u32) -> Option<u32> {
        let (mut pending, mut seen) = (VecDeque::from([from]), HashSet::new());
        let mut decoder = Decoder::new(64, &self.code, DecoderOptions::NONE);
        while let Some(at) = pending.pop_front().filter(|_| seen.len() < MAX_SEARCHED_INSTRUCTIONS)
        {
            if !seen.insert(at) || decoder.set_position(at as usize).is_err() {
                continue;
            }
            decoder.set_ip(at.into());
            let instruction = decoder.decode();
            let end = instruction.next_ip() as u32;
            let target = u32::try_from(instruction.near_branch_target()).ok();
            match instruction.flow_control() {
                FlowControl::Return => return None,
                FlowControl::UnconditionalBranch => pending.extend(target),
                FlowControl::IndirectBranch | FlowControl::Interrupt | FlowControl::Exception => {}
                _ if instruction.mnemonic() == Mnemonic::Hlt => {}
                _ if let Some(scope) = self.stop_at(end) => return Some(scope),
                FlowControl::ConditionalBranch => {
                    pending.extend([Some(end), target].iter().flatten())
                }
                _ => pending.push_back(end),
            }
        }
        None
    }

    pub fn heap_bytes(&self) -> usize {
        let tables = size_of_val(&*self.stops) + self.scopes.len() + self.metadata.len();
        size_of::<Self>() + self.code.len() + tables
    }
}
