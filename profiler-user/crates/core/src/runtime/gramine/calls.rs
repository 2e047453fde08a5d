//! Gramine's OCALLs. The loader has one EENTER, in `sgx_ecall`, which also carries the results of
//! OCALLs and delivers signals. The enclave leaves to one label for an OCALL, and to the
//! instruction after the EENTER for anything else.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic};

use crate::addr::{Addr, EnclaveOffset};
use crate::enclave::Tcs;
use crate::image::MappedImage;
use crate::memory::Memory;
use crate::runtime::boundary::{
    BoundarySites, CallKind, CallNames, Callee, Convention, HostFrame, Match, Role,
    SuspendedThread, SwitchlessSites,
};
use crate::runtime::{HostProcess, boundary, edl};
use crate::unwind::{FrameState, Pc};

/// An entry has an OCALL's result in rdi, which can be anything. After an AEX it has a `pal_event`,
/// of which 4 and 5 stand for SIGTERM and SIGCONT.
const CONVENTION: Convention = Convention {
    signals: Match { mask: 0xffff_fffe, value: 4 },
    numbers_are_fixed: 1,
    ..Convention::UNKNOWN
};

/// These bytes are `mov rax, 2; enclu`, by which `sgx_ecall` is found in a stripped loader too.
const EENTER: &[u8] = &[0x48, 0xc7, 0xc0, 2, 0, 0, 0, 0x0f, 0x01, 0xd7];
/// The real loader has a twentieth of this much code.
const MAX_CODE_BYTES: u64 = 4 << 20;
const MAX_OCALLS: u64 = 256;

/// From here, a thread's page has the two ends of its signal stack. Further on follow its first
/// GPRSGX, the program's FS base, the context of an OCALL and the host's first rsp.
const GS_SIGNAL_STACK: u64 = 304;
/// The context has the layout of an SSA's GPRSGX.
const CONTEXT_RIP: u64 = 136;

pub fn boundary_sites(loader: &MappedImage) -> Option<BoundarySites> {
    let code = sgx_ecall(loader)?;
    let enter = code.iter().find(|instruction| instruction.mnemonic() == Mnemonic::Enclu)?;
    let label_in = |register| code.iter().find_map(|lea| boundary::loaded_label(lea, register));
    Some(BoundarySites {
        own: vec![
            (Addr(enter.ip()), Role::Enter),
            (label_in(iced_x86::Register::RCX)?, Role::Resume),
            (label_in(iced_x86::Register::RDX)?, Role::Ocall),
            (Addr(enter.next_ip()), Role::Return),
        ],
        switchless: exitless(loader),
        no_ecalls: Some("a Gramine thread enters once, and stays until it ends"),
        ..BoundarySites::new(CONVENTION)
    })
}

/// The code from `sgx_ecall` to the end of the target of OCALLs, with the AEP in between.
pub fn entry_code(loader: &MappedImage) -> Option<Range<Addr>> {
    let (code, bias) = (sgx_ecall(loader)?, loader.bias());
    let target =
        code.iter().find_map(|lea| boundary::loaded_label(lea, iced_x86::Register::RDX))?;
    let end = loader.image.rules.eh_frame.function_at(bias.remove(target))?.end;
    Some(Addr(code.first()?.ip())..bias.apply(end))
}

fn sgx_ecall(loader: &MappedImage) -> Option<Vec<Instruction>> {
    let image = &loader.image;
    let text = image.headers.code().next()?;
    let code = image.bytes(text.address, text.len.min(MAX_CODE_BYTES))?;
    let eenter = text.address.plus(memchr::memmem::find(&code, EENTER)? as u64);
    let function = image.rules.eh_frame.function_at(eenter)?;
    Some(boundary::instructions(image, &function, loader.bias()))
}

/// The threads that serve exitless calls make no other call through a register.
fn exitless(loader: &MappedImage) -> Vec<SwitchlessSites> {
    let function = loader.image.symbol("rpc_thread_loop").unwrap_or_default();
    let code = boundary::instructions(&loader.image, &function, loader.bias());
    code.iter().filter_map(SwitchlessSites::served_by).collect()
}

/// The numbers differ between releases, so the names are those of the handlers in `ocall_table`.
pub fn names(host: &HostProcess, loader: &MappedImage) -> Option<CallNames> {
    let (image, bias) = (&loader.image, loader.bias());
    let table = image.symbol("ocall_table")?;
    let mut handlers = vec![[0; 8]; (table.end.above(table.start)? / 8).min(MAX_OCALLS) as usize];
    host.read(bias.apply(table.start), handlers.as_flattened_mut()).ok()?;
    let mut names = CallNames::default();
    for (handler, number) in handlers.into_iter().map(u64::from_le_bytes).zip(0..) {
        if let Some(name) = edl::served_call(image, bias.remove(Addr(handler)), "sgx_ocall_") {
            let callee = Callee { name, handler: Some(Addr(handler)) };
            names.calls.insert((CallKind::SwitchlessOcall, handler), callee.clone());
            names.calls.insert((CallKind::Ocall, number), callee);
        }
    }
    Some(names)
}

/// Finds the caller of `sgx_ocall`, which has saved that caller's registers on the signal stack. It
/// saves none for the OCALL that ends a thread. Without an OCALL, a thread is on the host only
/// between an AEX and its ERESUME, as in the loader's handler of a signal.
pub fn suspended(tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
    // The enclave's base is 0.
    let locate = |offset: EnclaveOffset| Addr(offset.0);
    let (fields, exits) = Tcs::with_cssa(tcs, &memory).ok()?;
    let [low, high, _, _, interrupted, _, fs_base, context, stack_top] =
        (&memory).words(locate(fields.gs_base).plus(GS_SIGNAL_STACK)).ok()?;
    let (context, pc): (Addr, fn(Addr) -> Pc) = match context {
        0 if exits > 0 => (Addr(interrupted), Pc::Interrupted),
        1.. if (low..high).contains(&context) => (Addr(context), Pc::Return),
        _ => return None,
    };
    let pc = pc(Addr(memory.word(context.plus(CONTEXT_RIP)).ok()?));
    Some(SuspendedThread {
        frame: FrameState::saved_as_in_ssa(pc, context),
        entry: locate(fields.entry),
        fs_base: (fs_base != 0).then_some(Addr(fs_base)),
        entered_from: HostFrame::None { stack_top: Addr(stack_top) },
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::memory::fake::FakeMemory;
    use crate::runtime::boundary::Operand;
    use crate::runtime::fake::FakeHost;
    use crate::runtime::{Runtime, assemble};
    use crate::unwind::Register;

    const LOADER: &str = "/usr/lib/gramine/sgx/loader";
    const PAL: &str = "/usr/lib/gramine/sgx/libpal.so";
    const LOADED: Addr = Addr(0x7000_0000);

    /// Like a debug build's, this AEP makes a call before its ERESUME.
    const SOURCE: &str = "
        .macro local name; .type \\name, @function; \\name:; .endm
        .cfi_startproc; lea rdx, [rip + 2f]; push rbx; lea rcx, [rip + 1f]; mov rax, 2
        place enter; enclu; place left; pop rbx; ret; .cfi_endproc
        at aep; 1: call 3f; enclu
        at ocall; 2: call rbx
        local sgx_ocall_read; 3: ret; local sgx_ocall_write.lto_priv.0; nop; ret; local other; ret
        local rpc_thread_loop; call [rip + 4f]; call 3b
        place serve; call [r12 + rdx * 8]; place served; ret
        .size rpc_thread_loop, . - rpc_thread_loop
        .data; 4: ocall_table: .zero 40; .size ocall_table, 40
    ";

    fn launched(symbols: bool) -> FakeHost {
        FakeHost {
            arguments: vec![LOADER, PAL, "init", "app"],
            maps: vec![format!("{:x}-70010000 r--p 00000000 08:01 5 {LOADER}", LOADED.0)],
            images: [(LOADER, Arc::new(assemble(SOURCE, symbols)))].into(),
            ..FakeHost::default()
        }
    }

    fn at(host: &FakeHost, label: &str) -> Addr {
        LOADED.plus(host.images[LOADER].symbol(label).expect(label).start.0)
    }

    fn module(host: &FakeHost) -> &'static dyn Runtime {
        host.inspect().unwrap().module().unwrap()
    }

    #[test]
    fn the_four_sites_need_neither_an_enclave_nor_symbols() {
        for host in [true, false].map(launched) {
            let expected = [
                ("enter", Role::Enter),
                ("aep", Role::Resume),
                ("ocall", Role::Ocall),
                ("left", Role::Return),
            ];
            let sites = module(&host).boundary_sites(&host.host()).unwrap();
            assert_eq!(sites.own, expected.map(|(label, role)| (at(&host, label), role)));
            assert!(!sites.uses_vdso && sites.no_ocalls.is_none() && sites.no_ecalls.is_some());
        }
    }

    #[test]
    fn a_loader_of_another_make_has_no_sites() {
        let mut host = launched(true);
        for changed in ["mov rax, 2", "lea rdx, [rip + 2f]"] {
            host.images.insert(LOADER, Arc::new(assemble(&SOURCE.replace(changed, "nop"), true)));
            assert_eq!(module(&host).boundary_sites(&host.host()), None, "{changed}");
        }
    }

    #[test]
    fn gramine_direct_says_why_it_has_no_calls() {
        let host = FakeHost { arguments: vec![PAL, PAL, "init", "app"], ..FakeHost::default() };
        let sites = module(&host).boundary_sites(&host.host()).unwrap();
        assert!(sites.own.is_empty() && sites.no_ocalls.is_some() && sites.no_ecalls.is_some());
    }

    #[test]
    fn an_exitless_call_is_numbered_by_its_handler() {
        let host = launched(true);
        let expected = SwitchlessSites {
            kind: CallKind::SwitchlessOcall,
            begins: at(&host, "serve"),
            number: Operand { base: 12, index: 1, scale: 8, width: 8, displacement: 0 },
            ends: vec![at(&host, "served")],
        };
        assert_eq!(module(&host).boundary_sites(&host.host()).unwrap().switchless, [expected]);
    }

    #[test]
    fn only_the_start_of_a_handler_gives_a_name() {
        let mut host = launched(true);
        let [read, write, other, table] =
            ["sgx_ocall_read", "sgx_ocall_write.lto_priv.0", "other", "ocall_table"]
                .map(|label| at(&host, label));
        host.memory.put_words(table, &[write.0, 0, other.0, write.0 + 1, read.0, read.0]);
        let callee = |name: &str, handler| Callee { name: name.into(), handler: Some(handler) };
        let calls = [
            ((CallKind::Ocall, 0), callee("write", write)),
            ((CallKind::Ocall, 4), callee("read", read)),
            ((CallKind::SwitchlessOcall, write.0), callee("write", write)),
            ((CallKind::SwitchlessOcall, read.0), callee("read", read)),
        ];
        let expected = CallNames { enclave: None, calls: calls.into() };
        assert_eq!(module(&host).call_names(&host.host()), [expected]);
    }

    #[test]
    fn only_sigterm_and_sigcont_are_signals() {
        let signals: Vec<_> = (0..8).filter(|event| CONVENTION.signals.fits(*event)).collect();
        assert_eq!(signals, [4, 5]);
    }

    const TCS: Addr = Addr(0x9000);

    fn thread(exits: u64, context: u64) -> FakeMemory {
        let mut memory = FakeMemory::default();
        memory.put_words(TCS.plus(24), &[2 << 32 | exits, 0x1234, 0, 0, 0x8000]);
        memory.put_words(Addr(0x8000 + 304), &[0x4000, 0x6000]);
        memory.put_words(Addr(0x8000 + 336), &[0xa000, 0, 0x7700, context]);
        memory.put_words(Addr(0xa000 + 136), &[0x777]);
        memory.put_words(Addr(context), &std::array::from_fn::<_, 18, _>(|word| 100 + word as u64));
        memory
    }

    #[test]
    fn an_ocall_has_saved_its_caller() {
        let memory = thread(0, 0x5000);
        let SuspendedThread { mut frame, entry, fs_base, .. } = suspended(TCS, &memory).unwrap();
        assert_eq!(memory.reads.get(), 3);
        assert_eq!((frame.pc, entry), (Pc::Return(Addr(117)), Addr(0x1234)));
        assert_eq!(fs_base, Some(Addr(0x7700)));
        let saved = [Register::RSP, Register::RBP, Register::R15];
        assert_eq!(saved.map(|register| frame.value(register, &memory).unwrap()), [104, 105, 115]);
    }

    #[test]
    fn an_interrupted_thread_has_its_ocalls_caller_or_else_its_own_registers() {
        let pcs = [0x5000, 0].map(|context| suspended(TCS, &thread(1, context)).unwrap().frame.pc);
        assert_eq!(pcs, [Pc::Return(Addr(117)), Pc::Interrupted(Addr(0x777))]);
    }

    #[test]
    fn a_running_and_a_production_thread_are_in_no_ocall() {
        let off_the_stack = thread(0, 0x6000);
        for memory in [thread(0, 0), off_the_stack, FakeMemory::default()] {
            assert_eq!(suspended(TCS, &memory), None);
        }
    }
}
