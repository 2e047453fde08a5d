//! Writes a pack: one archive with a recording and the files that have its symbols.
//! docs/formats.md describes the format.

mod additions;

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use nix::unistd::geteuid;
use serde::Serialize;
use sgxprof_core::image::{BuildId, Content, Digest};
use sgxprof_core::text::{counted, printable, shell_word, size};
use sgxprof_os::image_file;
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::sudo::{IfExists, InvokingUser};
use sgxprof_os::target_fs::{FileRights, Root, open_regular};

use self::additions::Sources;
use crate::debug_info::{Debuginfod, Part};
use crate::perf_data::{
    CacheFolder, Contents, Description, GeneratedFile, NamesFile, OverwriteGuard, copy_with_id,
    is_copy,
};

const FORMAT_VERSION: u32 = 1;
const SUFFIX: &str = "tar.gz";

pub const MANIFEST: &str = "sgxprof-pack.json";
pub const RECORDING: &str = "perf.data";
pub const SYMBOLS: &str = "symbols";

#[derive(Serialize)]
struct Manifest {
    version: u32,
    recording: &'static str,
    symbols: &'static str,
    images: Vec<PackedImage>,
}

#[derive(Serialize)]
struct PackedImage {
    path: String,
    build_id: String,
    /// The paths within the folder of symbols. There are none if the image was not found.
    files: Vec<PathBuf>,
}

/// A pack that has been written.
pub struct Pack {
    path: PathBuf,
    bytes: u64,
    samples: u64,
    images: Vec<PackedImage>,
    notes: Vec<String>,
}

pub fn default_path(recording: &Path) -> PathBuf {
    recording.with_added_extension(SUFFIX)
}

/// Returns the one folder that a pack unpacks to. It never has a recording's name.
fn top_folder(pack: &Path) -> PathBuf {
    let name = pack.file_name().unwrap_or_default().to_string_lossy();
    let stem =
        [".tar.gz", ".tgz"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    format!("{stem}.pack").into()
}

impl Pack {
    pub fn write(input: &Path, output: &Path, user: &InvokingUser) -> Result<Self> {
        let cannot_pack = || format!("cannot pack {}", input.display());
        let mut recording =
            open_regular(input).and_then(OverwriteGuard::new).with_context(cannot_pack)?;
        let contents = Contents::read(&mut recording).with_context(cannot_pack)?;
        ensure!(
            contents.samples == 0 || !contents.images.is_empty(),
            "{}: its mappings have no build ids, so sgxprof did not record it; try `perf archive`",
            cannot_pack()
        );
        ensure!(
            output.canonicalize().ok() != input.canonicalize().ok(),
            "-o names the recording itself; name another file"
        );
        let cache = CacheFolder::of(user)?;
        let file = user.create(output, IfExists::KeepAsOld)?;
        let sources = Sources { cache, servers: Debuginfod::from_environment(user) };
        Self::fill(&mut recording, &contents, &file, output, &sources, user)
            .inspect_err(|_| remove_unfinished(output))
    }

    /// Packs a recording of our own into the empty `file`, which will be called `output`. It asks
    /// no server.
    pub fn of_open(
        recording: &mut File,
        file: &File,
        output: &Path,
        user: &InvokingUser,
    ) -> Result<Self> {
        let contents = Contents::read(recording)?;
        let sources = Sources { cache: CacheFolder::of(user)?, servers: None };
        Self::fill(recording, &contents, file, output, &sources, user)
    }

    fn fill(
        recording: &mut (impl Read + Seek + Send),
        contents: &Contents,
        file: &File,
        output: &Path,
        sources: &Sources,
        user: &InvokingUser,
    ) -> Result<Self> {
        let mut archive = Archive::new(file, top_folder(output));
        // The recording and the cache name files, and must not get at any that their owner cannot.
        let fill = || {
            archive.add(RECORDING.as_ref(), contents.len, contents.bytes(recording)?)?;
            let images = contents.images.iter().map(|(id, path)| {
                archive.add_image(sources, (id, path), contents.descriptions.get(id))
            });
            let mut images: Vec<_> = images.filter_map(Result::transpose).collect::<Result<_>>()?;
            for file in contents.names.files() {
                images.push(archive.add_generated(&file)?);
            }
            archive.finish(images)
        };
        let images = (user.with_own_rights(fill).flatten())
            .with_context(|| format!("cannot write {}", output.display()))?;
        let bytes = file.metadata()?.len();
        let notes = sources.servers.iter().flat_map(Debuginfod::notes).collect();
        Ok(Self { path: output.into(), bytes, samples: contents.samples, images, notes })
    }

    pub fn text(&self) -> String {
        let (missing, kept): (Vec<_>, Vec<_>) =
            self.images.iter().partition(|image| image.files.is_empty());
        let mut lines = vec![format!(
            "Packed {} and {} into {} ({}).",
            counted(self.samples, "sample"),
            counted(kept.len() as u64, "image"),
            printable(&self.path.to_string_lossy()),
            size(self.bytes)
        )];
        lines.extend(missing.iter().map(|PackedImage { path, build_id, .. }| {
            format!(
                "Note: {} (build id {build_id}) is not in perf's build-id cache, so its frames \
                 will have no names. Run `sgxprof pack` on the machine and as the user that recorded.",
                printable(path)
            )
        }));
        lines.extend(self.notes.iter().map(|note| format!("Note: {}", printable(note))));
        let folder = top_folder(&self.path);
        let name = Path::new(self.path.file_name().unwrap_or_default());
        lines.push(printable(&format!(
            "To read it anywhere: sgxprof report -i {0}, or tar xf {0} && perf --buildid-dir {1} report -i {2}",
            shell_word(name),
            shell_word(&folder.join(SYMBOLS)),
            shell_word(&folder.join(RECORDING))
        )));
        lines.join("\n")
    }
}

/// Opens an image in order to copy it. Its path is the target's and may mean another file here, so
/// it is not opened with root's rights.
pub fn open_recorded(path: &Path) -> io::Result<File> {
    match geteuid().is_root() && !InvokingUser::detect().is_under_sudo() {
        true => Root::own(FileRights::default())?.open(path),
        false => open_regular(path),
    }
}

fn remove_unfinished(path: &Path) {
    if path.is_file() {
        // The error that led here is the one to report.
        let _ = std::fs::remove_file(path);
    }
}

struct Archive<'a> {
    tar: tar::Builder<GzEncoder<BufWriter<&'a File>>>,
    folder: PathBuf,
    unix_time: u64,
}

impl<'a> Archive<'a> {
    fn new(file: &'a File, folder: PathBuf) -> Self {
        let tar = tar::Builder::new(GzEncoder::new(BufWriter::new(file), Compression::fast()));
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { tar, folder, unix_time }
    }

    fn add(&mut self, name: &Path, len: u64, bytes: impl Read) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(len);
        header.set_mode(0o600);
        header.set_mtime(self.unix_time);
        // perf reads only files of root or of its user, and tar keeps the owner only for root.
        header.set_uid(0);
        header.set_gid(0);
        let mut bytes = bytes.take(len);
        self.tar.append_data(&mut header, self.folder.join(name), &mut bytes)?;
        ensure!(bytes.limit() == 0, "{} shrank while it was read", name.display());
        Ok(())
    }

    fn add_whole(&mut self, name: &Path, mut file: &File) -> Result<()> {
        file.rewind()?;
        self.add(name, file.metadata()?.len(), file)
    }

    /// Adds a file of an image. perf must find `id` in it, and we the `digest` that was recorded.
    fn add_file(
        &mut self,
        name: &Path,
        mut file: &File,
        id: &BuildId,
        digest: Option<&Digest>,
    ) -> Result<()> {
        file.rewind()?;
        let (version, len) = (image_file::version(file)?, file.metadata()?.len());
        if image_file::build_id(file)?.as_ref() == Some(id) {
            self.add(name, len, file)?;
        } else {
            let mut copy = tempfile::tempfile().context("cannot make a file in TMPDIR")?;
            copy_with_id(file, len, &copy, id, digest, false)?;
            copy.rewind()?;
            self.add(name, copy.metadata()?.len(), copy)?;
        }
        let is_same = || digest.is_none() || is_copy(file, digest);
        ensure!(
            version.holds_for(&DiskFile(file), is_same),
            "an image was overwritten while it was packed; try again"
        );
        Ok(())
    }

    fn add_image(
        &mut self,
        sources: &Sources,
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
    ) -> Result<Option<PackedImage>> {
        let (mut files, digests) = (Vec::new(), description.and_then(Description::digests));
        let recorded = sources.cache.files_of((id, path), description, open_recorded);
        let additions = sources.additions(&recorded, (id, path), description);
        let entry = CacheFolder::at(PathBuf::new()).entry_of(id);
        if let Some(debug) = &additions.debug {
            files.push(entry.join(CacheFolder::DEBUG_FILE));
            self.add_file(&Path::new(SYMBOLS).join(&files[0]), debug, id, None)?;
        }
        let is_replaced = |found: &NamesFile| found.is_debug_file() && additions.debug.is_some();
        for found in recorded.into_iter().filter(|found| !is_replaced(found)) {
            let place = Path::new(SYMBOLS).join(&found.place);
            let digest = match found.is_debug_file() {
                true => digests.and_then(|digests| digests.debug.as_ref()),
                false => digests.map(|digests| &digests.file),
            };
            match found.content {
                Content::File(file) => {
                    self.add_file(&place, &image_file::duplicate(&*file)?, id, digest)?
                }
                Content::Generated(bytes) => self.add(&place, bytes.len() as u64, &*bytes)?,
                Content::NoFile(_) => continue,
            }
            files.push(found.place);
        }
        let mut added = Ok(());
        additions.others(sources, id, |Part { name, file }| {
            let place = entry.join(name);
            added = self.add_whole(&Path::new(SYMBOLS).join(&place), &file);
            files.push(place);
            added.is_ok()
        });
        added?;
        // An enclave image that had no file and no exported names has nothing to miss.
        let has_nothing = files.is_empty() && description.is_some() && digests.is_none();
        let (path, build_id) = (path.to_string_lossy().into(), id.to_string());
        Ok((!has_nothing).then_some(PackedImage { path, build_id, files }))
    }

    fn add_generated(&mut self, file: &GeneratedFile) -> Result<PackedImage> {
        let GeneratedFile { name, id, bytes } = file;
        self.add(&Path::new(SYMBOLS).join(file.place()), bytes.len() as u64, &**bytes)?;
        let (path, build_id) = (name.to_string_lossy().into(), id.to_string());
        Ok(PackedImage { path, build_id, files: vec![file.place()] })
    }

    fn finish(mut self, images: Vec<PackedImage>) -> Result<Vec<PackedImage>> {
        let manifest =
            Manifest { version: FORMAT_VERSION, recording: RECORDING, symbols: SYMBOLS, images };
        let text = serde_json::to_string_pretty(&manifest)? + "\n";
        self.add(MANIFEST.as_ref(), text.len() as u64, text.as_bytes())?;
        self.tar.into_inner()?.finish()?.flush()?;
        Ok(manifest.images)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpacking_never_overwrites_the_recording() {
        let default = default_path("out/perf.data".as_ref());
        assert_eq!(default, Path::new("out/perf.data.tar.gz"));
        for (pack, folder) in [
            (&*default, "perf.data.pack"),
            ("a b.tgz".as_ref(), "a b.pack"),
            ("x".as_ref(), "x.pack"),
        ] {
            assert_eq!(top_folder(pack), Path::new(folder));
        }
    }
}
