//! What each Python frame adds to a sample, in a stack of 30 different functions under Gramine.

use std::path::Path;

use anyhow::{Context, Result};

use super::sheet::Sheet;
use super::timed::{App, Run, counted, time};
use crate::process::on_path;
use crate::python::DebianPython;

const FRAMES: u32 = 30;
const SECONDS: [u32; 2] = [1, 3];

/// Adds the EDBGRDs of the work to the program's output.
const WORK: &str = r#"
    words() { sgx-counters | grep -o '"edbgrd": *[0-9]*' | grep -o '[0-9]*$'; }
    before=$(words); tell $app '\n'; await $app '^[{]'
    echo words $(($(words) - before)) >>$app.log"#;

pub fn run(folder: &Path, sheet: &mut Sheet) -> Result<()> {
    let gramine = on_path("gramine-sgx").context("gramine-sgx is not on PATH")?;
    for (version, python) in [("3.11", DebianPython::v3_11()?), ("3.13", DebianPython::v3_13()?)] {
        let signed = folder.join(version);
        std::fs::create_dir(&signed)?;
        python.sign(&signed)?;
        let apps = [1, 1 + FRAMES].map(|depth| {
            SECONDS.map(|seconds| App {
                command: format!(
                    "env -C '{}' '{}' python /service.py wait,nested{depth} {seconds}",
                    signed.display(),
                    gramine.display()
                ),
                ready: "await $app ^ready".into(),
                work: WORK.into(),
            })
        });
        let [[a, b], [c, d]] = &apps;
        let runs = [a, b, c, d].map(|app| (app, "-p $pid"));
        let ([a, b, c, d], _) = time(counted().epc_mib(512), folder, runs)?;
        let (shallow, deep) = (per_later_sample([&a, &b])?, per_later_sample([&c, &d])?);
        let [words, instructions] = [0, 1].map(|at| (deep[at] - shallow[at]) / f64::from(FRAMES));
        let what = format!("CPython {version}: EDBGRDs for each frame, once it is known");
        sheet.at_most(&what, (words * 10.0).round() / 10.0, 4.0, "");
        sheet.figure("  instructions for each frame", format!("{instructions:.0}"));
        for (stack, [words, instructions]) in [("without", shallow), ("with", deep)] {
            let what = format!("  EDBGRDs and instructions of a sample {stack} the {FRAMES}");
            sheet.figure(&what, format!("{words:.1}, {instructions:.0}"));
        }
    }
    Ok(())
}

/// The words and the instructions of each sample that the longer run has beyond the shorter.
fn per_later_sample([short, long]: [&Run; 2]) -> Result<[f64; 2]> {
    let more = |figure: fn(&Run) -> Result<f64>| anyhow::Ok(figure(long)? - figure(short)?);
    let samples = more(|run| run.number("/samples/total"))?;
    let (words, nanos) =
        (more(|run| run.printed("words"))?, more(|run| run.number("/cost/nanos"))?);
    Ok([words / samples, nanos / samples])
}
