//! The stubs through which code calls a function whose address is known only at run time.
//!
//! They have no symbols, and only GNU's linkers give them unwind rules. Each linker has several
//! layouts, so we read the instructions. A stub jumps through a slot of the GOT, and the relocation
//! of that slot names the function. For lazy binding, a stub pushes the number of its relocation
//! and goes on to the table's header, which pushes one more word.

use std::ops::Range;

use goblin::elf::reloc::{R_X86_64_GLOB_DAT, R_X86_64_IRELATIVE, R_X86_64_JUMP_SLOT};
use goblin::elf::section_header::{SHT_DYNSYM, SHT_RELA};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
use rustc_hash::FxHashMap;

use super::elf::{string_at, symbol_table};
use super::mini_debug::Table;
use super::stub::up_to_name_bytes;
use super::{Extent, Headers, Sections, Source, Symbols};
use crate::addr::ElfAddr;
use crate::unwind::is_padding;

/// This follows the function's name in that of its stub.
pub const SUFFIX: &str = "@plt";

const SECTIONS: [&str; 5] = [".plt", ".plt.sec", ".plt.got", ".plt.bnd", ".iplt"];

/// The ABI's name for the table. We give it to the header, which serves all functions.
const HEADER_NAME: &[u8] = b"_PROCEDURE_LINKAGE_TABLE_";

/// A large C++ library has some tens of thousands of stubs, of 16 bytes each.
const MAX_SECTION_BYTES: u64 = 4 << 20;
const MAX_NAME_BYTES: usize = 32 << 20;
const MAX_RELOCATION_BYTES: u64 = 256 << 20;

const RELOCATION_BYTES: usize = 24;
const CHUNK_BYTES: u64 = 4096 * RELOCATION_BYTES as u64;

#[derive(Default)]
pub struct Plt {
    stubs: Vec<Stub>,
    /// The code, with the number of words that lie on the stack above the return address there.
    pub pushed: Vec<(Range<ElfAddr>, u8)>,
}

struct Stub {
    code: Range<ElfAddr>,
    target: Option<Target>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Target {
    Slot(ElfAddr),
    /// An index into `.rela.plt`.
    Relocation(u32),
    Loader,
}

#[derive(Clone, Copy)]
enum Callee {
    /// An index into `.dynsym`.
    Symbol(usize),
    /// The function that chooses among the versions of an indirect function.
    Resolver(ElfAddr),
}

impl Plt {
    pub fn read(file: &dyn Source, headers: &Headers, sections: &Sections) -> Self {
        let mut plt = Self::default();
        let found = SECTIONS.iter().filter_map(|name| sections.header(name));
        let found = found
            .filter(|header| header.is_executable() && sections.ctx.is_big() && headers.is_x86());
        let mut found = Vec::from_iter(found.map(Extent::of_section));
        found.sort_by_key(|section| section.address);
        for section in found {
            let is_apart = plt.stubs.last().is_none_or(|last| last.code.end <= section.address);
            if is_apart
                && section.address.0.checked_add(section.len).is_some()
                && let Ok(code) = section.first(MAX_SECTION_BYTES).read(file)
            {
                plt.decode(&code, section.address);
            }
        }
        plt
    }

    fn decode(&mut self, code: &[u8], start: ElfAddr) {
        let mut decoder = Decoder::with_ip(64, code, start.0, DecoderOptions::NONE);
        let (mut stub, mut has_jumped) = (Vec::new(), false);
        let (mut has_calls, earlier) = (false, self.pushed.len());
        for instruction in decoder.iter().take_while(|it| !it.is_invalid()) {
            let is_padding = is_padding(&instruction);
            if has_jumped && !is_padding && instruction.ip().is_multiple_of(8) {
                self.add(&std::mem::take(&mut stub), start);
            }
            if !is_padding {
                has_jumped = matches!(instruction.mnemonic(), Mnemonic::Jmp | Mnemonic::Ret);
            }
            has_calls |= instruction.mnemonic() == Mnemonic::Call;
            stub.push(instruction);
            if stub.len() > 64 {
                break;
            }
        }
        if has_jumped {
            self.add(&stub, start);
        }
        // A retpoline's header is reached with several depths.
        if has_calls {
            self.pushed.truncate(earlier);
        }
    }

    fn add(&mut self, stub: &[Instruction], section: ElfAddr) {
        let (Some(first), Some(last)) = (stub.first(), stub.last()) else { return };
        let pushes = || stub.iter().filter(|it| it.mnemonic() == Mnemonic::Push);
        let calls_loader = pushes().any(Instruction::is_ip_rel_memory_operand);
        let slot = stub.iter().find(|it| it.is_ip_rel_memory_operand());
        let number = pushes().find(|it| it.op0_kind() == OpKind::Immediate32to64);
        let target = match slot {
            _ if calls_loader => Some(Target::Loader),
            Some(slot) => Some(Target::Slot(ElfAddr(slot.ip_rel_memory_address()))),
            None => number.map(|push| Target::Relocation(push.immediate32to64() as u32)),
        };
        self.stubs.push(Stub { code: ElfAddr(first.ip())..ElfAddr(last.next_ip()), target });

        // mold's header pushes the relocation's number itself.
        let is_header = calls_loader && first.ip() == section.0;
        let mut words = u8::from(is_header && pushes().count() == 1);
        for instruction in stub {
            let code = ElfAddr(instruction.ip())..ElfAddr(instruction.next_ip());
            match self.pushed.last_mut() {
                Some((before, same)) if *same == words && code.start != section => {
                    before.end = code.end;
                }
                _ => self.pushed.push((code, words)),
            }
            words += u8::from(instruction.mnemonic() == Mnemonic::Push);
        }
    }

    /// The name, start and length of each stub whose function is known, in rising order.
    pub fn names(
        &self,
        file: &dyn Source,
        sections: &Sections,
        symbols: &Symbols,
    ) -> Vec<(Vec<u8>, ElfAddr, u64)> {
        if self.stubs.is_empty() {
            return Vec::new();
        }
        let callees = self.callees(file, sections);
        let imports = Table::read(file, sections, SHT_DYNSYM).ok().flatten();
        let function = |callee: Callee| match callee {
            Callee::Symbol(index) => {
                let Table { symbols, names, .. } = imports.as_ref()?;
                let symbol = symbol_table(symbols, sections.ctx).ok()?.get(index)?;
                Some(string_at(names, symbol.st_name).to_vec()).filter(|name| !name.is_empty())
            }
            Callee::Resolver(at) => Some(match symbols.at(at).filter(|found| found.start == at) {
                Some(found) => symbols.raw_name(found).split(|byte| *byte == b'@').next()?.into(),
                None => format!("*ABS*+{:#x}", at.0).into(),
            }),
        };
        let named = self.stubs.iter().filter_map(|Stub { code, target }| {
            let name = match (*target)? {
                Target::Loader => HEADER_NAME.into(),
                target => [&function((*callees.get(&target)?)?)?, SUFFIX.as_bytes()].concat(),
            };
            Some((name, code.start, code.end.above(code.start)?))
        });
        up_to_name_bytes(named, MAX_NAME_BYTES)
    }

    /// It reads each table from its end, since the millions of relative relocations come first.
    fn callees(&self, file: &dyn Source, sections: &Sections) -> FxHashMap<Target, Option<Callee>> {
        let targets = self.stubs.iter().filter_map(|stub| stub.target);
        let targets = targets.filter(|target| *target != Target::Loader);
        let mut callees = FxHashMap::from_iter(targets.map(|target| (target, None)));
        let mut missing = callees.len();
        for name in [".rela.plt", ".rela.iplt", ".rela.dyn"] {
            let table = sections.header(name).filter(|header| header.sh_type == SHT_RELA);
            let Some(table) = table.map(Extent::of_section) else { continue };
            let chunks = (0..table.len.div_ceil(CHUNK_BYTES)).rev();
            for chunk in chunks.take((MAX_RELOCATION_BYTES / CHUNK_BYTES) as usize) {
                let start = chunk * CHUNK_BYTES;
                let read =
                    || file.bytes(table.offset.plus(start), CHUNK_BYTES.min(table.len - start));
                let Some(Ok(bytes)) = (missing > 0).then(read) else { break };
                let numbers = start / RELOCATION_BYTES as u64..;
                for (number, entry) in numbers.zip(bytes.as_chunks().0) {
                    let Some((slot, callee)) = relocation(entry) else { continue };
                    let number = number.try_into().ok().filter(|_| name == ".rela.plt");
                    for target in number.map(Target::Relocation).into_iter().chain([slot]) {
                        if let Some(place @ None) = callees.get_mut(&target) {
                            (*place, missing) = (Some(callee), missing - 1);
                        }
                    }
                }
            }
        }
        callees
    }
}

fn relocation(entry: &[u8; RELOCATION_BYTES]) -> Option<(Target, Callee)> {
    let [slot, info, addend] = [0, 1, 2].map(|at| u64::from_le_bytes(entry.as_chunks().0[at]));
    let callee = match info as u32 {
        R_X86_64_JUMP_SLOT | R_X86_64_GLOB_DAT => Callee::Symbol((info >> 32) as usize),
        R_X86_64_IRELATIVE => Callee::Resolver(ElfAddr(addend)),
        _ => return None,
    };
    Some((Target::Slot(ElfAddr(slot)), callee))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The starts of the stubs, and the places at which the number of pushed words changes.
    fn layout(code: &str) -> (Vec<u64>, Vec<(u64, u8)>) {
        let mut plt = Plt::default();
        plt.decode(&hex::decode(code.replace(' ', "")).unwrap(), ElfAddr(0));
        let pushed = plt.pushed.iter().map(|(code, words)| (code.start.0, *words));
        (plt.stubs.iter().map(|stub| stub.code.start.0).collect(), pushed.collect())
    }

    #[test]
    fn each_instruction_of_each_layout_has_its_depth() {
        let header = "ff3500100000 ff2500100000 0f1f4000";
        let lazy = layout(&format!("{header} ff2500100000 6800000000 e9e0ffffff"));
        assert_eq!(lazy, (vec![0, 16], vec![(0, 1), (6, 2), (16, 0), (27, 1)]));
        let tracked = layout(&format!("{header} f30f1efa 6800000000 e9e2ffffff 6690"));
        assert_eq!(tracked, (vec![0, 16], vec![(0, 1), (6, 2), (16, 0), (25, 1)]));
        assert_eq!(layout(&"ff2500100000 6690".repeat(3)), (vec![0, 8, 16], vec![(0, 0)]));
        let mold = format!(
            "f30f1efa 4153 ff3500100000 ff2500100000 {} f30f1efa 41bb00000000 ff2500100000",
            "cc".repeat(14)
        );
        assert_eq!(layout(&mold), (vec![0, 32], vec![(0, 0), (6, 1), (12, 2), (32, 0)]));
        let retpoline = "4c8b1d00100000 e9d4ffffff cccccccc e80b000000 f390 ebfc";
        assert_eq!(layout(retpoline).1, []);
    }

    #[test]
    fn the_stubs_of_a_stripped_library_have_their_functions_names() {
        let image = crate::runtime::assemble(
            ".type chosen, @gnu_indirect_function; at chosen; ret; .size chosen, 1
             call plain@PLT; call _ZN1a1fEi@PLT; call chosen@PLT
             call taken@PLT; mov rax, [rip + taken@GOTPCREL]",
            false,
        );
        let symbols = &image.symbols;
        let mut names = Vec::from_iter(symbols.iter().map(|symbol| symbols.name(symbol)));
        names.retain(|name| name.ends_with(SUFFIX));
        names.sort();
        names.dedup();
        assert_eq!(names, ["a::f@plt", "chosen@plt", "plain@plt", "taken@plt"]);
    }

    #[test]
    fn any_bytes_give_stubs_that_lie_apart() {
        let mut random = fastrand::Rng::with_seed(5);
        let parts: [&[u8]; 6] =
            [b"\xff\x25\0\0\0\0", b"\x68\0\0\0\0", b"\x90", b"\x50", b"\xc3", b"\xff"];
        for _ in 0..2000 {
            let code = Vec::from_iter((0..300).flat_map(|_| parts[random.usize(..6)]).copied());
            let mut plt = Plt::default();
            plt.decode(&code, ElfAddr(0x1000));
            assert!(plt.stubs.is_sorted_by(|a, b| a.code.end <= b.code.start));
            assert!(plt.pushed.is_sorted_by(|a, b| a.0.end <= b.0.start));
        }
    }
}
