//! Enclave page faults, page-ins, evictions and building, from probes on Linux's SGX driver.
//!
//! They count for every process, since all share the EPC, and since an enclave is half built before
//! we hear of it.

use core::ffi::c_void;
use core::mem::{replace, take};

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::macros::{kprobe, map, raw_tracepoint};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{ProbeContext, RawTracePointContext};
use sgxprof_ebpf::counters::{Event, Fault, Key, Kind, NthFault, Phase};
use sgxprof_ebpf::events::RawEvent;
use sgxprof_ebpf::kernel::Field;
use sgxprof_ebpf::thread::State;

use crate::counting::{SETTINGS, count, is_counting, record, send};
use crate::task::{Current, Registers, existing, field, now, read_kernel, register, zeroed};

/// The key is the address of a `struct sgx_encl`.
#[map]
static OWNERS: LruHashMap<u64, Owner> = LruHashMap::with_max_entries(1, 0);

/// The key is an enclave's serial and a group of 512 of its pages. The value has a bit for each page
/// that has faulted, and one for each that has faulted again.
#[map]
static PAGES: LruHashMap<[u64; 2], [[u64; 2]; 8]> = LruHashMap::with_max_entries(1, 0);

const IOCTL: u64 = 16;
/// The numbers of the driver's requests, within their type.
const ADD_PAGES: u32 = 1;
const INIT: u32 = 2;

#[repr(C)]
pub struct Owner {
    /// Tells the enclave from an earlier one at its address.
    serial: u64,
    pub pid: u32,
    is_building: u32,
}

/// What a thread is doing in the driver.
#[repr(C)]
pub struct InDriver {
    /// The enclave of its latest fault or new page.
    enclave: u64,
    /// This is 0 outside a fault.
    fault_since: u64,
    /// This is 0 outside a request.
    request_since: u64,
    request: u32,
    fault: u32,
    /// How many pages the driver has set out to load: the one that is wanted, and perhaps the SECS.
    loading: u32,
    loading_secs: u32,
}

#[inline(always)]
pub fn owner(enclave: u64) -> Option<&'static mut Owner> {
    existing(&OWNERS, &enclave).or_else(|| zeroed(&OWNERS, &enclave))
}

#[inline(always)]
fn key(enclave: u64, pid: u32, kind: Kind, number: u64) -> Option<Key> {
    Some(Key::new(pid, kind, field(enclave, Field::EnclaveBase)?, number))
}

/// Runs at `sgx_vma_fault(vmf)`, whose argument begins with the mapping.
#[kprobe]
fn on_fault(ctx: ProbeContext) -> u32 {
    let current = Current::get();
    let enclave = || field(read_kernel(ctx.arg(0)?)?, Field::MappingPrivate);
    if let Some(enclave) = enclave()
        && let Some(thread) = current.thread()
        && let Some(owner) = owner(enclave)
    {
        (owner.pid, owner.is_building) = (current.pid(), 0);
        let state = &mut thread.in_driver;
        (state.enclave, state.fault, state.loading) = (enclave, Fault::Retry as u32, 0);
        state.fault_since = now();
    }
    0
}

/// Runs at `sgx_encl_eldu(page, secs)`, which gives up if the EPC has no free page. A call
/// without `secs` loads the SECS itself, and the page follows only if that has succeeded.
#[kprobe]
fn on_load(ctx: ProbeContext) -> u32 {
    if let Some(thread) = Current::get().thread() {
        let (state, is_secs) = (&mut thread.in_driver, ctx.arg::<u64>(1) == Some(0));
        let after_secs = replace(&mut state.loading_secs, is_secs.into());
        state.loading = if is_secs { 0 } else { 1 + after_secs };
    }
    0
}

/// Runs at `sgx_mark_page_reclaimable(epc_page)`, which follows each page that has come into the EPC.
#[kprobe]
fn on_resident(ctx: ProbeContext) -> u32 {
    resident(ctx.arg(0).unwrap_or(0));
    0
}

#[inline(always)]
fn resident(epc_page: u64) -> Option<()> {
    let enclave = field(field(epc_page, Field::EpcPageOwner)?, Field::PageEnclave)?;
    let current = Current::get();
    let (state, owner) = (&mut current.known_thread()?.in_driver, owner(enclave)?);
    let is_adding = state.request_since != 0 && state.request == ADD_PAGES;
    let loaded = take(&mut state.loading);
    if state.fault_since != 0 {
        state.fault = if loaded > 0 { Fault::PageIn } else { Fault::DynamicAdd } as u32;
    } else if is_adding {
        if owner.is_building == 0 {
            owner.serial = now();
        }
        (state.enclave, owner.pid, owner.is_building) = (enclave, current.pid(), 1);
        count(&key(enclave, owner.pid, Kind::PageAdded, 0)?, 0, 0);
    }
    let phase = match current.pid() == SETTINGS.load().own_pid {
        true => Phase::Profiling as u64,
        false => owner.is_building.into(),
    };
    let key = key(enclave, owner.pid, Kind::PageIn, phase)?;
    for _ in 0..loaded.min(2) {
        count(&key, 0, 0);
    }
    None
}

/// Runs at `vmf_insert_pfn(vma, address)`, with which a fault succeeds. The enclave's lock is held.
#[kprobe]
fn on_mapped(ctx: ProbeContext) -> u32 {
    mapped(ctx.arg(1).unwrap_or(0));
    0
}

#[inline(always)]
fn mapped(address: u64) -> Option<()> {
    let current = Current::get();
    let state =
        Some(&mut current.known_thread()?.in_driver).filter(|state| state.fault_since != 0)?;
    state.fault = state.fault.max(Fault::FirstTouch as u32);
    // A page that was marked before the recording would never count as one that has faulted.
    if !is_counting() {
        return None;
    }
    let page = address >> 12;
    let group = [owner(state.enclave)?.serial ^ state.enclave, page >> 9];
    let nth = match existing(&PAGES, &group).or_else(|| zeroed(&PAGES, &group)) {
        None => NthFault::Untracked,
        Some(bits) => {
            let ([once, twice], bit) = (&mut bits[(page >> 6 & 7) as usize], 1 << (page & 63));
            if replace(once, *once | bit) & bit == 0 {
                NthFault::First
            } else if replace(twice, *twice | bit) & bit == 0 {
                NthFault::Second
            } else {
                return None;
            }
        }
    };
    count(&key(state.enclave, current.pid(), Kind::Pages, nth as u64)?, 0, 0);
    None
}

/// Runs at the end of any minor fault. The enclave's lock is free again, so a reader can get at its stack.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn on_fault_end(ctx: *mut bpf_perf_event_data) -> u32 {
    // SAFETY: the context is valid while the program runs.
    end_fault(ctx.cast(), unsafe { (&raw const (*ctx).addr).read_volatile() });
    0
}

#[inline(always)]
fn end_fault(ctx: *mut c_void, address: u64) -> Option<()> {
    let current = Current::get();
    let thread = current.known_thread()?;
    let (state, weight) = (&mut thread.in_driver, take(&mut thread.touch_weight));
    let since = Some(take(&mut state.fault_since)).filter(|since| *since != 0)?;
    let key = key(state.enclave, current.pid(), Kind::Fault, state.fault.into())?;
    // A fault that fails has no such end, and this is then a later one.
    if address.wrapping_sub(key.scope) < field(state.enclave, Field::EnclaveSize)? {
        let nanos = now().wrapping_sub(since);
        let mut event = RawEvent { key, nanos, detail: address, ..RawEvent::default() };
        // Otherwise it was EENTER or ERESUME that needed the page.
        if Registers(ctx.cast()).after_uncounted_aex() {
            event.at.state = State::Inside as u64;
        }
        record(ctx, Event::Epc, &mut event);
        if weight != 0 {
            event.key = Key::new(key.pid, Kind::Touch, key.scope, 0);
            (event.tid, event.weight, event.nanos) = (current.tid(), weight, 0);
            send(ctx, current.task, &event, size_of::<RawEvent>());
        }
    }
    None
}

/// Runs at `sgx_encl_alloc_backing(encl)`, which comes once before each eviction.
#[kprobe]
fn on_evict(ctx: ProbeContext) -> u32 {
    if let Some(enclave) = ctx.arg(0)
        && let Some(owner) = owner(enclave)
        && let Some(key) = key(enclave, owner.pid, Kind::Eviction, owner.is_building.into())
    {
        count(&key, 0, 0);
    }
    0
}

/// Runs at `sgx_ioctl(file, request)`.
#[kprobe]
fn on_request(ctx: ProbeContext) -> u32 {
    if let Some(thread) = Current::get().thread() {
        let state = &mut thread.in_driver;
        state.request = ctx.arg::<u32>(1).unwrap_or(0) & 0xff;
        (state.request_since, state.fault_since, state.loading) = (now(), 0, 0);
    }
    0
}

#[raw_tracepoint]
fn on_request_end(ctx: RawTracePointContext) -> u32 {
    if register!(Registers::of_user(), orig_rax) == IOCTL {
        end_request(&ctx);
    }
    0
}

#[inline(always)]
fn end_request(ctx: &RawTracePointContext) -> Option<()> {
    let current = Current::get();
    let state = &mut current.known_thread()?.in_driver;
    let since = Some(take(&mut state.request_since)).filter(|since| *since != 0)?;
    if state.request == INIT
        && let Some(owner) = existing(&OWNERS, &state.enclave)
    {
        owner.is_building = 0;
    }
    let key = Key::new(current.pid(), Kind::Request, 0, state.request.into());
    let mut event = RawEvent { key, nanos: now().wrapping_sub(since), ..RawEvent::default() };
    record(ctx.as_ptr(), Event::Epc, &mut event);
    None
}
