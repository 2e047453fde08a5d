//! Hand-written assembly, described by the instructions at which its frame changes.
//!
//! A pattern is bytes in hexadecimal, with `..` for any byte. A `|` in it marks where a stage
//! begins; with none, that is after the whole pattern.

use std::ops::Range;

use super::Corrections;
use crate::addr::ElfAddr;
use crate::image::Image;
use crate::unwind::{Correction, Register};

/// A longer function is not taken for a hand-written routine.
const MAX_BYTES: u64 = 2048;

/// Builds that are hardened against load value injection have this instruction after each load.
const LFENCE: &[u8] = &[0x0f, 0xae, 0xe8];

/// The stated rules hold, or else those of a leaf.
pub const STATED: Option<Correction> = None;
pub const NO_CALLER: Option<Correction> = Some(Correction::NoCaller);

/// rbp points at the frame.
pub const FRAMED: Option<Correction> =
    Some(Correction::Plain { base: Register::RBP, size: 16, saved_rbp: Some(-16) });

/// This many words lie above the return address, and rbp is the caller's.
pub const fn pushed(words: i32) -> Option<Correction> {
    Some(Correction::Plain { base: Register::RSP, size: 8 + 8 * words, saved_rbp: None })
}

/// A pattern, and what holds from there on. The first has an empty pattern.
pub type Stage = (&'static str, Option<Correction>);

/// The corrections for those of `routines` that the image has a symbol for. One that states no size
/// ends at the next symbol.
pub fn by_name(image: &Image, routines: &[(&str, &[Stage])]) -> Corrections {
    let named = |name| Routine::read(image, image.symbols.at(image.symbol(name)?.start)?.range());
    let found = routines.iter().filter_map(|(name, stages)| Some(named(name)?.corrections(stages)));
    found.flatten().collect()
}

pub struct Routine {
    pub range: Range<ElfAddr>,
    has_rules: bool,
    /// The routine's bytes, without fences.
    code: Vec<u8>,
    /// The address after each byte of `code`.
    ends: Vec<ElfAddr>,
}

impl Routine {
    pub fn read(image: &Image, range: Range<ElfAddr>) -> Option<Self> {
        let len = range.end.above(range.start).filter(|len| *len <= MAX_BYTES)?;
        let bytes = image.bytes(range.start, len)?;
        let has_rules = image.rules.eh_frame.function_at(range.start).is_some();
        Some(Self { has_rules, ..Self::new(range.start, &bytes) })
    }

    fn new(start: ElfAddr, bytes: &[u8]) -> Self {
        let (mut code, mut ends, mut at) = (Vec::new(), Vec::new(), 0);
        while at < bytes.len() {
            if bytes[at..].starts_with(LFENCE) {
                at += LFENCE.len();
            } else {
                code.push(bytes[at]);
                at += 1;
                ends.push(start.plus(at as u64));
            }
        }
        Self { range: start..start.plus(bytes.len() as u64), has_rules: true, code, ends }
    }

    pub fn has(&self, pattern: &Pattern) -> bool {
        pattern.find(&self.code).is_some()
    }

    /// Each stage is looked for after the one before. Where one is missing, this is a version that
    /// we do not know: the stage before may end anywhere, so from its start no caller is given.
    pub fn corrections(&self, stages: &[Stage]) -> Corrections {
        let mut starts: Vec<(ElfAddr, Option<Correction>)> = Vec::new();
        let mut done = 0;
        for &(pattern, correction) in stages {
            let Some(further) = Pattern::new(pattern).find(&self.code[done..]) else {
                let start = starts.pop().map_or(self.range.start, |(start, _)| start);
                starts.push((start, NO_CALLER));
                break;
            };
            done += further;
            let correction = correction.or(pushed(0).filter(|_| !self.has_rules));
            starts.push((*self.ends[..done].last().unwrap_or(&self.range.start), correction));
        }
        let ends = starts.iter().skip(1).map(|(start, _)| *start).chain([self.range.end]);
        let stages = starts.iter().zip(ends);
        stages.filter_map(|(&(start, correction), end)| Some((start..end, correction?))).collect()
    }
}

pub struct Pattern {
    bytes: Vec<Option<u8>>,
    mark: usize,
}

impl Pattern {
    pub fn new(text: &'static str) -> Self {
        let byte =
            |word| (word != "..").then(|| u8::from_str_radix(word, 16).expect("it is our own"));
        let bytes: Vec<_> = text.split_whitespace().filter(|word| *word != "|").map(byte).collect();
        Self {
            mark: text.split_whitespace().position(|word| word == "|").unwrap_or(bytes.len()),
            bytes,
        }
    }

    /// Where the mark lies in the first match.
    fn find(&self, code: &[u8]) -> Option<usize> {
        let is_at = |start: &usize| {
            self.bytes
                .iter()
                .zip(&code[*start..])
                .all(|(wanted, byte)| wanted.is_none_or(|wanted| wanted == *byte))
        };
        (0..=code.len().checked_sub(self.bytes.len())?).find(is_at).map(|start| start + self.mark)
    }
}

#[cfg(any(test, feature = "testing"))]
#[cfg_attr(not(test), expect(dead_code, reason = "other crates only assemble"))]
pub mod fake {
    use super::*;
    use crate::addr::{Addr, Bias};
    use crate::image::example::read_file;
    use crate::memory::{Memory, ReadError};
    use crate::unwind::{
        CodeRange, FrameState, MappedRules, Pc, RecentFirst, StackEnd, UnwindMethod, Unwinder,
        WalkInput,
    };

    /// `function` begins one that states the rules of a leaf, and `at` exports a label. So does
    /// `place`, but as data, which does not end a routine that has only a symbol.
    const MACROS: &str = r"
        .intel_syntax noprefix
        .macro at name; .globl \name; \name:; .endm
        .macro place name; at \name; .type \name, @object; .endm
        .macro function; .cfi_startproc; endbr64; .endm
        .macro end_function; .cfi_endproc; .endm
    ";

    /// A library with every runtime's corrections. Unless it has `symbols`, only exports are named.
    #[expect(
        clippy::disallowed_types,
        clippy::disallowed_methods,
        reason = "it runs a real assembler"
    )]
    pub fn assemble(source: &str, symbols: bool) -> Image {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.s"), [MACROS, source, "\n"].concat()).unwrap();
        let mut cc = std::process::Command::new("cc");
        cc.args(["-shared", "-nostdlib", "-Wl,--eh-frame-hdr", "-o", "a.so", "a.s"])
            .args((!symbols).then_some("-s"));
        assert!(cc.current_dir(&folder).status().unwrap().success());
        let file = read_file(&folder.path().join("a.so"));
        Image::load("a.so".into(), file, |_| None).unwrap().corrected(crate::runtime::corrections)
    }

    /// What `register` holds in [`caller`], plus `offset`.
    pub fn value(register: Register, offset: i64) -> u64 {
        ((register.index() as u64 + 1) << 32).wrapping_add_signed(offset)
    }

    /// What memory holds at `address` in [`caller`].
    pub fn stored(address: u64) -> u64 {
        address + (1 << 40)
    }

    /// Memory in which each word tells its own address.
    struct AddressEcho;

    impl Memory for AddressEcho {
        fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
            for (to, byte) in into.iter_mut().zip(stored(at.0).to_le_bytes()) {
                *to = byte;
            }
            Ok(())
        }
    }

    /// The rip and rbp of the caller of code that was interrupted at `label`, or how its walk ends.
    pub fn caller(image: &Image, label: &str) -> Result<[u64; 2], StackEnd> {
        let loaded = MappedRules { rules: image.rules.clone(), bias: Bias::default() };
        let map = [CodeRange { range: Addr(0)..Addr(1 << 20), image: Some(loaded) }];
        let pc = Pc::Interrupted(loaded_at(image, label));
        let mut frame = Register::all()
            .fold(FrameState::new(pc), |frame, register| frame.with(register, value(register, 0)));
        let target = WalkInput {
            map: &RecentFirst::new(&map),
            stack: &AddressEcho,
            code: &AddressEcho,
            entry: None,
        };
        match Unwinder::new(UnwindMethod::Auto).walk(&mut frame, 0, &target, &mut Vec::new()) {
            StackEnd::NotReady => {
                Ok([frame.pc.addr().0, frame.value(Register::RBP, &AddressEcho).unwrap()])
            }
            end => Err(end),
        }
    }

    fn loaded_at(image: &Image, label: &str) -> Addr {
        Bias::default().apply(image.symbol(label).expect(label).start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAGES: &[Stage] = &[("", STATED), ("53", pushed(1)), ("e8 .. 5b | c3", pushed(0))];

    fn stages(code: &[u8]) -> Vec<(Range<u64>, Option<Correction>)> {
        let corrections = Routine::new(ElfAddr(100), code).corrections(STAGES).into_iter();
        corrections
            .map(|(range, correction)| (range.start.0..range.end.0, Some(correction)))
            .collect()
    }

    #[test]
    fn a_fence_changes_no_stage() {
        assert_eq!(
            stages(&[0x53, 0xe8, 7, 0x5b, 0xc3]),
            [(101..104, pushed(1)), (104..105, pushed(0))]
        );
        assert_eq!(
            stages(&[0x53, 0xe8, 7, 0x5b, 0x0f, 0xae, 0xe8, 0xc3]),
            [(101..104, pushed(1)), (104..108, pushed(0))]
        );
    }

    #[test]
    fn a_stage_whose_end_is_missing_gives_no_caller() {
        assert_eq!(stages(&[0x53, 0xe8, 7, 0x5d, 0xc3]), [(101..105, NO_CALLER)]);
        assert_eq!(stages(&[0x90, 0xc3]), [(100..102, NO_CALLER)]);
    }

    #[test]
    fn any_code_gives_ordered_ranges_within_itself() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces: [&[u8]; 5] = [&[0x53], &[0xe8], &[0x5b, 0xc3], LFENCE, &[0x0f]];
        for _ in 0..5000 {
            let code = (0..random.usize(..12)).flat_map(|_| pieces[random.usize(..5)]);
            let code: Vec<_> = code.copied().collect();
            let edges = stages(&code).into_iter().flat_map(|(range, _)| [range.start, range.end]);
            assert!([100].into_iter().chain(edges).chain([100 + code.len() as u64]).is_sorted());
        }
    }
}
