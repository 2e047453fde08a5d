//! Unwind rules for Gramine's assembly, which switches stacks and restores contexts without
//! describing it.
//!
//! A routine is cut into stretches by the instructions that end them, so that builds which add code
//! between those need no table of their own. A routine that has changed more gets no correction.

use std::ops::Range;

use crate::addr::ElfAddr;
use crate::image::Image;
use crate::runtime::Corrections;
use crate::unwind::Correction::{self, AlignedHandler, NoCaller, Outermost};
use crate::unwind::Recovery::{self, InRegister, IsOffset, SavedAtOffset};
use crate::unwind::Register;

/// The longest routine has about 370 bytes.
const MAX_ROUTINE_BYTES: u64 = 512;

/// The last bytes of a stretch, in hexadecimal with `..` for any byte, and the correction up to and
/// with them. `None` keeps the stated rules.
type Stretch = (&'static str, Option<Correction>);

pub(super) struct Routine {
    pub symbol: &'static str,
    /// How many bytes before the symbol it begins.
    pub before: u64,
    pub stretches: &'static [Stretch],
}

const fn routine(symbol: &'static str, stretches: &'static [Stretch]) -> Routine {
    Routine { symbol, before: 0, stretches }
}

const fn ssa_context(base: Register, offset: i32) -> Option<Correction> {
    Some(Correction::Handler { base: Some(base), offset })
}

/// A `PAL_CONTEXT` begins as Linux's `sigcontext` does.
const fn pal_context(base: Register, offset: i32) -> Option<Correction> {
    Some(Correction::Sigcontext { base, offset })
}

const fn intact(pc: Recovery, sp: Recovery) -> Option<Correction> {
    Some(Correction::Intact { pc, sp })
}

const fn pushed(bytes: i32) -> Option<Correction> {
    intact(SavedAtOffset(bytes), IsOffset(bytes + 8))
}

const ENCLU: &str = "0f01d7";
const JMP_R11: &str = "41ffe3";
const JMP_VIA_GS: &str = "65ff2425........";
const RETURNS_BY_R11: Option<Correction> = intact(InRegister(Register::R11), IsOffset(0));

/// The SGX loader, and the PAL of `gramine-direct`.
const HOST: &[Routine] = &[
    // The enclave lowers the host's rsp by the arguments of each OCALL, and clears rbp. So from the
    // first EENTER on, nothing on the host tells where the frame of `sgx_ecall` is.
    routine("sgx_ecall", &[("4157", None), (ENCLU, Some(Outermost))]),
    routine("async_exit_pointer", &[(ENCLU, Some(Outermost))]),
    // The target of OCALLs has no symbol. It follows this, and ends in `lock xchg` and a jump.
    routine(
        "sgx_raise",
        &[("488d15........", pushed(0)), ("65f0873425..........", Some(Outermost))],
    ),
    routine("do_syscall_intr", &[("0f05c3", pushed(0)), ("c3", pushed(0))]),
    // A handler returns to its first byte, so the rule is looked up one byte earlier. A thread in
    // its system call stands on the first byte of the next routine.
    Routine {
        before: 1,
        ..routine("syscall_rt_sigreturn", &[("0f05..", pal_context(Register::RSP, 40))])
    },
    routine("pal_start", &[("e8........", Some(Outermost))]),
];

const ENCLAVE_PAL: &[Routine] = &[
    routine(
        "sgx_ocall",
        &[
            // Up to the loads of the host's rsp and of the exit's target, rbp holds the frame.
            ("65488b2425........", None),
            ("65488b2425........", None),
            ("65488b1c25........", None),
            // The exit is shared with the first-stage exception handler, which has the host's rbp.
            (ENCLU, Some(NoCaller)),
            // The way back in begins by pointing rsp at the saved context.
            ("65488b2425........", Some(NoCaller)),
            ("4881c690000000eb..9c", ssa_context(Register::RSP, 0)),
            ("9d", ssa_context(Register::RSP, 8)),
            ("e8........ebfe", ssa_context(Register::RSP, 0)),
        ],
    ),
    routine(
        "_restore_sgx_context",
        &[
            ("4887fe", ssa_context(Register::RDI, 0)),
            ("4989f7", ssa_context(Register::RSI, 0)),
            ("9d4c8b3c24", ssa_context(Register::R15, 0)),
            ("488b642498", ssa_context(Register::RSP, -136)),
            (JMP_VIA_GS, Some(NoCaller)),
        ],
    ),
    routine("save_xregs", &[("415b", None), ("eb..", RETURNS_BY_R11)]),
    routine("restore_xregs", &[("415b", None), ("eb..", RETURNS_BY_R11)]),
    routine("__save_xregs", &[(JMP_R11, RETURNS_BY_R11), (JMP_R11, RETURNS_BY_R11)]),
    routine("__restore_xregs", &[(JMP_R11, RETURNS_BY_R11), (JMP_R11, RETURNS_BY_R11)]),
    routine("ct_memequal", &[("0f94c0c3", pushed(0))]),
];

const LIBOS: &[Routine] = &[
    // The linker may make its call a direct one.
    routine("libos_start", &[("4883e4f0............", Some(Outermost))]),
    // Only a debug build points r14 at a made-up caller, which is there for gdb.
    routine(
        "libos_syscall_entry",
        &[("31ed4c8d35........", None), ("0f0b", pal_context(Register::R15, 0))],
    ),
    routine(
        "_return_from_syscall",
        &[
            ("4889fb", pal_context(Register::RDI, 0)),
            ("5f5e5d5b", pal_context(Register::RBX, 0)),
            ("5a", pal_context(Register::RSP, -96)),
            // It reorders the last words of the context, so that it can pop rsp last.
            ("48894c2418", intact(SavedAtOffset(24), SavedAtOffset(16))),
            ("4889442408", intact(InRegister(Register::RAX), SavedAtOffset(16))),
            ("4889442410", intact(SavedAtOffset(8), SavedAtOffset(16))),
            ("58", intact(SavedAtOffset(8), SavedAtOffset(32))),
            ("59", intact(SavedAtOffset(0), SavedAtOffset(24))),
            ("9d", intact(InRegister(Register::RCX), SavedAtOffset(16))),
            ("6548890c25........59", intact(InRegister(Register::RCX), SavedAtOffset(8))),
            ("5c", intact(SavedAtOffset(-24), SavedAtOffset(0))),
            (JMP_VIA_GS, Some(NoCaller)),
            ("e8........eb..", pal_context(Register::RBX, 0)),
        ],
    ),
    routine(
        "libos_xstate_restore",
        &[("57", pushed(0)), ("85c05f", pushed(8)), ("c3", pushed(0)), ("c3", pushed(0))],
    ),
    routine("ct_memequal", &[("0f94c0c3", pushed(0))]),
];

/// The LibOS starts glibc's loader, patched or not, without clearing rbp. Its `_start` comes just
/// before this label.
const DYNAMIC_LOADER: &[Routine] =
    &[Routine { before: 8, ..routine("_dl_start_user", &[("41ffe4", Some(Outermost))]) }];

/// Each group has a symbol that tells its image: other runtimes have an `sgx_ocall` too.
pub(super) const GROUPS: [(&str, &[Routine]); 4] = [
    ("gramine_raw_syscalls_code_begin", HOST),
    ("_restore_sgx_context", ENCLAVE_PAL),
    ("libos_syscall_entry", LIBOS),
    ("_dl_start_user", DYNAMIC_LOADER),
];

/// An exception enters this C function with no return address, and 16 bytes of exception data below
/// the context. A signal during an OCALL enters it by a call, without those. Either way the context
/// ends at the XSAVE area, which is aligned to 64 bytes.
const EXCEPTION_HANDLER: (&str, Correction) =
    ("_PalExceptionHandler", AlignedHandler { alignment: 64, offset: -16 });

pub fn corrections(image: &Image) -> Corrections {
    let groups = GROUPS.into_iter().filter(|(telltale, _)| image.symbol(telltale).is_some());
    let correct = |routine: &Routine| {
        let start = ElfAddr(image.symbol(routine.symbol)?.start.0.checked_sub(routine.before)?);
        let len = image.headers.loaded_from(start)?.len.min(MAX_ROUTINE_BYTES);
        let mut code = vec![0; len as usize];
        image.read(start, &mut code)?;
        routine.cut(start, &code)
    };
    let mut corrections: Corrections =
        groups.flat_map(|(_, routines)| routines).filter_map(correct).flatten().collect();
    if !corrections.is_empty() {
        let (name, correction) = EXCEPTION_HANDLER;
        corrections.extend(image.symbol(name).map(|function| (function, correction)));
    }
    corrections
}

impl Routine {
    fn cut(&self, start: ElfAddr, code: &[u8]) -> Option<Corrections> {
        let (mut corrections, mut done) = (Corrections::new(), 0);
        for (ending, correction) in self.stretches {
            let end = done + find(&code[done..], ending)?.end;
            let range = start.plus(done as u64)..start.plus(end as u64);
            corrections.extend(correction.map(|correction| (range, correction)));
            done = end;
        }
        Some(corrections)
    }
}

fn find(code: &[u8], pattern: &str) -> Option<Range<usize>> {
    let byte = |at| u8::from_str_radix(&pattern[at..at + 2], 16).ok();
    let pattern: Vec<_> = (0..pattern.len()).step_by(2).map(byte).collect();
    let fits =
        |bytes: &[u8]| bytes.iter().zip(&pattern).all(|(is, it)| it.is_none_or(|it| it == *is));
    code.windows(pattern.len()).position(fits).map(|start| start..start + pattern.len())
}
