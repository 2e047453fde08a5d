//! Time off the CPU. A wait is recorded as it ends, before the thread is back in user mode.

use core::ffi::c_void;
use core::mem::{offset_of, take};

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::RawTracePointContext;
use sgxprof_ebpf::counters::{Event, Key, Kind, WAIT_AFTER_AEX, WAIT_IN_HOST};
use sgxprof_ebpf::events::{CpuState, Descriptor, MAX_DESCRIPTORS, Wait, WaitRecord};
use sgxprof_ebpf::kernel::Field;

use crate::counting::{SETTINGS, count, cpu_state, send, weigh};
use crate::cpu::cpu;
use crate::task::{
    Current, Registers, existing, field, now, read_kernel, read_user, register, zeroed,
};

/// The processes whose waits count.
#[map]
static TARGETS: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);

#[map]
static WAITS: LruHashMap<u64, Wait> = LruHashMap::with_max_entries(1, 0);

const POLL: u64 = 7;
const PPOLL: u64 = 271;
/// This is in rax from a system call's start until it has a result.
const ENOSYS: u64 = -38i64 as u64;
const USER_64_BIT_CS: u64 = 0x33;

#[raw_tracepoint]
fn on_switch(ctx: RawTracePointContext) -> u32 {
    let now = now();
    if let Some(state) = cpu_state(cpu()) {
        state.own_time = own_time(state, now);
        state.own_since = 0;
        leave(now, state.own_time);
        let next = ctx.arg(2);
        match existing(&WAITS, &next) {
            Some(wait) if wait.is_ours != 0 => state.own_since = now,
            Some(wait) if wait.off_since != 0 => arrive(ctx.as_ptr(), next, wait, now),
            _ => {}
        }
    }
    0
}

#[inline(always)]
fn own_time(state: &CpuState, now: u64) -> u64 {
    state.own_time + if state.own_since == 0 { 0 } else { now.saturating_sub(state.own_since) }
}

#[inline(always)]
fn leave(now: u64, own_time: u64) -> Option<()> {
    let current = Current::get();
    let pid = current.pid();
    let is_ours = pid == SETTINGS.load().own_pid;
    if !is_ours {
        TARGETS.get_ptr(pid)?;
    }
    let wait = existing(&WAITS, &current.task).or_else(|| zeroed(&WAITS, &current.task))?;
    if is_ours {
        wait.is_ours = 1;
        return None;
    }
    (wait.off_since, wait.woken_at, wait.cpu, wait.own_time) = (now, 0, cpu(), own_time);
    if wait.in_poll != 0 {
        return None;
    }

    let (registers, record) = (Registers::of_user(), &mut wait.record);
    registers.copy_to(&mut record.registers);
    record.is_32_bit = (register!(registers, cs) & 0xffff != USER_64_BIT_CS).into();
    let call = register!(registers, orig_rax);
    let number = match register!(registers, rax) == ENOSYS && (call as i64) >= 0 {
        true if record.is_32_bit == 0 => call,
        false if registers.after_aex() => WAIT_AFTER_AEX,
        _ => WAIT_IN_HOST,
    };
    let event = &mut record.event;
    event.key = Key::new(pid, Kind::Sleep, 0, number);
    (event.tid, event.nanos, event.detail) = (current.tid(), 0, 0);
    event.at = current.known_thread().map(|thread| thread.boundary.at).unwrap_or_default();
    if (number == POLL || number == PPOLL) && SETTINGS.load().may_read != 0 {
        // ppoll writes the time that is left over its argument, so this cannot wait.
        let timeout = register!(registers, rdx);
        record.poll.timeout_nanos = match number {
            POLL => i64::from(timeout as i32) * 1_000_000,
            _ => read_user::<[i64; 2]>(timeout)
                .map_or(-1, |[seconds, nanos]| seconds.min(1 << 32) * 1_000_000_000 + nanos),
        };
        wait.in_poll = 1;
    }
    None
}

#[inline(always)]
fn arrive(ctx: *mut c_void, task: u64, wait: &mut Wait, now: u64) {
    let since = take(&mut wait.off_since);
    let slept = wait.woken_at.saturating_sub(since);
    let mut runnable = now.saturating_sub(since + slept);
    let event = &mut wait.record.event;
    let key = event.key;
    if slept == 0
        && let Some(left) = cpu_state(wait.cpu)
    {
        let displaced = own_time(left, now).saturating_sub(wait.own_time).min(runnable);
        if displaced > 0 {
            count(&Key::new(key.pid, Kind::Displaced, 0, 0), displaced, 0);
            runnable -= displaced;
        }
    }
    let mut number = 0;
    if runnable > 0 {
        number = count(&Key { kind: Kind::Runnable as u32, ..key }, runnable, 0);
    }
    if slept > 0 {
        number = count(&key, slept, 0);
    }
    event.nanos += slept + runnable;
    event.detail += runnable;
    if wait.in_poll != 0 {
        wait.poll_number = wait.poll_number.max(number);
    } else if number > 0 {
        event.weight = weigh(Event::OffCpu, event, number);
        if event.weight != 0 {
            send(ctx, task, event, offset_of!(WaitRecord, poll));
        }
    }
}

#[raw_tracepoint]
fn on_wakeup(ctx: RawTracePointContext) -> u32 {
    if let Some(wait) = existing(&WAITS, &ctx.arg(0))
        && wait.off_since != 0
        && wait.woken_at == 0
    {
        wait.woken_at = now();
    }
    0
}

/// Forgets an earlier task at this address, whose last switch would otherwise count as a wait.
#[raw_tracepoint]
fn on_new_task(ctx: RawTracePointContext) -> u32 {
    let _ = WAITS.remove(ctx.arg::<u64>(0));
    0
}

#[raw_tracepoint]
fn on_poll_end(ctx: RawTracePointContext) -> u32 {
    let call = register!(Registers::of_user(), orig_rax);
    if call == POLL || call == PPOLL {
        end_poll(&ctx);
    }
    0
}

#[inline(always)]
fn end_poll(ctx: &RawTracePointContext) -> Option<()> {
    let task = Current::get().task;
    let wait = existing(&WAITS, &task).filter(|wait| wait.in_poll != 0)?;
    wait.in_poll = 0;
    let WaitRecord { event: raw_event, registers, poll, .. } = &mut wait.record;
    raw_event.weight = weigh(Event::OffCpu, raw_event, take(&mut wait.poll_number));
    if raw_event.weight == 0 {
        return None;
    }
    let (array, length) = (registers[5], registers[4] as u32);
    (poll.count, poll.result, poll.kept) = (length.into(), ctx.arg(1), 0);
    let table = field(task, Field::TaskFiles).and_then(|files| field(files, Field::FilesTable));
    for index in 0..MAX_DESCRIPTORS {
        if index as u64 >= poll.count
            || !read_descriptor(
                array + 8 * index as u64,
                table.unwrap_or(0),
                &mut poll.descriptors[index],
            )
        {
            break;
        }
        poll.kept += 1;
    }
    send(ctx.as_ptr(), task, raw_event, size_of::<WaitRecord>());
    None
}

/// Reads a `struct pollfd`, and the mode of its file. User space would look too late: the descriptor
/// may be closed by then, and its number reused.
#[inline(never)]
fn read_descriptor(at: u64, table: u64, into: &mut Descriptor) -> bool {
    let Some(word) = read_user::<u64>(at) else { return false };
    let fd = word as u32;
    let mode = || {
        field::<u32>(table, Field::TableLength).filter(|length| fd < *length)?;
        let file = read_kernel(field::<u64>(table, Field::TableFiles)? + 8 * u64::from(fd))?;
        field::<u16>(field(file, Field::FileInode)?, Field::InodeMode)
    };
    let mode = mode().map_or(Descriptor::NO_MODE, u32::from);
    *into = Descriptor {
        fd: fd as i32,
        asked: (word >> 32) as u16,
        returned: (word >> 48) as u16,
        mode,
    };
    true
}
