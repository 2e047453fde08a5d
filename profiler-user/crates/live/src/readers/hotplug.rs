//! Notices CPUs that go offline and come online. The kernel ends a CPU's perf events when it goes,
//! says nothing of it, and does not bring them back.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use sgxprof_core::ids::Cpu;

use crate::bpf::online_cpus;

/// The netlink group in which the kernel itself reports changes to devices.
const KERNEL_UEVENTS: u32 = 1;

/// Tells one period online from the next, however short the break: it is the inode of a folder that
/// the kernel makes anew for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct OnlinePeriod(Option<u64>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuChange {
    Offline(Cpu),
    Online(Cpu),
}

pub struct Hotplug {
    known: BTreeMap<Cpu, OnlinePeriod>,
    /// It is readable when some device has changed. In a user namespace it may stay silent.
    pub uevents: Option<OwnedFd>,
}

impl Hotplug {
    pub fn watch() -> Result<Self> {
        Ok(Self { uevents: uevents(), known: online_periods()? })
    }

    pub fn online(&self) -> Vec<Cpu> {
        self.known.keys().copied().collect()
    }

    /// What has happened since the last call.
    pub fn changes(&mut self) -> Result<Vec<CpuChange>> {
        let now = online_periods()?;
        Ok(differences(&std::mem::replace(&mut self.known, now), &self.known))
    }

    /// Makes the next call report this CPU as new again.
    pub fn forget(&mut self, cpu: Cpu) {
        self.known.remove(&cpu);
    }
}

fn differences(
    then: &BTreeMap<Cpu, OnlinePeriod>,
    now: &BTreeMap<Cpu, OnlinePeriod>,
) -> Vec<CpuChange> {
    let only_in =
        |these: &BTreeMap<Cpu, OnlinePeriod>, others: &BTreeMap<Cpu, OnlinePeriod>| -> Vec<Cpu> {
            these
                .iter()
                .filter(|(cpu, period)| others.get(cpu) != Some(period))
                .map(|(cpu, _)| *cpu)
                .collect()
        };
    let gone = only_in(then, now).into_iter().map(CpuChange::Offline);
    gone.chain(only_in(now, then).into_iter().map(CpuChange::Online)).collect()
}

fn online_periods() -> Result<BTreeMap<Cpu, OnlinePeriod>> {
    let period = |cpu| {
        let folder = fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"));
        (cpu, OnlinePeriod(folder.ok().map(|folder| folder.ino())))
    };
    Ok(online_cpus()?.into_iter().map(period).collect())
}

fn uevents() -> Option<OwnedFd> {
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_KOBJECT_UEVENT) };
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    let socket = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd) })?;
    // SAFETY: all zeros are a valid address.
    let mut address: libc::sockaddr_nl = unsafe { std::mem::zeroed() };
    (address.nl_family, address.nl_groups) = (libc::AF_NETLINK as u16, KERNEL_UEVENTS);
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the call only reads the address, which has that length.
    let bound = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) };
    (bound == 0).then_some(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_that_was_away_between_two_looks_goes_and_comes() {
        let at = |online_periods: [(u32, u64); 3]| {
            online_periods.map(|(cpu, inode)| (Cpu(cpu), OnlinePeriod(Some(inode)))).into()
        };
        let changes = differences(&at([(0, 7), (1, 8), (2, 9)]), &at([(0, 7), (2, 20), (3, 21)]));
        let [gone, come] = [CpuChange::Offline, CpuChange::Online];
        assert_eq!(changes, [gone(Cpu(1)), gone(Cpu(2)), come(Cpu(2)), come(Cpu(3))]);
    }
}
