//! `sgxprof completions`: shell completions and the man page, made from the command line's definition.

use std::io;

use anyhow::Result;
use clap::{Command, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use sgxprof_os::terminal;

const CLOSING: &str = r".SH ENVIRONMENT
.TP
.B PERF_BUILDID_DIR
The build\-id cache, which keeps the symbols of recorded programs. The default is ~/.debug
.TP
.B NO_COLOR
Turns colour off
.TP
.B COLUMNS
The width to lay text out for, instead of the terminal's
.SH SEE ALSO
.BR perf (1),
.BR perf\-report (1)
";

/// Print a shell's completions, or the man page
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  source <(sgxprof completions bash)    in ~/.bashrc
  source <(sgxprof completions zsh)     in ~/.zshrc, after compinit
  sgxprof completions fish | source     in ~/.config/fish/config.fish
  sgxprof completions man | man -l -    read the manual")]
pub struct CompletionsOptions {
    /// The shell, or man for the man page
    #[arg(value_name = "SHELL", ignore_case = true)]
    consumer: Consumer,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Consumer {
    Bash,
    Zsh,
    Fish,
    Elvish,
    Man,
}

/// `program` is the definition of the whole command line.
pub fn run(options: &CompletionsOptions, mut program: Command) -> Result<()> {
    let shell = match options.consumer {
        Consumer::Bash => Shell::Bash,
        Consumer::Zsh => Shell::Zsh,
        Consumer::Fish => Shell::Fish,
        Consumer::Elvish => Shell::Elvish,
        Consumer::Man => return Ok(terminal::print(&man_page(program)?)?),
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, "sgxprof", &mut script);
    Ok(terminal::print(&String::from_utf8_lossy(&script))?)
}

type RenderPart = fn(&Man, &mut dyn io::Write) -> io::Result<()>;

/// Renders one page, with a section for each subcommand.
fn man_page(program: Command) -> Result<String> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    let mut page = format!(".TH SGXPROF 1 \"\" \"sgxprof {}\"\n", env!("CARGO_PKG_VERSION"));
    page += &Roff::new().render();
    page += &format!(".SH NAME\n{}", body(&program, Man::render_name_section)?);
    page += &format!(".SH SYNOPSIS\n{}", body(&program, Man::render_synopsis_section)?);
    page += &format!(".SH OPTIONS\n{}", body(&program, Man::render_options_section)?);
    let with_own = |command| [command].into_iter().chain(Command::get_subcommands(command));
    for command in
        program.get_subcommands().flat_map(with_own).filter(|command| !command.is_hide_set())
    {
        // The program's own section describes the options that all commands share.
        let command = command.clone().mut_args(|arg| {
            let is_shared = arg.is_global_set() || arg.get_id() == "help" || arg.is_hide_set();
            arg.hide(is_shared)
        });
        page += &format!(".SH \"{}\"\n", command.get_bin_name().unwrap_or_default().to_uppercase());
        page += &body(&command, Man::render_synopsis_section)?;
        page += ".PP\n";
        page += &body(&command, Man::render_description_section)?;
        page += &body(&command, Man::render_options_section)?;
        page += &examples(&command);
    }
    Ok(page + CLOSING)
}

/// Renders a part of a page without its preamble and its heading. Further headings become subheadings.
fn body(command: &Command, part: RenderPart) -> Result<String> {
    let mut roff = Vec::new();
    part(&Man::new(command.clone()), &mut roff)?;
    let roff = String::from_utf8(roff)?;
    let lines = roff.lines().skip_while(|line| !line.starts_with(".SH")).skip(1);
    let line = |line: &str| match line.strip_prefix(".SH") {
        Some(heading) => format!(".SS{heading}\n"),
        None => format!("{}\n", line.trim_end()),
    };
    Ok(lines.map(line).collect())
}

/// Renders the text below a command's options. A paragraph with indented lines keeps its layout.
fn examples(command: &Command) -> String {
    let help = command.get_after_long_help().or(command.get_after_help());
    let mut roff = Roff::new();
    for paragraph in help.map(ToString::to_string).unwrap_or_default().split_terminator("\n\n") {
        let is_laid_out = paragraph.contains("\n ");
        roff.control("PP", []);
        if is_laid_out {
            roff.control("nf", []);
        }
        for line in paragraph.lines() {
            roff.text([roman(line)]);
        }
        if is_laid_out {
            roff.control("fi", []);
        }
    }
    roff.to_roff()
}
