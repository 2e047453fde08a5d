//! What the CPU keeps in a SECS page, out of software's sight.

use std::mem;

use sha2::{Digest, Sha256};

use crate::arch::structures::{Attributes, Secs};
use crate::arch::{Fields, Linear, Physical};

/// Never reused, so that an evicted page cannot be loaded into another enclave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EnclaveId(pub u64);

/// The number of ETRACKs so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

/// What EINIT establishes.
#[derive(Clone, Debug)]
pub struct Identity {
    pub measurement: [u8; 32],
    pub signer: [u8; 32],
    pub product: u16,
    pub security_version: u16,
}

pub struct Enclave {
    pub secs: Secs,
    /// `None` until EINIT.
    pub identity: Option<Identity>,
    /// How many of its pages are in the EPC, besides the SECS.
    pub children: u64,
    log: Sha256,
    epoch: Epoch,
    /// The TCS of each thread that is inside, and when it came in.
    threads: Vec<(Physical, Epoch)>,
    /// The pages whose page table entries may allow too much: those that the kernel has changed,
    changed: Vec<Linear>,
    /// and for a TCS the one that it last faulted on.
    faults: Vec<(Linear, Linear)>,
}

impl Enclave {
    pub fn new(secs: Secs) -> Self {
        let fields = [&secs.ssa_frame_pages.to_le_bytes()[..], &secs.size.to_le_bytes()].concat();
        let mut enclave = Self {
            secs,
            identity: None,
            children: 0,
            log: Sha256::new(),
            epoch: Epoch::default(),
            threads: Vec::new(),
            changed: Vec::new(),
            faults: Vec::new(),
        };
        enclave.measure(b"ECREATE\0", &fields, &[]);
        enclave
    }

    pub fn is_debug(&self) -> bool {
        self.secs.attributes.has(Attributes::DEBUG)
    }

    /// Adds a 64-byte record to the measurement, and then `contents`.
    pub fn measure(&mut self, tag: &[u8; 8], fields: &[u8], contents: &[u8]) {
        let mut record = [0; 64];
        record.put(0, tag);
        record.put(8, fields);
        self.log.update(record);
        self.log.update(contents);
    }

    pub fn measurement(&self) -> [u8; 32] {
        self.log.clone().finalize().into()
    }

    pub fn is_active(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn is_busy(&self, tcs: Physical) -> bool {
        self.threads.iter().any(|&(busy, _)| busy == tcs)
    }

    pub fn enter(&mut self, tcs: Physical) {
        self.threads.push((tcs, self.epoch));
    }

    pub fn leave(&mut self, tcs: Physical) {
        self.threads.retain(|&(busy, _)| busy != tcs);
    }

    pub fn note_change(&mut self, page: Linear) {
        self.changed.push(page);
    }

    pub fn note_fault(&mut self, tcs: Linear, page: Linear) {
        self.faults.push((tcs, page));
    }

    /// The pages to guard before a thread enters through `tcs`.
    pub fn take_unguarded(&mut self, tcs: Linear) -> Vec<Linear> {
        let mut pages = mem::take(&mut self.changed);
        let own = self.faults.extract_if(.., |&mut (faulted, _)| faulted == tcs);
        pages.extend(own.map(|(_, page)| page));
        pages
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Starts a new epoch, unless a thread from before the present one is still inside.
    pub fn track(&mut self) -> bool {
        let complete = self.threads.iter().all(|&(_, entered)| entered == self.epoch);
        self.epoch.0 += u64::from(complete);
        complete
    }

    /// Whether no CPU can still hold a translation for a page that was blocked or changed in
    /// `epoch`.
    pub fn has_tracked(&self, epoch: Epoch) -> bool {
        self.epoch > epoch && self.threads.iter().all(|&(_, entered)| entered > epoch)
    }
}
