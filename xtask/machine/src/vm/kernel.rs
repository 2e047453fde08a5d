//! A Debian kernel, and the modules that the guest needs from it.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use liblzma::read::XzDecoder;

use crate::debian::{Packages, Suite};

/// Debian's cloud kernels are a third of the size, but have no 9p.
const FLAVOUR: &str = "amd64";
const ALWAYS_LOADED: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];

pub(super) struct Kernel {
    pub image: PathBuf,
    modules: PathBuf,
}

pub(super) struct Module {
    name: String,
    pub contents: Vec<u8>,
}

impl Module {
    pub fn file_name(&self) -> String {
        format!("{}.ko", self.name)
    }

    /// The names after `depends=` in its `.modinfo` section.
    fn dependencies(&self) -> Vec<String> {
        let mut strings = self.contents.split(|&byte| byte == 0);
        let list = strings.find_map(|string| string.strip_prefix(b"depends="));
        let list = String::from_utf8_lossy(list.unwrap_or_default());
        list.split_terminator(',').map(str::to_owned).collect()
    }
}

impl Kernel {
    pub fn fetch(series: &str) -> Result<Self> {
        let series = series.trim_start_matches('v').trim_end_matches(".x");
        let tree = Packages::of(suite(series)?).kernel(series, FLAVOUR).unpack()?;
        let folders = ["usr/lib/modules", "lib/modules"].map(|folder| tree.path(folder));
        let release = (folders.iter())
            .find_map(|folder| fs::read_dir(folder).ok()?.next()?.ok())
            .with_context(|| format!("{} holds no modules", tree.root().display()))?;
        let in_boot = tree.path(&format!("boot/vmlinuz-{}", release.file_name().display()));
        let image = [in_boot, release.path().join("vmlinuz")]
            .into_iter()
            .find(|image| image.exists())
            .with_context(|| format!("{} holds no kernel", tree.root().display()))?;
        Ok(Self { image, modules: release.path() })
    }

    /// The modules that boot needs and those in `extra`, each after those that it depends on.
    pub fn modules(&self, extra: &[String]) -> Result<Vec<Module>> {
        let list = |name| {
            let path = self.modules.join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut loader = Loader {
            folder: &self.modules,
            built_in: list("modules.builtin")?,
            loadable: list("modules.order")?,
            seen: Vec::new(),
            modules: Vec::new(),
        };
        for name in ALWAYS_LOADED.into_iter().chain(extra.iter().map(String::as_str)) {
            loader.add(name)?;
        }
        Ok(loader.modules)
    }
}

fn suite(series: &str) -> Result<Suite> {
    let numbers: Result<Vec<u32>, _> = series.split('.').map(str::parse).collect();
    Ok(match numbers.as_deref() {
        Ok([5, 10, ..]) => Suite::Bullseye,
        Ok([6, 1, ..]) => Suite::Bookworm,
        Ok([6, 12, ..]) => Suite::Trixie,
        Ok([6, (13..), ..] | [(7..), ..]) => Suite::TrixieBackports,
        _ => bail!("Debian has no kernel {series}; try 5.10, 6.1, 6.12, 6.18 or 7"),
    })
}

struct Loader<'a> {
    folder: &'a Path,
    built_in: String,
    loadable: String,
    seen: Vec<String>,
    modules: Vec<Module>,
}

impl Loader<'_> {
    fn add(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let is_it = |line: &&str| {
            let stem = Path::new(line).file_stem().unwrap_or_default();
            stem.len() == name.len() && stem.to_string_lossy().replace('-', "_") == name
        };
        if self.seen.contains(&name) || self.built_in.lines().any(|line| is_it(&line)) {
            return Ok(());
        }
        let line = (self.loadable.lines().find(is_it))
            .with_context(|| format!("this kernel has no module {name}"))?;
        let path = self.folder.join(line).with_extension("ko");
        let mut contents = Vec::new();
        match File::open(path.with_added_extension("xz")) {
            Ok(file) => XzDecoder::new(file).read_to_end(&mut contents),
            Err(_) => File::open(&path).and_then(|mut file| file.read_to_end(&mut contents)),
        }
        .with_context(|| format!("cannot read {}", path.display()))?;

        self.seen.push(name.clone());
        let module = Module { name, contents };
        for dependency in module.dependencies() {
            self.add(&dependency)?;
        }
        self.modules.push(module);
        Ok(())
    }
}
