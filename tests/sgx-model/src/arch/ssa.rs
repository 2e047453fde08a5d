//! The end of a state save area frame: GPRSGX, and below it EXINFO.

use super::{Exception, Fields, Registers, Vector};

pub const GPR_SIZE: usize = 184;
const RFLAGS: usize = 128;
const RIP: usize = 136;
/// The host's rsp and rbp, one after the other.
pub const URSP: usize = 144;
const EXIT_INFO: usize = 160;
/// Bit 0 of this byte asks for AEX-Notify. Only the enclave writes it.
pub const AEX_NOTIFY: usize = 167;
const FS_BASE: usize = 168;
const GS_BASE: usize = 176;

pub const EXINFO_SIZE: usize = 16;

/// Stores `registers` and EXITINFO, and leaves URSP and URBP as they are.
pub fn save(gpr: &mut [u8; GPR_SIZE], registers: &Registers, reported: Option<Vector>) {
    gpr.put_words(0, &registers.general());
    gpr.put_words(RFLAGS, &[registers.rflags, registers.rip]);
    gpr.put(EXIT_INFO, &reported.map_or(0, exit_info).to_le_bytes());
    gpr.put_words(FS_BASE, &[registers.fs_base, registers.gs_base]);
}

pub fn load(gpr: &[u8; GPR_SIZE]) -> Registers {
    Registers {
        rflags: gpr.u64(RFLAGS),
        rip: gpr.u64(RIP),
        fs_base: gpr.u64(FS_BASE),
        gs_base: gpr.u64(GS_BASE),
        ..Registers::from_general(std::array::from_fn(|index| gpr.u64(8 * index)))
    }
}

fn exit_info(vector: Vector) -> u32 {
    let (valid, hardware, software) = (1 << 31, 3 << 8, 6 << 8);
    let kind = if vector == Vector::BREAKPOINT { software } else { hardware };
    valid | kind | u32::from(vector.0)
}

pub fn exinfo(exception: &Exception) -> [u8; EXINFO_SIZE] {
    let mut bytes = [0; EXINFO_SIZE];
    let address = exception.address.unwrap_or_default();
    bytes.put_words(0, &[address.0, exception.error_code.unwrap_or(0).into()]);
    bytes
}
