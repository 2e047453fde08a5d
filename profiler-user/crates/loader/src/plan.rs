//! An enclave's pages and attributes, and their measurement (Intel SDM vol. 3D: ECREATE, EADD, EEXTEND).

use sha2::{Digest, Sha256};

use crate::put;

pub const PAGE: u64 = 4096;

/// This XFRM has x87 and SSE. Every CPU with SGX allows it, and its state fits an SSA frame of one
/// page.
const XFRM: u64 = 0b11;
const ATTRIBUTE_DEBUG: u64 = 1 << 1;
const ATTRIBUTE_MODE64BIT: u64 = 1 << 2;
const EEXTEND_CHUNK: usize = 256;

/// A distance from the enclave's base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offset(pub u64);

/// The address of a TCS in a loaded enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcs(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
    ReadExecute,
    ReadWriteExecute,
    Tcs,
}

impl Access {
    /// The protection that the host maps such pages with.
    pub(crate) fn protection(self) -> i32 {
        match self {
            Self::Read => libc::PROT_READ,
            Self::ReadWrite | Self::Tcs => libc::PROT_READ | libc::PROT_WRITE,
            Self::ReadExecute => libc::PROT_READ | libc::PROT_EXEC,
            Self::ReadWriteExecute => libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC,
        }
    }

    /// SECINFO.FLAGS has the page type in bits 8 to 15, and R, W and X in the bits that mmap has
    /// them in.
    pub(crate) fn secinfo_flags(self) -> u64 {
        match self {
            Self::Tcs => 1 << 8,
            _ => 2 << 8 | self.protection() as u64,
        }
    }
}

/// Adjacent pages of one kind.
#[derive(Clone, Debug)]
pub struct Region {
    pub offset: Offset,
    pub access: Access,
    /// The content, which fills whole pages.
    pub bytes: Vec<u8>,
    /// Whether the content counts towards MRENCLAVE. The pages' place and access always do.
    pub measured: bool,
}

impl Region {
    /// Measured pages that hold `content` and then zeros.
    pub fn new(offset: Offset, access: Access, content: &[u8]) -> Self {
        let mut bytes = content.to_vec();
        bytes.resize(content.len().next_multiple_of(PAGE as usize), 0);
        Self { offset, access, bytes, measured: true }
    }

    /// Writable pages with unmeasured content, as for a stack or a heap.
    pub fn scratch(offset: Offset, pages: u64) -> Self {
        let bytes = vec![0; (pages * PAGE) as usize];
        Self { offset, access: Access::ReadWrite, bytes, measured: false }
    }

    pub fn tcs(offset: Offset, fields: &TcsFields) -> Self {
        let mut tcs = [0; 72];
        put(&mut tcs, 16, &fields.ssa.0.to_le_bytes());
        put(&mut tcs, 28, &fields.ssa_frames.to_le_bytes());
        put(&mut tcs, 32, &fields.entry.0.to_le_bytes());
        put(&mut tcs, 48, &fields.fs_base.0.to_le_bytes());
        put(&mut tcs, 56, &fields.gs_base.0.to_le_bytes());
        // FSLIMIT and GSLIMIT matter to 32-bit enclaves only. Their low 12 bits are to be set.
        put(&mut tcs, 64, &0xfff_u32.to_le_bytes());
        put(&mut tcs, 68, &0xfff_u32.to_le_bytes());
        Self::new(offset, Access::Tcs, &tcs)
    }

    pub fn end(&self) -> Offset {
        Offset(self.offset.0 + self.bytes.len() as u64)
    }
}

/// What software sets in a TCS.
#[derive(Clone, Copy, Debug)]
pub struct TcsFields {
    pub entry: Offset,
    pub ssa: Offset,
    pub ssa_frames: u32,
    pub fs_base: Offset,
    pub gs_base: Offset,
}

/// Everything that decides an enclave's identity.
#[derive(Clone, Debug)]
pub struct Plan {
    pub debug: bool,
    pub ssa_frame_pages: u32,
    /// Pages are added in this order.
    pub regions: Vec<Region>,
}

impl Plan {
    /// SECS.SIZE is a power of two, and at least two pages.
    pub fn size(&self) -> u64 {
        let ends = self.regions.iter().map(|region| region.end().0);
        ends.fold(2 * PAGE, u64::max).next_power_of_two()
    }

    /// The ATTRIBUTES structure of SECS and SIGSTRUCT.
    pub(crate) fn attributes(&self) -> [u8; 16] {
        let flags = ATTRIBUTE_MODE64BIT | if self.debug { ATTRIBUTE_DEBUG } else { 0 };
        (u128::from(XFRM) << 64 | u128::from(flags)).to_le_bytes()
    }

    /// Computes MRENCLAVE.
    pub fn measurement(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        let geometry: [&[u8]; 2] =
            [&self.ssa_frame_pages.to_le_bytes(), &self.size().to_le_bytes()];
        hash.update(record(b"ECREATE\0", &geometry));
        for region in &self.regions {
            let flags = region.access.secinfo_flags().to_le_bytes();
            let offsets = (region.offset.0..).step_by(EEXTEND_CHUNK);
            for (offset, chunk) in offsets.zip(region.bytes.chunks(EEXTEND_CHUNK)) {
                if offset % PAGE == 0 {
                    hash.update(record(b"EADD\0\0\0\0", &[&offset.to_le_bytes(), &flags]));
                }
                if region.measured {
                    hash.update(record(b"EEXTEND\0", &[&offset.to_le_bytes()]));
                    hash.update(chunk);
                }
            }
        }
        hash.finalize().into()
    }
}

/// The block that an instruction adds to the measurement.
fn record(tag: &[u8; 8], fields: &[&[u8]]) -> [u8; 64] {
    let mut block = [0; 64];
    put(&mut block, 0, tag);
    put(&mut block, 8, &fields.concat());
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(content: u8, measured: bool) -> Plan {
        let region = Region { measured, ..Region::new(Offset(PAGE), Access::Read, &[content]) };
        Plan { debug: true, ssa_frame_pages: 1, regions: vec![region] }
    }

    #[test]
    fn only_measured_content_changes_the_measurement() {
        assert_ne!(plan(1, true).measurement(), plan(2, true).measurement());
        assert_eq!(plan(1, false).measurement(), plan(2, false).measurement());
    }
}
