//! What the page can divide samples by, and narrow them to: who ran, and what was being done.

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};
use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;

use crate::export::Interner;
use crate::model::{Cell, EnclaveSetId, FileId, Profile, StackId, Thread, ThreadId};
use crate::report::breakdown::{Layers, Syscalls, image_of};
use crate::report::files::{FileKind, FileSamples, FileWork, Files, row_name};
use crate::report::time::{TimePart, sees_paging};

/// `Work` in the page explains it.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Work<'a> {
    part: u8,
    layer: &'static str,
    syscall: &'a str,
    image: (&'a str, &'static str),
    file: Option<OnFile>,
    row: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct OnFile {
    name: String,
    kind: Option<&'static str>,
    work: Option<&'static str>,
}

impl OnFile {
    fn new(FileSamples { file, work, .. }: FileSamples) -> Self {
        let kind = work.map(|(kind, _)| match kind {
            FileKind::Plain => "plain",
            FileKind::Trusted => "trusted",
            FileKind::Encrypted => "encrypted",
        });
        let work = work.map(|(_, work)| match work {
            FileWork::Hashing => "hashing",
            FileWork::Encrypting => "encrypting",
            FileWork::Moving => "moving",
        });
        Self { name: row_name(&file).into(), kind, work }
    }
}

/// The groups of one cell, as indices into the lists of [`Groups`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    pub source: u32,
    pub work: u32,
}

pub struct Groups<'a> {
    profile: &'a Profile,
    sees_paging: bool,
    layers: Layers<'a>,
    syscalls: Syscalls<'a>,
    files: Files<'a>,
    /// The short title of each row that counts in its event's total, by the name of its marker.
    rows: HashMap<String, String>,
    sources: Interner<(ThreadId, EnclaveSetId)>,
    work: Interner<Work<'a>>,
    /// The cells of a stack follow each other.
    latest: Option<((Event, StackId, FileId), u32)>,
}

impl<'a> Groups<'a> {
    /// The names of the values of [`TimePart`].
    pub const PARTS: [&'static str; 7] =
        ["enclave", "host", "kernel", "paging", "profiler", "guest kernel", "guest user"];

    pub fn new(profile: &'a Profile) -> Self {
        let mut rows = HashMap::new();
        for event in [Event::Ocall, Event::OffCpu] {
            let all = profile.events.get(&event).into_iter().flat_map(|recorded| &recorded.rows);
            let counting = all.filter(|row| !row.kind.is_apart());
            rows.extend(
                counting.map(|it| (format!("[{}]", it.title(event)), it.short_title(event))),
            );
        }
        Self {
            profile,
            sees_paging: sees_paging(profile),
            layers: Layers::new(profile),
            syscalls: Syscalls::new(profile),
            files: Files::new(profile),
            rows,
            sources: Interner::default(),
            work: Interner::default(),
            latest: None,
        }
    }

    pub fn of(&mut self, event: Event, cell: &Cell) -> Membership {
        let key = (event, cell.stack, cell.file);
        let work = match self.latest {
            Some((latest, work)) if latest == key => work,
            _ => self.work.insert_full(self.work_of(event, cell)).0 as u32,
        };
        self.latest = Some((key, work));
        Membership { source: self.sources.insert_full((cell.thread, cell.enclaves)).0 as u32, work }
    }

    fn work_of(&self, event: Event, cell: &Cell) -> Work<'a> {
        let stacks = &self.profile.stacks;
        let (image, place) = image_of(stacks, cell.stack);
        Work {
            part: TimePart::of(stacks, cell, event == Event::Cpu && self.sees_paging) as u8,
            layer: self.layers.of(cell.stack).name(),
            syscall: self.syscalls.of(cell.stack).name(),
            image: (image, place.name()),
            file: self.files.of(event, cell).map(OnFile::new),
            row: stacks.leaf(cell.stack).and_then(|leaf| self.rows.get(&*leaf.name)).cloned(),
        }
    }

    pub fn work(&self) -> Value {
        self.work.iter().map(|work| json!(work)).collect()
    }

    /// `Source` in the page explains them.
    pub fn sources(&self) -> Value {
        let Profile { threads, enclaves, .. } = self.profile;
        let mut samples = vec![0; threads.len()];
        for (thread, weight) in self.profile.events.values().flat_map(|event| &event.by_thread) {
            samples[thread.0 as usize] += weight.samples;
        }
        // Of a thread's names, the one with the most samples is kept.
        let rising = threads.iter().zip(samples).sorted_by_key(|(_, samples)| *samples);
        let names: HashMap<_, _> = rising.map(|(it, _)| ((&it.host, it.tid), &it.name)).collect();
        let of_first: HashMap<_, _> =
            threads.iter().rev().map(|it| ((&it.host, it.pid), it.tid)).collect();
        let images = self.images_of_neighbours();
        let source = |(thread, passed): &(ThreadId, EnclaveSetId)| {
            let Thread { pid, tid, label, host, .. } = &threads[thread.0 as usize];
            let first = &names[&(host, of_first[&(host, *pid)])];
            let process = names.get(&(host, pid.main_thread())).unwrap_or(first);
            let enclave = |base: &Addr| json!({"base": base.to_string(), "image": images.get(&(*pid, *base))});
            json!({
                "pid": pid,
                "tid": tid,
                "host": host,
                "name": names[&(host, *tid)],
                "process": process,
                "label": label,
                "enclaves": Vec::from_iter(enclaves[*passed].iter().map(enclave)),
            })
        };
        self.sources.iter().map(source).collect()
    }

    /// The first image of each enclave that shares its process with another.
    fn images_of_neighbours(&self) -> HashMap<(Pid, Addr), &str> {
        let all = self.profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let counts = all.clone().counts_by(|enclave| enclave.pid);
        let named = all.filter(|enclave| counts[&enclave.pid] > 1).filter_map(|enclave| {
            let path = Path::new(enclave.images.first()?.path.as_ref()?);
            Some(((enclave.pid, enclave.base?), path.file_name()?.to_str()?))
        });
        named.collect()
    }
}
