//! Reads the paths of files from the LibOS, whose layouts are those of v1.8 and v1.9.
//!
//! An open file is a `libos_handle`, which points at a `libos_dentry`: one name in a folder, with
//! its length, its parent and its mount. A mount's root has no parent, and the `libos_mount` has
//! the path at which it lies and points back at that root. A path is accepted only if all of that
//! agrees. Nothing here allocates.

use crate::addr::Addr;
use crate::file::{MAX_PATH_BYTES, MissingFile};
use crate::ids::ProgramName;
use crate::memory::{Memory, ReadError};

const HANDLE_DENTRY: u64 = 40;
/// From here follow the name, its length, the mount and the parent.
const DENTRY_NAME: u64 = 8;
/// From here follow the path, the URI and the root.
const MOUNT_PATH: u64 = 16;

const NAME_MAX: usize = 255;
const MAX_FOLDERS: usize = 64;
/// Each word in an enclave costs an EDBGRD, and most strings are short.
const STRING_STEP: usize = 32;

impl From<ReadError> for MissingFile {
    fn from(error: ReadError) -> Self {
        if error == ReadError::NotCopied { Self::Unconfirmed } else { Self::Unreadable }
    }
}

pub type PathBuffer = [u8; MAX_PATH_BYTES];

pub fn dentry_of(handle: Addr, memory: &impl Memory) -> Result<Addr, MissingFile> {
    Ok(Addr(memory.word(handle.plus(HANDLE_DENTRY))?))
}

struct Dentry {
    name: Addr,
    name_len: usize,
    mount: Addr,
    parent: Addr,
}

impl Dentry {
    fn read(at: Addr, memory: &impl Memory) -> Result<Self, MissingFile> {
        let [name, name_len, mount, parent] = memory.words(at.plus(DENTRY_NAME))?.map(Addr);
        Ok(Self { name, name_len: name_len.0 as usize, mount, parent })
    }

    fn name<'a>(
        &self,
        memory: &impl Memory,
        buffer: &'a mut [u8; NAME_MAX + 1],
    ) -> Result<&'a [u8], MissingFile> {
        let with_end = buffer.get_mut(..=self.name_len.min(NAME_MAX + 1));
        let with_end = with_end.ok_or(MissingFile::Unreadable)?;
        memory.read(self.name, with_end)?;
        match &*with_end {
            [name @ .., 0] if !name.is_empty() && memchr::memchr2(0, b'/', name).is_none() => {
                Ok(name)
            }
            _ => Err(MissingFile::Unreadable),
        }
    }
}

/// The last part of the path of an open file.
pub fn file_name(handle: Addr, memory: &impl Memory) -> Option<ProgramName> {
    let dentry = Dentry::read(dentry_of(handle, memory).ok()?, memory).ok()?;
    dentry.name(memory, &mut [0; _]).ok().map(ProgramName::new)
}

/// The path by which the program knows the file.
pub fn path<'a>(
    mut at: Addr,
    memory: &impl Memory,
    buffer: &'a mut PathBuffer,
) -> Result<&'a [u8], MissingFile> {
    // The names fill the buffer from its end, and the mount's path from its start.
    let (mut start, mut mount) = (buffer.len(), None);
    for _ in 0..=MAX_FOLDERS {
        let dentry = Dentry::read(at, memory)?;
        if *mount.get_or_insert(dentry.mount) != dentry.mount {
            return Err(MissingFile::Unreadable);
        }
        if dentry.parent == Addr(0) {
            let [path, _uri, root] = memory.words(dentry.mount.plus(MOUNT_PATH))?.map(Addr);
            if root != at {
                return Err(MissingFile::Unreadable);
            }
            let above = string(path, memory, &mut buffer[..start])?;
            let len = above.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
            let end = len + buffer.len() - start;
            buffer.copy_within(start.., len);
            return Ok(if end == 0 { b"/" } else { &buffer[..end] });
        }
        let mut room = [0; _];
        let name = dentry.name(memory, &mut room)?;
        start = start.checked_sub(name.len() + 1).ok_or(MissingFile::TooLong)?;
        buffer[start] = b'/';
        buffer[start + 1..][..name.len()].copy_from_slice(name);
        at = dentry.parent;
    }
    Err(MissingFile::TooLong)
}

/// The host's path in a URI.
pub fn path_in_uri<'a>(
    uri: Addr,
    memory: &impl Memory,
    buffer: &'a mut PathBuffer,
) -> Result<&'a [u8], MissingFile> {
    string(uri, memory, buffer)?.strip_prefix(super::FILE_URI).ok_or(MissingFile::Unreadable)
}

fn string<'a>(at: Addr, memory: &impl Memory, into: &'a mut [u8]) -> Result<&'a [u8], MissingFile> {
    let mut len = 0;
    while len < into.len() {
        let next = at.plus(len as u64);
        let end = into.len().min(len + STRING_STEP.min(next.left_in_page() as usize));
        memory.read(next, &mut into[len..end])?;
        if let Some(more) = memchr::memchr(0, &into[len..end]) {
            return Ok(&into[..len + more]);
        }
        len = end;
    }
    Err(MissingFile::TooLong)
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::memory::fake::FakeMemory;

    const MOUNT: Addr = Addr(0x10_0000);

    fn dentry(depth: usize) -> Addr {
        MOUNT.plus(0x1000 + 0x200 * depth as u64)
    }

    /// Puts a mount and an open file below it into memory, and returns the handle.
    pub fn open(memory: &mut FakeMemory, mount: &str, names: &[&str]) -> Addr {
        let (path, handle) = (MOUNT.plus(0x100), MOUNT.plus(0x40));
        memory.put_words(MOUNT.plus(MOUNT_PATH), &[path.0, 0, dentry(0).0]);
        memory.put(path, format!("{mount}\0").as_bytes());
        for (depth, name) in ["root"].iter().chain(names).enumerate() {
            let (at, parent) = (dentry(depth), depth.checked_sub(1).map_or(Addr(0), dentry));
            memory.put_words(at, &[0, at.0 + 64, name.len() as u64, MOUNT.0, parent.0]);
            memory.put(at.plus(64), format!("{name}\0").as_bytes());
        }
        memory.put_words(handle.plus(HANDLE_DENTRY), &[dentry(names.len()).0]);
        handle
    }

    fn read(mount: &str, names: &[&str], damage: &[(Addr, u64)]) -> Result<String, MissingFile> {
        let mut memory = FakeMemory::default();
        let handle = open(&mut memory, mount, names);
        damage.iter().for_each(|(at, word)| memory.put_words(*at, &[*word]));
        let mut buffer = [0; _];
        let path = path(dentry_of(handle, &memory)?, &memory, &mut buffer)?;
        assert!(memory.words_read.get() < 1000);
        Ok(String::from_utf8_lossy(path).into())
    }

    #[test]
    fn a_path_is_the_mounts_and_the_names_below_it() {
        for (mount, names, expected) in [
            ("/data", &["db", "a b.é"][..], "/data/db/a b.é"),
            ("/data//", &["a"], "/data/a"),
            ("/", &["etc", "hosts"], "/etc/hosts"),
            ("/app", &[], "/app"),
            ("/", &[], "/"),
        ] {
            assert_eq!(read(mount, names, &[]).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn a_long_or_circular_path_is_refused_and_not_cut() {
        let name = "n".repeat(NAME_MAX);
        assert_eq!(read("/m", &[name.as_str(); 3], &[]).map(|path| path.len()), Ok(770));
        assert_eq!(read("/m", &[name.as_str(); 4], &[]), Err(MissingFile::TooLong));
        let circle = [(dentry(1).plus(32), dentry(2).0)];
        assert_eq!(read("/m", &["a", "b"], &circle), Err(MissingFile::TooLong));
    }

    #[test]
    fn records_that_disagree_give_no_path() {
        let length = dentry(1).plus(16);
        for damage in [
            (length, 2),
            (length, 4),
            (length, u64::MAX),
            (dentry(1).plus(24), MOUNT.0 + 8),
            (dentry(1).plus(32), 0),
            (dentry(1).plus(8), 0),
        ] {
            assert_eq!(read("/m", &["abc"], &[damage]), Err(MissingFile::Unreadable), "{damage:?}");
        }
    }

    #[test]
    fn any_damage_takes_few_reads() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let mut near = || dentry(random.usize(..4)).plus(8 * random.u64(..10));
            let damage = [(near(), near().0), (near(), near().0 % 300)];
            assert!(
                read("/m", &["a", "b", "c"], &damage).map_or(0, |it| it.len()) <= MAX_PATH_BYTES
            );
        }
    }
}
