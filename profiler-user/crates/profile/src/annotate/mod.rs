//! What `sgxprof annotate` shows: one function's source lines and instructions, with their samples.

mod disassembly;
mod listing;
mod samples;
mod source_files;
mod text;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::text::counted;

pub use self::disassembly::Syntax;
use self::listing::Listing;
use self::samples::{FunctionSamples, Sampled};
use self::source_files::SourceFiles;
use crate::model::{ImageId, Profile, RecordedCode, SourceLine, Unit, Weight};
use crate::report::find_function;

const VERSION: u32 = 1;

/// A small function can be inlined into thousands of others.
const MAX_LISTINGS: usize = 50;

pub struct AnnotateOptions<'a> {
    pub function: &'a str,
    pub event: Event,
    pub syntax: Syntax,
    pub source_folders: &'a [PathBuf],
}

#[derive(Debug, Serialize)]
pub struct Annotation<'a> {
    version: u32,
    function: &'a str,
    event: &'a str,
    unit: Unit,
    /// The weight of all the event's samples.
    event_total: Weight,
    #[serde(flatten)]
    sampled: Sampled,
    /// The lines that have samples, from the hottest on.
    lines: Vec<Line>,
    listings: Vec<Listing<'a>>,
    notes: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Line {
    file: Option<String>,
    line: Option<u32>,
    source: Option<String>,
    #[serde(flatten)]
    sampled: Sampled,
}

fn heat(sampled: &Sampled) -> Reverse<(u64, u64)> {
    Reverse((sampled.own.value, sampled.callees.value))
}

impl<'a> Annotation<'a> {
    /// The profile must have the event.
    pub fn new(
        profile: &'a Profile,
        code: &mut RecordedCode,
        options: &AnnotateOptions,
    ) -> Result<Self> {
        let (event, stacks) = (&profile.events[&options.event], &profile.stacks);
        let function = find_function(options.function, event, stacks)?;
        ensure!(
            !function.is_marker,
            "{} stands for no code of its own; `sgxprof report --callers` shows where it occurs",
            function.name
        );
        let samples = FunctionSamples::collect(function, (options.event, event), stacks, code);
        let (mut files, mut notes) = (SourceFiles::new(options.source_folders), Vec::new());
        let recorded = modified(&profile.origin.path);
        let of_holders = samples.holders.keys().map(|holder| Some(holder.image));
        let images = of_holders.chain(samples.lines.values().map(|(image, _)| *image)).unique();
        let made: HashMap<_, _> =
            images.map(|image| (image, made_before(code, image, recorded))).collect();

        let by_heat = samples.holders.iter().sorted_by_key(|(_, samples)| heat(&samples.all));
        let mut listings = Vec::new();
        for holder in by_heat.take(MAX_LISTINGS) {
            match Listing::new(function, holder, code, options.syntax) {
                Ok(mut listing) => {
                    let made = made[&Some(holder.0.image)];
                    for instruction in &mut listing.instructions {
                        let at = instruction.file.as_deref().map(Into::into).zip(instruction.line);
                        instruction.source = at
                            .and_then(|(file, line)| files.text(&SourceLine { file, line }, made));
                    }
                    listings.push(listing);
                }
                Err(why) => notes.push(format!(
                    "The instructions in {} are not shown, since {why}.",
                    holder.0.image_name
                )),
            }
        }
        if let more @ 1.. = samples.holders.len().saturating_sub(MAX_LISTINGS) {
            notes.push(format!(
                "It is also inlined into {}.",
                counted(more as u64, "colder function")
            ));
        }
        let line = |(source, (image, sampled)): (Option<&SourceLine>, _)| Line {
            file: source.map(|source| source.file.to_string()),
            line: source.map(|source| source.line),
            source: source.and_then(|source| files.text(source, made[&image])),
            sampled,
        };
        let has_lines = samples.lines.keys().any(Option::is_some);
        let lines = samples.lines.into_iter().filter(|_| has_lines).map(line);
        let lines = lines.sorted_by_key(|line| heat(&line.sampled)).collect_vec();
        ensure!(
            !lines.is_empty() || !listings.is_empty(),
            "{} has neither known lines nor known instructions. {}",
            function.name,
            notes.iter().chain(&profile.notes).join(" ")
        );
        if lines.is_empty() {
            notes.push(
                "No line is known. Build with -g, or name the file with its DWARF with --image."
                    .into(),
            );
        }
        notes.extend(files.notes());
        notes.extend(profile.notes.iter().cloned());
        Ok(Self {
            version: VERSION,
            function: &function.name,
            event: profile.event_name(options.event),
            unit: event.unit,
            event_total: event.total,
            sampled: samples.all,
            lines,
            listings,
            notes: notes.into_iter().unique().collect(),
        })
    }
}

fn modified(path: &std::path::Path) -> Option<SystemTime> {
    fs::metadata(path).ok()?.modified().ok()
}

/// The earliest time by which the code is known to have existed.
fn made_before(
    code: &RecordedCode,
    image: Option<ImageId>,
    recorded: Option<SystemTime>,
) -> Option<SystemTime> {
    recorded.into_iter().chain(image.and_then(|image| code.built(image))).min()
}
