//! pprof's format: a gzipped protocol buffer.

mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;
use sgxprof_core::event::Event;
use sgxprof_core::ids::nanos;
use sgxprof_core::place::Place;
use sgxprof_core::text::printable;

use self::message::{
    ProtoFunction, ProtoLabel, ProtoLine, ProtoLocation, ProtoMapping, ProtoProfile, ProtoSample,
    StringIndex, ValueType,
};
use super::{Interner, caveats};
use crate::model::{Cell, EventProfile, FrameId, FunctionId, Profile, Unit};

/// `profile` must be split by thread.
pub fn pprof(profile: &Profile, event: Event, out: &mut dyn Write) -> io::Result<()> {
    let EventProfile { cells, unit, total, .. } = &profile.events[&event];
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let mut tables = ProtoTables::new(profile);
    // Messages that follow each other read as one, so no more than a sample is held at a time.
    for cell in cells {
        let part = ProtoProfile { sample: vec![tables.sample(cell)], ..Default::default() };
        out.write_all(&part.encode_to_vec())?;
    }
    let unit = match unit {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Count => "count",
        Unit::Bytes => "bytes",
    };
    let types = [("samples", "count"), (profile.event_name(event), unit)]
        .map(|(kind, unit)| ValueType { kind: tables.text(kind), unit: tables.text(unit) });
    let rest = ProtoProfile {
        sample_type: types.into(),
        duration_nanos: profile.duration.map_or(0, |duration| signed(nanos(duration))),
        period_type: Some(types[1]),
        period: signed(total.value / total.samples.max(1)),
        comment: caveats(profile, event).iter().map(|note| tables.text(note)).collect(),
        string_table: tables.texts.iter().map(|text| printable(text)).collect(),
        ..tables.message
    };
    out.write_all(&rest.encode_to_vec())?;
    out.into_inner()?.finish().map(drop)
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// The strings, mappings, functions and locations that samples refer to, each kept once.
struct ProtoTables<'a> {
    profile: &'a Profile,
    message: ProtoProfile,
    texts: Interner<String>,
    mappings: BTreeMap<(Place, &'a str), u64>,
    functions: FxHashMap<(FunctionId, StringIndex), u64>,
    locations: FxHashMap<Vec<FrameId>, u64>,
}

impl<'a> ProtoTables<'a> {
    fn new(profile: &'a Profile) -> Self {
        let (message, texts, mappings, functions, locations) = Default::default();
        let mut tables = Self { profile, message, texts, mappings, functions, locations };
        tables.text("");
        // pprof takes the first for the program, so the enclave's files lead and markers follow.
        let functions = profile.stacks.functions().iter();
        let files =
            functions.map(|function| (function.is_marker, function.place, &*function.image));
        for (id, (is_marker, place, image)) in (1..).zip(BTreeSet::from_iter(files)) {
            let filename = tables.text(if is_marker { "[sgxprof]" } else { image });
            tables.mappings.insert((place, image), id);
            // The flags keep pprof from looking for the file.
            tables.message.mapping.push(ProtoMapping {
                id,
                filename,
                has_functions: true,
                has_filenames: true,
                has_line_numbers: true,
                has_inline_frames: true,
            });
        }
        tables
    }

    fn text(&mut self, text: &str) -> StringIndex {
        let known = self.texts.get_index_of(text);
        known.unwrap_or_else(|| self.texts.insert_full(text.into()).0) as StringIndex
    }

    fn sample(&mut self, cell: &Cell) -> ProtoSample {
        let Profile { stacks, threads, .. } = self.profile;
        let frames = Vec::from_iter(stacks.shown(cell.stack).map(|shown| shown.id));
        let groups = frames.split_inclusive(|frame| !stacks[*frame].is_inlined);
        let location_id = groups.map(|group| self.location(group)).collect();
        let mut tags = Vec::new();
        if let Some(thread) = threads.get(cell.thread.0 as usize) {
            tags.extend([("pid", thread.pid.to_string()), ("tid", thread.tid.to_string())]);
            tags.push(("thread", thread.name.clone()));
            tags.extend(thread.host.clone().map(|host| ("host", host)));
            tags.extend(thread.label.clone().map(|label| ("label", label)));
        }
        tags.extend(stacks.leaf(cell.stack).map(|leaf| ("place", leaf.place.name().into())));
        let tag =
            |(key, text): (_, String)| ProtoLabel { key: self.text(key), text: self.text(&text) };
        let value = vec![signed(cell.weight.samples), signed(cell.weight.value)];
        ProtoSample { location_id, value, label: tags.into_iter().map(tag).collect() }
    }

    /// `frames` are those that were inlined, and then the one that holds them.
    fn location(&mut self, frames: &[FrameId]) -> u64 {
        if let Some(known) = self.locations.get(frames) {
            return *known;
        }
        let (id, stacks) = (self.locations.len() as u64 + 1, &self.profile.stacks);
        let holder = &stacks[stacks[frames[frames.len() - 1]].function];
        let mapping_id = self.mappings[&(holder.place, &*holder.image)];
        let line = frames.iter().map(|frame| self.line(*frame)).collect();
        self.message.location.push(ProtoLocation { id, mapping_id, line });
        self.locations.insert(frames.into(), id);
        id
    }

    fn line(&mut self, frame: FrameId) -> ProtoLine {
        let stacks = &self.profile.stacks;
        let (function, source) = (stacks[frame].function, stacks[frame].source.as_ref());
        let name = self.text(&stacks[function].name);
        let of_function =
            stacks[function].identity.file.as_ref().filter(|_| stacks[function].is_application);
        let file = source.map(|source| &source.file).or(of_function);
        let filename = self.text(file.map_or("", |file| file));
        let function_id = *self.functions.entry((function, filename)).or_insert_with(|| {
            let id = self.message.function.len() as u64 + 1;
            self.message.function.push(ProtoFunction { id, name, filename });
            id
        });
        ProtoLine { function_id, line: source.map_or(0, |source| source.line.into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::model::{Frame, SourceLine, StackId};

    fn written(profile: &Profile, event: Event) -> ProtoProfile {
        let (mut packed, mut bytes) = (Vec::new(), Vec::new());
        pprof(profile, event, &mut packed).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        ProtoProfile::decode(&bytes[..]).unwrap()
    }

    #[test]
    fn inlined_frames_share_the_location_of_their_holder() {
        let mut profile = Profile::example(Event::Cpu, &[(&["main", "e:outer", "e:inner"], 3)]);
        let stack = (0..3).fold(StackId::default(), |callers, n| {
            let source = Some(SourceLine { file: "a.c".into(), line: 10 + n });
            let frame = Frame { function: FunctionId(n), source, is_inlined: n == 2 };
            let frame = profile.stacks.frame(frame);
            profile.stacks.push(callers, frame)
        });
        profile.events.get_mut(&Event::Cpu).unwrap().cells[0].stack = stack;
        let decoded = written(&profile, Event::Cpu);
        let text = |index: StringIndex| &decoded.string_table[index as usize];
        let line = |line: &ProtoLine| {
            let function = &decoded.function[line.function_id as usize - 1];
            format!("{} {}:{}", text(function.name), text(function.filename), line.line)
        };
        let location = |id: &u64| {
            let location = &decoded.location[*id as usize - 1];
            let file = text(decoded.mapping[location.mapping_id as usize - 1].filename);
            format!("{file}: {}", Vec::from_iter(location.line.iter().map(line)).join(", "))
        };
        let found = Vec::from_iter(decoded.sample[0].location_id.iter().map(location));
        assert_eq!(found, ["enclave.so: inner a.c:12, outer a.c:11", "app: main a.c:10"]);
        assert_eq!(
            (&decoded.sample[0].value[..], decoded.duration_nanos),
            (&[3, 3_000_000][..], 1_000_000_000)
        );
    }

    #[test]
    fn exits_are_counts_and_samples_carry_their_thread_and_label() {
        let mut profile = Profile::example(Event::Aex, &[(&["e:f"], 1)]);
        profile.threads[0].label = Some("tenant".into());
        let decoded = written(&profile, Event::Aex);
        let pair = |a: StringIndex, b: StringIndex| {
            [a, b].map(|at| &*decoded.string_table[at as usize]).join("=")
        };
        assert_eq!(pair(decoded.sample_type[1].kind, decoded.sample_type[1].unit), "aex=count");
        let tags =
            Vec::from_iter(decoded.sample[0].label.iter().map(|label| pair(label.key, label.text)));
        assert_eq!(tags, ["pid=7", "tid=7", "thread=app", "label=tenant", "place=enclave"]);
    }
}
