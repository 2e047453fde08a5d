//! Recognises an image's code in other memory than its file's mapping.
//!
//! Servers copy their code onto huge pages at the same addresses, and V8 copies its builtins next to
//! its generated code. Neither copy has a header. So the bytes around an instruction are looked up in
//! an index of the process's images, and a copy is only as long as its bytes are the file's.

use std::hash::{BuildHasher, BuildHasherDefault};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHasher;
use sgxprof_core::addr::{Addr, Bias, ElfAddr, PAGE};
use sgxprof_core::image::{Image, MappedImage};
use sgxprof_core::memory::Memory;

/// A shorter copy must be all of the image's code. V8 copies a routine of 1 KiB for each interpreted
/// function, and a perf map has better names for those.
const MIN_COPY_BYTES: u64 = PAGE;

/// The index has a key at each multiple of this.
const STRIDE: u64 = 256;
const KEY_BYTES: usize = 32;
/// This much is read on either side of the instruction.
const PROBE_BYTES: u64 = 2 * STRIDE;
/// The same key can come from padding, or from code that a macro has written.
const MAX_CANDIDATES: usize = 64;

/// Of an image with more code than this, only long stretches without unwind rules are indexed, as
/// V8's builtins are.
const MAX_INDEXED_BYTES: u64 = 4 << 20;
const LONG_STRETCH_BYTES: u64 = 64 << 10;

/// Keys of an image's code.
struct Index {
    sorted: Vec<(u64, ElfAddr)>,
    /// A bit for the top 16 bits of each key. Most lookups fail, and this is quicker than a search.
    present: Box<[u64; 1024]>,
}

/// The word and the bit of a key in [`Index::present`].
fn bit_of(key: u64) -> (usize, u64) {
    ((key >> 54) as usize, 1 << (key >> 48 & 63))
}

fn key_of(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<FxHasher>::default().hash_one(bytes)
}

impl Index {
    fn of(image: &Image) -> Self {
        let mut stretches = Vec::from_iter(image.headers.code().map(|code| code.addresses()));
        let len = |stretch: &Range<ElfAddr>| stretch.end.above(stretch.start).unwrap_or(0);
        if stretches.iter().map(len).fold(0, u64::saturating_add) > MAX_INDEXED_BYTES {
            let starts = || image.rules.eh_frame.function_starts();
            let between = starts().zip(starts().skip(1)).map(|(start, next)| start..next);
            stretches = between.filter(|stretch| len(stretch) >= LONG_STRETCH_BYTES).collect();
        }
        let (mut keys, mut left) = (Vec::new(), MAX_INDEXED_BYTES);
        for stretch in stretches {
            let mut code = vec![0; len(&stretch).min(left) as usize];
            left -= code.len() as u64;
            if image.read(stretch.start, &mut code).is_some() {
                let windows = code.windows(KEY_BYTES).zip(0..).step_by(STRIDE as usize);
                keys.extend(windows.map(|(key, skip)| (key_of(key), stretch.start.plus(skip))));
            }
        }
        keys.sort_unstable();
        let mut present = Box::new([0; _]);
        for (word, bit) in keys.iter().map(|(key, _)| bit_of(*key)) {
            present[word] |= bit;
        }
        Self { sorted: keys, present }
    }

    fn places(&self, key: u64) -> impl Iterator<Item = ElfAddr> {
        let (word, bit) = bit_of(key);
        let sorted = if self.present[word] & bit == 0 { &[][..] } else { &self.sorted };
        let from = sorted.partition_point(|(own, _)| *own < key);
        sorted[from..].iter().take_while(move |(own, _)| *own == key).map(|(_, at)| *at)
    }
}

/// The indexes of all processes' images. Each is made when some code without an image is first sampled.
#[derive(Default)]
pub(super) struct CodeIndexes(Mutex<Vec<(Weak<Image>, Arc<Index>)>>);

impl CodeIndexes {
    /// It holds no lock while it reads a file.
    fn of(&self, image: &Arc<Image>) -> Arc<Index> {
        let is_own = |(own, _): &&(Weak<Image>, _)| own.as_ptr() == Arc::as_ptr(image);
        let known = self.0.lock().iter().find(is_own).map(|(_, index)| Arc::clone(index));
        known.unwrap_or_else(|| {
            let index = Arc::new(Index::of(image));
            let mut all = self.0.lock();
            all.retain(|(image, _)| image.strong_count() > 0);
            all.push((Arc::downgrade(image), Arc::clone(&index)));
            index
        })
    }

    /// The copy of one of `images` that holds `address`, as far as it lies `within` that range.
    pub fn find(
        &self,
        images: &[Arc<Image>],
        address: Addr,
        within: &Range<Addr>,
        memory: &impl Memory,
    ) -> Option<(MappedImage, Range<Addr>)> {
        let start = Addr(address.0.saturating_sub(PROBE_BYTES)).max(within.start);
        let mut probe = vec![0; address.plus(PROBE_BYTES).min(within.end).above(start)? as usize];
        memory.read(start, &mut probe).ok()?;
        let keys = Vec::from_iter(probe.windows(KEY_BYTES).map(key_of));
        images.iter().find_map(|image| {
            let index = self.of(image);
            let by_key = keys.iter().zip(0..).flat_map(|(key, skip)| {
                index.places(*key).map(move |place| Bias::between(place, start.plus(skip)))
            });
            // A copy of all the code is likely to begin its mapping.
            let whole = image.headers.code().flat_map(|code| {
                [code.address, ElfAddr(code.address.0 & !(PAGE - 1))]
                    .map(|first| Bias::between(first, within.start))
            });
            whole.chain(by_key).take(MAX_CANDIDATES).find_map(|bias| {
                let mapped = MappedImage::new(Arc::clone(image), bias);
                copy_around(&mapped, address, within, memory).map(|range| (mapped, range))
            })
        })
    }
}

/// The addresses around `address` at which memory holds the image's code, if those are enough to show
/// a copy.
pub(super) fn copy_around(
    mapped: &MappedImage,
    address: Addr,
    within: &Range<Addr>,
    memory: &impl Memory,
) -> Option<Range<Addr>> {
    let (image, bias) = (&mapped.image, mapped.bias());
    let code = image.headers.code().find(|own| own.addresses().contains(&bias.remove(address)))?;
    let loaded = bias.apply_range(&code.addresses());
    let limits = loaded.start.max(within.start)..loaded.end.min(within.end);
    // How many bytes of `part` are the same, counted from one of its ends.
    let same = |part: Range<Addr>, from_end: bool| {
        let len = part.end.above(part.start)? as usize;
        let [mut stored, mut found] = [(); 2].map(|()| vec![0; len]);
        image.read(bias.remove(part.start), &mut stored)?;
        memory.read(part.start, &mut found).ok()?;
        let (mut pairs, differ) = (stored.iter().zip(&found), |(own, other)| own != other);
        Some(match from_end {
            _ if stored == found => len,
            true => pairs.rev().position(differ)?,
            false => pairs.position(differ)?,
        } as u64)
    };
    // The steps begin small, since most candidates are wrong and each word of an enclave has its cost.
    let steps = || (0..).map(|doublings: u32| (KEY_BYTES as u64) << doublings.min(7));
    let mut copy = address..address;
    for step in steps() {
        let end = copy.end.plus(step.min(copy.end.left_in_page())).min(limits.end);
        copy.end = copy.end.plus(same(copy.end..end, false).unwrap_or(0));
        if copy.end != end || end == limits.end {
            break;
        }
    }
    for step in steps().take_while(|_| copy.end > address) {
        let start = Addr(copy.start.0.saturating_sub(step)).max(copy.start.minus(1).page_start());
        let start = start.max(limits.start);
        copy.start = copy.start.minus(same(start..copy.start, true).unwrap_or(0));
        if copy.start != start || start == limits.start {
            break;
        }
    }
    let len = copy.end.above(copy.start).filter(|len| *len > 0)?;
    let is_all_code = || {
        let sections = image.content.source().and_then(|file| image.headers.sections(file).ok());
        let text = sections.and_then(|sections| sections.named(".text")).unwrap_or(code);
        let text = bias.apply_range(&text.addresses());
        copy.start <= text.start && text.end <= copy.end
    };
    (len >= MIN_COPY_BYTES || is_all_code()).then_some(copy)
}

#[cfg(test)]
mod tests {
    use sgxprof_core::memory::fake::FakeMemory;
    use sgxprof_core::runtime::assemble;

    use super::*;

    const MAPPING: Range<Addr> = Addr(0x7000_0000)..Addr(0x7001_0000);
    const CODE_BYTES: u64 = 5 * PAGE;

    /// Finds `copied`, a part of an image's code, from each of several addresses in it.
    fn expect(copied: Range<u64>, is_found: bool) {
        let mut random = fastrand::Rng::with_seed(copied.start);
        let code = Vec::from_iter((0..CODE_BYTES).map(|_| random.u8(1..)));
        let bytes = Vec::from_iter(code.iter().map(u8::to_string));
        let image = Arc::new(assemble(&format!("at code; .byte {}", bytes.join(",")), true));
        let (mut memory, start) = (FakeMemory::default(), MAPPING.start.plus(0x1234));
        memory.put(MAPPING.start, &[0; 0x10000]);
        memory.put(start, &code[copied.start as usize..copied.end as usize]);
        let copy = start..start.plus(copied.end - copied.start);
        let (indexes, images) = (CodeIndexes::default(), [Arc::clone(&image)]);
        let find = |at| indexes.find(&images, at, &MAPPING, &memory);
        let bias = Bias::between(image.symbol("code").unwrap().start.plus(copied.start), start);
        for at in [start, start.plus(700), copy.end.minus(1)] {
            let found = find(at).map(|(mapped, range)| (mapped.bias(), range));
            assert_eq!(found, is_found.then(|| (bias, copy.clone())), "{copied:?} from {at}");
        }
        assert!(find(copy.end).is_none() && find(start.minus(1)).is_none());
    }

    #[test]
    fn a_copy_is_found_at_any_alignment_and_ends_where_the_bytes_differ() {
        expect(0..CODE_BYTES, true);
        expect(777..777 + 2 * PAGE + 5, true);
    }

    #[test]
    fn a_copy_of_one_short_routine_is_generated_code() {
        expect(300..1300, false);
    }
}
