//! What a runtime can tell of its calls: where they cross the boundary, what they are called, and
//! where an OCALL has left its caller.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
pub use sgxprof_ebpf::convention::{Convention, INDIRECT, Match, Operand, Role};

use crate::addr::{Addr, Bias, ElfAddr};
use crate::image::Image;
use crate::unwind::{FrameState, Register};

/// The most code of one function that is decoded.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;

/// How many hardware breakpoints a thread can have.
pub const BREAKPOINTS: usize = 4;

/// The host's instructions at which a thread enters and leaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoundarySites {
    pub convention: Convention,
    /// Whether it enters through the vDSO, which takes two of the CPU's four breakpoints.
    pub uses_vdso: bool,
    /// Each of the runtime's own sites takes one breakpoint, and must be an instruction's first
    /// byte.
    pub own: Vec<(Addr, Role)>,
    pub switchless: Vec<SwitchlessSites>,
    /// The reason why there are no such calls to count, if there are none.
    pub no_ecalls: Option<&'static str>,
    pub no_ocalls: Option<&'static str>,
}

impl BoundarySites {
    pub fn new(convention: Convention) -> Self {
        let (own, switchless) = Default::default();
        Self { convention, uses_vdso: false, own, switchless, no_ecalls: None, no_ocalls: None }
    }

    /// Describes a process of which no calls can be counted.
    pub fn without_calls(convention: Convention, why: &'static str) -> Self {
        Self { no_ecalls: Some(why), no_ocalls: Some(why), ..Self::new(convention) }
    }
}

/// Host code that makes or serves calls without a transition. It gets uprobes, so it must lie in a
/// file, and each address must be an instruction's first byte. A hit on a thread that is in an
/// ordinary OCALL does not count, and neither does an ECALL that enters after all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwitchlessSites {
    /// It is [`CallKind::SwitchlessOcall`] or [`CallKind::SwitchlessEcall`].
    pub kind: CallKind,
    pub begins: Addr,
    /// Where the call's number is at `begins`. The address of its handler can serve as the number.
    pub number: Operand,
    pub ends: Vec<Addr>,
}

impl SwitchlessSites {
    /// Describes the OCALLs that this indirect call serves. They are numbered by its target.
    pub(crate) fn served_by(call: &Instruction) -> Option<Self> {
        let dwarf = |register| Some(Register::from_decoded(register)?.index() as u8);
        let number = match call.op0_kind() {
            _ if !call.is_call_near_indirect() || call.has_segment_prefix() => return None,
            OpKind::Register => Operand::register(dwarf(call.op0_register())?),
            _ => {
                let index = dwarf(call.memory_index());
                Operand {
                    base: dwarf(call.memory_base())?,
                    index: index.unwrap_or(0),
                    scale: index.map_or(0, |_| call.memory_index_scale() as u8),
                    width: 8,
                    displacement: call.memory_displacement32() as i32,
                }
            }
        };
        let (begins, ends) = (Addr(call.ip()), vec![Addr(call.next_ip())]);
        Some(Self { kind: CallKind::SwitchlessOcall, begins, number, ends })
    }
}

/// The instructions of a function, at the addresses that `bias` gives them.
pub fn instructions(image: &Image, function: &Range<ElfAddr>, bias: Bias) -> Vec<Instruction> {
    let len = function.end.above(function.start).unwrap_or(0).min(MAX_FUNCTION_BYTES);
    let code = image.bytes(function.start, len).unwrap_or_default();
    let decoder = Decoder::with_ip(64, &code, bias.apply(function.start).0, DecoderOptions::NONE);
    decoder.into_iter().take_while(|instruction| !instruction.is_invalid()).collect()
}

/// The label that `instruction` puts into `register`, if it is such a `lea`.
pub(super) fn loaded_label(
    instruction: &Instruction,
    register: iced_x86::Register,
) -> Option<Addr> {
    let loads = instruction.mnemonic() == Mnemonic::Lea && instruction.op0_register() == register;
    (loads && instruction.is_ip_rel_memory_operand())
        .then(|| Addr(instruction.ip_rel_memory_address()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallKind {
    Ecall,
    Ocall,
    SwitchlessEcall,
    SwitchlessOcall,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Callee {
    /// The name as its author wrote it, without what a generator has added.
    pub name: String,
    /// An OCALL's function in the host.
    pub handler: Option<Addr>,
}

/// The calls of one enclave, by their numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallNames {
    /// The range in which the enclave's TCSs lie. Without one, the names hold for any enclave of
    /// the process, and for calls that have no TCS: switchless ones, and those with fixed numbers.
    pub enclave: Option<Range<Addr>>,
    pub calls: BTreeMap<(CallKind, u64), Callee>,
}

/// An enclave thread that waits for an OCALL to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SuspendedThread {
    /// The innermost frame whose state the runtime has saved.
    pub frame: FrameState,
    /// The TCS's entry point, in whose function the stack ends.
    pub entry: Addr,
    pub fs_base: Option<Addr>,
    pub entered_from: HostFrame,
}

/// The host frame that entered the enclave. Frames further in belong to the OCALL's handler. This
/// also proves that the OCALL is the sampled thread's, since a TCS may have changed hands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostFrame {
    /// The host's chain begins at the exit. A thread keeps its TCS for life, and first entered with
    /// this rsp.
    None { stack_top: Addr },
    /// It is the frame in which this address lies.
    Holding(Addr),
    /// It is the frame in which this address lies, and its rbp has that value.
    WithFramePointer(Addr),
    /// The thread that left does other work.
    Gone,
}
