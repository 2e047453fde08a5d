//! Control groups, and the containers that they stand for.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sgxprof_core::ids::Pid;

use crate::procfs;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTAINER_ID_LEN: usize = 64;
const MAX_CGROUPS: usize = 200_000;

/// A cgroup with its descendants, by its path as `/proc/pid/cgroup` writes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// Finds a cgroup by its folder under `/sys/fs/cgroup`, or its path as `/proc/pid/cgroup` shows it.
    pub fn named(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        let path = text.trim().strip_prefix("0::").map_or(path, Path::new);
        let within = path.strip_prefix(MOUNT).or_else(|_| path.strip_prefix("/")).unwrap_or(path);
        let folder = Path::new(MOUNT).join(within);
        if within.starts_with("..") || !folders_match_paths() {
            let cgroup = Self(Path::new("/").join(within));
            ensure!(
                procfs::all_processes().any(|pid| cgroup.holds(pid)),
                "no process that sgxprof can see is in a cgroup {}. Give the path that \
                 `cat /proc/PID/cgroup` shows here, or run it in the host's cgroup namespace \
                 (--cgroupns=host)",
                cgroup.0.display()
            );
            return Ok(cgroup);
        }
        if folder.is_dir() {
            return Self::of_folder(&folder.canonicalize()?);
        }
        ensure!(
            hierarchies().iter().any(|hierarchy| hierarchy.join(within).is_dir()),
            "there is no cgroup {}; `cat /proc/PID/cgroup` shows a process's cgroup{}",
            folder.display(),
            procfs::namespace_hint()
        );
        Ok(Self(Path::new("/").join(within)))
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        ensure!(
            procfs::in_initial_pid_namespace() || !has_only_hidden_members(folder),
            "the processes in {} are outside sgxprof's PID namespace. {}",
            folder.display(),
            procfs::HOST_PID_ADVICE
        );
        let within = hierarchies().iter().find_map(|hierarchy| folder.strip_prefix(hierarchy).ok());
        let within = within.with_context(|| format!("{} is not a cgroup", folder.display()))?;
        Ok(Self(Path::new("/").join(within)))
    }

    /// Finds a container's cgroup by its id or the start of that, with or without Kubernetes's prefix
    /// (`containerd://`).
    pub fn of_container(id: &str) -> Result<Self> {
        let id = id.trim().rsplit("://").next().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "`{id}` is not a container's id; `docker ps` or `crictl ps` shows the id for a name"
        );
        let named = |path: &Path| {
            container_id(path.file_name()?.to_str()?)
                .filter(|full| full.starts_with(&id))
                .map(String::from)
        };
        // The processes tell even where our /sys/fs/cgroup shows only our own container.
        let mut found = BTreeMap::new();
        for path in procfs::all_processes().flat_map(cgroups_of) {
            for cgroup in path.ancestors() {
                found.extend(named(cgroup).map(|full| (full, Ok(Self(cgroup.into())))));
            }
        }
        for folder in folders_below(MOUNT.as_ref()) {
            if let Some(full) = named(&folder) {
                found.entry(full).or_insert_with(|| Self::named(&folder));
            }
        }
        ensure!(
            found.len() < 2,
            "the ids of {} containers begin with {id}; give more digits of the id",
            found.len()
        );
        found.into_values().next().with_context(|| {
            format!(
                "no running container's id begins with {id}; `docker ps` or `crictl ps` lists them{}",
                procfs::namespace_hint()
            )
        })?
    }

    pub fn holds(&self, pid: Pid) -> bool {
        cgroups_of(pid).iter().any(|path| self.contains(path))
    }

    /// A cgroup outside our cgroup namespace has a path that begins with `/..`.
    fn contains(&self, path: &Path) -> bool {
        path.strip_prefix(&self.0).is_ok_and(|rest| !rest.starts_with(".."))
    }
}

fn folders_below(top: &Path) -> impl Iterator<Item = PathBuf> {
    let folders =
        walkdir::WalkDir::new(top).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    folders.take(MAX_CGROUPS).flatten().map(walkdir::DirEntry::into_path)
}

/// Cgroup v2 lists a process outside our PID namespace as 0.
fn has_only_hidden_members(folder: &Path) -> bool {
    let lists = folders_below(folder)
        .filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
    let lists: String = lists.collect();
    !lists.is_empty() && lists.lines().all(|pid| pid == "0")
}

/// Whether a folder's place under the mount is the path that `/proc` gives for it. It is not if the
/// mount shows more or less than our cgroup namespace, or if there is none.
fn folders_match_paths() -> bool {
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    mounts_match_paths(&String::from_utf8_lossy(&mounts))
}

fn mounts_match_paths(mountinfo: &str) -> bool {
    let mut roots = BTreeMap::new();
    for line in mountinfo.lines().filter(|line| line.contains(" - cgroup")) {
        // A later mount hides an earlier one in its place.
        if let [_, _, _, root, place, ..] = Vec::from_iter(line.split(' '))[..]
            && place.starts_with(MOUNT)
        {
            roots.insert(place, root);
        }
    }
    !roots.is_empty() && roots.values().all(|root| *root == "/")
}

/// Returns the one hierarchy of cgroup v2, or all hierarchies of v1.
fn hierarchies() -> Vec<PathBuf> {
    if Path::new(MOUNT).join("cgroup.procs").exists() {
        return vec![MOUNT.into()];
    }
    fs::read_dir(MOUNT).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Returns text that has a line `ID:CONTROLLERS:PATH` for each hierarchy.
fn membership(pid: Pid) -> String {
    String::from_utf8_lossy(&fs::read(procfs::live_entry(pid, "cgroup")).unwrap_or_default()).into()
}

fn cgroups_of(pid: Pid) -> Vec<PathBuf> {
    membership(pid).lines().filter_map(|line| Some(line.splitn(3, ':').nth(2)?.into())).collect()
}

/// The cgroup to which a process's memory is charged.
#[derive(Debug, PartialEq, Eq)]
pub struct MemoryCgroup {
    is_v1: bool,
    path: PathBuf,
}

impl MemoryCgroup {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(&membership(pid))
    }

    fn parse(membership: &str) -> Option<Self> {
        let path_with = |wanted: &str| {
            let mut lines =
                membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) =
                lines.find(|(all, _)| all.split(',').any(|controller| controller == wanted))?;
            Some(Self { is_v1: !wanted.is_empty(), path: path.into() })
        };
        path_with("memory").or_else(|| path_with(""))
    }

    pub fn root(self) -> Self {
        Self { path: "/".into(), ..self }
    }

    fn mount(&self) -> PathBuf {
        Path::new(MOUNT).join(if self.is_v1 { "memory" } else { "" })
    }

    /// Returns `None` if the mount does not show the cgroup where its path says.
    pub fn folder(&self) -> Option<PathBuf> {
        let within = self.path.strip_prefix("/").ok().filter(|within| !within.starts_with(".."))?;
        folders_match_paths().then(|| self.mount().join(within))
    }

    /// Returns the folder of our own memory cgroup. In a container that may be the mount itself.
    pub fn own_folder() -> Option<PathBuf> {
        Self::of(procfs::own_pid()).map(|own| own.folder().unwrap_or_else(|| own.mount()))
    }
}

/// The id of the innermost container that holds the process.
pub fn container_of(pid: Pid) -> Option<String> {
    cgroups_of(pid).iter().find_map(|path| {
        path.iter().rev().find_map(|name| container_id(name.to_str()?)).map(String::from)
    })
}

/// Finds the id in the name of a container's cgroup. The cgroup of its monitor, conmon, has the id
/// in its name too, but does not count.
fn container_id(name: &str) -> Option<&str> {
    let id = name.strip_suffix(".scope").unwrap_or(name).rsplit(['-', ':']).next()?;
    let is_id = id.len() == CONTAINER_ID_LEN && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_id && !name.contains("conmon")).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_namespace_hides_what_is_above_it() {
        let contains = |outer: &str, path: &str| Cgroup(outer.into()).contains(path.as_ref());
        assert!(contains("/", "/a") && contains("/../b", "/../b/c"));
        assert!(!contains("/", "/../b") && !contains("/..", "/../../c"));
        let mount = |root| format!("30 24 0:26 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
        assert!(mounts_match_paths(&(mount("/../..") + &mount("/"))));
        assert!(!mounts_match_paths(&mount("/../..")) && !mounts_match_paths(""));
    }

    #[test]
    fn memory_is_charged_in_its_own_hierarchy_or_else_in_the_unified_one() {
        let parsed = |text| MemoryCgroup::parse(text).map(|cgroup| (cgroup.is_v1, cgroup.path));
        assert_eq!(parsed("5:cpu:/a\n4:pids,memory:/b:c\n0::/d\n"), Some((true, "/b:c".into())));
        assert_eq!(parsed("1:name=systemd:/a\n0::/d\n"), Some((false, "/d".into())));
        assert_eq!(parsed("5:cpu:/a\n"), None);
    }

    #[test]
    fn each_engines_cgroup_gives_the_id() {
        let id = "0123456789abcdef".repeat(4);
        for name in [
            "{}",
            "docker-{}.scope",
            "cri-containerd-{}.scope",
            "crio-{}",
            "pod1.slice:cri-containerd:{}",
        ] {
            assert_eq!(container_id(&name.replace("{}", &id)), Some(&*id), "{name}");
        }
        for name in ["crio-conmon-{}.scope", "session-4.scope", "docker-{}0.scope"] {
            assert_eq!(container_id(&name.replace("{}", &id)), None, "{name}");
        }
    }
}
