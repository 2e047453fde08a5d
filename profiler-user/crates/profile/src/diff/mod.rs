//! `sgxprof diff`. docs/commands.md describes it.

mod amounts;
mod basis;
mod compare;
mod html;
mod names;
mod noise;
mod svg;
mod table;
#[cfg(test)]
mod tests;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};

use self::basis::{Basis, Per};
use self::compare::Comparison;
#[cfg(test)]
pub use self::names::paired;
use crate::model::{Profile, ReadOptions, Split};
use crate::report::format::Format;
use crate::report::output::Output;
use crate::report::section::Section;

const TABLE_ROWS: usize = 15;
const FORMATS: [Format; 4] = [Format::Table, Format::Json, Format::Svg, Format::Html];

/// Show what grew and shrank between two recordings
#[derive(clap::Args, Debug)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  sgxprof diff old.data new.data                   by function and by event
  sgxprof diff old.data new.data --per 467,5982    for each request, of 467 and of 5,982 served
  sgxprof diff old.data new.data --per ocall:recv  the same, where a request is one such OCALL
  sgxprof diff old.data new.data -e ocall -n 30    only OCALLs, in longer tables
  sgxprof diff old.data new.data -o diff.svg       a differential flame graph
  sgxprof diff old.data new.data -o diff.html      the tables and that graph, in one page
  sgxprof diff old.data new.data --format json     every figure, for a script

Whole runs are compared if both files hold a command from its start to its end. Otherwise
figures are per second. Functions and calls are matched by name, so the program may have been
rebuilt. A change that is within noise is marked with ~."
)]
pub struct Options {
    /// The recording from before the change
    #[arg(value_name = "OLD")]
    old: PathBuf,

    /// The recording from after it
    #[arg(value_name = "NEW")]
    new: PathBuf,

    /// What figures are divided by: nothing (run), the length (second), the work that each
    /// recording did (A,B), or the count of one call, exit or fault (EVENT:NAME)
    #[arg(long, value_name = "run|second|A,B|EVENT:NAME")]
    per: Option<Per>,

    /// What to write. The default is what the ending of -o says, or else a table
    #[arg(long, ignore_case = true, value_parser = one_format())]
    format: Option<Format>,

    /// The file to write, instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The events to compare. The default is all, and for svg the first that both files have
    #[arg(short, long, value_name = "EVENT[,EVENT]")]
    event: Vec<EventSet>,

    /// The most rows in each list, or 0 for all. The default is 15 for a table, and all for JSON
    #[arg(short = 'n', long, value_name = "N")]
    rows: Option<usize>,

    #[command(flatten)]
    read: ReadOptions,
}

fn one_format() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(FORMATS.iter().filter_map(Format::to_possible_value))
        .try_map(|name| Format::from_str(&name, true))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let path = options.output.as_deref();
    let output = Output::new(path, &[&options.old, &options.new])?;
    let format = options.format.map_or_else(|| Format::of_file(path, &FORMATS), Ok)?;
    // The finer the cells, the more is known of how the samples' weights differ.
    let split = Split { by_thread: true, by_time: true };
    let old = Profile::read(&options.old, &options.read, split)?;
    let new = Profile::read(&options.new, &options.read, split)?;
    let profiles = [&old, &new];
    let asked: EventSet = options.event.iter().flat_map(|it| it.iter()).collect();
    let events = chosen(profiles, asked)?;
    let basis = Basis::new(profiles, options.per.as_ref())?;
    let rows = |usual| options.rows.map_or(usual, |it| if it == 0 { usize::MAX } else { it });
    let tables = || table::sections(&Comparison::new(profiles, &basis, events), rows(TABLE_ROWS));
    match format {
        Format::Json => {
            let mut comparison = Comparison::new(profiles, &basis, events);
            comparison.truncate(rows(usize::MAX));
            output.write(format, |out| {
                serde_json::to_writer_pretty(&mut *out, &comparison)?;
                writeln!(out)
            })?;
        }
        Format::Svg => {
            ensure!(asked.iter().count() <= 1, "a flame graph shows one event; give -e only one");
            ensure!(!output.is_terminal(), "a picture is not for a terminal; add -o diff.svg");
            let event = drawable(profiles, events)?;
            output.write(format, |out| svg::write(profiles, &basis, event, out))?;
        }
        Format::Html => {
            ensure!(!output.is_terminal(), "a page is not for a terminal; add -o diff.html");
            let picture = picture(profiles, &basis, events)?;
            output.write(format, |out| html::write(&tables(), picture.as_deref(), out))?;
        }
        _ => {
            let text = Section::text(&tables(), output.screen());
            output.write(format, |out| out.write_all(text.as_bytes()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The flame graph of the first of `events` that both files have, if there is one.
fn picture(profiles: [&Profile; 2], basis: &Basis, events: EventSet) -> Result<Option<String>> {
    let Ok(event) = drawable(profiles, events) else { return Ok(None) };
    let mut bytes = Vec::new();
    svg::write(profiles, basis, event, &mut bytes)?;
    Ok(Some(String::from_utf8(bytes)?))
}

/// Those of `asked`, or of all if it is empty, that either file has.
fn chosen(profiles: [&Profile; 2], asked: EventSet) -> Result<EventSet> {
    let recorded: EventSet = profiles.iter().flat_map(|it| it.events.keys().copied()).collect();
    if asked == EventSet::default() {
        return Ok(recorded);
    }
    let found: EventSet = asked.iter().filter(|it| recorded.has(*it)).collect();
    ensure!(
        found != EventSet::default(),
        "neither recording has {asked}, only {recorded}; record both with -e {asked}"
    );
    Ok(found)
}

/// The first of `events` that was measured in both files.
fn drawable(profiles: [&Profile; 2], events: EventSet) -> Result<Event> {
    let lacking = |event| profiles.into_iter().find(|it| amounts::measured(it, event).is_none());
    let event = events.iter().find(|it| lacking(*it).is_none()).or(events.iter().next());
    let event = event.context("neither recording has an event")?;
    if let Some(profile) = lacking(event) {
        let (name, path) = (event::name(event), profile.origin.path.display());
        ensure!(
            profile.events.contains_key(&event),
            "{path} has no {name} to compare with; record it with -e {name}"
        );
        bail!("{name} was not measured in {path}: {}", amounts::gaps(profile, event).join("; "));
    }
    Ok(event)
}

/// Panics if any of them does.
#[cfg(any(test, feature = "testing"))]
pub fn write_every_format(profiles: [&Profile; 2]) {
    let events = chosen(profiles, EventSet::default()).unwrap();
    let basis = Basis::usual(profiles);
    let comparison = Comparison::new(profiles, &basis, events);
    let sections = table::sections(&comparison, TABLE_ROWS);
    Section::text(&sections, sgxprof_os::terminal::Screen::PLAIN);
    serde_json::to_writer(std::io::sink(), &comparison).unwrap();
    let picture = picture(profiles, &basis, events).unwrap();
    html::write(&sections, picture.as_deref(), &mut std::io::sink()).unwrap();
}
