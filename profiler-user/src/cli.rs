//! The command line. Each command has its own options.

use clap::{Parser, Subcommand};

use crate::commands::{cache, completions, diff, doctor, list, pack, record, repair, report, top};

/// A system-wide profiler for Intel SGX enclaves
#[derive(Parser)]
#[command(name = "sgxprof", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Log the processes and images that sgxprof finds, and messages from its eBPF programs
    #[arg(short, long, global = true, overrides_with = "verbose")]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    Record(Box<record::RecordOptions>),
    Report(Box<report::ReportOptions>),
    Diff(Box<diff::DiffOptions>),
    Top(top::TopOptions),
    List(list::ListOptions),
    Pack(pack::PackOptions),
    Repair(repair::RepairOptions),
    Cache(cache::CacheOptions),
    Doctor(doctor::DoctorOptions),
    Completions(completions::CompletionsOptions),
}
