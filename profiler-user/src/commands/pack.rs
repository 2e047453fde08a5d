//! `sgxprof pack`: puts a recording and the files of its names into one archive.

use std::process::ExitCode;

use anyhow::Result;
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::terminal;
use sgxprof_profile::pack::{Pack, default_path};

use crate::cli::PackOptions;

pub fn run(options: &PackOptions) -> Result<ExitCode> {
    Limits::raise();
    let output = options.output.clone().unwrap_or_else(|| default_path(&options.input));
    terminal::say(Pack::write(&options.input, &output, &InvokingUser::detect())?.text());
    Ok(ExitCode::SUCCESS)
}
