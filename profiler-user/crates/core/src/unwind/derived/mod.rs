//! Rules worked out from machine code, for code that states none: the assembly of numerical
//! libraries, V8's builtins, and nearly all of musl.
//!
//! Such code is taken in pieces. A piece is a function that has a symbol, or else a stretch between
//! two targets of calls. Every path through it is followed, to see which registers point into its
//! frame and where it keeps its caller's. That allocates and reads a file, so a worker does it when
//! a walk first needs it, and the readers share the result.

mod callees;
mod paths;
mod state;
#[cfg(test)]
mod tests;
mod unnamed;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use self::callees::Callees;
use super::eh_frame::EhFrame;
use super::rule::Rule;
use super::rules::PlainFunction;
use crate::addr::{ElfAddr, find_in_ranges};

const MAX_PIECE_BYTES: u64 = 256 << 10;
const MAX_RULES_OF_PIECE: usize = 1024;

/// Until its piece is worked out, each sample costs the target a copy of its stack. But to work out all
/// pieces holds up the process's worker, and most programs need few. So that is done once the image has
/// been asked for one piece for each so many bytes, unless it is too large.
const AT_ONCE_BYTES_PER_REQUEST: u64 = 8 << 10;
const MAX_AT_ONCE_BYTES: u64 = 1 << 20;

/// An image's machine code, by the addresses that the image states.
pub trait ImageCode {
    fn read_code(&self, at: ElfAddr, into: &mut [u8]) -> Option<()>;

    /// Where it has instructions. Without these, only functions with symbols get rules.
    fn code_ranges(&self) -> Vec<Range<ElfAddr>>;
}

/// One piece's rules.
#[derive(Debug, Default)]
pub struct DerivedRules {
    /// Each has an index into `rules`.
    rows: Box<[(Range<ElfAddr>, u16)]>,
    rules: Box<[Rule]>,
}

impl DerivedRules {
    fn of(piece: &Range<ElfAddr>, is_named: bool, callees: &mut Callees) -> Option<Self> {
        let len = piece.end.above(piece.start).filter(|len| *len <= MAX_PIECE_BYTES)?;
        let mut code = vec![0; len as usize];
        callees.code.read_code(piece.start, &mut code)?;
        let (mut rows, mut rules) = (Vec::<(Range<ElfAddr>, u16)>::new(), Vec::new());
        for (range, state) in paths::follow(&code, piece.start, is_named, callees) {
            let Some(rule) = state.rule() else { continue };
            let index = rules.iter().rposition(|known| *known == rule).or_else(|| {
                (rules.len() < MAX_RULES_OF_PIECE).then(|| rules.push(rule))?;
                Some(rules.len() - 1)
            })? as u16;
            match rows.last_mut() {
                // A jump has led into the middle of an instruction, such as past a prefix.
                Some((last, _)) if range.start < last.end => {}
                Some((last, same)) if last.end == range.start && *same == index => {
                    last.end = range.end;
                }
                _ => rows.push((range, index)),
            }
        }
        Some(Self { rows: rows.into(), rules: rules.into() })
    }

    /// Whether the code was not understood at all.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn rule_at(&self, at: ElfAddr) -> Option<&Rule> {
        let (_, index) = find_in_ranges(&self.rows, at, |(range, _)| range.clone())?;
        self.rules.get(usize::from(*index))
    }
}

#[derive(Debug)]
struct Piece {
    range: Range<ElfAddr>,
    rules: OnceLock<DerivedRules>,
}

impl From<Range<ElfAddr>> for Piece {
    fn from(range: Range<ElfAddr>) -> Self {
        Self { range, rules: OnceLock::new() }
    }
}

/// What is known of the code at an address for which its image states no rule.
pub enum Derived<'a> {
    Rules(&'a DerivedRules),
    NotYet,
    /// It lies in no piece.
    Never,
}

/// All of an image's code that states no rules.
#[derive(Debug)]
pub struct Pieces {
    named: Box<[Piece]>,
    unnamed: OnceLock<Box<[Piece]>>,
    requests: AtomicU64,
}

impl Pieces {
    pub fn new(functions: &[PlainFunction]) -> Self {
        let named = functions.iter().map(|function| function.range.clone().into()).collect();
        Self { named, unnamed: OnceLock::new(), requests: AtomicU64::new(0) }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.named)
    }

    pub fn at(&self, at: ElfAddr) -> Derived<'_> {
        let piece = match (piece_at(&self.named, at), self.unnamed.get()) {
            (None, None) => return Derived::NotYet,
            (named, unnamed) => named.or_else(|| piece_at(unnamed?, at)),
        };
        piece.map_or(Derived::Never, |own| own.rules.get().map_or(Derived::NotYet, Derived::Rules))
    }

    /// Acts as if the function at `at` had not been understood.
    #[cfg(test)]
    pub fn give_up(&self, at: ElfAddr) {
        piece_at(&self.named, at).unwrap().rules.get_or_init(DerivedRules::default);
    }

    /// Afterwards, `at` is no longer [`Derived::NotYet`].
    pub fn derive(&self, at: ElfAddr, stated: &EhFrame, code: &dyn ImageCode) {
        let unnamed = self.unnamed.get_or_init(|| {
            let named = Vec::from_iter(self.named.iter().map(|piece| piece.range.clone()));
            unnamed::pieces(code, stated, &named).into_iter().map(Piece::from).collect()
        });
        let all = || {
            let named = self.named.iter().map(|piece| (piece, true));
            named.chain(unnamed.iter().map(|piece| (piece, false)))
        };
        let lengths = all().filter_map(|(piece, _)| piece.range.end.above(piece.range.start));
        let requests = self.requests.fetch_add(1, Ordering::Relaxed) + 1;
        let allowed = requests.saturating_mul(AT_ONCE_BYTES_PER_REQUEST).min(MAX_AT_ONCE_BYTES);
        let at_once = lengths.fold(0, u64::saturating_add) <= allowed;
        let mut callees = Callees::new(code);
        for (piece, is_named) in all().filter(|(piece, _)| at_once || piece.range.contains(&at)) {
            piece.rules.get_or_init(|| {
                DerivedRules::of(&piece.range, is_named, &mut callees).unwrap_or_default()
            });
        }
    }
}

fn piece_at(pieces: &[Piece], at: ElfAddr) -> Option<&Piece> {
    find_in_ranges(pieces, at, |piece| piece.range.clone())
}
