//! The file on which a library OS was working at a sample.

use serde::{Deserialize, Serialize};

/// The longest path that is read. A longer one is not cut, since two files could then look alike.
pub const MAX_PATH_BYTES: usize = 1024;

/// Bytes that are not UTF-8 are written as `\xff`, so that two such paths stay apart.
pub fn path_text(path: &[u8]) -> String {
    let text =
        |chunk: std::str::Utf8Chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    path.utf8_chunks().map(text).collect()
}

/// Why a sample that was, or may have been, working on a file does not name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissingFile {
    /// The layout of this build's structures is not known.
    UnknownVersion,
    /// The stack was copied, and unwound after the thread had run on.
    NotReady,
    /// No frame held the file any more.
    NotHeld,
    /// The structures could not be read, or contradicted each other.
    Unreadable,
    TooLong,
    // A report concludes the rest from the stack.
    NoSymbols,
    Unconfirmed,
    EnclaveNotRead,
    #[serde(other)]
    NotRecorded,
}

impl MissingFile {
    /// The name of its row in a table of files.
    pub fn row_name(self) -> &'static str {
        match self {
            Self::UnknownVersion => "[no name: unknown version of Gramine]",
            Self::NotReady => "[no name: Gramine's code was still being loaded]",
            Self::NotHeld => "[no name: no frame held the file]",
            Self::Unreadable => "[no name: Gramine's record was unreadable]",
            Self::TooLong => "[no name: the path is too long]",
            Self::NotRecorded => "[no name: the recording has none]",
            Self::NoSymbols => "[not known: the library OS has no symbols]",
            Self::Unconfirmed => "[not known: the stack is unconfirmed]",
            Self::EnclaveNotRead => "[not known: the enclave was not read]",
        }
    }
}

/// How one of Gramine's functions is told its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileArgument {
    /// The first argument is an open file.
    Handle,
    /// The first argument is an entry of a folder.
    Entry,
    /// The first argument is a handle that is yet to be filled, and the second an entry.
    SecondEntry,
    /// The first argument is the URI of a file of the host.
    Uri,
}

/// The functions of Gramine's LibOS that work on one file. A sample belongs to the innermost.
pub const FILE_FUNCTIONS: &[(&str, FileArgument)] = {
    use FileArgument::{Entry, Handle, SecondEntry};
    &[
        ("chroot_lookup", Entry),
        ("chroot_open", SecondEntry),
        ("chroot_creat", SecondEntry),
        ("chroot_read", Handle),
        ("chroot_write", Handle),
        ("chroot_flush", Handle),
        ("chroot_unlink", Entry),
        ("chroot_encrypted_lookup", Entry),
        ("chroot_encrypted_open", SecondEntry),
        ("chroot_encrypted_creat", SecondEntry),
        ("chroot_encrypted_read", Handle),
        ("chroot_encrypted_write", Handle),
        ("chroot_encrypted_flush", Handle),
        ("chroot_encrypted_truncate", Handle),
        ("chroot_encrypted_close", Handle),
        ("chroot_encrypted_rename", Entry),
        ("chroot_encrypted_unlink", Entry),
        ("tmpfs_read", Handle),
        ("tmpfs_write", Handle),
        ("tmpfs_truncate", Handle),
        ("generic_truncate", Handle),
        ("generic_emulated_mmap", Handle),
        ("generic_emulated_msync", Handle),
    ]
};
