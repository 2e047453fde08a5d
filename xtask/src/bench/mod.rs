//! `cargo xtask bench`: measures each target of docs/measurements.md, and says which are met.

mod cost;
mod host;
mod others;
mod parking;
mod python;
mod report;
mod sample;
mod scale;
mod sheet;
mod timed;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::sheet::Sheet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// What one sample costs, beside Gramine's own profiler, and the highest rate
    Sample,
    /// What each of 30 Python frames adds to a sample, under Gramine
    Python,
    /// Memory, and the cost with many enclaves, threads and CPUs, and a large enclave
    Scale,
    /// How many stacks are whole where a thread can move to another CPU
    Parking,
    /// What `record -a` costs other processes
    Bystanders,
    /// A request server's latency
    Latency,
    /// What each further event costs
    Events,
    /// An ordinary program beside `perf record`, and the time to start. On this machine, as root
    Host,
    /// `report` beside `perf report`, on a million samples. On this machine, as root
    Report,
}

/// All parts, if none is named. It goes on after one that fails.
pub fn run(parts: &[Part]) -> Result<()> {
    let mut sheet = Sheet::default();
    for part in if parts.is_empty() { Part::value_variants() } else { parts } {
        let folder = tempfile::tempdir_in(machine::target_dir())?;
        println!("\n== {}", part.to_possible_value().expect("none is hidden").get_name());
        let outcome = match part {
            Part::Sample => sample::run(folder.path(), &mut sheet),
            Part::Python => python::run(folder.path(), &mut sheet),
            Part::Scale => scale::run(folder.path(), &mut sheet),
            Part::Parking => parking::run(folder.path(), &mut sheet),
            Part::Bystanders => others::bystanders(folder.path(), &mut sheet),
            Part::Latency => others::latency(folder.path(), &mut sheet),
            Part::Events => others::events(folder.path(), &mut sheet),
            Part::Host => host::run(folder.path(), &mut sheet),
            Part::Report => report::run(folder.path(), &mut sheet),
        };
        if let Err(error) = outcome {
            sheet.not_measured(&format!("{error:#}"));
        }
    }
    ensure!(
        sheet.shortfalls == 0,
        "{} of the targets were missed or not measured",
        sheet.shortfalls
    );
    Ok(())
}
