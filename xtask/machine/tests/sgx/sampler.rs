//! Shows a test what the kernel sees when a timer interrupts this thread, by way of a signal.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{mem, ptr};

/// The interrupted state.
pub struct Sample<'a>(&'a libc::mcontext_t);

impl Sample<'_> {
    pub fn register(&self, which: c_int) -> u64 {
        self.0.gregs[which as usize] as u64
    }

    pub fn fpu(&self) -> &libc::_libc_fpstate {
        // SAFETY: the kernel put this state in the signal's frame, with the context.
        unsafe { &*self.0.fpregs }
    }

    pub fn is_aex(&self) -> bool {
        self.register(libc::REG_RAX) == 3
            && self.register(libc::REG_RIP) == self.register(libc::REG_RCX)
    }
}

type Observer<'a> = &'a dyn Fn(&Sample);

thread_local! {
    /// It is found through FS, so every sample also shows that an exit restores the host's base.
    static OBSERVER: Cell<*const c_void> = const { Cell::new(ptr::null()) };
    static TIMER: Cell<(libc::timer_t, Duration)> = const { Cell::new((ptr::null_mut(), Duration::ZERO)) };
}

/// Runs `work`, and interrupts it each time it has had about `period` to itself. `observe` runs in
/// a signal handler, and must not allocate.
pub fn sample(period: Duration, observe: Observer, work: impl FnOnce()) {
    OBSERVER.set((&raw const observe).cast());
    let mut timer = ptr::null_mut();
    // SAFETY: all-zero is valid for both structures, and each pointer is to a live local.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, ptr::null_mut()), 0);
        let mut event: libc::sigevent = mem::zeroed();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = libc::SIGPROF;
        event.sigev_notify_thread_id = libc::gettid();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
    }
    TIMER.set((timer, period));
    arm();
    work();
    OBSERVER.set(ptr::null());
    // SAFETY: the timer exists, and the handler no longer uses it.
    unsafe { libc::timer_delete(timer) };
}

/// The period drifts, so that samples do not fall into step with a loop.
fn arm() {
    let (timer, period) = TIMER.get();
    TIMER.set((timer, period + Duration::from_nanos(37)));
    let time = |time: Duration| libc::timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    };
    let once = libc::itimerspec { it_interval: time(Duration::ZERO), it_value: time(period) };
    // SAFETY: the timer exists, and `once` is a live local.
    unsafe { libc::timer_settime(timer, 0, &once, ptr::null_mut()) };
}

extern "C" fn on_signal(_: c_int, _: &libc::siginfo_t, context: &libc::ucontext_t) {
    // SAFETY: while it is set, it points to the argument of a `sample` that this thread is in.
    if let Some(observe) = unsafe { OBSERVER.get().cast::<Observer>().as_ref() } {
        observe(&Sample(&context.uc_mcontext));
        arm();
    }
}
