//! The names that a runtime gives to the machine code that it generates.
//!
//! A runtime that is asked to writes one of two files. A *perf map*, `/tmp/perf-PID.map`, has a line
//! for each piece of code, with its address, size and name. A *jitdump*, `jit-PID.dump`, is binary,
//! and adds the time at which the code was made and its source lines. Neither says when code is
//! freed, and a runtime may write either long after the code has run.
//!
//! So an address can have several entries. Each entry has a span within which its code was made, and
//! a sample gets a name only if all entries that it may have been in agree.

mod jitdump;
mod perf_map;
mod reader;
mod spelling;
mod table;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

pub use reader::{Clock, NamesReader, Reading};
pub use table::CodeNames;

use crate::addr::Addr;
use crate::ids::{Pid, Time};
use crate::interpreted::{InterpretedFrame, InterpretedFunction};

/// All code lies below this.
const USER_SPACE_END: Addr = Addr(1 << 56);

/// One entry of such a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedCode {
    pub id: EntryId,
    pub range: Range<Addr>,
    /// It is absent if the entry only says that earlier ones no longer hold.
    pub function: Option<Arc<InterpretedFunction>>,
    /// Each line holds from its distance into the code up to the next. The distances rise.
    pub lines: Arc<[(u32, Option<NonZeroU32>)]>,
    /// The code was made no earlier than this,
    pub earliest: Time,
    /// and no later than this.
    pub latest: Time,
}

/// One of a process's files, and a position among its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    pub file: u16,
    pub index: u32,
}

impl NamedCode {
    /// Where the runtime gives no lines, the frame has that of the function's start.
    pub fn frame_at(&self, at: Addr, in_enclave: bool) -> Option<InterpretedFrame> {
        let (function, distance) = (self.function.clone()?, at.above(self.range.start)?);
        let begun = self.lines.partition_point(|(from, _)| u64::from(*from) <= distance);
        let line = self.lines[..begun].last().and_then(|(_, line)| *line).or(function.first_line);
        Some(InterpretedFrame { function, line, is_inlined: false, in_enclave })
    }
}

/// The process id in a path such as `/tmp/perf-12.map` or `jit-12.dump`.
pub fn pid_in_name(path: &Path) -> Option<Pid> {
    let name = path.file_name()?.to_str()?;
    let between = |(prefix, suffix)| name.strip_prefix(prefix)?.strip_suffix(suffix);
    [("perf-", ".map"), ("jit-", ".dump")].into_iter().find_map(between)?.parse().ok().map(Pid)
}

/// A value of `--perf-map`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GivenMap {
    pub pid: Option<Pid>,
    pub path: PathBuf,
}

impl FromStr for GivenMap {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let with_pid = |(pid, path): (&str, _)| Some((Some(Pid(pid.trim().parse().ok()?)), path));
        match text.split_once('=').and_then(with_pid).unwrap_or((None, text)) {
            (_, "") => Err("give a file, as in /tmp/perf-1234.map or 1234=perf-1.map"),
            (pid, path) => Ok(Self { pid, path: path.into() }),
        }
    }
}
