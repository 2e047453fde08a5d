//! The code of one process by address: the host's mappings, and the images inside its enclaves.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_core::address_map::AddressMap;
use sgxprof_core::ids::Time;
use sgxprof_core::image::MappedImage;
use sgxprof_core::mapping::{Backing, Mapping};
use sgxprof_core::sample::Code;
use sgxprof_core::sampler::Generation;
use sgxprof_core::unwind::{self, CodeMap, CodeRange, ImageCode};

use super::image_code::CodeOf;
use super::replaced::Watch;

#[derive(Clone, Debug)]
pub struct Region {
    pub backing: Backing,
    /// What it has turned out to hold. Nobody looks until a sample lands in it.
    pub code: Option<Code>,
    pub(super) watch: Watch,
    /// Whether its code is a copy of a part of an image, whose data lies elsewhere.
    pub(super) is_displaced: bool,
    /// Whether generated code was here before the latest mapping, and never an image. It is then not
    /// taken for moved code, since a JIT can map its code anew for each function.
    pub(super) was_generated: bool,
    /// No reader's view from this generation on had an image here, other than that of `code`.
    pub(super) cleared: Generation,
    /// Other code was found here at this time, so what an earlier sample ran is in doubt.
    pub not_before: Time,
}

impl Region {
    pub fn unresolved(backing: Backing, not_before: Time) -> Self {
        let (watch, cleared) = (Watch::Nothing, Generation::default());
        let (is_displaced, was_generated) = (false, false);
        Self { backing, code: None, watch, is_displaced, was_generated, cleared, not_before }
    }

    /// The image that has been loaded here.
    pub fn image(&self) -> Option<&MappedImage> {
        self.source_of_code().filter(|_| !self.is_displaced)
    }

    fn source_of_code(&self) -> Option<&MappedImage> {
        self.code.as_ref()?.image.as_ref()
    }

    /// Whether a reader whose view has this generation has unwound the code as it is now. All
    /// generated code is unwound alike, so a JIT may change its rights as often as it likes.
    pub fn was_known_at(&self, view: Generation) -> bool {
        let since = |code: &Code| if code.image.is_some() { code.since } else { self.cleared };
        self.code.as_ref().is_some_and(|code| since(code) <= view)
    }

    /// Whether one look at the region tells only about one page.
    pub fn is_checked_by_page(&self) -> bool {
        matches!(self.watch, Watch::Generated { .. })
    }
}

/// The kernel reports no `munmap`, so a region stays until other code is mapped over it. No thread
/// can run in it meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Regions(AddressMap<Addr, Region>);

impl Regions {
    /// Puts `region` over whatever lies there.
    pub fn insert(&mut self, range: Range<Addr>, region: Region) {
        let neighbours = [range.start.minus(1), range.end];
        self.0.insert(range, region);
        for at in neighbours {
            if let Some((rest, Region { code: Some(code), .. })) = self.0.get_mut(at) {
                code.range = rest.clone();
            }
        }
    }

    /// Puts unresolved code over whatever lies there. A reader may have had other images there before
    /// `opened`, and until `now`.
    pub(super) fn map(
        &mut self,
        mapping: Mapping,
        not_before: Time,
        [opened, now]: [Generation; 2],
    ) {
        let Mapping { range, backing } = mapping;
        let above = self.0.after(range.start).take_while(|(old, _)| old.start < range.end);
        let covered = self.get(range.start).into_iter().chain(above);
        let (mut cleared, mut was_resolved) = (opened, false);
        for (_, old) in covered {
            let is_other_file = old.backing.path().is_some() && old.backing != backing;
            let had_image = is_other_file || old.source_of_code().is_some();
            cleared = cleared.max(if had_image { now } else { old.cleared });
            was_resolved |= old.was_generated || old.code.is_some();
        }
        let was_generated = was_resolved && cleared == opened;
        let region = Region { cleared, was_generated, ..Region::unresolved(backing, not_before) };
        self.insert(range, region);
    }

    #[inline]
    pub fn get(&self, at: Addr) -> Option<(&Range<Addr>, &Region)> {
        self.0.get(at)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, at: Addr) -> Option<(&Range<Addr>, &mut Region)> {
        self.0.get_mut(at)
    }

    #[inline]
    pub fn at(&self, at: Addr) -> Option<&Region> {
        self.0.get(at).map(|(_, region)| region)
    }

    pub fn image_at(&self, at: Addr) -> Option<&MappedImage> {
        self.at(at)?.source_of_code()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Range<Addr>, &Region)> {
        self.0.iter()
    }

    pub fn images(&self) -> impl Iterator<Item = &MappedImage> {
        self.iter().filter_map(|(_, region)| region.image())
    }

    pub fn enclave_images(&self) -> impl Iterator<Item = &MappedImage> {
        let in_enclaves = self.iter().filter(|(_, region)| region.backing.is_enclave());
        in_enclaves.filter_map(|(_, region)| region.image())
    }

    /// Whether regions cover the mapping, and stem from one like it.
    pub(super) fn has(&self, mapping: &Mapping) -> bool {
        // Where a simulation has loaded an image, anonymous memory has become an enclave's.
        let is_alike = |backing: &Backing| {
            *backing == mapping.backing
                || (mapping.backing.is_anonymous() && *backing == Backing::Simulated)
        };
        let mut at = mapping.range.start;
        while let Some((range, _)) = self.get(at).filter(|(_, region)| is_alike(&region.backing)) {
            at = range.end;
            if at >= mapping.range.end {
                return true;
            }
        }
        false
    }

    /// The part of `range` around `address` that is mapped without a gap, and to no host file. An
    /// image's header may claim any length, but not the code of others.
    pub(super) fn copied_part(&self, range: Range<Addr>, address: Addr) -> Range<Addr> {
        let Some((own, _)) = self.get(address) else { return address..address };
        let is_copied = |(_, region): &(_, &Region)| {
            region.backing.is_enclave() || region.backing.is_anonymous()
        };
        let mut part = own.clone();
        for (below, _) in self.0.before(address).take_while(is_copied) {
            if part.start <= range.start || below.end != part.start {
                break;
            }
            part.start = below.start;
        }
        for (above, _) in self.0.after(address).take_while(is_copied) {
            if part.end >= range.end || above.start != part.end {
                break;
            }
            part.end = above.end;
        }
        part.start.max(range.start)..part.end.min(range.end)
    }

    /// Makes all code count as known only from this generation on.
    pub(super) fn renew(&mut self, since: Generation) {
        for region in self.0.values_mut() {
            region.cleared = since;
            region.code.iter_mut().for_each(|code| code.since = since);
        }
    }

    /// The regions that have been resolved, as a reader wants them.
    pub fn for_reader(&self) -> Vec<CodeRange> {
        let for_reader = |code: &Code| CodeRange {
            range: code.range.clone(),
            image: code.image.as_ref().map(|image| image.loaded.clone()),
        };
        self.iter().filter_map(|(_, region)| region.code.as_ref()).map(for_reader).collect()
    }
}

impl CodeMap for Regions {
    fn code_at(&self, at: Addr) -> unwind::CodeLookup<'_> {
        match self.at(at).map(|region| &region.code) {
            None => unwind::CodeLookup::Nothing,
            Some(None) => unwind::CodeLookup::NotReady,
            Some(Some(Code { image: None, .. })) => unwind::CodeLookup::Bare,
            Some(Some(Code { image: Some(image), .. })) => unwind::CodeLookup::Image(&image.loaded),
        }
    }

    fn image_code(&self, at: Addr) -> Option<Box<dyn ImageCode + '_>> {
        Some(Box::new(CodeOf(&self.image_at(at)?.image)))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use sgxprof_core::mapping::Inode;
    use sgxprof_core::sample::CodeLocation;

    use super::*;

    fn region(backing: Backing) -> Region {
        Region::unresolved(backing, Time::default())
    }

    #[test]
    fn an_image_reaches_neither_across_a_gap_nor_into_a_host_file() {
        let file =
            Backing::File { path: Path::new("/x").into(), inode: Inode::default(), zero: Addr(0) };
        let mut regions = Regions::default();
        for start in [10, 30, 40, 50] {
            regions.insert(Addr(start)..Addr(start + 10), region(Backing::Enclave));
        }
        regions.insert(Addr(60)..Addr(70), region(file));
        let part = |start, end| regions.copied_part(Addr(start)..Addr(end), Addr(45));
        assert_eq!(part(0, u64::MAX), Addr(30)..Addr(60));
        assert_eq!(part(35, 47), Addr(35)..Addr(47));
    }

    #[test]
    fn generated_code_stays_known_when_it_is_mapped_anew_but_not_over_a_file() {
        let file =
            Backing::File { path: Path::new("/x").into(), inode: Inode::default(), zero: Addr(0) };
        for (before, stays_known) in [(Backing::Anonymous, true), (file, false)] {
            let (mut regions, mut latest) = (Regions::default(), Generation::default());
            let (opened, range) = (latest.advance(), Addr(0)..Addr(10));
            let [view, _] = [before, Backing::Anonymous].map(|backing| {
                let mapping = Mapping { range: range.clone(), backing };
                regions.map(mapping, Time::default(), [opened, latest.advance()]);
                let (location, since) = (CodeLocation::Anonymous, latest.advance());
                regions.get_mut(Addr(0)).unwrap().1.code =
                    Some(Code { range: range.clone(), location, image: None, since });
                since
            });
            let region = regions.at(Addr(5)).unwrap();
            assert_eq!([region.was_known_at(view), region.was_generated], [stays_known; 2]);
            assert!(!region.was_known_at(Generation::default()));
        }
    }

    #[test]
    fn code_never_claims_addresses_that_a_later_mapping_has_taken() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut regions = Regions::default();
        for _ in 0..2000 {
            let start = Addr(random.u64(..64));
            let range = start..start.plus(random.u64(..12));
            let (location, since) = (CodeLocation::Anonymous, Generation::default());
            let code = Some(Code { range: range.clone(), location, image: None, since });
            regions.insert(range, Region { code, ..region(Backing::Anonymous) });
            for (range, region) in regions.iter() {
                assert_eq!(region.code.as_ref().unwrap().range, *range);
            }
        }
    }
}
