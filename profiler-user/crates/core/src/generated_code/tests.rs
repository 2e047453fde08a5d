use std::time::Duration;

use super::*;

fn between(absent_at: u64, present_at: u64) -> Reading {
    Reading { absent_at: Time(absent_at), present_at: Time(present_at), clock: Clock::default() }
}

/// Each piece is a file's number, its next bytes, and when they were read.
fn names_of(pieces: &[(u16, &[u8], Reading)]) -> CodeNames {
    let (mut readers, mut entries) = ([0, 1].map(NamesReader::new), Vec::new());
    for (file, bytes, reading) in pieces {
        readers[usize::from(*file)].read(bytes, *reading, &mut entries);
    }
    let mut names = CodeNames::default();
    for entry in &entries {
        names.add(entry);
    }
    names
}

fn shown(names: &CodeNames, at: u64, time: u64) -> String {
    let Some(frame) = names.frame_at(Addr(at), Time(time)..=Time(time), false) else {
        return "?".into();
    };
    let source = frame.function.file.as_ref().zip(frame.line);
    let source = source.map_or(String::new(), |(file, line)| format!("|{file}|{line}"));
    let owner = if frame.function.is_application { "" } else { "|runtime" };
    format!("{}{source}{owner}", frame.function.name)
}

fn record(kind: u32, time: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
    let len = 16 + 8 * words.len() + rest.len();
    let head = [u64::from(kind) | (len as u64) << 32, time];
    head.iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(rest.to_vec()).collect()
}

fn load(time: u64, start: u64, index: u64, name: &str) -> Vec<u8> {
    record(0, time, &[0, start, start, 0x20, index], &[name.as_bytes(), &[0; 9000]].concat())
}

fn debug_info(start: u64, rows: &[(u64, u64, &[u8])]) -> Vec<u8> {
    let row = |(at, line, file): &(u64, u64, &[u8])| {
        [&at.to_le_bytes(), &line.to_le_bytes(), *file, b"\0"].concat()
    };
    record(2, 1, &[start, rows.len() as u64], &Vec::from_iter(rows.iter().flat_map(row)))
}

fn dump(records: &[Vec<u8>]) -> Vec<u8> {
    [&b"DTiJ\x01\0\0\0\x28"[..], &[0; 31], &records.concat()].concat()
}

#[test]
fn a_line_is_read_as_each_runtime_and_editor_writes_it() {
    for (line, expected) in [
        ("100 10 JS:*fib /my app/f.js:3:14\n", "JS:*fib|/my app/f.js|3"),
        ("0x100 0x10 JS:^get size node:internal/util:9:1\n", "JS:^get size|node:internal/util|9"),
        ("100 10 JS:~ file:///a.mjs:1:1\n", "JS:~|file:///a.mjs|1"),
        ("\u{feff}0000100\t10  void A.b(int, long) \r\n", "void A.b(int, long)"),
        ("\n \nnonsense\n100 10 Builtin:Call\n", "Builtin:Call|runtime"),
        ("100 10 wasm[0]::function[1]::a:1:2\n", "wasm[0]::function[1]::a:1:2"),
        ("100 10 old Mac\r200 10 next\r", "old Mac"),
        ("100 10 not yet complete", "?"),
        ("100 f too short\n100 0 empty\n100 ffffffffffffffff wild\n100 10 \n", "?"),
    ] {
        let names = names_of(&[(0, line.as_bytes(), between(0, 9))]);
        assert_eq!(shown(&names, 0x10f, 5), expected, "{line}");
    }
}

#[test]
fn a_last_line_counts_unless_it_ends_where_a_buffer_might() {
    for (len, count) in [(4095, 1), (4096, 0)] {
        let (mut reader, mut entries) = (NamesReader::new(0), Vec::new());
        reader.read(format!("{:>len$}", "100 10 name").as_bytes(), between(0, 9), &mut entries);
        reader.finish(between(0, 9), &mut entries);
        assert_eq!(entries.len(), count);
    }
}

#[test]
fn a_reused_address_has_a_name_only_while_there_is_no_doubt() {
    let at_times = |first: &str, second: &str| {
        let [first, second] = [format!("100 10 {first}\n"), format!("f0 2000 {second}\n")];
        let names = names_of(&[
            (0, first.as_bytes(), between(10, 20)),
            (0, second.as_bytes(), between(40, 50)),
        ]);
        [5, 15, 30, 45, 50].map(|time| shown(&names, 0x108, time))
    };
    assert_eq!(at_times("old", "new"), ["?", "?", "?", "?", "new"]);
    assert_eq!(at_times("same", "same"), ["same"; 5]);
    assert_eq!(at_times("JS:a", "JS:b"), ["?", "JS:a", "JS:a", "?", "JS:b"]);
}

fn example_dump() -> Vec<u8> {
    dump(&[
        debug_info(0x100, &[(0x100, 7, b"a.x"), (0x108, 9, b"\xff"), (0x110, 2, b"inlined.x")]),
        load(10, 0x100, 1, "old"),
        record(4, 11, &[], &[0; 50]),
        record(1, 20, &[0, 0, 0x100, 0x200, 0x20, 1], &[]),
        debug_info(0x100, &[(0x148, 6, b"/b.js")]),
        load(30, 0x100, 2, "JS:*new /b.js:5:1"),
    ])
}

#[test]
fn a_jitdump_in_any_pieces_tells_reused_and_moved_code_apart_and_has_lines() {
    let bytes = example_dump();
    for len in [1, 7, 4096, bytes.len()] {
        let pieces = Vec::from_iter(bytes.chunks(len).map(|piece| (0, piece, between(90, 99))));
        let names = names_of(&pieces);
        let places = [(0x100, 9), (0x107, 10), (0x108, 19), (0x110, 19), (0x208, 20)];
        let old = ["?", "old|a.x|7", "old|a.x|9", "old|a.x|7", "old|a.x|9"];
        assert_eq!(places.map(|(at, time)| shown(&names, at, time)), old);
        let new = ["JS:*new|/b.js|5", "JS:*new|/b.js|6"];
        assert_eq!([0x107, 0x108].map(|at| shown(&names, at, 30)), new);
    }
}

#[test]
fn the_time_of_day_is_converted_and_an_impossible_time_is_ignored() {
    const SECOND: u64 = 1_000_000_000;
    let lead = 1_800_000_000 * SECOND;
    let clock = Clock { born: Time(5 * SECOND), wall_clock_lead: Some(Duration::from_nanos(lead)) };
    for (offset, expected) in [(lead, ["a", "?", "b"]), (1000 * SECOND, ["?"; 3])] {
        let loads =
            [(6, "a"), (8, "b")].map(|(at, name)| load(offset + at * SECOND, 0x100, at, name));
        let names = names_of(&[(0, &dump(&loads), Reading { clock, ..between(0, 10 * SECOND) })]);
        assert_eq!([7, 8, 9].map(|second| shown(&names, 0x100, second * SECOND)), expected);
    }
}

#[test]
fn a_file_in_doubt_leaves_the_name_to_another_and_two_that_differ_give_none() {
    let bytes = dump(&[load(10, 0x100, 1, "a"), load(20, 0x100, 2, "b")]);
    let map = b"100 20 a\n100 20 b\n100 20 c\n";
    let names = names_of(&[(0, &bytes, between(0, 40)), (1, map, between(0, 40))]);
    assert_eq!([15, 25, 45].map(|time| shown(&names, 0x100, time)), ["a", "b", "?"]);
}

#[test]
fn nothing_holds_after_damage() {
    let bytes = dump(&[load(10, 0x100, 1, "a")]);
    let names = names_of(&[(0, &bytes, between(0, 20)), (0, &[0; 16], between(30, 40))]);
    assert_eq!([25, 35, 45].map(|time| shown(&names, 0x100, time)), ["a", "?", "?"]);
}

#[test]
fn damaged_files_give_entries_or_none() {
    let mut random = fastrand::Rng::with_seed(5);
    let map = b"100 20 JS:*a /b.js:1:2\n200 20 b\n".to_vec();
    let mut named = 0;
    for whole in [example_dump(), map].iter().cycle().take(2000) {
        let mut bytes = whole.clone();
        for _ in 0..3 {
            bytes[random.usize(..whole.len().min(250))] = random.u8(..);
        }
        let (first, second) = bytes.split_at(random.usize(..bytes.len()));
        let names = names_of(&[(0, first, between(0, 50)), (0, second, between(50, 99))]);
        named += usize::from(shown(&names, 0x108, 99) != "?");
    }
    assert!((100..2000).contains(&named), "{named}");
}

#[test]
fn the_option_takes_a_file_with_or_without_a_process() {
    let parsed = |text: &str| text.parse().map(|GivenMap { pid, path }| (pid, path)).ok();
    assert_eq!(parsed("12=a=b"), Some((Some(Pid(12)), "a=b".into())));
    assert_eq!(parsed("./12=a"), Some((None, "./12=a".into())));
    assert_eq!((parsed("12="), parsed("")), (None, None));
    let pids = ["/tmp/perf-7.map", "jit-8.dump", "perf-7.map.old"];
    assert_eq!(pids.map(|path| pid_in_name(path.as_ref())), [Some(Pid(7)), Some(Pid(8)), None]);
}
