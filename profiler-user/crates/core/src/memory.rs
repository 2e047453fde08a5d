//! The target's memory as a parameter, so that decoders run on a live process, a copy or a test.

use crate::addr::Addr;

/// Why a read failed. It never turns into a zero, which would be a legal value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    /// Nothing readable is there. A production enclave gives this for every page.
    Unreadable,
    /// The process has ended, or has replaced its memory by `exec`.
    Gone,
    /// The address lies outside the part that was copied.
    NotCopied,
}

pub trait Memory {
    /// Fills all of `into`, or fails.
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError>;

    #[inline(always)]
    fn word(&self, at: Addr) -> Result<u64, ReadError> {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn words<const N: usize>(&self, at: Addr) -> Result<[u64; N], ReadError>
    where
        Self: Sized,
    {
        let mut bytes = [[0; 8]; N];
        self.read(at, bytes.as_flattened_mut())?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    /// Fills `into` up to the first unreadable page, and returns the number of bytes read.
    ///
    /// It reads a page at a time: the SGX driver throws away the words that it has already read
    /// when it meets an error.
    fn read_until_unreadable(&self, at: Addr, into: &mut [u8]) -> usize {
        let mut done = 0;
        while done < into.len() {
            let next = at.plus(done as u64);
            let end = into.len().min(done + next.left_in_page() as usize);
            if self.read(next, &mut into[done..end]).is_err() {
                break;
            }
            done = end;
        }
        done
    }
}

impl<M: Memory> Memory for std::sync::Arc<M> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        M::read(self, at, into)
    }
}

impl Memory for &dyn Memory {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        (**self).read(at, into)
    }
}

/// `None` stands for a process whose memory is not open.
impl<M: Memory> Memory for Option<&M> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.ok_or(ReadError::Gone)?.read(at, into)
    }
}

/// Bytes that were copied from `start` at one moment.
#[derive(Clone, Copy, Debug)]
pub struct CopiedMemory<'a> {
    pub start: Addr,
    pub bytes: &'a [u8],
}

impl Memory for CopiedMemory<'_> {
    #[inline(always)]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let bytes = at
            .above(self.start)
            .and_then(|skip| self.bytes.get(skip as usize..)?.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(ReadError::NotCopied)?);
        Ok(())
    }
}

#[cfg(any(test, feature = "testing"))]
#[expect(
    clippy::disallowed_types,
    clippy::disallowed_methods,
    reason = "tests read their own process"
)]
pub mod fake {
    use std::cell::Cell;
    use std::collections::BTreeMap;
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::addr::PAGE;
    use crate::mapping::Mapping;

    /// The memory of the test's own process.
    pub struct OwnMemory;

    impl Memory for OwnMemory {
        fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
            let read = File::open("/proc/self/mem").unwrap().read_exact_at(into, at.0);
            read.map_err(|_| ReadError::Unreadable)
        }
    }

    pub fn own_mappings() -> Vec<Mapping> {
        let maps = std::fs::read("/proc/self/maps").unwrap();
        let mappings = maps.split(|byte| *byte == b'\n').filter_map(Mapping::parse);
        mappings.map(|(mapping, _)| mapping).collect()
    }

    /// Sparse memory, in which a page is readable once something was put there.
    #[derive(Default)]
    pub struct FakeMemory {
        pages: BTreeMap<Addr, Box<[u8; PAGE as usize]>>,
        pub reads: Cell<usize>,
        pub words_read: Cell<usize>,
    }

    impl FakeMemory {
        pub fn put(&mut self, at: Addr, bytes: &[u8]) {
            for (i, byte) in bytes.iter().enumerate() {
                let at = at.plus(i as u64);
                let page = self.pages.entry(at.page_start());
                page.or_insert_with(|| Box::new([0; _]))[(at.0 % PAGE) as usize] = *byte;
            }
        }

        pub fn put_words(&mut self, at: Addr, words: &[u64]) {
            self.put(at, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        }
    }

    impl Memory for FakeMemory {
        fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
            self.reads.update(|reads| reads + 1);
            self.words_read.update(|words| words + into.len().div_ceil(8));
            for (i, byte) in into.iter_mut().enumerate() {
                let at = at.plus(i as u64);
                let page = self.pages.get(&at.page_start()).ok_or(ReadError::Unreadable)?;
                *byte = page[(at.0 % PAGE) as usize];
            }
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fake::FakeMemory;
    use super::*;

    #[test]
    fn a_long_read_keeps_what_lies_before_the_first_unreadable_page() {
        let mut memory = FakeMemory::default();
        memory.put(Addr(0x1000), &[7; 0x2000]);
        let mut into = [0; 0x4000];
        assert_eq!(memory.read_until_unreadable(Addr(0x1ff0), &mut into), 0x1010);
        assert!(into[..0x1010].iter().all(|byte| *byte == 7));
    }

    #[test]
    fn a_copy_refuses_what_it_does_not_hold() {
        let copy = CopiedMemory { start: Addr(0x100), bytes: &[1; 16] };
        assert_eq!(copy.word(Addr(0x108)), Ok(0x0101_0101_0101_0101));
        for outside in [0xf8, 0x109, u64::MAX] {
            assert_eq!(copy.word(Addr(outside)), Err(ReadError::NotCopied));
        }
    }
}
