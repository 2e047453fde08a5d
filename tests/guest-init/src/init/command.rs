//! Runs the job's command and passes its output on.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use guest_init::{Job, Report};

use crate::sys;

/// Returns the command's wait status. Whatever it leaves running is killed.
pub fn run(job: &Job, port: &mut File) -> Result<i32> {
    let (program, args) = job.command.split_first().context("no command was given")?;
    let (stdout, stdout_writer) = io::pipe()?;
    let (stderr, stderr_writer) = io::pipe()?;
    let child = Command::new(program)
        .args(args)
        .env_clear()
        .envs(job.env.iter().cloned())
        .current_dir(&job.folder)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(stdout_writer)
        .stderr(stderr_writer)
        .spawn();
    let pid = match child {
        Ok(child) => child.id(),
        Err(error) => {
            let message = format!("cannot run {}: {error}\n", program.display());
            Report::Stderr(message.into()).write_to(port)?;
            // The codes that a shell gives.
            let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            return Ok(code << 8);
        }
    };
    let port = Mutex::new(port);
    thread::scope(|scope| {
        scope.spawn(|| forward(stdout, Report::Stdout, &port));
        scope.spawn(|| forward(stderr, Report::Stderr, &port));
        let status = reap_until(pid);
        // That closes the pipes, and the files that have yet to be written back.
        sys::kill_all_others();
        while sys::reap().is_ok() {}
        status
    })
}

fn forward(mut pipe: impl Read, report: fn(Vec<u8>) -> Report, port: &Mutex<&mut File>) {
    let mut buffer = vec![0; Report::LARGEST];
    while let Ok(count @ 1..) = pipe.read(&mut buffer) {
        let mut port = port.lock().expect("a panic in init ends the machine");
        if let Err(error) = report(buffer[..count].to_vec()).write_to(&mut *port) {
            eprintln!("init: cannot send output to the host: {error}");
            sys::stop_machine();
        }
    }
}

/// Init inherits every orphan, so it waits for all processes and not for `pid` alone.
fn reap_until(pid: u32) -> Result<i32> {
    loop {
        let (ended, status) = sys::reap()?;
        if ended == pid {
            return Ok(status);
        }
    }
}
