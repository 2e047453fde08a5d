//! `sgxprof report`: reads a recording, and writes it in one of the formats.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use sgxprof_core::event::{Event, name};
use sgxprof_core::text::printable;
use sgxprof_os::terminal;
use sgxprof_profile::export;
use sgxprof_profile::model::{Profile, Split};
use sgxprof_profile::report::section::Section;
use sgxprof_profile::report::{FocusView, Order, Overview, TableOptions};

use crate::frames_arg::FramesArg;
use crate::output::{OutputFormat, ResultWriter, row_limit};
use crate::read_args::ReadArgs;
use crate::shown_event::{one_event, shown_event};

/// Show where a recording's time went, and why
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof report                             time, findings, functions and events of perf.data
  sgxprof report -o profile.html             a flame graph and a timeline, in one page
  sgxprof report -f parse_request            the callers, callees and hot lines of one function
  sgxprof report -e ocall --sort total       the functions whose OCALLs take longest
  sgxprof report --frames app -o app.svg     only the functions in Python, Java or JavaScript
  sgxprof report -p 1234 --time 10,20        one process, from second 10 to 20
  sgxprof report -i sgx-perf-77-1700.data    a file of Gramine's own profiler")]
pub struct ReportOptions {
    /// The recording, or an archive from `sgxprof pack`. The default is perf.data
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "input")]
    file: Option<PathBuf>,

    /// The event whose functions are shown. The default is cpu, or else the first that has samples
    #[arg(short, long, value_parser = one_event)]
    event: Option<Event>,

    /// The output format. The default follows the file extension of -o, or else is table
    #[arg(long, ignore_case = true)]
    format: Option<OutputFormat>,

    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// How many rows each table has; 0 for all. The default is 20 functions, and all in JSON
    #[arg(short = 'n', long, value_name = "N")]
    rows: Option<usize>,

    /// Sort functions by their own time (self), or including their callees (total)
    #[arg(short, long, default_value = "self", ignore_case = true)]
    sort: Sort,

    /// Show this function's callers, callees and hot lines. A part of the name is enough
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
    frames: FramesArg,

    #[command(flatten)]
    read: ReadArgs,
}

const ONE_FUNCTION: &str = "One function";

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Sort {
    #[value(name = "self")]
    Own,
    Total,
}

impl ReportOptions {
    fn views(&self) -> Vec<(FocusView, &str)> {
        let given = [
            (FocusView::Callers, &self.callers),
            (FocusView::Callees, &self.callees),
            (FocusView::Lines, &self.lines),
        ];
        given
            .into_iter()
            .filter_map(|(view, name)| Some((view, name.as_deref().or(self.function.as_deref())?)))
            .collect()
    }
}

pub fn run(options: &ReportOptions) -> Result<()> {
    let input =
        options.input.as_deref().or(options.file.as_deref()).unwrap_or("perf.data".as_ref());
    let path = options.output.as_deref();
    let (output, views) = (ResultWriter::new(path, &[input])?, options.views());
    let implied = || OutputFormat::of_file(path, OutputFormat::value_variants());
    let format = options.format.map_or_else(implied, Ok)?;
    let is_table = matches!(format, OutputFormat::Table | OutputFormat::Json);
    ensure!(views.is_empty() || is_table, "only the formats table and json show one function");
    ensure!(
        !matches!(format, OutputFormat::Svg | OutputFormat::Html | OutputFormat::Pprof)
            || !output.is_terminal(),
        "this format cannot be shown in a terminal; name a file with -o"
    );
    let split =
        Split { by_thread: format == OutputFormat::Pprof, by_time: format == OutputFormat::Html };
    let mut profile = Profile::read(input, &options.read.to_options(), split)?;
    profile.show(options.frames.frames);
    let event = shown_event(options.event, &profile)?;
    let is_empty = profile.events.values().all(|event| event.total.samples == 0);
    if is_empty && let Some(filter) = &profile.filter {
        bail!(
            "no sample matches the filter ({filter}); a report without the filter lists the threads or labels"
        );
    }
    if !is_table && format != OutputFormat::Html {
        let shown = &profile.events[&event];
        ensure!(
            !shown.is_unmeasured,
            "{} was not measured: {}",
            name(event),
            shown.not_measured.join("; ")
        );
        for note in &profile.notes {
            terminal::say(format!("Note: {}", printable(note)));
        }
    }
    let order = match options.sort {
        Sort::Own => Order::Own,
        Sort::Total => Order::Total,
    };
    let tables = TableOptions::new(order, row_limit(options.rows, format));
    let overview = || Overview::new(&profile, event, &views, tables);
    match format {
        OutputFormat::Table => {
            output.write_text(&Section::text(&overview()?.all_sections(), output.screen()))
        }
        OutputFormat::Json => output.write_json(&overview()?),
        OutputFormat::Folded => output.write(format, |out| export::folded(&profile, event, out)),
        OutputFormat::Svg => output.write(format, |out| export::svg(&profile, event, out)),
        OutputFormat::Pprof => output.write(format, |out| export::pprof(&profile, event, out)),
        OutputFormat::Html => {
            let overview = overview()?;
            output.write(format, |out| export::html(&profile, event, &overview, out))
        }
    }
}
