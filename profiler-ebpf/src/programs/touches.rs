//! Notes each enclave page that is touched, and lets user space read the driver's tables.
//!
//! Linux's SGX driver maps no page beforehand, so the first touch of each is a fault, with or without
//! SGX2. A debugger's read maps nothing.

use core::ffi::c_void;
use core::mem::replace;

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST};
use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_probe_read_kernel};
use aya_ebpf::macros::{kprobe, map};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext};
use sgxprof_ebpf::counters::{Event, Key, Kind};
use sgxprof_ebpf::footprint::{COPY_BYTES, Footprint, GROUP_PAGES, Group, PageBits};
use sgxprof_ebpf::kernel::Field;

use crate::counting::{SETTINGS, count};
use crate::task::{Current, ZEROS, field, now};

/// Nothing falls out of these two, so no page can count twice. User space clears them.
#[map]
static FOOTPRINTS: HashMap<u64, Footprint> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

#[map]
static TOUCHED: HashMap<Group, PageBits> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);

#[map]
static COPY: Array<[u8; COPY_BYTES]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// Returns the enclave that a mapping belongs to, and its serial. That is the inode number of the
/// file for its evicted pages, which unlike its address is not soon used again.
#[inline(always)]
pub fn enclave_of(mapping: u64) -> Option<(u64, u64)> {
    let inode_of = |object, file| field::<u64>(field(object, file)?, Field::FileInode);
    let wanted = Some(SETTINGS.load().sgx_device).filter(|device| *device != 0)?;
    let device: u32 = field(inode_of(mapping, Field::MappingFile)?, Field::InodeDevice)?;
    let enclave = field(mapping, Field::MappingPrivate).filter(|_| u64::from(device) == wanted)?;
    Some((enclave, field(inode_of(enclave, Field::EnclaveBacking)?, Field::InodeNumber)?))
}

/// Returns the value of `key`, which begins as zeros.
#[inline(always)]
fn entry<K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    const { assert!(size_of::<V>() <= size_of_val(&ZEROS)) };
    let value = map.get_ptr_mut(key).or_else(|| {
        // SAFETY: there are enough zeros, and both values are plain integers.
        let _ = map.insert(key, unsafe { &*ZEROS.as_ptr().cast::<V>() }, BPF_NOEXIST.into());
        map.get_ptr_mut(key)
    });
    // SAFETY: a value stays allocated while a program runs, and its enclave's lock is held.
    value.map(|value| unsafe { &mut *value })
}

/// Runs at `vmf_insert_pfn(vma, address)`, which other drivers call too.
#[kprobe]
fn on_touch(ctx: ProbeContext) -> u32 {
    touch(ctx.arg(0).unwrap_or(0), ctx.arg(1).unwrap_or(0));
    0
}

#[inline(always)]
fn touch(mapping: u64, address: u64) -> Option<()> {
    let ((enclave, serial), current) = (enclave_of(mapping)?, Current::get());
    let footprint = entry(&FOOTPRINTS, &serial)?;
    if footprint.size == 0 {
        (footprint.pid, footprint.in_kernel) = (current.pid().into(), enclave);
        footprint.since = now();
        footprint.base = field(enclave, Field::EnclaveBase)?;
        footprint.size = field(enclave, Field::EnclaveSize)?;
    }
    footprint.resident_pages = field::<u32>(enclave, Field::EnclaveResidentPages)?.into();

    let page = address >> 12;
    let (word, bit) = ((page % GROUP_PAGES / 64) as usize, 1 << (page % 64));
    let mut group = Group { serial, number: page / GROUP_PAGES, is_earlier: 0 };
    let Some(bits) = entry(&TOUCHED, &group) else {
        footprint.untracked_faults += 1;
        return None;
    };
    let bits = &mut bits[word];
    if replace(bits, *bits | bit) & bit != 0
        || SETTINGS.load().events & 1 << Event::Memory as u32 == 0
    {
        return None;
    }
    group.is_earlier = 1;
    // SAFETY: the value stays allocated while the program runs.
    let was_mapped = TOUCHED.get_ptr(group).is_some_and(|bits| unsafe { (*bits)[word] } & bit != 0);
    if !was_mapped && count(&Key::new(current.pid(), Kind::Touch, footprint.base, 0), 0, 0) > 0 {
        // SAFETY: the helper takes no argument.
        let weight = footprint.stacks.weigh(|| unsafe { bpf_get_prandom_u32() });
        // A reader can get at the stack only at the fault's end, when the lock is free.
        current.known_thread()?.touch_weight = weight as u32;
    }
    None
}

/// Is attached to nothing: user space runs it with an address and a length. Returns 1 if it has
/// copied those bytes. aya's `#[raw_tracepoint]` always returns 0, so it is not used.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn on_copy(arguments: *mut c_void) -> u32 {
    let ctx = RawTracePointContext::new(arguments);
    let (from, len): (u64, u64) = (ctx.arg(0), ctx.arg(1));
    let Some(into) = COPY.get_ptr_mut(0).filter(|_| len <= COPY_BYTES as u64) else { return 0 };
    // SAFETY: the bytes fit, and the helper fails on a bad address.
    u32::from(unsafe { bpf_probe_read_kernel(into.cast(), len as u32, from as *const _) } == 0)
}
