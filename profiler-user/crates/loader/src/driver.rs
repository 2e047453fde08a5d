//! Builds an enclave through Linux's SGX driver (`arch/x86/include/uapi/asm/sgx.h`).

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};

use crate::{Access, Offset, PAGE, Plan, Region, Tcs, put, sigstruct};

pub const DEVICE: &str = "/dev/sgx_enclave";

const CREATE: libc::Ioctl = 0x4008_a400;
const ADD_PAGES: libc::Ioctl = 0xc030_a401_u32 as libc::Ioctl;
const INIT: libc::Ioctl = 0x4008_a402;
const PAGE_MEASURE: u64 = 1;

/// Where in the address space an enclave goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    #[default]
    Anywhere,
    /// The enclave has base 0, like Gramine's. Its first page must lie above `vm.mmap_min_addr`.
    AtZero,
}

/// An initialised enclave. Dropping it unmaps it.
pub struct Enclave {
    base: u64,
    size: u64,
    threads: Vec<Tcs>,
    _reservation: Reservation,
    device: File,
}

impl Enclave {
    pub fn load(plan: &Plan, placement: Placement) -> Result<Self> {
        Self::load_signed(plan, placement, &sigstruct(plan))
    }

    /// Loads with the caller's SIGSTRUCT, which EINIT may refuse.
    pub fn load_signed(plan: &Plan, placement: Placement, sigstruct: &[u8; 1808]) -> Result<Self> {
        let device = File::options().read(true).write(true).open(DEVICE);
        let device = device.with_context(|| format!("cannot open {DEVICE}"))?;
        let size = plan.size();
        let (reservation, base) = match placement {
            Placement::Anywhere => {
                let reservation =
                    Reservation::new(0, 2 * size, 0).context("cannot reserve addresses")?;
                let base = reservation.0.start.next_multiple_of(size);
                (reservation, base)
            }
            Placement::AtZero => {
                let first = plan.regions.iter().map(|region| region.offset.0).min().unwrap_or(0);
                ensure!(first > 0, "an enclave at base 0 needs a gap below its image");
                let reservation = Reservation::new(first, size - first, libc::MAP_FIXED_NOREPLACE);
                let advice = "cannot reserve low addresses; leave a larger gap below the image";
                (reservation.context(advice)?, 0)
            }
        };

        let mut secs = Page::ZERO;
        put(&mut secs.0, 0, &size.to_le_bytes());
        put(&mut secs.0, 8, &base.to_le_bytes());
        put(&mut secs.0, 16, &plan.ssa_frame_pages.to_le_bytes());
        put(&mut secs.0, 48, &plan.attributes());
        // SAFETY: the argument is the address of a page, which the driver only reads.
        unsafe { ioctl(&device, CREATE, &mut [secs.0.as_ptr() as u64]) }
            .context("ECREATE failed")?;
        for region in &plan.regions {
            add(&device, region)
                .with_context(|| format!("EADD failed at offset {:#x}", region.offset.0))?;
        }
        // SAFETY: the argument is the address of a whole SIGSTRUCT, which the driver only reads.
        unsafe { ioctl(&device, INIT, &mut [sigstruct.as_ptr() as u64]) }
            .context("EINIT failed")?;

        let threads = plan.regions.iter().filter(|region| region.access == Access::Tcs);
        let threads = threads.map(|region| Tcs(base + region.offset.0)).collect();
        let enclave = Self { base, size, threads, _reservation: reservation, device };
        for region in &plan.regions {
            enclave.map(region.offset, region.bytes.len() as u64, region.access)?;
        }
        Ok(enclave)
    }

    /// Maps a part of the enclave. Where no page was added, the driver adds one when it is first
    /// touched.
    pub fn map(&self, offset: Offset, length: u64, access: Access) -> Result<()> {
        ensure!(offset.0 + length <= self.size, "that lies outside the enclave");
        let (address, device) = (self.address(offset) as *mut _, self.device.as_raw_fd());
        let (protection, flags) = (access.protection(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces a part of our reservation, which nothing else refers to.
        match unsafe { libc::mmap(address, length as usize, protection, flags, device, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error())
                .context("cannot map the enclave; is /dev mounted noexec?"),
            _ => Ok(()),
        }
    }

    pub fn address(&self, offset: Offset) -> u64 {
        self.base + offset.0
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Each TCS, in the plan's order.
    pub fn threads(&self) -> &[Tcs] {
        &self.threads
    }
}

#[derive(Clone)]
#[repr(C, align(4096))]
struct Page([u8; PAGE as usize]);

impl Page {
    const ZERO: Self = Self([0; PAGE as usize]);
}

fn add(device: &File, region: &Region) -> io::Result<()> {
    let mut secinfo = [0; 8];
    secinfo[0] = region.access.secinfo_flags();
    let flags = if region.measured { PAGE_MEASURE } else { 0 };
    // The driver wants its source aligned to a page.
    let mut page = Page::ZERO;
    let offsets = (region.offset.0..).step_by(PAGE as usize);
    for (offset, content) in offsets.zip(region.bytes.chunks(PAGE as usize)) {
        put(&mut page.0, 0, content);
        let mut request = [page.0.as_ptr() as u64, offset, PAGE, secinfo.as_ptr() as u64, flags, 0];
        // SAFETY: this is a `struct sgx_enclave_add_pages` for one live page and a live SECINFO.
        unsafe { ioctl(device, ADD_PAGES, &mut request) }?;
    }
    Ok(())
}

/// # Safety
/// `argument` is the structure that `request` takes, and the addresses in it are valid for that request.
unsafe fn ioctl(device: &File, request: libc::Ioctl, argument: &mut [u64]) -> io::Result<()> {
    // SAFETY: the caller has promised that the argument suits the request.
    match unsafe { libc::ioctl(device.as_raw_fd(), request, argument.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Addresses that are kept for an enclave.
struct Reservation(Range<u64>);

impl Reservation {
    fn new(start: u64, length: u64, flags: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without MAP_FIXED, a new mapping replaces nothing.
        match unsafe { libc::mmap(start as *mut _, length as usize, libc::PROT_NONE, flags, -1, 0) }
        {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start as u64..start as u64 + length)),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no Rust reference points into it.
        unsafe { libc::munmap(self.0.start as *mut _, (self.0.end - self.0.start) as usize) };
    }
}
