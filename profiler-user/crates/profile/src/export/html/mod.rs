//! The report as one page. docs/share.md describes it.

mod data;
mod packed;
mod page_tree;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use sgxprof_core::event::Event;
use sha2::{Digest, Sha256};

use self::data::page_data;
use crate::model::Profile;
use crate::report::Overview;

const STYLE: &str = concat!(include_str!("page/theme.css"), include_str!("page/layout.css"));
const BODY: &str = include_str!("page/body.html");
/// The files form one module, in which each file may use what those before it declare.
const SCRIPT: &str = concat!(
    include_str!("page/text.js"),
    include_str!("page/samples.js"),
    include_str!("page/boxes.js"),
    include_str!("page/paint.js"),
    include_str!("page/tooltip.js"),
    include_str!("page/flame.js"),
    include_str!("page/timeline.js"),
    include_str!("page/functions.js"),
    include_str!("page/summary.js"),
    include_str!("page/main.js"),
);

/// Returns a content security policy that allows these styles and this script, and nothing else.
fn content_policy(styles: &[&str], script: &str) -> String {
    let source = |text: &&str| format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)));
    let (styles, script) = (Vec::from_iter(styles.iter().map(source)).join(" "), source(&script));
    format!(
        "default-src 'none'; style-src {styles}; script-src {script}; base-uri 'none'; \
         form-action 'none'; require-trusted-types-for 'script'"
    )
}

/// Returns the start of a page that may have these further styles and this script in its body.
pub fn head(title: &str, styles: &[&str], script: &str) -> String {
    let policy = content_policy(&[&[STYLE], styles].concat(), script);
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{STYLE}</style>
</head>
"#
    )
}

/// `profile` must be split by time. `shown` is the event that the page opens with.
pub fn html(
    profile: &Profile,
    shown: Event,
    overview: &Overview,
    out: &mut dyn Write,
) -> io::Result<()> {
    let findings = Vec::from_iter(overview.findings.iter().map(|finding| finding.sentences()));
    write(&page_data(profile, shown, &findings, &overview.tables(false))?, out)
}

fn write(data: &str, out: &mut dyn Write) -> io::Result<()> {
    let head = head("sgxprof", &[], SCRIPT);
    write!(
        out,
        r#"{head}<body>
{BODY}<script type="application/json" id="data">{data}</script>
<script type="module">{SCRIPT}</script>
</body>
</html>
"#
    )
}
