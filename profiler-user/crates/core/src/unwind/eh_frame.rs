//! An image's `.eh_frame`: an index of its functions, and the rule for one address.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, EhFrameOffset, EndianSlice, LittleEndian,
    Section as _, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow, X86_64,
};

use crate::addr::{ElfAddr, find_in_ranges};
use crate::unwind::CutReason;
use crate::unwind::frame::Register;
use crate::unwind::rule::{Cfa, Expression, Recovery, Rule};

/// The longest entry whose instructions a reader will run. Compilers stay below a few KiB.
const MAX_ENTRY_BYTES: usize = 256 << 10;

/// The longest CIE, which is parsed again for each entry that uses it. Real ones have some 30
/// bytes.
const MAX_COMMON_BYTES: u32 = 256;

type EhFrameSection<'a> = gimli::EhFrame<EndianSlice<'a, LittleEndian>>;

#[derive(Debug, Default)]
pub struct EhFrame {
    bytes: Box<[u8]>,
    bases: BaseAddresses,
    functions: Box<[IndexedFde]>,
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
        let section = section(&bytes);
        let mut functions = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(short_common_part)
                && fde.entry_len() + fde.cie().entry_len() <= MAX_ENTRY_BYTES
                && let (Ok(len @ 1..), Ok(entry)) = (fde.len().try_into(), fde.offset().try_into())
            {
                functions.push(IndexedFde { start: ElfAddr(fde.initial_address()), len, entry });
            }
        }
        functions.sort_unstable_by_key(|function| function.start);
        Self { functions: functions.into(), bytes, bases }
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.functions)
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
        let function = find_in_ranges(&self.functions, at, IndexedFde::range)?;
        Some(self.run(function, at, cfi).ok_or(CutReason::BadRules))
    }

    fn run(&self, function: &IndexedFde, at: ElfAddr, cfi: &mut CfiContext) -> Option<Rule> {
        let section = section(&self.bytes);
        let entry = EhFrameOffset(function.entry as usize);
        let fde =
            section.fde_from_offset(&self.bases, entry, EhFrameSection::cie_from_offset).ok()?;
        cfi.bytes_run += fde.entry_len() + fde.cie().entry_len();
        let mut rows = fde.rows(&section, &self.bases, &mut cfi.context).ok()?;
        let mut deepest = 0;
        loop {
            let row = rows.next_row().ok()??;
            deepest = deepest.max(depth(row).unwrap_or(0));
            if row.contains(at.0) {
                let return_address = row.register(fde.cie().return_address_register());
                let mut rule = Rule {
                    cfa: cfa(row.cfa())?,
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

fn section(bytes: &[u8]) -> EhFrameSection<'_> {
    let mut section = EhFrameSection::new(bytes, LittleEndian);
    section.set_address_size(8);
    section
}

fn short_common_part<'a>(
    section: &EhFrameSection<'a>,
    bases: &BaseAddresses,
    offset: EhFrameOffset,
) -> gimli::Result<CommonInformationEntry<EndianSlice<'a, LittleEndian>>> {
    let len = section.reader().slice().get(offset.0..).and_then(|rest| rest.first_chunk());
    match len.is_some_and(|len| u32::from_le_bytes(*len) <= MAX_COMMON_BYTES) {
        true => section.cie_from_offset(bases, offset),
        false => Err(gimli::Error::UnsupportedOffset),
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

fn cfa(rule: &gimli::CfaRule<usize>) -> Option<Cfa> {
    Some(match *rule {
        gimli::CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Offset(Register::from_dwarf(register.0)?, offset.try_into().ok()?)
        }
        gimli::CfaRule::Expression(found) => Cfa::Expression(expression(found)?),
    })
}

fn recovery(rule: gimli::RegisterRule<usize>) -> Option<Recovery> {
    use gimli::RegisterRule as R;
    Some(match rule {
        R::Undefined => Recovery::Undefined,
        R::SameValue => Recovery::Same,
        R::Offset(offset) => Recovery::SavedAtOffset(offset.try_into().ok()?),
        R::ValOffset(offset) => Recovery::IsOffset(offset.try_into().ok()?),
        R::Register(other) => Recovery::InRegister(Register::from_dwarf(other.0)?),
        R::Expression(found) => Recovery::SavedAtExpression(expression(found)?),
        R::ValExpression(found) => Recovery::IsExpression(expression(found)?),
        R::Architectural | R::Constant(_) => return None,
    })
}

fn expression(found: UnwindExpression<usize>) -> Option<Expression> {
    Some(Expression { start: found.offset.try_into().ok()?, len: found.length.try_into().ok()? })
}
