//! A process's memory as a reader sees it during one sample. Nothing here takes a lock or allocates.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::Guard;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Tid;
use sgxprof_core::memory::{Memory, ReadError};

use super::access::*;
use super::maps::TooManyMappings;
use super::{EnclaveLayout, EnclaveReadError, ProcessMemory};

pub struct SampleMemory<'a> {
    process: &'a ProcessMemory,
    /// This is the process's own. Having it here saves each read a load.
    access: &'a AnyAccess,
    layout: Guard<Arc<EnclaveLayout>>,
    thread: Tid,
    /// The span of the sample's enclave. It is empty if the thread was in none.
    own_span: Range<Addr>,
    /// Whether the layout still lacks that span.
    is_span_new: bool,
    has_skipped_read: Cell<bool>,
}

impl ProcessMemory {
    /// Returns the same memory for a reader, which can wait for nothing. If the sample's thread is
    /// in an enclave, `tcs` is where the kernel saw it enter.
    #[inline]
    pub fn for_sample(&self, thread: Tid, tcs: Option<Addr>) -> SampleMemory<'_> {
        self.access.check_for_paging();
        let layout = self.layout.load();
        let own_span = tcs.and_then(|tcs| layout.spans.at(tcs)).cloned().unwrap_or_default();
        let mut memory = SampleMemory {
            process: self,
            access: self.access.as_ref(),
            layout,
            thread,
            own_span,
            is_span_new: false,
            has_skipped_read: Cell::new(false),
        };
        if let Some(tcs) = tcs.filter(|_| memory.own_span.is_empty()) {
            memory.find_new_span(tcs);
        }
        memory
    }
}

impl SampleMemory<'_> {
    #[cold]
    fn find_new_span(&mut self, tcs: Addr) {
        let access = self.access;
        if access.has_sgx_driver() && access.read_ordinary(self.thread, tcs, &mut [0]).is_err() {
            match access.find_span(self.thread, tcs) {
                Ok(span) => {
                    (self.is_span_new, self.own_span) = (span.is_some(), span.unwrap_or_default())
                }
                Err(TooManyMappings) => self.has_skipped_read.set(true),
            }
            self.process.has_new_span.fetch_or(self.is_span_new, Relaxed);
            self.process.has_failed_read.store(true, Relaxed);
        }
    }

    #[inline(never)]
    fn read_anywhere(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let Self { process, access, .. } = self;
        let own_span = Some(&self.own_span).filter(|span| span.contains(&at));
        let Some(span) = own_span.or_else(|| self.layout.spans.at(at)) else {
            let result = match access.read_ordinary(self.thread, at, into) {
                // A thread runs on for a while after it has given up its memory.
                Err(ReadError::Gone) => access.read_ordinary(process.pid.main_thread(), at, into),
                result => result,
            };
            return result.inspect_err(|_| process.has_failed_read.store(true, Relaxed));
        };
        process.read_enclave(&self.layout, span, at, into).map_err(|error| {
            self.has_skipped_read
                .update(|earlier| earlier || matches!(error, EnclaveReadError::Skipped));
            error.into()
        })
    }

    /// Whether a read was skipped because it was not safe. Its failure says nothing of the enclave.
    #[inline]
    pub fn has_skipped_read(&self) -> bool {
        self.has_skipped_read.get()
    }

    /// Whether the process should be maintained before its next sample.
    #[inline]
    pub fn awaits_maintenance(&self) -> bool {
        self.is_span_new || (self.has_skipped_read() && !self.process.schedule.is_mirror_settled())
    }
}

impl Memory for SampleMemory<'_> {
    /// The usual case comes first, which saves a sample 2%.
    #[inline]
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        let Range { start, end } = self.own_span;
        if start <= at
            && at < end
            && into.len() as u64 <= end.0 - at.0
            && !self.access.has_paged_since_boot()
        {
            return self.access.read_directly(at, into);
        }
        self.read_anywhere(at, into)
    }
}
