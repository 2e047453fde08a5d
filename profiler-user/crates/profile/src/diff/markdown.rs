//! A comparison as GitHub's Markdown, for a comment on a pull request.
//!
//! Names come from the target, and sentences may quote them. Only in a code span does GitHub make
//! nothing of HTML, links, mentions and references to issues. So every name is put in one, and so
//! is each word of a sentence that is not plainly harmless.

use std::fmt::Write;

use itertools::Itertools;
use sgxprof_core::text::printable;

use crate::report::section::{ColumnKind, Section};

/// GitHub refuses a comment of over 65,536 characters. The rest is for what a workflow adds.
pub const MAX_BYTES: usize = 60_000;
/// No more rows than this could fit.
const MAX_ROWS: usize = 2_000;
const MAX_NAME_CHARS: usize = 200;
const MAX_SENTENCE_CHARS: usize = 1_000;
/// The columns with these headings hold nothing but names.
const NAME_COLUMNS: [&str; 4] = ["function", "name", "file", "mostly in"];
/// A workflow finds its earlier comment by this line.
const MARK: &str = "<!-- sgxprof diff -->";

/// `sections` makes tables of so many rows. All after the `leading` ones are folded away.
pub fn text(rows: usize, leading: usize, sections: impl Fn(usize) -> Vec<Section>) -> String {
    const SHORTENED: &str = "\nThis was shortened to fit a comment. The JSON has every row.\n";
    let mut fewer = rows.min(MAX_ROWS);
    let mut out = document(&sections(fewer), leading);
    if out.len() <= MAX_BYTES {
        return out;
    }
    let room = MAX_BYTES - SHORTENED.len();
    while out.len() > room && fewer > 1 {
        fewer = fewer * 2 / 3;
        out = document(&sections(fewer), leading);
    }
    // Each line stands alone, so the text can end after any of them.
    while out.len() > room {
        out.truncate(out.trim_end().rfind('\n').map_or(0, |end| end + 1));
    }
    out + SHORTENED
}

fn document(sections: &[Section], leading: usize) -> String {
    let mut out = format!("{MARK}\n");
    for (index, section) in sections.iter().enumerate() {
        if index == leading {
            out += "\n<details>\n<summary>By function and by name</summary>\n";
        }
        let _ = write!(out, "\n### {}\n{}", sentence(&section.title), table(section));
        for note in &section.notes {
            let _ = write!(out, "\n{}\n", sentence(note));
        }
    }
    if sections.len() > leading {
        out += "\n</details>\n";
    }
    out
}

fn table(Section { columns, rows, .. }: &Section) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let is_used = |at: &usize| rows.iter().any(|row| !row[*at].is_empty());
    let used = Vec::from_iter((0..columns.len()).filter(is_used));
    // A pipe ends a cell even in a code span. Readers disagree on one that follows two backslashes.
    let line = |cell: &dyn Fn(usize) -> String| {
        let escaped = |at: &usize| cell(*at).replace(r"\|", r"\u{5c}|").replace('|', r"\|");
        format!("| {} |\n", used.iter().map(escaped).join(" | "))
    };
    let mut out = format!("\n{}", line(&|at| columns[at].heading.into()));
    out += &line(&|at| if columns[at].kind == ColumnKind::Figure { "--:" } else { ":--" }.into());
    for row in rows {
        out += &line(&|at| match columns[at] {
            column if column.kind == ColumnKind::Figure => {
                row[at].replace('~', r"\~").replace('<', "&lt;")
            }
            column if NAME_COLUMNS.contains(&column.heading) && !row[at].is_empty() => {
                code(&shortened(&printable(&row[at]), MAX_NAME_CHARS))
            }
            _ => sentence(&row[at]),
        });
    }
    out
}

/// Takes the middle out. It counts characters, of which a name can have any number without width.
fn shortened(text: &str, most: usize) -> String {
    let Some(excess) = text.chars().count().checked_sub(most + 1) else { return text.into() };
    let (head, tail) = (text.chars().take(most / 2), text.chars().skip(most / 2 + excess + 2));
    head.chain(['…']).chain(tail).collect()
}

fn code(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest + 1);
    let padding = if longest > 0 { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

fn sentence(text: &str) -> String {
    let text = shortened(&printable(text), MAX_SENTENCE_CHARS);
    let words = text.split(' ').filter(|word| !word.is_empty()).map(|word| {
        let start = word.len() - word.trim_start_matches('(').len();
        let core = word[start..].trim_end_matches([',', '.', ';', ':', ')']);
        match is_harmless(core) {
            true => word.to_owned(),
            false => format!("{}{}{}", &word[..start], code(core), &word[start + core.len()..]),
        }
    });
    { words }.join(" ")
}

/// Whether it is a plain word such as `off-cpu`, or a number such as `+1,024.5%`.
fn is_harmless(word: &str) -> bool {
    let digits = word.trim_start_matches(['+', '-']).trim_end_matches('%');
    let is_number = digits.starts_with(|c: char| c.is_ascii_digit())
        && digits.chars().all(|c| c.is_ascii_digit() || ",.".contains(c));
    // `GH-1` refers to an issue, and seven hexadecimal digits to a commit.
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphabetic)
            && part.chars().all(|c| c.is_alphanumeric() || c == '\'')
            && !(part.len() >= 7 && part.chars().all(|c| c.is_ascii_hexdigit()))
    };
    word.is_empty() || is_number || word.split('-').all(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::section::Column;

    #[test]
    fn a_sentence_keeps_its_words_and_quotes_all_else() {
        for (text, expected) in [
            ("It's off-cpu (+1,024.5%), x12.", "It's off-cpu (+1,024.5%), x12."),
            ("Ask @all, see #1 or GH-1.", "Ask `@all`, see `#1` or `GH-1`."),
            ("<b>a</b> [b](http://c) www.d.e", "`<b>a</b>` `[b](http://c`) `www.d.e`"),
            ("# a `b`` :x:\n- c", "`#` a ``` `b`` ``` `:x:\\n-` c"),
        ] {
            assert_eq!(sentence(text), expected);
        }
    }

    #[test]
    fn a_name_stays_in_its_cell_and_in_its_code_span() {
        let mut section = Section::new("A", &[Column::figure("n"), Column::text("function")]);
        for name in ["operator||", r"a\|b", "`<img>` @all\n"] {
            section.rows.push(vec!["~+1%".into(), name.into()]);
        }
        let expected = r"
| n | function |
| --: | :-- |
| \~+1% | `operator\|\|` |
| \~+1% | `a\u{5c}\|b` |
| \~+1% | `` `<img>` @all\n `` |
";
        assert_eq!(table(&section), expected);
    }

    #[test]
    fn it_fits_a_comment_however_many_and_long_the_rows_and_notes_are() {
        for (name, notes) in [("f", 0), ("`|", 0), ("\u{301}", 0), ("𝒇 ", 500)] {
            let long = name.repeat(if name == "f" { 50 } else { 2_000 });
            let sections = |rows| {
                let mut section = Section::new("Failed", &[Column::text("function")]);
                (section.rows, section.notes) =
                    (vec![vec![long.clone()]; rows], vec![long.clone(); notes / (rows + 1)]);
                vec![section]
            };
            let text = text(if notes > 0 { 1 } else { usize::MAX }, 1, sections);
            assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&text.len()), "{name}: {}", text.len());
            assert!(text.contains("### Failed") && text.contains("shortened to fit"));
        }
    }
}
