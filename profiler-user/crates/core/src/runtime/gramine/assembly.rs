//! Unwind rules for Gramine's assembly, which switches stacks and restores contexts without
//! describing it.
//!
//! Its routines state no size, and several run on past other labels. So the last stage of each
//! marks its end, and one in which a stage is missing gets no correction.

use crate::addr::ElfAddr;
use crate::image::Image;
use crate::runtime::Corrections;
use crate::runtime::routine::{NO_CALLER, Routine, STATED, Stage, pushed};
use crate::unwind::Recovery::{InRegister, IsOffset, SavedAtOffset};
use crate::unwind::{Correction, Recovery, Register};

/// A symbol, the offsets from it between which its routine lies, and the routine's stages.
type NamedRoutine = (&'static str, (i64, i64), &'static [Stage]);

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

/// The frame of a system call is found through r15, so a leaf must not lose that.
const fn leaf(pushed_bytes: i32) -> Option<Correction> {
    intact(SavedAtOffset(pushed_bytes), IsOffset(pushed_bytes + 8))
}

/// This marks the last stage, which is other code and is left alone.
const END: Option<Correction> = Some(Correction::Deeper(0));
const OUTERMOST: Option<Correction> = Some(Correction::Outermost);
const RETURNS_BY_R11: Option<Correction> = intact(InRegister(Register::R11), IsOffset(0));

const ENCLU: &str = "0f 01 d7";
const JMP_R11: &str = "41 ff e3";
const JMP_VIA_GS: &str = "65 ff 24 25 .. .. .. ..";
const RSP_FROM_GS: &str = "65 48 8b 24 25 .. .. .. ..";

const POPS_R11: &[Stage] = &[("", STATED), ("41 5b", RETURNS_BY_R11), ("eb ..", END)];
const JUMPS_TO_R11: &[Stage] = &[("", RETURNS_BY_R11), (JMP_R11, RETURNS_BY_R11), (JMP_R11, END)];
const CT_MEMEQUAL: NamedRoutine = ("ct_memequal", (0, 64), &[("", leaf(0)), ("0f 94 c0 c3", END)]);

/// The routines of the SGX loader, and of the PAL of `gramine-direct`.
const HOST: &[NamedRoutine] = &[
    // The enclave lowers the host's rsp by the arguments of each OCALL, and clears rbp. So from the
    // first EENTER on, nothing on the host tells where the frame of `sgx_ecall` is.
    ("sgx_ecall", (0, 80), &[("", STATED), ("41 57", OUTERMOST), (ENCLU, END)]),
    ("async_exit_pointer", (0, 96), &[("", OUTERMOST), (ENCLU, END)]),
    // The target of OCALLs has no symbol. It follows this, and ends in `lock xchg` and a jump.
    (
        "sgx_raise",
        (0, 160),
        &[
            ("", leaf(0)),
            ("48 8d 15 .. .. .. ..", OUTERMOST),
            ("65 f0 87 34 25 .. .. .. .. ..", END),
        ],
    ),
    ("do_syscall_intr", (0, 64), &[("", leaf(0)), ("0f 05 c3", leaf(0)), ("c3", END)]),
    // A handler returns to its first byte, so the rule is looked up one byte earlier. A thread in
    // its system call stands on the first byte of the next routine.
    ("syscall_rt_sigreturn", (-1, 16), &[("", pal_context(Register::RSP, 40)), ("0f 05 ..", END)]),
    ("pal_start", (0, 32), &[("", OUTERMOST), ("e8 .. .. .. ..", END)]),
];

const OCALL: &[Stage] = &[
    // Up to the loads of the host's rsp and of the exit's target, rbp holds the frame.
    ("", STATED),
    (RSP_FROM_GS, STATED),
    (RSP_FROM_GS, STATED),
    // The exit is shared with the first-stage exception handler, which has the host's rbp.
    ("65 48 8b 1c 25 .. .. .. ..", NO_CALLER),
    // The way back in begins by pointing rsp at the saved context.
    (RSP_FROM_GS, ssa_context(Register::RSP, 0)),
    ("48 81 c6 90 00 00 00 eb .. 9c", ssa_context(Register::RSP, 8)),
    ("9d", ssa_context(Register::RSP, 0)),
    ("e8 .. .. .. .. eb fe", END),
];

const RESTORE_CONTEXT: &[Stage] = &[
    ("", ssa_context(Register::RDI, 0)),
    ("48 87 fe", ssa_context(Register::RSI, 0)),
    ("49 89 f7", ssa_context(Register::R15, 0)),
    ("9d 4c 8b 3c 24", ssa_context(Register::RSP, -136)),
    ("48 8b 64 24 98", NO_CALLER),
    (JMP_VIA_GS, END),
];

const ENCLAVE_PAL: &[NamedRoutine] = &[
    ("sgx_ocall", (0, 448), OCALL),
    ("_restore_sgx_context", (0, 128), RESTORE_CONTEXT),
    ("save_xregs", (0, 8), POPS_R11),
    ("restore_xregs", (0, 8), POPS_R11),
    ("__save_xregs", (0, 160), JUMPS_TO_R11),
    ("__restore_xregs", (0, 48), JUMPS_TO_R11),
    CT_MEMEQUAL,
];

const RETURN_FROM_SYSCALL: &[Stage] = &[
    ("", pal_context(Register::RDI, 0)),
    ("48 89 fb", pal_context(Register::RBX, 0)),
    ("5f 5e 5d 5b", pal_context(Register::RSP, -96)),
    // It reorders the last words of the context, so that it can pop rsp last.
    ("5a", intact(SavedAtOffset(24), SavedAtOffset(16))),
    ("48 89 4c 24 18", intact(InRegister(Register::RAX), SavedAtOffset(16))),
    ("48 89 44 24 08", intact(SavedAtOffset(8), SavedAtOffset(16))),
    ("48 89 44 24 10", intact(SavedAtOffset(8), SavedAtOffset(32))),
    ("58", intact(SavedAtOffset(0), SavedAtOffset(24))),
    ("59", intact(InRegister(Register::RCX), SavedAtOffset(16))),
    ("9d", intact(InRegister(Register::RCX), SavedAtOffset(8))),
    ("65 48 89 0c 25 .. .. .. .. 59", intact(SavedAtOffset(-24), SavedAtOffset(0))),
    ("5c", NO_CALLER),
    (JMP_VIA_GS, pal_context(Register::RBX, 0)),
    ("e8 .. .. .. .. eb ..", END),
];

const LIBOS: &[NamedRoutine] = &[
    // It aligns rsp and makes a call, which the linker may turn into a direct one of the same
    // length.
    ("libos_start", (0, 32), &[("", OUTERMOST), ("48 83 e4 f0 .. .. .. .. .. ..", END)]),
    // Only a debug build points r14 at a made-up caller, which is there for gdb.
    (
        "libos_syscall_entry",
        (0, 192),
        &[
            ("", STATED),
            ("31 ed 4c 8d 35 .. .. .. ..", pal_context(Register::R15, 0)),
            ("0f 0b", END),
        ],
    ),
    ("_return_from_syscall", (0, 160), RETURN_FROM_SYSCALL),
    (
        "libos_xstate_restore",
        (0, 48),
        &[("", leaf(0)), ("57", leaf(8)), ("85 c0 5f", leaf(0)), ("c3", leaf(0)), ("c3", END)],
    ),
    CT_MEMEQUAL,
];

/// The LibOS starts glibc's loader, patched or not, without clearing rbp. Its `_start` comes just
/// before this label.
const DYNAMIC_LOADER: &[NamedRoutine] =
    &[("_dl_start_user", (-8, 80), &[("", OUTERMOST), ("41 ff e4", END)])];

/// The rules of `clone` end before its system call, since they are wrong for the child. In
/// Gramine's glibc that call is a jump to the LibOS, and the child begins after it.
const PATCHED_LIBC: &[NamedRoutine] =
    &[("__clone", (0, 96), &[("", STATED), ("b8 38 00 00 00", pushed(0)), (JMP_VIA_GS, END)])];

/// Each group has a symbol that tells its image: other runtimes have an `sgx_ocall` too.
const GROUPS: [(&str, &[NamedRoutine]); 5] = [
    ("gramine_raw_syscalls_code_begin", HOST),
    ("_restore_sgx_context", ENCLAVE_PAL),
    ("libos_syscall_entry", LIBOS),
    ("_dl_start_user", DYNAMIC_LOADER),
    ("__clone", PATCHED_LIBC),
];

/// An exception enters this C function with no return address, and 16 bytes of exception data below
/// the context. A signal during an OCALL enters it by a call, without those. Either way the context
/// ends at the XSAVE area, which is aligned to 64 bytes.
const EXCEPTION_HANDLER: (&str, Correction) =
    ("_PalExceptionHandler", Correction::AlignedHandler { alignment: 64, offset: -16 });

pub fn corrections(image: &Image) -> Corrections {
    let groups = GROUPS.into_iter().filter(|(mark, _)| image.symbol(mark).is_some());
    let entries = groups.flat_map(|(_, entries)| entries);
    let mut corrections: Corrections =
        entries.filter_map(|entry| correct(image, entry)).flatten().collect();
    if !corrections.is_empty() {
        let (name, correction) = EXCEPTION_HANDLER;
        corrections.extend(image.symbol(name).map(|function| (function, correction)));
    }
    corrections
}

fn correct(image: &Image, &(symbol, (from, to), stages): &NamedRoutine) -> Option<Corrections> {
    let start = ElfAddr(image.symbol(symbol)?.start.0.checked_add_signed(from)?);
    let end = start.plus(image.headers.loaded_from(start)?.len.min(to.abs_diff(from)));
    let mut corrections = Routine::read(image, start..end)?.corrections(stages);
    corrections.pop_if(|(_, last)| Some(*last) == END).map(|_| corrections)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::routine::fake::{assemble, caller, stored, value};
    use crate::unwind::StackEnd;

    fn libos(first_call: &str, debug_only: &str) -> Image {
        let source = format!(
            "at libos_start; .cfi_startproc; and rsp, -16; at starting; {first_call}; .cfi_endproc
             at libos_syscall_entry; .cfi_startproc; xor ebp, ebp; {debug_only}
             at calling; call 1f; ud2; 1: .cfi_endproc"
        );
        assemble(&source, true)
    }

    #[test]
    fn the_libos_begins_a_stack_however_its_first_call_is_linked() {
        for call in ["call [rip + 1f]", ".byte 0x67; call 1f"] {
            let image = libos(call, "");
            assert_eq!(caller(&image, "starting"), Err(StackEnd::Whole), "{call}");
            assert!(caller(&image, "libos_syscall_entry").is_ok(), "{call}");
        }
    }

    #[test]
    fn only_a_debug_build_has_a_made_up_caller_to_pass_over() {
        let [rip, rbp] = [128, 80].map(|offset| stored(value(Register::R15, offset)));
        let debug = libos("call [rip]", "lea r14, [rip]");
        assert_eq!(caller(&debug, "calling"), Ok([rip, rbp]));
        let stated = [stored(value(Register::RSP, 0)), value(Register::RBP, 0)];
        assert_eq!(caller(&libos("call [rip]", ""), "calling"), Ok(stated));
    }

    #[test]
    fn a_thread_in_sigreturn_does_not_go_by_the_rules_of_the_next_routine() {
        let source = "at gramine_raw_syscalls_code_begin; nop
            at syscall_rt_sigreturn; .cfi_startproc; mov rax, 15; syscall; .cfi_endproc
            at next; function; ret; end_function";
        let [rip, rbp] = [128, 80].map(|offset| stored(value(Register::RSP, 40 + offset)));
        assert_eq!(caller(&assemble(source, true), "next"), Ok([rip, rbp]));
    }

    #[test]
    fn the_function_after_a_routine_keeps_its_own_rules() {
        let source = "at libos_syscall_entry; at ct_memequal; sete al; ret
            at next; function; push rbx; .cfi_adjust_cfa_offset 8; at inside; ud2; end_function";
        let image = assemble(source, true);
        let returns_by =
            |offset| Ok([stored(value(Register::RSP, offset)), value(Register::RBP, 0)]);
        assert_eq!(caller(&image, "ct_memequal"), returns_by(0));
        assert_eq!(caller(&image, "inside"), returns_by(8));
    }

    #[test]
    fn the_parent_in_a_patched_clone_has_a_caller_and_the_child_has_none() {
        let source = "at __clone; function; mov eax, 56; end_function
            lea rcx, [rip + 1f]; place parent; jmp gs:[24]; 1: place child; pop rax; call rax";
        let image = assemble(source, true);
        let expected = [stored(value(Register::RSP, 0)), value(Register::RBP, 0)];
        assert_eq!(caller(&image, "parent"), Ok(expected));
        assert_ne!(caller(&image, "child"), Ok(expected));
        assert_eq!(corrections(&assemble(&source.replace("jmp gs:[24]", "syscall"), true)), []);
    }

    #[test]
    fn an_unpatched_dynamic_loader_begins_a_stack_whatever_rbp_holds() {
        let source = "at _start; mov rdi, rsp; at starting; call 1f
            at _dl_start_user; mov r12, rax; jmp r12; 1: ret";
        assert_eq!(caller(&assemble(source, true), "starting"), Err(StackEnd::Whole));
    }
}
