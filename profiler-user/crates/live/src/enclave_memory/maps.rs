//! Reads `/proc/pid/maps` for a reader, which has little time and may not allocate.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;

use sgxprof_core::ids::Tid;
use sgxprof_core::mapping::RawMapping;
use sgxprof_os::procfs::device;

/// How many pages of the file a reader goes through, with some 50 mappings in each.
const MAX_PAGES: usize = 64;

/// A process has more mappings than a reader has time for.
#[derive(Debug)]
pub struct TooManyMappings;

/// Shows `visit` the mappings in order, until it has an answer. A thread that has ended has none.
pub fn find_in_mappings<T>(
    thread: Tid,
    mut visit: impl FnMut(RawMapping) -> Option<T>,
) -> Result<Option<T>, TooManyMappings> {
    let path = format_args!("/proc/{thread}/maps");
    let Some(mut maps) = device::with_path(path, OsStr::new(""), |path| File::open(path).ok())
    else {
        return Ok(None);
    };
    // The kernel gives whole lines, and at most a page of them unless one is longer.
    let mut page = [0; 2 << 12];
    for _ in 0..MAX_PAGES {
        let len = maps.read(&mut page).unwrap_or(0);
        if len == 0 {
            return Ok(None);
        }
        let lines = page[..len].strip_suffix(b"\n").ok_or(TooManyMappings)?;
        let mut mappings = lines.split(|byte| *byte == b'\n').filter_map(RawMapping::parse);
        if let Some(answer) = mappings.find_map(&mut visit) {
            return Ok(Some(answer));
        }
    }
    Err(TooManyMappings)
}
