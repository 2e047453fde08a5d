//! The command line. Each command has its own options.

use clap::{Parser, Subcommand};

use crate::commands::{
    annotate, cache, completions, diff, doctor, list, pack, record, repair, report, stat, top,
};

/// A system-wide profiler for Intel SGX enclaves
#[derive(Parser)]
#[command(name = "sgxprof", version, max_term_width = 100, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Log the processes and images that sgxprof finds, and messages from its eBPF programs
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    Record(Box<record::RecordOptions>),
    Report(Box<report::ReportOptions>),
    Annotate(Box<annotate::AnnotateOptions>),
    Diff(Box<diff::DiffOptions>),
    Stat(stat::StatOptions),
    Top(top::TopOptions),
    List(list::ListOptions),
    Pack(pack::PackOptions),
    Repair(repair::RepairOptions),
    Cache(cache::CacheOptions),
    Doctor(doctor::DoctorOptions),
    Completions(completions::CompletionsOptions),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_command_takes_an_option_twice() {
        for line in ["-v -v list -v --json --json", "record -F 1 -F 2", "cache prune -n -n"] {
            Cli::try_parse_from(["sgxprof"].into_iter().chain(line.split(' '))).unwrap();
        }
    }
}
