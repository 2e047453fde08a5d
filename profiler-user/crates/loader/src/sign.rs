//! The SIGSTRUCT that EINIT checks: RSA-3072 with exponent 3, PKCS #1 v1.5 and SHA-256.
//!
//! The key is made from the two largest suitable primes below 2^1536, so anybody can derive it.
//! It lets a test enclave load, and vouches for nothing.

use num_bigint::BigUint;
use sha2::{Digest, Sha256};

use crate::{Plan, put};

const SIZE: usize = 1808;
const KEY_BYTES: usize = 384;
const EXPONENT: u32 = 3;

const HEADER: [u8; 16] = [6, 0, 0, 0, 0xe1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0];
const HEADER2: [u8; 16] = [1, 1, 0, 0, 0x60, 0, 0, 0, 0x60, 0, 0, 0, 1, 0, 0, 0];
/// The DER prefix of a SHA-256 digest (RFC 8017, section 9.2).
const DIGEST_INFO: [u8; 19] =
    [0x30, 0x31, 0x30, 0x0d, 6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1, 5, 0, 4, 0x20];

const AT_HEADER2: usize = 24;
const AT_MODULUS: usize = 128;
const AT_EXPONENT: usize = 512;
const AT_SIGNATURE: usize = 516;
const AT_MISCSELECT: usize = 900;
const AT_MISCMASK: usize = 904;
const AT_ATTRIBUTES: usize = 928;
const AT_ATTRIBUTE_MASK: usize = 944;
const AT_ENCLAVE_HASH: usize = 960;
const AT_Q1: usize = 1040;
const AT_Q2: usize = 1424;

/// Signs the plan's measurement and attributes.
pub fn sigstruct(plan: &Plan) -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    put(&mut bytes, 0, &HEADER);
    put(&mut bytes, AT_HEADER2, &HEADER2);
    put(&mut bytes, AT_MISCMASK, &[0xff; 4]);
    put(&mut bytes, AT_ATTRIBUTES, &plan.attributes());
    put(&mut bytes, AT_ATTRIBUTE_MASK, &[0xff; 16]);
    put(&mut bytes, AT_ENCLAVE_HASH, &plan.measurement());

    let [p, q] = primes();
    let modulus = &p * &q;
    let signature = cube_root(&padded_digest(&bytes), &p, &q);
    // With these two quotients the CPU checks the signature without dividing.
    let square = &signature * &signature;
    let q1 = &square / &modulus;
    let q2 = square % &modulus * &signature / &modulus;

    put(&mut bytes, AT_MODULUS, &modulus.to_bytes_le());
    put(&mut bytes, AT_EXPONENT, &EXPONENT.to_le_bytes());
    put(&mut bytes, AT_SIGNATURE, &signature.to_bytes_le());
    put(&mut bytes, AT_Q1, &q1.to_bytes_le());
    put(&mut bytes, AT_Q2, &q2.to_bytes_le());
    bytes
}

/// Both primes leave 2 when divided by 3, as an exponent of 3 needs.
fn primes() -> [BigUint; 2] {
    [7769_u32, 8333].map(|gap| (BigUint::from(1_u32) << (4 * KEY_BYTES)) - gap)
}

/// The RSA private operation, by the Chinese remainder theorem.
fn cube_root(message: &BigUint, p: &BigUint, q: &BigUint) -> BigUint {
    let root_modulo =
        |prime: &BigUint| message.modpow(&((prime * 2_u32 - 1_u32) / EXPONENT), prime);
    let (modulo_p, modulo_q) = (root_modulo(p), root_modulo(q));
    let inverse = q.modinv(p).expect("distinct primes share no factor");
    (modulo_p + p - &modulo_q) * inverse % p * q + modulo_q
}

/// The number that is signed: the padded hash of the header and the body.
fn padded_digest(sigstruct: &[u8; SIZE]) -> BigUint {
    let digest = Sha256::new()
        .chain_update(&sigstruct[..128])
        .chain_update(&sigstruct[AT_MISCSELECT..][..128])
        .finalize();
    let tail = [&[0][..], &DIGEST_INFO, &digest].concat();
    let mut padded = [0xff; KEY_BYTES];
    put(&mut padded, 0, &[0, 1]);
    put(&mut padded, KEY_BYTES - tail.len(), &tail);
    BigUint::from_bytes_be(&padded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_passes_the_check_that_einit_makes() {
        let bytes = sigstruct(&Plan { debug: true, ssa_frame_pages: 1, regions: vec![] });
        let [modulus, signature, q1, q2] = [AT_MODULUS, AT_SIGNATURE, AT_Q1, AT_Q2]
            .map(|at| BigUint::from_bytes_le(&bytes[at..][..KEY_BYTES]));
        assert_eq!(modulus.bits(), 3072);
        let square = &signature * &signature - q1 * &modulus;
        assert!(square < modulus);
        assert_eq!(square * signature - q2 * modulus, padded_digest(&bytes));
    }
}
