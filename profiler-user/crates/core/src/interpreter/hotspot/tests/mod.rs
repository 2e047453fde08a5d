//! Whole samples of a fake JVM.

mod fake_jvm;
mod instructions;

use fake_jvm::{FakeJvm, ORIGINAL_PC_OFFSET};

use super::names::JavaNames;
use crate::addr::Addr;
use crate::ids::Time;
use crate::interpreter::{FrameNotes, Interpreter, MissingFrames, SampledStack};
use crate::unwind::{FrameState, NativeFrame, Pc, Register};

const METHODS: [Addr; 3] = [Addr(0x2_0000), Addr(0x2_1000), Addr(0x2_2000)];
const STACK: Addr = Addr(0x70_0000);
const INTERPRETER_RBP: Addr = Addr(STACK.0 + 0x100);

/// A prologue of 5 bytes, a call that ends at 10, an epilogue and a handler.
const COMPILED: &str = "554883ec20e8001000004883c4205dc390";

/// An interpreted method has called a compiled one, which has another inlined.
struct Scene {
    jvm: FakeJvm,
    names: JavaNames,
    compiled: Addr,
}

struct Taken {
    native: Vec<NativeFrame>,
    notes: FrameNotes,
}

impl Scene {
    fn new() -> Self {
        let mut jvm = FakeJvm::new(17);
        let bytecodes = jvm.load(METHODS[0], "org/shop/App", "main");
        jvm.load(METHODS[1], "org/shop/App$$Lambda+0x000078", "run");
        jvm.load(METHODS[2], "Cart", "sum");
        let interpreter = jvm.blob(0, "Interpreter", &hex::decode("9041ff24da").unwrap());
        let scopes = [(METHODS[1], 9), (METHODS[2], 3)];
        let compiled = jvm.compile(16, &hex::decode(COMPILED).unwrap(), 5, 10, &scopes);
        jvm.memory.put_words(STACK.plus(32), &[INTERPRETER_RBP.0, interpreter.0 + 1]);
        let slots = [bytecodes.0 + 4, 0, 0, 0, 0, METHODS[0].0, 0, STACK.0 + 0x200];
        jvm.memory.put_words(INTERPRETER_RBP.minus(64), &slots);
        Self { names: jvm.attach(), jvm, compiled }
    }

    fn take_at(&self, pc: Pc) -> Taken {
        let (reader, memory) = (self.names.reader(), &self.jvm.memory);
        let mut taken = Taken { native: Vec::new(), notes: FrameNotes::with_full_capacity() };
        let mut next =
            Some(FrameState::new(pc).with(Register::RSP, STACK.0).with(Register::RBP, 7));
        while let Some(mut frame) = next.filter(|_| taken.native.len() < 8) {
            taken.native.push(NativeFrame { pc: frame.pc, sp: frame.sp(memory).unwrap() });
            next = reader.step(&mut frame, memory, memory, &mut taken.notes).ok().flatten();
        }
        taken
    }

    fn take(&self) -> Taken {
        self.take_at(Pc::Return(self.compiled.plus(10)))
    }

    /// The sample's time is `time`, and the worker comes just after it.
    fn name_at(
        &mut self,
        taken: &Taken,
        time: u64,
        is_parked: bool,
    ) -> (Vec<String>, Result<(), MissingFrames>) {
        let sample = SampledStack {
            time: Time(time),
            now: Time(time + 1),
            native: &taken.native,
            is_whole: true,
            notes: &taken.notes,
            parked_notes: if is_parked { usize::MAX } else { 0 },
            read: Ok(()),
        };
        let mut named = Vec::new();
        let result = self.names.name_frames(&sample, &self.jvm.memory, &mut named);
        let shown = named.iter().map(|placed| {
            let (frame, function) = (&placed.frame, &placed.frame.function);
            let (file, line) =
                (function.file.as_deref().unwrap_or("?"), frame.line.map_or(0, u32::from));
            format!(
                "{} {file}:{line}{}",
                function.name,
                if frame.is_inlined { " inlined" } else { "" }
            )
        });
        (shown.collect(), result)
    }

    fn name(&mut self, taken: &Taken) -> (Vec<String>, Result<(), MissingFrames>) {
        self.name_at(taken, 10, true)
    }
}

const CHAIN: [&str; 3] = [
    "Cart.sum App.java:300 inlined",
    "org.shop.App$$Lambda.run org/shop/App.java:303",
    "org.shop.App.main org/shop/App.java:301",
];

fn named(
    chain: &[&str],
    result: Result<(), MissingFrames>,
) -> (Vec<String>, Result<(), MissingFrames>) {
    (chain.iter().map(|frame| frame.to_string()).collect(), result)
}

#[test]
fn inlined_compiled_and_interpreted_frames_have_their_names_and_lines() {
    let mut scene = Scene::new();
    assert_eq!(scene.name(&scene.take()), named(&CHAIN, Ok(())));
}

#[test]
fn a_deoptimised_frame_keeps_the_place_of_its_call() {
    let mut scene = Scene::new();
    scene.jvm.memory.put_words(STACK.plus(ORIGINAL_PC_OFFSET), &[scene.compiled.0 + 10]);
    let taken = scene.take_at(Pc::Return(scene.compiled.plus(16)));
    assert_eq!(scene.name(&taken), named(&CHAIN, Ok(())));
}

#[test]
fn known_code_costs_three_words_for_a_compiled_frame_and_six_for_an_interpreted_one() {
    let mut scene = Scene::new();
    assert_eq!(scene.name(&scene.take()).1, Ok(()));
    scene.jvm.memory.words_read.set(0);
    scene.take();
    assert_eq!(scene.jvm.memory.words_read.get(), 3 + 6);
}

#[test]
fn a_class_at_the_address_of_an_unloaded_one_neither_lends_nor_borrows_a_name() {
    let mut scene = Scene::new();
    let before = scene.take();
    let replace = |scene: &mut Scene, name| {
        scene.jvm.collect();
        scene.jvm.load(METHODS[0], "org/shop/App", name);
    };
    replace(&mut scene, "mail");
    assert_eq!(scene.name(&before), named(&CHAIN[..2], Err(MissingFrames::Replaced)));
    for name in ["maid", "maim"] {
        replace(&mut scene, name);
        assert_eq!(scene.name(&scene.take()).0[2], CHAIN[2].replace("main", name));
    }
}

#[test]
fn code_at_the_address_of_freed_code_neither_lends_nor_borrows_a_name() {
    let mut scene = Scene::new();
    let (before, code) = (scene.take(), hex::decode(COMPILED).unwrap());
    scene.jvm.compile(16, &code, 5, 10, &[(METHODS[2], 4)]);
    assert_eq!(scene.name(&before), named(&CHAIN[2..], Err(MissingFrames::Replaced)));
    assert_eq!(scene.name(&scene.take()), named(&["Cart.sum App.java:301", CHAIN[2]], Ok(())));

    scene.jvm.free(scene.compiled);
    assert_eq!(scene.name(&scene.take()), named(&[], Err(MissingFrames::Inconsistent)));
}

#[test]
fn a_late_read_names_only_what_must_have_been_there_at_the_sample() {
    let mut scene = Scene::new();
    scene.jvm.collect();
    let taken = scene.take();
    assert_eq!(scene.name_at(&taken, 10, false), named(&[], Err(MissingFrames::Unconfirmed)));
    scene.jvm.collect();
    assert_eq!(scene.name_at(&taken, 20, false), named(&CHAIN, Ok(())));
}

#[test]
fn an_unknown_version_or_build_is_refused() {
    assert_eq!(FakeJvm::new(23).attach_without("").err().unwrap(), "HotSpot 23");
    let refusal = FakeJvm::new(17).attach_without("Klass::_name").err().unwrap();
    assert_eq!(refusal, "a build of HotSpot without Klass::_name");
}

#[test]
fn damaged_memory_ends_every_walk_and_every_name() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut still_whole = 0;
    for _ in 0..300 {
        let mut scene = Scene::new();
        let places = [METHODS[0], METHODS[2], STACK, scene.compiled.minus(0x180), Addr(0x3000)];
        for _ in 0..random.usize(..120) {
            let at = random.choice(places).unwrap().plus(random.u64(..0x400));
            scene.jvm.memory.put(at, &[random.u8(..), 0xff][..random.usize(1..3)]);
        }
        let interrupted = scene.take_at(Pc::Interrupted(scene.compiled.plus(random.u64(..20))));
        assert!(scene.name(&interrupted).0.len() <= 8 * 256);
        still_whole += usize::from(scene.name(&scene.take()) == named(&CHAIN, Ok(())));
    }
    assert!((1..300).contains(&still_whole), "{still_whole}");
}
