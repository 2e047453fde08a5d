//! The leaves for local attestation and sealing.
//!
//! A key depends on the same inputs as on hardware, but on no secret: it protects nothing. Reports
//! carry a true AES-CMAC, since enclaves check that themselves.

use aes::Aes128;
use cmac::{Cmac, Mac};
use sha2::{Digest, Sha256};

use crate::arch::structures::{Attributes, Secs};
use crate::arch::{Access, AddressSpace, Exception, Fields, Linear, Physical, Registers, require};
use crate::sgx::Sgx;
use crate::sgx::enclave::{EnclaveId, Identity};
use crate::sgx::status::Status;

type Key = [u8; 16];

const CPU_VERSION: [u8; 16] = [1; 16];
const REPORT_KEY_ID: [u8; 32] = [0x5a; 32];

const EINITTOKEN_KEY: u16 = 0;
const PROVISION_KEY: u16 = 1;
const PROVISION_SEAL_KEY: u16 = 2;
const REPORT_KEY: u16 = 3;
const SEAL_KEY: u16 = 4;

const BIND_MEASUREMENT: u16 = 1;
const BIND_SIGNER: u16 = 2;

impl Sgx {
    /// Writes a REPORT to rdx, with the data at rcx, for the enclave that the TARGETINFO at rbx names.
    pub(super) fn ereport(
        &self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<(), Exception> {
        let target: [u8; 56] =
            space.memory.array(self.operand(id, space, registers.rbx, 512, Access::Read)?);
        let data: [u8; 64] =
            space.memory.array(self.operand(id, space, registers.rcx, 128, Access::Read)?);
        let output = self.operand(id, space, registers.rdx, 512, Access::Write)?;
        let (secs, identity) = self.running(id);

        let mut report = [0; 432];
        report.put(0, &CPU_VERSION);
        report.put(16, &secs.misc_select.to_le_bytes());
        report.put(48, &secs.attributes.0.to_le_bytes());
        report.put(64, &identity.measurement);
        report.put(128, &identity.signer);
        report.put(256, &identity.product.to_le_bytes());
        report.put(258, &identity.security_version.to_le_bytes());
        report.put(320, &data);
        let key = report_key(
            &target.array(0),
            Attributes(target.u128(32)),
            target.u32(52),
            &REPORT_KEY_ID,
        );
        let mac = Cmac::<Aes128>::new(&key.into()).chain_update(&report[..384]).finalize();
        report.put(384, &REPORT_KEY_ID);
        report.put(416, &mac.into_bytes());
        space.memory.write(output, &report);
        Ok(())
    }

    /// Writes to rcx the key that the KEYREQUEST at rbx asks for.
    pub(super) fn egetkey(
        &self,
        id: EnclaveId,
        registers: &Registers,
        space: &AddressSpace,
    ) -> Result<Status, Exception> {
        let request: [u8; 512] =
            space.memory.array(self.operand(id, space, registers.rbx, 512, Access::Read)?);
        let output = self.operand(id, space, registers.rcx, 16, Access::Write)?;
        require(request.u16(2) & !(BIND_MEASUREMENT | BIND_SIGNER) == 0)?;
        require(request.u16(6) == 0 && request[76..].is_zero())?;
        let (secs, identity) = self.running(id);
        Ok(match requested_key(&request, secs, identity) {
            Ok(key) => {
                space.memory.write(output, &key);
                Status::Success
            }
            Err(refusal) => refusal,
        })
    }

    /// An operand in the enclave. Its alignment keeps it within one page.
    pub(super) fn operand(
        &self,
        id: EnclaveId,
        space: &AddressSpace,
        address: u64,
        alignment: u64,
        access: Access,
    ) -> Result<Physical, Exception> {
        let address = Linear::aligned(address, alignment)?;
        require(self.epc.enclave(id).secs.offset_of(address).is_some())?;
        self.epc.enclave_memory(space, id, address, access)
    }

    fn running(&self, id: EnclaveId) -> (&Secs, &Identity) {
        let enclave = self.epc.enclave(id);
        let identity = enclave.identity.as_ref();
        (&enclave.secs, identity.expect("only an initialised enclave is entered"))
    }
}

fn requested_key(request: &[u8; 512], secs: &Secs, identity: &Identity) -> Result<Key, Status> {
    let (name, policy, security_version) = (request.u16(0), request.u16(2), request.u16(4));
    let (cpu_version, key_id) = (request.array::<16>(8), request.array(40));
    let (attribute_mask, misc_mask) = (request.u128(24), request.u32(72));
    let (needed, policy, key_id) = match name {
        REPORT_KEY => {
            return Ok(report_key(
                &identity.measurement,
                secs.attributes,
                secs.misc_select,
                &key_id,
            ));
        }
        SEAL_KEY => (Attributes::INIT, policy, key_id),
        EINITTOKEN_KEY => (Attributes::EINITTOKEN_KEY, BIND_SIGNER, key_id),
        PROVISION_KEY | PROVISION_SEAL_KEY => (Attributes::PROVISION_KEY, BIND_SIGNER, [0; 32]),
        _ => return Err(Status::InvalidKeyName),
    };
    if !secs.attributes.has(needed) {
        return Err(Status::InvalidAttribute);
    }
    if cpu_version.iter().zip(CPU_VERSION).any(|(&asked, own)| asked > own) {
        return Err(Status::InvalidCpuVersion);
    }
    if security_version > identity.security_version {
        return Err(Status::InvalidSecurityVersion);
    }
    // No mask hides DEBUG, so a debug enclave never gets a production enclave's keys.
    let attributes =
        secs.attributes.0 & (attribute_mask | Attributes::INIT.0 | Attributes::DEBUG.0);
    let bound = |bit: u16, value: [u8; 32]| if policy & bit == 0 { [0; 32] } else { value };
    Ok(derive(&[
        [name, policy, identity.product, security_version].map(u16::to_le_bytes).as_flattened(),
        [attributes, attribute_mask].map(u128::to_le_bytes).as_flattened(),
        [secs.misc_select & misc_mask, misc_mask].map(u32::to_le_bytes).as_flattened(),
        &cpu_version,
        &key_id,
        &bound(BIND_MEASUREMENT, identity.measurement),
        &bound(BIND_SIGNER, identity.signer),
    ]))
}

fn report_key(
    measurement: &[u8; 32],
    attributes: Attributes,
    misc_select: u32,
    key_id: &[u8; 32],
) -> Key {
    let (attributes, misc_select) = (attributes.0.to_le_bytes(), misc_select.to_le_bytes());
    derive(&[&REPORT_KEY.to_le_bytes(), measurement, &attributes, &misc_select, key_id])
}

fn derive(inputs: &[&[u8]]) -> Key {
    Sha256::digest(inputs.concat()).array(0)
}
