//! Text for the user. Messages go to stderr, since stdout is for results and the profiled command.

use std::fmt::Write as _;
use std::io::{ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

const CLEAR_LINE: &str = "\r\x1b[K";

static PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);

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
    if std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb") {
        PROGRESS_SHOWN.store(true, Ordering::Relaxed);
        write(&format!("{CLEAR_LINE}{line}"));
    }
}

fn write(text: &str) {
    // A closed terminal must not end the recording.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// Escapes control characters, newlines too, and those that reorder text.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// A path as one word of a shell command.
pub fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_alphanumeric() || "_-./+,:@%=".contains(c)) {
        text.into_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// "1 sample", "12,345 samples".
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match (count, noun.ends_with('s')) {
        (1, _) => "",
        (_, true) => "es",
        (_, false) => "s",
    };
    format!("{} {noun}{ending}", grouped(count))
}

pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// The size of a file.
pub fn size(bytes: u64) -> String {
    match bytes {
        ..1_000_000 => format!("{} kB", bytes.div_ceil(1000)),
        _ => format!("{:.1} MB", bytes as f64 / 1e6),
    }
}

pub fn memory_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(1, 4);
    let number = format!("{:.1}", bytes as f64 / f64::from(1024).powi(power as i32));
    let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
    format!("{} {unit}", number.strip_suffix(".0").unwrap_or(&number))
}

struct Log;

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        match record.target() {
            "sgxprof_ebpf" => say(format!("ebpf: {}", printable(&record.args().to_string()))),
            own if own.starts_with("sgxprof") => {
                say(format!("sgxprof: {}", printable(&record.args().to_string())));
            }
            _ => {}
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), r"a\u{1b}[2J\nb\u{202e}é");
    }

    #[test]
    fn a_path_can_be_pasted_into_a_shell() {
        assert_eq!(shell_word(Path::new("out/perf.data")), "out/perf.data");
        assert_eq!(shell_word(Path::new("it's $x")), r"'it'\''s $x'");
    }

    #[test]
    fn counts_read_as_english() {
        assert_eq!(counted(1, "process"), "1 process");
        assert_eq!(counted(2, "process"), "2 processes");
        assert_eq!(counted(1_002_030, "sample"), "1,002,030 samples");
    }
}
