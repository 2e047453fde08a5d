//! `sgxprof pack`: puts a recording and the files of its names into one archive.

use std::path::PathBuf;

use anyhow::Result;
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::terminal;
use sgxprof_profile::pack::{Pack, default_path};

use crate::value_parsers::file_name;

/// Put a recording and its symbol files into one .tar.gz, to read on another machine
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof pack                           perf.data into perf.data.tar.gz
  sgxprof pack slow.data -o slow.tar.gz  another recording, under another name")]
pub struct PackOptions {
    /// The recording
    #[arg(value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,

    /// The archive to write, by default FILE.tar.gz. An existing one is kept as PACK.old
    #[arg(short, long, value_name = "PACK", value_parser = file_name())]
    output: Option<PathBuf>,
}

pub fn run(options: &PackOptions) -> Result<()> {
    Limits::raise();
    let output = options.output.clone().unwrap_or_else(|| default_path(&options.input));
    terminal::say(Pack::write(&options.input, &output, &InvokingUser::detect())?.text());
    Ok(())
}
