//! How a run ended.

use std::borrow::Cow;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, ensure};
use guest_init::Counters;

/// The result of a command that ran to its end. Its `Display` shows all of it.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    /// Empty if the output was streamed.
    pub stdout: Vec<u8>,
    /// Empty if the output was streamed.
    pub stderr: Vec<u8>,
    /// The kernel's warnings and errors from while the command ran.
    pub console: String,
    /// The SGX model's totals for the whole run.
    pub counters: Counters,
}

impl Outcome {
    /// Turns a failed command into an error that shows its output and the console.
    pub fn success(self) -> Result<Self> {
        ensure!(self.status.success(), "the guest's command failed: {self}");
        Ok(self)
    }

    /// The status as a shell gives it: 128 plus the number of a fatal signal.
    pub fn exit_code(&self) -> u8 {
        let signal = || 128 + self.status.signal().unwrap_or(0);
        self.status.code().unwrap_or_else(signal) as u8
    }

    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}{}{}",
            self.status,
            section("stdout", &self.stdout),
            section("stderr", &self.stderr),
            section("console", self.console.as_bytes())
        )
    }
}

/// The end of `text` under a heading, or nothing if there is no text.
pub(super) fn section(title: &str, text: &[u8]) -> String {
    const SHOWN: usize = 16 << 10;
    let end = String::from_utf8_lossy(&text[text.len().saturating_sub(SHOWN)..]);
    match end.trim_end() {
        "" => String::new(),
        end => format!("\n--- {title} ---\n{end}"),
    }
}

/// The error of a machine that was stopped at its deadline.
#[derive(Debug)]
pub struct DeadlinePassed {
    pub(super) deadline: Duration,
    pub(super) evidence: String,
}

impl fmt::Display for DeadlinePassed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the emulated machine was stopped at its deadline of {:?}; --deadline sets another{}",
            self.deadline, self.evidence
        )
    }
}

impl std::error::Error for DeadlinePassed {}
