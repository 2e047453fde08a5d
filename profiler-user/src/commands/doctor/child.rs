//! Starts this program again, as the process that a check reads or that the self-test profiles.
//!
//! A child gets ready, prints a line, and does its work when it is given one. So a recording that
//! attaches in between misses nothing, however slow the machine is.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{self, Command, Stdio};

use anyhow::{Context, Result, bail};
use sgxprof_core::ids::Pid;
use sgxprof_os::terminal;

use super::self_test::workload;

/// Unlike a hidden option, a variable stays out of the shell completions.
const VARIABLE: &str = "SGXPROF_DOCTOR_ROLE";

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Idle,
    Shares,
    Faults,
}

impl Role {
    pub fn given() -> Option<Self> {
        let name = std::env::var(VARIABLE).ok()?;
        [Self::Idle, Self::Shares, Self::Faults]
            .into_iter()
            .find(|role| format!("{role:?}") == name)
    }

    pub fn run(self) -> Result<()> {
        match self {
            Self::Idle => wait_for_start(),
            Self::Shares => workload::shares(wait_for_start),
            Self::Faults => workload::faults(wait_for_start),
        }
    }
}

fn wait_for_start() -> Result<()> {
    terminal::print("ready\n")?;
    match io::stdin().read_line(&mut String::new())? {
        0 => bail!("sgxprof doctor has ended"),
        _ => Ok(()),
    }
}

pub fn this_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe().context("cannot find sgxprof's own file")?))
}

/// Dropping it ends the process.
pub struct Child(process::Child);

impl Child {
    /// Returns once it is ready.
    pub fn start(role: Role) -> Result<Self> {
        let mut command = this_program()?;
        command.arg("doctor").env(VARIABLE, format!("{role:?}"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = Self(command.spawn().context("cannot start a process")?);
        child.line()?;
        Ok(child)
    }

    pub fn pid(&self) -> Pid {
        Pid(self.0.id())
    }

    pub fn begin(&mut self) -> Result<()> {
        let mut input = self.0.stdin.take().context("it has begun already")?;
        input.write_all(b"\n").context("the process to profile has ended")
    }

    /// Returns the line that it printed at the end of its work, which must be over.
    pub fn result(mut self) -> Result<String> {
        self.0.kill()?;
        self.line()
    }

    /// Reads one line. The child prints no more until it is asked, so no buffered text is lost.
    fn line(&mut self) -> Result<String> {
        let mut text = String::new();
        if BufReader::new(self.0.stdout.as_mut().context("no output")?).read_line(&mut text)? > 0 {
            return Ok(text.trim().into());
        }
        self.0.stderr.take().context("no output")?.read_to_string(&mut text)?;
        bail!("the process to profile ended early, with {}. {}", self.0.wait()?, text.trim())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Either fails only if it is gone already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
