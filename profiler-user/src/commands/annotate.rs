//! `sgxprof annotate`: shows the source lines and instructions of one function.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use sgxprof_profile::annotate::{AnnotateOptions as Request, Annotation, Syntax};
use sgxprof_profile::model::{Inputs, Profile, ReadOptions, Split};
use sgxprof_profile::report::section::Section;

use crate::output::{OutputFormat, ResultWriter};
use crate::read_args::ReadArgs;
use crate::shown_event::{AskedEvents, one_event, shown_event};

/// Show one function's source lines and instructions, with their shares
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof annotate parse_request                         a function of perf.data
  sgxprof annotate -i run.tar.gz --source ~/app parse    from a pack, with the sources in ~/app
  sgxprof annotate -e aex copy_rows                      the instructions at which it left the enclave")]
pub struct AnnotateOptions {
    /// The function. A part of its name is enough
    #[arg(value_name = "FUNCTION")]
    function: String,

    /// The recording, or an archive from `sgxprof pack`
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,

    /// The event whose samples are shown. The default is cpu, or else the first that has samples
    #[arg(short, long, value_parser = one_event)]
    event: Option<AskedEvents>,

    /// Look for source files in this folder first. May be repeated
    #[arg(long, value_name = "FOLDER")]
    source: Vec<PathBuf>,

    /// Show every instruction, even far from any sample
    #[arg(short, long)]
    all: bool,

    /// The assembly syntax
    #[arg(short = 'M', long, default_value = "att", ignore_case = true)]
    syntax: SyntaxArg,

    /// Write JSON. An -o that ends in .json does that too
    #[arg(long)]
    json: bool,

    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Accepted as in perf
    #[arg(long, hide = true)]
    stdio: bool,

    #[command(flatten)]
    read: ReadArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SyntaxArg {
    Att,
    Intel,
}

pub fn run(options: &AnnotateOptions) -> Result<()> {
    let path = options.output.as_deref();
    let inputs = Inputs::find(std::slice::from_ref(&options.input))?;
    let output = ResultWriter::new(path, &inputs.files())?;
    let formats = [OutputFormat::Table, OutputFormat::Json];
    let is_json = options.json || OutputFormat::of_file(path, &formats)? == OutputFormat::Json;
    for folder in &options.source {
        ensure!(folder.is_dir(), "--source {} is not a folder", folder.display());
    }
    let read = ReadOptions { keeps_code: true, ..options.read.to_options() };
    let mut profile = Profile::read_all(&inputs, &read, Split::default())?;
    let event = shown_event(options.event.as_ref(), &mut profile)?;
    let mut code = profile.code.take().context("annotate reads one recording; name one with -i")?;
    let request = Request {
        function: &options.function,
        event,
        syntax: match options.syntax {
            SyntaxArg::Att => Syntax::Att,
            SyntaxArg::Intel => Syntax::Intel,
        },
        source_folders: &options.source,
    };
    let annotation = Annotation::new(&profile, &mut code, &request)?;
    match is_json {
        true => output.write_json(&annotation),
        false => {
            output.write_text(&Section::text(&annotation.sections(options.all), output.screen()))
        }
    }
}
