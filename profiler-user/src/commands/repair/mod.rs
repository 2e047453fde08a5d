//! `sgxprof repair`: finishes a damaged recording, and restores its symbols.
//! docs/commands.md describes it.

mod destination;
mod names;
mod search;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use sgxprof_core::text::{counted, printable, shell_word};
use sgxprof_os::limits::Limits;
use sgxprof_os::sudo::{InvokingUser, is_being_written};
use sgxprof_os::terminal;
use sgxprof_profile::model::open_recording;
use sgxprof_profile::perf_data::{CacheFolder, Recovery};

use self::destination::Destination;
use self::names::RequiredImages;
use self::search::ImageSearch;
use crate::value_parsers::file_name;

/// Recover a recording that was killed, cut short or damaged
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof repair                        perf.data, including kernel symbols
  sgxprof repair perf.data.*.part            the unfinished files of a series
  sgxprof repair perf.data -o /tmp/new.data  onto another disk
  sgxprof repair --image enclave.so          with a file that has moved

It restores the event names and the header, and puts missing symbols into perf's build-id
cache. The original is kept as FILE.orig.")]
pub struct RepairOptions {
    /// The recordings
    #[arg(value_name = "FILE", default_value = "perf.data")]
    files: Vec<PathBuf>,

    /// Write to this new file, and leave the original in its place
    #[arg(short, long, value_name = "NEW", value_parser = file_name())]
    output: Option<PathBuf>,

    /// A recorded ELF file or debug file that has moved, or a folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    image: Vec<PathBuf>,
}

pub fn run(options: &RepairOptions) -> Result<ExitCode> {
    ensure!(
        options.output.is_none() || options.files.len() == 1,
        "-o takes one recording at a time"
    );
    Limits::raise();
    let user = InvokingUser::detect();
    let cache = CacheFolder::of(&user)?;
    let search = ImageSearch::new(&cache, &options.image)?;
    let mut status = ExitCode::SUCCESS;
    for path in &options.files {
        let repaired = repair(path, options.output.as_deref(), &user)
            .with_context(|| format!("cannot repair {}", path.display()))
            .and_then(|required| required.restore(&search, &cache, &user));
        if let Err(error) = repaired {
            terminal::say(format!("sgxprof: {}", printable(&format!("{error:#}"))));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn repair(path: &Path, output: Option<&Path>, user: &InvokingUser) -> Result<RequiredImages> {
    const IN_USE: &str = "it is still being written; end that recording first";
    let file = open_recording(path)?;
    ensure!(!is_being_written(&file), IN_USE);
    let (original, mut required) = (file.metadata()?, RequiredImages::default());
    let mut recovery = Recovery::scan(&file, |record| required.add(record))?;
    let (name, samples) = (quoted(path), counted(recovery.samples, "sample"));
    let destination = Destination::new(path, output, user)?;
    if recovery.is_intact && destination.replaces_original() {
        terminal::say(format!(
            "{name} needs no repair. It has {samples}, and has been left as it is."
        ));
        return Ok(required);
    }
    let draft = destination.draft(&original)?;
    let written = recovery.write(draft.as_file().try_clone()?);
    written.context("cannot write the repaired copy; use -o to put it on another disk")?;
    // A lock does not reach every machine that shares the file.
    ensure!(file.metadata()?.len() == original.len(), IN_USE);
    let kept = destination.persist(draft)?;

    let (new, kept) = (quoted(&destination.new), quoted(&kept));
    terminal::say(format!("Wrote {samples} to {new}. The original is kept as {kept}."));
    if recovery.lost_bytes > 0 {
        let bytes = counted(recovery.lost_bytes, "byte");
        terminal::say(format!(
            "Note: Left out {bytes} of cut or damaged data after the last good record."
        ));
    }
    if recovery.totals().is_none() {
        terminal::say(
            "Note: It has no totals, which `record` writes last. Event counts are therefore \
             estimates, and the number of lost samples is not known.",
        );
    }
    Ok(required)
}

fn quoted(path: &Path) -> String {
    printable(&shell_word(path))
}
