//! Maps the kernel's modules into a file as samples reach them, and stores their names at its end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::BuildId;
use sgxprof_os::kernel::{Kernel, KernelSymbols, Module};

use super::{BuildIdCache, GeneratedFile, Map, Stamp, Writer};

/// The list of modules is read again after this long, if a sample needs it.
const LIST_LIFE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SampledModules {
    /// Each has whether the file has its mapping.
    loaded: Vec<(Module, bool)>,
    next_listing: Time,
    /// The paths of those that have been mapped, by their ids.
    pub(super) mapped: BTreeMap<BuildId, PathBuf>,
}

impl SampledModules {
    #[inline]
    pub fn map_for(
        &mut self,
        frames: &[Addr],
        kernel: &Kernel,
        time: Time,
        writer: &mut Writer,
        cache: &BuildIdCache,
    ) {
        for at in frames.iter().filter(|at| **at >= kernel.modules) {
            self.map(*at, time, writer, cache);
        }
    }

    fn map(&mut self, at: Addr, time: Time, writer: &mut Writer, cache: &BuildIdCache) {
        if time >= self.next_listing {
            let is_mapped =
                |module: &Module| self.loaded.iter().any(|(old, is)| *is && old == module);
            let loaded = Module::loaded().into_iter().map(|module| (is_mapped(&module), module));
            self.loaded = loaded.map(|(is_mapped, module)| (module, is_mapped)).collect();
            self.next_listing = time.plus(LIST_LIFE);
        }
        let index = self.loaded.partition_point(|(module, _)| module.range.end <= at);
        if let Some((module, is_mapped @ false)) = self.loaded.get_mut(index)
            && module.range.contains(&at)
        {
            // perf looks for an ELF file only if the path is absolute.
            let id = module.id();
            let path = cache.path_of_copy(module.name.as_ref(), &id);
            let map = Map::bare(module.range.clone(), &path);
            let map = Map { offset: Module::CODE_AT, build_id: Some(&id), ..map };
            writer.map(Stamp { time, ..Stamp::KERNEL }, &map);
            self.mapped.insert(id, path);
            *is_mapped = true;
        }
    }
}

/// The files of names of those modules that are still loaded. `symbols` are read unless they are given.
pub fn files_of_modules<'a>(
    modules: impl IntoIterator<Item = (&'a BuildId, &'a Path)>,
    mut symbols: Option<KernelSymbols>,
) -> Vec<GeneratedFile> {
    let file = |(id, path): (&BuildId, &Path)| {
        let name = path.file_name()?.to_str().filter(|name| name.starts_with('['))?;
        let module = Module::find(name, id)?;
        let bytes = module.as_elf(id, symbols.get_or_insert_with(Kernel::symbols_with_modules))?;
        Some(GeneratedFile { name: name.into(), id: id.clone(), bytes })
    };
    modules.into_iter().filter_map(file).collect()
}
