//! What is profiled, and when it has ended.

use std::ffi::OsString;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, access};
use sgxprof_core::ids::Pid;
use sgxprof_core::text;
use sgxprof_core::text::counted;
use sgxprof_core::units::Pids;
use sgxprof_live::pipeline::{Signals, watch};
use sgxprof_live::processes::Selection;
use sgxprof_os::cgroup::Cgroup;
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::{procfs, terminal};
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};

/// How long a command gets to end once it has been asked to. It is never killed.
const GRACE: Duration = Duration::from_secs(10);

/// A command that cannot be started.
#[derive(Debug)]
pub struct CannotRun {
    program: PathBuf,
    cause: io::Error,
}

impl CannotRun {
    /// The exit code is the one that a shell would give.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

impl std::error::Error for CannotRun {}

impl std::fmt::Display for CannotRun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let program = self.program.display();
        write!(f, "cannot run {program}: {}", self.cause)?;
        if self.cause.kind() == io::ErrorKind::NotFound && is_bare(&self.program) {
            write!(f, ". sudo has a PATH of its own; give the program's path, as in ./{program}")?;
        }
        Ok(())
    }
}

pub enum Target {
    AnyEnclave,
    Cgroup(Cgroup),
    /// Each process has a descriptor that becomes readable at its end.
    Processes(Vec<(Pid, AsyncFd<OwnedFd>)>),
    Command {
        words: Vec<OsString>,
        child: Option<Child>,
        /// The signals by which we, or the terminal, have asked it to end.
        asked_by: Vec<Signal>,
    },
}

impl Target {
    /// `words` are the program and its arguments.
    pub fn of_command(words: &[OsString]) -> Result<Self> {
        let program = Path::new(words.first().context("no command was given")?);
        check_program(program).map_err(|cause| CannotRun { program: program.into(), cause })?;
        Ok(Self::Command { words: words.into(), child: None, asked_by: Vec::new() })
    }

    /// The values of `-p`. With none, it is every enclave.
    pub fn of_pids(pids: &[Pids]) -> Result<Self> {
        procfs::check_proc_mount()?;
        let open = |id: &Pid| {
            let pid = procfs::process_of(*id)
                .with_context(|| format!("there is no process {id}{}", procfs::namespace_hint()))?;
            let end = procfs::pidfd(pid).and_then(watch);
            Ok((pid, end.with_context(|| format!("cannot watch process {pid}"))?))
        };
        let processes: Vec<_> =
            pids.iter().flat_map(|list| &list.0).map(open).collect::<Result<_>>()?;
        Ok(if processes.is_empty() { Self::AnyEnclave } else { Self::Processes(processes) })
    }

    pub fn selection(&self) -> Selection {
        match self {
            Self::AnyEnclave => Selection::AnyEnclave,
            Self::Cgroup(cgroup) => Selection::Cgroup(cgroup.clone()),
            Self::Processes(all) => Selection::Trees(all.iter().map(|(pid, _)| *pid).collect()),
            Self::Command { .. } => Selection::OwnChildren,
        }
    }

    /// The end of the sentence "Recording ...", given the number of processes found so far.
    pub fn describe(&self, found: usize, user: &InvokingUser) -> String {
        let processes = counted(found as u64, "process");
        match self {
            Self::AnyEnclave => format!("every enclave ({processes} so far)"),
            Self::Processes(_) => processes,
            Self::Cgroup(Cgroup(path)) => format!("cgroup {} ({processes} so far)", path.display()),
            Self::Command { words, .. } => {
                let program = text::shell_word(words[0].as_ref());
                if user.is_under_sudo() { format!("{program}, run as root,") } else { program }
            }
        }
    }

    /// `stdout` is where a command's standard output goes.
    pub fn start(&mut self, limits: Limits, stdout: Stdio) -> Result<()> {
        if let Self::Command { words, child, .. } = self {
            if let Some(user) = InvokingUser::detect().sudo_user().filter(|_| !changes_user(words))
            {
                terminal::say(format!(
                    "Note: to run the command as yourself, put `sudo -u {}` in front of it, after the --.",
                    text::shell_word(user.as_ref())
                ));
            }
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).stdout(stdout);
            // SAFETY: between fork and exec this only calls setrlimit, which takes no lock.
            unsafe { command.pre_exec(move || Ok(limits.restore()?)) };
            let cannot_run = |cause| CannotRun { program: words[0].clone().into(), cause };
            *child = Some(command.spawn().map_err(cannot_run)?);
        }
        Ok(())
    }

    pub async fn ended(&mut self) {
        match self {
            Self::Processes(all) => {
                for (_, end) in all {
                    // An error here means that the runtime is shutting down.
                    let _ = end.readable().await;
                }
            }
            Self::Command { child: Some(child), .. } => drop(child.wait().await),
            Self::AnyEnclave | Self::Cgroup(_) | Self::Command { child: None, .. } => {
                pending().await
            }
        }
    }

    /// Whether it is a command, and [`Self::ended`] has seen its end.
    pub fn has_run_to_its_end(&self) -> bool {
        matches!(self, Self::Command { child: Some(child), .. } if child.id().is_none())
    }

    /// Ends a command that outlives the recording. Other targets are never signalled.
    pub fn ask_to_end(&mut self, received: Option<Signal>) {
        let Self::Command { child: Some(child), asked_by, .. } = self else { return };
        asked_by.extend(received);
        // The terminal sends Ctrl-C to the command as well, and its clean-up is not to be cut short.
        let from_terminal = received == Some(Signal::SIGINT) && is_in_foreground();
        if !from_terminal
            && matches!(child.try_wait(), Ok(None))
            && let Some(pid) = child.id()
            && kill(nix::unistd::Pid::from_raw(pid as i32), Signal::SIGTERM).is_ok()
        {
            asked_by.push(Signal::SIGTERM);
        }
    }

    /// Our exit status: a command's own, unless it died because the recording was over.
    pub async fn wait_for_end(&mut self, signals: &mut Signals) -> ExitCode {
        let Self::Command { child: Some(child), asked_by, .. } = self else {
            return ExitCode::SUCCESS;
        };
        let status = tokio::select! {
            biased;
            status = child.wait() => status.ok(),
            _ = signals.next() => None,
            () = tokio::time::sleep(GRACE) => None,
        };
        match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => ExitCode::from(code as u8),
            Some((_, Some(signal))) if asked_by.iter().all(|asked| *asked as i32 != signal) => {
                ExitCode::from(128 + signal as u8)
            }
            Some(_) => ExitCode::SUCCESS,
            None => {
                let pid = child.id().unwrap_or_default();
                terminal::say(format!("The command has not ended, and runs on as process {pid}."));
                ExitCode::SUCCESS
            }
        }
    }
}

fn changes_user(words: &[OsString]) -> bool {
    let name = Path::new(&words[0]).file_name().unwrap_or_default();
    ["sudo", "runuser", "setpriv", "su", "doas"].iter().any(|program_name| name == *program_name)
}

fn is_bare(program: &Path) -> bool {
    !program.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// Looks for the program as `execvp` will.
fn check_program(program: &Path) -> io::Result<()> {
    let check = |path: &Path| match access(path, AccessFlags::X_OK) {
        Ok(()) if path.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        result => Ok(result?),
    };
    match std::env::var_os("PATH").filter(|_| is_bare(program)) {
        Some(path)
            if std::env::split_paths(&path).any(|folder| check(&folder.join(program)).is_ok()) =>
        {
            Ok(())
        }
        Some(_) => Err(io::Error::new(io::ErrorKind::NotFound, "command not found")),
        None if is_bare(program) => Ok(()),
        None => check(program),
    }
}

fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| nix::unistd::tcgetpgrp(terminal) == Ok(nix::unistd::getpgrp()))
}
