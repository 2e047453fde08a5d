//! Walks over generated code. A function's shape decides both its rules and its frame.

use std::sync::Arc;

use gimli::write::{
    Address, CallFrameInstruction as Cfi, CommonInformationEntry, EndianVec, Expression,
    FrameDescriptionEntry, FrameTable,
};
use gimli::{LittleEndian, X86_64};

use super::*;
use crate::addr::{Bias, ElfAddr};
use crate::memory::fake::FakeMemory;
use crate::unwind::CodeRange;

const FUNCTION_LEN: u64 = 0x100;
/// Where in a function its frame is complete, and where its call returns to.
const BODY: u64 = 0x40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Its return address is undefined.
    Root,
    /// The CFA is rsp plus a constant.
    Fixed,
    /// The CFA is in rbx, and rsp lies an unknown distance below.
    ByRbx,
    /// The CFA is stored on the stack, as after a realignment or a stack switch.
    ByExpression,
    /// It has a frame pointer and no rules.
    Framed,
    /// It has neither.
    Bare,
    /// It pushes rbp, and pops it at `BODY`, leaving the rule in force.
    Popped,
    /// A signal trampoline: the frame below was interrupted.
    Signal,
}

const SHAPES: [Shape; 8] = {
    use Shape::*;
    [Root, Fixed, ByRbx, ByExpression, Framed, Bare, Popped, Signal]
};

fn rules_of(shape: Shape) -> Option<Vec<(u32, Cfi)>> {
    let mut stored = Expression::new();
    stored.op_breg(X86_64::RSP, 8);
    stored.op_deref();
    Some(match shape {
        Shape::Root => vec![(0, Cfi::Undefined(X86_64::RA))],
        Shape::Fixed | Shape::Signal => vec![(4, Cfi::CfaOffset(48))],
        Shape::ByRbx => vec![(4, Cfi::Cfa(X86_64::RBX, 16)), (4, Cfi::Offset(X86_64::RBX, -16))],
        Shape::ByExpression => vec![(4, Cfi::CfaExpression(stored))],
        Shape::Popped => vec![
            (1, Cfi::CfaOffset(16)),
            (1, Cfi::Offset(X86_64::RBP, -16)),
            (BODY as u32, Cfi::CfaOffset(8)),
        ],
        Shape::Framed | Shape::Bare => return None,
    })
}

fn stated_start(shape: Shape) -> ElfAddr {
    ElfAddr(0x1000 + shape as u64 * FUNCTION_LEN)
}

fn eh_frame_bytes() -> Vec<u8> {
    let mut table = FrameTable::default();
    for shape in SHAPES {
        let Some(rules) = rules_of(shape) else { continue };
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
        let mut cie = CommonInformationEntry::new(encoding, 1, -8, X86_64::RA);
        cie.signal_trampoline = shape == Shape::Signal;
        cie.add_instruction(Cfi::Cfa(X86_64::RSP, 8));
        cie.add_instruction(Cfi::Offset(X86_64::RA, -8));
        let mut fde = FrameDescriptionEntry::new(
            Address::Constant(stated_start(shape).0),
            FUNCTION_LEN as u32,
        );
        for (at, rule) in rules {
            fde.add_instruction(at, rule);
        }
        let cie = table.add_cie(cie);
        table.add_fde(cie, fde);
    }
    let mut section = gimli::write::EhFrame(EndianVec::new(LittleEndian));
    table.write_eh_frame(&mut section).unwrap();
    section.0.into_vec()
}

/// One image with a function of each shape.
pub struct GeneratedProgram {
    pub code: CodeRange,
    bias: Bias,
}

impl GeneratedProgram {
    pub fn at(base: Addr, memory: &mut FakeMemory) -> Self {
        Self::with_eh_frame(base, eh_frame_bytes(), memory)
    }

    fn with_eh_frame(base: Addr, eh_frame: Vec<u8>, memory: &mut FakeMemory) -> Self {
        let bias = Bias::between(ElfAddr(0), base);
        let plain = [(Shape::Framed, Some(4)), (Shape::Bare, None)].map(|(shape, setup)| {
            let start = stated_start(shape);
            PlainFunction {
                range: start..start.plus(FUNCTION_LEN),
                framed_from: setup.map(|len| start.plus(len)),
            }
        });
        let rules = Rules::new(EhFrame::new(eh_frame.into(), ElfAddr(0)), plain.into(), ElfAddr(0));
        rules.pieces.give_up(stated_start(Shape::Framed));
        let image = Some(MappedRules { rules: Arc::new(rules), bias });
        let program = Self { code: CodeRange { range: base..base.plus(0x2000), image }, bias };
        for shape in SHAPES {
            memory.put(program.body(shape).minus(2), &[0xff, 0xd0]);
        }
        program
    }

    pub fn start(&self, shape: Shape) -> Addr {
        self.bias.apply(stated_start(shape))
    }

    pub fn body(&self, shape: Shape) -> Addr {
        self.start(shape).plus(BODY)
    }

    /// Lays out the frames of `calls`, outermost first, below `top`. Returns the innermost.
    pub fn call(&self, calls: &[Shape], top: Addr, memory: &mut FakeMemory) -> FrameState {
        let (mut sp, mut rbp, mut rbx, mut pc) = (top, 0, 0, Addr(0));
        for &shape in calls {
            let cfa = sp;
            memory.put_words(cfa.minus(8), &[pc.0]);
            sp = cfa.minus(48);
            memory.put_words(sp, &[0; 4]);
            match shape {
                Shape::ByRbx => {
                    memory.put_words(cfa.minus(16), &[rbx]);
                    rbx = cfa.minus(16).0;
                }
                Shape::ByExpression => memory.put_words(sp.plus(8), &[cfa.0]),
                Shape::Framed => {
                    memory.put_words(cfa.minus(16), &[rbp]);
                    rbp = cfa.minus(16).0;
                }
                Shape::Popped => sp = cfa.minus(8),
                _ => {}
            }
            pc = self.body(shape);
        }
        let frame = FrameState::new(Pc::Interrupted(pc));
        frame.with(Register::RSP, sp.0).with(Register::RBP, rbp).with(Register::RBX, rbx)
    }

    pub fn bodies(&self, calls: &[Shape]) -> Vec<Addr> {
        calls.iter().rev().map(|shape| self.body(*shape)).collect()
    }
}

const TOP: Addr = Addr(0x7000_0000);

struct WalkCase {
    program: GeneratedProgram,
    memory: FakeMemory,
    frame: FrameState,
    entry: Option<Addr>,
}

impl WalkCase {
    fn of(calls: &[Shape]) -> Self {
        let mut memory = FakeMemory::default();
        let program = GeneratedProgram::at(Addr(0x40_0000), &mut memory);
        let frame = program.call(calls, TOP, &mut memory);
        Self { program, memory, frame, entry: None }
    }

    fn walk_by(&self, method: UnwindMethod) -> (Vec<Pc>, StackEnd) {
        let (map, memory) =
            (&RecentFirst::new(std::slice::from_ref(&self.program.code)), &self.memory);
        let target = WalkInput { map, stack: memory, code: memory, entry: self.entry };
        let mut chain = Vec::new();
        let end = Unwinder::new(method).walk(&mut self.frame.clone(), 0, &target, &mut chain);
        (chain.iter().map(|frame| frame.pc).collect(), end)
    }

    fn expect(&self, method: UnwindMethod, calls: &[Shape], end: StackEnd) {
        let (chain, found) = self.walk_by(method);
        let chain: Vec<_> = chain.iter().map(|pc| pc.addr()).collect();
        assert_eq!((chain, found), (self.program.bodies(calls), end), "{calls:?}");
    }

    fn register(&self, register: Register) -> Addr {
        Addr(self.frame.known(register).unwrap())
    }
}

use Shape::*;
use UnwindMethod::{Auto, FramePointer};

#[test]
fn any_mix_of_frames_comes_out_whole() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..300 {
        // A frame-pointer step forgets rbx, so those that need it come last.
        let mut pick = |shapes: [Shape; 3]| {
            (0..random.usize(..20)).map(|_| shapes[random.usize(..3)]).collect()
        };
        let calls: Vec<_> =
            [vec![Root], pick([Fixed, ByExpression, Framed]), pick([Fixed, ByExpression, ByRbx])]
                .concat();
        WalkCase::of(&calls).expect(Auto, &calls, StackEnd::Whole);
    }
}

#[test]
fn a_thread_in_sigreturn_goes_by_the_rules_of_its_trampoline() {
    let mut scene = WalkCase::of(&[Root, Fixed, Signal]);
    let end = scene.program.start(Signal).plus(FUNCTION_LEN);
    scene.frame.pc = Pc::Interrupted(end);
    assert_eq!(scene.walk_by(Auto).0.len(), 1, "other code that follows a trampoline");
    scene.memory.put(end.minus(2), &SYSCALL);
    let (chain, end) = scene.walk_by(Auto);
    assert_eq!((chain[1], end), (Pc::Interrupted(scene.program.body(Fixed)), StackEnd::Whole));
}

#[test]
fn a_walk_reads_one_word_for_each_plain_frame() {
    let scene = WalkCase::of(&[&[Root][..], &[Fixed; 10]].concat());
    assert_eq!(scene.walk_by(Auto).1, StackEnd::Whole);
    assert_eq!(scene.memory.words_read.get(), 10);
}

#[test]
fn the_limit_is_1024_frames_by_either_method() {
    for (method, shape) in [(Auto, Fixed), (FramePointer, Framed)] {
        let calls = |depth: usize| [vec![Root], vec![shape; depth - 1]].concat();
        WalkCase::of(&calls(MAX_FRAMES)).expect(method, &calls(MAX_FRAMES), StackEnd::Whole);
        WalkCase::of(&calls(MAX_FRAMES + 1)).expect(
            method,
            &[shape; MAX_FRAMES],
            StackEnd::Cut(CutReason::TooDeep),
        );
    }
}

#[test]
fn a_register_that_a_frame_pointer_step_lost_is_not_guessed() {
    WalkCase::of(&[Root, ByRbx, Framed]).expect(
        Auto,
        &[ByRbx, Framed],
        StackEnd::Cut(CutReason::UnknownRegister),
    );
}

#[test]
fn a_function_without_a_frame_does_not_borrow_its_callers() {
    WalkCase::of(&[Root, Framed, Bare, Fixed]).expect(
        Auto,
        &[Bare, Fixed],
        StackEnd::Cut(CutReason::NoRules),
    );
}

#[test]
fn assembly_without_rules_or_a_frame_is_unwound_by_its_code() {
    let calls = [Root, ByRbx, Bare];
    let mut scene = WalkCase::of(&calls);
    let (sub_rsp_40, add_rsp_40) = ([0x48, 0x83, 0xec, 40], [0x48, 0x83, 0xc4, 40]);
    let code = [&sub_rsp_40[..], &[0x90; 2 * BODY as usize], &add_rsp_40, &[0xc3]].concat();
    scene.memory.put(scene.program.start(Bare), &code);
    let by_reader = || {
        let (map, memory) =
            (&RecentFirst::new(std::slice::from_ref(&scene.program.code)), &scene.memory);
        let target = WalkInput { map, stack: memory, code: memory, entry: None };
        Unwinder::for_reader(Auto).walk(&mut scene.frame.clone(), 0, &target, &mut Vec::new())
    };
    assert_eq!(by_reader(), StackEnd::NotReady);
    scene.expect(Auto, &calls, StackEnd::Whole);
    assert_eq!(by_reader(), StackEnd::Whole);

    scene.memory.put(scene.program.body(ByRbx).minus(2), &[0x90; 2]);
    scene.expect(Auto, &[Bare], StackEnd::Cut(CutReason::NoRules));
}

#[test]
fn a_bad_frame_pointer_ends_the_walk() {
    for method in [Auto, FramePointer] {
        let mut scene = WalkCase::of(&[Root, Framed, Framed]);
        let fp = scene.register(Register::RBP);
        for bad in [fp, fp.minus(0x100), fp.plus(0x33)] {
            scene.memory.put_words(fp, &[bad.0]);
            scene.expect(method, &[Framed, Framed], StackEnd::Cut(CutReason::BadFramePointer));
        }
    }
}

#[test]
fn a_prologue_does_not_skip_the_caller() {
    for method in [Auto, FramePointer] {
        let mut scene = WalkCase::of(&[Root, Framed]);
        let (sp, fp) = (scene.register(Register::RSP), scene.register(Register::RBP));
        scene.memory.put_words(sp.minus(16), &[fp.0, scene.program.body(Framed).0]);
        for (offset, pushed) in [(0, 8), (1, 16)] {
            scene.frame.pc = Pc::Interrupted(scene.program.start(Framed).plus(offset));
            scene.frame = scene.frame.with(Register::RSP, sp.minus(pushed).0);
            let (chain, end) = scene.walk_by(method);
            assert_eq!((chain.len(), end), (3, StackEnd::Whole));
        }
    }
}

#[test]
fn an_argument_that_inline_assembly_pushed_for_the_vdso_is_stepped_over() {
    let calls = [Root, Fixed, Fixed];
    let mut scene = WalkCase::of(&calls);
    scene.frame = scene.frame.with(Register::RSP, scene.register(Register::RSP).minus(16).0);
    scene.frame.pc = Pc::Return(scene.program.body(Fixed));
    scene.frame.called_vdso = true;
    scene.expect(Auto, &[Fixed], StackEnd::Cut(CutReason::BadReturnAddress));
    scene.memory.put(scene.program.body(Fixed), &[0x48, 0x83, 0xc4, 16]);
    scene.expect(Auto, &calls, StackEnd::Whole);
}

#[test]
fn a_popped_register_is_not_looked_for_below_the_stack() {
    let calls = [Root, Framed, Popped];
    WalkCase::of(&calls).expect(Auto, &calls, StackEnd::Whole);
}

#[test]
fn the_frame_below_a_signal_was_interrupted() {
    let scene = WalkCase::of(&[Root, Fixed, Signal, Fixed]);
    let interrupted: Vec<_> =
        scene.walk_by(Auto).0.iter().map(|pc| matches!(pc, Pc::Interrupted(_))).collect();
    assert_eq!(interrupted, [true, false, true, false]);
}

#[test]
fn a_trampoline_that_made_no_call_is_named_by_its_own_address() {
    let mut scene = WalkCase::of(&[Root, Signal, Fixed]);
    let trampoline = scene.program.body(Signal);
    scene.memory.put(trampoline.minus(2), &[0x90; 2]);
    let (chain, end) = scene.walk_by(Auto);
    assert_eq!((chain[1].for_lookup(), end), (trampoline, StackEnd::Whole));
}

#[test]
fn an_enclaves_stack_ends_in_the_function_of_its_entry_point() {
    let mut scene = WalkCase::of(&[Root, Fixed, Bare, Fixed]);
    scene.entry = Some(scene.program.start(Bare));
    scene.expect(Auto, &[Bare, Fixed], StackEnd::Whole);
}

#[test]
fn a_pointer_to_a_functions_end_is_its_frame_only_after_a_call() {
    let mut scene = WalkCase::of(&[Root, Fixed, Fixed]);
    let end = scene.program.start(Fixed).plus(FUNCTION_LEN);
    scene.memory.put_words(scene.register(Register::RSP).plus(40), &[end.0]);
    scene.memory.put(end.minus(2), &[0x5d, 0xc3]);
    scene.expect(Auto, &[Fixed], StackEnd::Cut(CutReason::BadReturnAddress));
    scene.memory.put(end.minus(2), &[0xff, 0xd0]);
    let (chain, found) = scene.walk_by(Auto);
    assert_eq!((chain[1], found), (Pc::Return(end), StackEnd::Whole));
}

#[test]
fn a_stack_that_leads_in_a_circle_is_cut() {
    let mut scene = WalkCase::of(&[Root, ByExpression, ByExpression]);
    let sp = scene.register(Register::RSP);
    scene.memory.put_words(sp.plus(48 + 8), &[sp.0 + 48]);
    scene.expect(Auto, &[ByExpression, ByExpression], StackEnd::Cut(CutReason::Loop));
}

/// A walk through a function that calls itself from a new place each time. Each step runs `rules`.
fn walk_by_costly_rules(rules: Vec<Cfi>) -> (usize, StackEnd, usize) {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
    let mut cie = CommonInformationEntry::new(encoding, 1, -8, X86_64::RA);
    cie.add_instruction(Cfi::Cfa(X86_64::RSP, 8));
    cie.add_instruction(Cfi::Offset(X86_64::RA, -8));
    let mut fde = FrameDescriptionEntry::new(Address::Constant(0), 0x2000);
    for rule in rules {
        fde.add_instruction(0, rule);
    }
    let (mut table, mut section) =
        (FrameTable::default(), gimli::write::EhFrame(EndianVec::new(LittleEndian)));
    let cie = table.add_cie(cie);
    table.add_fde(cie, fde);
    table.write_eh_frame(&mut section).unwrap();

    let (mut scene, base) = (WalkCase::of(&[Root]), Addr(0x40_0000));
    scene.program = GeneratedProgram::with_eh_frame(base, section.0.into_vec(), &mut scene.memory);
    let returns = Vec::from_iter((1..2000).map(|place| base.0 + place));
    scene.memory.put_words(scene.register(Register::RSP), &returns);
    let (chain, end) = scene.walk_by(Auto);
    (chain.len(), end, scene.memory.reads.get())
}

#[test]
fn a_register_may_stand_for_its_value_in_the_expression_of_a_cfa() {
    // DW_OP_reg7, DW_OP_plus_uconst 8.
    let rule = Cfi::CfaExpression(Expression::raw(vec![0x57, 0x23, 8]));
    assert_eq!(walk_by_costly_rules(vec![rule]).1, StackEnd::Cut(CutReason::TooDeep));
}

#[test]
fn costly_rules_end_a_walk_early() {
    assert_eq!(walk_by_costly_rules(Vec::new()).1, StackEnd::Cut(CutReason::TooDeep));
    let (frames, end, _) = walk_by_costly_rules(vec![Cfi::CfaOffset(8); 50_000]);
    assert_eq!((frames, end), (4, StackEnd::Cut(CutReason::BadRules)));

    // DW_OP_breg7 0, DW_OP_deref, DW_OP_drop: 50 times over, or with a DW_OP_skip back.
    let read = [0x77, 0, 0x06, 0x13];
    for code in [read.repeat(50), [&read[..], &[0x2f, 0xf9, 0xff]].concat()] {
        let rule =
            |number| Cfi::ValExpression(gimli::Register(number), Expression::raw(code.clone()));
        let (_, end, reads) = walk_by_costly_rules((0..7).map(rule).collect());
        assert!(
            end == StackEnd::Cut(CutReason::BadRules) && reads < 2000,
            "{end:?} after {reads} reads"
        );
    }
}

#[test]
fn garbage_rules_and_stacks_give_a_bounded_walk() {
    let mut random = fastrand::Rng::with_seed(5);
    let calls = [Root, Framed, ByExpression, Signal, ByRbx, Fixed];
    let mut whole = 0;
    for _ in 0..3000 {
        let mut scene = WalkCase::of(&calls);
        let mut eh_frame = eh_frame_bytes();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..eh_frame.len());
            eh_frame[at] = random.u8(..);
            let junk = [random.u64(..), TOP.0 - random.u64(..300)][random.usize(..2)];
            scene.memory.put_words(TOP.minus(8 * random.u64(1..36)), &[junk]);
        }
        scene.program =
            GeneratedProgram::with_eh_frame(Addr(0x40_0000), eh_frame, &mut scene.memory);
        let (chain, end) = scene.walk_by(Auto);
        assert!(chain.len() <= MAX_FRAMES && chain[0] == scene.frame.pc);
        whole += u32::from(end == StackEnd::Whole);
    }
    assert!((500..2900).contains(&whole), "{whole} walks were whole");
}

#[test]
fn a_coroutine_ends_at_the_address_that_its_library_has_planted() {
    let glibc = [0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24, 0x48, 0x85, 0xff];
    let boost = [0x48, 0x31, 0xff, 0xe8, 1, 2, 3, 4, 0xf4];
    // The byte before it is a function's last, or has no rules.
    for (code, before) in [(&glibc[..], Fixed), (&glibc, Bare), (&boost, Bare)] {
        let mut scene = WalkCase::of(&[Root, Fixed]);
        let planted = scene.program.start(before).plus(FUNCTION_LEN);
        scene.memory.put_words(scene.register(Register::RSP).plus(40), &[planted.0]);
        assert_ne!(scene.walk_by(Auto).1, StackEnd::Whole);
        scene.memory.put(planted, code);
        let (chain, end) = scene.walk_by(Auto);
        assert_eq!((&chain[1..], end), (&[Pc::Interrupted(planted)][..], StackEnd::Whole));
    }
}

#[test]
fn a_signal_trampoline_without_rules_leads_to_the_interrupted_code() {
    let mut scene = WalkCase::of(&[Root, Fixed]);
    let (sp, trampoline) = (scene.register(Register::RSP), scene.program.body(Bare).plus(8));
    let context = sp.minus(0x400);
    scene.memory.put(trampoline, &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05]);
    scene.memory.put_words(context.plus(40 + 120), &[sp.0, scene.program.body(Fixed).0]);
    scene.frame = scene.program.call(&[Fixed], context, &mut scene.memory);
    scene.memory.put_words(context.minus(8), &[trampoline.0]);
    let (chain, end) = scene.walk_by(Auto);
    let interrupted = [trampoline, scene.program.body(Fixed)].map(Pc::Interrupted);
    assert_eq!((&chain[1..3], end), (&interrupted[..], StackEnd::Whole));
}
