//! Tasks that leave the enclave, since the standard library asks the host for the time and to wait.

use std::hint::black_box;
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, SystemTime};

/// Four threads, which together read the clock that many times.
pub fn count(times: u32) {
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| read_clock(times / 4));
        }
    });
}

/// Ten naps of 100 ms, among that many looks at the clock.
pub fn rank(times: u32) {
    for _ in 0..10 {
        read_clock(times / 10);
        nap(black_box(100));
    }
}

/// Eight threads, each of which holds one lock for 10 ms that many times.
pub fn contend(turns: u32) {
    let mutex = Mutex::new(());
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..turns {
                    let _guard = take_lock(&mutex);
                    nap(black_box(10));
                }
            });
        }
    });
}

#[inline(never)]
fn read_clock(times: u32) {
    for _ in 0..times {
        black_box(SystemTime::now());
    }
}

#[inline(never)]
fn nap(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
    black_box(());
}

#[inline(never)]
fn take_lock(mutex: &Mutex<()>) -> MutexGuard<'_, ()> {
    mutex.lock().expect("no holder panics")
}
