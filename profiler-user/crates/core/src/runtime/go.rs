//! Unwind rules for Go code, which EGo and the library OSes run.
//!
//! Go's linker writes a table of functions that gives the depth of the stack at each instruction,
//! and the rules come from that table. Frame pointers alone would skip the caller of a leaf.

use std::ops::Range;

use super::{Corrections, Hints, HostProcess, Runtime};
use crate::addr::ElfAddr;
use crate::image::{GoFunction, GoTable, Image};
use crate::unwind::{Correction, Recovery, Register};

/// A function has about five stretches of code with one depth, and many functions may share one
/// long list of them.
const MAX_STRETCHES: usize = 2 << 20;

const PUSH_RBP: u8 = 0x55;
const MOV_RBP_RSP: [u8; 3] = [0x48, 0x89, 0xe5];

pub struct Go;

impl Runtime for Go {
    fn inspect(&self, _host: &HostProcess) -> Option<Hints> {
        None
    }

    fn corrections(&self, image: &Image) -> Corrections {
        let table = image.content.source().and_then(|file| GoTable::read(file, &image.headers));
        let functions = table.iter().flat_map(GoTable::functions);
        functions.flat_map(|function| rules(&function, image)).take(MAX_STRETCHES).collect()
    }
}

fn rules(function: &GoFunction, image: &Image) -> Corrections {
    let whole = |correction| vec![(function.range.clone(), correction)];
    let depths = function.depths().take(MAX_STRETCHES);
    match function.name {
        _ if function.is_outermost => whole(Correction::Outermost),
        // These leave the goroutine for good. Its stack may move, or run on another thread.
        b"runtime.mcall" | b"runtime.morestack" => whole(Correction::Outermost),
        // A call from C may move the stack that the C code was called from.
        b"runtime.cgocallback" => whole(Correction::NoCaller),
        // A signal handler has made these look called by the code that it interrupted.
        b"runtime.asyncPreempt" | b"runtime.sigpanic" => depths
            .map(|(code, depth)| {
                let sp = Recovery::IsOffset(depth.saturating_add(8));
                (code, Correction::Intact { pc: Recovery::SavedAtOffset(depth), sp })
            })
            .collect(),
        _ => {
            let framed_from = framed_from(function, image);
            let by_depth = |(code, depth): (Range<ElfAddr>, i32)| {
                let saved_rbp = framed_from.filter(|_| depth > 0).map(|_| -16);
                let size = depth.saturating_add(8);
                (code, Correction::Plain { base: Register::RSP, size, saved_rbp })
            };
            if !function.writes_sp {
                return depths.map(by_depth).collect();
            }
            // It works on the system's stack, and only rbp leads back.
            let Some(framed_from) = framed_from else { return whole(Correction::NoCaller) };
            let by_rbp = Correction::Plain { base: Register::RBP, size: 16, saved_rbp: Some(-16) };
            let framed = function.depths().take(MAX_STRETCHES).filter(|(_, depth)| *depth > 0);
            let framed = framed.map(|(code, _)| (code.start.max(framed_from)..code.end, by_rbp));
            framed.chain(depths.map(by_depth)).collect()
        }
    }
}

/// The end of the `push rbp` and `mov rbp, rsp` with which frames begin from Go 1.21 on.
fn framed_from(function: &GoFunction, image: &Image) -> Option<ElfAddr> {
    let (pushed, 8) = function.depths().nth(1)? else { return None };
    let mut code = [0; 4];
    image.read(ElfAddr(pushed.start.0 - 1), &mut code)?;
    matches!(code, [PUSH_RBP, rest @ ..] if rest == MOV_RBP_RSP).then(|| pushed.start.plus(3))
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::*;
    use crate::image::Content;
    use crate::runtime::routine::fake::{assemble, caller, stored, value};
    use crate::unwind::{CutReason, StackEnd};

    const FRAMED: &str = "nop; push rbp; at {}_pushed; mov rbp, rsp; sub rsp, 24; at {}_body; nop
        add rsp, 24; pop rbp; at {}_returning; ret";
    /// Pairs of a change in depth, doubled, and a length in bytes.
    const FRAMED_DEPTHS: &str = "2, 2, 16, 7, 48, 5, 47, 1, 15, 1";

    /// The name, the flags, the code and the depths.
    const FUNCTIONS: [(&str, u8, &str, &str); 7] = [
        ("main.leaf", 0, "nop; at {}_body; ret", "2, 2"),
        ("main.framed", 0, FRAMED, FRAMED_DEPTHS),
        ("runtime.systemstack", 2, FRAMED, FRAMED_DEPTHS),
        ("runtime.asyncPreempt", 0, FRAMED, FRAMED_DEPTHS),
        ("runtime.mcall", 2, FRAMED, FRAMED_DEPTHS),
        ("runtime.goexit", 1, "nop; at {}_body; ret", "2, 2"),
        ("gogo", 2, "nop; at {}_body; ret", "2, 2"),
    ];

    /// Its labels begin with the last part of each name.
    fn program(text_in_table: bool, symbols: bool) -> Image {
        let [mut code, mut names, mut depths, mut index, mut records] = [""; 5].map(String::from);
        for (n, (name, flags, body, changes)) in FUNCTIONS.into_iter().enumerate() {
            let body = body.replace("{}", name.rsplit('.').next().unwrap());
            writeln!(code, ".Lf{n}: {body}").unwrap();
            writeln!(names, ".Ln{n}: .asciz \"{name}\"").unwrap();
            writeln!(depths, ".Ld{n}: .byte {changes}, 0").unwrap();
            writeln!(index, ".long .Lf{n} - .Lf0, .Lr{n} - .Lindex").unwrap();
            let fields = format!(".Lf{n} - .Lf0, .Ln{n} - .Ln0, 0, 0, .Ld{n} - .Ldepths");
            writeln!(records, ".Lr{n}: .long {fields}, 0, 0, 0, 0, 0, {flags} * 256").unwrap();
        }
        let (count, text) = (FUNCTIONS.len(), if text_in_table { ".Lf0" } else { "0" });
        let source = format!(
            r#"{code} .Lend:
            .section .go.buildinfo, "aw"; .quad 0
            .section .go.module, "aw"; .zero 176; .quad .Lf0
            .section .gopclntab, "aw"; .Lt: .long 0xfffffff1, 0x08010000
            .quad {count}, 0, {text}, .Ln0 - .Lt, 0, 0, .Ldepths - .Lt, .Lindex - .Lt
            {names} .Ldepths: .byte 0; {depths} .Lindex: {index} .long .Lend - .Lf0; {records}"#
        );
        assemble(&source, symbols)
    }

    #[test]
    fn each_instruction_has_its_caller() {
        let (sp, rbp) = (|at| stored(value(Register::RSP, at)), value(Register::RBP, 0));
        let cases = [
            ("leaf_body", Ok([sp(0), rbp])),
            ("framed_pushed", Ok([sp(8), sp(0)])),
            ("framed_body", Ok([sp(32), sp(24)])),
            ("framed_returning", Ok([sp(0), rbp])),
            ("systemstack_pushed", Ok([sp(8), sp(0)])),
            ("systemstack_body", Ok([stored(rbp + 8), stored(rbp)])),
            ("systemstack_returning", Ok([sp(0), rbp])),
            ("asyncPreempt_body", Ok([sp(32), rbp])),
            ("mcall_body", Err(StackEnd::Whole)),
            ("goexit_body", Err(StackEnd::Whole)),
            ("gogo_body", Err(StackEnd::Cut(CutReason::NoRules))),
        ];
        for image in [program(true, true), program(false, true)] {
            for (label, expected) in cases {
                assert_eq!(caller(&image, label), expected, "{label}");
            }
        }
    }

    #[test]
    fn a_stripped_program_has_its_names() {
        let image = program(true, false);
        let names: Vec<_> = image.symbols.iter().map(|symbol| image.symbols.name(symbol)).collect();
        assert_eq!(names, FUNCTIONS.map(|(name, ..)| name));
        assert!(image.debug_file.is_some());
    }

    #[test]
    fn a_damaged_table_gives_fewer_rules_and_no_panic() {
        let image = program(true, false);
        let source = image.content.source().unwrap();
        let table = image.headers.sections(source).unwrap().named(".gopclntab").unwrap();
        let Content::File(file) = &image.content else { panic!() };
        let whole = source.bytes(Default::default(), file.size().unwrap()).unwrap();
        let (count, mut random) = (Go.corrections(&image).len(), fastrand::Rng::with_seed(19));
        let as_many = (0..1000).filter(|_| {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..6) {
                let at = table.offset.plus(random.u64(..table.len)).0 as usize;
                bytes[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            let damaged = Image::load("x".into(), Content::Generated(bytes), |_| None).unwrap();
            Go.corrections(&damaged).len() == count
        });
        assert!((100..1000).contains(&as_many.count()));
    }
}
