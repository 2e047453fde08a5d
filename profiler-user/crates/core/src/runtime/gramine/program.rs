//! Finds the name of the program that a Gramine process runs. Linux knows only the loader's.
//!
//! The manifest names the first program. The loader keeps its text in host memory and hands it on
//! to each child, so a production enclave has it too. Only the LibOS knows of a later `exec`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{DebugInfo, Launch, LibraryOs, MAX_MANIFEST_BYTES, images};
use crate::addr::{Addr, Bias};
use crate::ids::ProgramName;
use crate::image::MappedImage;
use crate::memory::Memory;
use crate::place::Place;
use crate::runtime::HostProcess;

/// The variable that points at the manifest's text, and the pointer's offset in it.
const SGX_MANIFEST: (&str, u64) = ("g_pal_enclave", 16);
const DIRECT_MANIFEST: (&str, u64) = ("g_pal_common_state", 8);

/// From here on a generated manifest can have megabytes of hashes.
const TRUSTED_FILES: &[u8] = b"\n[[sgx.trusted_files]]";

/// The names of Gramine's own images.
pub const IMAGES: [&str; 3] = ["loader", super::PAL, "libsysdb.so"];

impl LibraryOs {
    /// Recognises a Gramine process, without a read of its enclave. A child runs the program that
    /// its `parent` does.
    pub fn of(host: &HostProcess, parent: Option<ProgramName>) -> Option<Self> {
        let launch = Launch::of(host)?;
        let name = parent.or_else(|| first_program(host, &launch))?;
        let mut os = Self::new(name, if launch.is_direct { Place::Host } else { Place::Enclave });
        os.add_image(&host.program_image()?);
        Some(os)
    }
}

/// The program that runs now, if the process is Gramine's.
pub fn program_name(host: &HostProcess) -> Option<ProgramName> {
    let launch = Launch::of(host)?;
    let running = || {
        let pal = launch.pal_address(host, DebugInfo::of(host).as_ref())?;
        let libos = images::libos(host, pal, launch.pal)?;
        let image = host.files.image(&libos.path?)?;
        let bias = Bias::between(image.headers.header_address()?, libos.header);
        let mut os = LibraryOs::new(ProgramName::default(), Place::Enclave);
        os.add_image(&MappedImage::new(image, bias));
        LibraryOs::name_of(os.program(host)?, host)
    };
    running().or_else(|| first_program(host, &launch))
}

fn first_program(host: &HostProcess, launch: &Launch) -> Option<ProgramName> {
    let on_disk = || entrypoint(&host.files.read(&launch.manifest()?, MAX_MANIFEST_BYTES)?);
    let path = loaded_manifest(host, launch).and_then(|text| entrypoint(&text)).or_else(on_disk);
    let name = path.as_deref().or(launch.application).and_then(Path::file_name)?;
    Some(ProgramName::new(name.as_bytes()))
}

/// The file may have changed since the start, and a child is not told its path.
fn loaded_manifest(host: &HostProcess, launch: &Launch) -> Option<Vec<u8>> {
    let (symbol, offset) = if launch.is_direct { DIRECT_MANIFEST } else { SGX_MANIFEST };
    let variable = host.symbol(|path| host.is_program(path), symbol)?;
    let start = Addr(host.word(variable.plus(offset)).ok().filter(|start| *start != 0)?);
    let (mut text, mut piece) = (Vec::new(), vec![0; 64 << 10]);
    while (text.len() as u64) < MAX_MANIFEST_BYTES {
        let read = host.read_until_unreadable(start.plus(text.len() as u64), &mut piece);
        let len = memchr::memchr(0, &piece[..read]).unwrap_or(read);
        text.extend(&piece[..len]);
        if len < piece.len() {
            break;
        }
    }
    Some(text)
}

fn entrypoint(manifest: &[u8]) -> Option<PathBuf> {
    #[derive(Deserialize)]
    struct Manifest {
        libos: Libos,
    }
    #[derive(Deserialize)]
    struct Libos {
        entrypoint: PathBuf,
    }
    let parse = |text| toml::from_slice(text).ok().map(|it: Manifest| it.libos.entrypoint);
    let start = memchr::memmem::find(manifest, TRUSTED_FILES).map(|end| &manifest[..=end]);
    start.and_then(parse).or_else(|| parse(manifest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::fake::FakeHost;

    const LOADER: &str = "/usr/lib/gramine/sgx/loader";
    const PAL: &str = "/usr/lib/gramine/sgx/libpal.so";

    fn name(arguments: &[&'static str], on_disk: &str, in_memory: &str) -> Option<ProgramName> {
        let mut host = FakeHost {
            arguments: arguments.into(),
            maps: vec![format!("70000000-70010000 r--p 00000000 08:01 5 {LOADER}")],
            contents: [("dir/db.manifest.sgx", on_disk.into())].into(),
            symbols: [((LOADER, "g_pal_enclave"), 0x100)].into(),
            ..FakeHost::default()
        };
        host.memory.put_words(Addr(0x7000_0110), &[0x9ff0]);
        host.memory.put(Addr(0x9ff0), format!("{in_memory}\0").as_bytes());
        program_name(&host.host())
    }

    #[test]
    fn the_loaded_manifest_counts_over_the_file_and_that_over_the_command_line() {
        let (first, child) = ([LOADER, PAL, "init", "dir/db"], [LOADER, PAL, "child", "7"]);
        let (old, new) = ("libos.entrypoint = '/bin/old'", "[libos]\r\nentrypoint = \"new\"\r\n");
        let named = |name: &str| Some(ProgramName::new(name.as_bytes()));
        assert_eq!(name(&first, new, old), named("old"));
        assert_eq!(name(&first, new, ""), named("new"));
        assert_eq!(name(&first, "libos.entrypoint = 7", "[libos"), named("db"));
        assert_eq!(name(&child, new, old), named("old"));
        assert_eq!(name(&child, new, ""), None);
    }

    #[test]
    fn another_program_called_loader_gets_no_name() {
        let manifest = "libos.entrypoint = 'a'";
        for arguments in [&[LOADER][..], &[LOADER, "data.so", "init", "dir/db"]] {
            assert_eq!(name(arguments, manifest, manifest), None);
        }
    }

    #[test]
    fn the_entrypoint_may_come_before_or_after_the_hashes() {
        let (libos, files) =
            ("[libos]\nentrypoint = '/a'\n", "\n[[sgx.trusted_files]]\nuri = 'x'\n");
        for manifest in [[libos, files, "cut = '"].concat(), [files, libos].concat()] {
            assert_eq!(entrypoint(manifest.as_bytes()), Some("/a".into()));
        }
    }
}
