//! Probes on a process's own instructions: hardware breakpoints where it enters and leaves its
//! enclaves, and uprobes where it makes switchless calls.

use std::arch::naked_asm;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use aya::maps::{HashMap, MapData};
use aya::programs::ProgramFd;
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_ebpf::convention::{Convention, Operand, Role};
use sgxprof_ebpf::events::Site;
use sgxprof_ebpf::thread::Calls;
use sgxprof_os::procfs;

use super::PerfEvent;
use super::switch_time::with_switch_timer;

/// How often the breakpoints are set afresh because a thread has begun meanwhile.
const TRIES: u32 = 8;

const EMPTY_CALLS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub at: Addr,
    pub role: Role,
    pub number: Operand,
    /// A probe with a place in a file is a uprobe. Any other is a hardware breakpoint.
    pub in_file: Option<(PathBuf, FileOffset)>,
}

impl Probe {
    pub fn breakpoint(at: Addr, role: Role) -> Self {
        Self { at, role, number: Operand::register(0), in_file: None }
    }

    pub fn is_breakpoint(&self) -> bool {
        self.in_file.is_none()
    }
}

/// The breakpoints of one process, and what its probes mean.
pub struct Attachment {
    pid: Pid,
    convention: Convention,
    /// It tells the calls of this attachment from those of an earlier one.
    serial: u32,
    events: Vec<PerfEvent>,
    sites: Vec<[u64; 2]>,
    /// The threads that were given breakpoints. Later ones inherit them.
    threads: BTreeSet<Tid>,
    /// Whether a thread may have begun unseen.
    pub is_doubtful: bool,
}

/// How a thread has come by its breakpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breakpoints {
    Own,
    Inherited,
}

impl Attachment {
    pub fn breakpoints_of(&self, thread: Tid) -> Option<Breakpoints> {
        let how =
            if self.threads.contains(&thread) { Breakpoints::Own } else { Breakpoints::Inherited };
        (!self.threads.is_empty()).then_some(how)
    }
}

pub struct TransitionProbes {
    pub(super) on_breakpoint: ProgramFd,
    pub on_switchless: Arc<ProgramFd>,
    pub(super) sites: HashMap<MapData, [u64; 2], [u8; size_of::<Site>()]>,
    pub(super) calls: HashMap<MapData, [u64; 2], [u8; size_of::<Calls>()]>,
    pub(super) attachments: u32,
}

impl TransitionProbes {
    fn new_attachment(&mut self, pid: Pid, convention: Convention) -> Attachment {
        self.attachments += 1;
        let (events, sites, threads, is_doubtful) = Default::default();
        Attachment {
            pid,
            convention,
            serial: self.attachments,
            events,
            sites,
            threads,
            is_doubtful,
        }
    }

    /// Sets the breakpoints among `probes`.
    ///
    /// A thread that begins later inherits them. One that begins now may have some, all or none, and
    /// a second set would count its calls twice; so then all are set again.
    pub fn attach(
        &mut self,
        pid: Pid,
        convention: Convention,
        probes: &[Probe],
    ) -> Result<Attachment> {
        let threads = || procfs::threads(pid).collect::<BTreeSet<_>>();
        let mut attachment = self.new_attachment(pid, convention);
        for _ in 0..TRIES {
            attachment.events.clear();
            let before = threads();
            for &thread in &before {
                self.set_breakpoints(thread, probes, &mut attachment.events)?;
            }
            attachment.is_doubtful = !threads().is_subset(&before);
            attachment.threads =
                if attachment.events.is_empty() { BTreeSet::new() } else { before };
            if !attachment.is_doubtful {
                break;
            }
        }
        self.register_sites(&mut attachment, probes.iter().filter(|probe| probe.is_breakpoint()))?;
        Ok(attachment)
    }

    fn set_breakpoints(
        &self,
        thread: Tid,
        probes: &[Probe],
        events: &mut Vec<PerfEvent>,
    ) -> Result<()> {
        for probe in probes.iter().filter(|probe| probe.is_breakpoint()) {
            match PerfEvent::breakpoint(thread, probe.at, self.on_breakpoint.as_fd()) {
                Ok(event) => events.push(event),
                Err(error) => match error.downcast_ref().and_then(io::Error::raw_os_error) {
                    Some(libc::ESRCH) => {}
                    Some(libc::ENOSPC) => bail!(
                        "the CPU's four breakpoints are taken, by a debugger or another profiler"
                    ),
                    _ => return Err(error.context("cannot set a hardware breakpoint")),
                },
            }
        }
        Ok(())
    }

    /// Tells the programs what each probe means, or none. A hit counts only from here on.
    pub fn register_sites<'a>(
        &mut self,
        attachment: &mut Attachment,
        probes: impl IntoIterator<Item = &'a Probe>,
    ) -> Result<()> {
        let (convention, earlier) = (attachment.convention, attachment.sites.len());
        for &Probe { at, role, number, .. } in probes {
            let key = [attachment.pid.0.into(), at.0];
            let site = Site { convention, number, role, attachment: attachment.serial };
            if let Err(error) = self.sites.insert(key, bytemuck::must_cast::<_, [u8; _]>(site), 0) {
                self.remove_sites(attachment.sites.drain(earlier..));
                return Err(error)
                    .context("sgxprof cannot probe any more processes; record fewer at once");
            }
            attachment.sites.push(key);
        }
        Ok(())
    }

    fn remove_sites(&mut self, keys: impl IntoIterator<Item = [u64; 2]>) {
        for key in keys {
            // This fails only if the entry is gone already.
            let _ = self.sites.remove(&key);
        }
    }

    pub fn detach(&mut self, attachment: Attachment) {
        self.remove_sites(attachment.sites);
    }

    /// Makes OCALLs that do nothing, whose durations are then the probes' own cost. Returns what
    /// one hit of a breakpoint takes in all, and what breakpoints add to a thread's leaving a CPU
    /// and coming back. The attachment is to be kept: the kernel takes milliseconds over the first
    /// probe on any thread.
    pub fn make_empty_calls(&mut self) -> Result<([Duration; 2], Attachment)> {
        let start = Addr(empty_ocall as *const () as u64);
        let probes = [(EMPTY_OCALL_NOP, Role::Ocall), (EMPTY_OCALL_NOP + 1, Role::Enter)]
            .map(|(offset, role)| Probe::breakpoint(start.plus(offset), role));
        let convention = Convention { numbers_are_fixed: 1, ..Convention::UNKNOWN };
        let mut attachment = self.new_attachment(procfs::own_pid(), convention);
        std::thread::scope(|scope| {
            let work = |time_switch: &dyn Fn() -> Duration| {
                let plain_switch = time_switch();
                let thread = Tid(nix::unistd::gettid().as_raw() as u32);
                self.set_breakpoints(thread, &probes, &mut attachment.events)?;
                self.register_sites(&mut attachment, &probes)?;
                let mut times = [(); EMPTY_CALLS + 1].map(|()| {
                    let began = Instant::now();
                    empty_ocall(0);
                    began.elapsed()
                });
                let hit_time = *times.select_nth_unstable(EMPTY_CALLS / 2).1 / probes.len() as u32;
                let switch_time = time_switch().saturating_sub(plain_switch);
                Ok(([hit_time, switch_time], attachment))
            };
            scope.spawn(|| with_switch_timer(work)).join().ok().context("a thread has crashed")?
        })
    }

    /// Tells for each call that has not ended whether it is an OCALL.
    pub fn unfinished(&self) -> Vec<bool> {
        let all =
            self.calls.iter().flatten().map(|(_, bytes)| bytemuck::must_cast::<_, Calls>(bytes));
        all.flat_map(|calls| Vec::from_iter(calls.unfinished())).collect()
    }
}

/// The offset of the `nop` in [`empty_ocall`].
const EMPTY_OCALL_NOP: u64 = 3;

/// The probes take rbx for the TCS, and pair a call's two ends by it. A thread's TCS begins as 0.
#[unsafe(naked)]
extern "C" fn empty_ocall(_number: u64) {
    naked_asm!("push rbx", "xor ebx, ebx", "nop", "pop rbx", "ret")
}
