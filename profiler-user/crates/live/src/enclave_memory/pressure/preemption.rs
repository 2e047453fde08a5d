//! Whether the kernel takes the CPU from a thread that does nothing but lock and unlock a mutex.
//! Every mode does, except `preempt=none`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;
use std::{io, thread};

use nix::fcntl::{OFlag, openat};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::stat::Mode;
use nix::sys::statfs::{DEBUGFS_MAGIC, statfs};
use nix::time::ClockId;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use sgxprof_core::ids::Time;
use sgxprof_os::clock;

use crate::tuning::{PREEMPTION_MODE_LIFE, PREEMPTION_TRIAL_TIME};

/// After this many long calls without preemption, the kernel is taken not to preempt.
const LONG_CALLS: usize = 3;

const PIECE_BYTES: usize = 3000;
const MAX_PIECES: usize = 1000;

const DEBUGFS: &str = "/sys/kernel/debug";
const MODE: &str = "sched/preempt";

/// A kernel with `PREEMPT_DYNAMIC` can switch its mode at any time, through a file in debugfs.
pub struct Preemption {
    /// That file. It is missing if the kernel has none, lockdown has closed it, or we may not mount debugfs.
    mode: Option<File>,
    is_on: AtomicBool,
    has_been_off: AtomicBool,
    read_at: AtomicU64,
}

impl Preemption {
    pub fn find_out() -> Self {
        let is_mounted =
            statfs(DEBUGFS).is_ok_and(|mount| mount.filesystem_type() == DEBUGFS_MAGIC);
        let mode =
            if is_mounted { File::open(Path::new(DEBUGFS).join(MODE)) } else { open_unmounted() };
        let mode = mode.ok();
        let tried = || {
            thread::Builder::new()
                .spawn(preempts_in_trial)
                .is_ok_and(|thread| thread.join().unwrap_or(false))
        };
        let is_on = mode.as_ref().map_or_else(tried, is_on_according_to);
        log::info!("the kernel {}", if is_on { "preempts" } else { "may not preempt" });
        Self { mode, is_on: is_on.into(), has_been_off: (!is_on).into(), read_at: 0.into() }
    }

    /// Whether the kernel preempts now. It takes no lock, so readers may call it.
    #[inline]
    pub fn is_on(&self) -> bool {
        if let Some(mode) = &self.mode
            && let now = clock::now()
            && now.since(Time(self.read_at.load(SeqCst))) > PREEMPTION_MODE_LIFE
        {
            let is_on = is_on_according_to(mode);
            self.is_on.store(is_on, SeqCst);
            self.has_been_off.fetch_or(!is_on, SeqCst);
            self.read_at.fetch_max(now.0, SeqCst);
        }
        self.is_on.load(SeqCst)
    }

    pub fn has_been_off(&self) -> bool {
        self.has_been_off.load(SeqCst)
    }
}

/// The file lists the modes, with the present one in brackets.
fn is_on_according_to(mode: &File) -> bool {
    let mut text = [0; 64];
    mode.read_at(&mut text, 0).is_ok()
        && memchr::memchr(b'(', &text).is_some_and(|at| !text[at..].starts_with(b"(none"))
}

/// Opens the file in a mount of debugfs that is attached nowhere.
fn open_unmounted() -> io::Result<File> {
    let context = fsopen("debugfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let mount =
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    Ok(openat(mount, MODE, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// Whether a second thread on this CPU gets to run in the middle of a system call.
fn preempts_in_trial() -> bool {
    let mut only = CpuSet::new();
    let pinned = sched_getcpu().and_then(|cpu| only.set(cpu));
    if pinned.and_then(|()| sched_setaffinity(nix::unistd::Pid::from_raw(0), &only)).is_err() {
        return false;
    }
    let (mut pieces, mut long_calls) = (16, 0);
    while long_calls < LONG_CALLS {
        match watched_call(pieces) {
            None => return false,
            Some((true, _)) => return true,
            Some((false, time)) if time >= PREEMPTION_TRIAL_TIME || pieces == MAX_PIECES => {
                long_calls += 1
            }
            Some(_) => pieces = MAX_PIECES.min(2 * pieces),
        }
    }
    false
}

/// Reads this many pieces of `/proc/kallsyms` in one call. The kernel takes a mutex for each, and offers
/// the CPU nowhere else. Returns whether another thread saw the call half done, and its CPU time.
fn watched_call(pieces: usize) -> Option<(bool, Duration)> {
    let file = File::open("/proc/kallsyms").ok()?;
    let [first, last] = [AtomicU8::new(0), AtomicU8::new(0)];
    let (mut piece, is_over) = ([1_u8; PIECE_BYTES], AtomicBool::new(false));
    let part = |at: *mut u8, iov_len| libc::iovec { iov_base: at.cast(), iov_len };
    let mut parts = vec![part(piece.as_mut_ptr(), PIECE_BYTES); pieces + 2];
    (parts[0], parts[pieces + 1]) = (part(first.as_ptr(), 1), part(last.as_ptr(), 1));
    let watch = || loop {
        if first.load(SeqCst) != 0 || is_over.load(SeqCst) {
            return last.load(SeqCst) == 0;
        }
    };
    thread::scope(|scope| {
        let watcher = thread::Builder::new().spawn_scoped(scope, watch).ok()?;
        let cpu_time =
            || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(PREEMPTION_TRIAL_TIME, Duration::from);
        let began = cpu_time();
        // SAFETY: each part is live memory of its stated length. The other thread sees two single
        // bytes of it, as atomics.
        unsafe { libc::readv(file.as_raw_fd(), parts.as_ptr(), parts.len() as libc::c_int) };
        let time = cpu_time().saturating_sub(began);
        is_over.store(true, SeqCst);
        // A call that ended early proves nothing.
        (last.load(SeqCst) != 0).then_some((watcher.join().ok()?, time))
    })
}
