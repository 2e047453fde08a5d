//! Control groups, and the containers that they stand for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::procfs;
use crate::ids::Pid;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTAINER_ID_LEN: usize = 64;
const MAX_CGROUPS: usize = 200_000;

/// A cgroup with its descendants, by its path as `/proc/pid/cgroup` writes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// Takes its folder under `/sys/fs/cgroup`, or its path as `/proc/pid/cgroup` shows it.
    pub fn named(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        let path = text.trim().strip_prefix("0::").map_or(path, Path::new);
        let within = path.strip_prefix(MOUNT).or_else(|_| path.strip_prefix("/")).unwrap_or(path);
        let folder = Path::new(MOUNT).join(within);
        if folder.is_dir() {
            return Self::of_folder(&folder.canonicalize()?);
        }
        ensure!(
            hierarchies().iter().any(|hierarchy| hierarchy.join(within).is_dir()),
            "there is no cgroup {}; `cat /proc/PID/cgroup` shows that of a process",
            folder.display()
        );
        Ok(Self(Path::new("/").join(within)))
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let within = hierarchies().iter().find_map(|hierarchy| folder.strip_prefix(hierarchy).ok());
        Ok(Self(
            Path::new("/")
                .join(within.with_context(|| format!("{} is no cgroup", folder.display()))?),
        ))
    }

    /// Takes a container's id, its start, or either as Kubernetes shows it (`containerd://…`).
    pub fn of_container(id: &str) -> Result<Self> {
        let id = id.trim().rsplit("://").next().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "`{id}` is not a container's id; `docker ps` or `crictl ps` shows the id for a name"
        );
        let folders =
            walkdir::WalkDir::new(MOUNT).into_iter().filter_entry(|it| it.file_type().is_dir());
        let mut found: Vec<(String, PathBuf)> = Vec::new();
        for folder in folders.take(MAX_CGROUPS).flatten() {
            if let Some(full) = folder.file_name().to_str().and_then(container_id)
                && full.starts_with(&id)
                && found.iter().all(|(other, _)| other != full)
            {
                found.push((full.to_owned(), folder.into_path()));
            }
        }
        match &found[..] {
            [] => bail!(
                "no running container's id begins with {id}; `docker ps` or `crictl ps` lists them"
            ),
            [(_, folder)] => Self::of_folder(folder),
            _ => bail!("the ids of {} containers begin with {id}; give more of it", found.len()),
        }
    }

    pub fn holds(&self, pid: Pid) -> bool {
        cgroups_of(pid).iter().any(|path| path.starts_with(&self.0))
    }
}

/// The one hierarchy of cgroup v2, or those of v1.
fn hierarchies() -> Vec<PathBuf> {
    if Path::new(MOUNT).join("cgroup.procs").exists() {
        return vec![MOUNT.into()];
    }
    fs::read_dir(MOUNT).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn cgroups_of(pid: Pid) -> Vec<PathBuf> {
    let text = fs::read(procfs::entry(pid, "cgroup")).unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .filter_map(|line| Some(line.splitn(3, ':').nth(2)?.into()))
        .collect()
}

/// The id of the innermost container that holds the process.
pub fn container_of(pid: Pid) -> Option<String> {
    cgroups_of(pid).iter().find_map(|path| {
        path.iter().rev().find_map(|it| container_id(it.to_str()?)).map(String::from)
    })
}

/// The id in the name of a container's cgroup. That of its monitor has the id too.
fn container_id(name: &str) -> Option<&str> {
    let id = name.strip_suffix(".scope").unwrap_or(name).rsplit(['-', ':']).next()?;
    let is_id = id.len() == CONTAINER_ID_LEN && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_id && !name.contains("conmon")).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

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
