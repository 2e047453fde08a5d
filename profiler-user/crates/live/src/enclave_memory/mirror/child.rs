//! What the mirror's own process does.

use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sgxprof_core::addr::{Addr, PAGE};
use sgxprof_core::ids::Pid;
use sgxprof_os::procfs;
use sgxprof_os::procfs::device;

use super::{NAME, charge};
use crate::enclave_memory::read_problem::NoMirror;
use crate::enclave_memory::spans::Spans;

/// The one byte that a mirror writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirrorAnswer {
    Mapped { is_in_own_cgroup: bool },
    Refused(NoMirror),
}

impl MirrorAnswer {
    const ALL: [Self; 7] = [
        Self::Mapped { is_in_own_cgroup: false },
        Self::Mapped { is_in_own_cgroup: true },
        Self::Refused(NoMirror::Closed),
        Self::Refused(NoMirror::Forbidden),
        Self::Refused(NoMirror::MainThreadGone),
        Self::Refused(NoMirror::Cgroup),
        Self::Refused(NoMirror::AddressTaken),
    ];

    fn encode(self) -> u8 {
        Self::ALL.iter().position(|answer| *answer == self).map_or(u8::MAX, |index| index as u8)
    }

    pub fn decode(byte: u8) -> Self {
        Self::ALL.get(usize::from(byte)).copied().unwrap_or(Self::Refused(NoMirror::Failed))
    }
}

pub fn serve(target: Pid, may_stay: bool) -> io::Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    let (target_fd, input, mut output) = (procfs::pidfd(target)?, io::stdin(), io::stdout());
    let (answer, _devices) = match map_enclaves(target, may_stay) {
        Ok((is_in_own_cgroup, devices)) => (MirrorAnswer::Mapped { is_in_own_cgroup }, devices),
        Err(why) => (MirrorAnswer::Refused(why), Vec::new()),
    };
    output.write_all(&[answer.encode()]).and_then(|()| output.flush())?;
    // A cgroup cannot be removed while we are in it, so we leave with the target.
    let mut ends = [input.as_fd(), target_fd.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while poll(&mut ends, PollTimeout::NONE) == Err(Errno::EINTR) {}
    Ok(())
}

/// Maps the ended enclave whose descriptor is our input, in those of the ranges that the driver
/// allows. We stay until nobody reads our output.
pub fn serve_ended(ranges: impl Iterator<Item = Range<Addr>>) -> io::Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    let (device, mut output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout());
    let enclave = EnclaveDescriptor::new(&device);
    for range in ranges {
        let _ = enclave.map(&range, libc::PROT_NONE);
    }
    let answer = MirrorAnswer::Mapped { is_in_own_cgroup: true };
    output.write_all(&[answer.encode()]).and_then(|()| output.flush())?;
    let mut end = [PollFd::new(output.as_fd(), PollFlags::empty())];
    while poll(&mut end, PollTimeout::NONE) == Err(Errno::EINTR) {}
    Ok(())
}

/// Returns whether we are still outside the target's cgroup, and the descriptors that we hold.
fn map_enclaves(target: Pid, may_stay: bool) -> Result<(bool, Vec<OwnedFd>), NoMirror> {
    let devices = borrow_devices(target, &device::descriptors(target))?;
    let devices = Vec::from_iter(devices.into_iter().map(|(_, device)| device));
    let mut mappings = Vec::new();
    let spans = Spans::visiting_mappings(target, |range| mappings.push(range));
    let is_in_own_cgroup = !charge::join_cgroup_of(target);
    if is_in_own_cgroup && !may_stay {
        return Err(NoMirror::Cgroup);
    }
    let enclaves = Vec::from_iter(devices.iter().map(EnclaveDescriptor::new));
    for span in &spans.0 {
        let index = |at| mappings.partition_point(|mapping: &Range<Addr>| mapping.start < at);
        let mappings = &mappings[index(span.start)..index(span.end)];
        let mut owners = Vec::new();
        for enclave in &enclaves {
            owners.extend(enclave.extent_in(mappings)?.map(|extent| (extent, enclave)));
        }
        owners.sort_by_key(|(extent, _)| extent.start);
        // What no enclave has claimed goes to its neighbour, if the driver allows that.
        let mut start = span.start;
        for (number, (extent, enclave)) in owners.iter().enumerate() {
            let end = owners.get(number + 1).map_or(span.end, |(next, _)| next.start);
            let mut tries = [start..end, extent.clone()].into_iter();
            let mapped = tries.find(|range| enclave.map(range, libc::PROT_NONE).is_ok());
            start = mapped.ok_or(NoMirror::AddressTaken)?.end;
        }
    }
    Ok((is_in_own_cgroup, devices))
}

/// Copies the target's descriptors of the SGX device. Opening the device would make a new enclave.
pub fn borrow_devices(target: Pid, numbers: &[RawFd]) -> Result<Vec<(RawFd, OwnedFd)>, NoMirror> {
    let thread = procfs::pidfd_of_live_thread(target).map_err(|_| NoMirror::MainThreadGone)?;
    let borrow = |number: RawFd| {
        // SAFETY: the call takes no pointer.
        match unsafe { libc::syscall(libc::SYS_pidfd_getfd, thread.as_raw_fd(), number, 0) } {
            // SAFETY: the call has just made this descriptor, and nothing else owns it.
            fd @ 0.. => Some(Ok((number, unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))),
            _ if matches!(Errno::last(), Errno::EBADF | Errno::ESRCH) => None,
            _ => Some(Err(NoMirror::Forbidden)),
        }
    };
    let mut devices: Vec<_> =
        numbers.iter().copied().filter_map(borrow).collect::<Result<_, _>>()?;
    // The target may have opened something else under the same number.
    devices.retain(|(_, borrowed)| device::is_device(borrowed.as_fd()));
    if devices.is_empty() { Err(NoMirror::Closed) } else { Ok(devices) }
}

/// One descriptor of the device. Nothing says where its enclave lies, and a read could spin, so we
/// go by which mappings the driver refuses.
struct EnclaveDescriptor<'a> {
    device: &'a OwnedFd,
    /// Whether it can be mapped only within its own range, as an initialised enclave can from
    /// Linux 6.0 on.
    is_bounded: bool,
}

impl<'a> EnclaveDescriptor<'a> {
    fn new(device: &'a OwnedFd) -> Self {
        // No enclave is so large that it holds both of these.
        const FAR_APART: [Addr; 2] = [Addr(1 << 44), Addr(1 << 46)];
        let mut enclave = Self { device, is_bounded: false };
        enclave.is_bounded =
            FAR_APART.iter().any(|at| enclave.can_map(*at, libc::PROT_NONE) == Ok(false));
        enclave
    }

    fn map(&self, range: &Range<Addr>, protection: libc::c_int) -> nix::Result<()> {
        let (start, len) = (range.start.0 as *mut _, range.end.0.saturating_sub(range.start.0));
        let (flags, fd) = (libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE, self.device.as_raw_fd());
        // SAFETY: with this flag the call replaces nothing.
        let mapped = unsafe { libc::mmap(start, len as usize, protection, flags, fd, 0) };
        if mapped == start { Ok(()) } else { Err(Errno::last()) }
    }

    fn can_map(&self, page: Addr, protection: libc::c_int) -> Result<bool, NoMirror> {
        match self.map(&(page..page.plus(PAGE)), protection) {
            // SAFETY: the page has just been mapped, and nothing refers to it.
            Ok(()) => Ok(unsafe { libc::munmap(page.0 as *mut _, PAGE as usize) } == 0),
            Err(Errno::EEXIST) => Err(NoMirror::AddressTaken),
            Err(_) => Ok(false),
        }
    }

    /// Whether the page is certainly this enclave's. The driver refuses to map a page with more
    /// rights than it was added with, and a TCS is never executable.
    fn is_known_to_have(&self, page: Addr) -> Result<bool, NoMirror> {
        const ALL: libc::c_int = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        Ok(self.can_map(page, libc::PROT_NONE)? && (self.is_bounded || !self.can_map(page, ALL)?))
    }

    /// Returns the range from the first to the last of these mappings that are known to be its own.
    fn extent_in(&self, mappings: &[Range<Addr>]) -> Result<Option<Range<Addr>>, NoMirror> {
        let own = |mapping: &Range<Addr>| {
            self.is_known_to_have(mapping.start)
                .map(|is_own| is_own.then(|| mapping.clone()))
                .transpose()
        };
        let Some(first) = mappings.iter().find_map(own).transpose()? else { return Ok(None) };
        Ok(mappings.iter().rev().find_map(own).transpose()?.map(|last| first.start..last.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_answer_arrives_as_it_was_given() {
        for answer in MirrorAnswer::ALL.into_iter().chain([MirrorAnswer::Refused(NoMirror::Failed)])
        {
            assert_eq!(MirrorAnswer::decode(answer.encode()), answer);
        }
    }
}
