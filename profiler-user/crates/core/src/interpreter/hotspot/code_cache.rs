//! Finds the blob that holds an address of generated code.
//!
//! The code cache is up to three heaps. Each has a map with a byte for each segment, which says how
//! many segments to go back towards the start of its block. A block is a header and a blob.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::fields::{self, Offset};
use super::layout::{Jdk, Layout};
use crate::addr::Addr;
use crate::memory::Memory;

const MAX_HEAPS: u32 = 8;

/// A hop goes back by up to 254 segments, so this is enough for a blob of 4 MiB.
const MAX_HOPS: usize = 256;
const FREE_SEGMENT: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct BlobKind(u32);

impl BlobKind {
    pub const INTERPRETER: Self = Self(0);
    /// A compiled method, or the wrapper of a native one.
    pub const NMETHOD: Self = Self(1);
    /// The code that moves arguments between interpreted and compiled frames.
    pub const ADAPTER: Self = Self(2);
    /// The stub in which a compiled method stops for a safepoint.
    pub const SAFEPOINT: Self = Self(3);
    pub const STUB: Self = Self(4);

    fn named(name: &[u8]) -> Self {
        let kinds: [(&[u8], _); _] = [
            (b"Interpreter\0", Self::INTERPRETER),
            (b"nmethod\0", Self::NMETHOD),
            (b"native nmethod\0", Self::NMETHOD),
            (b"I2C/C2I adapters", Self::ADAPTER),
            (b"SafepointBlob\0", Self::SAFEPOINT),
        ];
        kinds.iter().find(|(start, _)| name.starts_with(start)).map_or(Self::STUB, |kind| kind.1)
    }
}

/// Tells a blob from the others that have been or will be at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BlobId {
    start: u64,
    /// The number of a method's compilation, or a stub's size.
    pub version: u32,
    pub kind: BlobKind,
}

impl BlobId {
    pub fn start(self) -> Addr {
        Addr(self.start)
    }
}

#[derive(Clone, Debug)]
pub struct Blob {
    pub id: BlobId,
    pub code: Range<Addr>,
    /// It includes the return address. Many stubs state none.
    pub frame_bytes: Option<i32>,
    /// The end of the prologue.
    pub frame_complete: Option<Addr>,
    /// A compiled method ends with handlers, which jump to other blobs with its frame intact.
    pub handlers: Option<Addr>,
}

struct Heap {
    range: Range<Addr>,
    segment_map: Addr,
    log2_segment_size: u32,
}

pub struct CodeCache {
    pub layout: Layout,
    heaps: Vec<Heap>,
}

impl CodeCache {
    /// `heaps` is the JVM's array of them. They never move or grow beyond what they have reserved.
    pub fn read(heaps: Addr, layout: Layout, memory: &dyn Memory) -> Option<Self> {
        let at = layout.heap;
        let count = fields::read(at.array_len.of(heaps), memory)?;
        let array = fields::pointer(at.array_data.of(heaps), memory)?;
        let heap = |index: u32| {
            let heap = fields::pointer(array.plus(8 * u64::from(index)), memory)?;
            let pointer = |field: Offset| fields::pointer(field.of(heap), memory);
            Some(Heap {
                range: pointer(at.start)?..pointer(at.end)?,
                segment_map: pointer(at.segment_map)?,
                log2_segment_size: fields::read(at.log2_segment_size.of(heap), memory)
                    .filter(|log2| (4..=12).contains(log2))?,
            })
        };
        (1..=MAX_HEAPS).contains(&count).then_some(())?;
        Some(Self { layout, heaps: (0..count).map(heap).collect::<Option<_>>()? })
    }

    pub fn contains(&self, at: Addr) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&at))
    }

    /// The blob whose code holds `at`.
    pub fn blob_at(&self, at: Addr, memory: &dyn Memory) -> Option<Blob> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&at))?;
        let mut segment = at.above(heap.range.start)? >> heap.log2_segment_size;
        for _ in 0..MAX_HOPS {
            match fields::read(heap.segment_map.plus(segment), memory)? {
                FREE_SEGMENT => break,
                0 => {
                    let block = heap.range.start.plus(segment << heap.log2_segment_size);
                    let blob = self.blob(self.layout.heap.block_header_size.of(block), memory)?;
                    return blob.code.contains(&at).then_some(blob);
                }
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }

    /// The blob that begins at `start`, unless it has been freed.
    pub fn blob(&self, start: Addr, memory: &dyn Memory) -> Option<Blob> {
        let at = self.layout.blob;
        let mut name = [0; 16];
        memory.read_until_unreadable(fields::pointer(at.name.of(start), memory)?, &mut name);
        let kind = BlobKind::named(&name);
        let id = BlobId { start: start.0, version: self.version(start, kind, memory)?, kind };
        let code_start = self.address_in(start, at.code_start, memory)?;
        let code_end = Offset(fields::read(at.code_end_offset.of(start), memory)?).of(start);
        let frame_words: i32 = fields::read(at.frame_words.of(start), memory)?;
        // It has 16 bits in JDK 25, and no prologue needs more.
        let prologue_bytes: i16 = fields::read(at.frame_complete.of(start), memory)?;
        let handlers = match kind {
            BlobKind::NMETHOD => {
                fields::read(self.layout.nmethod.handlers_offset.of(start), memory)?
            }
            _ => 0,
        };
        Some(Blob {
            id,
            handlers: Some(start.offset(i32::into(handlers))).filter(|at| *at > code_start),
            code: code_start..code_end,
            frame_bytes: frame_words.checked_mul(8).filter(|bytes| *bytes >= 16),
            frame_complete: u64::try_from(prologue_bytes).ok().map(|len| code_start.plus(len)),
        })
    }

    /// Whether the blob is still there. The interpreter always is.
    pub fn holds(&self, id: BlobId, memory: &dyn Memory) -> bool {
        id.kind == BlobKind::INTERPRETER
            || self.version(id.start(), id.kind, memory) == Some(id.version)
    }

    /// A freed blob keeps its fields, even once the end of its block holds other code. So the
    /// block's header has to be read too.
    fn version(&self, blob: Addr, kind: BlobKind, memory: &dyn Memory) -> Option<u32> {
        let Layout { heap, blob: any, nmethod, .. } = &self.layout;
        let block = blob.minus(heap.block_header_size.0.into());
        (fields::read::<u8>(heap.block_is_used.of(block), memory)? == 1).then_some(())?;
        let field = if kind == BlobKind::NMETHOD { nmethod.compile_id } else { any.size };
        fields::read(field.of(blob), memory)
    }

    /// Reads a field that points into its own blob.
    pub fn address_in(&self, blob: Addr, field: Offset, memory: &dyn Memory) -> Option<Addr> {
        match self.layout.jdk {
            Jdk::V25 => Some(blob.offset(fields::read::<i32>(field.of(blob), memory)?.into())),
            _ => fields::read(field.of(blob), memory).map(Addr),
        }
    }
}
