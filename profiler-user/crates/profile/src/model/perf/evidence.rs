//! What shows that a file is the one that ran.
//!
//! A build id does, if the kernel gave it with the mapping. Otherwise perf lists one for each path, which
//! it reads when the recording ends, so that holds only if the file was not replaced meanwhile. A piped
//! or compressed recording has no ids at all. A file on this machine is then used only if it has the
//! mapping's inode, and has not changed since.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::{BuildId, VDSO};
use sgxprof_core::mapping::Inode;
use sgxprof_core::place::Place;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::target_fs::{has_generation, has_inode, open_regular};
use sgxprof_os::{clock, image_file, vdso};

use super::images::{PerfImage, Unproven, changed_at};
use super::modules::module_name;
use super::processes::Space;
use crate::model::generated::GeneratedNames;
use crate::model::images::{ImageId, Images};
use crate::model::merge::Outline;
use crate::model::space::Region;
use crate::perf_data::MAX_IMAGES;
use crate::perf_data::stock::{CpuMode, Facts, FileId, PerfMapping};

const GUEST_KERNEL: &str = "[guest.kernel";

/// How the paths of memory without a file begin.
const ANONYMOUS: [&str; 7] =
    ["//anon", "/dev/zero", "/anon_hugepage", "[heap]", "[stack", "[anon", "/SYSV"];

/// perf's clock counts from the boot as the monotonic one does, but nothing corrects its speed.
const CLOCK_OFFSET: Duration = Duration::from_secs(1);
const CLOCK_DRIFT_ONE_IN: u32 = 10_000;

fn is_anonymous(mapping: &PerfMapping) -> bool {
    let path = mapping.path.as_os_str().as_encoded_bytes();
    mapping.mode == CpuMode::User
        && ANONYMOUS.iter().any(|start| path.starts_with(start.as_bytes()))
}

/// The symbol whose address a kernel's mapping has in place of an offset.
fn anchor_of(path: &Path) -> String {
    let path = path.to_string_lossy();
    path.split_once(']').map_or("", |(_, symbol)| symbol).into()
}

/// What all mappings of a recording show together.
#[derive(Default)]
pub struct MappedFiles {
    inodes: HashMap<(PathBuf, u64), (u64, u64)>,
    /// The paths at which one file has taken the place of another.
    replaced: HashSet<PathBuf>,
    with_generated_code: BTreeSet<Pid>,
    kernel_text: Option<Addr>,
}

impl MappedFiles {
    pub fn add(&mut self, mapping: &PerfMapping) -> Result<()> {
        if is_anonymous(mapping) {
            self.with_generated_code.insert(mapping.pid);
        } else if Kernel::is_named(mapping.path) && anchor_of(mapping.path) == "_text" {
            self.kernel_text = Some(Addr(mapping.offset.0));
        } else if let Some(FileId::Inode { device, number, generation }) = mapping.file {
            let known = self.inodes.entry((mapping.path.into(), device)).or_insert((number, 0));
            // For a process that it found running, perf knows no generation.
            known.1 = if known.1 == 0 { generation } else { known.1 };
            if known.0 != number || ![0, known.1].contains(&generation) {
                self.replaced.insert(mapping.path.into());
            }
        }
        ensure!(self.inodes.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
        Ok(())
    }

    /// Frees what only adding needs.
    pub fn shrink(&mut self) {
        self.inodes = HashMap::new();
    }

    pub(super) fn generated_names(&self, is_this_boot: bool) -> GeneratedNames {
        GeneratedNames::of_perf(self.with_generated_code.clone(), is_this_boot)
    }
}

pub struct Evidence<'a> {
    outline: &'a Outline,
    is_this_host: bool,
    pub is_this_boot: bool,
    /// The running kernel's id, if the recording is of that kernel.
    running_kernel: Option<BuildId>,
    known: HashMap<(PathBuf, Option<FileId>, u64, u64), ImageId>,
}

impl<'a> Evidence<'a> {
    pub fn new(outline: &'a Outline, facts: &Facts) -> Self {
        let (machine, here) = (&facts.machine, nix::sys::utsname::uname().ok());
        let is_this_host = here
            .is_some_and(|here| machine.hostname.is_empty() || here.nodename() == machine.hostname);
        let running = is_this_host.then(Kernel::running).flatten();
        let text = outline.mapped.kernel_text.filter(|text| text.0 != 0);
        let has_same_text = text.zip(running.as_ref()).map(|(text, kernel)| text == kernel.text);
        let is_this_boot = is_this_host
            && here.is_some_and(|here| here.release() == machine.kernel_release)
            && outline.modified > UNIX_EPOCH + clock::wall_clock_lead()
            && has_same_text != Some(false);
        let running = running.filter(|_| is_this_boot && has_same_text == Some(true));
        let running_kernel = running.and_then(|kernel| kernel.build_id);
        Self { outline, is_this_host, is_this_boot, running_kernel, known: HashMap::new() }
    }

    pub fn region(
        &mut self,
        mapping: &PerfMapping,
        facts: &Facts,
        images: &mut Images,
    ) -> Result<(Region, Space)> {
        let in_guest = matches!(mapping.mode, CpuMode::GuestKernel | CpuMode::GuestUser);
        if in_guest || mapping.mode == CpuMode::Kernel {
            return self.kernel_region(mapping, facts, in_guest, images);
        }
        let (path, start, is_generated) =
            (mapping.path, mapping.range.start, is_anonymous(mapping));
        let len = mapping.range.end.0 - start.0;
        let file = mapping.file.clone().filter(|_| !is_generated);
        let code = if is_generated { (0, 0) } else { (mapping.offset.0, len) };
        let key = (path.into(), file, code.0, code.1);
        let image = match self.known.get(&key).filter(|_| path != Path::new(VDSO)) {
            Some(known) => *known,
            None => {
                let (id, image) = self.user_image(mapping, facts);
                images.add_perf(path, id, image, start)?
            }
        };
        self.known.insert(key, image);
        let mut region = Region::new(start, mapping.offset, image, Place::Host);
        (region.is_generated, region.has_no_image) = (is_generated, is_generated);
        Ok((region, Space::Process(mapping.pid)))
    }

    fn user_image(&self, mapping: &PerfMapping, facts: &Facts) -> (Option<BuildId>, PerfImage) {
        let (path, listed) = (mapping.path, facts.build_id(mapping.path, false).cloned());
        if path == Path::new(VDSO) {
            // A 32-bit process has another, under the same name.
            let own = || vdso::own_vdso().filter(|_| self.is_this_boot)?.build_id.clone();
            let id = listed.or_else(own).filter(|_| mapping.range.start.0 > u32::MAX.into());
            return id.map_or((None, PerfImage::Nameless), |id| (Some(id), PerfImage::ById));
        }
        if let Some(FileId::Build(id)) = &mapping.file {
            return (Some(id.clone()), PerfImage::ById);
        }
        if is_anonymous(mapping) || !path.is_absolute() {
            return (None, PerfImage::Nameless);
        }
        let file = self.is_this_host.then(|| open_regular(path).ok()).flatten();
        let found = file.and_then(|file| Some((file.metadata().ok()?, file)));
        let is_mapped =
            found.as_ref().is_some_and(|(facts, file)| self.is_mapped(mapping, file, facts));
        let was_replaced = |id| {
            self.outline.mapped.replaced.contains(path)
                || found.as_ref().is_some_and(|(facts, file)| {
                    !is_mapped && self.came_while_recording(mapping, id, file, facts)
                })
        };
        let why = match &listed {
            Some(id) if !was_replaced(id) => return (listed, PerfImage::ById),
            Some(_) => Unproven::Replaced,
            None => Unproven::NoId,
        };
        let code = (mapping.offset.0, mapping.range.end.0 - mapping.range.start.0);
        match found.filter(|_| is_mapped) {
            Some((facts, _)) => {
                (None, PerfImage::Unchanged { inode: facts.ino(), at: changed_at(&facts) })
            }
            None => (None, PerfImage::ByName { code, why }),
        }
    }

    /// No earlier than the time of day at which the samples' clock showed `time`. That holds for an
    /// earlier boot too, since it began before this one.
    fn latest(&self, time: Option<Time>) -> SystemTime {
        let since_boot = time.filter(|_| self.outline.has_times).map(|time| time.since(Time(0)));
        let by_clock = since_boot.and_then(|since| {
            let margin = CLOCK_OFFSET + since / CLOCK_DRIFT_ONE_IN;
            UNIX_EPOCH.checked_add(clock::wall_clock_lead() + since + margin)
        });
        by_clock.map_or(self.outline.modified, |time| time.min(self.outline.modified))
    }

    fn is_mapped(&self, mapping: &PerfMapping, file: &File, facts: &Metadata) -> bool {
        let Some(FileId::Inode { device, number, generation }) = mapping.file else { return false };
        let latest = self.latest(mapping.time.map(|time| time.max(self.outline.start)));
        // perf links files into its cache, which counts as a change of their status.
        let changed = if facts.nlink() > 1 { written_at(facts) } else { changed_at(facts) };
        has_inode(file, Inode { device: Some(device), number })
            && (generation == 0 || has_generation(file, generation) != Some(false))
            && changed <= latest
    }

    /// Whether perf has taken `id` from this file, although it is not the one that was mapped.
    fn came_while_recording(
        &self,
        mapping: &PerfMapping,
        id: &BuildId,
        file: &File,
        facts: &Metadata,
    ) -> bool {
        let Some(FileId::Inode { device, number, .. }) = mapping.file else { return false };
        let was_rewritten = || {
            written_at(facts) > self.latest(mapping.time.map(|time| time.max(self.outline.start)))
        };
        let is_another = !has_inode(file, Inode { device: Some(device), number })
            || matches!(mapping.file, Some(FileId::Inode { generation: generation @ 1.., .. })
                if has_generation(file, generation) == Some(false));
        self.is_this_boot
            && facts.dev() == device
            && (is_another || was_rewritten())
            && written_at(facts) <= self.latest(Some(self.outline.end()))
            && image_file::build_id(file).is_ok_and(|own| own.as_ref() == Some(id))
    }

    fn kernel_region(
        &self,
        mapping: &PerfMapping,
        facts: &Facts,
        in_guest: bool,
        images: &mut Images,
    ) -> Result<(Region, Space)> {
        let (path, text) = (mapping.path, mapping.path.to_string_lossy());
        let stated = |path: &Path| match &mapping.file {
            Some(FileId::Build(id)) => Some(id.clone()),
            _ => facts.build_id(path, in_guest).cloned(),
        };
        let running = self.running_kernel.clone().filter(|_| !in_guest);
        let (place, guest) = match in_guest {
            true => (Place::GuestKernel, Some(Space::GuestKernel(mapping.pid))),
            false => (Place::Kernel, None),
        };
        if Kernel::is_named(path) || text.starts_with(GUEST_KERNEL) {
            let anchor = anchor_of(path);
            let name = Path::new(text.strip_suffix(&anchor).unwrap_or(&text));
            // The address is 0 if the kernel hid it from perf.
            let id = stated(name).or(running).filter(|_| mapping.offset.0 != 0);
            let image =
                images.add_perf(name, id, PerfImage::Kernel { anchor, in_guest }, Addr(0))?;
            let region = Region::new(Addr(mapping.offset.0), FileOffset(0), image, place);
            return Ok((region, guest.unwrap_or(Space::Kernel)));
        }
        let start = mapping.range.start;
        let image = match module_name(path) {
            Some(name) => {
                let kernel =
                    facts.kernel_build_id().filter(|_| !in_guest).cloned().or(running.clone());
                PerfImage::Module { name, kernel, loaded_at: running.map(|_| start) }
            }
            None => PerfImage::Nameless,
        };
        let image = images.add_perf(path, stated(path), image, start)?;
        let region = Region::new(start, sgxprof_os::kernel::Module::CODE_AT, image, place);
        Ok((region, guest.unwrap_or(Space::Modules)))
    }
}

/// When its content was last written, as far as the times that a link leaves alone tell.
fn written_at(file: &Metadata) -> SystemTime {
    file.modified().into_iter().chain(file.created()).max().unwrap_or_else(|| changed_at(file))
}
