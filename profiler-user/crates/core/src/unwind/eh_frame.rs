//! The unwind rules that an image states: an index of its functions, and the rule for one address.
//!
//! Most are in `.eh_frame`. A program built without unwind tables has them in `.debug_frame`, in
//! nearly the same format. The PLT's stubs get theirs from their instructions.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, EndianSlice, LittleEndian, Section, UnwindContext, UnwindExpression,
    UnwindOffset, UnwindSection, UnwindTableRow, X86_64,
};

use crate::addr::{ElfAddr, find_in_ranges};
use crate::unwind::CutReason;
use crate::unwind::frame::Register;
use crate::unwind::rule::{Cfa, Expression, Recovery, Rule};

/// The longest entry whose instructions a reader will run. Compilers stay below a few KiB.
const MAX_ENTRY_BYTES: usize = 256 << 10;

/// The longest CIE, which is parsed again for each entry that uses it. Real ones have some 30
/// bytes.
const MAX_COMMON_BYTES: u64 = 256;

/// Real images have a handful.
const MAX_CODE_SECTIONS: usize = 64;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Debug, Default)]
pub struct EhFrame {
    /// This is `.eh_frame`, and then `.debug_frame`. Entries and expressions count from its start.
    bytes: Box<[u8]>,
    debug_frame_at: usize,
    bases: BaseAddresses,
    functions: Box<[IndexedFde]>,
    /// The PLT's code, with the number of words above the return address.
    stubs: Box<[(Range<ElfAddr>, u8)]>,
}

#[derive(Debug)]
struct IndexedFde {
    start: ElfAddr,
    len: u32,
    entry: u32,
}

impl IndexedFde {
    fn range(&self) -> Range<ElfAddr> {
        self.start..self.start.plus(self.len.into())
    }
}

/// Scratch space for running an entry's instructions, so that a lookup allocates nothing.
pub struct CfiContext {
    context: UnwindContext<usize, RowStorage>,
    /// The length of the entries that it has run since somebody last cleared this.
    pub bytes_run: usize,
}

struct RowStorage;

impl gimli::UnwindContextStorage<usize> for RowStorage {
    type Rules = [(gimli::Register, gimli::RegisterRule<usize>); 40];
    type Stack = Box<[UnwindTableRow<usize, Self>; 8]>;
}

impl Default for CfiContext {
    fn default() -> Self {
        Self { context: UnwindContext::new_in(), bytes_run: 0 }
    }
}

impl CfiContext {
    /// Whether the current walk has run as many bytes of entries as it may.
    pub(crate) fn is_over_budget(&self) -> bool {
        self.bytes_run > MAX_ENTRY_BYTES
    }
}

impl EhFrame {
    /// Indexes the section that the image places at `address`. Entries that do not parse are
    /// left out, so their functions have no rules.
    pub fn new(bytes: Box<[u8]>, address: ElfAddr) -> Self {
        let bases = BaseAddresses::default().set_eh_frame(address.0);
        let functions = index(&eh_frame(&bytes), &bases, 0).into();
        Self { functions, debug_frame_at: bytes.len(), bytes, bases, stubs: Box::default() }
    }

    /// Adds the functions that have no rules yet. `code` are the image's sections of code.
    pub(crate) fn add_debug_frame(&mut self, bytes: &[u8], code: &[Range<ElfAddr>]) {
        let mut added = index(&debug_frame(bytes), &self.bases, self.debug_frame_at);
        // The entry of a function that the linker has discarded stays, with an address near 0.
        added.retain(|function| {
            let Range { start, end } = function.range();
            let is_live = |code: &Range<ElfAddr>| code.start <= start && end <= code.end;
            start.0 > 0
                && code.iter().take(MAX_CODE_SECTIONS).any(is_live)
                && self.function_at(start).is_none()
                && end <= self.gap_at(start).end
        });
        if !added.is_empty() {
            added.extend(std::mem::take(&mut self.functions));
            added.sort_unstable_by_key(|function| function.start);
            self.functions = added.into();
            self.bytes = [&self.bytes[..self.debug_frame_at], bytes].concat().into();
        }
    }

    /// `stubs` must be sorted. They come before a linker's own rules, which fit only one layout.
    pub(crate) fn add_stubs(&mut self, stubs: Vec<(Range<ElfAddr>, u8)>) {
        self.stubs = stubs.into();
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.functions) + size_of_val(&*self.stubs)
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn function_starts(&self) -> impl Iterator<Item = ElfAddr> {
        self.functions.iter().map(|function| function.start)
    }

    /// The function with rules that holds `at`.
    pub fn function_at(&self, at: ElfAddr) -> Option<Range<ElfAddr>> {
        find_in_ranges(&self.functions, at, IndexedFde::range).map(IndexedFde::range)
    }

    /// The stretch without rules that holds `at`, which itself has none.
    pub(crate) fn gap_at(&self, at: ElfAddr) -> Range<ElfAddr> {
        let after = self.functions.partition_point(|function| function.start <= at);
        let start = self.functions[..after].last().map_or(ElfAddr(0), |before| before.range().end);
        start..self.functions.get(after).map_or(ElfAddr(u64::MAX), |next| next.start)
    }

    pub(crate) fn expression(&self, expression: Expression) -> &[u8] {
        &self.bytes[expression.start as usize..][..expression.len.into()]
    }

    /// The rule at `at`, or `None` if no entry covers it.
    pub(crate) fn rule_at(
        &self,
        at: ElfAddr,
        cfi: &mut CfiContext,
    ) -> Option<Result<Rule, CutReason>> {
        if let Some((_, words)) = find_in_ranges(&self.stubs, at, |(code, _)| code.clone()) {
            return Some(Ok(Rule {
                cfa: Cfa::Offset(Register::RSP, 8 + 8 * i32::from(*words)),
                return_address: Recovery::SavedAtOffset(-8),
                registers: [Recovery::Same; Register::COUNT],
                is_signal_frame: false,
            }));
        }
        let entry = find_in_ranges(&self.functions, at, IndexedFde::range)?.entry as usize;
        let (first, second) = self.bytes.split_at(self.debug_frame_at);
        let rule = match entry.checked_sub(first.len()) {
            None => self.run((&eh_frame(first), 0), entry, at, cfi),
            Some(entry) => self.run((&debug_frame(second), first.len()), entry, at, cfi),
        };
        Some(rule.ok_or(CutReason::BadRules))
    }

    /// The section begins at `base` within our bytes.
    fn run<'a, S: UnwindSection<Bytes<'a>>>(
        &self,
        (section, base): (&S, usize),
        entry: usize,
        at: ElfAddr,
        cfi: &mut CfiContext,
    ) -> Option<Rule> {
        let fde = section.fde_from_offset(&self.bases, entry.into(), S::cie_from_offset).ok()?;
        cfi.bytes_run += fde.entry_len() + fde.cie().entry_len();
        let mut rows = fde.rows(section, &self.bases, &mut cfi.context).ok()?;
        let mut deepest = 0;
        loop {
            let row = rows.next_row().ok()??;
            deepest = deepest.max(depth(row).unwrap_or(0));
            if row.contains(at.0) {
                let return_address = row.register(fde.cie().return_address_register());
                let recovery = |rule| recovery(rule, base);
                let mut rule = Rule {
                    cfa: cfa(row.cfa(), base)?,
                    return_address: return_address.map_or(Some(Recovery::Same), recovery)?,
                    registers: [Recovery::Same; Register::COUNT],
                    is_signal_frame: fde.is_signal_trampoline(),
                };
                for (number, saved) in row.registers() {
                    if let Some(register) = Register::from_dwarf(number.0)
                        && !was_popped(saved, depth(row), deepest)
                    {
                        rule.registers[register.index()] = recovery(saved.clone())?;
                    }
                }
                return Some(rule);
            }
        }
    }
}

fn eh_frame(bytes: &[u8]) -> gimli::EhFrame<Bytes<'_>> {
    let mut section = gimli::EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section
}

fn debug_frame(bytes: &[u8]) -> gimli::DebugFrame<Bytes<'_>> {
    let mut section = gimli::DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section
}

/// The sorted functions of a section that begins at `base` within our bytes.
fn index<'a, S>(section: &S, bases: &BaseAddresses, base: usize) -> Vec<IndexedFde>
where
    S: UnwindSection<Bytes<'a>> + Section<Bytes<'a>>,
{
    let short_common_part = |section: &S, bases: &BaseAddresses, offset: S::Offset| {
        let rest = section.reader().slice().get(UnwindOffset::into(offset)..);
        match rest.and_then(entry_len).is_some_and(|len| len <= MAX_COMMON_BYTES) {
            true => section.cie_from_offset(bases, offset),
            false => Err(gimli::Error::UnsupportedOffset),
        }
    };
    let mut functions = Vec::new();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(fde) = partial.parse(short_common_part)
            && fde.entry_len() + fde.cie().entry_len() <= MAX_ENTRY_BYTES
            && let (Ok(len @ 1..), Ok(entry)) =
                (fde.len().try_into(), (base + fde.offset()).try_into())
        {
            functions.push(IndexedFde { start: ElfAddr(fde.initial_address()), len, entry });
        }
    }
    functions.sort_unstable_by_key(|function| function.start);
    functions
}

/// The length with which an entry begins. With `-gdwarf64` it follows a word of ones.
fn entry_len(entry: &[u8]) -> Option<u64> {
    match entry.split_first_chunk()? {
        ([0xff, 0xff, 0xff, 0xff], rest) => rest.first_chunk().copied().map(u64::from_le_bytes),
        (len, _) => Some(u32::from_le_bytes(*len).into()),
    }
}

/// How far rsp lies below the CFA, if the row says so.
fn depth(row: &UnwindTableRow<usize, RowStorage>) -> Option<i64> {
    match *row.cfa() {
        gimli::CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => Some(offset),
        _ => None,
    }
}

/// Compilers leave a register's rule in force after the epilogue has popped it. Its slot then
/// lies below rsp, outside any copy of the stack, and the register itself has the value. A slot
/// below the deepest rsp so far was never pushed: that one is a save in the red zone.
fn was_popped(saved: &gimli::RegisterRule<usize>, depth: Option<i64>, deepest: i64) -> bool {
    matches!((saved, depth), (gimli::RegisterRule::Offset(offset), Some(depth))
        if offset.saturating_add(depth) < 0 && offset.saturating_add(deepest) >= 0)
}

fn cfa(rule: &gimli::CfaRule<usize>, base: usize) -> Option<Cfa> {
    Some(match *rule {
        gimli::CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Offset(Register::from_dwarf(register.0)?, offset.try_into().ok()?)
        }
        gimli::CfaRule::Expression(found) => Cfa::Expression(expression(found, base)?),
    })
}

fn recovery(rule: gimli::RegisterRule<usize>, base: usize) -> Option<Recovery> {
    use gimli::RegisterRule as R;
    Some(match rule {
        R::Undefined => Recovery::Undefined,
        R::SameValue => Recovery::Same,
        R::Offset(offset) => Recovery::SavedAtOffset(offset.try_into().ok()?),
        R::ValOffset(offset) => Recovery::IsOffset(offset.try_into().ok()?),
        R::Register(other) => Recovery::InRegister(Register::from_dwarf(other.0)?),
        R::Expression(found) => Recovery::SavedAtExpression(expression(found, base)?),
        R::ValExpression(found) => Recovery::IsExpression(expression(found, base)?),
        R::Architectural | R::Constant(_) => return None,
    })
}

fn expression(found: UnwindExpression<usize>, base: usize) -> Option<Expression> {
    Some(Expression {
        start: (base + found.offset).try_into().ok()?,
        len: found.length.try_into().ok()?,
    })
}
