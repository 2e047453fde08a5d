//! Where the host library enters an enclave, and where it serves switchless calls.

use super::assembly::function_at;
use super::names::{has_one_edl, users};
use crate::addr::{Addr, ElfAddr};
use crate::image::MappedImage;
use crate::mapping::Backing;
use crate::memory::Memory;
use crate::runtime::boundary::{
    BREAKPOINTS, BoundarySites, CallKind, Convention, Match, Operand, Role, SwitchlessSites,
};
use crate::runtime::edl::code::SegmentBytes;
use crate::runtime::edl::{VDSO_ENTRY, code};
use crate::runtime::{HostProcess, edl};
use crate::unwind::Register;

/// rdi holds what happens in its top 16 bits, and to which function in the next.
const fn code(code: u64) -> Match {
    Match { mask: 0xffff << 48, value: code << 48 }
}

const fn function(code: u64, function: u64) -> Match {
    Match { mask: 0xffff_ffff << 32, value: code << 48 | function << 32 }
}

/// One function each way serves all calls of the EDL. Its arguments begin with their index.
const CONVENTION: Convention = Convention {
    resumes: code(4),
    returns: code(2),
    handles: function(1, 3),
    indirect_ecall: function(1, 2),
    indirect_ocall: function(3, 0x8000),
    number_shift: 32,
    number_mask: 0xffff,
    ..Convention::UNKNOWN
};

/// The bytes of some inline assembly, which are the same from any compiler, and the offsets in them
/// at which a thread enters and leaves.
type EntryCode = (&'static [u8], [u64; 2]);

/// pushfq; enclu; popfq
const DIRECT: EntryCode = (&[0x9c, 0x0f, 0x01, 0xd7, 0x9d], [1, 4]);
/// mov r8, [rbx+72]; jmp r8; popfq
const SIMULATED: EntryCode = (&[0x4c, 0x8b, 0x43, 0x48, 0x41, 0xff, 0xe0, 0x9d], [4, 7]);
/// enclu; ud2
const AEP: [u8; 5] = [0x0f, 0x01, 0xd7, 0x0f, 0x0b];

const TOO_MANY_ENTRIES: &str = "the host enters enclaves at more places than the CPU can watch";

const DISPATCHER: &str = "oe_handle_call_host_function";

/// The file that the host library is linked into.
pub struct HostLibrary {
    placed: MappedImage,
    code: SegmentBytes,
}

impl HostLibrary {
    fn is_in(MappedImage { image, .. }: &MappedImage) -> bool {
        image.search_once(DIRECT.0, || !SegmentBytes::of_code(image).find(DIRECT.0).is_empty())
    }

    /// The process's program, if the library is linked into it.
    pub fn program_with_it(host: &HostProcess) -> Option<MappedImage> {
        host.program_image().filter(Self::is_in)
    }

    pub fn find(host: &HostProcess) -> Option<Self> {
        let in_library = || users(host).into_iter().find(Self::is_in);
        let placed = Self::program_with_it(host).or_else(in_library)?;
        Some(Self { code: SegmentBytes::of_code(&placed.image), placed })
    }

    /// EGo never uses the vDSO.
    pub fn boundary_sites(&self, host: &HostProcess, is_ego: bool) -> BoundarySites {
        let has = |backing| host.mappings.iter().any(|(mapping, _)| mapping.backing == backing);
        let is_real = has(Backing::Enclave);
        let uses_vdso = is_real && !is_ego && self.uses_vdso(host);
        let mut own = if is_real && !uses_vdso { self.direct_sites() } else { Vec::new() };
        let room = BREAKPOINTS - 2 * usize::from(uses_vdso);
        // Beside a real enclave, shared memory is more likely not to be a simulation.
        let simulated = self.sites(SIMULATED);
        if !is_real || (has(Backing::SharedAnonymous) && own.len() + simulated.len() <= room) {
            own.extend(simulated);
        }
        if own.len() > room {
            return BoundarySites::without_calls(CONVENTION, TOO_MANY_ENTRIES);
        }
        let switchless = [self.switchless_ocalls(), self.switchless_ecalls()];
        let switchless = switchless.into_iter().flatten().collect();
        BoundarySites { uses_vdso, own, switchless, ..BoundarySites::new(CONVENTION) }
    }

    /// The library has decided before it maps an enclave. Before 0.18 it does not know the vDSO.
    fn uses_vdso(&self, host: &HostProcess) -> bool {
        let mut decided = [0];
        let places = || SegmentBytes::of_all(&self.placed.image).find(VDSO_ENTRY.as_bytes());
        match self.placed.address_of("oe_sgx_is_vdso_enabled") {
            Some(flag) if host.read(flag, &mut decided).is_ok() => decided != [0],
            _ => edl::vdso_can_enter(host) && !places().is_empty(),
        }
    }

    fn sites(&self, (bytes, [enter, exit]): EntryCode) -> Vec<(Addr, Role)> {
        let starts = self.code.find(bytes).into_iter().map(|start| self.placed.bias().apply(start));
        starts
            .flat_map(|start| [(start.plus(enter), Role::Enter), (start.plus(exit), Role::Exit)])
            .collect()
    }

    fn direct_sites(&self) -> Vec<(Addr, Role)> {
        let is_function = |at: &ElfAddr| function_at(&self.placed.image, *at).is_some();
        let aeps = self.code.find(&AEP).into_iter().filter(is_function);
        let aeps = aeps.map(|aep| (self.placed.bias().apply(aep), Role::Resume));
        self.sites(DIRECT).into_iter().chain(aeps).collect()
    }

    /// A worker knows only a call's index. The dispatcher knows its bridge, which tells EDLs apart,
    /// but ordinary OCALLs pay for a probe there.
    fn switchless_ocalls(&self) -> Option<SwitchlessSites> {
        let dispatcher = code::function(&self.placed, DISPATCHER)?;
        let in_worker = || {
            let start = dispatcher.first()?.ip();
            let worker = code::function(&self.placed, "_switchless_ocall_worker")?;
            let mut calls =
                worker.iter().filter(|instruction| code::branch_target(instruction) == Some(start));
            let call = calls.next().filter(|call| call.is_call_near() && calls.next().is_none())?;
            let number = Operand { width: 4, ..Operand::register(Register::RDI.index() as u8) };
            let (begins, ends) = (Addr(call.ip()), vec![Addr(call.next_ip())]);
            Some(SwitchlessSites { kind: CallKind::SwitchlessOcall, begins, number, ends })
        };
        let in_dispatcher = || dispatcher.iter().find_map(SwitchlessSites::served_by);
        has_one_edl(&self.placed).then(in_worker).flatten().or_else(in_dispatcher)
    }

    /// Switchless ECALLs are numbered by the address of their name.
    fn switchless_ecalls(&self) -> Option<SwitchlessSites> {
        let (begins, ends) =
            code::start_and_returns(&self.placed, "oe_switchless_call_enclave_function")?;
        let number = Operand::register(Register::RDX.index() as u8);
        Some(SwitchlessSites { kind: CallKind::SwitchlessEcall, begins, number, ends })
    }
}
