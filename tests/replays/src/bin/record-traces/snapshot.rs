//! Reads a process that stands still: what `/proc` says of it, and its pages.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use replays::trace::{Blob, Snapshot, Trace};
use sgxprof_core::addr::PAGE;
use sgxprof_core::ids::{Pid, Task};
use sgxprof_core::mapping::RawMapping;
use sgxprof_os::procfs;

/// A larger mapping is the fresh pages of `page_faults`, which a read would touch.
const MAX_ANONYMOUS_PAGES: u64 = 64;

/// EDBGRD reads only this much of a TCS.
const TCS_BYTES: usize = 72;

/// The pages of one process, as its previous snapshot had them.
#[derive(Default)]
pub struct Pages(BTreeMap<u64, Blob>);

/// It returns `None` for a process that has no memory any more.
pub fn snapshot(pid: Pid, pages: &mut Pages, trace: &mut Trace) -> Option<Snapshot> {
    let program = fs::read_link(procfs::entry(pid, "exe")).ok()?;
    let maps = fs::read(procfs::entry(pid, "maps")).ok()?;
    let memory = File::open(procfs::entry(pid, "mem")).ok()?;
    let mut threads = Vec::new();
    for tid in procfs::threads(pid) {
        let name = procfs::thread_name(Task { pid, tid })?;
        threads.push((tid, String::from_utf8_lossy(name.bytes()).into_owned()));
    }
    let (parent, command_line) = (procfs::parent(pid)?, procfs::command_line(pid));

    let now = read_pages(&maps, &memory, pages, trace);
    let mut changed = BTreeMap::new();
    for address in pages.0.keys().chain(now.0.keys()) {
        if pages.0.get(address) != now.0.get(address) {
            changed.insert(*address, now.0.get(address).copied());
        }
    }
    *pages = now;
    let maps = trace.store(&maps);
    Some(Snapshot { pid, parent, threads, program, command_line, maps, pages: changed })
}

fn read_pages(maps: &[u8], memory: &File, before: &Pages, trace: &mut Trace) -> Pages {
    let (mut now, mut page) = (Pages::default(), [0; PAGE as usize]);
    // An enclave's image comes first, and a page that is not mapped follows it.
    let mut image_end = None;
    for mapping in maps.split(|byte| *byte == b'\n').filter_map(RawMapping::parse) {
        let addresses = mapping.range.start.0..mapping.range.end.0;
        // Each word of an enclave takes an EDBGRD, and no recorded workload writes to its image.
        let is_image = mapping.name == "/dev/sgx_enclave"
            && image_end.is_none_or(|end| end == addresses.start);
        if is_image {
            image_end = Some(addresses.end);
        }
        if !is_recorded(&mapping) {
            continue;
        }
        for address in addresses.step_by(PAGE as usize) {
            let earlier = before.0.get(&address).copied();
            if let Some(blob) = earlier.filter(|_| is_image) {
                now.0.insert(address, blob);
            } else if read_page(memory, address, &mut page) {
                let unchanged = earlier.filter(|blob| trace.bytes(*blob) == page);
                now.0.insert(address, unchanged.unwrap_or_else(|| trace.store(&page)));
            }
        }
    }
    now
}

/// Returns whether it is readable. Where EDBGRD refuses the rest of a TCS, the page has zeros.
fn read_page(memory: &File, address: u64, page: &mut [u8]) -> bool {
    memory.read_exact_at(page, address).is_ok() || {
        page.fill(0);
        memory.read_exact_at(&mut page[..TCS_BYTES], address).is_ok()
    }
}

/// The pages that the kernel provides, such as the vDSO's, are not ours to keep.
fn is_recorded(mapping: &RawMapping) -> bool {
    let pages = (mapping.range.end.0 - mapping.range.start.0) / PAGE;
    match mapping.name.as_encoded_bytes() {
        [b'/', ..] | b"[stack]" => true,
        [] => pages <= MAX_ANONYMOUS_PAGES,
        _ => false,
    }
}
