//! A comparison as one page: its tables, and a flame graph below the first two.

use std::io::{self, Write};

use crate::export::flame;
use crate::export::flame::xml;
use crate::export::html::head;
use crate::report::section::{Kind, Section};

/// Those of the recordings and of the events' totals.
const SECTIONS_ABOVE: usize = 2;

/// `picture` is the text of an SVG file. Its element goes into the page with its style and script.
pub fn write(sections: &[Section], picture: Option<&str>, out: &mut dyn Write) -> io::Result<()> {
    let head = head("What changed – sgxprof", &[flame::STYLE], flame::SCRIPT);
    write!(
        out,
        r#"{head}<body>
<header><h1><span class="brand">sgxprof</span> What changed</h1></header>
<main id="sections" aria-busy="false">
"#
    )?;
    let (above, below) = sections.split_at(SECTIONS_ABOVE.min(sections.len()));
    above.iter().try_for_each(|it| write_section(it, out))?;
    if let Some(element) = picture.and_then(|it| it.get(it.find("<svg")?..)) {
        writeln!(out, r#"<section class="card picture">{element}</section>"#)?;
    }
    below.iter().try_for_each(|it| write_section(it, out))?;
    writeln!(out, "</main>\n</body>\n</html>")
}

fn write_section(section: &Section, out: &mut dyn Write) -> io::Result<()> {
    let Section { title, columns, rows, notes } = section;
    let line = |tag: &str, cells: Vec<&str>| {
        let is_used = |(at, _): &(usize, &str)| rows.iter().any(|row| !row[*at].is_empty());
        let cells = cells.into_iter().enumerate().filter(is_used).map(|(at, text)| {
            let class = match columns[at].kind {
                Kind::Figure => "figure",
                Kind::Text => "text",
                Kind::Extra => "extra",
            };
            format!(r#"<{tag} class="{class}">{}</{tag}>"#, xml(text))
        });
        format!("<tr>{}</tr>", String::from_iter(cells))
    };
    writeln!(out, r#"<section class="card"><h2>{}</h2>"#, xml(title))?;
    if !rows.is_empty() {
        let head = line("th", columns.iter().map(|it| it.heading).collect());
        writeln!(out, r#"<div class="scroll"><table><thead>{head}</thead><tbody>"#)?;
        for row in rows {
            writeln!(out, "{}", line("td", row.iter().map(String::as_str).collect()))?;
        }
        writeln!(out, "</tbody></table></div>")?;
    }
    notes.iter().try_for_each(|it| writeln!(out, r#"<p class="note">{}</p>"#, xml(it)))?;
    writeln!(out, "</section>")
}
