//! Where a result goes: to standard output, or to the file of `-o`.

mod format;

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use sgxprof_core::text::{printable, size};
use sgxprof_os::sudo::{IfExists, InvokingUser};
use sgxprof_os::terminal;
use sgxprof_os::terminal::Screen;

pub use self::format::OutputFormat;

/// Returns the most rows that `-n` allows, or `None` for each table's usual length. JSON has all
/// rows by default.
pub fn row_limit(asked: Option<usize>, format: OutputFormat) -> Option<usize> {
    match asked {
        Some(0) => Some(usize::MAX),
        None if format == OutputFormat::Json => Some(usize::MAX),
        other => other,
    }
}

pub struct ResultWriter<'a>(Option<&'a Path>);

impl<'a> ResultWriter<'a> {
    /// `-` means standard output. A path that names one of the `inputs` is refused.
    pub fn new(path: Option<&'a Path>, inputs: &[&Path]) -> Result<Self> {
        let path = path.filter(|path| !matches!(path.to_str(), Some("-" | "/dev/stdout")));
        let real = path.and_then(|path| path.canonicalize().ok());
        ensure!(
            real.is_none() || inputs.iter().all(|input| input.canonicalize().ok() != real),
            "-o names the recording itself; name another file"
        );
        Ok(Self(path))
    }

    pub fn is_terminal(&self) -> bool {
        self.0.is_none() && io::stdout().is_terminal()
    }

    pub fn screen(&self) -> Screen {
        if self.0.is_some() { Screen::PLAIN } else { Screen::of_stdout() }
    }

    pub fn write_text(&self, text: &str) -> Result<()> {
        self.write(OutputFormat::Table, |out| out.write_all(text.as_bytes()))
    }

    pub fn write_json(&self, value: &impl serde::Serialize) -> Result<()> {
        self.write(OutputFormat::Json, |out| {
            serde_json::to_writer_pretty(&mut *out, value)?;
            writeln!(out)
        })
    }

    /// A reader that closes the pipe early, as `head` does, is no error. A file is compressed if its
    /// name ends in `.gz` or `.svgz`.
    pub fn write(
        &self,
        format: OutputFormat,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let write = |to: &mut dyn Write| {
            let mut out = BufWriter::with_capacity(1 << 16, to);
            fill(&mut out).and_then(|()| out.flush())
        };
        let Some(path) = self.0 else {
            return match write(&mut io::stdout().lock()) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                other => other.context("cannot write to standard output"),
            };
        };
        let mut file = InvokingUser::detect().create(path, IfExists::Replace)?;
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        // pprof's format has gzip as a part of it.
        let written = if (ending == "gz" || ending == "svgz") && format != OutputFormat::Pprof {
            let mut gzip = GzEncoder::new(&mut file, Compression::default());
            write(&mut gzip).and_then(|()| gzip.try_finish())
        } else {
            write(&mut file)
        };
        written.with_context(|| format!("cannot write {}", path.display()))?;
        let name = printable(&path.to_string_lossy());
        terminal::say(format!("Wrote {name} ({}).", size(file.metadata()?.len())));
        Ok(())
    }
}
