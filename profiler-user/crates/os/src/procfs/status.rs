//! Parses a process's `status` and `stat`.
//!
//! Both hold the process's name, which it chooses freely. The name need not be UTF-8, and it may
//! imitate the fields that follow it. The `procfs` crate refuses the `status` of such a process.

use std::fs;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use sgxprof_core::ids::Pid;

use super::entry;

/// Lines of the form `Name: value`, as in `status` and `fdinfo`.
pub struct Status(String);

impl Status {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::read(&entry(pid, "status"))
    }

    /// Reads our own, even if `/proc` knows us by another id.
    pub fn own() -> Option<Self> {
        Self::read("/proc/self/status".as_ref())
    }

    pub(crate) fn read(path: &Path) -> Option<Self> {
        Some(Self::new(&fs::read(path).ok()?))
    }

    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into())
    }

    /// Returns the value of a field. The kernel escapes a newline in a name, so no name can add one.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    /// Parses the first word of a field.
    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.field(name)?.split_whitespace().next()?.parse().ok()
    }

    /// Returns a bit for each effective capability, by Linux's numbers.
    pub fn capabilities(&self) -> Option<u64> {
        u64::from_str_radix(self.field("CapEff")?, 16).ok()
    }
}

/// The fields of `stat` that we use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub is_asleep: bool,
    pub parent: Pid,
    /// How long after the boot the process began, rounded down to 10 ms.
    pub started: Duration,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(&fs::read(entry(pid, "stat")).ok()?)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        // The name is the second field, and stands in brackets. The numbers are those of proc_pid_stat(5).
        let after_name = str::from_utf8(bytes.rsplit(|byte| *byte == b')').next()?).ok()?;
        let field = |number: usize| after_name.split_whitespace().nth(number - 3);
        Some(Self {
            is_asleep: field(3)? == "S",
            parent: Pid(field(4)?.parse().ok()?),
            started: Duration::from_millis(field(22)?.parse().ok()?).checked_mul(10)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_imitates_fields_and_is_not_utf8_changes_nothing() {
        // The kernel keeps 15 bytes of a name.
        const NAME: &std::ffi::CStr = c"\xff) S 1\nTgid:\t1";
        let read_own = || {
            let thread = Pid(nix::unistd::gettid().as_raw() as u32);
            (Stat::of(thread).unwrap(), Status::of(thread).unwrap().number("Tgid"))
        };
        let [plain, disguised] = std::thread::spawn(move || {
            let plain = read_own();
            nix::sys::prctl::set_name(NAME).unwrap();
            [plain, read_own()]
        })
        .join()
        .unwrap();
        assert_eq!(disguised, plain);
        assert_eq!(plain.1, Some(std::process::id()));
        assert_eq!(plain.0.parent, Pid(std::os::unix::process::parent_id()));
    }

    #[test]
    fn fields_are_found_by_their_place_or_their_whole_name() {
        let stat =
            Stat::parse(b"7 (a b) S 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n");
        let started = Duration::from_millis(220);
        assert_eq!(stat, Some(Stat { is_asleep: true, parent: Pid(4), started }));
        assert_eq!(Stat::parse(b"7 (a) S 4"), None);
        let status = Status::new(b"Seccomp_filters:\t1\nSeccomp:\t2\nVmRSS:\t  12 kB\n");
        assert_eq!(
            ["Seccomp", "VmRSS", "Vm"].map(|name| status.number(name)),
            [Some(2), Some(12), None]
        );
    }
}
