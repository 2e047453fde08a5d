//! ECALLs, OCALLs and asynchronous exits, from probes on the host's side of each transition.
//!
//! A call is recorded as it ends. Its duration is known then, and an OCALL's caller still stands as
//! the enclave left it.

use core::ffi::c_void;

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::RawTracePointContext;
use sgxprof_ebpf::convention::{INDIRECT, Match, Operand, Role};
use sgxprof_ebpf::counters::{Event, Key, Kind};
use sgxprof_ebpf::events::{RawEvent, Site};
use sgxprof_ebpf::thread::{Calls, Cause, ProbedRegisters, State, Transition};

use crate::counting::{count, record};
use crate::task::{Current, Registers, Thread, existing, now, read_user, register, zeroed};

#[map]
static SITES: HashMap<[u64; 2], Site> = HashMap::with_max_entries(1, 0);

#[map]
static CALLS: LruHashMap<[u64; 2], Calls> = LruHashMap::with_max_entries(1, 0);

/// A call gets this number if its real one could not be read.
const UNREADABLE: u64 = u64::MAX;

/// A thread's open switchless call, unless `began` is 0.
#[repr(C)]
pub struct Switchless {
    began: u64,
    number: u64,
    is_ocall: u64,
}

#[inline(always)]
fn site(pid: u32, registers: Registers) -> Option<&'static Site> {
    let key = [pid.into(), register!(registers, rip)];
    // SAFETY: a map value stays allocated while the program runs, and user space writes whole ones.
    SITES.get_ptr(key).map(|site| unsafe { &*site })
}

/// Runs at a hardware breakpoint. The result keeps the kernel from writing a record of its own.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn on_breakpoint(ctx: *mut c_void) -> u32 {
    follow_transition(ctx);
    0
}

#[inline(always)]
fn follow_transition(ctx: *mut c_void) -> Option<()> {
    let (current, registers) = (Current::get(), Registers(ctx.cast()));
    let pid = current.pid();
    let (site, thread) = (site(pid, registers)?, current.thread()?);
    let hit = ProbedRegisters {
        rax: register!(registers, rax),
        rbx: register!(registers, rbx),
        rdi: register!(registers, rdi),
        rsp: register!(registers, rsp),
        rbp: register!(registers, rbp),
    };
    let mut event = RawEvent { at: thread.boundary.at, ..RawEvent::default() };
    event.key.pid = pid;
    if site.role == Role::VdsoExit && !event.at.is(State::Inside) {
        // The thread entered before the probes were set. The vDSO's last argument begins with the TCS.
        thread.boundary.at.tcs = read_user(read_user(hit.rbp.wrapping_add(16))?)?;
    }
    let transition = thread.boundary.step(site.role, &hit, &site.convention);
    match transition {
        Transition::Nothing => return None,
        Transition::Resumed(cause) | Transition::Handling(cause) => {
            // The SSA has the host's registers of the entry before a handler's.
            if transition == Transition::Resumed(cause) {
                event.at = thread.boundary.at;
            }
            event.key = Key::new(event.key.pid, Kind::Aex, 0, cause.into());
            if cause == Cause::OurTimer as u32 {
                count(&event.key, 0, 0);
            } else {
                record(ctx, Event::Aex, &mut event);
            }
            return None;
        }
        Transition::Entered => thread.switchless.began = 0,
        Transition::LeftForOcall | Transition::Returned => {}
    }

    let convention = &site.convention;
    event.at = thread.boundary.at;
    let key = [site.attachment.into(), event.at.tcs];
    let calls = existing(&CALLS, &key).or_else(|| zeroed(&CALLS, &key))?;
    let number = |indirect: Match| match indirect.fits(hit.rdi) {
        true => read_user::<u32>(register!(registers, rsi))
            .map_or(UNREADABLE, |number| INDIRECT | u64::from(number)),
        false => convention.number(hit.rdi),
    };
    let is_ocall = match transition {
        Transition::LeftForOcall => {
            calls.begin(true, number(convention.indirect_ocall), now(), event.at.host_sp);
            return None;
        }
        Transition::Entered if !convention.resumes.fits(hit.rdi) => {
            calls.begin(false, number(convention.indirect_ecall), now(), 0);
            return None;
        }
        _ => transition == Transition::Entered,
    };

    let ended = now();
    let Some(call) = calls.end(is_ocall, ended) else {
        // In some runtimes, a thread's first entry and its last exit look like the ends of calls.
        if convention.resumes != Match::ALWAYS {
            let event = if is_ocall { Event::Ocall } else { Event::Ecall };
            count(&Key::new(pid, Kind::Unmatched, 0, event as u64), 0, 0);
        }
        return None;
    };
    let scope = if convention.numbers_are_fixed != 0 { 0 } else { event.at.tcs };
    event.nanos = ended.wrapping_sub(call.began);
    if is_ocall {
        event.key = Key::new(event.key.pid, Kind::Ocall, scope, call.number);
        record(ctx, Event::Ocall, &mut event);
    } else {
        if let Some(outer) = calls.innermost(true) {
            thread.boundary.at.state = State::InOcall as u64;
            thread.boundary.at.host_sp = outer.detail;
        }
        event.key = Key::new(event.key.pid, Kind::Ecall, scope, call.number);
        event.detail = call.detail;
        record(ctx, Event::Ecall, &mut event);
    }
    None
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn on_switchless(ctx: *mut c_void) -> u32 {
    switchless(ctx);
    0
}

#[inline(always)]
fn switchless(ctx: *mut c_void) -> Option<()> {
    let (current, registers) = (Current::get(), Registers(ctx.cast()));
    let pid = current.pid();
    let (site, thread) = (site(pid, registers)?, current.thread()?);
    let call = &mut thread.switchless;
    if site.role != Role::SwitchlessEnd {
        let is_ocall = site.role == Role::SwitchlessOcall;
        if !(is_ocall && thread.boundary.at.is(State::InOcall)) {
            let number = evaluate(site.number, registers).unwrap_or(UNREADABLE);
            *call = Switchless { began: now(), number, is_ocall: is_ocall.into() };
        }
        return None;
    }
    let began = core::mem::take(&mut call.began);
    if began == 0 {
        return None;
    }
    let mut event = RawEvent { nanos: now().wrapping_sub(began), ..RawEvent::default() };
    if call.is_ocall != 0 {
        event.key = Key::new(pid, Kind::SwitchlessOcall, 0, call.number);
        record(ctx, Event::Ocall, &mut event);
    } else {
        event.key = Key::new(pid, Kind::SwitchlessEcall, 0, call.number);
        record(ctx, Event::Ecall, &mut event);
    }
    None
}

#[inline(always)]
fn evaluate(operand: Operand, registers: Registers) -> Option<u64> {
    let mut all = [0; 17];
    registers.copy_to(&mut all);
    let [base, index] = [operand.base, operand.index].map(|number| all[usize::from(number % 16)]);
    let sum = base.wrapping_add(index.wrapping_mul(operand.scale.into()));
    let sum = sum.wrapping_add_signed(operand.displacement.into());
    match operand.width {
        0 => Some(sum),
        4 => read_user::<u32>(sum).map(u64::from),
        _ => read_user(sum),
    }
}

/// The first thing that the kernel does after an AEX is its cause. But it allows interrupts before
/// it traces a page fault.
#[inline(always)]
fn note_aex_cause(cause: Cause) -> u32 {
    if Registers::of_user().after_uncounted_aex()
        && let Some(Thread { boundary, .. }) = Current::get().thread()
        && (boundary.cause == Cause::Unknown as u32 || cause == Cause::PageFault)
    {
        boundary.cause = cause as u32;
    }
    0
}

#[raw_tracepoint]
fn on_timer(_: RawTracePointContext) -> u32 {
    note_aex_cause(Cause::Timer)
}

#[raw_tracepoint]
fn on_interrupt(_: RawTracePointContext) -> u32 {
    note_aex_cause(Cause::Interrupt)
}

#[raw_tracepoint]
fn on_page_fault(_: RawTracePointContext) -> u32 {
    note_aex_cause(Cause::PageFault)
}
