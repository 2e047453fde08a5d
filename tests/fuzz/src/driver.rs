//! Hands the program over to libFuzzer, in place of the test harness.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use super::{TARGETS, Target};

type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(argc: &mut c_int, argv: &mut *mut *mut c_char, run: Callback) -> c_int;
}

static TARGET: LazyLock<Option<&Target>> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").ok()?;
    TARGETS.iter().find(|it| it.name == name)
});

/// A panic cannot leave this function, and so aborts, which libFuzzer takes for a crash.
unsafe extern "C" fn run(bytes: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes a block of that length, which is not null even if it is empty.
    (TARGET.unwrap().run)(unsafe { std::slice::from_raw_parts(bytes, len) });
    0
}

/// The linker puts this in the place of `main`. Without a target, it lists them.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_main(mut argc: c_int, mut argv: *mut *mut c_char) -> c_int {
    let Some(target) = *TARGET else {
        TARGETS.iter().for_each(|it| println!("{}", it.name));
        return env::var_os("FUZZ_TARGET").is_some().into();
    };
    if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
        for (index, seed) in (target.seeds)().into_iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
        }
    }
    // SAFETY: these are the arguments of `main`.
    unsafe { LLVMFuzzerRunDriver(&mut argc, &mut argv, run) }
}
