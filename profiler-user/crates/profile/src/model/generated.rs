//! Names generated code, by the entries in the recording and by the files of `--perf-map`.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use sgxprof_core::generated_code::{
    Clock, CodeNames, GivenMap, NamedCode, NamesReader, Reading, pid_in_name,
};
use sgxprof_core::ids::Pid;
use sgxprof_core::sample::ProgramId;
use sgxprof_core::text::{counted, printable};
use sgxprof_os::target_fs::open_regular;

use crate::perf_data::MappingRecord;
use crate::perf_data::names::{StoredNames, is_without_image};

const PIECE_BYTES: usize = 256 << 10;
const LISTED_PROCESSES: usize = 10;

/// Entries can come after their samples, so all are gathered before the first is needed.
#[derive(Default)]
pub struct GeneratedNames {
    stored: StoredNames,
    with_generated_code: BTreeSet<Pid>,
    given: FxHashMap<Pid, Vec<Arc<NamedCode>>>,
    /// The names of the program that each process was last seen to run.
    current: FxHashMap<Pid, (Option<ProgramId>, CodeNames)>,
    pub notes: Vec<String>,
}

impl GeneratedNames {
    pub fn look_ahead(&mut self, mapping: &MappingRecord) -> Result<()> {
        self.with_generated_code.extend(is_without_image(mapping).then_some(mapping.pid));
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
