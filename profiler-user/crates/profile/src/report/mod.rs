//! `sgxprof report`. docs/commands.md describes it.

mod blame;
mod events;
mod findings;
mod focus;
pub mod format;
mod functions;
mod glue;
pub mod html;
pub mod interchange;
mod losses;
pub mod output;
mod overview;
mod remedies;
pub mod section;
mod time;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use sgxprof_core::event::{Event, EventSet, name};
use sgxprof_core::text::printable;
use sgxprof_os::terminal;
use sgxprof_os::terminal::Screen;

use self::findings::Finding;
use self::focus::View;
use self::format::Format;
use self::output::Output;
use self::overview::Overview;
use self::section::Section;
use crate::model::{Profile, ReadOptions, Split};

const ROWS: usize = 20;
const SHORT_ROWS: usize = 8;

/// Show where a recording's time went, and why
#[derive(clap::Args, Debug)]
#[command(
    args_override_self = true,
    after_help = "\
Examples:
  sgxprof report                             time, findings, functions and events of perf.data
  sgxprof report -o profile.html             a flame graph and a timeline, in one page
  sgxprof report -f parse_request            the callers, callees and hot lines of one function
  sgxprof report -e ocall --sort total       the functions whose OCALLs take longest
  sgxprof report -p 1234 --time 10,20        one process, from second 10 to 20
  sgxprof report -i sgx-perf-77-1700.data    a file of Gramine's own profiler"
)]
pub struct Options {
    /// The recording, or its pack. The default is perf.data
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "input")]
    file: Option<PathBuf>,

    /// The event whose functions are shown. The default is cpu, or else the first that has samples
    #[arg(short, long, value_parser = one_event)]
    event: Option<Event>,

    /// The default goes by the ending of -o, and is otherwise table
    #[arg(long, ignore_case = true)]
    format: Option<Format>,

    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// How many rows each table has; 0 for all. The default is 20 functions, and all in JSON
    #[arg(short = 'n', long, value_name = "N")]
    rows: Option<usize>,

    /// The order of the functions
    #[arg(short, long, default_value = "self", ignore_case = true)]
    sort: Order,

    /// Show its callers, callees and hot lines. A part of the name will do
    #[arg(short, long, value_name = "NAME", help_heading = ONE_FUNCTION)]
    function: Option<String>,

    /// Show only its callers
    #[arg(long, value_name = "NAME", help_heading = ONE_FUNCTION)]
    callers: Option<String>,

    /// Show only its callees
    #[arg(long, value_name = "NAME", help_heading = ONE_FUNCTION)]
    callees: Option<String>,

    /// Show only its hot lines
    #[arg(long, value_name = "NAME", help_heading = ONE_FUNCTION)]
    lines: Option<String>,

    /// Accepted as in perf
    #[arg(long, hide = true)]
    stdio: bool,

    #[command(flatten)]
    read: ReadOptions,
}

const ONE_FUNCTION: &str = "One function";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Order {
    #[value(name = "self")]
    Own,
    Total,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    order: Order,
    /// Of the tables of functions, and of the others.
    rows: usize,
    short_rows: usize,
}

fn one_event(text: &str) -> Result<Event, String> {
    match Vec::from_iter(text.parse::<EventSet>()?.iter())[..] {
        [only] => Ok(only),
        _ => Err("give one event; every report has the tables of all".into()),
    }
}

impl Format {
    /// Those that show tables need the `overview`.
    fn write(
        self,
        profile: &Profile,
        event: Event,
        overview: Option<&Overview>,
        screen: Screen,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match (self, overview) {
            (Self::Folded, _) => interchange::folded(profile, event, out),
            (Self::Svg, _) => interchange::svg(profile, event, out),
            (Self::Pprof, _) => interchange::pprof(profile, event, out),
            (_, None) => Err(io::ErrorKind::InvalidInput.into()),
            (Self::Table, Some(it)) => {
                out.write_all(Section::text(&it.all_sections(), screen).as_bytes())
            }
            (Self::Json, Some(it)) => {
                serde_json::to_writer_pretty(&mut *out, it)?;
                writeln!(out)
            }
            (Self::Html, Some(it)) => {
                let findings = Vec::from_iter(it.findings.iter().map(Finding::sentences));
                html::write(profile, event, &findings, &it.tables(false), out)
            }
        }
    }
}

impl Options {
    fn views(&self) -> Vec<(View, &str)> {
        let given = [
            (View::Callers, &self.callers),
            (View::Callees, &self.callees),
            (View::Lines, &self.lines),
        ];
        given
            .into_iter()
            .filter_map(|(view, name)| Some((view, name.as_deref().or(self.function.as_deref())?)))
            .collect()
    }

    fn limits(&self, format: Format) -> Limits {
        let rows = self
            .rows
            .or((format == Format::Json).then_some(0))
            .map(|it| if it == 0 { usize::MAX } else { it });
        Limits {
            order: self.sort,
            rows: rows.unwrap_or(ROWS),
            short_rows: rows.unwrap_or(SHORT_ROWS),
        }
    }

    fn event(&self, profile: &Profile) -> Result<Event> {
        let recorded = profile.events.keys().copied();
        let first = || recorded.clone().min_by_key(|it| profile.events[it].total.samples == 0);
        let event = self.event.or_else(first).context("it has no event")?;
        ensure!(
            profile.events.contains_key(&event),
            "{} was not recorded, only {}; record it with -e",
            name(event),
            EventSet::from_iter(recorded)
        );
        Ok(event)
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let input =
        options.input.as_deref().or(options.file.as_deref()).unwrap_or("perf.data".as_ref());
    let path = options.output.as_deref();
    let (output, views) = (Output::new(path, &[input])?, options.views());
    let implied = || Format::of_file(path, Format::value_variants());
    let format = options.format.map_or_else(implied, Ok)?;
    let is_table = matches!(format, Format::Table | Format::Json);
    ensure!(views.is_empty() || is_table, "only the formats table and json show one function");
    ensure!(
        !matches!(format, Format::Svg | Format::Html | Format::Pprof) || !output.is_terminal(),
        "this format is not for a terminal; name a file with -o"
    );
    let split = Split { by_thread: format == Format::Pprof, by_time: format == Format::Html };
    let profile = Profile::read(input, &options.read, split)?;
    let event = options.event(&profile)?;
    if let Some(filter) =
        profile.filter.as_ref().filter(|_| profile.events.values().all(|it| it.total.samples == 0))
    {
        bail!("no sample is of {filter}; a report without the filter lists the threads or labels");
    }
    if !is_table && format != Format::Html {
        let it = &profile.events[&event];
        ensure!(
            !it.is_unmeasured,
            "{} was not measured: {}",
            name(event),
            it.not_measured.join("; ")
        );
        profile.notes.iter().for_each(|note| terminal::say(format!("Note: {}", printable(note))));
    }
    let overview = (is_table || format == Format::Html)
        .then(|| Overview::new(&profile, event, &views, options.limits(format)));
    let overview = overview.transpose()?;
    output.write(format, |out| {
        format.write(&profile, event, overview.as_ref(), output.screen(), out)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Panics if any of them does.
#[cfg(any(test, feature = "testing"))]
pub fn write_every_format(profile: &Profile) {
    for event in profile.events.keys() {
        let limits = Limits { order: Order::Own, rows: ROWS, short_rows: SHORT_ROWS };
        let overview = Overview::new(profile, *event, &[], limits).unwrap();
        for format in Format::value_variants() {
            format.write(profile, *event, Some(&overview), Screen::PLAIN, &mut io::sink()).unwrap();
        }
    }
}
