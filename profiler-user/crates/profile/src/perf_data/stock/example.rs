//! Builds files as `perf record` writes them, for machines and events that a test cannot have.

use perf_event_open_sys::bindings as sys;

use super::{PIPE_HEADER_LEN, raw};
use crate::perf_data::records::{ATTR_LEN, Bytes};
use crate::perf_data::writer::{HEADER_LEN, MAGIC};

pub const USER: u32 = sys::PERF_RECORD_MISC_USER;
pub const KERNEL: u32 = sys::PERF_RECORD_MISC_KERNEL;
pub const GUEST_USER: u32 = sys::PERF_RECORD_MISC_GUEST_USER;
pub const GUEST_KERNEL: u32 = sys::PERF_RECORD_MISC_GUEST_KERNEL;

/// An event's name, type and number.
pub type ExampleEvent = (&'static str, u32, u64);
pub const CYCLES: ExampleEvent = ("cycles:P", sys::PERF_TYPE_HARDWARE, 0);
pub const CLOCK: ExampleEvent = ("cpu-clock", sys::PERF_TYPE_SOFTWARE, 0);
pub const FAULTS: ExampleEvent = ("page-faults", sys::PERF_TYPE_SOFTWARE, 2);

/// Times are given in milliseconds.
const MILLISECOND: u64 = 1_000_000;
const FIRST_ID: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    File,
    Pipe,
    /// The stream is cut into pieces of this length.
    Compressed(usize),
}

pub const FORMS: [Form; 4] = [Form::File, Form::Pipe, Form::Compressed(50), Form::Compressed(5000)];

pub struct Example {
    pub host: &'static str,
    pub arch: &'static str,
    /// Whether a sample has the counters of all events.
    pub is_group: bool,
    events: Vec<ExampleEvent>,
    build_ids: Vec<Vec<u8>>,
    records: Vec<Vec<u8>>,
}

fn record(kind: u32, misc: u32, fields: impl FnOnce(&mut Bytes)) -> Vec<u8> {
    let mut out = Bytes::default();
    out.record(kind, misc, fields);
    out.0
}

impl Example {
    pub fn new(events: &[ExampleEvent]) -> Self {
        let (build_ids, records) = Default::default();
        Self {
            host: "far",
            arch: "x86_64",
            is_group: false,
            events: events.into(),
            build_ids,
            records,
        }
    }

    /// Adds a record of the kernel that is no sample.
    pub fn other(&mut self, (kind, misc): (u32, u32), time: u64, fields: impl FnOnce(&mut Bytes)) {
        self.records.push(record(kind, misc, |out| {
            fields(out);
            out.u64(0).u64(time * MILLISECOND).u64(FIRST_ID);
        }));
    }

    pub fn name(&mut self, time: u64, pid: u32, name: &str) {
        self.other((sys::PERF_RECORD_COMM, sys::PERF_RECORD_MISC_COMM_EXEC), time, |out| {
            out.u32(pid).u32(pid).text(name.as_bytes());
        });
    }

    pub fn fork(&mut self, time: u64, parent: u32, child: u32) {
        self.other((sys::PERF_RECORD_FORK, 0), time, |out| {
            out.u32(child).u32(parent).u32(child).u32(parent).u64(time * MILLISECOND);
        });
    }

    /// The mapping has 64 KiB.
    pub fn map(
        &mut self,
        time: u64,
        (mode, pid): (u32, u32),
        [start, offset]: [u64; 2],
        path: &str,
    ) {
        self.other((sys::PERF_RECORD_MMAP, mode), time, |out| {
            out.u32(pid).u32(pid).u64(start).u64(0x10000).u64(offset).text(path.as_bytes());
        });
    }

    /// As perf did before 5.11, it pads the id and does not state its length.
    pub fn build_id(&mut self, mode: u32, path: &str, id: &[u8]) {
        self.build_ids.push(record(raw::BUILD_ID, mode, |out| {
            out.u32(u32::MAX).padded(id, 24).text(path.as_bytes()).u32(0);
        }));
    }

    /// `counts` has the period, and for a group each counter's value after it.
    pub fn sample(
        &mut self,
        time: u64,
        (mode, pid): (u32, u32),
        event: u64,
        counts: &[u64],
        chain: &[u64],
    ) {
        let ip = chain.iter().copied().find(|word| *word < sys::PERF_CONTEXT_MAX).unwrap_or(0);
        self.records.push(record(sys::PERF_RECORD_SAMPLE, mode, |out| {
            out.u64(FIRST_ID + event)
                .u64(ip)
                .u32(pid)
                .u32(pid)
                .u64(time * MILLISECOND)
                .u64(counts[0]);
            if self.is_group {
                out.u64(counts.len() as u64 - 1);
                counts[1..]
                    .iter()
                    .zip(FIRST_ID..)
                    .fold(&mut *out, |out, (value, id)| out.u64(*value).u64(id));
            }
            chain.iter().fold(out.u64(chain.len() as u64), |out, word| out.u64(*word));
        }));
    }

    pub fn end_round(&mut self) {
        self.records.push(record(raw::FINISHED_ROUND, 0, |_| {}));
    }

    /// A trace follows its record without being a part of it.
    pub fn trace(&mut self, len: u64) {
        let head = record(raw::AUXTRACE, 0, |out| _ = out.u64(len).padded(&[], 32));
        self.records.push([head, vec![0xff; len as usize]].concat());
    }

    fn attr(&self, (_, kind, number): ExampleEvent) -> Vec<u8> {
        let fields = sys::PERF_SAMPLE_IDENTIFIER
            | sys::PERF_SAMPLE_IP
            | sys::PERF_SAMPLE_TID
            | sys::PERF_SAMPLE_TIME
            | sys::PERF_SAMPLE_PERIOD
            | sys::PERF_SAMPLE_CALLCHAIN
            | if self.is_group { sys::PERF_SAMPLE_READ } else { 0 };
        let (mut flags, mut out) = (sys::perf_event_attr::default(), Bytes::default());
        flags.set_disabled(1);
        flags.set_sample_id_all(1);
        out.u32(kind).u32(ATTR_LEN as u32).u64(number).u64(1000).u64(fields.into());
        out.u64((sys::PERF_FORMAT_GROUP | sys::PERF_FORMAT_ID).into())
            .u64(flags._bitfield_1.get(0, 64));
        out.0.resize(ATTR_LEN, 0);
        out.0
    }

    /// The sections of the host, the architecture and the events' names, each with its number.
    fn features(&self) -> [(u64, Vec<u8>); 3] {
        let [mut host, mut arch, mut events] = [(); 3].map(|()| Bytes::default());
        host.string(self.host.as_bytes());
        arch.string(self.arch.as_bytes());
        events.u32(self.events.len() as u32).u32(ATTR_LEN as u32);
        for (event, id) in self.events.iter().zip(FIRST_ID..) {
            events.raw(&self.attr(*event)).u32(1).string(event.0.as_bytes()).u64(id);
        }
        [(3, host.0), (6, arch.0), (12, events.0)]
    }

    /// A frame with a window of 1 KiB, whose blocks are stored as they are. perf's own records stay outside.
    fn compressed(&self, piece_len: usize) -> Vec<u8> {
        let (mut out, mut stream) = (Bytes::default(), vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0]);
        let is_perfs = |record: &Vec<u8>| u32::from(record[0]) >= raw::ATTR;
        for batch in self.records.split_inclusive(is_perfs) {
            let (own, kernels): (Vec<_>, Vec<_>) = batch.iter().cloned().partition(is_perfs);
            for block in kernels.concat().chunks(333) {
                stream.extend(&((block.len() as u32) << 3).to_le_bytes()[..3]);
                stream.extend(block);
            }
            for piece in std::mem::take(&mut stream).chunks(piece_len) {
                out.record(raw::COMPRESSED, 0, |out| _ = out.raw(piece));
            }
            out.raw(&own.concat());
        }
        out.0
    }

    pub fn bytes(&self, form: Form) -> Vec<u8> {
        let mut out = Bytes::default();
        let records = match form {
            Form::Compressed(piece_len) => self.compressed(piece_len),
            Form::File | Form::Pipe => self.records.concat(),
        };
        if form == Form::Pipe {
            out.raw(MAGIC).u64(PIPE_HEADER_LEN);
            for (event, id) in self.events.iter().zip(FIRST_ID..) {
                out.record(raw::ATTR, 0, |out| _ = out.raw(&self.attr(*event)).u64(id));
            }
            for (number, bytes) in self.features() {
                out.record(raw::FEATURE, 0, |out| _ = out.u64(number).raw(&bytes));
            }
            return [out.0, records, self.build_ids.concat()].concat();
        }
        let features = [&[(2, self.build_ids.concat())][..], &self.features()].concat();
        let (count, entry_len) = (self.events.len() as u64, ATTR_LEN as u64 + 16);
        let (attrs_at, len) = (HEADER_LEN + 8 * count, records.len() as u64);
        let data_at = attrs_at + entry_len * count;
        out.raw(MAGIC).u64(HEADER_LEN).u64(entry_len).u64(attrs_at).u64(entry_len * count);
        out.u64(data_at).u64(len).u64(0).u64(0);
        out.u64(features.iter().map(|(number, _)| 1 << number).sum()).padded(&[], 24);
        (0..count).fold(&mut out, |out, index| out.u64(FIRST_ID + index));
        for (index, event) in (0..).zip(&self.events) {
            out.raw(&self.attr(*event)).u64(HEADER_LEN + 8 * index).u64(8);
        }
        let mut at = data_at + len + 16 * features.len() as u64;
        out.raw(&records);
        for (_, bytes) in &features {
            out.u64(at).u64(bytes.len() as u64);
            at += bytes.len() as u64;
        }
        features.iter().fold(&mut out, |out, (_, bytes)| out.raw(bytes));
        out.0
    }
}

/// Twenty rounds of two CPUs. In each, a process runs a new program and forks, and the child's sample
/// is written a round before the records that explain it.
pub fn varied() -> Example {
    let mut file = Example::new(&[CYCLES, FAULTS]);
    file.map(0, (KERNEL, u32::MAX), [0xffff_ffff_8100_0000; 2], "[kernel.kallsyms]_text");
    file.map(0, (KERNEL, u32::MAX), [0xffff_ffff_c000_0000, 0], "/lib/modules/kvm-intel.ko.xz");
    file.build_id(USER, "/gone/0", b"16 bytes of hash");
    for round in 0..20 {
        let (time, child) = (10 * round + 10, 100 + round as u32);
        file.sample(
            time + 3,
            (USER, child),
            0,
            &[1000],
            &[sys::PERF_CONTEXT_USER, 0x10010, 0x10020],
        );
        file.end_round();
        file.name(time, 7, &format!("job{round}"));
        file.map(time + 1, (USER, 7), [0x10000, 0], &format!("/gone/{round}"));
        file.fork(time + 2, 7, child);
        let chain = [sys::PERF_CONTEXT_KERNEL, 0xffff_ffff_c000_0010, 0xffff_ffff_8100_0010];
        file.sample(time + 4, (KERNEL, 7), 1, &[3], &chain);
    }
    file.other((sys::PERF_RECORD_LOST, 0), 300, |out| _ = out.u64(FIRST_ID).u64(5));
    file.trace(100);
    file
}
