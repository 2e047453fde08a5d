//! Bounds what one recording adds to the cache, so that no target can fill the disk through it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use sgxprof_core::text::{counted, memory_size};

/// The limits for one kind of file. No user can take all, and so shut the others out.
#[derive(Clone, Copy)]
pub struct Limit {
    pub in_all: u64,
    /// For the files of each user but root and the invoking one.
    pub for_each_user: u64,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub copies: Limit,
    /// For the files of names that stand in for copies, and for the entries' folders.
    pub names: Limit,
}

impl Limits {
    /// A recording of a large service, with its libraries and their DWARF, adds some hundred MiB.
    pub const USUAL: Self = Self {
        copies: Limit { in_all: 4 << 30, for_each_user: 1 << 30 },
        names: Limit { in_all: 512 << 20, for_each_user: 128 << 20 },
    };
}

/// Whose limit a file counts against.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Owner {
    Trusted,
    User(u32),
    /// The names come from an enclave's memory.
    Unknown,
}

pub struct Account {
    limit: Limit,
    spent: HashMap<Owner, u64>,
}

impl Account {
    /// Takes the bytes, if they are within the limits.
    pub fn take(&mut self, owner: Owner, bytes: u64) -> bool {
        let in_all = self.spent.values().sum::<u64>().saturating_add(bytes);
        let spent = self.spent.entry(owner).or_default();
        let fits = in_all <= self.limit.in_all
            && (owner == Owner::Trusted || *spent + bytes <= self.limit.for_each_user);
        *spent += if fits { bytes } else { 0 };
        fits
    }
}

/// The images that one limit has hit.
#[derive(Default)]
pub struct Affected {
    first: Option<PathBuf>,
    count: u64,
}

impl Affected {
    pub fn add(&mut self, name: &Path) {
        self.first.get_or_insert_with(|| name.into());
        self.count += 1;
    }

    fn words(&self) -> Option<String> {
        let first = self.first.as_ref()?.display();
        Some(match self.count - 1 {
            0 => first.to_string(),
            more => format!("{first} and {}", counted(more, "more image")),
        })
    }
}

pub struct Budget {
    pub copies: Account,
    pub names: Account,
    pub with_names_only: Affected,
    pub left_out: Affected,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        let [copies, names] =
            [limits.copies, limits.names].map(|limit| Account { limit, spent: HashMap::new() });
        Self { copies, names, with_names_only: Affected::default(), left_out: Affected::default() }
    }

    /// Says what was left out, if anything.
    pub fn notice(&self) -> Option<String> {
        let parts = [
            self.with_names_only.words().map(|it| format!("only the function names of {it}")),
            self.left_out.words().map(|it| format!("nothing of {it}")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        let Limit { in_all, for_each_user } = self.copies.limit;
        (!parts.is_empty()).then(|| {
            format!(
                "The build-id cache got {}. One recording copies at most {} in all and {} of \
                 each other user's files, and never fills the disk. Keep those files, or pass them \
                 to `sgxprof report` with --image.",
                parts.join(", and "),
                memory_size(in_all),
                memory_size(for_each_user)
            )
        })
    }
}
