//! Text for the user. Messages go to stderr, since stdout is for results and the profiled command.

use std::fmt::Write as _;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use sgxprof_core::text::printable;

const CLEAR_LINE: &str = "\r\x1b[K";

static PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);

/// What a result's text is laid out for.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    pub width: usize,
    pub has_colour: bool,
}

impl Screen {
    /// This suits a file or a pipe, in which no name is cut.
    pub const PLAIN: Self = Self { width: usize::MAX, has_colour: false };

    pub fn of_stdout() -> Self {
        let asked = std::env::var("COLUMNS").ok().and_then(|text| text.trim().parse().ok());
        let actual = terminal_size::terminal_size_of(std::io::stdout()).map(|size| size.0.0.into());
        let width = asked.filter(|width| *width > 0).or(actual).unwrap_or(Self::PLAIN.width);
        Self { width, has_colour: wants_colour() && std::io::stdout().is_terminal() }
    }

    pub fn bold(self, text: &str) -> String {
        self.styled("1", text)
    }

    pub fn dim(self, text: &str) -> String {
        self.styled("2", text)
    }

    /// `style` holds the parameters of an SGR sequence.
    pub fn styled(self, style: &str, text: &str) -> String {
        if self.has_colour { format!("\x1b[{style}m{text}\x1b[0m") } else { text.to_owned() }
    }
}

pub fn wants_colour() -> bool {
    !is_dumb() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb")
}

/// Prints lines, in which control characters from the target stay text.
pub fn say(text: impl AsRef<str>) {
    let mut out = String::new();
    if PROGRESS_SHOWN.swap(false, Ordering::Relaxed) {
        out.push_str(CLEAR_LINE);
    }
    for line in text.as_ref().split('\n') {
        let _ = writeln!(out, "{}", printable(line));
    }
    write(&out);
}

/// Writes a command's result. A reader that has seen enough, as `head` does, is no error.
pub fn print(text: &str) -> std::io::Result<()> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Shows a line that the next message replaces, if stderr is a terminal.
pub fn progress(line: &str) {
    if std::io::stderr().is_terminal() && !is_dumb() {
        PROGRESS_SHOWN.store(true, Ordering::Relaxed);
        write(&format!("{CLEAR_LINE}{line}"));
    }
}

fn write(text: &str) {
    // A closed terminal must not end the recording.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

struct Log;

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.target().starts_with("sgxprof") {
            let source = if record.target() == "sgxprof_ebpf" { "ebpf" } else { "sgxprof" };
            say(format!("{source}: {}", printable(&record.args().to_string())));
        }
    }

    fn flush(&self) {}
}

/// Shows our own log and that of the eBPF programs.
pub fn show_log() {
    if log::set_logger(&Log).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}
