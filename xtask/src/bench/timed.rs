//! Times a fixed amount of work on the emulated machine, with and without the profiler.
//!
//! Its clock counts instructions, and it has one CPU. So all that a run takes longer, in
//! nanoseconds, is the instructions of our threads, our programs and the kernel's work for them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use machine::{Counters, Vm};
use serde_json::Value;

use crate::fortanix::FortanixApp;
use crate::release;
use crate::workloads::Workloads;

const PRELUDE: &str = include_str!("../../../tests/e2e/src/prelude.sh");

/// The programs are put into the guest's memory first, since reading the host's files costs it work.
const SET_UP: &str = r#"
    mkdir /run/bench
    cp "$SGXPROF" "$HOST" "$ENCLAVE" /run/bench
    cd /run/bench
    SGXPROF=$PWD/sgxprof HOST=$PWD/enclave-host ENCLAVE=$PWD/enclave.elf HOME=$PWD
    cache_program $SGXPROF
    # attach N OPTIONS...
    attach() {
        start record$1 $SGXPROF record "${@:2}" --summary $1.json
        await record$1 ^Recording
    }
"#;

/// A program that waits until it is told to work. All fields are shell text; `$app` is its job.
#[derive(Clone)]
pub struct App {
    pub command: String,
    pub ready: String,
    pub work: String,
}

impl App {
    pub fn on_a_line(command: &str, ready: &str, done: &str) -> Self {
        let (ready, work) =
            (format!("await $app '^{ready}'"), format!("tell $app '\\n'; await $app '^{done}'"));
        Self { command: command.into(), ready, work }
    }

    pub fn enclave(arguments: &str) -> Self {
        Self::on_a_line(&format!("$HOST $ENCLAVE {arguments} --on-input"), "size", "rounds")
    }

    pub fn fortanix(task: &str) -> Result<Self> {
        let FortanixApp { runner, sgxs, .. } = FortanixApp::build()?;
        let command = format!("'{}' --signature dummy '{}'", runner.display(), sgxs.display());
        Ok(Self {
            command,
            ready: format!("cache_program '{}'; await $app ^ready", runner.display()),
            work: format!("tell $app '{task}\\n'; await $app ^done"),
        })
    }
}

pub struct Run {
    pub seconds: f64,
    /// Null without the profiler.
    pub summary: Value,
    /// What the program printed.
    pub output: String,
}

impl Run {
    /// A field of the summary, as in `/samples/total`.
    pub fn number(&self, pointer: &str) -> Result<f64> {
        self.summary
            .pointer(pointer)
            .and_then(Value::as_f64)
            .with_context(|| format!("the summary has no {pointer}"))
    }

    pub fn printed(&self, key: &str) -> Result<f64> {
        let value =
            self.output.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        value.with_context(|| format!("the program printed no {key}"))
    }

    pub fn instructions_beyond(&self, other: &Self) -> f64 {
        (self.seconds - other.seconds) * 1e9
    }

    pub fn percent_beyond(&self, other: &Self) -> f64 {
        (self.seconds / other.seconds - 1.0) * 100.0
    }
}

pub fn counted() -> Vm {
    Vm::new().count_instructions()
}

/// Runs each program in one boot, under `record OPTIONS` if it has any. `$pid` is its process.
pub fn time<const N: usize>(
    vm: Vm,
    folder: &Path,
    runs: [(&App, &str); N],
) -> Result<([Run; N], Counters)> {
    let mut script = [PRELUDE, SET_UP].concat();
    for (n, (App { command, ready, work }, options)) in runs.iter().enumerate() {
        let options = options.replace("$pid", "${pid[$app]}");
        let (attach, detach) = match options.is_empty() {
            true => Default::default(),
            false => (
                format!("attach {n} {options}"),
                format!("kill -INT ${{pid[record{n}]}} 2>/dev/null || true; finish record{n}"),
            ),
        };
        script += &format!(
            "app=app{n}; start $app {command}; {ready}\n{attach}
            began=$EPOCHREALTIME; {work}; echo $began $EPOCHREALTIME >{n}.time
            finish $app\n{detach}\n"
        );
    }
    script += "shopt -s nullglob; cp *.time *.json *.log \"$OUT\"";
    let scratch = tempfile::tempdir_in(folder)?;
    let vm = vm
        .env("SGXPROF", release::sgxprof()?)
        .env("HOST", release::enclave_host()?)
        .env("ENCLAVE", Workloads::Enclave.build()?);
    let vm = vm
        .env("PIPES", "/run")
        .env("OUT", scratch.path())
        .current_dir(folder)
        .deadline(Duration::from_secs(1800));
    let counters = vm.run(["bash", "-c", &script])?.success()?.counters;

    let read = |name: String| fs::read_to_string(scratch.path().join(name));
    let run = |n: usize| {
        let times = read(format!("{n}.time"))?;
        let (began, ended) = times.trim().split_once(' ').context("no times")?;
        let summary =
            read(format!("{n}.json")).map_or(Ok(Value::Null), |it| serde_json::from_str(&it))?;
        Ok(Run {
            seconds: ended.parse::<f64>()? - began.parse::<f64>()?,
            summary,
            output: read(format!("app{n}.log"))?,
        })
    };
    let runs: Vec<_> = (0..N).map(run).collect::<Result<_>>()?;
    Ok((runs.try_into().ok().context("a run is missing")?, counters))
}
