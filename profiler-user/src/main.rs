//! sgxprof: a system-wide profiler for Intel SGX enclaves. docs/architecture.md maps the modules.

mod cli;
mod commands;
mod container_id;
mod error_traces;
mod frames_arg;
mod out_of_memory;
mod output;
mod read_args;
mod session;
mod shown_event;
mod target;
mod target_args;
mod totals;
mod value_parsers;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use sgxprof_core::text::printable;
use sgxprof_live::enclave_memory::Mirror;
use sgxprof_os::terminal;

use crate::cli::{Cli, Command};
use crate::commands::{
    annotate, cache, completions, diff, doctor, list, pack, record, repair, report, stat, top,
};
use crate::shown_event::NoSuchEvent;
use crate::target::CannotRun;

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("sgxprof runs on x86-64 Linux only");

fn main() -> ExitCode {
    // SAFETY: no thread has been started yet.
    unsafe { error_traces::turn_off() };
    if let Some(status) = Mirror::serve() {
        return status;
    }
    let cli = Cli::parse();
    if cli.verbose {
        terminal::show_log();
    }
    if matches!(
        cli.command,
        Command::Report(_) | Command::Annotate(_) | Command::Diff(_) | Command::Repair(_)
    ) {
        out_of_memory::exit_with_message();
    }
    let success = |()| ExitCode::SUCCESS;
    let result = match cli.command {
        Command::Record(options) => record::run(&options),
        Command::Stat(options) => stat::run(&options),
        Command::List(options) => list::run(&options).map(success),
        Command::Report(options) => report::run(&options).map(success),
        Command::Annotate(options) => annotate::run(&options).map(success),
        Command::Diff(options) => diff::run(&options),
        Command::Top(options) => top::run(&options).map(success),
        Command::Doctor(options) => doctor::run(&options),
        Command::Completions(options) => completions::run(&options, Cli::command()).map(success),
        Command::Repair(options) => repair::run(&options),
        Command::Cache(options) => cache::run(&options).map(success),
        Command::Pack(options) => pack::run(&options).map(success),
    };
    result.unwrap_or_else(|error| {
        terminal::say(format!("sgxprof: {}", printable(&format!("{error:#}"))));
        if error.is::<NoSuchEvent>() {
            return NoSuchEvent::STATUS.into();
        }
        error.downcast_ref().map_or(ExitCode::FAILURE, CannotRun::exit_code)
    })
}
