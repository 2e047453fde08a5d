//! `sgxprof report`: reads a recording, and writes it in one of the formats.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use sgxprof_core::event::{Event, name};
use sgxprof_core::text::printable;
use sgxprof_os::terminal;
use sgxprof_profile::export;
use sgxprof_profile::model::{EventProfile, Inputs, Profile, Split, Unit, Weighting};
use sgxprof_profile::report::breakdown::{Breakdown, By};
use sgxprof_profile::report::section::Section;
use sgxprof_profile::report::{Diagnosis, FocusView, Order, Overview, TableOptions};

use crate::frames_arg::FramesArg;
use crate::output::{OutputFormat, ResultWriter, row_limit};
use crate::read_args::ReadArgs;
use crate::shown_event::{AskedEvents, one_event, shown_event};

/// Show where a recording's time went, and why
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof report                             time, findings, functions and events of perf.data
  sgxprof report -o profile.html             a flame graph and a timeline, in one page
  sgxprof report -f parse_request            the callers, callees and hot lines of one function
  sgxprof report --by layer                  application, libraries, library OS, host and kernel
  sgxprof report --by syscall                the time and the OCALLs of each system call
  sgxprof report -e ocall --weight count     the functions that make the most OCALLs
  sgxprof report -e ocall --sort total       the functions whose OCALLs take longest
  sgxprof report --frames app -o app.svg     only the functions in Python, Java or JavaScript
  sgxprof report -p 1234 --time 10,20        one process, from second 10 to 20
  sgxprof report series/                     all files of a series, merged
  perf record -g -o - ./app | sgxprof report -i -    a recording of stock perf
  sgxprof report -i sgx-perf-77-1700.data    a file of Gramine's own profiler")]
pub struct ReportOptions {
    /// A recording of sgxprof or perf, a pack, a folder of them, or - for standard input. Several are
    /// merged. The default is perf.data
    #[arg(short, long, value_name = "FILE|FOLDER")]
    input: Vec<PathBuf>,

    /// The same as -i
    #[arg(value_name = "FILE|FOLDER")]
    files: Vec<PathBuf>,

    /// The event whose functions are shown. The default is cpu, or else the first that has samples.
    /// A file of perf may have any, such as cycles
    #[arg(short, long, value_parser = one_event)]
    event: Option<AskedEvents>,

    /// What the time is divided by. In folded, svg and pprof, each stack begins with its row
    #[arg(long, value_name = "VIEW", default_value = "function", ignore_case = true)]
    by: View,

    /// Whether a sample counts for its time, or for the events that it stands for. The default is
    /// time, where the event has one
    #[arg(long, ignore_case = true)]
    weight: Option<WeightBy>,

    /// Include the calls and waits in which the runtime's helper threads wait for work
    #[arg(long)]
    idle: bool,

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

#[derive(Clone, Copy, Debug, ValueEnum)]
enum View {
    #[value(alias = "functions", alias = "symbol")]
    Function,
    #[value(alias = "syscalls")]
    Syscall,
    #[value(alias = "files")]
    File,
    #[value(alias = "images", alias = "dso")]
    Image,
    #[value(alias = "layers")]
    Layer,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum WeightBy {
    Time,
    Count,
}

impl ReportOptions {
    fn by(&self) -> Option<By> {
        match self.by {
            View::Function => None,
            View::Syscall => Some(By::Syscall),
            View::File => Some(By::File),
            View::Image => Some(By::Image),
            View::Layer => Some(By::Layer),
        }
    }

    fn weighting(&self, profile: &Profile, event: Event) -> Result<Weighting> {
        let EventProfile { unit, ref name, .. } = profile.events[&event];
        match self.weight {
            Some(WeightBy::Time) if unit != Unit::Nanoseconds => bail!(
                "the samples of {} have no time; leave out --weight, or choose another event with -e",
                printable(profile.event_name(event))
            ),
            // The period of one of perf's counters is a number of events already.
            Some(WeightBy::Count) if name.is_some() && unit == Unit::Count => Ok(Weighting::Own),
            Some(WeightBy::Count) => Ok(Weighting::Count),
            Some(WeightBy::Time) | None => Ok(Weighting::Own),
        }
    }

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
    let given = [&options.input[..], &options.files].concat();
    let inputs = Inputs::find(&if given.is_empty() { vec!["perf.data".into()] } else { given })?;
    let path = options.output.as_deref();
    let (output, views) = (ResultWriter::new(path, &inputs.files())?, options.views());
    let implied = || OutputFormat::of_file(path, OutputFormat::value_variants());
    let format = options.format.map_or_else(implied, Ok)?;
    let is_table = matches!(format, OutputFormat::Table | OutputFormat::Json);
    ensure!(views.is_empty() || is_table, "only the formats table and json show one function");
    ensure!(
        views.is_empty() || options.by().is_none(),
        "--by divides all samples, and cannot be limited to one function; leave out one of the two"
    );
    ensure!(
        !matches!(format, OutputFormat::Svg | OutputFormat::Html | OutputFormat::Pprof)
            || !output.is_terminal(),
        "this format cannot be shown in a terminal; name a file with -o"
    );
    let is_page = format == OutputFormat::Html;
    ensure!(
        is_table || is_page || options.by() != Some(By::File),
        "one stack can work on many files, so only the formats table, json and html show --by file"
    );
    let split = Split { by_thread: is_page || format == OutputFormat::Pprof, by_time: is_page };
    let mut profile = Profile::read_all(&inputs, &options.read.to_options(), split)?;
    if options.idle {
        profile.events.values_mut().for_each(EventProfile::include_idle);
    }
    let event = shown_event(options.event.as_ref(), &mut profile)?;
    profile.show(options.frames.frames);
    let is_empty = profile.events.values().all(|event| event.samples_with_idle() == 0);
    if is_empty && let Some(filter) = &profile.filter {
        bail!(
            "no sample matches the filter ({filter}); a report without the filter lists the threads or labels"
        );
    }
    let weighting = options.weighting(&profile, event)?;
    if !is_table && !is_page {
        let shown = &profile.events[&event];
        ensure!(
            !shown.is_unmeasured,
            "{} was not measured: {}",
            name(event),
            shown.not_measured.join("; ")
        );
        for note in profile.notes.iter().chain(&shown.idle_note(event)) {
            terminal::say(format!("Note: {}", printable(note)));
        }
    }
    let order = match options.sort {
        Sort::Own => Order::Own,
        Sort::Total => Order::Total,
    };
    let rows = row_limit(options.rows, format);
    let tables = TableOptions::new(order, if is_page { Some(usize::MAX) } else { rows });
    let breakdown = options
        .by()
        .filter(|_| is_table)
        .map(|by| Breakdown::new(&profile, event, by, weighting).limited(tables.rows));
    let diagnosis = (is_table && weighting != Weighting::Own).then(|| Diagnosis::of(&profile));
    // The page has both weights, and all views.
    if !is_page {
        if let Some(by) = options.by().filter(|_| !is_table) {
            by.put_at_roots(&mut profile, event);
        }
        profile.weigh(weighting);
    }
    let overview = || -> Result<_> {
        let mut overview = Overview::with_diagnosis(diagnosis, &profile, event, &views, tables)?;
        overview.breakdown = breakdown;
        Ok(overview)
    };
    match format {
        OutputFormat::Table => {
            output.write_text(&Section::text(&overview()?.all_sections(), output.screen()))
        }
        OutputFormat::Json => output.write_json(&overview()?),
        OutputFormat::Folded => output.write(format, |out| export::folded(&profile, event, out)),
        OutputFormat::Svg => output.write(format, |out| export::svg(&profile, event, out)),
        OutputFormat::Pprof => output.write(format, |out| export::pprof(&profile, event, out)),
        OutputFormat::Markdown => unreachable!("neither --format nor -o offers it"),
        OutputFormat::Html => {
            let overview = overview()?;
            let opening = export::Opening { event, by: options.by(), weighting, order, rows };
            output.write(format, |out| export::html(&profile, &overview, opening, out))
        }
    }
}
