//! The options of `sgxprof record`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use sgxprof_core::event::EventSet;
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::label::LabelSpec;
use sgxprof_core::place::CallGraph;
use sgxprof_core::units::duration;
use sgxprof_core::unwind::UnwindMethod;
use sgxprof_profile::perf_data::Format;

use super::series::SwitchRule;
use crate::target_args::TargetArgs;
use crate::value_parsers::{file_name, frequency};

const DEFAULT_DWARF_BYTES: u16 = 8192;
/// The most stack that a record's 16-bit length has room for.
const MAX_DWARF_BYTES: u16 = 65_528;

/// Sample enclaves and their host processes into a perf.data
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof record -- ./app input.txt     run a program and profile it
  sudo sgxprof record -p 1234 -d 30          a running process, for 30 seconds
  sudo sgxprof record                        every enclave, until Ctrl-C
  sudo sgxprof record -e all -p 1234         also its calls, exits, paging and waits
  sudo sgxprof record -e memory -- ./app     which code first touches the enclave's memory
  sgxprof report                             read the result

Functions inside an enclave show only if it is a debug enclave.")]
pub struct RecordOptions {
    #[command(flatten)]
    pub targets: TargetArgs,

    /// What to record: any of cpu, ocall, ecall, aex (asynchronous exits), epc (paging) and off-cpu
    /// (waits), or all of those; and memory (which code first touched each page). The default is cpu
    #[arg(short, long, value_name = "EVENT[,EVENT]")]
    event: Vec<EventSet>,

    /// Keep the stack of every call, fault and wait that lasts this long, such as 500us or 10ms
    #[arg(long, value_name = "DURATION", default_value = "10ms", value_parser = duration)]
    pub slow: Duration,

    /// Samples per second of CPU time, from 1 to 10000. Each other event takes about as many stacks
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "499", value_parser = frequency)]
    pub frequency: u32,

    /// Lower the rate while recording costs more than this share of the target's CPU time
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub max_overhead: Option<f64>,

    /// Stop after this long: seconds, or a time such as 500ms, 2m, 1h30m or 1d.
    /// perf's -d means something else (data addresses)
    #[arg(short, long, value_name = "SECONDS", value_parser = duration)]
    pub duration: Option<Duration>,

    /// The file to write. One that exists is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data", value_parser = file_name())]
    pub output: PathBuf,

    /// Write a series of files, FILE.YYYYMMDDhhmmssNN. A new one begins on SIGUSR1, and after a time
    /// (30s, 5m, 2h, 1d) or at a size (100M, 1G)
    #[arg(long, value_name = "signal|TIME|SIZE", num_args = 0..=1, default_missing_value = "signal")]
    pub switch_output: Option<SwitchRule>,

    /// Keep only the latest N files of the series
    #[arg(long, value_name = "N", requires = "switch_output", value_parser = file_count)]
    pub switch_max_files: Option<NonZeroUsize>,

    /// How to get call stacks: auto (.eh_frame, else frame pointers), fp (frame pointers only),
    /// dwarf[,BYTES] (raw stack, for perf to unwind) or none
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = call_graph)]
    pub call_graph: CallGraph,

    /// Accepted as in perf; call stacks are on by default
    #[arg(short = 'g')]
    pub with_stacks: bool,

    /// An ELF file that an enclave may have loaded or that has its symbols, or a folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    pub image: Vec<PathBuf>,

    /// A perf map or jitdump that names generated code, if it is not found by itself. May be repeated
    #[arg(long, value_name = "[PID=]FILE")]
    pub perf_map: Vec<GivenMap>,

    /// Read this thread-local variable of the enclave with each sample, and name the thread by it.
    /// TYPE is unsigned, signed, chars (a char array) or pointer (a char *); by default the size decides
    #[arg(long, value_name = "SYMBOL[,TYPE]")]
    pub label: Option<LabelSpec>,

    /// Also write the closing summary as JSON
    #[arg(long, value_name = "FILE.json", value_parser = file_name())]
    pub summary: Option<PathBuf>,

    /// Also write FILE.tar.gz, as `sgxprof pack` does
    #[arg(long)]
    pub pack: bool,
}

impl RecordOptions {
    pub fn events(&self) -> EventSet {
        match self.event.is_empty() {
            true => EventSet::CPU,
            false => self.event.iter().flat_map(|set| set.iter()).collect(),
        }
    }

    pub fn format(&self) -> Format {
        let Self { call_graph, frequency, .. } = *self;
        let may_name_files = call_graph == CallGraph::Unwind(UnwindMethod::Auto);
        let has_tick_notes = self.label.is_some() || may_name_files;
        Format { call_graph, frequency, events: self.events(), has_tick_notes }
    }
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim_end().parse().ok();
    number
        .filter(|percent| (0.01..=100.0).contains(percent))
        .ok_or("give a percentage from 0.01 to 100, such as 2 or 0.5%")
}

fn call_graph(text: &str) -> Result<CallGraph, String> {
    let text = text.trim().to_ascii_lowercase();
    match Vec::from_iter(text.splitn(2, ',').map(str::trim))[..] {
        ["auto"] => Ok(CallGraph::Unwind(UnwindMethod::Auto)),
        ["fp"] => Ok(CallGraph::Unwind(UnwindMethod::FramePointer)),
        ["none" | "no"] => Ok(CallGraph::None),
        ["dwarf"] => Ok(CallGraph::Dwarf(DEFAULT_DWARF_BYTES)),
        ["dwarf", bytes] => match bytes.parse::<u64>() {
            Ok(bytes @ 1..) => {
                Ok(CallGraph::Dwarf((bytes.min(MAX_DWARF_BYTES.into()) as u16).next_multiple_of(8)))
            }
            _ => Err("BYTES must be a whole number above zero, as in dwarf,16384".into()),
        },
        ["lbr", ..] => Err("the CPU records no branches inside an enclave; use auto".into()),
        _ => Err("give auto, fp, dwarf, dwarf,BYTES or none".into()),
    }
}

fn file_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.trim().parse().map_err(|_| "give a whole number above zero")
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use sgxprof_core::ids::Pid;
    use sgxprof_core::units::{Pids, pids};

    use super::*;

    fn parse(words: &[&str]) -> Result<RecordOptions, clap::Error> {
        let command = RecordOptions::augment_args(clap::Command::new("record"));
        RecordOptions::from_arg_matches(
            &command.try_get_matches_from([&["record"], words].concat())?,
        )
    }

    #[test]
    fn values_work_as_people_write_them() {
        assert_eq!(pids("12, 34\n56\n"), Ok(Pids(vec![Pid(12), Pid(34), Pid(56)])));
        for (text, bytes) in [("dwarf", 8192), ("DWARF, 100", 104), ("dwarf,1000000", 65_528)] {
            assert_eq!(call_graph(text), Ok(CallGraph::Dwarf(bytes)));
        }
    }

    #[test]
    fn bad_values_are_refused() {
        assert!(["", "0", "redis", "-1"].iter().all(|text| pids(text).is_err()));
        assert!(["lbr", "dwarf,0", "dwarf,", "fp,8"].iter().all(|text| call_graph(text).is_err()));
    }

    #[test]
    fn a_commands_own_options_are_not_ours() {
        for words in [&["-g", "--", "app", "-p", "1"][..], &["app", "-p", "1"]] {
            let options = parse(words).unwrap();
            assert_eq!(options.targets.command, ["app", "-p", "1"]);
            assert!(options.targets.pid.is_empty());
        }
    }

    #[test]
    fn there_is_one_kind_of_target() {
        for words in [&["-a", "-p", "1"][..], &["-p", "1", "--", "app"], &["-a", "--", "app"]] {
            assert_eq!(parse(words).unwrap_err().kind(), clap::error::ErrorKind::ArgumentConflict);
        }
        assert_eq!(parse(&["-p", "1", "-p", "2,3"]).unwrap().targets.pid.len(), 2);
    }
}
