//! ECALLs, OCALLs and exceptions, on the host's side of `tests/enclaves/runtime.h`.

use std::ffi::{CStr, c_char, c_void};
use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::{io, ptr};

use anyhow::{Context, Result, bail, ensure};
use enclave_host::{Arguments, EntryFunction, Exit, Leaf, PAGE, Tcs};

const ENTER_ECALL: u64 = 0;
const ENTER_AFTER_OCALL: u64 = 1;

const RETURNED: u64 = 0;
const NO_SUCH_WORKLOAD: u64 = 1;
const OCALL_WORK: u64 = 2;
const OCALL_FRESH_PAGES: u64 = 3;
const OCALL_NEXT_PLUGIN: u64 = 4;

const INVALID_OPCODE: u16 = 6;

/// `struct call`.
#[repr(C)]
struct Call<'a> {
    workload: *const c_char,
    stop: &'a AtomicBool,
    rounds: u64,
    parameter: u64,
    state: u64,
    request: u64,
    argument: u64,
}

/// One host thread's use of one TCS.
pub struct Caller<'a> {
    entry_function: EntryFunction,
    tcs: Tcs,
    workload: &'a CStr,
    call: Call<'a>,
    pages: Option<FreshPages>,
    /// The one that the enclave was given last comes last.
    pub plugins: Vec<Vec<u8>>,
}

impl<'a> Caller<'a> {
    pub fn new(
        entry_function: EntryFunction,
        tcs: Tcs,
        workload: &'a CStr,
        parameter: u64,
        stop: &'a AtomicBool,
    ) -> Self {
        let call = Call {
            workload: workload.as_ptr(),
            stop,
            rounds: 0,
            parameter,
            state: 1,
            request: RETURNED,
            argument: 0,
        };
        Self { entry_function, tcs, workload, call, pages: None, plugins: Vec::new() }
    }

    pub fn checksum(&self) -> u64 {
        self.call.state
    }

    #[inline(always)]
    fn enter(&mut self, leaf: Leaf, reason: u64) -> Exit {
        let arguments = Arguments { rdi: &raw mut self.call as u64, rsi: reason, rdx: 0 };
        // SAFETY: a test enclave writes only to `call` and to the pages that an OCALL gave it.
        unsafe { self.entry_function.enter(self.tcs, leaf, arguments) }
    }
}

/// Has the enclave do up to `rounds` rounds, and returns how many it did.
// Tests look for this name in call chains.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn host_ecall(caller: &mut Caller, rounds: u64) -> Result<u64> {
    caller.call.rounds = rounds;
    let (mut leaf, mut reason) = (Leaf::Enter, ENTER_ECALL);
    loop {
        match caller.enter(leaf, reason) {
            Exit::Left => {}
            Exit::Exception { vector: INVALID_OPCODE, .. } => {
                let exit = caller.enter(Leaf::Enter, ENTER_ECALL);
                ensure!(exit == Exit::Left, "the enclave's exception handler failed: {exit:x?}");
                leaf = Leaf::Resume;
                continue;
            }
            exception => bail!("the enclave crashed: {exception:x?}"),
        }
        match caller.call.request {
            RETURNED => return Ok(rounds - caller.call.rounds),
            NO_SUCH_WORKLOAD => {
                bail!("the enclave has no workload {:?}; see docs/contributing.md", caller.workload)
            }
            OCALL_WORK => host_ocall_work(caller.call.argument),
            OCALL_FRESH_PAGES => {
                let pages = FreshPages::new(caller.call.argument)
                    .context("cannot map pages for an OCALL")?;
                caller.call.argument = caller.pages.insert(pages).start as u64;
            }
            OCALL_NEXT_PLUGIN => {
                ensure!(!caller.plugins.is_empty(), "the workload needs --plugin");
                let mut plugin = caller.plugins.remove(0);
                plugin.resize(caller.call.argument as usize, 0);
                caller.call.argument = plugin.as_ptr() as u64;
                caller.plugins.push(plugin);
            }
            other => bail!("the enclave made the unknown request {other}"),
        }
        (leaf, reason) = (Leaf::Enter, ENTER_AFTER_OCALL);
    }
}

// Tests look for this name in call chains.
#[unsafe(no_mangle)]
#[inline(never)]
fn host_ocall_work(turns: u64) {
    for turn in 0..turns {
        black_box(turn);
    }
}

/// Pages that nothing has touched yet.
pub struct FreshPages {
    start: *mut c_void,
    length: usize,
}

impl FreshPages {
    pub fn new(pages: u64) -> io::Result<Self> {
        let length = pages.saturating_mul(PAGE) as usize;
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // A huge page would take one fault for all. A kernel without them refuses, which is as good.
        // SAFETY: the range is the new mapping, and this advice keeps its content.
        unsafe { libc::madvise(start, length, libc::MADV_NOHUGEPAGE) };
        Ok(Self { start, length })
    }
}

impl Drop for FreshPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the enclave has finished with it.
        unsafe { libc::munmap(self.start, self.length) };
    }
}
