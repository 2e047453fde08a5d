//! The plugin's arguments.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ptr};

use super::clock::Clock;
use crate::arch::{PAGE_SIZE, Physical};
use crate::sgx::CounterWords;

/// The guest's kernel must be told to leave the microcode's pages and the EPC alone.
#[derive(Debug)]
pub struct Config {
    pub microcode: Physical,
    pub epc: Physical,
    pub epc_size: u64,
    /// The instructions that EENTER, ERESUME and EEXIT last, over and above their work.
    pub transition_cost: u64,
    /// Without one, the guest measures the host's clock.
    pub clock: Option<Clock>,
    counters: Option<PathBuf>,
}

impl Config {
    /// Reads `name=value` pairs. With none, the machine has no EPC.
    pub fn parse<'a>(args: impl Iterator<Item = &'a [u8]>) -> Result<Self, String> {
        let mut config = Self {
            microcode: Physical(0),
            epc: Physical(0),
            epc_size: 0,
            transition_cost: 0,
            clock: None,
            counters: None,
        };
        for arg in args {
            let text = String::from_utf8_lossy(arg);
            let (name, value) = text.split_once('=').unwrap_or((&text, ""));
            let number = |unit: u64| {
                (value.parse::<u64>().ok().filter(|number| number.is_multiple_of(unit)))
                    .ok_or(format!("{name} takes a decimal multiple of {unit}, not `{value}`"))
            };
            match name {
                "microcode" => config.microcode = Physical(number(PAGE_SIZE)?),
                "epc" => config.epc = Physical(number(PAGE_SIZE)?),
                "epc-size" => config.epc_size = number(PAGE_SIZE)?,
                "transition-cost" => config.transition_cost = number(1)?,
                "clock" if value == "host" => config.clock = None,
                "clock" if value == "instructions" => config.clock = Some(Clock::Instructions),
                "clock" if value == "slow" => config.clock = Some(Clock::Slow),
                "counters" if !value.is_empty() => {
                    config.counters = Some(OsStr::from_bytes(&arg[name.len() + 1..]).into());
                }
                _ => return Err(format!("unknown argument `{text}`")),
            }
        }
        Ok(config)
    }

    /// The counters live in their file, so that it is right however QEMU ends.
    pub fn open_counters(&self) -> Result<&'static CounterWords, String> {
        match &self.counters {
            Some(path) => map(path).map_err(|error| format!("{}: {error}", path.display())),
            None => Ok(Box::leak(Box::default())),
        }
    }
}

fn map(path: &Path) -> io::Result<&'static CounterWords> {
    let size = size_of::<CounterWords>();
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    file.set_len(size as u64)?;
    let (rights, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: a new mapping at an address of the kernel's choice disturbs no memory.
    let words = unsafe { libc::mmap(ptr::null_mut(), size, rights, libc::MAP_SHARED, fd, 0) };
    if words == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is aligned, large enough, zeroed and never unmapped, and is used only as atomics.
    Ok(unsafe { &*words.cast() })
}
