//! `report`, `diff` and `repair` on bad files, with little memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use e2e::{Lab, printed};

use super::fixtures::releases;

/// The header's fields with the length of the attributes, and the place and length of the records.
const ATTRS_LEN: usize = 32;
const DATA_AT: usize = 40;
const DATA_LEN: usize = 48;
const FEATURES: usize = 72;

fn field(file: &[u8], at: usize) -> usize {
    usize::from_le_bytes(*file[at..].first_chunk().unwrap())
}

fn with_field(file: &[u8], at: usize, value: u64) -> Vec<u8> {
    [&file[..at], &value.to_le_bytes(), &file[at + 8..]].concat()
}

/// A lab with `good`, a recording, and `pack`.
fn lab() -> (Lab, Vec<u8>) {
    let lab = Lab::new();
    fs::copy(releases()[0].join("recording.data"), lab.path("good")).unwrap();
    fs::copy(releases()[0].join("pack.tar.gz"), lab.path("pack")).unwrap();
    let good = fs::read(lab.path("good")).unwrap();
    (lab, good)
}

/// The status and the output of `report`, `diff` and `repair`, in 200 MB and 5 s of CPU time each.
fn outcomes(lab: &Lab, file: &str) -> [(u8, String); 3] {
    lab.here(&format!(
        "
        ulimit -v 200000 -t 5
        run() {{ local status=0; sgxprof \"$@\" >$1.log 2>&1 || status=$?; echo status $status >>$1.log; }}
        run report {file}
        run diff good {file}
        run repair {file} -o {file}.new
        "
    ));
    ["report", "diff", "repair"].map(|command| {
        let text = lab.read(&format!("{command}.log"));
        let status = printed(&text, "status");
        assert!(
            status == 0 || (status == 1 && text.starts_with("sgxprof: ")),
            "{command} {file}:\n{text}"
        );
        assert!(command != "repair" || lab.path(format!("{file}.new")).exists() == (status == 0));
        (status, text)
    })
}

/// `report` and `diff` must give the first status and words, and `repair` the second.
#[track_caller]
fn expect(lab: &Lab, file: &str, reading: (u8, &str), repairing: (u8, &str)) {
    for ((status, text), expected) in
        outcomes(lab, file).into_iter().zip([reading, reading, repairing])
    {
        assert!(
            status == expected.0 && text.contains(expected.1),
            "{file}: not {expected:?}:\n{text}"
        );
    }
}

#[test]
fn each_bad_file_gives_a_result_or_its_cause() {
    let (lab, good) = lab();
    let (start, len) = (field(&good, DATA_AT), field(&good, DATA_LEN));
    let mut holed = good.clone();
    holed[start + len / 2..][..4096].fill(0);
    let pack = fs::read(lab.path("pack")).unwrap();
    for (name, bytes) in [
        ("empty", &[][..]),
        ("short", &good[..50]),
        ("header", &good[..300]),
        ("zeros", &[0; 5000]),
        ("text", &[b'a'; 5000]),
        ("piped", &with_field(&good, 8, 16)),
        ("cycles", &with_field(&good, field(&good, 24), 128 << 32)),
        ("cut", &good[..start + len / 2]),
        ("ending", &good[..start + len + 40]),
        ("holed", &holed),
        ("lagging", &with_field(&good, DATA_LEN, 8)),
        ("overshooting", &with_field(&good, DATA_LEN, 1 << 50)),
        ("half-pack", &pack[..pack.len() / 2]),
        ("flipped-pack", &with_field(&pack, pack.len() - 8, 1)),
    ] {
        fs::write(lab.path(name), bytes).unwrap();
    }
    lab.here("mkfifo fifo; mkdir folder");
    for (file, cause) in [
        ("absent", "no such file"),
        ("fifo", "not a regular file"),
        ("folder", "not a regular file"),
        ("empty", "it is empty"),
        ("short", "too short"),
        ("header", "cut short"),
        ("zeros", "all zeros"),
        ("text", "not a perf.data"),
        ("piped", "pipe format"),
        ("cycles", "neither sgxprof nor Gramine"),
    ] {
        expect(&lab, file, (1, cause), (1, cause));
    }
    for file in ["half-pack", "flipped-pack"] {
        expect(&lab, file, (1, "no whole pack"), (1, "compressed"));
    }
    for (file, note, of_repair) in [
        ("cut", "cut short at byte", "no totals"),
        ("ending", "end is cut", "no totals"),
        ("holed", "damaged at byte", "Left out"),
        ("lagging", "samples may be missing", "Wrote"),
        ("overshooting", "damaged at byte", "Wrote"),
    ] {
        expect(&lab, file, (0, note), (0, of_repair));
        let repaired = format!("{file}.new");
        assert_eq!(
            lab.profile(&repaired).at_least(20).samples.len(),
            super::reported(&lab, &repaired)
        );
    }
    for file in ["lagging.new", "overshooting.new"] {
        assert_eq!(
            crate::report::json(&lab, file)["events"],
            crate::report::json(&lab, "good")["events"]
        );
    }
}

#[test]
fn repair_replaces_no_file() {
    let (lab, _) = lab();
    lab.here(
        "
        head -c 30000 good >cut
        for name in cut.old cut.orig taken; do echo $name >$name; done
        cp cut taken.part
        ln -s cut link
        for refused in 'cut -o taken' 'cut -o cut' 'cut -o link' taken.part link; do
            if sgxprof repair $refused; then exit 1; fi
        done
        sgxprof repair absent cut || test $? = 1
        cmp cut.2.orig taken.part
        sgxprof repair cut 2>again
        cat cut.old cut.orig taken >kept
        ",
    );
    assert_eq!(lab.read("kept"), "cut.old\ncut.orig\ntaken\n");
    super::expect_text(&lab, "again", &["needs no repair"]);
}

/// An unfinished file with the events of `good`. Each record is a type and words.
fn with_records(good: &[u8], records: impl Iterator<Item = (u64, Vec<u64>)>) -> Vec<u8> {
    let start = field(good, DATA_AT);
    let mut file = with_field(&good[..start + 8], FEATURES, 0);
    for (kind, words) in records {
        file.extend((kind | (words.len() as u64 + 1) << 51).to_le_bytes());
        file.extend(words.into_iter().flat_map(u64::to_le_bytes));
    }
    with_field(&file, DATA_LEN, (file.len() - start) as u64)
}

/// A tick whose frames are two markers, in the order of the bits of `pattern`.
fn tick(depth: u64, pattern: u64) -> (u64, Vec<u64>) {
    let frames = (0..depth).rev().map(|at| 0x7fff_ffff_f108 + 16 * (pattern >> (at % 64) & 1));
    (9, [1, 0, 7, 1, 0, 1000, depth].into_iter().chain(frames).collect())
}

#[test]
fn what_is_above_a_limit_is_refused_quickly_in_little_memory() {
    let (lab, good) = lab();
    let with_id: u64 = 10 | 1 << 46;
    let image = |id: u64| (with_id, vec![7, 4096, 4096, 0, 20 | id << 32, 0, 0, 0, b'/'.into()]);
    fs::write(lab.path("images"), with_records(&good, (0..=100_000).map(image))).unwrap();
    expect(&lab, "images", (1, "over 100000 images"), (1, "over 100000 images"));

    // Each is a terabyte of holes.
    let sparse = |name, start: &[u8], end: &[u8]| {
        let file = File::create(lab.path(name)).unwrap();
        file.write_all_at(start, 0).and_then(|()| file.write_all_at(end, 1 << 40)).unwrap();
    };
    sparse("events", &with_field(&good, ATTRS_LEN, 1 << 39), &[0]);
    expect(&lab, "events", (1, "header is damaged"), (1, "header is damaged"));
    sparse("totals", &good, &[&(1_u64 << 39).to_le_bytes(), &b"SGXTOTAL"[..]].concat());
    expect(&lab, "totals", (0, "limit of 128 MiB"), (0, "no totals"));
    sparse(
        "records",
        &with_field(&with_records(&good, [tick(1, 0)].into_iter()), DATA_LEN, 1 << 39),
        &[0],
    );
    expect(&lab, "records", (0, "damaged at byte"), (0, "Left out"));

    fs::write(lab.path("deep"), with_records(&good, (0..4).map(|it| tick(8180, it)))).unwrap();
    lab.here(
        "
        ulimit -v 200000 -t 5
        for format in table json folded svg html pprof; do sgxprof report deep --format $format >out; done
        sgxprof diff good deep --format svg >out
        ",
    );
    fs::write(lab.path("stacks"), with_records(&good, (0..500).map(|it| tick(8000, it)))).unwrap();
    lab.here("ulimit -v 60000; sgxprof report stacks 2>said || echo status $? >>said");
    super::expect_text(&lab, "said", &["out of memory", "status 1"]);
}
