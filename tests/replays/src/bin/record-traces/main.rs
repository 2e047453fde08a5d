//! Records the traces that the replays read. `cargo xtask replays` runs it.

mod launch;
mod runs;
mod snapshot;
mod tracer;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use clap::Parser;
use replays::trace::Trace;

use crate::runs::RUNS;
use crate::tracer::Tracer;

/// Where the programs run, so that no trace holds a path of the host's.
const FOLDER: &str = "/run/replay";

#[derive(Parser)]
enum Task {
    /// Record every run. It needs root, SGX and a machine with one CPU
    Record {
        /// The folder of the built programs
        programs: PathBuf,
        /// The folder for the traces
        output: PathBuf,
        /// Record only the runs of these names
        names: Vec<String>,
    },
    /// Compress each trace of one folder into another
    Compress { from: PathBuf, to: PathBuf },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Record { programs, output, names } => record(&programs, &output, &names),
        Task::Compress { from, to } => {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                Trace::compress(&entry.path(), &to.join(entry.file_name()).with_extension("xz"))?;
            }
            Ok(())
        }
    }
}

fn record(programs: &Path, output: &Path, names: &[String]) -> Result<()> {
    fs::create_dir_all(FOLDER)?;
    for entry in fs::read_dir(programs)? {
        let entry = entry?;
        fs::copy(entry.path(), Path::new(FOLDER).join(entry.file_name()))?;
    }
    env::set_current_dir(FOLDER)?;
    let mut tracer = Tracer::new()?;
    for run in RUNS.iter().filter(|run| names.is_empty() || names.iter().any(|n| n == run.name)) {
        let trace = tracer.trace(run).with_context(|| format!("cannot record {}", run.name))?;
        let ticks: usize = trace.steps.iter().map(|step| step.ticks.len()).sum();
        println!("{}: {ticks} ticks", run.name);
        trace.write_uncompressed(&output.join(run.name))?;
    }
    Ok(())
}
