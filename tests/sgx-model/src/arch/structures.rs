//! The structures that SGX instructions take (SDM vol. 3D, "Enclave Access Control and Data
//! Structures").

pub use super::sec_info::{PageType, SecInfo};
use super::{AddressSpace, Exception, Fields, FxState, Linear, require};

/// SECS.ATTRIBUTES: flags in the low half, and XFRM in the high.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes(pub u128);

impl Attributes {
    pub const INIT: Self = Self(1 << 0);
    pub const DEBUG: Self = Self(1 << 1);
    pub const MODE_64: Self = Self(1 << 2);
    pub const PROVISION_KEY: Self = Self(1 << 4);
    pub const EINITTOKEN_KEY: Self = Self(1 << 5);
    pub const AEX_NOTIFY: Self = Self(1 << 10);
    const XFRM: u128 = (FxState::COMPONENTS as u128) << 64;
    /// Every enclave has these: 32-bit enclaves are not modelled.
    pub const REQUIRED: Self = Self(Self::MODE_64.0 | Self::XFRM);
    pub const SUPPORTED: Self = Self(
        Self::REQUIRED.0
            | Self::DEBUG.0
            | Self::PROVISION_KEY.0
            | Self::EINITTOKEN_KEY.0
            | Self::AEX_NOTIFY.0,
    );

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// The only bit of MISCSELECT: report #GP and #PF to the enclave, with details.
pub const MISC_EXINFO: u32 = 1;

/// The fields of a SECS that software sets.
#[derive(Clone, Debug)]
pub struct Secs {
    pub size: u64,
    pub base: Linear,
    pub ssa_frame_pages: u32,
    pub misc_select: u32,
    pub attributes: Attributes,
}

impl Secs {
    /// The log of the largest size of an enclave.
    pub const SIZE_BITS: u32 = 47;

    pub fn parse(page: &[u8; 4096]) -> Result<Self, Exception> {
        let secs = Self {
            size: page.u64(0),
            base: Linear(page.u64(8)),
            ssa_frame_pages: page.u32(16),
            misc_select: page.u32(20),
            attributes: Attributes(page.u128(48)),
        };
        require(secs.size.is_power_of_two() && (8192..1 << Self::SIZE_BITS).contains(&secs.size))?;
        require(secs.base.is_canonical() && secs.base.0.is_multiple_of(secs.size))?;
        require(secs.ssa_frame_pages > 0 && secs.misc_select & !MISC_EXINFO == 0)?;
        require(secs.attributes.has(Attributes::REQUIRED))?;
        require(Attributes::SUPPORTED.has(secs.attributes))?;
        let reserved = [24..48, 96..128, 160..256, 260..4096];
        require(reserved.into_iter().all(|part| page[part].is_zero()))?;
        Ok(secs)
    }

    /// How far `address` lies from the base, if it is in the enclave.
    pub fn offset_of(&self, address: Linear) -> Option<u64> {
        address.0.checked_sub(self.base.0).filter(|&offset| offset < self.size)
    }
}

/// The architectural fields of a thread control structure. Offsets count from the enclave's base.
#[derive(Clone, Debug)]
pub struct Tcs {
    pub flags: u64,
    pub ssa_offset: u64,
    pub current_ssa: u32,
    pub ssa_count: u32,
    pub entry_offset: u64,
    pub fs_offset: u64,
    pub gs_offset: u64,
}

impl Tcs {
    pub const SIZE: usize = 72;
    pub const STATE: u64 = 0;
    pub const FLAGS: u64 = 8;
    pub const CSSA: u64 = 24;
    pub const AEP: u64 = 40;
    pub const DEBUG_OPT_IN: u64 = 1 << 0;
    pub const AEX_NOTIFY: u64 = 1 << 1;
    pub const RESERVED_FLAGS: u64 = !(Self::DEBUG_OPT_IN | Self::AEX_NOTIFY);

    pub fn parse(bytes: &[u8]) -> Self {
        Self {
            flags: bytes.u64(Self::FLAGS as usize),
            ssa_offset: bytes.u64(16),
            current_ssa: bytes.u32(Self::CSSA as usize),
            ssa_count: bytes.u32(28),
            entry_offset: bytes.u64(32),
            fs_offset: bytes.u64(48),
            gs_offset: bytes.u64(56),
        }
    }
}

/// PAGEINFO: the operands of an instruction that moves a page into or out of the EPC.
pub struct PageInfo {
    pub address: Linear,
    pub contents: Linear,
    /// A SECINFO or a PCMD.
    pub metadata: Linear,
    pub secs: Linear,
}

impl PageInfo {
    pub fn read(space: &AddressSpace, at: u64, metadata_alignment: u64) -> Result<Self, Exception> {
        let bytes: [u8; 32] = space.read(Linear::aligned(at, 32)?)?;
        Ok(Self {
            address: Linear::aligned(bytes.u64(0), 4096)?,
            contents: Linear::aligned(bytes.u64(8), 4096)?,
            metadata: Linear::aligned(bytes.u64(16), metadata_alignment)?,
            secs: Linear::aligned(bytes.u64(24), 4096)?,
        })
    }
}
