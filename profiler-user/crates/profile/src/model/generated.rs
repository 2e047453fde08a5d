//! Names generated code, by the entries in the recording and by the files of `--perf-map`.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use sgxprof_core::generated_code::{
    Clock, CodeNames, GivenMap, NamedCode, NamesReader, Reading, pid_in_name,
};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::sample::ProgramId;
use sgxprof_core::text::{counted, printable};
use sgxprof_os::clock;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::target_fs::open_regular;

use crate::perf_data::MappingRecord;
use crate::perf_data::names::{ANONYMOUS, StoredNames, is_generated_code, is_without_image};

/// The time of day may have been set by this much since a recording of the same boot.
const CLOCK_DRIFT: Duration = Duration::from_secs(2);

const PIECE_BYTES: usize = 256 << 10;
const LISTED_PROCESSES: usize = 10;

/// Entries can come after their samples, so all are gathered before the first is needed.
#[derive(Default)]
pub struct GeneratedNames {
    stored: StoredNames,
    with_generated_code: BTreeSet<Pid>,
    /// The processes for which the recorder has found no names, and perf would look in `/tmp`.
    anonymous: BTreeSet<Pid>,
    given: FxHashMap<Pid, Vec<Arc<NamedCode>>>,
    /// The names of the program that each process was last seen to run.
    current: FxHashMap<Pid, (Option<ProgramId>, CodeNames)>,
    pub notes: Vec<String>,
}

impl GeneratedNames {
    /// A file of perf holds no names. Its times can be compared with a map's only within one boot.
    pub fn of_perf(with_generated_code: BTreeSet<Pid>, is_this_boot: bool) -> Self {
        let mut names = Self { with_generated_code, ..Self::default() };
        names.anonymous.clone_from(&names.with_generated_code);
        names.stored.wall_clock_lead = is_this_boot.then(clock::wall_clock_lead);
        names
    }

    pub fn look_ahead(&mut self, mapping: &MappingRecord) -> Result<()> {
        self.with_generated_code.extend(is_without_image(mapping).then_some(mapping.pid));
        if mapping.path == Path::new(ANONYMOUS) {
            self.anonymous.insert(mapping.pid);
        } else if is_generated_code(mapping) {
            self.anonymous.remove(&mapping.pid);
        }
        self.stored.add(mapping)
    }

    /// It must follow [`Self::look_ahead`].
    pub fn add_given(&mut self, given: &[GivenMap]) -> Result<()> {
        // The recording's own files count from 0 up.
        for (GivenMap { pid, path }, number) in given.iter().zip((0..=u16::MAX).rev()) {
            let mut add = || {
                let (entries, pid) = self
                    .read(path, number)
                    .and_then(|entries| Ok((entries, self.process_for(*pid, path)?)))?;
                self.given.entry(pid).or_default().extend(entries);
                anyhow::Ok(())
            };
            add().with_context(|| format!("cannot use {} of --perf-map", path.display()))?;
        }
        Ok(())
    }

    /// Takes the maps that processes have written after the recording, as some do at their end.
    /// `start` is the recording's.
    pub fn add_late_maps(&mut self, start: Option<Time>) {
        let same_boot = |lead: &Duration| lead.abs_diff(clock::wall_clock_lead()) < CLOCK_DRIFT;
        let lead = self.stored.wall_clock_lead.filter(same_boot);
        let start = lead.zip(start).map(|(lead, start)| UNIX_EPOCH + lead + start.since(Time(0)));
        let user = InvokingUser::detect();
        for pid in std::mem::take(&mut self.anonymous) {
            let path = PathBuf::from(format!("/tmp/perf-{pid}.map"));
            let is_named = self.given.contains_key(&pid)
                || self
                    .stored
                    .program_of(pid)
                    .is_some_and(|own| !self.stored.code_of(own).is_empty());
            let file = path.symlink_metadata().ok().filter(|file| file.is_file() && !is_named);
            let Some(file) = file else { continue };
            let is_later =
                start.zip(file.modified().ok()).is_some_and(|(start, time)| time > start);
            let entries = (is_later && user.trusts(file.uid())).then(|| self.read(&path, u16::MAX));
            let shown = path.display();
            self.notes.push(match entries {
                Some(Ok(entries)) => {
                    self.given.insert(pid, entries);
                    format!(
                        "Generated code is named from {shown}, which is not part of the recording."
                    )
                }
                _ => {
                    format!("If {shown} is the map of the recorded process, give it to --perf-map.")
                }
            });
        }
        self.notes.truncate(LISTED_PROCESSES);
    }

    fn process_for(&self, pid: Option<Pid>, path: &Path) -> Result<Pid> {
        let all = &self.with_generated_code;
        ensure!(!all.is_empty(), "no sample has the address of generated code");
        let only = || all.iter().copied().exactly_one().ok();
        let named = || pid_in_name(path).filter(|pid| all.contains(pid));
        let listed = all.iter().take(LISTED_PROCESSES).join(", ")
            + if all.len() > LISTED_PROCESSES { " and more" } else { "" };
        match pid.or_else(named).or_else(only) {
            Some(pid) if all.contains(&pid) => Ok(pid),
            Some(pid) => {
                bail!("process {pid} has no samples in generated code; these have: {listed}")
            }
            None => {
                bail!("put PID= before it, since these processes have generated code: {listed}")
            }
        }
    }

    fn read(&mut self, path: &Path, number: u16) -> Result<Vec<Arc<NamedCode>>> {
        let (mut file, mut reader) = (open_regular(path)?, NamesReader::new(number));
        let wall_clock_lead = self.stored.wall_clock_lead;
        let reading = Reading::afterwards(Clock { wall_clock_lead, ..Clock::default() });
        let (mut piece, mut entries) = (vec![0; PIECE_BYTES], Vec::new());
        while reader.failure.is_none()
            && let len @ 1.. = file.read(&mut piece)?
        {
            reader.read(&piece[..len], reading, &mut entries);
        }
        reader.finish(reading, &mut entries);
        ensure!(
            entries.iter().any(|entry| entry.function.is_some()),
            "it is no jitdump with code, and has no line of the form ADDRESS SIZE NAME in hexadecimal"
        );
        if let Some(why) = reader.failure {
            bail!("it {why}");
        }
        if reader.unreadable_lines > 0 {
            let (path, lines) = (path.to_string_lossy(), counted(reader.unreadable_lines, "line"));
            self.notes.push(format!("Left out of {} as unreadable: {lines}.", printable(&path)));
        }
        Ok(entries)
    }

    /// `program` is the one that the process runs at present, if the recording tells.
    pub fn of(&mut self, pid: Pid, program: Option<ProgramId>) -> &CodeNames {
        let gather = || {
            let stored = program.map_or(&[][..], |program| self.stored.code_of(program));
            let entries = stored.iter().chain(self.given.get(&pid).into_iter().flatten());
            let mut names = CodeNames::default();
            for entry in entries.sorted_by_key(|entry| entry.id) {
                names.add(entry);
            }
            (program, names)
        };
        let current = self.current.entry(pid).or_insert_with(gather);
        if current.0 != program {
            *current = gather();
        }
        &current.1
    }
}
