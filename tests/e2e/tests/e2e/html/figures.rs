//! The page's figures must be those of `report` with the same filter.

use std::collections::HashMap;

use e2e::Lab;
use serde_json::Value;

use super::expect_share;
use super::page::Page;

/// Each report is made once for all browsers.
pub struct Reports<'a> {
    pub lab: &'a Lab,
    known: HashMap<String, Value>,
}

impl<'a> Reports<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, known: HashMap::new() }
    }

    pub fn json(&mut self, arguments: &str) -> Value {
        let make = || crate::report::json(self.lab, arguments);
        self.known.entry(arguments.into()).or_insert_with(make).clone()
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

fn value(weight: &Value) -> f64 {
    weight["value"].as_f64().unwrap_or_else(|| panic!("{weight} is no weight"))
}

/// A count, a time or a size, and what its last digit is worth.
pub fn number(text: &str) -> (f64, f64) {
    let (digits, unit) = text.split_once(' ').unwrap_or((text, ""));
    let digits = digits.replace([',', '~'], "");
    let (unit, decimals) = match unit {
        "" | "ns" => (1.0, 0),
        "µs" => (1e3, 1),
        "ms" => (1e6, 1),
        "s" => (1e9, 2),
        "KiB" => (1024.0, 1),
        "MiB" => (1024.0 * 1024.0, 1),
        _ => panic!("{text:?} has no known unit"),
    };
    (digits.parse::<f64>().unwrap_or(0.0) * unit, unit / 10f64.powi(decimals))
}

#[track_caller]
pub fn expect_amount(text: &str, expected: f64, what: &str) {
    let (shown, digit) = number(text);
    assert!((shown - expected).abs() <= 0.501 * digit, "{what}: {text}, and not {expected}");
}

/// The cells of each row, with its whole name.
pub fn rows(page: &mut Page, table: &str) -> Vec<Vec<String>> {
    page.eval(&format!(
        "[...document.querySelectorAll('{table} tbody tr')].map((row) =>
            [...row.cells].map((cell) => cell.querySelector('span')?.title ?? cell.textContent))"
    ))
}

/// The page must show the table of functions, unfolded.
#[track_caller]
pub fn expect_functions(page: &mut Page, event: &Value) {
    let (view, whole) = (page.view(), value(&event["total"]));
    let samples = page.text("#range").split(' ').next().unwrap().to_owned();
    expect_amount(&samples, event["total"]["samples"].as_f64().unwrap(), &view);
    expect_amount(&page.text("#total"), whole, &view);
    let (shown, functions) = (rows(page, "#functions"), list(&event["functions"]));
    assert!(!shown.is_empty(), "{view}");
    assert_eq!(shown.len(), functions.len(), "{view}");
    for function in functions {
        let key = ["name", "place", "image"].map(|field| function[field].as_str().unwrap());
        let what = format!("{view}: {key:?}");
        let row = shown.iter().find(|row| row[4..] == key).expect(&what);
        for (cells, field) in row.chunks(2).zip(["self", "total"]) {
            expect_amount(&cells[1], value(&function[field]), &what);
            if !cells[0].starts_with('<') {
                expect_share(&cells[0], 100.0 * value(&function[field]) / whole);
            }
        }
    }
}

/// The page must show that breakdown, unfolded. It leaves out the layers that have no samples.
#[track_caller]
pub fn expect_breakdown(page: &mut Page, breakdown: &Value) {
    let (view, shown) = (page.view(), rows(page, "#breakdown"));
    let headings = page.texts("#breakdown th");
    let name_at = page.texts("#breakdown th.figure").len();
    let is_idle_layer = |row: &&Value| breakdown["by"] == "layer" && row["total"]["samples"] == 0;
    let wanted = Vec::from_iter(list(&breakdown["rows"]).iter().filter(|it| !is_idle_layer(it)));
    assert!(!shown.is_empty() && shown.len() == wanted.len(), "{view}: {shown:?}\n{breakdown}");
    for row in wanted {
        let what = format!("{view}: {row}");
        let is_it = |cells: &&Vec<String>| {
            row["name"] == cells[name_at]
                && (row["place"].is_null() || row["place"] == *cells.last().unwrap())
        };
        let cells = shown.iter().find(is_it).expect(&what);
        expect_amount(&cells[1], value(&row["total"]), &what);
        for (heading, cell) in headings.iter().zip(cells).take(name_at).skip(2) {
            let expected = match &**heading {
                "blocked" => &row["blocked_nanos"],
                "OCALLs" => &row["ocalls"]["count"],
                "in OCALLs" => &row["ocalls"]["nanos"],
                part => &row["parts"][part]["value"],
            };
            expect_amount(cell, expected.as_f64().expect(&what), &what);
        }
    }
}

/// The values of a menu's entries, without `all`.
fn offered(page: &mut Page, menu: &str) -> Vec<String> {
    page.eval(&format!(
        "[...document.querySelector('{menu}').options].slice(1).map((it) => it.value)"
    ))
}

pub fn each_filter_gives_the_reports_figures(page: &mut Page, reports: &mut Reports) {
    page.load(&reports.lab.path("page.html"), "rows=9999");
    let all = reports.json("");
    expect_functions(page, &all["events"]["cpu"]);
    let threads = list(&all["events"]["cpu"]["threads"]);
    let labelled = threads.iter().find(|it| it["label"] == "alice").unwrap();
    let (pid, tid) = (labelled["pid"].to_string(), labelled["tid"].to_string());
    let mut enclaves = offered(page, "#only-enclave");
    enclaves.retain(|enclave| enclave.starts_with(&format!("{pid}:")));
    assert_eq!(enclaves.len(), 2, "the process has two enclaves");
    let base = enclaves[1].split_once(':').unwrap().1;
    for (menu, entry, filter) in [
        ("#only-pid", &*pid, format!("-p {pid}")),
        ("#only-tid", &tid, format!("-t {tid}")),
        ("#only-enclave", &enclaves[1], format!("-p {pid} --enclave {base}")),
        ("#only-label", "bob", "--label bob".into()),
    ] {
        page.choose(menu, entry);
        expect_functions(page, &reports.json(&filter)["events"]["cpu"]);
        page.click("#clear-filters");
    }

    let caller = &all["events"]["ocall"]["threads"][0]["pid"];
    let part = format!("-p {caller} --time 0.3,0.9");
    for (view, options) in [("", ""), ("&weight=count", "--weight count")] {
        let report = reports.json(&format!("{part} -e ocall --by syscall {options}"));
        let view = format!("rows=9999&pid={caller}&time=0.3,0.9{view}");
        for event in ["ocall", "off-cpu"] {
            page.ask_for(&format!("{view}&event={event}"));
            expect_functions(page, &report["events"][event]);
        }
        page.ask_for(&format!("{view}&event=ocall&by=syscall"));
        expect_breakdown(page, &report["breakdown"]);
    }
    for by in ["layer", "image"] {
        page.ask_for(&format!("rows=9999&pid={caller}&by={by}"));
        expect_breakdown(page, &reports.json(&format!("-p {caller} --by {by}"))["breakdown"]);
    }
}

/// The program's ten naps take 100 ms each, so the range between two of their ends has nothing else.
pub fn a_range_within_a_wait_shows_it(page: &mut Page, reports: &mut Reports) {
    let in_naps = |page: &mut Page, from: u32| {
        let range = format!("{},{}", f64::from(from) / 100.0, f64::from(from + 2) / 100.0);
        page.ask_for(&format!("event=ocall&search=boundary::nap&time={range}"));
        let napping = rows(page, "#functions").first().map_or(0.0, |row| number(&row[3]).0);
        (napping, range)
    };
    page.load(&reports.lab.path("page.html"), "");
    let found = (60..100).step_by(2).map(|from| in_naps(page, from)).find(|it| it.0 == 20e6);
    let (_, range) = found.expect("no range of 20 ms lies wholly in a nap");
    let report = reports.json(&format!("--time {range}"));
    for event in ["ocall", "off-cpu"] {
        page.ask_for(&format!("event={event}&rows=9999&time={range}"));
        expect_functions(page, &report["events"][event]);
    }
    assert!(report["time"]["blocked_nanos"].as_f64().unwrap() >= 19e6, "{}", report["time"]);
}

pub fn hot_lines_are_the_reports(page: &mut Page, reports: &mut Reports) {
    // The first is inlined and has samples of its own. The second only calls, from several lines.
    let cases = [("new.data", "shares.html", "spin"), ("names.data", "names.html", "main")];
    for (file, html, name) in cases {
        page.load(&reports.lab.path(html), &format!("search=\"{name}\"&lines=999"));
        assert_eq!(page.text("#lines h2"), format!("Hot lines of {name}"));
        let report = reports.json(&format!("-i {file} --lines {name}"));
        let (shown, lines) = (rows(page, "#lines"), list(&report["focus"][0]["entries"]));
        assert!(shown.len() == lines.len() && (name == "spin" || shown.len() >= 4), "{shown:?}");
        for line in lines {
            let source = format!("{}:{}", line["file"].as_str().unwrap(), line["line"]);
            let row = shown.iter().find(|row| row[3] == source).expect(&source);
            expect_amount(&row[1], value(&line["total"]), &source);
            expect_amount(&row[2], value(&line["self"]), &source);
        }
    }
}

pub fn a_folded_table_opens(page: &mut Page, reports: &mut Reports) {
    const FOLDED: &str = "#sections .card:has(.more:not([hidden]))";
    page.load(&reports.lab.path("page.html"), "");
    let counts =
        |page: &mut Page| [page.texts("#sections tbody tr").len(), page.texts(FOLDED).len()];
    let ([rows, folded], words) = (counts(page), page.texts("#sections .more").remove(0));
    let more: usize = words.split(' ').nth(1).unwrap().parse().unwrap();
    assert!(!page.text("#sections").contains("-n 0"), "{}", page.text("#sections"));
    page.click(&format!("{FOLDED} .more"));
    page.reload();
    assert_eq!(counts(page), [rows + more, folded - 1], "{words}");
}
