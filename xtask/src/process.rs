//! Runs other programs, and turns their failures into errors that name them.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use anyhow::{Context, Result, bail, ensure};

pub trait Run {
    /// Runs it with our standard streams.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output. Its standard error is shown only if it fails.
    fn capture(&mut self) -> Result<String>;
    /// Runs it with our standard streams, and also adds each line of its output to `lines`.
    fn run_and_keep(&mut self, lines: &mut Vec<String>) -> Result<()>;
    /// Runs it with no output, and kills it at the deadline.
    fn run_within(&mut self, deadline: Duration) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }

    fn capture(&mut self) -> Result<String> {
        let output = self.output().with_context(|| cannot_start(self))?;
        let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
        ensure!(status.success(), "`{}` failed ({status}):\n{errors}", words(self));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn run_and_keep(&mut self, lines: &mut Vec<String>) -> Result<()> {
        let mut child = self.stdout(Stdio::piped()).spawn().with_context(|| cannot_start(self))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, printed) = mpsc::channel();
        thread::spawn(move || {
            let lines = output.split(b'\n').map_while(Result::ok);
            let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
            lines.inspect(|line| println!("{line}")).try_for_each(|line| sender.send(line))
        });
        let status = child.wait()?;
        // A process that it has left behind may hold the pipe open.
        lines.extend(iter::from_fn(|| printed.recv_timeout(Duration::from_secs(5)).ok()));
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }

    fn run_within(&mut self, deadline: Duration) -> Result<()> {
        let spawned = self.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let mut child = spawned.with_context(|| cannot_start(self))?;
        let start = Instant::now();
        while start.elapsed() < deadline {
            if let Some(status) = child.try_wait()? {
                ensure!(status.success(), "`{}` failed ({status})", words(self));
                return Ok(());
            }
            thread::sleep(Duration::from_millis(50));
        }
        child.kill()?;
        child.wait()?;
        bail!("`{}` did not finish in {deadline:?}", words(self))
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn words(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// The cargo that runs us, in the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // These describe the running package. Build scripts watch some, and would run again for nothing.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|start| name.to_string_lossy().starts_with(start))
        {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(machine::workspace_root()).env("CARGO_TARGET_DIR", machine::target_dir());
    cargo
}

/// The first file of this name in a folder on PATH.
pub fn on_path(name: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
}
