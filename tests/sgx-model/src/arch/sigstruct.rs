//! SIGSTRUCT: the signed statement of what an enclave must be.

use std::ops::Range;

use num_bigint::BigUint;
use sha2::{Digest, Sha256};

use super::Fields;
use super::structures::Secs;

pub const SIZE: usize = 1808;

const HEADER: [u8; 16] = [6, 0, 0, 0, 0xe1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0];
const HEADER_2: [u8; 16] = [1, 1, 0, 0, 0x60, 0, 0, 0, 0x60, 0, 0, 0, 1, 0, 0, 0];
const INTEL: u32 = 0x8086;
const KEY_SIZE: usize = 384;
const MODULUS: usize = 128;
const EXPONENT: usize = 512;
const SIGNATURE: usize = 516;
const Q1: usize = 1040;
const Q2: usize = 1424;
const SIGNED: [Range<usize>; 2] = [0..128, 900..1028];
/// The DER prefix of a SHA-256 digest (RFC 8017, section 9.2).
const DIGEST_INFO: &[u8] =
    b"\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20";

pub struct SigStruct(pub [u8; SIZE]);

impl SigStruct {
    pub fn is_well_formed(&self) -> bool {
        let bytes = &self.0;
        // Bit 31 of the header's last field marks a debug signature of Intel's own.
        bytes[..12] == HEADER[..12]
            && bytes.u32(12) << 1 == 0
            && matches!(bytes.u32(16), 0 | INTEL)
            && bytes.array(24) == HEADER_2
            && bytes.u32(EXPONENT) == 3
            && [44..128, 910..912, 992..1008, 1028..Q1]
                .into_iter()
                .all(|part| bytes[part].is_zero())
    }

    /// Checks the RSA signature as the CPU does, which has no division and relies on Q1 and Q2.
    pub fn has_good_signature(&self) -> bool {
        let number = |offset| BigUint::from_bytes_le(&self.0[offset..offset + KEY_SIZE]);
        let (modulus, signature) = (number(MODULUS), number(SIGNATURE));
        let reduce = |product: BigUint, quotient: usize| {
            let multiple = number(quotient) * &modulus;
            (product >= multiple).then(|| product - multiple).filter(|rest| rest < &modulus)
        };
        let cube =
            reduce(&signature * &signature, Q1).and_then(|square| reduce(square * &signature, Q2));
        cube == Some(self.padded_digest())
    }

    fn padded_digest(&self) -> BigUint {
        let digest = Sha256::digest(SIGNED.map(|part| &self.0[part]).concat());
        let padding = vec![0xff; KEY_SIZE - 3 - DIGEST_INFO.len() - digest.len()];
        BigUint::from_bytes_be(&[&[0, 1], &padding[..], &[0], DIGEST_INFO, &digest].concat())
    }

    /// Whether the enclave's MISCSELECT and attributes are as signed, in the bits that are masked.
    pub fn allows(&self, secs: &Secs) -> bool {
        (secs.misc_select ^ self.0.u32(900)) & self.0.u32(904) == 0
            && (secs.attributes.0 ^ self.0.u128(928)) & self.0.u128(944) == 0
    }

    pub fn measurement(&self) -> [u8; 32] {
        self.0.array(960)
    }

    /// MRSIGNER.
    pub fn signer(&self) -> [u8; 32] {
        Sha256::digest(&self.0[MODULUS..MODULUS + KEY_SIZE]).into()
    }

    pub fn product(&self) -> u16 {
        self.0.u16(1024)
    }

    pub fn security_version(&self) -> u16 {
        self.0.u16(1026)
    }
}
