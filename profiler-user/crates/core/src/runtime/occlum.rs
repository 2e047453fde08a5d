//! Occlum runs Linux programs on a library OS (the LibOS), which is an enclave of the Intel SDK.
//! The SDK's uRTS is linked into Occlum's host library, the PAL, so the enclave is listed there as
//! any other of the SDK.
//!
//! Nothing on the host lists the programs that the LibOS has loaded. They come from an encrypted
//! copy of the instance's `image` folder, so the originals there are offered as their files.

use std::path::Path;

use super::boundary::{BoundarySites, CallNames, Convention, Match, SuspendedThread};
use super::edl::code::SegmentBytes;
use super::intel_sdk::{is_library, sites};
use super::routine::{NO_CALLER, Stage, by_name, pushed};
use super::{Corrections, Hints, HostProcess, Runtime, intel_sdk};
use crate::addr::Addr;
use crate::image::Image;
use crate::mapping::Mapping;
use crate::memory::Memory;
use crate::unwind::{Correction, Recovery, Register};

const NAME: &str = "occlum";

const PAL: &str = "libocclum-pal.so";
const SIMULATOR: &str = "libocclum-pal_sim.so";

/// These paths lie within an instance's folder.
const LIBOS: &str = "build/lib/libocclum-libos.signed.so";
const FOLDERS: [&str; 2] = ["image", "initfs"];

/// The LibOS and the PAL may each come from an instance of their own.
const MAX_INSTANCES: usize = 2;

/// Its uRTS has one more command, with which a signal interrupts a program.
const INTERRUPT: i32 = -32;

/// `handles` fits that command and the SDK's -3, and not the -2 that ends an OCALL.
const CONVENTION: Convention = Convention {
    handles: Match { mask: 0xffff_ffe2, value: INTERRUPT as u32 as u64 },
    signals: Match::int(INTERRUPT),
    ..sites::CONVENTION
};

pub struct Occlum;

impl Runtime for Occlum {
    fn inspect(&self, host: &HostProcess) -> Option<Hints> {
        let (pal, _) = host.mapped_file(is_pal)?;
        let listed = intel_sdk::listed(host, is_pal);

        // The PAL is copied beside the LibOS, but a container runtime may bring its own.
        let libraries = listed.images.iter().filter_map(|image| image.path.as_deref());
        let mut instances: Vec<_> = libraries.chain([pal]).filter_map(instance_of).collect();
        instances.dedup();
        let parts =
            |instance: &Path| [LIBOS, FOLDERS[0], FOLDERS[1]].map(|part| instance.join(part));
        let files = instances.into_iter().take(MAX_INSTANCES).flat_map(parts).collect();
        Some(Hints { runtime: NAME, simulated: is_library(pal, SIMULATOR), files, ..listed })
    }

    fn suggests_simulation(&self, mapping: &Mapping) -> bool {
        mapping.backing.path().is_some_and(|path| is_library(path, SIMULATOR))
    }

    /// The LibOS gets the SDK's corrections as any of its enclaves does.
    fn corrections(&self, image: &Image) -> Corrections {
        if image.symbol("occlum_pal_init").is_some() {
            return intel_sdk::of_host(image);
        }
        if image.symbol(SYSTEM_CALL).is_none() {
            return Corrections::new();
        }
        let simulated = image.symbol("g_global_data_sim").is_some();
        let of_mode = if simulated { IN_SIMULATION } else { ON_HARDWARE };
        [ANY_MODE, of_mode].into_iter().flat_map(|routines| by_name(image, routines)).collect()
    }

    fn names(&self) -> &'static [&'static str] {
        &[NAME]
    }

    /// Its uRTS never uses the vDSO.
    fn boundary_sites(&self, host: &HostProcess) -> Option<BoundarySites> {
        let pal = host.image(is_pal)?;
        let own = sites::own_sites(&pal, &SegmentBytes::of_code(&pal.image))?;
        Some(BoundarySites { own, ..BoundarySites::new(CONVENTION) })
    }

    fn call_names(&self, host: &HostProcess) -> Vec<CallNames> {
        intel_sdk::call_names(host, host.image(is_pal).as_slice(), is_pal)
    }

    fn suspended(&self, tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
        intel_sdk::suspended(tcs, &memory)
    }
}

fn is_pal(path: &Path) -> bool {
    is_library(path, PAL) || is_library(path, SIMULATOR)
}

fn instance_of(library: &Path) -> Option<&Path> {
    library.parent().filter(|folder| folder.ends_with("build/lib"))?.ancestors().nth(2)
}

const SYSTEM_CALL: &str = "__occlum_syscall_linux_abi";
const RETURN: &str = "__occlum_sysret";

/// A program jumps to the LibOS with its return address in rcx.
const fn entered(sp: Recovery) -> Option<Correction> {
    Some(Correction::Intact { pc: Recovery::InRegister(Register::RCX), sp })
}

/// The program's registers are in a `CpuContext`, which begins as a `sigcontext` does.
const fn context(base: Register, offset: i32) -> Option<Correction> {
    Some(Correction::Sigcontext { base, offset })
}

const SAVED_RSP: Stage = ("49 89 e3", entered(Recovery::InRegister(Register::R11))); // mov r11, rsp

/// The LibOS's stack starts aligned, and these pushes and the 17 after them leave it 8 bytes off.
const PUSHING: Stage = ("6a 00 6a 00 6a 00 9c", SAVED_RSP.1);
const PUSHED: Stage = ("41 50 | 48 89 e7", context(Register::RSP, 0)); // push r8
const ALIGNED: Stage = ("48 83 e4 f0", context(Register::RSP, 8)); // and rsp, -16

const LEFT_THE_STACK: Stage = ("48 8d a7 88 00 00 00", context(Register::RDI, 0));
const POPPED_RDI: Stage = ("41 5f 5f", NO_CALLER);

/// None of these routines has rules.
const ANY_MODE: &[(&str, &[Stage])] = &[
    ("__occlum_syscall_c_abi", &[("", pushed(0))]),
    ("syscall_return", &[("", pushed(0))]),
    ("__occlum_syscall_linux_pku_abi", &[("", NO_CALLER)]),
    ("update_pkru_in_sysret", &[("", NO_CALLER)]),
    ("__exec_task", &[("", NO_CALLER)]),
    ("update_pkru_in_exec_task", &[("", NO_CALLER)]),
];

const ON_HARDWARE: &[(&str, &[Stage])] = &[
    (SYSTEM_CALL, &[("", entered(Recovery::Same)), SAVED_RSP, PUSHING, PUSHED, ALIGNED]),
    (RETURN, &[("", pushed(0)), LEFT_THE_STACK, POPPED_RDI]),
];

/// A simulation switches FS with a real system call, around which it saves registers.
const IN_SIMULATION: &[(&str, &[Stage])] = &[
    (
        SYSTEM_CALL,
        &[
            ("", entered(Recovery::Same)),
            SAVED_RSP,
            PUSHING,
            PUSHED,
            ("57 | 56", context(Register::RSP, 8)),
            ("56", context(Register::RSP, 16)),
            ("e8 .. .. .. .. 5e", context(Register::RSP, 8)),
            ("5f", context(Register::RSP, 0)),
            ALIGNED,
        ],
    ),
    (
        RETURN,
        &[
            ("", pushed(0)),
            ("57 | 48 c7 c7", pushed(1)),
            ("e8 .. .. .. .. 5f", pushed(0)),
            LEFT_THE_STACK,
            POPPED_RDI,
        ],
    ),
    (
        "__arch_prctl",
        &[
            ("", pushed(0)),
            ("51", pushed(1)),
            ("41 53", pushed(2)),
            ("41 5b | 59", pushed(1)),
            ("59", pushed(0)),
        ],
    ),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::edl::VDSO_ENTRY;
    use crate::runtime::edl::tests::add_vdso;
    use crate::runtime::fake::FakeHost;
    use crate::runtime::intel_sdk::call_tests::{own_sites, urts};
    use crate::runtime::intel_sdk::tests::{BASE, with_enclave};
    use crate::runtime::routine::fake::{assemble, caller, stored, value};
    use crate::unwind::{CutReason, StackEnd};

    #[test]
    fn an_instance_gives_the_libos_and_the_folders_of_its_programs() {
        let libos = "/srv/my instance/build/lib/libocclum-libos.signed.so";
        for (pal, simulated) in [
            ("/srv/my instance/build/lib/libocclum-pal.so.0.31.0", false),
            ("/srv/my instance/build/lib/libocclum-pal_sim.so.0.31.0", true),
            ("/usr/lib/libocclum-pal.so", false),
        ] {
            let mut host = with_enclave(pal, libos);
            // Quoting brings a uRTS of its own.
            host.maps.push("9000000-9001000 r--p 0 fe:00 9 /usr/lib/libsgx_urts.so.2".into());
            let hints = host.inspect().unwrap();
            assert_eq!((hints.runtime, hints.simulated), ("occlum", simulated));
            assert_eq!((hints.enclaves[0].base, hints.images[0].header), (BASE, BASE));
            let files = [libos, "/srv/my instance/image", "/srv/my instance/initfs"];
            assert_eq!(hints.files, files.map(Path::new));
            let (mapping, _) = Mapping::parse(host.maps[0].as_bytes()).unwrap();
            assert_eq!(crate::runtime::suggests_simulation(&mapping), simulated);
        }
    }

    #[test]
    fn the_pal_enters_by_itself_and_an_interrupt_is_no_exception() {
        let mut host = FakeHost::default();
        let pal = urts(&mut host, "/lib/libocclum-pal.so", "enclu", VDSO_ENTRY);
        add_vdso(&mut host, VDSO_ENTRY);
        let sites = host.inspect().unwrap().module().unwrap().boundary_sites(&host.host()).unwrap();
        assert_eq!((sites.uses_vdso, sites.own), (false, own_sites(&pal)));
        let Convention { handles, signals, .. } = sites.convention;
        let reasons =
            [-32, -3, -2, 0].map(|rdi| (handles.fits(rdi as u64), signals.fits(rdi as u64)));
        assert_eq!(reasons, [(true, true), (true, false), (false, false), (false, false)]);
    }

    /// The two stack switches.
    fn libos(constants: usize, before_fs: &str, after_fs: &str) -> Image {
        let constants = "push 0;".repeat(constants);
        let source = format!(
            "
            .macro routine name; .globl \\name; .type \\name, @function; \\name:; .endm
            routine __occlum_syscall_linux_abi
                place entered; mov r11, rsp; mov rsp, gs:[0x28]
                {constants} pushfq; place pushing
                .rept 16; push rax; .endr
                push r8; mov rdi, rsp
                {before_fs} place switching_fs; call 1f; {after_fs}
                and rsp, -16; place calling; call 1f
            1:  ud2
            routine __occlum_sysret
                place returning; lea rsp, [rdi+0x88]; place restoring
                pop r15; pop rdi; place restored; ud2
            "
        );
        assemble(&source, true)
    }

    #[test]
    fn a_system_call_leads_back_to_the_program_that_made_it() {
        let context =
            |base, offset: i64| Ok([128, 80].map(|field| stored(value(base, offset + field))));
        let intact = Ok([value(Register::RCX, 0), value(Register::RBP, 0)]);
        let hardware = libos(3, "", "");
        let simulated =
            libos(3, "place g_global_data_sim; push rdi; push rsi;", "pop rsi; pop rdi");
        for (image, saved) in [(&hardware, 0), (&simulated, 16)] {
            assert_eq!([caller(image, "entered"), caller(image, "pushing")], [intact; 2]);
            assert_eq!(caller(image, "switching_fs"), context(Register::RSP, saved));
            assert_eq!(caller(image, "calling"), context(Register::RSP, 8));
        }
        let called = Ok([stored(value(Register::RSP, 0)), value(Register::RBP, 0)]);
        assert_eq!(caller(&hardware, "returning"), called);
        assert_eq!(caller(&hardware, "restoring"), context(Register::RDI, 0));
        assert_eq!(caller(&hardware, "restored"), Err(StackEnd::Cut(CutReason::NoRules)));
    }

    #[test]
    fn a_context_of_another_size_gives_no_caller() {
        assert_eq!(caller(&libos(2, "", ""), "calling"), Err(StackEnd::Cut(CutReason::NoRules)));
    }
}
