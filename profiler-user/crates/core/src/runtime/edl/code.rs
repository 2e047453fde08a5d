//! Places in compiled code: a runtime's own instructions, and the proxies that a generator wrote.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::file::unsuffixed;
use super::{Calls, LinkedFile, call};
use crate::addr::{Addr, Bias, ElfAddr};
use crate::image::{Extent, Image, MappedImage};
use crate::runtime::boundary::{CallKind, instructions};

/// No more than this is searched of an image.
const MAX_SEARCHED_BYTES: u64 = 128 << 20;
const MAX_PLACES: usize = 8;
const MAX_PROXIES: usize = 1 << 14;

/// How many functions one may run through by tail calls.
const MAX_TAIL_CALLS: usize = 4;

/// Some segments of an image, each with its address.
pub struct SegmentBytes(Vec<(ElfAddr, Vec<u8>)>);

impl SegmentBytes {
    pub(crate) fn of_code(image: &Image) -> Self {
        Self::of(image, image.headers.code())
    }

    pub fn of_all(image: &Image) -> Self {
        Self::of(image, image.headers.segments().map(|segment| segment.extent))
    }

    fn of(image: &Image, extents: impl Iterator<Item = Extent>) -> Self {
        let mut left = MAX_SEARCHED_BYTES;
        let read = |extent: Extent| {
            let extent = extent.first(left);
            left -= extent.len;
            Some((extent.address, extent.read(image.content.source()?).ok()?))
        };
        Self(extents.filter_map(read).collect())
    }

    /// The first few places of `wanted`.
    pub fn find(&self, wanted: &[u8]) -> Vec<ElfAddr> {
        self.find_all(wanted).take(MAX_PLACES).collect()
    }

    pub fn find_all(&self, wanted: &[u8]) -> impl Iterator<Item = ElfAddr> {
        self.0.iter().flat_map(move |(start, bytes)| {
            memchr::memmem::find_iter(bytes, wanted).map(|at| start.plus(at as u64))
        })
    }

    /// Where 32 bits may name one of `targets`: after the opcode of a call or a jump, of a `lea`
    /// from rip, or of a `mov` to edx.
    fn mentions(&self, targets: &[ElfAddr]) -> impl Iterator<Item = ElfAddr> {
        self.0.iter().flat_map(move |(start, bytes)| {
            let branches = memchr::memchr2_iter(0xe8, 0xe9, bytes);
            branches.chain(memchr::memchr2_iter(0x8d, 0xba, bytes)).filter_map(move |at| {
                let field = at + if bytes[at] == 0x8d { 2 } else { 1 };
                let value = i32::from_le_bytes(*bytes.get(field..)?.first_chunk()?);
                let from = if bytes[at] == 0xba { 0 } else { start.plus(field as u64 + 4).0 };
                let target = ElfAddr(from.wrapping_add_signed(value.into()));
                targets.contains(&target).then(|| start.plus(at as u64))
            })
        })
    }
}

/// The functions that pass a constant in `register` in a call that involves one of `targets`, as
/// its function or as an argument. A constant that several of them pass has no name.
pub fn proxies(
    image: &Image,
    code: &SegmentBytes,
    targets: &[ElfAddr],
    register: Register,
) -> BTreeMap<u64, String> {
    let functions = code.mentions(targets).filter_map(|at| image.symbols.at(at));
    let functions: BTreeMap<_, _> =
        functions.take(MAX_PROXIES).map(|symbol| (symbol.start, symbol)).collect();
    let mut names = BTreeMap::<u64, Option<String>>::new();
    for function in functions.into_values() {
        let code = instructions(image, &function.range(), Bias::default());
        if let Some(number) = constant_passed(&code, targets, register) {
            let name = Some(unsuffixed(&image.symbols.name(function)));
            let known = names.entry(number).or_insert_with(|| name.clone());
            *known = name.filter(|name| Some(name) == known.as_ref());
        }
    }
    names.into_iter().filter_map(|(number, name)| Some((number, name?))).collect()
}

fn constant_passed(code: &[Instruction], targets: &[ElfAddr], register: Register) -> Option<u64> {
    let (mut constant, mut is_involved) = (None, false);
    for instruction in code {
        let immediate = (instruction.mnemonic() == Mnemonic::Mov)
            .then(|| instruction.try_immediate(1).ok())
            .flatten();
        let relative =
            instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
        let mut named = [immediate, relative, branch_target(instruction)].into_iter().flatten();
        is_involved |= named.any(|address| targets.contains(&ElfAddr(address)));
        match instruction.flow_control() {
            FlowControl::Next if instruction.op0_register().full_register() == register => {
                let clears = instruction.mnemonic() == Mnemonic::Xor
                    && instruction.op0_register() == instruction.op1_register();
                constant = if clears { Some(0) } else { immediate };
            }
            FlowControl::Next | FlowControl::ConditionalBranch => {}
            _ if is_involved => return constant.map(|value| value & u64::from(u32::MAX)),
            _ => constant = None,
        }
    }
    None
}

/// The target of a direct call or jump.
pub(crate) fn branch_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

/// The instructions of the function of this name, at their addresses in the process.
pub fn function(placed: &MappedImage, name: &str) -> Option<Vec<Instruction>> {
    Some(instructions(&placed.image, &placed.image.symbol(name)?, placed.bias()))
}

/// The start of a function and each `ret` that ends it, also in the functions that it jumps to.
pub fn start_and_returns(placed: &MappedImage, name: &str) -> Option<(Addr, Vec<Addr>)> {
    let (image, bias) = (&placed.image, placed.bias());
    let mut functions: Vec<Range<ElfAddr>> = vec![image.symbol(name)?];
    let (mut done, mut returns) = (0, Vec::new());
    while let Some(function) = functions.get(done).cloned() {
        for instruction in instructions(image, &function, bias) {
            match instruction.flow_control() {
                FlowControl::Return => returns.push(Addr(instruction.ip())),
                FlowControl::IndirectBranch => return None,
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    let target = bias.remove(Addr(branch_target(&instruction)?));
                    if !functions.iter().any(|known| known.contains(&target)) {
                        let next = image.rules.eh_frame.function_at(target);
                        functions.push(next.filter(|_| functions.len() <= MAX_TAIL_CALLS)?);
                    }
                }
                _ => {}
            }
        }
        done += 1;
    }
    (1..=MAX_PLACES).contains(&returns.len()).then(|| (bias.apply(functions[0].start), returns))
}

/// An enclave's OCALLs, by the proxies that pass an index to one of `functions`. Their numbers are
/// that index plus `first`.
pub fn ocall_proxies(file: &LinkedFile, functions: [&str; 2], first: u64) -> Calls {
    if !file.has_source("_t.c") {
        return Calls::new();
    }
    let targets: Vec<_> =
        functions.iter().filter_map(|name| Some(file.image.symbol(name)?.start)).collect();
    let found = proxies(file.image, &SegmentBytes::of_code(file.image), &targets, Register::RDI);
    // The runtime's own calls have negative indices.
    let declared = found.into_iter().filter(|(index, _)| i32::try_from(*index).is_ok());
    declared.map(|(index, name)| call(CallKind::Ocall, first + index, name)).collect()
}
