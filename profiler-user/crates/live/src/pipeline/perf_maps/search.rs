//! Finds the perf maps and jitdumps that are a process's own.
//!
//! They are among the files that it has open, at their usual paths as it sees them, or named by the
//! user. A file counts only if it has been written since the process began, by its user or by root.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use sgxprof_core::generated_code::{Clock, GivenMap, pid_in_name};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::runtime::{GRAMINE, GramineMounts};
use sgxprof_core::text::printable;
use sgxprof_os::clock;
use sgxprof_os::target_fs::{Root, open_regular};

use super::followed::FollowedFile;
use crate::images::ProcessCode;
use crate::machine::{Birth, OwnIds};
use crate::pipeline::context::Context;
use crate::pipeline::notices::Topic;

const MAX_FILES: usize = 8;
const MAX_OPEN_FILES: usize = 1024;

/// The pause between two looks doubles within these limits.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A file's time is that of the kernel's latest tick.
const FILE_TIME_ERROR: Duration = Duration::from_millis(20);

const GRAMINE_FIRST_PID: Pid = Pid(1);

/// A file's device and inode.
type FileId = (u64, u64);

/// The process that follows a file.
pub struct Owner {
    file: FileId,
    pid: Pid,
    birth: Option<Birth>,
}

/// What the searches of all processes share.
#[derive(Default)]
pub struct AllPerfMaps {
    /// A file without a process goes to the first that runs generated code and fits its name.
    pub given: Mutex<Vec<GivenMap>>,
    owners: Mutex<HashMap<FileId, Weak<Owner>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Given,
    Open,
    AtUsualPath,
}

pub struct Search {
    pub files: Vec<FollowedFile>,
    /// These two are kept for a file that is written at the process's end.
    root: Option<Root>,
    _mounts: Option<File>,
    ids: Option<OwnIds>,
    birth: Option<Birth>,
    clock: Clock,
    /// It is present under Gramine. Only the first process has a manifest.
    gramine: Option<Option<GramineMounts>>,
    refusal: Option<String>,
    next_look: Time,
    pause: Duration,
}

pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn usual_paths(pid: Pid) -> [PathBuf; 3] {
    [format!("/tmp/perf-{pid}.map"), format!("jit-{pid}.dump"), format!("/tmp/jit-{pid}.dump")]
        .map(Into::into)
}

impl Search {
    /// `began` stands for the birth of a process that has ended already.
    pub fn new(code: &ProcessCode, began: Time) -> Self {
        let (machine, pid) = (&code.machine, code.pid);
        let (origin, wall_clock_lead) = (machine.origin(pid), Some(clock::wall_clock_lead()));
        // A process that has ended already has left its files behind.
        let in_ours = || Root::own(code.rights_here.clone()?).ok();
        Self {
            files: Vec::new(),
            root: machine.root(pid).ok().or_else(in_ours),
            _mounts: machine.mount_namespace(pid),
            ids: machine.own_ids(pid),
            birth: origin.map(|origin| origin.birth),
            clock: Clock { born: origin.map_or(began, |own| own.born), wall_clock_lead },
            gramine: None,
            refusal: None,
            next_look: Time(0),
            pause: FIRST_PAUSE,
        }
    }

    /// Whether it has another id for itself, so that perf would not find its map.
    pub fn is_contained(&self, pid: Pid) -> bool {
        self.ids.is_some_and(|ids| ids.pid != pid)
    }

    pub fn look_again(&mut self) {
        self.next_look = Time(0);
    }

    /// `count` is the number of files that the process has had.
    pub fn look_if_due<S>(&mut self, code: &ProcessCode, count: &mut u16, context: &Context<S>) {
        let now = code.machine.now();
        if now < self.next_look {
            return;
        }
        (self.next_look, self.pause) = (now.plus(self.pause), LONGEST_PAUSE.min(self.pause * 2));
        if self.gramine.is_none() && code.runtime() == Some(GRAMINE) {
            self.gramine = context.finder.with_host(code, GramineMounts::of_first_process);
        }
        let mut found = self.given(code.pid, context);
        if self.files.is_empty() {
            found.extend(self.open_files(code));
        }
        let usual = self.usual_paths(code.pid).into_iter();
        found.extend(usual.filter_map(|path| {
            let file = self.root.as_ref()?.open(&path).ok()?;
            Some((path, file, Found::AtUsualPath))
        }));
        for (path, file, how) in found {
            let Ok(metadata) = file.metadata() else { continue };
            let is_new = self.files.iter().all(|known| known.owner.file != id_of(&metadata));
            if !is_new || self.files.len() >= MAX_FILES {
                continue;
            }
            match self.claim(&metadata, how, code, &context.perf_maps) {
                Ok(owner) => {
                    let mut file = FollowedFile::new(path, file, *count, owner, self.clock);
                    file.is_held = how == Found::Open;
                    self.files.push(file);
                    *count = count.saturating_add(1);
                }
                Err(why) => {
                    let (path, pid) = (shown(&path), code.pid);
                    self.refusal = Some(format!("{path} was not used for process {pid}: {why}."));
                }
            }
        }
    }

    /// The id that the process has for itself. That of a child under Gramine is not known.
    fn own_pid(&self, pid: Pid) -> Option<Pid> {
        match &self.gramine {
            Some(mounts) => mounts.as_ref().map(|_| GRAMINE_FIRST_PID),
            None => Some(self.ids.map_or(pid, |ids| ids.pid)),
        }
    }

    fn given<S>(&mut self, pid: Pid, context: &Context<S>) -> Vec<(PathBuf, File, Found)> {
        let fits = |named| named == pid || self.own_pid(pid).is_none_or(|own| own == named);
        let mut paths = Vec::new();
        for given in context.perf_maps.given.lock().iter_mut() {
            if pid_in_name(&given.path).is_none_or(fits) {
                given.pid.get_or_insert(pid);
            }
            paths.extend((given.pid == Some(pid)).then(|| given.path.clone()));
        }
        let open = |path: PathBuf| match open_regular(&path) {
            Ok(file) => Some((path, file, Found::Given)),
            Err(error) => {
                let text = format!("{} of --perf-map cannot be read: {error}.", shown(&path));
                // The program may be yet to write it.
                match error.kind() {
                    ErrorKind::NotFound => self.refusal = Some(text),
                    _ => context.notices.post(Topic::PerfMapFailed, text),
                }
                None
            }
        };
        paths.into_iter().filter_map(open).collect()
    }

    /// A child has its parent's files open too.
    fn open_files(&self, code: &ProcessCode) -> Vec<(PathBuf, File, Found)> {
        let own_pid = self.own_pid(code.pid);
        let is_own = |named: &Pid| own_pid.map_or(*named != GRAMINE_FIRST_PID, |own| own == *named);
        let open = |link: PathBuf| {
            let root = self.root.as_ref()?;
            let path = root.inside(&fs::read_link(&link).ok()?);
            pid_in_name(&path).filter(is_own)?;
            let file = root.open(&path).ok()?;
            let is_same = id_of(&file.metadata().ok()?) == id_of(&fs::metadata(&link).ok()?);
            is_same.then_some((path, file, Found::Open))
        };
        code.machine.open_files(code.pid, MAX_OPEN_FILES).into_iter().filter_map(open).collect()
    }

    fn usual_paths(&self, pid: Pid) -> Vec<PathBuf> {
        let paths = self.own_pid(pid).into_iter().flat_map(usual_paths);
        match &self.gramine {
            Some(mounts) => paths.filter_map(|path| mounts.as_ref()?.on_host(&path).ok()).collect(),
            None => paths.collect(),
        }
    }

    fn claim(
        &self,
        metadata: &Metadata,
        how: Found,
        code: &ProcessCode,
        all: &AllPerfMaps,
    ) -> Result<Arc<Owner>, String> {
        let written =
            metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let born = self.clock.wall_clock_lead.unwrap_or_default() + self.clock.born.since(Time(0));
        if written.is_none_or(|written| written + FILE_TIME_ERROR < born) {
            return Err("it is older than the process. If it is right all the same, give it to \
                        `sgxprof report --perf-map`"
                .into());
        }
        let is_its_users =
            metadata.uid() == 0 || self.ids.is_some_and(|ids| ids.user == metadata.uid());
        if how == Found::AtUsualPath && !is_its_users {
            return Err("it belongs to another user. To trust it, name it with --perf-map".into());
        }
        let owner = Arc::new(Owner { file: id_of(metadata), pid: code.pid, birth: self.birth });
        let earlier = all.owners.lock().get(&owner.file).and_then(Weak::upgrade);
        let is_alive = |other: &Arc<Owner>| {
            let birth = code.machine.origin(other.pid).map(|origin| origin.birth);
            other.pid != code.pid && birth.is_some() && birth == other.birth
        };
        if let Some(Owner { pid, .. }) = earlier.filter(is_alive).as_deref()
            && how != Found::Given
        {
            return Err(format!(
                "process {pid} writes it too. Give each a folder of its own for it"
            ));
        }
        let mut owners = all.owners.lock();
        owners.retain(|_, owner| owner.strong_count() > 0);
        owners.insert(owner.file, Arc::downgrade(&owner));
        Ok(owner)
    }

    /// Why a file that was found has not been used, unless another one has.
    pub fn refusal(&self) -> Option<String> {
        self.refusal.clone().filter(|_| self.files.is_empty())
    }

    /// What to change if no perf map can reach the host.
    pub fn advice_on_manifest(&self) -> Option<String> {
        let mounts = self.gramine.as_ref()?.as_ref().filter(|_| self.files.is_empty())?;
        let why = match mounts.on_host("/tmp".as_ref()) {
            Err(kind) => format!("is a mount of type {}", printable(kind)),
            Ok(folder) => {
                let error = self.root.as_ref()?.open(&folder).err()?;
                (error.kind() == ErrorKind::NotFound).then(|| "is no folder of the host".into())?
            }
        };
        Some(format!(
            "Generated code under Gramine has no names, since /tmp {why}, and so no perf map reaches \
             the host. In the manifest, mount {{ path = \"/tmp\", uri = \"file:FOLDER\" }} and add \
             \"file:FOLDER/\" to sgx.allowed_files. Then have the runtime write its map, as node \
             --perf-basic-prof does."
        ))
    }
}
