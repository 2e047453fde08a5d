//! Unwind rules for the SDK's assembly. Most of it states the rules of a function that never moves
//! rsp, or none.
//!
//! Routines are recognised by their instructions, because the uRTS is stripped and an enclave may
//! be.

use std::iter;
use std::ops::Range;

use crate::addr::ElfAddr;
use crate::image::{Extent, Image};
use crate::runtime::Corrections;
use crate::runtime::routine::{
    FRAMED, NO_CALLER, Pattern, Routine, STATED, Stage, by_name, pushed,
};
use crate::unwind::{Correction, Recovery, Register};

/// The most code that is searched for routines, and for calls.
const MAX_ROUTINES_BYTES: u64 = 16 << 20;
const MAX_CALLERS_BYTES: u64 = 256 << 20;

/// The most routines that one description is used for. Each costs every later lookup a little.
const MAX_ALIKE: usize = 16;

/// The simulator's ENCLU is the longer one, with under 50 bytes.
const MAX_AEP_BYTES: u64 = 64;

/// A symbol that begins like this is a label within a routine.
const LABELS: [&str; 2] = [".", "__ct_"];

/// A pattern that tells a routine from all others, and its stages.
type KnownRoutine = (&'static str, &'static [Stage]);

/// `register` points at an `sgx_exception_info_t`, which begins with the interrupted registers.
const fn info_in(register: Register) -> Option<Correction> {
    Some(Correction::Handler { base: Some(register), offset: 0 })
}

/// `register` holds the return address. rsp is wrong for the caller, whose frame goes by rbp.
const fn returns_to(register: Register) -> Option<Correction> {
    Some(Correction::Intact { pc: Recovery::InRegister(register), sp: Recovery::Same })
}

const fn deeper(words: i32) -> Option<Correction> {
    Some(Correction::Deeper(8 * words))
}

const ENCLAVE_ENTRY: &str = "48 94 51 55 48 89 e5"; // xchg rax, rsp; push rcx; push rbp; mov
const OCALL_MARKER: &str = "48 c7 c0 44 49 43 4f"; // mov rax, "OCID"
const LEAF_PROLOGUE: &str = "53 51 52 48 89 fb 48 89 f1"; // push rbx, rcx, rdx; the arguments
const CONTINUE_EXECUTION: &str = "48 89 08 59 5c 48 94"; // mov [rax], rcx; pop rcx; pop rsp; xchg

const PUSHED_RBP: Option<Correction> =
    Some(Correction::Plain { base: Register::RSP, size: 16, saved_rbp: Some(-16) });

const RESUMING: Option<Correction> = Some(Correction::Resuming { rip: -0x88, rbp: -0xb0 });

const ANY_ENCLAVE: &[KnownRoutine] = &[
    // Each OCALL goes through __morestack.
    (
        "55 48 89 e5 48 83 ec 20 e8 .. .. .. .. c9",
        &[("", STATED), ("e8 .. .. .. .. c9", pushed(0))],
    ),
    // asm_oret goes back to the frame of do_ocall.
    (
        "48 8b 63 08 48 8b bc 24 98 00 00 00",
        &[
            ("", STATED),
            ("48 89 7c 24 08", NO_CALLER), // It writes over its caller's frame.
            ("48 8b 63 08", Some(Correction::SavedFrame { offset: 0x58 })), // mov rsp, [rbx+8]
            ("48 8b 6c 24 58", FRAMED),    // mov rbp, [rsp+0x58]
            ("48 89 ec 5d", pushed(0)),    // mov rsp, rbp; pop rbp
        ],
    ),
    (
        CONTINUE_EXECUTION,
        &[
            ("", STATED),
            ("48 89 f9", info_in(Register::RCX)), // mov rcx, rdi
            ("48 8b 89 88 00 00 00", NO_CALLER),  // mov rcx, [rcx+rip]
        ],
    ),
];

const ON_HARDWARE: &[KnownRoutine] = &[
    // Before 2.25 its rules begin one instruction after the TCS's entry point.
    (ENCLAVE_ENTRY, &[("", Some(Correction::Outermost))]),
    // This is do_ocall.
    (
        OCALL_MARKER,
        &[
            ("", STATED),
            ("55 | 48 89 e5", PUSHED_RBP),
            ("48 89 e5", FRAMED),
            ("48 8b aa 98 00 00 00", NO_CALLER), // mov rbp, [rdx+URBP]
        ],
    ),
    // These are do_egetkey, do_ereport, do_eaccept and the like.
    (
        LEAF_PROLOGUE,
        &[
            ("", STATED),
            ("53 | 51 52", deeper(1)),
            ("51", deeper(2)),
            ("52", deeper(3)),
            ("5a | 59 5b", deeper(2)),
            ("59", deeper(1)),
            ("5b", STATED),
        ],
    ),
    // AEX-Notify leaves the first-stage handler by second_phase. Until its EDECCSSA, the
    // interrupted code has an SSA frame of its own.
    (
        "48 89 f4 48 c7 c0 09 00 00 00 0f 01 d7",
        &[
            ("", STATED),
            ("48 89 f4", Some(Correction::Outermost)), // mov rsp, rsi
            ("0f 01 d7", info_in(Register::RDI)),
        ],
    ),
    // This mitigation ends each notification. It runs with the interrupted code's rsp, and keeps
    // that code's registers below the red zone. Most of it changes with each version.
    (
        "ff a4 24 78 ff ff ff", // jmp [rsp-0x88]
        &[
            ("", info_in(Register::RDI)),
            ("48 8b 67 20", NO_CALLER),            // mov rsp, [rdi+rsp]
            ("| c6 .. 01", RESUMING),              // It turns notifications on again.
            ("48 8b ac 24 50 ff ff ff", RESUMING), // mov rbp, [rsp-0xb0]
            ("ff a4 24 78 ff ff ff", STATED),
        ],
    ),
];

/// The simulator has load_regs both in the host and in the enclave.
const LOAD_REGISTERS: KnownRoutine =
    ("48 8b 6a 30 48 8b 62 38 ff 72 40", &[("", STATED), ("48 8b 6a 30", NO_CALLER)]);

/// There is no TCS to end a simulated stack, so the chain goes on into the host. ENCLU is a call.
const IN_SIMULATION: &[KnownRoutine] = &[
    (
        ENCLAVE_ENTRY,
        &[
            ("", returns_to(Register::RCX)),
            (ENCLAVE_ENTRY, STATED),
            ("48 89 ec 5d | 5b", pushed(0)),
            ("5b", returns_to(Register::RBX)),
            ("e8 .. .. .. .. 0f 0b", returns_to(Register::RCX)),
        ],
    ),
    (
        OCALL_MARKER,
        &[
            ("", STATED),
            ("55 | 48 89 e5", PUSHED_RBP),
            ("48 89 e5", FRAMED),
            ("48 8b aa 98 00 00 00", NO_CALLER),
            ("48 8b 58 f8", returns_to(Register::RBX)), // mov rbx, [rax-8]
        ],
    ),
    (
        LEAF_PROLOGUE,
        &[
            ("", STATED),
            ("53 | 51 52", deeper(1)),
            ("51", deeper(2)),
            ("52", deeper(3)),
            ("57 | 56 52 51", NO_CALLER), // The arguments move through the stack.
            ("41 58 41 59", deeper(3)),
            ("5a | 59 5b", deeper(2)),
            ("59", deeper(1)),
            ("5b", STATED),
        ],
    ),
    LOAD_REGISTERS,
];

/// lea rcx, [the AEP]; mov rax, EENTER
const DIRECT_ENTRY: &str = "48 8d 0d .. .. .. .. 48 c7 c0 02 00 00 00";

const ENTRY_EPILOGUE: &str = "4c 8b 7d f0 48 89 ec 5d | c3";
const STACK_STICKER_EPILOGUE: &str = "48 89 45 08 48 8b 04 24 c9 | c3";

const HOST: &[KnownRoutine] = &[
    (ENTRY_EPILOGUE, &[("", STATED), (ENTRY_EPILOGUE, pushed(0))]),
    (STACK_STICKER_EPILOGUE, &[("", STATED), (STACK_STICKER_EPILOGUE, pushed(0))]),
    // These are the simulator's ENCLS leaves, through which an enclave is loaded.
    (
        LEAF_PROLOGUE,
        &[
            ("", STATED),
            ("53 | 51 52", deeper(1)),
            ("51", deeper(2)),
            ("52", deeper(3)),
            ("50 | 53 51 52", NO_CALLER),
            ("5e 5f | e8", deeper(3)),
            ("5a | 59 5b", deeper(2)),
            ("59", deeper(1)),
            ("5b", STATED),
        ],
    ),
    LOAD_REGISTERS,
];

const LEAF: &[Stage] = &[("", pushed(0))];

/// tlibc's assembly has no rules at all, and C wrappers jump to it.
const TLIBC: &[(&str, &[Stage])] = &[
    ("__memcpy_8a", LEAF),
    ("__memcpy_verw", &[("", pushed(0)), ("48 83 ec 08", pushed(1)), ("48 83 c4 08", pushed(0))]),
    ("__memmove", LEAF),
    ("__memset", LEAF),
    ("_bcmp", LEAF),
    ("_bcopy", LEAF),
    ("_bzero", LEAF),
    ("_memchr", LEAF),
    ("_strchr", LEAF),
    ("_strcmp", LEAF),
    ("_strlen", LEAF),
    ("_strrchr", LEAF),
    ("alloca", &[("", pushed(0)), ("5a", returns_to(Register::RDX))]),
];

pub fn of_enclave(image: &Image) -> Corrections {
    let sections = image.content.source().and_then(|source| image.headers.sections(source).ok());
    let assembly = sections.and_then(|sections| sections.named(".nipx")).or(image.excerpt());
    let Some(assembly) = assembly else { return Vec::new() };
    let routines: Vec<_> =
        routines_in(image, assembly).chain(routines_without_rules(image, assembly)).collect();
    let has = |sign| matching(&routines, sign).next().is_some();
    // Without a file, nothing has shown yet that the image is the SDK's.
    if image.excerpt().is_some() && !has(OCALL_MARKER) && !has(ENCLAVE_ENTRY) {
        return Vec::new();
    }
    let simulated = has(LOAD_REGISTERS.0) || image.symbol("g_global_data_sim").is_some();
    let mut corrections = correct(&routines, ANY_ENCLAVE);
    corrections.extend(correct(&routines, if simulated { IN_SIMULATION } else { ON_HARDWARE }));

    // The second-stage handler starts as if the interrupted instruction had called it, but on a
    // stack where the `sgx_exception_info_t` takes the place of that caller's frame.
    if let Some(resume) = matching(&routines, CONTINUE_EXECUTION).next() {
        let handler = Correction::Handler { base: None, offset: 0 };
        corrections.extend(callers(image, resume.range.start).map(|range| (range, handler)));
    }

    corrections.extend(by_name(image, TLIBC));
    corrections
}

/// The corrections for an image that holds the uRTS.
pub fn of_host(image: &Image) -> Corrections {
    let code = image.headers.code().take(1);
    let routines: Vec<_> = code.flat_map(|code| routines_in(image, code)).collect();
    let mut corrections = correct(&routines, HOST);

    // Without the vDSO, the AEP follows the routine that enters, outside its rules but in its
    // frame.
    let eh_frame = &image.rules.eh_frame;
    let aeps = matching(&routines, DIRECT_ENTRY).map(|routine| routine.range.end);
    corrections.extend(aeps.filter(|aep| eh_frame.function_at(*aep).is_none()).filter_map(|aep| {
        Some((aep..eh_frame.gap_at(aep).end.min(aep.plus(MAX_AEP_BYTES)), FRAMED?))
    }));
    corrections
}

/// The first few routines that have `sign`.
fn matching<'a>(routines: &'a [Routine], sign: &'static str) -> impl Iterator<Item = &'a Routine> {
    let sign = Pattern::new(sign);
    routines.iter().filter(move |routine| routine.has(&sign)).take(MAX_ALIKE)
}

fn correct(routines: &[Routine], known: &[KnownRoutine]) -> Corrections {
    let corrections = |&(sign, stages): &KnownRoutine| {
        matching(routines, sign).flat_map(move |routine| routine.corrections(stages))
    };
    known.iter().flat_map(corrections).collect()
}

/// The short functions of `code` that have rules.
fn routines_in(image: &Image, code: Extent) -> impl Iterator<Item = Routine> {
    let (eh_frame, end) =
        (&image.rules.eh_frame, code.address.plus(code.len.min(MAX_ROUTINES_BYTES)));
    let from = move |at| {
        let next = || eh_frame.function_at(eh_frame.gap_at(at).end);
        eh_frame.function_at(at).or_else(next).filter(|function| function.end <= end)
    };
    iter::successors(from(code.address), move |function| from(function.end))
        .filter_map(|function| Routine::read(image, function))
}

/// Before 2.25 most routines have no rules, so only their symbols tell where they are.
fn routines_without_rules(image: &Image, code: Extent) -> impl Iterator<Item = Routine> {
    let mut ranges: Vec<Range<ElfAddr>> = Vec::new();
    for symbol in image.symbols.iter().filter(|symbol| code.addresses().contains(&symbol.start)) {
        let name = image.symbols.name(symbol);
        match ranges.last_mut() {
            Some(last) if LABELS.iter().any(|prefix| name.starts_with(prefix)) => {
                last.end = symbol.range().end
            }
            _ => ranges.push(symbol.range()),
        }
    }
    let bare =
        ranges.into_iter().filter(|range| image.rules.eh_frame.function_at(range.start).is_none());
    bare.filter_map(|range| Routine::read(image, range))
}

/// The functions that call `target` or jump to it.
fn callers(image: &Image, target: ElfAddr) -> impl Iterator<Item = Range<ElfAddr>> {
    let calls = move |code: Extent| {
        let bytes = image.bytes(code.address, code.len.min(MAX_CALLERS_BYTES))?;
        let sites = memchr::memchr2_iter(0xe8, 0xe9, &bytes).filter_map(|at| {
            let distance = i32::from_le_bytes(*bytes[at + 1..].first_chunk()?);
            let site = code.address.plus(at as u64);
            (site.plus(5).0.wrapping_add_signed(distance.into()) == target.0).then_some(site)
        });
        Some(sites.take(MAX_ALIKE).collect::<Vec<_>>())
    };
    let sites = image.excerpt().or(image.headers.code_at(target)).and_then(calls);
    sites.into_iter().flatten().filter_map(|site| image.rules.eh_frame.function_at(site))
}
