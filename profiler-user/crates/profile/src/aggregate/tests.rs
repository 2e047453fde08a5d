//! The names and sums of samples that are made up here.

use std::fs::File;
use std::time::Duration;

use sgxprof_core::addr::{Addr, Bias, ElfAddr};
use sgxprof_core::cause::Cause;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::{Image, MappedImage};
use sgxprof_core::interpreted::InterpretedFrame;
use sgxprof_core::label::LabelValue;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::runtime::assemble;
use sgxprof_core::sample::{Code, CodeLocation, Frame, Program, Sample, SampledEnclave, Trigger};
use sgxprof_os::kernel::KernelSymbols;

use super::*;
use crate::perf_data::example::tick;

/// The image's functions lie `base` above their addresses in the file.
fn code(name: &str, mut image: Image, base: u64) -> Code {
    image.name = name.into();
    let image = MappedImage::new(image.into(), Bias::between(ElfAddr(0), Addr(base)));
    let range = Addr(base)..Addr(base + 0x10_0000);
    Code { range, location: CodeLocation::File, image: Some(image), since: Default::default() }
}

fn frame<'a>(code: &'a Code, symbol: &str) -> Frame<'a> {
    let mapped = code.image.as_ref().unwrap();
    let at = mapped.bias().apply(mapped.image.symbol(symbol).unwrap().start);
    Frame::Native { at, code: Some(code) }
}

/// The name, image and own value of each function.
fn ranked(sums: &FunctionSums, kernel: &str) -> Vec<String> {
    let all = FunctionSums::ranked([sums], |()| true, &KernelSymbols(kernel.into()));
    let line = |FunctionWeight { function, weight, .. }| {
        let (own, total) = (weight.own.value, weight.total.value);
        format!("{} in {}: {own} of {total}", function.name, function.image)
    };
    all.into_iter().map(line).collect()
}

fn of_leaves(leaves: &[(Frame, u64)]) -> Vec<String> {
    let (mut sums, program) = (FunctionSums::with_limit(100), Program::default());
    for (leaf, period) in leaves {
        sums.add_leaf((), &tick(&program, &[*leaf]), Weight::of_sample(*period));
    }
    ranked(&sums, "")
}

#[test]
fn overloads_are_apart_and_a_cold_part_is_with_its_function() {
    let app =
        code("/app", assemble("at _Z1fi; ret; at _Z1fl; ret; place _Z1fl.cold; ret", true), 0);
    let leaves = [("_Z1fi", 6), ("_Z1fl", 3), ("_Z1fl.cold", 1)];
    let leaves = leaves.map(|(symbol, period)| (frame(&app, symbol), period));
    assert_eq!(of_leaves(&leaves), ["f(int) in app: 6 of 6", "f(long) in app: 4 of 4"]);
}

#[test]
fn a_name_in_two_images_is_two_functions_and_in_two_copies_of_one_image_it_is_one() {
    let images = [("/a.so", 0), ("/b.so", 1 << 20), ("/b.so", 2 << 20)];
    let images = images.map(|(name, base)| code(name, assemble("at f; ret", true), base));
    let leaves = images.each_ref().map(|code| (frame(code, "f"), 1));
    assert_eq!(of_leaves(&leaves), ["f in b.so: 2 of 2", "f in a.so: 1 of 1"]);
}

#[test]
fn functions_without_symbols_are_called_by_their_offsets() {
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    let mut image =
        Image::load("".into(), sgxprof_os::image_file::content(file), |_| None).unwrap();
    image.symbols = Default::default();
    let eh_frame = &image.rules.eh_frame;
    let long = |start: &ElfAddr| eh_frame.function_at(*start).unwrap().contains(&start.plus(1));
    let starts = Vec::from_iter(eh_frame.function_starts().filter(long).take(2));
    let stripped = code("/lib/libz.so.1", image, 0);
    let at = |start: ElfAddr| Frame::Native { at: Addr(start.0), code: Some(&stripped) };
    let leaves =
        [(at(starts[0]), 4), (at(starts[0].plus(1)), 4), (at(starts[1]), 2), (at(ElfAddr(0)), 1)];
    let expected = [
        format!("libz.so.1+{:#x} in libz.so.1: 8 of 8", starts[0].0),
        format!("libz.so.1+{:#x} in libz.so.1: 2 of 2", starts[1].0),
        "[unknown] in libz.so.1: 1 of 1".into(),
    ];
    assert_eq!(of_leaves(&leaves), expected);
}

#[test]
fn generated_code_is_jit_in_an_enclave_and_on_the_host() {
    let without_image =
        |location| Code { location, image: None, ..code("", assemble("ret", true), 0) };
    let codes =
        [CodeLocation::Enclave, CodeLocation::Anonymous, CodeLocation::File].map(without_image);
    let leaves = codes.each_ref().map(|code| (Frame::Native { at: Addr(1), code: Some(code) }, 1));
    assert_eq!(of_leaves(&leaves), ["[jit] in : 2 of 2", "[unknown] in : 1 of 1"]);
}

#[test]
fn interpreted_namesakes_are_told_apart_by_their_files() {
    let frames = [("a.py", 2), ("a.py", 3), ("b.py", 2)];
    let frames = frames.map(|(file, line)| InterpretedFrame::example("run", file, line));
    let leaves = frames.each_ref().map(|frame| (Frame::Interpreted(frame), 1));
    let expected = ["run (a.py) in [python]: 2 of 2", "run (b.py) in [python]: 1 of 1"];
    assert_eq!(of_leaves(&leaves), expected);

    let library = InterpretedFrame::example("run", "/usr/lib/python3.11/subprocess.py", 2);
    let expected = ["run in [python]: 1 of 1", "run (subprocess.py) in [python]: 1 of 1"];
    assert_eq!(of_leaves(&[leaves[0], (Frame::Interpreted(&library), 1)]), expected);
}

/// `hot` spends 6 of 10 in a stripped library, 1 in the kernel and 2 in its own line 4.
fn of_script(frames: ShownFrames) -> Vec<FunctionWeight> {
    let (mut sums, program) = (FunctionSums::with_limit(100).showing(frames), Program::default());
    let python = code("/bin/python", assemble("at eval; ret; at start; ret", true), 0);
    let zlib = code("/lib/libz.so", assemble("at deflate; ret", true), 1 << 20);
    let nameless = Frame::Native { at: Addr(0x1f_0000), code: Some(&zlib) };
    let lines = [3, 4].map(|line| InterpretedFrame::example("hot", "/srv/app.py", line));
    let [calls, computes] = lines.each_ref().map(Frame::Interpreted);
    let [eval, start] = ["eval", "start"].map(|symbol| frame(&python, symbol));
    for (frames, kernel_frames, samples) in [
        (&[nameless, frame(&zlib, "deflate"), calls, eval, start][..], &[][..], 60),
        (&[calls, eval, start], &[Addr(0x100)], 10),
        (&[computes, eval, start], &[], 20),
        (&[start], &[], 10),
    ] {
        let sample = Sample { kernel_frames, ..tick(&program, frames) };
        sums.add_stack((), &sample, Weight { samples, value: samples });
    }
    FunctionSums::ranked([&sums], |()| true, &KernelSymbols("100 T fault\n200 T _etext\n".into()))
}

#[test]
fn own_time_goes_to_the_script_unless_its_frames_are_left_out() {
    let rows = |frames| {
        let row = |sum: FunctionWeight| {
            let parts = NativePart::shown(&sum.parts, 100);
            let parts = parts.map(|part| format!(", {} {}", part.own.value, part.words()));
            let (name, own) = (&sum.function.name, sum.weight.own.value);
            (own > 0).then(|| format!("{own} {name} {}{}", sum.source(), String::from_iter(parts)))
        };
        Vec::from_iter(of_script(frames).into_iter().filter_map(row))
    };
    let hot = "90 hot app.py:3, 60 in libz.so, mostly deflate, 10 in [kernel], mostly fault";
    assert_eq!(rows(ShownFrames::Mixed), [hot, "10 start python"]);
    assert_eq!(rows(ShownFrames::App), ["90 hot app.py:3", "10 [native] "]);
    let deflate = "60 deflate libz.so, 60 in unnamed code of libz.so";
    let native = [deflate, "20 eval python", "10 start python", "10 fault [kernel]"];
    assert_eq!(rows(ShownFrames::Native), native);
}

#[test]
fn a_source_keeps_as_much_of_its_path_as_it_needs() {
    let files = ["/srv/app.py", "/lib/json/__init__.py", "node:internal/url", "Till.java"];
    let expected = ["app.py:7", "json/__init__.py:7", "node:internal/url:7", "Till.java:7"];
    assert_eq!(files.map(|file| source_words(file, Some(7))), expected);
}

#[test]
fn a_file_without_symbols_is_named_once() {
    let functions = of_script(ShownFrames::Mixed);
    let notes = MissingNames::of_ranked(&functions, ShownFrames::Mixed).notes(100, &[]);
    assert!(notes.len() == 1 && notes[0].contains(": 60% in libz.so. "), "{notes:?}");
    assert_eq!(MissingNames::of_ranked(&functions, ShownFrames::Mixed).notes(10_000, &[]), [""; 0]);
    let earlier = ["/lib/libz.so is gone".into()];
    assert_eq!(
        MissingNames::of_ranked(&functions, ShownFrames::Mixed).notes(100, &earlier),
        [""; 0]
    );
}

#[test]
fn kernel_addresses_are_named_at_the_end() {
    let (mut sums, program) = (FunctionSums::with_limit(100), Program::default());
    for at in [0x210, 0x100, 0x200] {
        let sample = Sample { kernel_frames: &[Addr(at)], ..tick(&program, &[]) };
        sums.add_leaf((), &sample, Weight::of_sample(1));
    }
    let expected = ["schedule in [kernel]: 2 of 2", "do_exit in [kernel]: 1 of 1"];
    assert_eq!(ranked(&sums, "100 T do_exit\n200 T schedule\n300 T _etext\n"), expected);
}

#[test]
fn a_recursion_counts_once_and_a_cut_is_no_function() {
    let (mut sums, program) = (FunctionSums::with_limit(100), Program::default());
    let frames = ["app.parse", "app.main"].map(|name| InterpretedFrame::example(name, "a.py", 2));
    let [leaf, caller] = frames.each_ref().map(Frame::Interpreted);
    let stack = [leaf, caller, caller, Frame::Marker(Marker::Cut)];
    sums.add_stack((), &tick(&program, &stack), Weight::of_sample(3));
    sums.add_stack((), &tick(&program, &[caller]), Weight::of_sample(1));
    let expected = ["app.parse in [python]: 3 of 3", "app.main in [python]: 1 of 4"];
    assert_eq!(ranked(&sums, ""), expected);
}

#[test]
fn a_heavy_function_that_comes_after_the_table_is_full_is_kept() {
    let (mut sums, program) = (FunctionSums::with_limit(100), Program::default());
    for turn in 0..20_000 {
        let name = if turn > 10_000 && turn % 4 == 0 { "late".into() } else { format!("f{turn}") };
        let frame = InterpretedFrame::example(&name, "a.py", 2);
        sums.add_leaf((), &tick(&program, &[Frame::Interpreted(&frame)]), Weight::of_sample(1));
    }
    let all = ranked(&sums, "");
    assert!(all.len() <= 100);
    assert_eq!(all[0], "late in [python]: 2499 of 2499");
}

#[test]
fn a_heavy_label_that_comes_late_among_a_great_many_keeps_its_share() {
    let (mut sums, program) = (LabelSums::new("id"), Program::default());
    let early = (0..150_000).map(|turn| turn % 15_000);
    let late = (0..250_000).map(|turn| if turn % 25 == 0 { u64::MAX } else { 1 << 20 | turn });
    for value in early.chain(late) {
        sums.add(&Sample { label: Some(Ok(LabelValue::Unsigned(value))), ..tick(&program, &[]) });
    }
    let labels = sums.finish();
    let first = &labels.values[0];
    assert_eq!(
        (first.value, labels.distinct, labels.samples),
        (LabelValue::Unsigned(!0), None, 400_000)
    );
    assert!((2.49..=2.5).contains(&first.percent), "{}", first.percent);
}

#[test]
fn places_share_the_time_and_not_the_samples() {
    let (mut totals, program) = (SampleTotals::default(), Program::default());
    let mut add = |place, seconds, flaw| {
        let trigger = Trigger::Tick { period: Duration::from_secs(seconds), is_transition: false };
        totals.add(&Sample { place, trigger, flaw, ..tick(&program, &[]) }, &[]);
    };
    for _ in 0..9 {
        add(Place::Enclave, 1, None);
    }
    add(Place::Kernel, 3, Some(Cause::REMAPPED));
    let shares =
        [Place::Enclave, Place::Host, Place::Kernel].map(|place| totals.ticks.share(place));
    assert_eq!((shares, totals.samples()), ([0.75, 0.0, 0.25], 10));
    assert_eq!(Vec::from_iter(totals.causes()), [Cause::REMAPPED]);
}

#[test]
fn a_busy_enclave_is_listed_however_many_came_before() {
    let mut totals = SampleTotals::default();
    let base = Some(Addr(0x1000));
    let enclave = Some(SampledEnclave { base, ssa_frame_size: Some(4096), is_simulated: false });
    for pid in (1..30_000).chain([77_777; 50]).chain(30_000..50_000) {
        let program = Program { pid: Pid(pid), ..Program::default() };
        totals.add(&Sample { enclave, ..tick(&program, &[]) }, &[]);
    }
    let listed = totals.enclaves();
    assert!(listed.len() <= 10_000 && listed.iter().any(|enclave| enclave.pid == Pid(77_777)));
}
