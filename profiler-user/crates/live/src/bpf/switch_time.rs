//! Times a thread's context switches. Breakpoints make them slower, since the kernel takes a thread's
//! breakpoints out of the CPU when it leaves, and puts them back when it returns.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::eventfd::{EfdFlags, EventFd};

const ROUNDS: usize = 33;

/// Calls `work` with a function that tells how long it usually takes the calling thread to leave its
/// CPU for another thread and to come back. The calling thread stays pinned to that CPU.
pub fn with_switch_timer<T>(work: impl FnOnce(&dyn Fn() -> Duration) -> Result<T>) -> Result<T> {
    let mut here = CpuSet::new();
    here.set(sched_getcpu()?)?;
    sched_setaffinity(nix::unistd::Pid::from_raw(0), &here)?;
    let signal = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
    let (there, back) = (&signal()?, &signal()?);
    let (running, stopped) = mpsc::channel::<()>();
    thread::scope(|scope| {
        // This thread inherits the pin. It begins now, so it inherits no breakpoint.
        thread::Builder::new().spawn_scoped(scope, move || {
            while there.read().is_ok() && stopped.try_recv() == Err(mpsc::TryRecvError::Empty) {
                let _ = back.write(1);
            }
        })?;
        let result = work(&|| {
            let mut times = [(); ROUNDS].map(|()| {
                let began = Instant::now();
                // Neither counter can overflow, and the other thread answers until it is stopped.
                let _ = there.write(1).and_then(|_| back.read());
                began.elapsed()
            });
            *times.select_nth_unstable(ROUNDS / 2).1
        });
        drop(running);
        there.write(1)?;
        result
    })
}
