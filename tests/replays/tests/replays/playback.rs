//! Makes a scripted machine show what a trace has recorded, one step after another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use replays::trace::{Blob, Snapshot, Step, Trace};
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::{Pid, ThreadName, Time};
use sgxprof_core::mapping::{Backing, Inode, Mapping};
use sgxprof_live::bpf::{Change, parse_change};
use sgxprof_live::machine::Machine;
use sgxprof_live::machine::scripted::ScriptedMachine;

const DEVICE: &str = "/dev/sgx_enclave";

pub struct Playback<'a> {
    pub machine: Arc<ScriptedMachine>,
    trace: &'a Trace,
    /// The inodes that the trace's files have here.
    inodes: BTreeMap<&'a PathBuf, Inode>,
    processes: BTreeMap<Pid, Memory>,
}

/// What a process has in the present step.
#[derive(Default)]
struct Memory {
    pages: BTreeMap<u64, Blob>,
    has_enclave: bool,
}

impl<'a> Playback<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let machine = ScriptedMachine::new(trace.recorder);
        let mut inodes = BTreeMap::new();
        for (path, content) in &trace.files {
            inodes.insert(path, machine.write_file(path, trace.bytes(*content)));
        }
        Self { machine, trace, inodes, processes: BTreeMap::new() }
    }

    /// Brings the machine to this step, and returns the changes that the kernel has reported.
    pub fn show(&mut self, step: &Step) -> Vec<(Time, Change)> {
        let changes: Vec<_> = step.changes.iter().map(|record| self.change(*record)).collect();
        for (time, change) in &changes {
            self.machine.set_time(*time);
            match change {
                Change::Started { task, parent } if task.pid != parent.pid => {
                    self.machine.start(task.pid, parent.pid, "");
                    self.processes.insert(task.pid, Memory::default());
                }
                Change::Named { task, by_exec: true, .. } => self.exec(task.pid),
                _ => {}
            }
        }
        self.machine.set_time(Time(step.time));
        for pid in self.machine.processes() {
            if !step.processes.iter().any(|snapshot| snapshot.pid == pid) {
                self.machine.end(pid);
            }
        }
        for snapshot in &step.processes {
            self.show_process(snapshot);
        }
        changes
    }

    /// A snapshot lists only the pages that differ, even from those of the earlier program.
    fn exec(&mut self, pid: Pid) {
        self.machine.exec(pid, "");
        let (memory, known) = (self.machine.memory(pid), self.processes.get_mut(&pid).unwrap());
        known.has_enclave = false;
        for (address, page) in &known.pages {
            memory.put(Addr(*address), self.trace.bytes(*page));
        }
    }

    fn show_process(&mut self, snapshot: &Snapshot) {
        let lines = self.trace.bytes(snapshot.maps).split(|byte| *byte == b'\n');
        let mut mappings: Vec<_> = lines.filter_map(Mapping::parse).collect();
        for (mapping, _) in &mut mappings {
            self.localize(mapping);
        }
        let memory = self.machine.memory(snapshot.pid);
        let known = self.processes.get_mut(&snapshot.pid).unwrap();
        for (&address, page) in &snapshot.pages {
            if let Some(page) = page {
                memory.put(Addr(address), self.trace.bytes(*page));
                known.pages.insert(address, *page);
            } else {
                memory.remove_pages(&(Addr(address)..Addr(address + PAGE)));
                known.pages.remove(&address);
            }
        }
        // A recorded process has one enclave at most, and maps its parts from the lowest up.
        let parts = mappings.iter().filter(|(mapping, _)| mapping.backing == Backing::Enclave);
        let parts: Vec<_> = parts.map(|(mapping, _)| &mapping.range).collect();
        if let (Some(first), Some(last)) = (parts.first(), parts.last()) {
            match std::mem::replace(&mut known.has_enclave, true) {
                true => memory.grow_enclave(first.start, last.end),
                false => memory.add_enclave(first.start..last.end),
            }
        }
        let threads = snapshot.threads.iter();
        let threads = threads.map(|(tid, name)| (*tid, ThreadName::new(name.as_bytes())));
        self.machine.change(snapshot.pid, |process| {
            process.origin.parent = snapshot.parent;
            process.threads = threads.collect();
            process.program = Some(snapshot.program.clone());
            process.command_line = snapshot.command_line.clone();
            process.mappings = mappings;
        });
    }

    fn change(&self, record: Blob) -> (Time, Change) {
        let (time, mut change) = parse_change(self.trace.bytes(record)).expect("it is a change");
        if let Change::Mapped { mapping, .. } = &mut change {
            self.localize(mapping);
        }
        (time, change)
    }

    /// Device and inode numbers mean nothing on another machine, so a mapping goes by its path.
    fn localize(&self, mapping: &mut Mapping) {
        match &mut mapping.backing {
            Backing::File { path, .. } if path.as_os_str() == DEVICE => {
                mapping.backing = Backing::Enclave;
            }
            Backing::File { path, inode, .. } => {
                *inode = self.inodes.get(&path.to_path_buf()).copied().unwrap_or_default();
            }
            _ => {}
        }
    }
}
