//! Counts every event, and sends a few to a reader.

use core::ffi::c_void;
use core::hint::black_box;
use core::intrinsics::{AtomicOrdering, atomic_cxchg};

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_F_MMAPABLE};
use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_perf_event_output};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerfEventByteArray};
use sgxprof_ebpf::counters::{BUCKETS, Event, Key, Kind, ROWS_PER_KEY, Row, bucket, first_row};
use sgxprof_ebpf::events::{CpuState, RawEvent, Settings};
use sgxprof_ebpf::kernel::Field;

use crate::cpu::{add, cpu, update_tick};
use crate::namespace;
use crate::task::{Current, field, now};

/// This many of each row's first events are always taken, so that a rare call has a stack too.
const ALWAYS_TAKEN: u64 = 4;

#[unsafe(no_mangle)]
pub static SETTINGS: Global<Settings> = Global::new(Settings {
    events: 0,
    own_pid: 0,
    slow_nanos: 0,
    window_nanos: 0,
    may_read: 0,
    sgx_device: 0,
});

#[map]
static ROWS: Array<Row> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static CPUS: Array<CpuState> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// For each CPU, this holds a perf event that writes to its timer's ring.
#[map]
static OUTPUT: PerfEventByteArray = PerfEventByteArray::new(0);

#[inline(always)]
pub fn cpu_state(cpu: u32) -> Option<&'static mut CpuState> {
    // SAFETY: the pointer is to a live map value of plain integers.
    CPUS.get_ptr_mut(cpu).map(|state| unsafe { &mut *state })
}

/// Returns the value that was there.
#[inline(always)]
fn compare_and_swap(place: &mut u64, expected: u64, new: u64) -> u64 {
    use AtomicOrdering::Relaxed;
    // SAFETY: the place is a live, aligned integer.
    unsafe { atomic_cxchg::<u64, { Relaxed }, { Relaxed }>(place, expected, new).0 }
}

#[inline(always)]
fn row_of(key: &Key) -> Option<&'static mut Row> {
    // SAFETY: the pointer is to a live map value of plain integers.
    let row = |index| ROWS.get_ptr_mut(index).map(|row| unsafe { &mut *row });
    let tag = key.tag();
    for probe in 0..ROWS_PER_KEY {
        let row = row(first_row(tag) + probe)?;
        let holder = if row.tag == 0 { compare_and_swap(&mut row.tag, 0, tag) } else { row.tag };
        if holder == 0 || holder == tag {
            row.key = *key;
            return Some(row);
        }
    }
    row(key.kind)
}

/// Whether the recording has begun, and has not ended.
#[inline(always)]
pub fn is_counting() -> bool {
    cpu_state(cpu()).is_some_and(|state| state.counting != 0)
}

/// Counts an event. Returns how many its row has now, or 0 outside the recording. Our own process counts at any
/// time, since it measures the probes first.
#[inline(never)]
pub fn count(key: &Key, nanos: u64, inner_nanos: u64) -> u64 {
    if !is_counting() && key.pid != SETTINGS.load().own_pid {
        return 0;
    }
    let Some(row) = row_of(key) else { return 0 };
    add(&mut row.time, nanos);
    add(&mut row.inner_time, inner_nanos);
    // The compiler would fold the index into a negative offset, whose bounds the verifier loses.
    add(&mut row.buckets[black_box(bucket(nanos)).min(BUCKETS - 1)], 1);
    for _ in 0..2 {
        let longest = row.longest;
        if nanos > longest {
            compare_and_swap(&mut row.longest, longest, nanos);
        }
    }
    add(&mut row.count, 1);
    row.count
}

/// Returns how many events this one stands for, or 0 if its stack is not wanted. `number` is from [`count`].
#[inline(always)]
pub fn weigh(event: Event, raw_event: &RawEvent, number: u64) -> u32 {
    let (settings, now, pid) = (SETTINGS.load(), now(), raw_event.key.pid);
    let is_wanted = settings.events >> event as u32 & 1 != 0 && pid != settings.own_pid;
    let Some(state) = cpu_state(cpu()).filter(|_| is_wanted && number > 0) else { return 0 };
    let window = settings.window_nanos * state.interval_factor.max(1);
    let selector = &mut state.selectors[event as usize];
    let is_slow = raw_event.nanos >= settings.slow_nanos;
    if (is_slow && selector.admits_slow(now)) || number <= ALWAYS_TAKEN {
        return 1;
    }
    // SAFETY: the helper takes no argument.
    let random = || unsafe { bpf_get_prandom_u32() };
    let weight = selector.weigh(now, raw_event.nanos, window, random);
    if is_slow && weight == 0 {
        count(&Key::new(pid, Kind::SlowMissed, 0, event as u64), 0, 0);
    }
    weight as u32
}

/// Wakes this CPU's reader, which parks `task`. The record is the first `len` bytes from `data`.
#[inline(always)]
pub fn send(ctx: *mut c_void, task: u64, data: &RawEvent, len: usize) {
    let kernel_pid = match namespace::is_nested() {
        true => field(task, Field::TaskProcess).unwrap_or(0),
        false => data.key.pid,
    };
    if update_tick(task, kernel_pid, &data.at).is_some() {
        let (map, data) = ((&raw const OUTPUT).cast_mut().cast(), (&raw const *data).cast_mut());
        // SAFETY: the context is the program's, and the verifier checks the length.
        unsafe { bpf_perf_event_output(ctx, map, BPF_F_CURRENT_CPU, data.cast(), len as u64) };
    }
}

/// Counts an event of the running thread, and may send it.
#[inline(always)]
pub fn record(ctx: *mut c_void, event: Event, raw_event: &mut RawEvent) {
    let inner_nanos = if event == Event::Ecall { raw_event.detail } else { 0 };
    let number = count(&raw_event.key, raw_event.nanos, inner_nanos);
    raw_event.weight = weigh(event, raw_event, number);
    if raw_event.weight != 0 {
        let current = Current::get();
        raw_event.tid = current.tid();
        send(ctx, current.task, raw_event, size_of::<RawEvent>());
    }
}
