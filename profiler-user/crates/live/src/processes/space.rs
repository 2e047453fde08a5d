//! The code of one process by address: the host's mappings, and the images inside its enclaves.

use std::cell::Cell;
use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::MappedImage;
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::memory::{Memory, ReadError};
use sgxprof_core::sampler::Generation;
use sgxprof_core::unwind::{Code, CodeMap, CodeRange};

use crate::images::Witness;

/// What a region turned out to hold. Nobody looks until a sample lands in it.
#[derive(Clone, Debug)]
pub struct Ready {
    pub image: Option<MappedImage>,
    pub since: Generation,
    /// Whether the output has this mapping.
    pub announced: bool,
    pub witness: Option<Witness>,
}

#[derive(Clone, Debug)]
pub struct Region {
    pub range: Range<Addr>,
    pub backing: Backing,
    pub ready: Option<Ready>,
    /// Other code was found here at this time, so what an earlier sample ran is in doubt.
    pub not_before: Time,
}

/// Sorted regions that do not overlap. The kernel reports no `munmap`, so a region stays until
/// other code is mapped over it; no thread can run in it meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Space {
    regions: Vec<Region>,
    /// Where the latest search ended. Most frames lie in the same region as the one before.
    latest: Cell<usize>,
}

impl Space {
    pub fn map(&mut self, Mapping { range, backing }: Mapping) {
        self.insert(Region { range, backing, ready: None, not_before: Time::default() });
    }

    /// Puts `region` over whatever lies there.
    pub fn insert(&mut self, region: Region) {
        let Range { start, end } = region.range;
        if start >= end {
            return;
        }
        let first = self.regions.partition_point(|old| old.range.end <= start);
        let after = self.regions.partition_point(|old| old.range.start < end);
        let covered = &self.regions[first..after];
        let rest = |old: &Region, range: Range<Addr>| {
            (!range.is_empty()).then(|| Region { range, ..old.clone() })
        };
        let below = covered.first().and_then(|old| rest(old, old.range.start..start));
        let above = covered.last().and_then(|old| rest(old, end..old.range.end));
        self.regions.splice(first..after, [below, Some(region), above].into_iter().flatten());
    }

    #[inline]
    fn index_of(&self, address: Addr) -> Option<usize> {
        let holds =
            |index: &usize| self.regions.get(*index).is_some_and(|it| it.range.contains(&address));
        Some(self.latest.get()).filter(holds).or_else(|| {
            self.latest.set(self.regions.partition_point(|region| region.range.end <= address));
            Some(self.latest.get()).filter(holds)
        })
    }

    #[inline]
    pub fn at(&self, address: Addr) -> Option<&Region> {
        self.index_of(address).map(|index| &self.regions[index])
    }

    #[inline]
    pub fn at_mut(&mut self, address: Addr) -> Option<&mut Region> {
        self.index_of(address).map(|index| &mut self.regions[index])
    }

    pub fn image_at(&self, address: Addr) -> Option<&MappedImage> {
        self.at(address)?.ready.as_ref()?.image.as_ref()
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.iter()
    }

    /// The part of `range` around `address` that is mapped without a gap, and to no host file. An
    /// image's header may claim any length, but not the code of others.
    pub fn copied_part(&self, range: Range<Addr>, address: Addr) -> Range<Addr> {
        let Some(index) = self.index_of(address) else { return address..address };
        let is_copied = |it: &&Region| it.backing.is_enclave() || it.backing.is_anonymous();
        let mut part = self.regions[index].range.clone();
        for below in self.regions[..index].iter().rev().take_while(is_copied) {
            if part.start <= range.start || below.range.end != part.start {
                break;
            }
            part.start = below.range.start;
        }
        for above in self.regions[index + 1..].iter().take_while(is_copied) {
            if part.end >= range.end || above.range.start != part.end {
                break;
            }
            part.end = above.range.end;
        }
        part.start.max(range.start)..part.end.min(range.end)
    }

    /// The copy that a forked child gets. It is ready only `since`: until then, a reader may have
    /// taken the child for an earlier process with its id.
    pub fn inherited(&self, since: Generation) -> Self {
        let mut copy = self.clone();
        copy.forget_announcements();
        copy.regions.iter_mut().flat_map(|it| &mut it.ready).for_each(|it| it.since = since);
        copy
    }

    pub fn forget_announcements(&mut self) {
        for ready in self.regions.iter_mut().filter_map(|region| region.ready.as_mut()) {
            ready.announced = false;
        }
    }

    pub fn ready_code(&self) -> Vec<CodeRange> {
        let code = |region: &Region| {
            let image = region.ready.as_ref()?.image.as_ref().map(|placed| placed.loaded.clone());
            Some(CodeRange { range: region.range.clone(), image })
        };
        self.regions.iter().filter_map(code).collect()
    }
}

impl CodeMap for Space {
    fn code_at(&self, at: Addr) -> Code<'_> {
        match self.at(at).map(|region| &region.ready) {
            None => Code::Nothing,
            Some(None) => Code::NotReady,
            Some(Some(Ready { image: None, .. })) => Code::Bare,
            Some(Some(Ready { image: Some(placed), .. })) => Code::Image(&placed.loaded),
        }
    }
}

/// Machine code as the images' files have it, which outlasts the process.
impl Memory for Space {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let read = |placed: &MappedImage| placed.image.read(placed.bias().remove(at), into);
        self.image_at(at).and_then(read).ok_or(ReadError::Unreadable)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use sgxprof_core::mapping::Inode;

    use super::*;

    #[test]
    fn an_image_reaches_neither_across_a_gap_nor_into_a_host_file() {
        let file =
            Backing::File { path: Path::new("/x").into(), inode: Inode::default(), zero: Addr(0) };
        let mut space = Space::default();
        for (start, backing) in [10, 30, 40, 50].map(|it| (it, Backing::Enclave)) {
            space.map(Mapping { range: Addr(start)..Addr(start + 10), backing });
        }
        space.map(Mapping { range: Addr(60)..Addr(70), backing: file });
        let part = |start, end| space.copied_part(Addr(start)..Addr(end), Addr(45));
        assert_eq!(part(0, u64::MAX), Addr(30)..Addr(60));
        assert_eq!(part(35, 47), Addr(35)..Addr(47));
    }

    #[test]
    fn the_latest_mapping_of_each_address_wins() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut space = Space::default();
        let mut expected = [None; 64];
        for number in 0..2000 {
            let inode = Inode { device: None, number };
            let start = random.usize(..64);
            let end = (start + random.usize(..12)).min(64);
            let backing = Backing::File { path: Path::new("/x").into(), inode, zero: Addr(0) };
            space.map(Mapping { range: Addr(start as u64)..Addr(end as u64), backing });
            expected[start..end].fill(Some(inode));
            for (address, inode) in (0..).zip(expected) {
                let found = space.at(Addr(address)).map(|region| match region.backing {
                    Backing::File { inode, .. } => inode,
                    _ => unreachable!(),
                });
                assert_eq!(found, inode);
            }
        }
    }
}
