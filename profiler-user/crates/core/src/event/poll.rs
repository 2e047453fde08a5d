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
    /// It is absent for a poll without a timeout.
    pub timeout_nanos: Option<u64>,
    pub count: u64,
    /// The number of ready descriptors, or minus an error's number.
    pub result: i64,
    pub descriptors: Vec<Descriptor>,
    /// Whether there were more descriptors than are listed.
    pub overflow: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Descriptor {
    pub fd: i32,
    /// It is absent if the descriptor is not open, or the kernel does not let us look.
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
        let describe = |descriptor: &raw::Descriptor| Descriptor {
            fd: descriptor.fd,
            kind: (descriptor.mode != raw::Descriptor::NO_MODE).then_some(
                match descriptor.mode & libc::S_IFMT {
                    libc::S_IFREG | libc::S_IFDIR => "file",
                    libc::S_IFIFO => "pipe",
                    libc::S_IFSOCK => "socket",
                    libc::S_IFCHR | libc::S_IFBLK => "device",
                    _ => "other",
                },
            ),
            asked: descriptor.asked.into(),
            returned: descriptor.returned.into(),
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
