//! Reads the files of `perf record`.
//!
//! Such a file has its events and its facts about the machine either in sections around the records, or,
//! if it went through a pipe, in records of their own. The kernel's records come in batches from each
//! CPU, so they are out of order, and `-z` wraps them in one zstd stream. `--threads` makes a folder,
//! with a further file of records for each of its threads.
//!
//! The crate linux-perf-data finds each record's event, sorts the records and decodes them. It trusts
//! every length in a header, and needs a C compiler for zstd. So this module reads the outer form
//! within limits, and hands the crate a plain pipe of whole records.

mod compressed;
mod event;
#[cfg(any(test, feature = "testing"))]
pub mod example;
mod facts;
mod pipe;
mod raw;
mod record;
mod sample;

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
pub use event::PerfEvent;
pub use facts::Facts;
pub use linux_perf_data::linux_perf_event_reader::CpuMode;
use linux_perf_data::{PerfFileReader, PerfFileRecord};
pub use record::{FileId, PerfMapping, PerfRecord};
pub use sample::{PerfSample, UserStack};
use sgxprof_core::event::Event;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::record::Fields;

use self::pipe::Pipe;
use self::raw::Section;
use self::record::Decoder;
use super::records::attribute;
use super::writer::MAGIC;
use super::{Format, WalkEnd};

const BIG_ENDIAN_MAGIC: &[u8] = b"2ELIFREP";
const FIRST_MAGIC: &[u8] = b"PERFFILE";
const PIPE_HEADER_LEN: u64 = 16;

/// Whether a file that begins like this is a perf.data of any kind.
pub fn has_magic(start: &[u8]) -> bool {
    [MAGIC, BIG_ENDIAN_MAGIC, FIRST_MAGIC].iter().any(|magic| start.starts_with(magic))
}

/// Whether it is a perf.data that neither sgxprof nor Gramine wrote. The first event tells: sgxprof gives
/// it flags that perf never uses on their own, and Gramine leaves its ids out of the stated size.
pub fn is_stock(file: &File) -> bool {
    let word = |at: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let flags_with = |call_graph| {
        let events = sgxprof_core::event::EventSet::CPU;
        let format = Format { call_graph, frequency: 1, events, has_tick_notes: false };
        Fields(&attribute(format, Event::Cpu)[event::FLAGS_AT..]).u64()
    };
    let is_foreign = || {
        let magic = word(0).map(u64::to_le_bytes).filter(|magic| has_magic(magic))?;
        if magic[..] != MAGIC[..] || word(8)? == PIPE_HEADER_LEN {
            return Some(true);
        }
        let (entry_len, first) = (word(16)?, word(24)?);
        let flags = word(first.checked_add(event::FLAGS_AT as u64)?)?;
        let is_ours = [CallGraph::None, CallGraph::Dwarf(8)].map(flags_with).contains(&Some(flags));
        Some(!is_ours && word(first)? >> 32 != entry_len)
    };
    is_foreign().unwrap_or(false)
}

pub struct StockFile<F> {
    sections: Vec<Section<F>>,
    pub facts: Facts,
}

/// What a walk through the records has met besides them.
#[derive(Clone, Copy, Debug)]
pub struct WalkResult {
    pub end: WalkEnd,
    /// The records that could not be decoded, or whose event is not known.
    pub damaged: u64,
    /// Whether there is a trace of the processor, such as Intel PT's.
    pub has_trace: bool,
    /// Whether there was too much to sort at once.
    pub is_partly_sorted: bool,
}

impl<F: Read + Seek> StockFile<F> {
    /// `others` are the files `data.N` of a folder.
    pub fn new(file: F, others: Vec<F>) -> Result<Self> {
        let mut first = Section::whole(file)?;
        let start = first.bytes(0, PIPE_HEADER_LEN).context("it is too short for a perf.data")?;
        if start.starts_with(BIG_ENDIAN_MAGIC) {
            bail!("a big-endian machine wrote it, which sgxprof cannot read; try `perf report`");
        }
        ensure!(start.starts_with(MAGIC), "a perf from before 2012 wrote it; try `perf report`");
        let facts = match Fields(&start[8..]).u64() {
            Some(PIPE_HEADER_LEN) => Facts::of_pipe(&mut first)?,
            _ => Facts::of_header(&mut first)?,
        };
        ensure!(
            !facts.is_folder || !others.is_empty(),
            "its samples are in the files beside it; name their folder"
        );
        let sections = [Ok(first)].into_iter().chain(others.into_iter().map(Section::whole));
        Ok(Self { sections: sections.collect::<Result<_>>()?, facts })
    }

    /// Visits the records in the order of time, until `visit` breaks.
    pub fn walk(
        &mut self,
        mut visit: impl FnMut(&Facts, PerfRecord) -> Result<ControlFlow<()>>,
    ) -> Result<WalkResult> {
        let mut pipe = Pipe::new(&mut self.sections, &self.facts.events);
        let mut decoder = Decoder::new(&self.facts, pipe.events.clone());
        let PerfFileReader { mut perf_file, mut record_iter } =
            PerfFileReader::parse_pipe(&mut pipe)
                .context("its events do not fit together; try `perf report`")?;
        let mut damaged = 0;
        while let Some(record) = record_iter.next_record(&mut perf_file)? {
            let PerfFileRecord::EventRecord { attr_index, record } = record else { continue };
            match decoder.decode(attr_index, &record) {
                Some(record) => {
                    if visit(&self.facts, record)?.is_break() {
                        break;
                    }
                }
                None => damaged += 1,
            }
        }
        pipe.finish(damaged)
    }
}
