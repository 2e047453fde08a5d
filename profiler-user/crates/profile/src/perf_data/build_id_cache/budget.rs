//! Bounds what one recording adds to the cache, so that no target can fill the disk through it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use sgxprof_core::text::{counted, memory_size};

/// The limits for one kind of file. No user can take all, and so shut the others out.
#[derive(Clone, Copy)]
pub struct ByteLimit {
    pub total: u64,
    /// This limits the files of each user but root and the invoking one.
    pub per_user: u64,
}

#[derive(Clone, Copy)]
pub struct CacheLimits {
    pub copies: ByteLimit,
    /// This limits the symbol-only files that stand in for copies, and the entries' folders.
    pub names: ByteLimit,
}

impl CacheLimits {
    /// A recording of a large service, with its libraries and their DWARF, adds some hundred MiB.
    pub const DEFAULT: Self = Self {
        copies: ByteLimit { total: 4 << 30, per_user: 1 << 30 },
        names: ByteLimit { total: 512 << 20, per_user: 128 << 20 },
    };
}

/// Whose limit a file counts against.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileOwner {
    Trusted,
    User(u32),
    /// The names come from an enclave's memory.
    Unknown,
}

pub struct Quota {
    limit: ByteLimit,
    spent: HashMap<FileOwner, u64>,
}

impl Quota {
    /// Takes the bytes, if they are within the limits.
    pub fn take(&mut self, owner: FileOwner, bytes: u64) -> bool {
        let total = self.spent.values().sum::<u64>().saturating_add(bytes);
        let spent = self.spent.entry(owner).or_default();
        let fits = total <= self.limit.total
            && (owner == FileOwner::Trusted || *spent + bytes <= self.limit.per_user);
        *spent += if fits { bytes } else { 0 };
        fits
    }
}

/// The images that one limit has hit.
#[derive(Default)]
pub struct AffectedImages {
    first: Option<PathBuf>,
    count: u64,
}

impl AffectedImages {
    pub fn add(&mut self, name: &Path) {
        self.first.get_or_insert_with(|| name.into());
        self.count += 1;
    }

    /// Says `what` the cache got of them, if there are any.
    fn words(&self, what: &str) -> Option<String> {
        let first = self.first.as_ref()?.display();
        Some(match self.count - 1 {
            0 => format!("{what} of {first}"),
            more => format!("{what} of {first} and {}", counted(more, "more image")),
        })
    }
}

pub struct Budget {
    pub copies: Quota,
    pub names: Quota,
    pub with_names_only: AffectedImages,
    pub without_parts: AffectedImages,
    pub left_out: AffectedImages,
}

impl Budget {
    pub fn new(limits: CacheLimits) -> Self {
        let [copies, names] =
            [limits.copies, limits.names].map(|limit| Quota { limit, spent: HashMap::new() });
        let (with_names_only, without_parts, left_out) = Default::default();
        Self { copies, names, with_names_only, without_parts, left_out }
    }

    /// Says what was left out, if anything.
    pub fn notice(&self) -> Option<String> {
        let names = self.with_names_only.words("only the function names");
        let dwarf = self.without_parts.words("only a part of the DWARF");
        let parts =
            Vec::from_iter(names.into_iter().chain(dwarf).chain(self.left_out.words("nothing")));
        let ByteLimit { total, per_user } = self.copies.limit;
        (!parts.is_empty()).then(|| {
            format!(
                "The build-id cache got {}. One recording copies at most {} in all and {} of \
                 each other user's files, and never fills the disk. Keep those files, or pass them \
                 to `sgxprof report` with --image.",
                parts.join(", and "),
                memory_size(total),
                memory_size(per_user)
            )
        })
    }
}
