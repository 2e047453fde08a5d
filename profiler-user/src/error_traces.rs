//! Keeps `RUST_BACKTRACE=1`, which many developers have set, from slowing every error.
//!
//! A failed read is an ordinary answer here, for each of a kernel's 100,000 symbols for example,
//! and no error's backtrace is ever shown. A panic keeps its own.

use std::backtrace::Backtrace;
use std::env;

const SWITCH: &str = "RUST_LIB_BACKTRACE";

/// The standard library asks the environment once, so the variable is restored for a recorded
/// command to inherit.
///
/// # Safety
/// No other thread may exist.
pub unsafe fn turn_off() {
    let given = env::var_os(SWITCH);
    // SAFETY: our caller has no other thread that could read the environment.
    unsafe {
        env::set_var(SWITCH, "0");
        drop(Backtrace::capture());
        match given {
            Some(value) => env::set_var(SWITCH, value),
            None => env::remove_var(SWITCH),
        }
    }
}
