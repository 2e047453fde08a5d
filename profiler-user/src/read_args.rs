//! The options that `report` and `diff` share: how a recording is read, and which samples count.

use std::path::PathBuf;

use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::units::{self, Pids};
use sgxprof_profile::model::{Filter, ReadOptions, Span, WantedEnclave};

const FILTERS: &str = "Filters";

#[derive(clap::Args, Clone, Debug)]
pub struct ReadArgs {
    /// Skip DWARF, which is faster but shows no source lines and no inlined functions
    #[arg(long)]
    no_inline: bool,

    /// Also look for symbols in this ELF file, or in this folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    image: Vec<PathBuf>,

    /// Name generated code from this perf map or jitdump. PID is needed only if several processes
    /// have such code. May be repeated
    #[arg(long, value_name = "[PID=]FILE")]
    perf_map: Vec<GivenMap>,

    /// Only these processes
    #[arg(short, long, value_name = "PID[,PID]", value_parser = units::pids, help_heading = FILTERS)]
    pid: Vec<Pids>,

    /// Only these threads
    #[arg(short, long, value_name = "TID[,TID]", value_parser = units::pids, help_heading = FILTERS)]
    tid: Vec<Pids>,

    /// Only the threads or processes of this name. May be repeated
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    comm: Vec<String>,

    /// Only stacks that pass through this enclave: its base address, or the name of one of its images
    #[arg(long, value_name = "BASE|IMAGE", help_heading = FILTERS)]
    enclave: Option<WantedEnclave>,

    /// Only samples with this value of `record --label`. May be repeated
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true, help_heading = FILTERS)]
    label: Vec<String>,

    /// Only this span, counted from the recording's start, as in 5,20 or 500ms-2s. Either end may be left out
    #[arg(long, value_name = "FROM,TO", allow_hyphen_values = true, help_heading = FILTERS)]
    time: Option<Span>,
}

impl ReadArgs {
    pub fn to_options(&self) -> ReadOptions {
        let Self { no_inline, image, perf_map, pid, tid, comm, enclave, label, time } =
            self.clone();
        ReadOptions {
            no_inline,
            keeps_code: false,
            image,
            perf_maps: perf_map,
            filter: Filter { pid, tid, comm, enclave, label, time },
        }
    }
}
