//! Runs `sgxprof record` on the built-in enclave, and reads what it wrote.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use perf_event_open_sys::bindings as sys;
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Group, Row};
use sgxprof_profile::schema::Summary;

use super::enclave;
use crate::commands::doctor::child::{Child, Role, this_program};

pub const FREQUENCY: u32 = 1999;

/// Only a hang reaches it.
const DEADLINE: &str = "120s";

/// The rows of exits, without those that our own timer caused.
pub fn exits(summary: &Summary) -> impl Iterator<Item = &Row> {
    summary.events.values().flat_map(|event| &event.rows).filter(|row| row.kind == Group::Exit)
}

/// A sample in the file.
pub struct FileSample {
    pub period: Duration,
    pub in_kernel: bool,
    /// From the leaf on.
    pub chain: Vec<Addr>,
}

pub struct TestRecording {
    pub summary: Summary,
    /// What the profiled process printed.
    pub output: String,
    file: Vec<u8>,
}

impl TestRecording {
    pub fn make(role: Role, event: &str) -> Result<Self> {
        // A signal from the terminal ends the recorder at once, and us once the folder is gone.
        let ending = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        let (child, mut command) = (Child::start(role)?, this_program()?);
        let before = ending.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the hook makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(before.thread_set_mask()?)) };
        let recording = Self::in_new_folder(command, child, event);
        before.thread_set_mask()?;
        recording
    }

    fn in_new_folder(mut command: Command, mut child: Child, event: &str) -> Result<Self> {
        let folder = tempfile::TempDir::with_prefix("sgxprof-self-test-")
            .context("cannot make a temporary folder; set TMPDIR")?;
        let path = |name| folder.path().join(name);
        fs::write(path("enclave.elf"), enclave::file()).context("cannot write the enclave")?;
        let mut recorder = command
            .args(["record", "-e", event, "-F", &FREQUENCY.to_string(), "-d", DEADLINE])
            .args(["--image", "enclave.elf", "--summary", "summary.json"])
            .args(["-p", &child.pid().to_string()])
            .current_dir(folder.path())
            .env("PERF_BUILDID_DIR", path("build-ids"))
            // The folder is ours, and not the invoking user's.
            .env_remove("SUDO_UID")
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot start the recorder")?;
        let mut last_words = String::new();
        for line in recorder.stderr.take().into_iter().flat_map(|it| BufReader::new(it).lines()) {
            last_words = line.unwrap_or_default();
            log::info!("the recorder says: {last_words}");
            if last_words.starts_with("Recording ") {
                // A child that has ended also ends the recording, and its result says why.
                let _ = child.begin();
            }
        }
        let status = recorder.wait()?;
        ensure!(status.success(), "the recorder ended with {status}. {last_words}");
        Ok(Self {
            summary: serde_json::from_slice(&fs::read(path("summary.json"))?)?,
            output: child.result()?,
            file: fs::read(path("perf.data"))?,
        })
    }

    /// Those of a recording of `cpu` alone. A damaged file has none.
    pub fn samples(&self) -> Option<Vec<FileSample>> {
        /// The header's word that places the records; the next has their length.
        const DATA: usize = 5;
        let words =
            Vec::from_iter(self.file.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
        let [start, len] = words.get(DATA..)?.first_chunk()?.map(|bytes| bytes as usize / 8);
        let (mut rest, mut samples) = (words.get(start..)?.get(..len)?, Vec::new());
        while let Some(&head) = rest.first() {
            let record = rest.split_off(..(head >> 48) as usize / 8)?.get(1..)?;
            if head as u32 == sys::PERF_RECORD_SAMPLE {
                let [_id, _ip, _task, _time, _cpu, period, depth, rest @ ..] = record else {
                    return None;
                };
                let mode = (head >> 32) as u32 & sys::PERF_RECORD_MISC_CPUMODE_MASK;
                samples.push(FileSample {
                    period: Duration::from_nanos(*period),
                    in_kernel: mode == sys::PERF_RECORD_MISC_KERNEL,
                    chain: rest.get(..*depth as usize)?.iter().copied().map(Addr).collect(),
                });
            }
        }
        Some(samples)
    }
}
