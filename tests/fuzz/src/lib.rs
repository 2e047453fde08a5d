//! Gives any bytes to our parsers. `cargo xtask fuzz` links this test program with libFuzzer; as a test, it
//! runs the seeds and what fuzzing has found.

#![cfg(test)]
#![allow(unexpected_cfgs, reason = "only the fuzzer's build sets `fuzzing`")]

#[cfg(fuzzing)]
mod driver;
mod files;
mod targets;

use std::fs;

struct Target {
    name: &'static str,
    /// Says whether the input was understood, and panics on a bug.
    run: fn(&[u8]) -> bool,
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: [Target; 13] = [
    Target { name: "recording", run: files::recording, seeds: files::recordings },
    Target { name: "perf", run: files::recording, seeds: files::perf_files },
    Target { name: "repair", run: files::repair, seeds: files::recordings },
    Target { name: "totals", run: files::totals, seeds: files::totals_seeds },
    Target { name: "notes", run: files::notes, seeds: files::notes_seeds },
    Target { name: "elf", run: targets::elf, seeds: targets::elf_seeds },
    Target { name: "loaded", run: targets::loaded, seeds: targets::elf_seeds },
    Target { name: "go_table", run: targets::go_table, seeds: targets::go_seeds },
    Target { name: "eh_frame", run: targets::eh_frame, seeds: targets::eh_frame_seeds },
    Target { name: "derived", run: targets::derived, seeds: targets::code_seeds },
    Target { name: "edl", run: targets::edl, seeds: targets::elf_seeds },
    Target { name: "ring", run: targets::ring, seeds: targets::ring_seeds },
    Target { name: "mapping", run: targets::mapping, seeds: targets::mapping_seeds },
];

#[test]
fn every_seed_is_understood_and_every_find_stays_mended() {
    let found = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/found"));
    let found = Vec::from_iter(found.into_iter().flatten().map(|it| it.unwrap()));
    for Target { name, run, seeds } in TARGETS {
        let understood = Vec::from_iter(seeds().iter().map(|it| run(it)));
        assert!(!understood.is_empty() && !understood.contains(&false), "{name}: {understood:?}");
        for file in found.iter().filter(|it| it.file_name().to_string_lossy().starts_with(name)) {
            run(&fs::read(file.path()).unwrap());
        }
    }
}
