//! `cargo xtask fuzz`: links the test program of `tests/fuzz` with libFuzzer, and runs its targets.
//! It needs stable Rust and a C++ compiler. docs/contributing.md says what to do with a crash.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use machine::target_dir;
use serde_json::Value;

use crate::process::{Run, cargo};

/// Makes the code tell libFuzzer which branches it takes and which values it compares.
const COVERAGE: &str = "-Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// Our own crates check assertions and overflows. The libraries behave as in a release.
const PROFILE: [&str; 3] = [
    "--config=profile.dev.opt-level=1",
    "--config=profile.dev.package.'*'.debug-assertions=false",
    "--config=profile.dev.package.'*'.overflow-checks=false",
];

/// Makes cargo say on its standard output what it has built.
const MESSAGES: &str = "--message-format=json-render-diagnostics";

/// Fuzzes each of the `targets` for that long, or all if none is named.
pub fn run(seconds: u32, targets: &[String]) -> Result<()> {
    // libFuzzer takes 0 for no limit, and would never get to the second target.
    ensure!(seconds > 0, "give at least one second for each target");
    let folder = target_dir().join("fuzz");
    let fuzzer = build_fuzzer(&folder)?;
    let listed = Command::new(&fuzzer).env_remove("FUZZ_TARGET").capture()?;
    let known = Vec::from_iter(listed.lines());
    let named = Vec::from_iter(targets.iter().map(String::as_str));
    if let Some(unknown) = named.iter().find(|name| !known.contains(name)) {
        bail!("there is no target {unknown}; the targets are {}", known.join(", "));
    }
    let mut failed = Vec::new();
    for target in if named.is_empty() { known } else { named } {
        if !fuzz(&fuzzer, &folder, target, seconds)? {
            failed.push(target);
        }
    }
    ensure!(failed.is_empty(), "these targets failed: {}", failed.join(", "));
    Ok(())
}

/// Builds libFuzzer, and returns the path of its archive.
fn build_libfuzzer(folder: &Path) -> Result<PathBuf> {
    let mut build = cargo();
    build.args(["build", "--release", "--locked", MESSAGES]);
    build.args(["--manifest-path", "tests/fuzz/libfuzzer/Cargo.toml"]);
    let folders = reported_paths(build.env("CARGO_TARGET_DIR", folder), "out_dir")?;
    let mut archives = folders.iter().map(|folder| folder.join("libfuzzer.a"));
    archives.find(|archive| archive.exists()).context("cargo built no libfuzzer.a")
}

fn build_fuzzer(folder: &Path) -> Result<PathBuf> {
    let archive = build_libfuzzer(folder)?;
    let mut build = cargo();
    build.env("CARGO_TARGET_DIR", folder).env("RUSTFLAGS", COVERAGE);
    build.env_remove("CARGO_ENCODED_RUSTFLAGS");
    build.args(["rustc", "--package=fuzz", "--lib", "--profile=test"]).args(PROFILE);
    // With a target named, RUSTFLAGS stays away from build scripts and macros.
    build.args(["--target=x86_64-unknown-linux-gnu", MESSAGES]);
    let link = ["-Wl,--wrap=main", &archive.to_string_lossy(), "-lstdc++", "-lm", "-lc"]
        .map(|argument| format!("-Clink-arg={argument}"));
    build.args(["--", "--cfg=fuzzing"]).args(link);
    let built = reported_paths(&mut build, "executable")?.pop().context("cargo built no fuzzer")?;
    let fuzzer = folder.join("fuzzer");
    fs::copy(built, &fuzzer).with_context(|| format!("cannot write {}", fuzzer.display()))?;
    Ok(fuzzer)
}

/// Runs a build with its progress shown, and returns this field of each message that has it.
fn reported_paths(build: &mut Command, field: &str) -> Result<Vec<PathBuf>> {
    let messages = build.stderr(Stdio::inherit()).capture()?;
    let path = |line| Some(serde_json::from_str::<Value>(line).ok()?[field].as_str()?.into());
    Ok(messages.lines().filter_map(path).collect())
}

/// Prints one line about the run, and returns whether it found nothing.
fn fuzz(fuzzer: &Path, folder: &Path, target: &str, seconds: u32) -> Result<bool> {
    let (corpus, log) = (folder.join("corpus").join(target), folder.join(format!("{target}.log")));
    fs::create_dir_all(&corpus)?;
    let output = File::create(&log)?;
    let status = Command::new(fuzzer)
        .env("FUZZ_TARGET", target)
        .env("FUZZ_CORPUS", &corpus)
        .arg(&corpus)
        .args(["-timeout=10", "-rss_limit_mb=1024", "-print_final_stats=1"])
        .arg(format!("-max_total_time={seconds}"))
        .arg(format!("-artifact_prefix={}/{target}-", folder.display()))
        .stdout(output.try_clone()?)
        .stderr(output)
        .status()?;
    let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
    let executions =
        text.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
    let executions = executions.map_or("an unknown number of", str::trim);
    if status.success() {
        println!("{target}: {executions} executions, nothing found");
    } else {
        println!("{target}: {executions} executions, FAILED, see {}", log.display());
    }
    Ok(status.success())
}
