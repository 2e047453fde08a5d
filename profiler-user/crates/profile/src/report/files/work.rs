//! Tells from a stack what Gramine was doing to a file.

use serde::Serialize;
use sgxprof_core::file::{FILE_FUNCTIONS, MissingFile};
use sgxprof_core::marker::Marker;

use crate::aggregate::StackFrame;
use crate::model::Function;

/// A stack of a trusted file can look like that of a plain one, so the greater of two holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    Plain,
    Trusted,
    Encrypted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileWork {
    /// All that a trusted file costs, apart from reading it from the host.
    Hashing,
    /// All that an encrypted file costs in either direction, apart from the host's reads and writes.
    Encrypting,
    /// Opening, reading, writing, mapping and flushing, with the OCALLs and the kernel's time.
    Moving,
}

/// What a function says of the stacks that pass through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Other,
    /// It hands bytes to the host, or gets them from there.
    Stream,
    Works(FileKind, FileWork),
    /// Work on a file may lie behind it.
    Hides(MissingFile),
}

pub(super) fn role_of(function: &Function) -> Role {
    use {FileKind as Kind, FileWork as Work};
    // A compiler's copies of a function have suffixes such as `.part.0`.
    let name = function.identity.name.split('.').next().unwrap_or_default();
    let begins = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    match (&*function.image, name) {
        ("", _) if name == Marker::Unconfirmed.name() => Role::Hides(MissingFile::Unconfirmed),
        ("", _) if name == Marker::Enclave.name() => Role::Hides(MissingFile::EnclaveNotRead),
        ("libpal.so", _) if begins(&["PalStream", "_PalStream"]) => Role::Stream,
        ("libpal.so", "_PalValidateEntrypoint") => Role::Works(Kind::Trusted, Work::Hashing),
        ("libpal.so", "load_entrypoint") => Role::Works(Kind::Plain, Work::Moving),
        ("libsysdb.so", _) => match name {
            _ if function.is_nameless() => Role::Hides(MissingFile::NoSymbols),
            "read_file_exact" | "cb_read" | "cb_write" | "cb_fsync" | "cb_truncate" => Role::Stream,
            "load_trusted_file" | "read_and_verify_trusted_file" => {
                Role::Works(Kind::Trusted, Work::Hashing)
            }
            _ if begins(&["pf_", "ipf_", "encrypted_file_"]) => {
                Role::Works(Kind::Encrypted, Work::Encrypting)
            }
            _ if !FILE_FUNCTIONS.iter().any(|(known, _)| *known == name) => Role::Other,
            _ if begins(&["chroot_encrypted_"]) => Role::Works(Kind::Encrypted, Work::Moving),
            _ => Role::Works(Kind::Plain, Work::Moving),
        },
        _ => Role::Other,
    }
}

/// The roles go from the leaf to the root. Returns `None` if the stack is about no file.
pub(super) fn work_of(
    roles: impl Iterator<Item = Role>,
) -> Option<Result<(FileKind, FileWork), MissingFile>> {
    let mut is_moving = false;
    for role in roles {
        match role {
            Role::Other => {}
            Role::Stream => is_moving = true,
            Role::Works(kind, _) if is_moving => return Some(Ok((kind, FileWork::Moving))),
            Role::Works(kind, work) => return Some(Ok((kind, work))),
            Role::Hides(why) => return Some(Err(why)),
        }
    }
    None
}
