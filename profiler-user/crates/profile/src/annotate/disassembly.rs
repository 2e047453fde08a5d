//! Turns a function's bytes into instructions.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, IntelFormatter, OpKind};
use sgxprof_core::addr::ElfAddr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    #[default]
    Att,
    Intel,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Decoded {
    pub range: Range<ElfAddr>,
    pub text: String,
    /// Where a direct call or jump leads.
    pub target: Option<ElfAddr>,
}

fn formatter(syntax: Syntax) -> Box<dyn Formatter> {
    let mut formatter: Box<dyn Formatter> = match syntax {
        Syntax::Att => Box::new(GasFormatter::new()),
        Syntax::Intel => Box::new(IntelFormatter::new()),
    };
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_rip_relative_addresses(true);
    options.set_small_hex_numbers_in_decimal(false);
    options.set_first_operand_char_index(7);
    formatter
}

/// The instructions cover `bytes` without a gap. A CPU has been seen at each of `executed`, so an
/// instruction begins there, even after data that lies among the code.
pub fn disassemble(
    start: ElfAddr,
    bytes: &[u8],
    executed: &BTreeSet<ElfAddr>,
    syntax: Syntax,
) -> Vec<Decoded> {
    let (mut formatter, mut all, mut offset) = (formatter(syntax), Vec::new(), 0);
    while offset < bytes.len() {
        let at = start.plus(offset as u64);
        let next_known = executed.range(at.plus(1)..).next().and_then(|next| next.above(start));
        let end = next_known.map_or(bytes.len(), |next| bytes.len().min(next as usize));
        let instruction =
            Decoder::with_ip(64, &bytes[offset..end], at.0, DecoderOptions::NONE).decode();
        let mut text = String::new();
        let len = if instruction.is_invalid() {
            text = format!(".byte  {:#04x}", bytes[offset]);
            1
        } else {
            formatter.format(&instruction, &mut text);
            instruction.len()
        };
        let is_branch = !instruction.is_invalid() && instruction.op0_kind() == OpKind::NearBranch64;
        let target = is_branch.then(|| ElfAddr(instruction.near_branch_target()));
        all.push(Decoded { range: at..at.plus(len as u64), text, target });
        offset += len;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(bytes: &[u8], executed: &[u64], syntax: Syntax) -> Vec<String> {
        let executed = executed.iter().copied().map(ElfAddr).collect();
        let all = disassemble(ElfAddr(0x1000), bytes, &executed, syntax);
        all.into_iter().map(|instruction| instruction.text).collect()
    }

    #[test]
    fn both_syntaxes_are_written_as_binutils_users_know_them() {
        let code = [0x48, 0x8b, 0x47, 0x1c, 0x75, 0xfa, 0x0f, 0x01, 0xd7];
        let att = ["mov    0x1c(%rdi),%rax", "jne    0x1000", "enclu"];
        assert_eq!(texts(&code, &[], Syntax::Att), att);
        assert_eq!(texts(&code, &[], Syntax::Intel)[0], "mov    rax,[rdi+0x1c]");
    }

    #[test]
    fn data_does_not_swallow_an_instruction_that_ran() {
        let code = [0xeb, 0x01, 0xb8, 0x90, 0x90, 0x90, 0xc3];
        let expected = ["jmp    0x1003", ".byte  0xb8", "nop", "nop", "nop", "ret"];
        assert_eq!(texts(&code, &[0x1003], Syntax::Att), expected);
    }

    #[test]
    fn any_bytes_are_covered_once() {
        let mut random = fastrand::Rng::with_seed(14);
        for _ in 0..200 {
            let bytes = Vec::from_iter((0..random.usize(..80)).map(|_| random.u8(..)));
            let executed = BTreeSet::from_iter((0..4).map(|_| ElfAddr(random.u64(..100))));
            let all = disassemble(ElfAddr(8), &bytes, &executed, Syntax::Att);
            let mut at = ElfAddr(8);
            for Decoded { range, .. } in all {
                assert_eq!(range.start, at);
                assert!(executed.range(at.plus(1)..range.end).next().is_none());
                at = range.end;
            }
            assert_eq!(at, ElfAddr(8 + bytes.len() as u64));
        }
    }
}
