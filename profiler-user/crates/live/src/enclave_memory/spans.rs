//! Where a process has enclaves.
//!
//! A span is a run of mappings of the SGX device, together with the reserved addresses between
//! them. It stays the same when SGX2 adds pages there, or splits a mapping.

use std::ops::Range;

use sgxprof_core::addr::{Addr, find_in_ranges};
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::mapping::RawMapping;
use sgxprof_os::procfs;
use sgxprof_os::procfs::device;
use sgxprof_os::procfs::device::EnclaveRecognizer;

use super::maps::{TooManyMappings, find_in_mappings};

/// The spans of one process, in the order of their addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spans(pub Vec<Range<Addr>>);

impl Spans {
    pub fn of(pid: Pid) -> Self {
        Self::visiting_mappings(pid, |_| {})
    }

    /// Reads the spans, and shows each mapping of the SGX device to `visit`.
    pub fn visiting_mappings(pid: Pid, mut visit: impl FnMut(Range<Addr>)) -> Self {
        let (mut spans, mut joiner) = (Vec::new(), SpanJoiner::default());
        if device::has_driver() {
            procfs::for_each_mapping(pid, |mapping, is_enclave| {
                spans.extend(joiner.add(&mapping, is_enclave));
                if is_enclave {
                    visit(mapping.range);
                }
            });
        }
        spans.extend(joiner.span);
        Self(spans)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn at(&self, address: Addr) -> Option<&Range<Addr>> {
        find_in_ranges(&self.0, address, Range::clone)
    }

    pub fn cover(&self, range: &Range<Addr>) -> bool {
        self.at(range.start).is_some_and(|span| range.end <= span.end)
    }
}

/// Joins mappings, which come in order, into spans.
#[derive(Default)]
struct SpanJoiner {
    span: Option<Range<Addr>>,
    previous_end: Addr,
}

impl SpanJoiner {
    /// Returns the span that has ended before this mapping.
    fn add(&mut self, mapping: &RawMapping, is_enclave: bool) -> Option<Range<Addr>> {
        let Range { start, end } = mapping.range;
        let continues_span = start == self.previous_end && (is_enclave || mapping.is_reservation());
        let ended = self.span.take_if(|_| !continues_span);
        if is_enclave {
            self.span.get_or_insert(start..end).end = end;
        }
        self.previous_end = end;
        ended
    }
}

/// Finds the span that holds `address` now. It allocates nothing.
#[cold]
pub fn look_up(thread: Tid, address: Addr) -> Result<Option<Range<Addr>>, TooManyMappings> {
    let (mut joiner, mut recognizer) = (SpanJoiner::default(), EnclaveRecognizer::new(thread));
    let ended = find_in_mappings(thread, |mapping| {
        joiner.add(&mapping, recognizer.is_enclave(&mapping)).filter(|span| span.end > address)
    })?;
    Ok(ended.or(joiner.span).filter(|span| span.contains(&address)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(lines: &[&str]) -> Vec<Range<u64>> {
        let mut joiner = SpanJoiner::default();
        let add = |line: &&str| {
            joiner.add(&RawMapping::parse(line.as_bytes()).unwrap(), line.ends_with("sgx"))
        };
        let mut spans = Vec::from_iter(lines.iter().filter_map(add));
        spans.extend(joiner.span);
        spans.iter().map(|span| span.start.0..span.end.0).collect()
    }

    #[test]
    fn a_span_crosses_reserved_addresses_and_nothing_else() {
        let found = spans(&[
            "0-1 ---p 0 00:00 0",
            "1-2 r-xs 0 00:05 9 /sgx",
            "2-3 ---p 0 00:00 0",
            "3-4 rw-s 0 00:05 9 /sgx",
            "4-5 ---s 0 00:05 9 /sgx",
            "5-6 ---p 0 00:00 0",
            "6-7 ---s 0 00:05 4 /dev/uio0",
            "7-8 rw-s 0 00:05 9 /sgx",
            "8-9 rw-p 0 00:00 0",
            "9-a rw-s 0 00:05 9 /sgx",
            "b-c rw-s 0 00:05 9 /sgx",
        ]);
        assert_eq!(found, [1..5, 7..8, 9..10, 11..12]);
    }
}
