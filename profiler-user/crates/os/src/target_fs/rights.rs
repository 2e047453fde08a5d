//! Which files a process could read by itself. We open the paths that it supplies as root, and must
//! not get further with them than it would.
//!
//! This goes by owners and modes alone. Access control lists and security modules are not asked.

use std::fs::{self, Metadata};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use sgxprof_core::ids::Pid;

use crate::procfs::{self, Status};

/// These are the bits of `CAP_DAC_OVERRIDE` and `CAP_DAC_READ_SEARCH`.
const OVERRIDING: u64 = 0b110;

/// The initial user namespace has every id but -1.
const ALL_IDS: Range<u64> = 0..u32::MAX as u64;

/// The default is the rights that everybody has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileRights {
    user: Option<u32>,
    groups: Vec<u32>,
    /// The users and the groups whose files a capability opens: those of its user namespace.
    overridden: [Vec<Range<u64>>; 2],
}

impl FileRights {
    pub fn of(pid: Pid) -> Option<Self> {
        let status = Status::read(&procfs::live_entry(pid, "status"))?;
        Self::parse(&status, |name| fs::read_to_string(procfs::live_entry(pid, name)).ok())
    }

    fn parse(status: &Status, read_map: impl Fn(&'static str) -> Option<String>) -> Option<Self> {
        // The fourth id is the one for files.
        let for_files = |name| numbers(status.field(name)?).nth(3);
        let groups = numbers(status.field("Groups")?).chain([for_files("Gid")?]).collect();
        let capabilities = status.capabilities()?;
        // A kernel without user namespaces has no such files.
        let ids = |name| read_map(name).map_or(vec![ALL_IDS], |map| mapped_ids(&map));
        let overridden = (capabilities & OVERRIDING != 0).then(|| ["uid_map", "gid_map"].map(ids));
        let overridden = overridden.unwrap_or_default();
        Some(Self { user: Some(for_files("Uid")?), groups, overridden })
    }

    pub(super) fn are_unlimited(&self) -> bool {
        self.overridden.iter().all(|ids| ids.contains(&ALL_IDS))
    }

    /// Whether it may read this file, or pass through this folder.
    pub(super) fn allow(&self, file: &Metadata) -> bool {
        self.allow_bit(if file.is_dir() { 1 } else { 4 }, file.mode(), [file.uid(), file.gid()])
    }

    fn allow_bit(&self, bit: u32, mode: u32, owners @ [user, group]: [u32; 2]) -> bool {
        let shift = match () {
            () if self.user == Some(user) => 6,
            () if self.groups.contains(&group) => 3,
            () => 0,
        };
        let holds =
            |(ids, id): (&Vec<Range<u64>>, u32)| ids.iter().any(|range| range.contains(&id.into()));
        (mode >> shift) & bit != 0 || self.overridden.iter().zip(owners).all(holds)
    }
}

fn numbers(text: &str) -> impl Iterator<Item = u32> {
    text.split_whitespace().map_while(|word| word.parse().ok())
}

/// Each line has the first id inside the namespace, the same id as we see it, and a count.
fn mapped_ids(map: &str) -> Vec<Range<u64>> {
    let range = |line| {
        let mut fields = numbers(line).skip(1).map(u64::from);
        let (first, count) = (fields.next()?, fields.next()?);
        Some(first..first + count)
    };
    map.lines().filter_map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rights(capabilities: &str, map: &str) -> FileRights {
        let status = format!(
            "Name:\tUid: 0 0 0 0\nUid:\t1\t2\t3\t1000\nGid:\t1\t2\t3\t100\nGroups:\t7 8 \n\
             CapEff:\t{capabilities}\n"
        );
        FileRights::parse(&Status::new(status.as_bytes()), |_| Some(map.into())).unwrap()
    }

    #[test]
    fn the_first_class_that_fits_decides() {
        let user = rights("0", "0 0 4294967295");
        let may_read = |mode, owners| user.allow_bit(4, mode, owners);
        assert!(may_read(0o400, [1000, 0]) && may_read(0o040, [0, 100]) && may_read(0o040, [0, 8]));
        assert!(!may_read(0o044, [1000, 0]) && !may_read(0o404, [0, 7]));
        assert!(may_read(0o004, [0, 0]) && !may_read(0o773, [0, 0]));
        assert!(!FileRights::default().allow_bit(4, 0o440, [0, 0]));
    }

    #[test]
    fn a_capability_counts_only_within_its_namespace() {
        assert!(rights("1ffffffffff", "0 0 4294967295").are_unlimited());
        let contained = rights("1ffffffffff", "0 1000 1\n1 100000 65536\n");
        assert!(!contained.are_unlimited());
        assert!(contained.allow_bit(4, 0, [100_033, 100_033]));
        assert!(!contained.allow_bit(4, 0o600, [0, 0]));
    }
}
