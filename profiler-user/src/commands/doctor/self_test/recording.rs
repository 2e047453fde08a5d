//! Runs `sgxprof record` on the built-in enclave, and reads what it wrote.

use std::fs;
use std::io::{BufRead, BufReader, Cursor};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use sgxprof_core::addr::Addr;
use sgxprof_core::event::{Group, Row};
use sgxprof_profile::perf_data::{Reader, Record, WalkEnd};
use sgxprof_profile::schema::Summary;

use super::enclave;
use crate::commands::doctor::child::{Child, Role, this_program};

pub const FREQUENCY: u32 = 1999;

/// Only a recording that hangs reaches this.
const DEADLINE: &str = "120s";

/// Returns the rows of exits, without those that our own timer caused.
pub fn exits(summary: &Summary) -> impl Iterator<Item = &Row> {
    summary.events.values().flat_map(|event| &event.rows).filter(|row| row.kind == Group::Exit)
}

/// A sample in the file.
pub struct FileSample {
    pub period: Duration,
    pub in_kernel: bool,
    /// The addresses from the leaf to the root.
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
        for line in recorder.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).lines())
        {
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

    pub fn samples(&self) -> Result<Vec<FileSample>> {
        let mut samples = Vec::new();
        let end = Reader::new(Cursor::new(&self.file))?.walk(|record| {
            if let Record::Sample(sample) = record {
                samples.push(FileSample {
                    period: Duration::from_nanos(sample.period),
                    in_kernel: sample.is_in_kernel(),
                    chain: sample.chain().collect(),
                });
            }
            Ok(())
        })?;
        ensure!(end == WalkEnd::Complete, "a record is invalid or cut short");
        Ok(samples)
    }
}
