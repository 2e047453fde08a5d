//! The records by which the kernel reports that a process has started, changed or ended.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use perf_event_open_sys::bindings as sys;
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Pid, Task, ThreadName, Tid, Time};
use sgxprof_core::mapping::{Inode, Mapping, Permissions, RawMapping};
use sgxprof_core::sampler::record::Fields;
use sgxprof_os::procfs::device::EnclaveRecognizer;

/// Parses a record from the ring of [`PerfEvent::process_changes`](super::PerfEvent::process_changes).
pub fn parse_change(bytes: &[u8]) -> Option<(Time, Change)> {
    let time = Time(u64::from_le_bytes(*bytes.last_chunk()?));
    let (kind, misc, mut fields) = Fields::of(bytes)?;
    let change = match kind {
        sys::PERF_RECORD_LOST => Change::Lost,
        sys::PERF_RECORD_COMM => {
            let (task, name) = (fields.task()?, ThreadName::new(fields.text()));
            let by_exec = misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0;
            Change::Named { task, name, by_exec }
        }
        sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
            let [pid, parent_pid, tid, parent_tid] = [(); 4].map(|()| fields.u32());
            let task = Task { pid: Pid(pid?), tid: Tid(tid?) };
            let parent = Task { pid: Pid(parent_pid?), tid: Tid(parent_tid?) };
            match kind {
                sys::PERF_RECORD_FORK => Change::Started { task, parent },
                _ => Change::Ended { task },
            }
        }
        sys::PERF_RECORD_MMAP2 => {
            let Task { pid, tid } = fields.task()?;
            let (start, len, offset) = (Addr(fields.u64()?), fields.u64()?, fields.u64()?);
            let (major, minor, inode) = (fields.u32()?, fields.u32()?, fields.u64()?);
            let (_generation, protection, flags) = (fields.u64()?, fields.u32()?, fields.u32()?);
            let [readable, writable, executable] =
                [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]
                    .map(|bit| protection & bit as u32 != 0);
            let shared = flags & libc::MAP_SHARED as u32 != 0;
            let raw = RawMapping {
                range: start..start.plus(len),
                permissions: Permissions { readable, writable, executable, shared },
                offset: FileOffset(offset),
                inode: Inode { device: Some(libc::makedev(major, minor)), number: inode },
                name: OsStr::from_bytes(fields.text()),
            };
            let is_enclave = EnclaveRecognizer::new(tid).is_enclave(&raw);
            Change::Mapped { pid, mapping: raw.into_mapping(is_enclave) }
        }
        _ => return None,
    };
    Some((time, change))
}

/// Something that the kernel reports of any process.
#[derive(Clone, Debug)]
pub enum Change {
    /// A process or a thread has begun.
    Started {
        task: Task,
        parent: Task,
    },
    Named {
        task: Task,
        name: ThreadName,
        by_exec: bool,
    },
    Mapped {
        pid: Pid,
        mapping: Mapping,
    },
    Ended {
        task: Task,
    },
    /// The process is gone, and has had this much CPU time in all.
    Reaped {
        pid: Pid,
        cpu_time: Duration,
    },
    /// Some changes did not fit into the ring.
    Lost,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_record_never_panics_and_keeps_its_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut understood = 0;
        for _ in 0..20_000 {
            let mut bytes = Vec::from_iter((0..random.usize(8..120)).map(|_| random.u8(..)));
            bytes[..4].copy_from_slice(&random.u32(..12).to_le_bytes());
            if let Some((time, _)) = parse_change(&bytes) {
                assert!(bytes.ends_with(&time.0.to_le_bytes()));
                understood += 1;
            }
        }
        assert!(understood > 5000);
    }
}
