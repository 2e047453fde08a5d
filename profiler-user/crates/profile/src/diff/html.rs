//! A comparison as one page: its tables, and a flame graph below the first two.

use std::io::{self, Write};

use crate::export::flame;
use crate::export::flame::escape_xml;
use crate::export::html::head;
use crate::report::section::{ColumnKind, Section};

/// The tables of the recordings and of the events' totals come before the flame graph.
const SECTIONS_ABOVE: usize = 2;

/// `picture` is the text of an SVG file, or empty. Its element goes into the page with its
/// style and script.
pub fn write(sections: &[Section], picture: &str, out: &mut dyn Write) -> io::Result<()> {
    let head = head("What changed – sgxprof", &[flame::STYLE], flame::SCRIPT);
    write!(
        out,
        r#"{head}<body>
<header><h1><span class="brand">sgxprof</span> What changed</h1></header>
<main id="sections" aria-busy="false">
"#
    )?;
    let (above, below) = sections.split_at(SECTIONS_ABOVE.min(sections.len()));
    for section in above {
        write_section(section, out)?;
    }
    if let Some(start) = picture.find("<svg") {
        writeln!(out, r#"<section class="card picture">{}</section>"#, &picture[start..])?;
    }
    for section in below {
        write_section(section, out)?;
    }
    writeln!(out, "</main>\n</body>\n</html>")
}

fn write_section(section: &Section, out: &mut dyn Write) -> io::Result<()> {
    let Section { title, columns, rows, notes } = section;
    let line = |tag: &str, cells: Vec<&str>| {
        let is_used = |(at, _): &(usize, &str)| rows.iter().any(|row| !row[*at].is_empty());
        let cells = cells.into_iter().enumerate().filter(is_used).map(|(at, text)| {
            let class = match columns[at].kind {
                ColumnKind::Figure => "figure",
                ColumnKind::Text => "text",
                ColumnKind::Extra => "extra",
            };
            format!(r#"<{tag} class="{class}">{}</{tag}>"#, escape_xml(text))
        });
        format!("<tr>{}</tr>", String::from_iter(cells))
    };
    writeln!(out, r#"<section class="card"><h2>{}</h2>"#, escape_xml(title))?;
    if !rows.is_empty() {
        let head = line("th", columns.iter().map(|column| column.heading).collect());
        writeln!(out, r#"<div class="scroll"><table><thead>{head}</thead><tbody>"#)?;
        for row in rows {
            writeln!(out, "{}", line("td", row.iter().map(String::as_str).collect()))?;
        }
        writeln!(out, "</tbody></table></div>")?;
    }
    for note in notes {
        writeln!(out, r#"<p class="note">{}</p>"#, escape_xml(note))?;
    }
    writeln!(out, "</section>")
}
