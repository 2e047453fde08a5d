//! A machine for tests, which answers from plain data that the test changes as it goes.
//!
//! Its clock moves only when it is told to. Its processes share one root, a temporary folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{KernelPid, Pid, ThreadName, Tid, Time, nanos};
use sgxprof_core::image::Image;
use sgxprof_core::mapping::{Backing, Inode, Mapping, Permissions};
use sgxprof_os::cgroup::Cgroup;
use sgxprof_os::procfs;
use sgxprof_os::target_fs::{FileRights, Root, descriptor_path};
use tempfile::TempDir;

use super::{Birth, Machine, Origin};
use crate::enclave_memory::ProcessMemory;
use crate::enclave_memory::scripted::ScriptedProcess;

/// The permissions of a mapping of code.
pub const CODE: Permissions =
    Permissions { readable: true, writable: false, executable: true, shared: false };

/// The clock does not start at zero, which the pipeline takes for "never".
const START: Time = Time(1_000_000_000);

/// A test that waits this long for another thread has failed.
const GIVE_UP: Duration = Duration::from_secs(60);

pub struct ScriptedMachine {
    own_pid: Pid,
    clock: Arc<AtomicU64>,
    births: AtomicU64,
    processes: Mutex<BTreeMap<Pid, ProcessData>>,
    root: TempDir,
    blocks: Arc<Blocks>,
}

/// All that the machine says of one process.
pub struct ProcessData {
    pub origin: Origin,
    pub threads: Vec<(Tid, ThreadName)>,
    pub has_main_thread_ended: bool,
    /// `None` stands for a clock that cannot be read.
    pub cpu_time: Option<Duration>,
    pub cgroup: PathBuf,
    pub container: Option<String>,
    pub is_mirror: bool,
    /// They are in the order of their addresses.
    pub mappings: Vec<(Mapping, Permissions)>,
    pub memory: ScriptedProcess,
    pub program: Option<PathBuf>,
    pub command_line: Vec<PathBuf>,
    pub open_files: Vec<File>,
}

/// The calls of [`Machine`] that can wait for a process or for its file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Mappings,
    OpenMemory,
    Program,
    CommandLine,
    Root,
    MappedFile,
    OpenFiles,
}

#[derive(Default)]
struct Blocks {
    /// Each blocked call, with whether a thread has come to it.
    calls: Mutex<BTreeMap<(Pid, Call), bool>>,
    changed: Condvar,
}

/// Keeps one call for one process from returning, until it is dropped.
#[must_use = "dropping it releases the call"]
pub struct BlockedCall {
    blocks: Arc<Blocks>,
    key: (Pid, Call),
}

impl BlockedCall {
    /// Returns once some thread is stuck in the call.
    pub fn wait_until_reached(&self) {
        let Blocks { calls, changed } = &*self.blocks;
        let waited = changed.wait_timeout_while(calls.lock().unwrap(), GIVE_UP, |calls| {
            calls.get(&self.key) == Some(&false)
        });
        let has_timed_out = waited.unwrap().1.timed_out();
        assert!(!has_timed_out, "no thread has made the call {:?}", self.key);
    }
}

impl Drop for BlockedCall {
    fn drop(&mut self) {
        self.blocks.calls.lock().unwrap().remove(&self.key);
        self.blocks.changed.notify_all();
    }
}

impl ScriptedMachine {
    /// It has no process yet, not even the profiler's own.
    pub fn new(own_pid: Pid) -> Arc<Self> {
        Arc::new(Self {
            own_pid,
            clock: Arc::new(START.0.into()),
            births: AtomicU64::new(0),
            processes: Mutex::default(),
            root: tempfile::tempdir().expect("a test can make a temporary folder"),
            blocks: Arc::default(),
        })
    }

    pub fn set_time(&self, time: Time) {
        self.clock.store(time.0, Ordering::SeqCst);
    }

    /// Returns the new time.
    pub fn advance(&self, span: Duration) -> Time {
        Time(self.clock.fetch_add(nanos(span), Ordering::SeqCst)).plus(span)
    }

    /// Starts a process with one thread and no mappings. It ends an earlier one with this id.
    pub fn start(&self, pid: Pid, parent: Pid, name: &str) {
        self.end(pid);
        let birth = Birth(self.births.fetch_add(1, Ordering::Relaxed));
        let process = ProcessData {
            origin: Origin { parent, birth, born: self.now() },
            threads: vec![(pid.main_thread(), ThreadName::new(name.as_bytes()))],
            has_main_thread_ended: false,
            cpu_time: None,
            cgroup: "/".into(),
            container: None,
            is_mirror: false,
            mappings: Vec::new(),
            memory: self.empty_memory(pid),
            program: None,
            command_line: Vec::new(),
            open_files: Vec::new(),
        };
        self.processes.lock().unwrap().insert(pid, process);
    }

    /// Leaves the process with one thread, new memory and no mappings.
    pub fn exec(&self, pid: Pid, name: &str) {
        self.change(pid, |process| {
            std::mem::replace(&mut process.memory, self.empty_memory(pid)).end();
            process.threads = vec![(pid.main_thread(), ThreadName::new(name.as_bytes()))];
            process.has_main_thread_ended = false;
            process.mappings.clear();
        });
    }

    /// Takes the process away, if there is one. Memory that has been opened is gone from then on.
    pub fn end(&self, pid: Pid) {
        let process = self.processes.lock().unwrap().remove(&pid);
        if let Some(process) = process {
            process.memory.end();
        }
    }

    /// `change` must not ask the machine about a process.
    pub fn change<T>(&self, pid: Pid, change: impl FnOnce(&mut ProcessData) -> T) -> T {
        self.ask(pid, change).unwrap_or_else(|| panic!("there is no process {pid}"))
    }

    /// The memory of the program that the process runs now.
    pub fn memory(&self, pid: Pid) -> ScriptedProcess {
        self.change(pid, |process| process.memory.clone())
    }

    /// Adds a mapping of code, in place of those that it overlaps.
    pub fn map_code(&self, pid: Pid, mapping: Mapping) {
        let Range { start, end } = mapping.range;
        self.change(pid, |ProcessData { mappings, .. }| {
            mappings.retain(|(old, _)| old.range.end <= start || end <= old.range.start);
            let place = mappings.partition_point(|(old, _)| old.range.start < start);
            mappings.insert(place, (mapping, CODE));
        });
    }

    /// Makes a new file at an absolute path of the processes' root, and returns its inode.
    pub fn write_file(&self, path: &Path, content: &[u8]) -> Inode {
        let real = self.real_path(path);
        let folder = real.parent().expect("a file is in a folder");
        fs::create_dir_all(folder).unwrap();
        let draft = tempfile::NamedTempFile::new_in(folder).unwrap();
        fs::write(&draft, content).unwrap();
        let metadata = draft.persist(real).unwrap().metadata().unwrap();
        Inode { device: Some(metadata.dev()), number: metadata.ino() }
    }

    /// Where the test finds the file that the processes know by this path.
    pub fn real_path(&self, path: &Path) -> PathBuf {
        self.root.path().join(path.strip_prefix("/").unwrap_or(path))
    }

    /// From now on, this call waits whenever it is about this process.
    pub fn block(&self, pid: Pid, call: Call) -> BlockedCall {
        self.blocks.calls.lock().unwrap().insert((pid, call), false);
        BlockedCall { blocks: Arc::clone(&self.blocks), key: (pid, call) }
    }

    fn empty_memory(&self, pid: Pid) -> ScriptedProcess {
        let clock = Arc::clone(&self.clock);
        ScriptedProcess::new(pid, move || Time(clock.load(Ordering::SeqCst)))
    }

    fn ask<T>(&self, pid: Pid, question: impl FnOnce(&mut ProcessData) -> T) -> Option<T> {
        self.processes.lock().unwrap().get_mut(&pid).map(question)
    }

    /// Answers once the call is not blocked.
    fn wait_and_ask<T>(
        &self,
        pid: Pid,
        call: Call,
        question: impl FnOnce(&mut ProcessData) -> T,
    ) -> Option<T> {
        let mut calls = self.blocks.calls.lock().unwrap();
        while let Some(is_reached) = calls.get_mut(&(pid, call)) {
            if !std::mem::replace(is_reached, true) {
                self.blocks.changed.notify_all();
            }
            calls = self.blocks.changed.wait(calls).unwrap();
        }
        drop(calls);
        self.ask(pid, question)
    }
}

impl Machine for ScriptedMachine {
    fn now(&self) -> Time {
        Time(self.clock.load(Ordering::SeqCst))
    }

    fn own_pid(&self) -> Pid {
        self.own_pid
    }

    fn vdso(&self) -> Option<Arc<Image>> {
        None
    }

    fn processes(&self) -> Vec<Pid> {
        self.processes.lock().unwrap().keys().copied().collect()
    }

    fn kernel_pid(&self, pid: Pid) -> Option<KernelPid> {
        Some(KernelPid(pid.0))
    }

    fn origin(&self, pid: Pid) -> Option<Origin> {
        self.ask(pid, |process| process.origin)
    }

    fn threads(&self, pid: Pid) -> Vec<(Tid, ThreadName)> {
        self.ask(pid, |process| process.threads.clone()).unwrap_or_default()
    }

    fn has_main_thread_ended(&self, pid: Pid) -> bool {
        self.ask(pid, |process| process.has_main_thread_ended) == Some(true)
    }

    fn cpu_time(&self, pid: Pid) -> Option<Duration> {
        self.ask(pid, |process| process.cpu_time)?
    }

    fn is_in_cgroup(&self, pid: Pid, cgroup: &Cgroup) -> bool {
        self.ask(pid, |process| process.cgroup.starts_with(&cgroup.0)) == Some(true)
    }

    fn container(&self, pid: Pid) -> Option<String> {
        self.ask(pid, |process| process.container.clone())?
    }

    fn is_mirror(&self, pid: Pid) -> bool {
        self.ask(pid, |process| process.is_mirror) == Some(true)
    }

    fn mappings(&self, pid: Pid) -> Vec<(Mapping, Permissions)> {
        let mappings = self.wait_and_ask(pid, Call::Mappings, |process| process.mappings.clone());
        mappings.unwrap_or_default()
    }

    fn open_memory(&self, pid: Pid) -> Option<Arc<ProcessMemory>> {
        self.wait_and_ask(pid, Call::OpenMemory, |process| Arc::new(process.memory.open_memory()))
    }

    fn program(&self, pid: Pid) -> Option<PathBuf> {
        self.wait_and_ask(pid, Call::Program, |process| process.program.clone())?
    }

    fn command_line(&self, pid: Pid) -> Vec<PathBuf> {
        let words = self.wait_and_ask(pid, Call::CommandLine, |data| data.command_line.clone());
        words.unwrap_or_default()
    }

    fn root(&self, pid: Pid) -> io::Result<Root> {
        self.wait_and_ask(pid, Call::Root, |_| ()).ok_or(io::ErrorKind::NotFound)?;
        Root::at(
            self.root.path(),
            FileRights::of(procfs::own_pid()).ok_or(io::ErrorKind::NotFound)?,
        )
    }

    /// Where there is no such mapping, the path is empty, and so leads nowhere.
    fn mapped_file(&self, pid: Pid, range: &Range<Addr>) -> PathBuf {
        let path = self.wait_and_ask(pid, Call::MappedFile, |process| {
            process.mappings.iter().find_map(|(mapping, _)| match &mapping.backing {
                Backing::File { path, .. } if mapping.range == *range => Some(self.real_path(path)),
                _ => None,
            })
        });
        path.flatten().unwrap_or_default()
    }

    fn open_files(&self, pid: Pid, most: usize) -> Vec<PathBuf> {
        let links = self.wait_and_ask(pid, Call::OpenFiles, |process| {
            process.open_files.iter().take(most).map(descriptor_path).collect()
        });
        links.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use sgxprof_core::memory::{Memory, ReadError};
    use sgxprof_os::target_fs::has_inode;

    use super::*;

    const OWN: Pid = Pid(1);
    const TARGET: Pid = Pid(7);

    #[test]
    fn a_process_that_reuses_an_id_has_another_birth_and_other_memory() {
        let machine = ScriptedMachine::new(OWN);
        machine.start(TARGET, OWN, "first");
        machine.memory(TARGET).put(Addr(0x1000), &[5]);
        let (first, memory) = (machine.origin(TARGET).unwrap(), machine.open_memory(TARGET));
        assert_eq!(memory.as_deref().word(Addr(0x1000)), Ok(5));

        let now = machine.advance(Duration::from_secs(1));
        machine.start(TARGET, OWN, "second");
        let second = machine.origin(TARGET).unwrap();
        assert!(second.birth != first.birth && second.born == now);
        assert_eq!(memory.as_deref().word(Addr(0x1000)), Err(ReadError::Gone));
    }

    #[test]
    fn a_file_is_found_by_its_mapping_and_through_the_root() {
        let (machine, path) = (ScriptedMachine::new(OWN), Path::new("/lib/a.so"));
        machine.start(TARGET, OWN, "target");
        let (inode, range) = (machine.write_file(path, b"code"), Addr(0x1000)..Addr(0x2000));
        let backing = Backing::File { path: path.into(), inode, zero: range.start };
        machine.map_code(TARGET, Mapping { range: range.clone(), backing });
        assert_eq!(fs::read(machine.mapped_file(TARGET, &range)).unwrap(), b"code");
        assert!(has_inode(&machine.root(TARGET).unwrap().open(path).unwrap(), inode));
        machine.end(TARGET);
        assert!(!machine.mapped_file(TARGET, &range).exists() && machine.root(TARGET).is_err());
    }

    #[test]
    fn a_blocked_call_waits_for_its_release_and_holds_up_no_other() {
        let machine = ScriptedMachine::new(OWN);
        machine.start(TARGET, OWN, "target");
        thread::scope(|scope| {
            let blocked = machine.block(TARGET, Call::Program);
            let caller = scope.spawn(|| machine.program(TARGET));
            blocked.wait_until_reached();
            assert!(machine.root(TARGET).is_ok() && machine.program(OWN).is_none());
            machine.change(TARGET, |process| process.program = Some("/later".into()));
            drop(blocked);
            assert_eq!(caller.join().unwrap(), Some("/later".into()));
        });
    }
}
