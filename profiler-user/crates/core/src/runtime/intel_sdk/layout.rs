//! Reads the layout of an enclave from the metadata that `sgx_sign` has put into its file.
//!
//! The metadata has a table with an entry for each part of the heap and of a thread. An entry for a
//! group repeats the entries before it. With EDMM, the loader leaves some parts out, and the enclave
//! adds them when it needs them.

use crate::addr::PAGE;
use crate::image::Image;

const SECTION: &str = ".note.sgxmeta";
/// The metadata follows the note's header and name. The first of its versions is the latest.
const NOTE_START: usize = 25;
const MAX_BYTES: u64 = 64 << 10;
const MAGIC: u64 = 0x86a8_0294_635d_0e4c;
/// Where it has the offset and the size of the table.
const TABLE_AT: usize = 1880;
const MAX_THREADS: usize = 4096;

const HEAP_MIN: u16 = 1;
const HEAP_INIT: u16 = 2;
const HEAP_MAX: u16 = 3;
const TCS: u16 = 4;
const THREAD_DATA: u16 = 5;
const STACK_MAX: u16 = 7;
const STACK_MIN: u16 = 8;
const DYNAMIC_TCS: u16 = 14;
/// This bit of an id marks a group.
const GROUP: u16 = 1 << 12;
/// This attribute marks what is removed at the start if the machine has EDMM.
const REMOVED: u16 = 1 << 2;

/// Places count from the enclave's image.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// Whether it has been signed to use EDMM where the machine has that.
    pub allows_edmm: bool,
    /// `HeapInitSize`, which is all that there is without EDMM.
    pub initial_heap: u64,
    pub max_heap: u64,
    pub stack_bytes: u64,
    /// How far a thread's stack ends below its TCS, and how far its record lies above.
    pub stack_below_tcs: u64,
    pub record_above_tcs: u64,
    pub threads: Vec<Thread>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread {
    pub tcs: u64,
    pub exists: Exists,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exists {
    Always,
    WithoutEdmm,
    WithEdmm,
}

#[derive(Clone, Copy)]
struct Entry {
    id: u16,
    /// A group has its number of entries here.
    attributes: u16,
    /// A group has its number of repeats here, and then the distance between them.
    pages: u64,
    place: u64,
}

impl Entry {
    fn parse(bytes: &[u8; 32]) -> Self {
        let [head, place, ..]: [u64; 4] = bytemuck::cast(*bytes);
        Self { id: head as u16, attributes: (head >> 16) as u16, pages: head >> 32, place }
    }

    fn thread(&self, shift: u64) -> Option<Thread> {
        let exists = match self.id {
            DYNAMIC_TCS => Exists::WithEdmm,
            TCS if self.attributes & REMOVED != 0 => Exists::WithoutEdmm,
            TCS => Exists::Always,
            _ => return None,
        };
        Some(Thread { tcs: self.place.wrapping_add(shift), exists })
    }
}

impl Layout {
    pub fn of_file(image: &Image) -> Option<Self> {
        let source = image.content.source()?;
        let note = image.headers.sections(source).ok()?.named(SECTION)?;
        Self::parse(note.first(MAX_BYTES).read(source).ok()?.get(NOTE_START..)?)
    }

    fn parse(metadata: &[u8]) -> Option<Self> {
        let word = |at| Some(u64::from_le_bytes(*metadata.get(at..)?.first_chunk()?));
        let table = word(TABLE_AT).filter(|_| word(0) == Some(MAGIC))?;
        let table = metadata.get(table as u32 as usize..)?.get(..(table >> 32) as usize)?;
        let entries = Vec::from_iter(table.as_chunks().0.iter().map(Entry::parse));

        let mut threads = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            threads.extend(entry.thread(0));
            if entry.id & GROUP != 0 {
                let repeated = &entries[index.checked_sub(entry.attributes.into())?..index];
                let tcs = repeated.iter().find(|part| part.thread(0).is_some())?;
                let shifts = (1..=entry.pages).map(|times| entry.place.wrapping_mul(times));
                threads.extend(shifts.take(MAX_THREADS).filter_map(|shift| tcs.thread(shift)));
            }
            if threads.len() > MAX_THREADS {
                return None;
            }
        }
        let first = |id| entries.iter().find(|entry| entry.id == id);
        let bytes = |id| first(id).map_or(0, |entry| entry.pages * PAGE);
        let end = |id| first(id)?.place.checked_add(bytes(id));
        let tcs = first(TCS)?.place;
        Some(Self {
            // The major version has 10 added if the enclave has an ELRANGE.
            allows_edmm: (word(8)? >> 32) % 10 > 1,
            initial_heap: bytes(HEAP_MIN) + bytes(HEAP_INIT),
            max_heap: bytes(HEAP_MIN) + bytes(HEAP_INIT) + bytes(HEAP_MAX),
            stack_bytes: bytes(STACK_MIN) + bytes(STACK_MAX),
            stack_below_tcs: tcs.checked_sub(end(STACK_MIN)?)?,
            // The record is in the last page, after the thread-local variables.
            record_above_tcs: end(THREAD_DATA)?.checked_sub(PAGE)?.checked_sub(tcs)?,
            threads,
        })
    }

    pub fn threads_if(&self, has_edmm: bool) -> impl Iterator<Item = Thread> {
        let missing = if has_edmm { Exists::WithoutEdmm } else { Exists::WithEdmm };
        self.threads.iter().copied().filter(move |thread| thread.exists != missing)
    }

    /// An enclave that adds threads keeps its first for that work.
    pub fn utility_threads(&self, has_edmm: bool) -> usize {
        usize::from(self.threads_if(has_edmm).any(|thread| thread.exists == Exists::WithEdmm))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It has 3 threads without EDMM, and with it 4 and a utility thread.
    fn metadata() -> Vec<u8> {
        let entries: [(u16, u16, u32, u64); 11] = [
            (HEAP_MIN, 0, 1, 0x10_0000),
            (HEAP_INIT, 0, 3, 0x10_1000),
            (HEAP_MAX, 0, 4, 0x10_4000),
            (STACK_MAX, 0, 6, 0x20_0000),
            (STACK_MIN, 0, 2, 0x20_6000),
            (TCS, 0, 1, 0x21_8000),
            (THREAD_DATA, 0, 2, 0x22_b000),
            (TCS, REMOVED, 1, 0x31_8000),
            (GROUP | 9, 1, 1, 0x10_0000),
            (DYNAMIC_TCS, 0, 1, 0x51_8000),
            (GROUP | 19, 1, 3, 0x10_0000),
        ];
        let mut words = vec![0; 256];
        (words[0], words[TABLE_AT / 8]) = (MAGIC, 2048 | (32 * entries.len() as u64) << 32);
        for (id, attributes, pages, place) in entries {
            let head = u64::from(id) | u64::from(attributes) << 16 | u64::from(pages) << 32;
            words.extend([head, place, 0, 0]);
        }
        bytemuck::cast_slice(&words).to_vec()
    }

    #[test]
    fn sizes_and_threads_follow_from_the_table() {
        let layout = Layout::parse(&metadata()).unwrap();
        let Layout { initial_heap, max_heap, stack_bytes, .. } = layout;
        assert_eq!([initial_heap, max_heap, stack_bytes], [4, 8, 8].map(|pages| pages * PAGE));
        assert_eq!([layout.stack_below_tcs, layout.record_above_tcs], [0x1_0000, 0x1_4000]);
        let places = |edmm| Vec::from_iter(layout.threads_if(edmm).map(|thread| thread.tcs >> 20));
        assert_eq!([places(false), places(true)], [vec![2, 3, 4], vec![2, 5, 6, 7, 8]]);
        assert_eq!([false, true].map(|edmm| layout.utility_threads(edmm)), [0, 1]);
    }

    #[test]
    fn damaged_metadata_gives_nothing_or_a_bounded_layout() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(5), 0);
        for _ in 0..2000 {
            let mut bytes = metadata();
            for _ in 0..4 {
                let at = random.usize(TABLE_AT..bytes.len());
                bytes[at] = random.u8(..);
            }
            if let Some(layout) = Layout::parse(&bytes) {
                assert!(layout.threads.len() <= MAX_THREADS);
                accepted += 1;
            }
        }
        assert!((100..2000).contains(&accepted), "{accepted}");
    }
}
