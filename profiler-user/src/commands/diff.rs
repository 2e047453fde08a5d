//! `sgxprof diff`: reads two recordings, and writes their comparison in one of the formats.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use sgxprof_core::text::printable;
use sgxprof_os::terminal;
use sgxprof_profile::diff::{Diff, Gate, Limit, Outcome, Per};
use sgxprof_profile::model::{Inputs, Profile, Split};
use sgxprof_profile::report::section::Section;

use crate::frames_arg::FramesArg;
use crate::output::{OutputFormat, ResultWriter, row_limit};
use crate::read_args::ReadArgs;
use crate::shown_event::{AskedEvents, compared_events};

const FORMATS: [OutputFormat; 5] = [
    OutputFormat::Table,
    OutputFormat::Json,
    OutputFormat::Markdown,
    OutputFormat::Svg,
    OutputFormat::Html,
];

/// The exit status if something grew by more than `--fail-above` allows.
const GATE_FAILED: u8 = 3;

/// Show what grew and shrank between two recordings
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof diff old.data new.data                   by function and by event
  sgxprof diff old.data new.data --per 467,5982    per request, if old served 467 and new 5,982
  sgxprof diff old.data new.data --per ocall:recv  per request, if each makes one recv OCALL
  sgxprof diff old.data new.data -e ocall -n 30    only OCALLs, in longer tables
  sgxprof diff old.data new.data -o diff.svg       a differential flame graph
  sgxprof diff old.data new.data -o diff.html      the tables and that graph, in one page
  sgxprof diff old.data new.data --format json     every figure, for a script
  sgxprof diff main.data pr.data --fail-above 10 -o comment.md
                                                   a gate for CI, and a comment for a pull request
  sgxprof diff ordinary.data enclave.data          what SGX costs this program

Whole runs are compared if both files hold a command from its start to its end. Otherwise
figures are per second. Functions and calls are matched by name, so the program may have been
rebuilt. A change that is within noise is marked with ~.

With --fail-above, the exit status is 3 if something grew by more than that, and 1 if the
recordings have nothing to judge it by. The output is written in either case.")]
pub struct DiffOptions {
    /// The recording from before the change
    #[arg(value_name = "OLD")]
    old: PathBuf,

    /// The recording from after the change
    #[arg(value_name = "NEW")]
    new: PathBuf,

    /// Compare figures per whole run, per second, per unit of work (A units in OLD, B in NEW), or
    /// per occurrence of one call, exit or fault (EVENT:NAME)
    #[arg(long, value_name = "run|second|A,B|EVENT:NAME")]
    per: Option<Per>,

    /// Exit with 3 if a total or a function grew by more than this, beyond noise
    #[arg(long, value_name = "PERCENT", allow_negative_numbers = true)]
    fail_above: Option<Limit>,

    /// The output format. The default follows the file extension of -o, or else is table
    #[arg(long, ignore_case = true, value_parser = one_format())]
    format: Option<OutputFormat>,

    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The events to compare. The default is all, and for svg the first that both files have
    #[arg(short, long, value_name = "EVENT[,EVENT]")]
    event: Vec<AskedEvents>,

    /// The most rows in each list, or 0 for all. The default is 15 for a table, and all for JSON
    #[arg(short = 'n', long, value_name = "N")]
    rows: Option<usize>,

    #[command(flatten)]
    frames: FramesArg,

    #[command(flatten)]
    read: ReadArgs,
}

fn one_format() -> impl TypedValueParser<Value = OutputFormat> {
    let markdown = || PossibleValue::new("markdown").alias("md");
    PossibleValuesParser::new(FORMATS.map(|it| it.to_possible_value().unwrap_or_else(markdown)))
        .map(|name| OutputFormat::from_str(&name, true).unwrap_or(OutputFormat::Markdown))
}

pub fn run(options: &DiffOptions) -> Result<ExitCode> {
    let path = options.output.as_deref();
    let [old, new] = [&options.old, &options.new].map(|it| Inputs::find(std::slice::from_ref(it)));
    let (old, new) = (old?, new?);
    let output = ResultWriter::new(path, &[old.files(), new.files()].concat())?;
    let format = options.format.map_or_else(|| OutputFormat::of_file(path, &FORMATS), Ok)?;
    // The finer the cells, the more is known of how the samples' weights differ.
    let split = Split { by_thread: true, by_time: true };
    let read_options = options.read.to_options();
    let mut old = Profile::read_all(&old, &read_options, split)?;
    let mut new = Profile::read_all(&new, &read_options, split)?;
    let asked = compared_events(&options.event, [&mut old, &mut new])?;
    for profile in [&mut old, &mut new] {
        profile.show(options.frames.frames);
    }
    let diff = Diff::new([&old, &new], asked, options.per.as_ref())?.with_gate(options.fail_above);
    let rows = row_limit(options.rows, format);
    match format {
        OutputFormat::Json => output.write_json(&diff.json(rows)),
        OutputFormat::Markdown => output.write_text(&diff.markdown(rows)),
        OutputFormat::Svg => {
            ensure!(asked.iter().count() <= 1, "a flame graph shows one event; give -e only one");
            ensure!(!output.is_terminal(), "SVG cannot be shown in a terminal; add -o diff.svg");
            let event = diff.drawable_event()?;
            output.write(format, |out| diff.write_svg(event, out))
        }
        OutputFormat::Html => {
            ensure!(!output.is_terminal(), "HTML cannot be shown in a terminal; add -o diff.html");
            output.write(format, |out| diff.write_html(rows, out))
        }
        _ => output.write_text(&Section::text(&diff.sections(rows), output.screen())),
    }?;
    diff.gate().map_or(Ok(ExitCode::SUCCESS), conclude)
}

/// Tells the outcome on standard error too, since a job's log may not have the output.
fn conclude(gate: &Gate) -> Result<ExitCode> {
    let status = match gate.outcome {
        Outcome::Undecided => bail!("{}", gate.sentence()),
        Outcome::Passed => ExitCode::SUCCESS,
        Outcome::Failed => GATE_FAILED.into(),
    };
    for caveat in gate.caveats() {
        terminal::say(format!("Note: {}", printable(&caveat)));
    }
    terminal::say(printable(&gate.sentence()));
    Ok(status)
}
