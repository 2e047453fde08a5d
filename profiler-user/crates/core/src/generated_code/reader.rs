//! Reads a perf map or a jitdump in pieces, while it grows.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::jitdump::{self, Jitdump, Step};
use super::{EntryId, NamedCode, USER_SPACE_END, perf_map};
use crate::addr::Addr;
use crate::ids::Time;

/// Beyond these limits no name of a file can be trusted, since its code may have been replaced.
const MAX_ENTRIES: u32 = 1_000_000;
const MAX_KEPT_BYTES: usize = 256 << 20;
const MAX_FILE_BYTES: u64 = 4 << 30;

const MAX_LINE_BYTES: usize = 64 << 10;

/// A file whose length is a multiple of this may end where a buffer did.
const LEAST_BUFFER_BYTES: u64 = 1024;

/// How far a library OS's time of day may be from the host's.
const WALL_CLOCK_ERROR: Duration = Duration::from_millis(10);

/// What it takes to put the times of a jitdump on the samples' clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    /// The process did not exist before this.
    pub born: Time,
    /// What the time of day is ahead of the samples' clock. All of Gramine's clocks give that time.
    pub wall_clock_lead: Option<Duration>,
}

/// When a piece of a file was read.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub absent_at: Time,
    pub present_at: Time,
    pub clock: Clock,
}

impl Reading {
    /// For a file that is read after its process has been recorded.
    pub fn afterwards(clock: Clock) -> Self {
        Self { absent_at: Time(0), present_at: Time::FOREVER, clock }
    }

    /// Returns `None` for a time that cannot be right by either clock.
    pub(super) fn span_of(self, stamp: u64) -> Option<(Time, Time)> {
        /// No machine has been up for this many nanoseconds, which are 31 years.
        const LEAST_TIME_OF_DAY: u64 = 1_000_000_000_000_000_000;
        let (time, error) = match stamp {
            0 => return None,
            1..LEAST_TIME_OF_DAY => (Time(stamp), Duration::ZERO),
            _ => (Time(stamp).minus(self.clock.wall_clock_lead?), WALL_CLOCK_ERROR),
        };
        let (earliest, latest) = (time.minus(error), time.plus(error));
        (latest >= self.clock.born && earliest <= self.present_at)
            .then_some((earliest, latest.min(self.present_at)))
    }
}

pub(super) fn code_range(start: u64, len: u64) -> Option<Range<Addr>> {
    let end = Addr(start.checked_add(len)?);
    (len > 0 && end <= USER_SPACE_END).then_some(Addr(start)..end)
}

#[derive(Default)]
enum Format {
    #[default]
    Unknown,
    PerfMap,
    Jitdump(Jitdump),
}

#[derive(Default)]
pub struct NamesReader {
    next: EntryId,
    format: Format,
    /// The start of a line or record that is not complete.
    rest: Vec<u8>,
    /// The next bytes belong to a record that has been dealt with.
    to_skip: u64,
    file_bytes: u64,
    kept_bytes: usize,
    /// The lines that are neither empty nor an entry.
    pub unreadable_lines: u64,
    /// Why it reads no further, in words that follow the file's name.
    pub failure: Option<&'static str>,
}

impl NamesReader {
    /// `file` tells it from the process's other files.
    pub fn new(file: u16) -> Self {
        Self { next: EntryId { file, index: 0 }, ..Self::default() }
    }

    /// The file has been written anew, and the next bytes are its first.
    pub fn restart(&mut self) {
        (self.format, self.rest, self.to_skip) = Default::default();
    }

    pub fn read(&mut self, mut bytes: &[u8], reading: Reading, out: &mut Vec<Arc<NamedCode>>) {
        if self.failure.is_some() {
            return;
        }
        self.file_bytes += bytes.len() as u64;
        self.skip(&mut bytes);
        let mut all = std::mem::take(&mut self.rest);
        all.extend(bytes);
        let mut rest = &all[..];
        if matches!(self.format, Format::Unknown) && rest.len() >= jitdump::MAGIC.len() {
            let is_dump = rest.starts_with(jitdump::MAGIC);
            self.format =
                if is_dump { Format::Jitdump(Jitdump::default()) } else { Format::PerfMap };
        }
        while self.failure.is_none() {
            let step = match &mut self.format {
                Format::Unknown => Step::NeedsMore,
                Format::Jitdump(dump) => dump.step(rest, reading),
                Format::PerfMap => match memchr::memchr2(b'\n', b'\r', rest) {
                    Some(len) => Step::Read(len as u64 + 1, self.line(&rest[..len], reading)),
                    None if rest.len() > MAX_LINE_BYTES => Step::Damaged,
                    None => Step::NeedsMore,
                },
            };
            match step {
                Step::NeedsMore => break,
                Step::Damaged => self.give_up("is damaged", reading, out),
                Step::Read(len, entry) => {
                    self.to_skip = len;
                    self.skip(&mut rest);
                    out.extend(entry.map(|entry| self.number(entry)));
                }
            }
        }
        self.rest = rest.to_vec();
        if self.next.index > MAX_ENTRIES
            || self.kept_bytes > MAX_KEPT_BYTES
            || self.file_bytes > MAX_FILE_BYTES
        {
            self.give_up("is too large", reading, out);
        }
    }

    /// Takes a last line that has no end, unless its writer may have been stopped in the middle of it.
    pub fn finish(&mut self, reading: Reading, out: &mut Vec<Arc<NamedCode>>) {
        if matches!(self.format, Format::PerfMap)
            && !self.file_bytes.is_multiple_of(LEAST_BUFFER_BYTES)
        {
            self.read(b"\n", reading, out);
        }
    }

    /// From the previous reading on, none of the file's entries holds.
    pub fn give_up(&mut self, why: &'static str, reading: Reading, out: &mut Vec<Arc<NamedCode>>) {
        if self.failure.is_none() {
            self.failure = Some(why);
            out.push(self.number(NamedCode {
                id: EntryId::default(),
                range: Addr(0)..USER_SPACE_END,
                function: None,
                lines: [].into(),
                earliest: reading.absent_at,
                latest: reading.present_at,
            }));
        }
    }

    fn skip(&mut self, bytes: &mut &[u8]) {
        let len = self.to_skip.min(bytes.len() as u64);
        (*bytes, self.to_skip) = (&bytes[len as usize..], self.to_skip - len);
    }

    fn line(&mut self, line: &[u8], reading: Reading) -> Option<NamedCode> {
        let entry = perf_map::entry(line, reading);
        self.unreadable_lines += u64::from(entry.is_none() && !line.trim_ascii().is_empty());
        entry
    }

    fn number(&mut self, entry: NamedCode) -> Arc<NamedCode> {
        let id = self.next;
        self.next.index += 1;
        let texts = entry.function.iter().flat_map(|own| own.file.iter().chain([&own.name]));
        self.kept_bytes += texts.map(|text| text.len()).sum::<usize>() + size_of_val(&*entry.lines);
        Arc::new(NamedCode { id, ..entry })
    }
}
