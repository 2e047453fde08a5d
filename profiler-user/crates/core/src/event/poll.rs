//! What a poll or a ppoll asked for and got.

use serde::Serialize;
use sgxprof_ebpf::events::{self as raw, MAX_DESCRIPTORS};

const FLAGS: [(libc::c_short, &str); 11] = [
    (libc::POLLIN, "POLLIN"),
    (libc::POLLPRI, "POLLPRI"),
    (libc::POLLOUT, "POLLOUT"),
    (libc::POLLERR, "POLLERR"),
    (libc::POLLHUP, "POLLHUP"),
    (libc::POLLNVAL, "POLLNVAL"),
    (libc::POLLRDNORM, "POLLRDNORM"),
    (libc::POLLRDBAND, "POLLRDBAND"),
    (libc::POLLWRNORM, "POLLWRNORM"),
    (libc::POLLWRBAND, "POLLWRBAND"),
    (libc::POLLRDHUP, "POLLRDHUP"),
];

#[derive(Clone, Debug, Serialize)]
pub struct Poll {
    /// Absent for a poll without one.
    pub timeout_nanos: Option<u64>,
    pub count: u64,
    /// The number of ready descriptors, or minus an error's number.
    pub result: i64,
    pub descriptors: Vec<Descriptor>,
    /// Whether there were more than these.
    pub overflow: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Descriptor {
    pub fd: i32,
    /// Absent if it is not open, or the kernel does not let us look.
    pub kind: Option<&'static str>,
    pub asked: Flags,
    pub returned: Flags,
}

#[derive(Clone, Debug, Serialize)]
pub struct Flags {
    raw: u16,
    pub names: Vec<&'static str>,
}

impl From<u16> for Flags {
    fn from(raw: u16) -> Self {
        let set = FLAGS.iter().filter(|(bit, _)| raw & *bit as u16 != 0);
        Self { raw, names: set.map(|(_, name)| *name).collect() }
    }
}

impl From<&raw::Poll> for Poll {
    fn from(poll: &raw::Poll) -> Self {
        let kept = &poll.descriptors[..MAX_DESCRIPTORS.min(poll.kept as usize)];
        let describe = |it: &raw::Descriptor| Descriptor {
            fd: it.fd,
            kind: (it.mode != raw::Descriptor::NO_MODE).then_some(match it.mode & libc::S_IFMT {
                libc::S_IFREG | libc::S_IFDIR => "file",
                libc::S_IFIFO => "pipe",
                libc::S_IFSOCK => "socket",
                libc::S_IFCHR | libc::S_IFBLK => "device",
                _ => "other",
            }),
            asked: it.asked.into(),
            returned: it.returned.into(),
        };
        Self {
            timeout_nanos: poll.timeout_nanos.try_into().ok(),
            count: poll.count,
            result: poll.result,
            descriptors: kept.iter().map(describe).collect(),
            overflow: poll.count > kept.len() as u64,
        }
    }
}
