//! The ring buffer through which the kernel delivers a perf event's records.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page;
use sgxprof_core::addr::PAGE;

/// The control page, and the data after it.
struct RingMapping(MmapRaw);

impl RingMapping {
    fn counter(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both callers name an aligned word of the control page, which is mapped for as
        // long as `self` lives, and which the kernel too accesses atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }

    fn head(&self) -> u64 {
        self.counter(offset_of!(perf_event_mmap_page, data_head)).load(Ordering::Acquire)
    }

    fn tail(&self) -> &AtomicU64 {
        self.counter(offset_of!(perf_event_mmap_page, data_tail))
    }

    fn unread(&self) -> usize {
        let tail = self.tail().load(Ordering::Acquire);
        (self.head() - tail) as usize
    }
}

/// Lets another thread see whether a ring's reader has work left.
#[derive(Clone)]
pub struct RingGauge(Arc<RingMapping>);

impl RingGauge {
    pub fn is_empty(&self) -> bool {
        self.0.unread() == 0
    }

    /// The place of the oldest record, if there is one. It changes as the reader gets on.
    pub fn oldest(&self) -> Option<u64> {
        (!self.is_empty()).then(|| self.0.tail().load(Ordering::Acquire))
    }
}

pub struct Ring {
    mapping: Arc<RingMapping>,
    size: usize,
    /// A record is copied here if it wraps round the end of the ring.
    joined: Vec<u8>,
}

/// The oldest record of a ring. Dropping it gives its space back to the kernel.
pub struct OldestRecord<'a> {
    pub bytes: &'a [u8],
    mapping: &'a RingMapping,
}

impl Ring {
    /// `size` must be a power of two, and at least a page.
    pub(super) fn map(event: BorrowedFd<'_>, size: usize) -> io::Result<Self> {
        // A later page fault would wait for our `mmap_lock`, which a preempted worker may hold.
        let mapping =
            MmapOptions::new().len(PAGE as usize + size).populate().map_raw(event.as_raw_fd())?;
        let joined = Vec::with_capacity(u16::MAX.into());
        Ok(Self { mapping: Arc::new(RingMapping(mapping)), size, joined })
    }

    pub fn gauge(&self) -> RingGauge {
        RingGauge(Arc::clone(&self.mapping))
    }

    pub fn oldest(&mut self) -> Option<OldestRecord<'_>> {
        let (mapping, size) = (&*self.mapping, self.size);
        if mapping.unread() == 0 {
            return None;
        }
        let start = mapping.tail().load(Ordering::Relaxed) as usize % size;
        // SAFETY: every range below lies in the data area and between tail and head, where the
        // kernel does not write until the tail has moved on. Only dropping `OldestRecord` moves it.
        let data = |start: usize, len: usize| unsafe {
            std::slice::from_raw_parts(mapping.0.as_ptr().add(PAGE as usize + start), len)
        };
        // Records are multiples of 8 bytes, so a header never wraps.
        let header = data(start, 8);
        let len = usize::from(u16::from_le_bytes([header[6], header[7]]));
        let bytes = if start + len <= size {
            data(start, len)
        } else {
            self.joined.clear();
            self.joined.extend_from_slice(data(start, size - start));
            self.joined.extend_from_slice(data(0, start + len - size));
            &self.joined
        };
        Some(OldestRecord { bytes, mapping })
    }
}

impl Drop for OldestRecord<'_> {
    fn drop(&mut self) {
        self.mapping.tail().fetch_add(self.bytes.len() as u64, Ordering::Release);
    }
}
