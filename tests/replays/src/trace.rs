//! What the kernel and some processes showed during one run, and the file that holds it.
//!
//! The file is a line of JSON and then the bytes that the JSON's [`Blob`]s point into. In the
//! repository it is compressed with xz.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use liblzma::read::{XzDecoder, XzEncoder};
use serde::{Deserialize, Serialize};
use sgxprof_core::ids::{Pid, Tid};

/// The time between two ticks.
pub const INTERVAL: Duration = Duration::from_millis(1);

/// Some of a trace's bytes, by their offset and their length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob(usize, usize);

#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    /// The process that started the program, as `record -- COMMAND` would.
    pub recorder: Pid,
    /// The files that the processes can open, by their absolute paths.
    pub files: BTreeMap<PathBuf, Blob>,
    pub steps: Vec<Step>,
    #[serde(skip)]
    bytes: Vec<u8>,
    #[serde(skip)]
    blobs: HashMap<Vec<u8>, Blob>,
}

/// One turn of the recorder, during which no other thread ran.
#[derive(Serialize, Deserialize)]
pub struct Step {
    /// When the turn began, in nanoseconds of the kernel's clock.
    pub time: u64,
    /// The records of the ring of process changes since the previous step.
    pub changes: Vec<Blob>,
    /// The records of the timer's ring. Their thread has not returned to user mode since.
    pub ticks: Vec<Blob>,
    /// The processes that had memory at that time.
    pub processes: Vec<Snapshot>,
}

/// A process as `/proc` showed it.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub pid: Pid,
    pub parent: Pid,
    pub threads: Vec<(Tid, String)>,
    pub program: PathBuf,
    pub command_line: Vec<PathBuf>,
    /// The text of `/proc/pid/maps`.
    pub maps: Blob,
    /// The pages that differ from its previous snapshot, by address. `None` is no longer readable.
    pub pages: BTreeMap<u64, Option<Blob>>,
}

impl Trace {
    /// Equal bytes are stored once.
    pub fn store(&mut self, bytes: &[u8]) -> Blob {
        *self.blobs.entry(bytes.to_vec()).or_insert_with(|| {
            let offset = self.bytes.len();
            self.bytes.extend_from_slice(bytes);
            Blob(offset, bytes.len())
        })
    }

    pub fn bytes(&self, Blob(offset, length): Blob) -> &[u8] {
        &self.bytes[offset..][..length]
    }

    /// Leaves compression, which an emulated CPU is too slow for, to [`Self::compress`].
    pub fn write_uncompressed(&self, path: &Path) -> Result<()> {
        let content = [&serde_json::to_vec(self)?[..], b"\n", &self.bytes].concat();
        fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn compress(from: &Path, to: &Path) -> Result<()> {
        std::io::copy(&mut XzEncoder::new(File::open(from)?, 6), &mut File::create(to)?)?;
        Ok(())
    }

    /// Reads a compressed file.
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let mut content = Vec::new();
        XzDecoder::new(file).read_to_end(&mut content)?;
        let line = content.iter().position(|byte| *byte == b'\n').context("it has no JSON")?;
        let bytes = content.split_off(line + 1);
        Ok(Self { bytes, ..serde_json::from_slice(&content)? })
    }
}
