//! Finds the files that hold the other parts of an image's DWARF.
//!
//! It looks in the image's entries in a pack and in the cache, where gdb looks, and among the files
//! of `--image`. A file counts only if it has the id that the link states.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use gimli::DwoId;
use itertools::Itertools;
use sgxprof_core::image::{DebugSection, Image};
use sgxprof_os::image_file;
use sgxprof_os::target_fs::{Origin, debug_file, open_regular};

use super::package::Package;
use super::{Debuginfod, DwarfFile, DwarfSections, DwarfUnit, SharedLink, SplitLink};

/// The name of the package in a cache's entry.
const PACKAGE_NAME: &str = "dwp";

/// The most units whose files are collected for one image. A web browser has half as many.
const MAX_UNITS: usize = 100_000;

/// GCC gives each type a section of its own in a `.dwo` file, and the unit the last.
const MAX_UNIT_SECTIONS: usize = 8;

/// A file with a part of an image's DWARF.
pub struct Part {
    /// What it is called in a cache's entry.
    pub name: String,
    pub file: File,
}

/// The entries of a unit that was split.
pub struct SplitUnit {
    pub sections: DwarfSections,
    pub unit: DwarfUnit,
    /// It is absent for a unit of the package.
    pub own_file: Option<DwarfFile>,
}

pub struct PartSearch<'a> {
    image: &'a Image,
    origin: &'a Origin,
    /// The image's entries in packs and caches.
    entries: Vec<PathBuf>,
    servers: Option<&'a Debuginfod>,
}

/// What is kept from one unit of an image to the next. Each is made when a unit first needs it.
#[derive(Default)]
pub struct SplitFiles {
    packages: OnceCell<Vec<Result<Package>>>,
    given_by_name: OnceCell<HashMap<OsString, Vec<PathBuf>>>,
}

impl<'a> PartSearch<'a> {
    /// Returns `None` if the image's DWARF cannot have other parts.
    pub fn new(
        image: &'a Image,
        entries: impl IntoIterator<Item = PathBuf>,
        servers: Option<&'a Debuginfod>,
    ) -> Option<Self> {
        let (origin, entries) = (Origin::of(image)?, entries.into_iter().collect());
        Some(Self { image, origin, entries, servers })
    }

    /// Passes each file that is found to `take`, until that says no or the search itself has taken
    /// longer than `limit`. A part whose name `is_known` is not looked for.
    pub fn collect(
        &self,
        is_known: impl Fn(&str) -> bool,
        limit: Duration,
        mut take: impl FnMut(Part) -> bool,
    ) {
        let Some(Ok(main)) = self.dwarf_file().map(DwarfFile::new) else { return };
        let mut take = |name, file: &DwarfFile| {
            file.file().try_clone().is_ok_and(|file| take(Part { name, file }))
        };
        if let Ok(Some(link)) = SharedLink::of(&main)
            && !is_known(&shared_name(&link))
            && let Ok(file) = self.shared(&link)
            && !take(shared_name(&link), &file)
        {
            return;
        }
        let is_wanted = !is_known(PACKAGE_NAME) && SplitLink::occurs_in(&main);
        let Some(Ok(sections)) = is_wanted.then(|| main.sections()) else { return };
        let (mut headers, files) = (sections.units(), SplitFiles::default());
        let (mut spent, mut has_package) = (Duration::ZERO, false);
        for header in std::iter::from_fn(|| headers.next().ok()?).take(MAX_UNITS) {
            let (start, unit) = (Instant::now(), sections.unit(header).ok());
            let link = unit.and_then(|unit| SplitLink::of(unit.unit_ref(&sections)));
            let link = link.filter(|link| !is_known(&split_name(link.id)));
            let package = link.as_ref().and_then(|link| {
                self.packages(&files).iter().flatten().find(|package| package.has(link.id))
            });
            let own = link.filter(|_| package.is_none()).and_then(|link| {
                Some((link.id, self.in_own_file(&link, &sections, &files).ok()?.own_file?))
            });
            spent += start.elapsed();
            let package = package.filter(|_| !std::mem::replace(&mut has_package, true));
            let goes_on = package.is_none_or(|package| take(PACKAGE_NAME.into(), &package.file))
                && own.is_none_or(|(id, file)| take(split_name(id), &file));
            if !goes_on || spent > limit {
                return;
            }
        }
    }

    /// The error completes a sentence that begins with the file's name.
    pub fn shared(&self, link: &SharedLink) -> Result<DwarfFile> {
        let folders = self.folders();
        let mut paths = Vec::from_iter(folders.iter().map(|folder| folder.join(&link.path)));
        let in_dwz = link.path.iter().skip_while(|part| *part != ".dwz");
        paths.push(Path::new(debug_file::DEBUG_FOLDER).join(PathBuf::from_iter(in_dwz)));
        paths.extend(
            link.path
                .file_name()
                .into_iter()
                .flat_map(|name| folders.iter().map(move |folder| folder.join(name))),
        );
        let (name, mut was_seen) = (shared_name(link), false);
        let named = self.open_all(paths).inspect(|_| was_seen = true);
        let by_id = self.open_all(vec![debug_file::path_by_id(&link.id)]);
        let public = std::iter::once_with(|| debug_file::public_by_id(&link.id)).flatten();
        let given = self.origin.given.iter().flat_map(|path| open_regular(path));
        let served = self.servers.into_iter().flat_map(|servers| servers.shared_file(link));
        let files =
            self.kept(&name).chain(named).chain(by_id).chain(public).chain(given).chain(served);
        let found = files.flat_map(|file| DwarfFile::new(&file)).find(|file| link.leads_to(file));
        found.ok_or_else(|| absence(was_seen))
    }

    /// The error completes a sentence that begins with the name of the unit's `.dwo` file.
    pub fn split(
        &self,
        link: &SplitLink,
        main: &DwarfSections,
        files: &SplitFiles,
    ) -> Result<SplitUnit> {
        let packages = self.packages(files);
        let in_package = packages.iter().flatten().find_map(|package| {
            let sections = package.sections_of(link.id, main)?;
            Some(SplitUnit { unit: unit_with(link.id, &sections)?, sections, own_file: None })
        });
        in_package.map_or_else(|| self.in_own_file(link, main, files), Ok).map_err(|error| {
            match packages.first() {
                Some(Err(why)) => anyhow!("{error:#}, and the .dwp file cannot be read ({why:#})"),
                Some(Ok(_)) => anyhow!("{error:#}, and the .dwp file lacks its unit"),
                None => error,
            }
        })
    }

    fn in_own_file(
        &self,
        link: &SplitLink,
        main: &DwarfSections,
        files: &SplitFiles,
    ) -> Result<SplitUnit> {
        let (folders, file_name) = (self.folders(), link.name.file_name().unwrap_or_default());
        let built = link.folder.join(&link.name);
        let near = [&*built, &link.name, file_name.as_ref()];
        let near = near.into_iter().flat_map(|path| folders.iter().map(move |it| it.join(path)));
        let paths = Vec::from_iter([built.clone()].into_iter().chain(near));
        let given = files.given_by_name.get_or_init(|| {
            let all = self.origin.given.iter().cloned();
            all.into_group_map_by(|path| path.file_name().unwrap_or_default().into())
        });
        let given = given.get(file_name).into_iter().flatten().flat_map(|path| open_regular(path));
        let (name, mut error) = (split_name(link.id), absence(false));
        for file in self.kept(&name).chain(self.open_all(paths)).chain(given) {
            match DwarfFile::new(&file).and_then(|file| unit_in(file, link.id, main)) {
                Ok(Some(unit)) => return Ok(unit),
                Ok(None) => error = absence(true),
                Err(why) => error = anyhow!("cannot be read ({why:#})"),
            }
        }
        Err(error)
    }

    fn packages<'p>(&self, files: &'p SplitFiles) -> &'p [Result<Package>] {
        files.packages.get_or_init(|| {
            let own = [Some(self.image.name.clone()), self.dwarf_path()].into_iter().flatten();
            let mut paths = Vec::from_iter(own.map(|path| path.with_added_extension("dwp")));
            let name = paths[0].file_name().unwrap_or_default().to_owned();
            let folders = self.folders().into_iter().chain([debug_file::DEBUG_FOLDER.into()]);
            paths.extend(folders.map(|folder| folder.join(&name)));
            let is_package = |path: &&PathBuf| path.extension().is_some_and(|it| it == "dwp");
            let given = self.origin.given.iter().filter(is_package);
            let given = given.sorted_by_key(|path| path.file_name() != Some(&name)).take(16);
            let given = given.flat_map(|path| open_regular(path));
            let files = self.kept(PACKAGE_NAME).chain(self.open_all(paths)).chain(given);
            files.map(|file| Package::read(&file)).collect()
        })
    }

    fn dwarf_file(&self) -> Option<&'a File> {
        self.image.dwarf_file().and_then(image_file::on_disk)
    }

    fn dwarf_path(&self) -> Option<PathBuf> {
        self.origin.path_of(self.dwarf_file()?)
    }

    /// The folders at which a relative path may start. We may have only a copy of the file with the
    /// link, so the places of a debug file count too.
    fn folders(&self) -> Vec<PathBuf> {
        let own = self.dwarf_path().and_then(|path| Some(path.parent()?.to_owned()));
        own.into_iter().chain(debug_file::folders(&self.image.name)).unique().collect()
    }

    fn open_all(&self, paths: Vec<PathBuf>) -> impl Iterator<Item = File> {
        paths.into_iter().unique().flat_map(|path| self.origin.open(&path))
    }

    fn kept(&self, name: &str) -> impl Iterator<Item = File> {
        self.entries.iter().flat_map(move |entry| open_regular(&entry.join(name)))
    }
}

fn absence(was_seen: bool) -> anyhow::Error {
    anyhow!(if was_seen { "is damaged or from another build" } else { "was not found" })
}

fn shared_name(link: &SharedLink) -> String {
    format!("dwz-{}", link.id)
}

fn split_name(id: DwoId) -> String {
    format!("dwo-{:016x}", id.0)
}

fn unit_in(file: DwarfFile, id: DwoId, main: &DwarfSections) -> Result<Option<SplitUnit>> {
    const UNITS: &str = ".debug_info.dwo";
    let mut sections = gimli::Dwarf::load(|id| file.split_section(id))?;
    sections.make_dwo(main);
    let mut others = Vec::from_iter(DebugSection::all(&file.table, UNITS).skip(1));
    others.drain(..others.len().saturating_sub(MAX_UNIT_SECTIONS));
    loop {
        if let Some(unit) = unit_with(id, &sections) {
            return Ok(Some(SplitUnit { sections, unit, own_file: Some(file) }));
        }
        let Some(next) = others.pop() else { return Ok(None) };
        sections.debug_info = file.read(Some(next)).context(UNITS)?.into();
    }
}

fn unit_with(id: DwoId, sections: &DwarfSections) -> Option<DwarfUnit> {
    let mut headers = sections.units();
    let headers = std::iter::from_fn(|| headers.next().ok()?).take(MAX_UNITS);
    let mut units = headers.filter_map(|header| match header.type_() {
        gimli::UnitType::Type { .. } | gimli::UnitType::SplitType { .. } => None,
        _ => sections.unit(header).ok(),
    });
    units.find(|unit| unit.dwo_id == Some(id))
}
