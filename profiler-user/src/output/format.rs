//! The formats of a result, and the endings of file names that ask for them.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;

/// Formats that sgxprof does not write. Other endings, such as `.txt` or `.2`, promise none.
const FOREIGN_ENDINGS: &str = "bmp bz2 csv data doc docx dot eps gif jpeg jpg jsonl ndjson ods \
    pdf png ps speedscope tar tgz tif tiff toml tsv webp xhtml xls xlsx xml xz yaml yml zip zst";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    #[value(alias = "text")]
    Table,
    Json,
    #[value(alias = "collapsed")]
    Folded,
    #[value(alias = "flamegraph")]
    Svg,
    Html,
    Pprof,
    /// Only `diff` writes it.
    #[value(skip)]
    Markdown,
}

impl OutputFormat {
    /// Returns the format that a file's name asks for. It must be one that the command `writes`.
    pub fn of_file(path: Option<&Path>, writes: &[Self]) -> Result<Self> {
        let name = path.and_then(Path::file_name).unwrap_or_default();
        let name = name.to_string_lossy().to_lowercase();
        let ending = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |parts| parts.1);
        let format = match ending {
            "htm" => Self::Html,
            "md" | "markdown" => Self::Markdown,
            "svgz" => Self::Svg,
            "pb" | "prof" => Self::Pprof,
            ending => Self::from_str(ending, true).unwrap_or(Self::Table),
        };
        let is_foreign = FOREIGN_ENDINGS.split_whitespace().any(|foreign| foreign == ending);
        ensure!(
            !is_foreign && writes.contains(&format),
            "this command writes no .{ending} file; end the name in one of {}",
            Vec::from_iter(writes.iter().map(|format| format.ending())).join(", ")
        );
        Ok(format)
    }

    fn ending(self) -> &'static str {
        match self {
            Self::Table => ".txt",
            Self::Json => ".json",
            Self::Folded => ".folded",
            Self::Svg => ".svg",
            Self::Html => ".html",
            Self::Pprof => ".pb.gz",
            Self::Markdown => ".md",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ending_gets_its_own_format_or_an_error() {
        let of = |name: &str, writes| OutputFormat::of_file(Some(name.as_ref()), writes).ok();
        for format in OutputFormat::value_variants() {
            let name = format!("a.b/Out{}", format.ending().to_uppercase());
            assert_eq!(of(&name, OutputFormat::value_variants()), Some(*format));
        }
        let few = &[OutputFormat::Table, OutputFormat::Json];
        assert_eq!(
            ["out", "run.2", "a.log"].map(|name| of(name, few)),
            [Some(OutputFormat::Table); 3]
        );
        assert_eq!(of("a.MD", &[OutputFormat::Markdown]), Some(OutputFormat::Markdown));
        assert_eq!(of("a.md", few), None);
        assert_eq!(of("a.json.gz", few), Some(OutputFormat::Json));
        assert_eq!(
            ["a.png", "a.csv.gz", "a.folded", "a.pb.gz"].map(|name| of(name, few)),
            [None; 4]
        );
    }
}
