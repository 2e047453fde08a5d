//! A made-up process of each version, read by both halves of the interpreter.

use std::num::NonZeroU32;
use std::time::Duration;

use super::functions::SETTLING_TIME;
use super::layout::{BYTES_DATA, LineFormat, MINOR_VERSIONS, NEXT_THREAD, TYPE_BASIC_SIZE};
use super::lines::LineTable;
use super::*;
use crate::addr::{Addr, Bias};
use crate::ids::{Tid, Time};
use crate::image::MappedImage;
use crate::image::example::{loaded_file, small_elf};
use crate::memory::fake::FakeMemory;
use crate::unwind::{NativeFrame, Pc};

const RUNTIME: Addr = Addr(0x10_0000);
const INTERPRETER: Addr = Addr(0x11_0000);
const CODE_TYPE: Addr = Addr(0x12_0000);
const EVALUATOR: Addr = Addr(0x20_0000);
const OTHER_CODE: Addr = Addr(0x30_0000);
const HEAP: Addr = Addr(0x100_0000);
const STACKS: Addr = Addr(0x7000_0000);
const NATIVE_FRAME_BYTES: u64 = 0x100;

struct Process {
    layout: Layout,
    memory: FakeMemory,
    python: CPython,
    next_block: Addr,
    next_version: u32,
    now: Time,
}

struct Thread {
    tid: Tid,
    fs_base: Addr,
    native: Vec<NativeFrame>,
    is_whole: bool,
    shows_fs_base: bool,
}

/// What a reader has made of a thread.
struct Captured(FrameNotes, Result<(), MissingFrames>, Time);

impl Process {
    fn new(minor: u8) -> Self {
        let layout = Layout::of(minor);
        let code = Vec::from_iter([EVALUATOR..EVALUATOR.plus(0x1000)]);
        let reader = Arc::new(Reader {
            layout,
            evaluator: Evaluator { code, is_exact: true },
            threads: Threads::new(RUNTIME),
            code: CodeReader::default(),
        });
        let image = MappedImage::new(loaded_file("python", &small_elf()), Bias::default());
        let python = CPython { reader, functions: Functions::new(&image), in_enclave: false };
        let mut memory = FakeMemory::default();
        memory.put_words(RUNTIME.plus(layout.lists.first_interpreter), &[INTERPRETER.0]);
        memory.put_words(INTERPRETER, &[0]);
        memory.put_words(CODE_TYPE.plus(TYPE_BASIC_SIZE), &[layout.code.size]);
        Self { layout, memory, python, next_block: HEAP, next_version: 0, now: Time(1) }
    }

    fn allocate(&mut self) -> Addr {
        self.next_block = self.next_block.plus(0x400);
        self.memory.put(self.next_block, &[0; 0x400]);
        self.next_block
    }

    fn put(&mut self, record: Addr, offset: u64, word: u64) {
        self.memory.put_words(record.plus(offset), &[word]);
    }

    fn code(&mut self, name: &str) -> Addr {
        let at = self.allocate();
        self.define(at, name);
        at
    }

    /// Its name, file and table lie at the same addresses each time. It is at line 10 of `a.py`.
    fn define(&mut self, at: Addr, name: &str) {
        let layout = self.layout.code;
        let [name_at, file_at, table_at] = [0x200, 0x280, 0x300].map(|offset| at.plus(offset));
        for (string, text) in [(name_at, name), (file_at, "a.py")] {
            let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
            let (state, bytes) =
                if text.is_ascii() { (0x64, text.as_bytes()) } else { (0x28, &*wide) };
            self.memory.put_words(string.plus(16), &[text.chars().count() as u64, u64::MAX, state]);
            self.memory.put(string.plus(self.layout.text[usize::from(!text.is_ascii())]), bytes);
        }
        let table: &[u8] = match layout.lines {
            LineFormat::Lnotab => &[0, 2],
            LineFormat::Ranges => &[16, 2],
            LineFormat::Locations => &[0xe7, 0, 0],
        };
        self.put(table_at, 16, table.len() as u64);
        self.memory.put(table_at.plus(BYTES_DATA), table);
        self.memory.put_words(at, &[1, CODE_TYPE.0, 8]);
        self.memory.put(at.plus(layout.first_line), &10u32.to_le_bytes());
        let names = vec![name_at.0; 1 + usize::from(layout.has_qualified_name)];
        self.memory
            .put_words(at.plus(layout.file), &[&[file_at.0], &*names, &[table_at.0]].concat());
        self.next_version += 1;
        if let Some(offset) = layout.version {
            self.memory.put(at.plus(offset), &self.next_version.to_le_bytes());
        }
    }

    /// Each stretch of functions is called from C, and all go from the root to the leaf.
    fn thread(&mut self, stretches: &[&[Addr]]) -> Thread {
        let (state, Layout { frame: layout, .. }) = (self.allocate(), self.layout);
        let mut sp = STACKS.plus(state.0 << 8);
        let mut native = Vec::new();
        let mut call = |memory: &mut FakeMemory, code: Addr| {
            sp = sp.minus(NATIVE_FRAME_BYTES);
            memory.put(sp, &[0; NATIVE_FRAME_BYTES as usize]);
            native.insert(0, NativeFrame { pc: Pc::Return(code.plus(8)), sp });
            sp.plus(0x40)
        };
        call(&mut self.memory, OTHER_CODE);
        let (mut caller, mut cframe) = (Addr(0), self.allocate());
        if let FrameKind::WithEntryFrames { has_base_frame: true, owner, .. } = layout.kind {
            caller = self.allocate();
            self.memory.put(caller.plus(owner), &[3]);
        }
        for stretch in stretches {
            let mut record = Addr(0);
            for (index, code) in stretch.iter().enumerate() {
                if index == 0 || layout.kind == FrameKind::Object {
                    record = call(&mut self.memory, EVALUATOR);
                }
                if let (0, FrameKind::WithEntryFrames { owner, .. }) = (index, layout.kind) {
                    self.put(record, layout.caller, caller.0);
                    self.memory.put(record.plus(owner), &[3]);
                    caller = record;
                }
                let (frame, is_object) = (self.allocate(), layout.kind == FrameKind::Object);
                self.put(frame, layout.code, code.0);
                self.put(frame, layout.caller, caller.0);
                self.put(
                    frame,
                    layout.instruction,
                    if is_object { 2 } else { code.0 + self.layout.code.size },
                );
                caller = frame;
                if is_object {
                    self.put(record, 0, frame.0);
                    call(&mut self.memory, OTHER_CODE);
                }
            }
            if layout.kind == FrameKind::UnderCFrame {
                self.memory.put_words(record.plus(8), &[caller.0, cframe.0]);
                cframe = record;
            }
            call(&mut self.memory, OTHER_CODE);
        }
        let innermost = match layout.kind {
            FrameKind::UnderCFrame => cframe,
            FrameKind::WithEntryFrames { has_cframe: true, .. } => {
                self.put(cframe, 0, caller.0);
                cframe
            }
            _ => caller,
        };
        let (list, fs_base) = (INTERPRETER.plus(self.layout.lists.first_thread), state.plus(0x300));
        self.put(state, self.layout.innermost, innermost.0);
        self.put(state, self.layout.thread_id, fs_base.0);
        self.put(state, NEXT_THREAD, self.memory.word(list).unwrap());
        self.put(list, 0, state.0);
        Thread { tid: Tid(state.0 as u32), fs_base, native, is_whole: true, shows_fs_base: false }
    }

    fn capture(&mut self, thread: &Thread) -> Captured {
        self.now = self.now.plus(Duration::from_millis(1));
        let Thread { tid, ref native, is_whole, .. } = *thread;
        let fs_base = thread.shows_fs_base.then_some(thread.fs_base);
        let (parked, mut notes) =
            (ParkedThread { tid, fs_base, native, is_whole }, FrameNotes::default());
        let read = self.python.reader.read_thread(&parked, &self.memory, &mut notes);
        self.python.reader.note_sent(&notes);
        Captured(notes, read, self.now)
    }

    /// The frames from the root on, with `|` for each native frame of the evaluator and `!` for a flaw.
    fn name(&mut self, thread: &Thread, Captured(notes, read, time): &Captured) -> String {
        let (native, is_whole, mut named) = (&thread.native, thread.is_whole, Vec::new());
        let (time, now, read, parked_notes) = (*time, self.now, *read, notes.frames.len());
        let sample = SampledStack { time, now, native, is_whole, notes, parked_notes, read };
        let result = self.python.name_frames(&sample, &self.memory, &mut named);
        let stretches = named.chunk_by(|a, b| a.native == b.native).rev().map(|stretch| {
            let names = stretch.iter().rev().map(|placed| &*placed.frame.function.name);
            let place = if stretch[0].native.is_some() { "|" } else { "cut " };
            format!("{place}{}", Vec::from_iter(names).join(" "))
        });
        stretches.chain(result.err().map(|_| "!".into())).collect()
    }

    fn sample(&mut self, thread: &Thread) -> String {
        let captured = self.capture(thread);
        self.name(thread, &captured)
    }

    fn settle(&mut self, thread: &Thread) {
        for _ in 0..=SETTLING_TIME.as_millis() + 1 {
            self.sample(thread);
        }
    }
}

#[test]
fn each_thread_gets_its_own_frames_in_their_native_frames() {
    for (minor, shows_fs_base) in MINOR_VERSIONS.flat_map(|minor| [(minor, false), (minor, true)]) {
        let mut process = Process::new(minor);
        let [main, sort, key, other] =
            ["main", "sort", "größe", "other"].map(|it| process.code(it));
        let first = Thread { shows_fs_base, ..process.thread(&[&[main, sort], &[key]]) };
        let second = Thread { shows_fs_base, ..process.thread(&[&[other]]) };
        let native_only = Thread { shows_fs_base, ..process.thread(&[]) };
        let expected = if minor <= 10 { "|main|sort|größe" } else { "|main sort|größe" };
        for _ in ["found", "remembered"] {
            let chains = [&first, &second, &native_only].map(|thread| process.sample(thread));
            assert_eq!(chains, [expected, "|other", ""], "3.{minor}");
        }
    }
}

#[test]
fn a_cut_native_stack_keeps_the_frames_only_of_a_thread_that_is_known() {
    for minor in MINOR_VERSIONS {
        let mut process = Process::new(minor);
        let [main, multiply] = ["main", "multiply"].map(|name| process.code(name));
        let whole = process.thread(&[&[main, multiply]]);
        let cut = Thread { native: whole.native[..1].into(), is_whole: false, ..whole };
        assert_eq!(process.sample(&cut), "");
        let in_enclave = Thread { shows_fs_base: true, native: cut.native.clone(), ..cut };
        assert_eq!(process.sample(&in_enclave), "cut main multiply", "3.{minor}");
        process.sample(&whole);
        assert_eq!(process.sample(&cut), "cut main multiply", "3.{minor}");
    }
}

#[test]
fn a_known_frame_costs_a_reader_at_most_four_words() {
    for minor in MINOR_VERSIONS {
        let words = [1, 31].map(|depth| {
            let mut process = Process::new(minor);
            let functions = Vec::from_iter((0..depth).map(|n| process.code(&format!("f{n}"))));
            let thread = Thread { shows_fs_base: true, ..process.thread(&[&functions]) };
            process.settle(&thread);
            process.memory.words_read.set(0);
            assert_eq!(process.capture(&thread).0.frames.len(), depth);
            process.memory.words_read.get()
        });
        assert_eq!(words[1] - words[0], 30 * if minor < 12 { 3 } else { 4 }, "3.{minor}");
    }
}

#[test]
fn code_that_is_freed_before_a_worker_sees_it_keeps_its_name_and_lends_it_to_none() {
    for minor in MINOR_VERSIONS {
        let mut process = Process::new(minor);
        let code = process.code("first");
        let thread = process.thread(&[&[code]]);
        let names = Vec::from_iter((0..1000).map(|number| format!("handler_{number:04}_run")));
        let captures = Vec::from_iter(names.iter().map(|name| {
            process.define(code, name);
            process.capture(&thread)
        }));
        for (name, captured) in names.iter().zip(&captures) {
            assert_eq!(process.name(&thread, captured), format!("|{name}"), "3.{minor}");
        }
    }
}

#[test]
fn settled_code_that_is_replaced_lends_its_name_to_no_sample() {
    for minor in MINOR_VERSIONS {
        let mut process = Process::new(minor);
        let code = process.code("old");
        let thread = process.thread(&[&[code]]);
        process.settle(&thread);
        process.define(code, "new");
        let early = [(); 2].map(|()| process.capture(&thread));
        for captured in &early {
            let expected = if minor < 12 { "|[unknown]!" } else { "|new" };
            assert_eq!(process.name(&thread, captured), expected, "3.{minor}");
        }
        process.settle(&thread);
        process.define(code, "one");
        assert_eq!(process.sample(&thread), "|one", "3.{minor}");
    }
}

#[test]
fn a_stack_that_is_too_deep_keeps_its_leaf_and_one_in_a_circle_gets_nothing() {
    for minor in [11, 13] {
        let mut process = Process::new(minor);
        let [outer, leaf] = ["outer", "leaf"].map(|name| process.code(name));
        let functions = Vec::from_iter(std::iter::repeat_n(outer, 2000).chain([leaf]));
        let thread = process.thread(&[&functions]);
        let chain = process.sample(&thread);
        assert!(chain.starts_with("|[unknown] outer ") && chain.ends_with(" leaf!"), "{chain}");

        let innermost = process.next_block;
        process.put(innermost.minus(0x800), process.layout.frame.caller, innermost.0);
        assert_eq!(process.sample(&thread), "!");
    }
}

#[test]
fn damaged_memory_ends_every_walk_soon() {
    let mut random = fastrand::Rng::with_seed(13);
    for minor in MINOR_VERSIONS.cycle().take(400) {
        let mut process = Process::new(minor);
        let [a, b] = ["a", "b"].map(|name| process.code(name));
        let thread = Thread { shows_fs_base: random.bool(), ..process.thread(&[&[a, b], &[a]]) };
        let mut blocks =
            || HEAP.plus(0x400 * random.u64(1..=(process.next_block.0 - HEAP.0) / 0x400));
        for (at, target) in [(); 12].map(|()| (blocks(), blocks())) {
            let word = random.choice([target.0, 0, u64::MAX, 5]).unwrap();
            process.put(
                at,
                8 * random.u64(..24) + random.choice([0, 0, 0x200, 0x300]).unwrap(),
                word,
            );
        }
        process.sample(&thread);
        assert!(process.memory.reads.get() < 100_000, "3.{minor}");
    }
}

/// The tables are those that CPython 3.9, 3.10 and 3.13 make for one function, whose call spans 200
/// lines inside a `try`. The lines are those that it gives for them.
#[test]
fn each_format_of_line_table_gives_cpythons_lines() {
    let early: &[(u32, u32)] = &[(0, 11), (2, 12), (4, 213), (6, 12), (10, 12), (12, 215)];
    let late = [(0, 10), (2, 11), (4, 12), (14, 213), (16, 12), (26, 215), (30, 0), (32, 215)];
    let locations = "8000f0024c03050edc0c0df05206000d0ef3530649030d0f8801f15606000d0ef88941fa";
    for (format, table, expected) in [
        (LineFormat::Lnotab, "00010201027f004a028000b7067f004c", early),
        (LineFormat::Ranges, "02010201007f024a008106b6007f0a4c", early),
        (LineFormat::Locations, locations, &late),
    ] {
        let table = LineTable::decode(format, &hex::decode(table).unwrap(), 10);
        for &(offset, line) in expected {
            assert_eq!(table.line_at(offset), NonZeroU32::new(line), "{format:?} at {offset}");
        }
    }
}

#[test]
fn any_bytes_make_a_line_table_no_longer_than_they_are() {
    let mut random = fastrand::Rng::with_seed(14);
    for format in [LineFormat::Lnotab, LineFormat::Ranges, LineFormat::Locations].repeat(1000) {
        let bytes = Vec::from_iter((0..random.usize(..60)).map(|_| random.u8(..)));
        let table = LineTable::decode(format, &bytes, random.i32(..));
        assert!(table.heap_bytes() <= 8 * (bytes.len() + 1));
    }
}
