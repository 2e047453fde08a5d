//! Whether memory and the cost of a sample stay flat as a recording grows.

use std::path::Path;

use anyhow::{Result, ensure};
use machine::Vm;

use super::sheet::Sheet;
use super::timed::{App, Run, counted, time};

/// Of all threads together: about half a second.
const ROUNDS: u32 = 1600;
const FAST: &str = "-F 4999 -p $pid";
/// How much more still counts as flat.
const FLAT_PERCENT: f64 = 15.0;

pub fn run(folder: &Path, sheet: &mut Sheet) -> Result<()> {
    memory(folder, sheet)?;
    let one = marginal(folder, 1, 1)?;
    sheet.figure("instructions for one more sample: 1 enclave, 1 thread", format!("{one:.0}"));
    for (what, enclaves, threads) in [("  100 enclaves", 100, 1), ("  200 threads", 1, 200)] {
        sheet.at_most(
            what,
            marginal(folder, enclaves, threads)?,
            (one * (1.0 + FLAT_PERCENT / 100.0)).round(),
            "",
        );
    }
    attaching(folder, sheet)
}

fn peak(run: &Run) -> Result<f64> {
    Ok(run.number("/cost/peak_resident_bytes")? / 1e6)
}

/// At the end of the sampling.
fn megabytes(run: &Run) -> Result<f64> {
    Ok(run.number("/cost/resident_bytes")? / 1e6)
}

fn memory(folder: &Path, sheet: &mut Sheet) -> Result<()> {
    let [short, long] =
        [2, 20].map(|times| App::enclave(&format!("shares --rounds {}", times * ROUNDS)));
    let ([short, long, all], _) =
        time(counted(), folder, [(&short, FAST), (&long, FAST), (&short, "-e all -p $pid")])?;
    sheet.at_most("peak resident, a small target", peak(&short)?, 64.0, " MB");
    sheet.at_most("  with -e all", peak(&all)?, 64.0, " MB");
    sheet.figure("resident while it records", format!("{:.1} MB", megabytes(&short)?));
    sheet.at_most(
        "  ten times longer, more by",
        (megabytes(&long)? / megabytes(&short)? - 1.0) * 100.0,
        FLAT_PERCENT,
        "%",
    );

    // Every reader must have been round its queues.
    let [few, many] = [1, 2].map(|cpus| {
        let app = App::enclave(&format!("shares --threads {cpus} --seconds 5"));
        let ([run], _) =
            time(Vm::new().cpus(cpus).slow_clock(), folder, [(&app, "-F 1999 -p $pid")])?;
        megabytes(&run)
    });
    let few = few?;
    let each = many? - few;
    sheet.figure(
        "  for each further busy CPU, and so for 256",
        format!("{each:.1} MB, {:.0} MB", few + 255.0 * each),
    );
    Ok(())
}

/// The difference between a long run and a short one, which leaves out what each enclave costs once.
/// That cost varies between runs, so the long one has to be much longer.
fn marginal(folder: &Path, enclaves: u32, threads: u32) -> Result<f64> {
    let [short, long] = [3, 12].map(|times| {
        let one = App::enclave(&format!("shares --threads {threads} --rounds {}", times * ROUNDS / enclaves / threads)).command;
        App {
            command: format!("bash -c \"for _ in \\$(seq {enclaves}); do {one} <&0 & done; wait\""),
            ready: format!("for _ in $(seq {enclaves}); do await $app ^size; done"),
            // The end of their input starts them all.
            work: format!("to=${{input[$app]}}; exec {{to}}>&-; exec {{to}}</dev/null; input[$app]=$to; for _ in $(seq {enclaves}); do await $app ^rounds; done"),
        }
    });
    // The first recording fills the build-id cache.
    let ([plain_short, plain_long, _, short, long], _) = time(
        counted().epc_mib(256),
        folder,
        [(&short, ""), (&long, ""), (&short, FAST), (&short, FAST), (&long, FAST)],
    )?;
    // What was lost has cost something too, and would make nonsense of the quotient.
    for run in [&short, &long] {
        let (kept, taken) = (run.number("/samples/total")?, run.number("/cost/samples")?);
        ensure!(
            kept >= 0.99 * taken,
            "{enclaves} enclaves of {threads} threads: only {kept} of {taken} samples were kept"
        );
    }
    let samples = long.number("/samples/total")? - short.number("/samples/total")?;
    Ok((long.instructions_beyond(&plain_long) - short.instructions_beyond(&plain_short)) / samples)
}

/// Both heaps are larger than the EPC, and most of the large enclave is room for more.
fn attaching(folder: &Path, sheet: &mut Sheet) -> Result<()> {
    let [small, large] =
        ["--heap-pages 5000", "--heap-pages 20000 --image-gap-pages 1000000 --map-gap"].map(
            |layout| {
                let app = App::enclave(&format!("shares --rounds 300 {layout}"));
                let ([run], counters) =
                    time(counted().epc_mib(16), folder, [(&app, "-e cpu,epc -p $pid")])?;
                let page_ins = run.number("/events/epc/paging/enclaves/0/page_ins/profiler")?;
                anyhow::Ok((run.printed("size")? / f64::from(1 << 20), counters.edbgrd, page_ins))
            },
        );
    let words = |(size, words, page_ins): (f64, u64, f64)| {
        format!("{size} MiB: {words} EDBGRDs, {page_ins} page-ins")
    };
    let (small, large) = (small?, large?);
    sheet.figure("attaching and 0.1 s of samples", words(small));
    sheet.target(
        "  the same, a large enclave",
        words(large),
        "at most twice that",
        large.1 <= 2 * small.1 && large.2 <= 2.0 * small.2.max(10.0),
    );
    Ok(())
}
