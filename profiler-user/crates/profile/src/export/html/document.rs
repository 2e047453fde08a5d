//! What the pages of `report` and `diff` share: one file, which holds its data as JSON and may run only
//! its own script.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sgxprof_core::text::printable;
use sha2::{Digest, Sha256};

use crate::export::palette;

const STYLE: &str =
    concat!(include_str!("page/common/theme.css"), include_str!("page/common/layout.css"));
/// The files form one module with a page's own. Each may use what those before it declare.
const SCRIPT: &str = concat!(
    include_str!("page/common/text.js"),
    include_str!("page/common/names.js"),
    include_str!("page/common/address.js"),
    include_str!("page/common/data.js"),
    include_str!("page/common/boxes.js"),
    include_str!("page/common/paint.js"),
    include_str!("page/common/tooltip.js"),
    include_str!("page/common/flame.js"),
    include_str!("page/common/controls.js"),
    include_str!("page/common/sections.js"),
);

pub struct Document {
    title: &'static str,
    body: &'static str,
    script: &'static str,
}

pub const REPORT: Document = Document {
    title: "sgxprof",
    body: include_str!("page/report/body.html"),
    script: concat!(
        include_str!("page/report/samples.js"),
        include_str!("page/report/boxes.js"),
        include_str!("page/report/filters.js"),
        include_str!("page/report/timeline.js"),
        include_str!("page/report/functions.js"),
        include_str!("page/report/lines.js"),
        include_str!("page/report/breakdown.js"),
        include_str!("page/report/heading.js"),
        include_str!("page/report/main.js"),
    ),
};

pub const DIFF: Document = Document {
    title: "What changed – sgxprof",
    body: include_str!("page/diff/body.html"),
    script: concat!(include_str!("page/diff/boxes.js"), include_str!("page/diff/main.js")),
};

impl Document {
    /// `data` is an object. Its strings may hold any character, but its keys must be our own.
    pub fn write(&self, mut data: Value, out: &mut dyn Write) -> io::Result<()> {
        data["places"] = palette::PLACES.iter().map(|paint| paint.name).collect();
        make_visible(&mut data);
        // Only a `<` can end the element, or keep it from ending.
        let data = serde_json::to_string(&data)?.replace('<', r"\u003c");
        let (style, script) = (palette::style_sheet() + STYLE, [SCRIPT, self.script].concat());
        let (Self { title, body, .. }, policy) = (self, content_policy(&style, &script));
        write!(
            out,
            r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
{body}<script type="application/json" id="data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"#
        )
    }
}

/// Returns a content security policy that allows this style and this script, and nothing else.
fn content_policy(style: &str, script: &str) -> String {
    let [style, script] = [style, script].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
}

/// Spells out the characters that would hide, break or reorder the text around them.
fn make_visible(value: &mut Value) {
    match value {
        Value::String(text) if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => {}
        Value::String(text) => {
            *text = printable(text);
            for c in ['\u{61c}', '\u{200e}', '\u{200f}', '\u{2028}', '\u{2029}'] {
                if text.contains(c) {
                    *text = text.replace(c, &c.escape_default().to_string());
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(make_visible),
        Value::Object(fields) => fields.values_mut().for_each(make_visible),
        _ => {}
    }
}
