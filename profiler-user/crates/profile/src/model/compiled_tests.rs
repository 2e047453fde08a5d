//! Names and lines of programs that are compiled here, from samples at chosen addresses.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Cpu, Pid, Task, Tid, Time};
use sgxprof_core::image::Image;
use sgxprof_core::place::CallGraph;
use sgxprof_os::image_file;
use tempfile::TempDir;

use super::dwarf::Dwarf;
use super::*;
use crate::perf_data::example::machine;
use crate::perf_data::{Format, Map, NewSample, Stamp, Writer};

/// A program `app` in a folder of its own.
struct Program {
    folder: TempDir,
    image: Image,
}

impl Program {
    /// Each source is a path and a text. `script` builds the program, and may name `$CC`.
    fn build(sources: &[(&str, &str)], script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in sources {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&folder);
        shell.env("CC", "cc -O1 -fPIC -shared -nostdlib -Wl,--build-id -o app");
        assert!(shell.status().unwrap().success(), "{script}");
        let file = File::open(folder.path().join("app")).unwrap();
        Self {
            image: Image::load("app".into(), image_file::content(file), |_| None).unwrap(),
            folder,
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("app")
    }

    /// Every address of the functions whose names hold `part`.
    fn addresses(&self, part: &str) -> Vec<ElfAddr> {
        let symbols = &self.image.symbols;
        let ranges = symbols.iter().filter(|symbol| symbols.name(symbol).contains(part));
        ranges
            .flat_map(|symbol| symbol.range().start.0..symbol.range().end.0)
            .map(ElfAddr)
            .collect()
    }

    /// With one sample at each address of those functions.
    fn profile(&self, part: &str) -> Profile {
        let path = self.folder.path().join("perf.data");
        let (call_graph, events) = (CallGraph::None, EventSet::CPU);
        let format = Format { call_graph, frequency: 1, events, has_tick_notes: false };
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&path);
        let mut writer = Writer::new(file.unwrap(), format, &machine()).unwrap();
        let stamp = Stamp { task: Task { pid: Pid(7), tid: Tid(7) }, time: Time(1), cpu: Cpu(0) };
        let (code, loaded) = (self.image.headers.code().next().unwrap(), |at: ElfAddr| Addr(at.0));
        let map = Map {
            range: loaded(code.address)..loaded(code.addresses().end),
            offset: code.offset,
            path: &self.path(),
            build_id: self.image.build_id.as_ref(),
            is_code: true,
            in_enclave: false,
        };
        writer.map(stamp, &map);
        for at in self.addresses(part) {
            let (event, user) = (Event::Cpu, &[loaded(at)]);
            writer.sample(&NewSample {
                stamp,
                event,
                period: 1,
                notes: b"",
                kernel: &[],
                user,
                raw: None,
            });
        }
        writer.finish(&machine()).unwrap();
        let options = ReadOptions { image: vec![self.path()], ..ReadOptions::default() };
        Profile::read(&path, &options, Split::default()).unwrap()
    }
}

/// Sorted.
fn names(profile: &Profile) -> Vec<&str> {
    let mut names =
        Vec::from_iter(profile.stacks.functions().iter().map(|function| &*function.name));
    names.sort_unstable();
    names
}

const STATIC: &str = "static __attribute__((noipa)) int pick(int x) { return x * 3; }
    __attribute__((used)) static int (*keep)(int) = pick;";
const OVERLOADS: &str = "int pick(int x) { return x + 1; } int pick(char *x) { return *x; }
    int pick_one(long x) { return x + 2; }";
const NAMESAKES: [(&str, &str); 4] =
    [("a/u.c", STATIC), ("b/u.c", STATIC), ("v.c", STATIC), ("w.cpp", OVERLOADS)];

#[test]
fn overloads_and_static_functions_are_told_apart_by_what_the_file_has() {
    for (options, then, statics) in [
        ("-g", "", ["pick (a/u.c)", "pick (b/u.c)", "pick (v.c)"]),
        ("", "", ["pick (u.c #1)", "pick (u.c #2)", "pick (v.c)"]),
        ("", "strip -g app", ["pick (#1)", "pick (#2)", "pick (#3)"]),
    ] {
        let script = format!("$CC {options} a/u.c b/u.c v.c w.cpp; {then}");
        let profile = Program::build(&NAMESAKES, &script).profile("pick");
        assert_eq!(names(&profile), [statics, ["pick(char*)", "pick(int)", "pick_one"]].concat());
    }
}

#[test]
fn namesakes_are_paired_across_a_rebuild() {
    let old = Program::build(&NAMESAKES, "$CC -g a/u.c b/u.c v.c w.cpp").profile("pick");
    let moved = format!("\n\n{STATIC}");
    let sources = [("b/u.c", &*moved), ("w.cpp", "int pick(char *x) { return x[1]; }")];
    let new = Program::build(&sources, "$CC -g -O2 w.cpp b/u.c").profile("pick");
    let [old, new] = crate::diff::paired([&old, &new])
        .map(|names| std::collections::BTreeSet::from_iter(names.into_values()));
    assert_eq!(Vec::from_iter(&new), ["pick (b/u.c)", "pick(char*)"]);
    assert!(new.is_subset(&old) && old.len() == 6, "{old:?}");
}

#[test]
fn a_function_is_one_with_its_inlined_copies_and_apart_from_another_files() {
    let source = |caller| {
        format!(
            "static inline __attribute__((always_inline)) int step(volatile int *p) {{ return *p * *p; }}
            int {caller}(volatile int *p) {{ return step(p) + p[1]; }}
            __attribute__((used)) static int (*keep)(volatile int *) = step;"
        )
    };
    let (a, b) = (source("step_a"), source("step_b"));
    for options in ["-gdwarf-4", "-gdwarf-5 -gz", "-g -flto"] {
        let program =
            Program::build(&[("a.c", &a), ("b.c", &b)], &format!("$CC {options} a.c b.c"));
        let profile = program.profile("step_");
        assert_eq!(names(&profile), ["step (a.c)", "step (b.c)", "step_a", "step_b"], "{options}");
        assert!(options.contains("lto") || names(&program.profile("step")) == names(&profile));
    }
}

#[test]
fn inlined_lambdas_are_told_apart_by_their_lines() {
    let source = "void twice(volatile int *p) {
        [=]() __attribute__((always_inline)) { *p = *p * 3; }();
        [=]() __attribute__((always_inline)) { *p = *p + 7; }(); }";
    let profile = Program::build(&[("a.cpp", source)], "$CC -g a.cpp").profile("twice");
    let names = names(&profile);
    let lambdas = Vec::from_iter(names.iter().filter(|name| name.contains("operator()")));
    assert!(lambdas.len() == 2 && lambdas[0] != lambdas[1], "{names:?}");
}

/// `dead` is far longer than all that is kept, and `dead_too` begins over the code that is.
fn with_discarded_code() -> String {
    let calls = |count| "dead_step(p);\n".repeat(count);
    format!(
        "#define INLINE static inline __attribute__((always_inline)) void
        INLINE kept_step(volatile int *p) {{ p[0] += 1; }}
        __attribute__((section(\".text.kept\"), visibility(\"default\")))
        void kept(volatile int *p) {{ kept_step(p); p[1] = 0; }}
        INLINE dead_step(volatile int *p) {{ p[0] += 3; p[1] ^= 5; p[2] *= 7; }}
        void dead(volatile int *p) {{\n{}}}\nvoid dead_too(volatile int *p) {{\n{}}}",
        calls(20),
        calls(500)
    )
}

#[test]
fn discarded_code_lends_no_line_and_no_function() {
    let source = with_discarded_code();
    let sources =
        [("a.c", &*source), ("plain.c", "void kept_plain(volatile int *p) { *p = *p * 9; }")];
    // In the range lists of DWARF 4, -1 has a meaning of its own.
    let at_the_top = "lld -Wl,-z,dead-reloc-in-nonalloc=.debug_*=0xffffffffffffffff \
                      -Wl,-z,dead-reloc-in-nonalloc=.debug_ranges=0xfffffffffffffffe";
    let linkers = ["bfd", "gold", "lld", at_the_top];
    let is_installed = |linker: &&str| {
        let name = linker.split(' ').next().unwrap();
        name == "bfd" || Command::new(format!("ld.{name}")).arg("--version").output().is_ok()
    };
    for linker in linkers.into_iter().filter(is_installed) {
        for options in ["-gdwarf-4", "-gdwarf-5", "-gdwarf-5 -ffunction-sections"] {
            let script = format!(
                "set -f; cc -O1 -c plain.c; \
                 $CC {options} -fuse-ld={linker} -fvisibility=hidden -Wl,--gc-sections plain.o a.c"
            );
            let program = Program::build(&sources, &script);
            assert_eq!(program.addresses("dead"), [], "{script}");
            let profile = program.profile("kept");
            assert_eq!(names(&profile), ["kept", "kept_plain", "kept_step"], "{script}");
            for frame in profile.stacks.frames() {
                let expected = match &*profile.stacks[frame.function].name {
                    "kept" => Some(4),
                    "kept_step" => Some(2),
                    _ => None,
                };
                assert_eq!(frame.source.as_ref().map(|source| source.line), expected, "{script}");
            }
        }
    }
}

#[test]
fn a_file_that_is_overwritten_gives_nothing_more_and_one_that_is_deleted_gives_all() {
    let source = with_discarded_code();
    for (is_overwritten, change) in [(true, ": >app"), (true, "cp other app"), (false, "rm app")] {
        let script =
            "sed s/step/jump/g a.c >b.c; $CC -g b.c; mv app other; $CC -g a.c; touch -d @1 app";
        let program = Program::build(&[("a.c", &source)], script);
        let mut dwarf = Dwarf::read(&File::open(program.path()).unwrap(), None).unwrap().unwrap();
        let mut shell = Command::new("sh");
        assert!(
            shell.args(["-c", change]).current_dir(&program.folder).status().unwrap().success()
        );
        let scopes = dwarf.scopes(program.addresses("dead_too")[100], &[], None);
        let names =
            Vec::from_iter(scopes.iter().filter_map(|scope| scope.function.as_ref()?.name.clone()));
        let expected = if is_overwritten { &[][..] } else { &["dead_step", "dead_too"] };
        assert_eq!(names, expected, "{change}");
        assert_eq!(dwarf.has_changed(), is_overwritten);
    }
}

#[test]
fn damaged_dwarf_gives_scopes_or_none() {
    let source = with_discarded_code().replace(&"dead_step(p);\n".repeat(490), "");
    let program = Program::build(&[("a.c", &source)], "$CC -g a.c");
    let (whole, addresses) = (fs::read(program.path()).unwrap(), program.addresses(""));
    let sections = program.image.headers.sections(&whole).unwrap();
    let extents =
        [".debug_info", ".debug_abbrev", ".debug_line"].map(|name| sections.named(name).unwrap());
    let mut random = fastrand::Rng::with_seed(3);
    let with_names = (0..400).filter(|_| {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..4) {
            let extent = extents[random.usize(..extents.len())];
            let at = extent.offset.0 + random.u64(..extent.len);
            bytes[at as usize] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        fs::write(program.path(), bytes).unwrap();
        let Ok(Some(mut dwarf)) = Dwarf::read(&File::open(program.path()).unwrap(), None) else {
            return false;
        };
        let scopes = addresses.iter().step_by(29).flat_map(|at| dwarf.scopes(*at, &[], None));
        scopes.filter(|scope| scope.function.is_some()).count() > 0
    });
    assert!((100..400).contains(&with_names.count()));
}

/// In DWARF 4, GCC ends a list of ranges too soon if one is empty and at the start of its unit.
const TEMPLATES: &str = "void first() {} template <class F> static inline
    __attribute__((always_inline)) void each(volatile int *p, int n, F f) {
        for (int i = 0; i < n; i++) if (__builtin_expect(p[i] > 9, 0)) f(p + i); else p[i] = i; }
    struct Sum { int total; __attribute__((always_inline)) void add(int x) { total += x * x; } };
    int visit(volatile int *p, int n) {
        Sum sum{};
        each(p, n, [&](volatile int *q) __attribute__((always_inline)) { sum.add(*q); });
        return sum.total; }";

/// Each frame's function, file name and line.
fn frames(profile: &Profile) -> Vec<String> {
    let words = |frame: &super::Frame| {
        let source = frame.source.as_ref().map(|it| (it.file.rsplit('/').next(), it.line));
        format!("{} {source:?}", profile.stacks[frame.function].name)
    };
    profile.stacks.frames().iter().map(words).collect()
}

#[test]
fn split_and_compressed_dwarf_gives_the_same_frames_at_every_address() {
    let build = |options: &str| {
        let script = format!("cc -O2 -fPIC -c {options} u.c t.cpp; $CC u.o t.o {options}");
        frames(&Program::build(&[("u.c", STATIC), ("t.cpp", TEMPLATES)], &script).profile("visit"))
    };
    let plain = build("-g");
    assert!(plain.contains(&r#"Sum::add Some((Some("t.cpp"), 4))"#.into()), "{plain:#?}");
    for options in ["-gdwarf-4 -gsplit-dwarf", "-gdwarf-5 -gsplit-dwarf -gz"] {
        assert_eq!(build(options), plain, "{options}");
    }
}

#[test]
fn a_damaged_dwo_file_leaves_the_functions_own_name() {
    let script = "cc -O2 -fPIC -c -g -gsplit-dwarf t.cpp; $CC t.o";
    let program = Program::build(&[("t.cpp", TEMPLATES)], script);
    let path = program.folder.path().join("t.dwo");
    let (whole, mut random) = (fs::read(&path).unwrap(), fastrand::Rng::with_seed(6));
    let with_note = (0..150).filter(|_| {
        let mut bytes = whole.clone();
        (0..8).for_each(|_| bytes[random.usize(..whole.len())] = random.u8(..));
        fs::write(&path, bytes).unwrap();
        let profile = program.profile("visit");
        assert!(names(&profile).contains(&"visit"));
        profile.notes.concat().contains("t.dwo")
    });
    assert!((1..150).contains(&with_note.count()));
}
