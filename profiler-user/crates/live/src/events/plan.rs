//! Where a process's probes go.

use std::path::PathBuf;

use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::mapping::Backing;
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::HostProcess;
use sgxprof_core::runtime::boundary::{
    BREAKPOINTS, BoundarySites, CallKind, Convention, Role, SwitchlessSites,
};

use crate::bpf::Probe;

const MAX_UPROBES: usize = 32;

const UNKNOWN_RUNTIME: &str = "the runtime is not one whose calls sgxprof can tell apart";

const ENCLU: [u8; 3] = [0x0f, 0x01, 0xd7];
/// `lea rcx, [rip]; enclu`: an entry that is its own AEP, as the vDSO's is.
const OWN_AEP: [u8; 10] = [0x48, 0x8d, 0x0d, 0, 0, 0, 0, 0x0f, 0x01, 0xd7];
/// Rust's inline assembly cannot name rbx, so it has an `xchg` of this length between the two.
const XCHG_BYTES: usize = 3;

const MAX_VDSO_BYTES: u64 = 64 << 10;
const MAX_PROGRAM_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub convention: Convention,
    /// A uprobe's path is the process's own.
    pub probes: Vec<Probe>,
    pub no_ecalls: Option<&'static str>,
    pub no_ocalls: Option<&'static str>,
}

impl Plan {
    /// Without a runtime's `sites`, exits can be counted and calls cannot.
    pub fn new(host: &HostProcess, sites: Option<BoundarySites>, simulated: bool) -> Self {
        let unknown = BoundarySites::without_calls(Convention::UNKNOWN, UNKNOWN_RUNTIME);
        let sites = sites.unwrap_or(BoundarySites { uses_vdso: true, ..unknown });
        let BoundarySites { convention, uses_vdso, own, switchless, no_ecalls, no_ocalls } = sites;
        let probes = own.iter().map(|&(at, role)| Probe::breakpoint(at, role)).collect();
        let mut plan = Self { convention, probes, no_ecalls, no_ocalls };
        if uses_vdso && !simulated {
            if let Some(at) = in_vdso(host) {
                plan.add_enclu(at, Role::VdsoExit);
            }
            if own.is_empty()
                && let Some(at) = in_program(host)
            {
                plan.add_enclu(at, Role::Exit);
            }
        }
        let uprobes = switchless.iter().filter_map(|calls| uprobes(host, calls)).flatten();
        plan.probes.extend(uprobes.take(MAX_UPROBES));
        plan
    }

    pub fn breakpoints(&self) -> impl Iterator<Item = &Probe> {
        self.probes.iter().filter(|probe| probe.is_breakpoint())
    }

    fn add_enclu(&mut self, at: Addr, exit: Role) {
        if self.breakpoints().count() + 2 <= BREAKPOINTS {
            let sites = [(at, Role::EnterOrResume), (at.plus(ENCLU.len() as u64), exit)];
            self.probes.extend(sites.map(|(at, role)| Probe::breakpoint(at, role)));
        }
    }

    /// Adds an AEP that a sample has shown. Returns false if there is no room.
    pub fn add_aep(&mut self, aep: Addr, memory: &impl Memory) -> bool {
        let (before, mut code) = (self.breakpoints().count(), [0; 3]);
        if memory.read(aep, &mut code).is_ok() && code == ENCLU {
            self.add_enclu(aep, Role::Exit);
        } else if before < BREAKPOINTS {
            self.probes.push(Probe::breakpoint(aep, Role::Resume));
        }
        self.breakpoints().count() > before
    }
}

fn own_aep(code: &[u8], start: Addr) -> Option<Addr> {
    let (lea, lea_len) = (&OWN_AEP[..3], OWN_AEP.len() - ENCLU.len());
    let is_own = |enclu: &usize| {
        [0, XCHG_BYTES].into_iter().any(|gap| {
            let before = enclu.checked_sub(lea_len + gap).map(|from| &code[from..][..lea_len]);
            before.and_then(|bytes| bytes.strip_prefix(lea)) == Some(&(gap as u32).to_le_bytes())
        })
    };
    memchr::memmem::find_iter(code, &ENCLU).find(is_own).map(|at| start.plus(at as u64))
}

fn in_vdso(host: &HostProcess) -> Option<Addr> {
    let (vdso, _) = host.mappings.iter().find(|(mapping, _)| mapping.backing == Backing::Vdso)?;
    let mut code = vec![0; vdso.range.end.above(vdso.range.start)?.min(MAX_VDSO_BYTES) as usize];
    let len = host.read_until_unreadable(vdso.range.start, &mut code);
    own_aep(&code[..len], vdso.range.start)
}

/// From its file, since a read of its memory would make all of it resident.
fn in_program(host: &HostProcess) -> Option<Addr> {
    const PIECE: u64 = 256 << 10;
    let placed = host.program_image()?;
    let code = placed.image.headers.code().next()?;
    (0..code.len.min(MAX_PROGRAM_BYTES)).step_by(PIECE as usize).find_map(|skip| {
        let rest = code.from(code.address.plus(skip))?;
        let piece = rest.first(PIECE + (OWN_AEP.len() + XCHG_BYTES) as u64);
        let bytes = piece.read(placed.image.content.source()?).ok()?;
        own_aep(&bytes, placed.bias().apply(piece.address))
    })
}

fn uprobes(host: &HostProcess, calls: &SwitchlessSites) -> Option<Vec<Probe>> {
    let begins = match calls.kind {
        CallKind::SwitchlessEcall => Role::SwitchlessEcall,
        _ => Role::SwitchlessOcall,
    };
    let ends = calls.ends.iter().map(|at| (*at, Role::SwitchlessEnd));
    let probe = |(at, role)| {
        Some(Probe { at, role, number: calls.number, in_file: Some(in_file(host, at)?) })
    };
    [(calls.begins, begins)].into_iter().chain(ends).map(probe).collect()
}

fn in_file(host: &HostProcess, at: Addr) -> Option<(PathBuf, FileOffset)> {
    let mut code = host.mappings.iter().filter(|(_, rights)| rights.executable);
    let (mapping, _) = code.find(|(mapping, _)| mapping.range.contains(&at))?;
    let Backing::File { path, zero, .. } = &mapping.backing else { return None };
    Some((path.to_path_buf(), FileOffset(at.above(*zero)?)))
}

#[cfg(test)]
mod tests {
    use sgxprof_core::runtime::fake::FakeHost;

    use super::*;

    fn roles(plan: &Plan) -> Vec<(u64, Role)> {
        plan.probes.iter().map(|probe| (probe.at.0, probe.role)).collect()
    }

    #[test]
    fn an_enclu_is_its_own_aep_only_if_rcx_points_at_it() {
        let with_xchg = |distance| [0x48, 0x8d, 0x0d, distance, 0, 0, 0, 0x49, 0x87, 0xde];
        let found =
            |distance| own_aep(&[&ENCLU[..], &with_xchg(distance), &ENCLU].concat(), Addr(0));
        assert_eq!([3, 0, 6].map(found), [Some(Addr(13)), None, None]);
    }

    #[test]
    fn an_unknown_runtime_gets_the_vdso_and_what_samples_show_while_there_is_room() {
        let mut host = FakeHost {
            maps: vec!["7000-8000 r-xp 0 00:00 0 [vdso]".into()],
            ..FakeHost::default()
        };
        host.memory.put(Addr(0x7100), &OWN_AEP);
        host.memory.put(Addr(0x9000), &[0x90, 0x0f, 0x01, 0xd7]);
        let mut plan = Plan::new(&host.host(), None, false);
        assert!(plan.no_ocalls.is_some());
        assert!(plan.add_aep(Addr(0x9000), &host.memory));
        assert!(!plan.add_aep(Addr(0x9001), &host.memory));
        assert_eq!(
            roles(&plan),
            [(0x7107, Role::EnterOrResume), (0x710a, Role::VdsoExit), (0x9000, Role::Resume)]
        );
        assert_eq!(roles(&Plan::new(&host.host(), None, true)), []);
    }
}
