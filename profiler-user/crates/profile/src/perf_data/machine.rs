//! Where and how a recording was made.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use sgxprof_core::sampler::record::Fields;

use super::records::Bytes;

const PREFACE_MAGIC: &[u8] = b"SGXFIRST";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    pub hostname: OsString,
    pub kernel_release: OsString,
    pub cpus_available: u32,
    pub cpus_online: u32,
    pub command_line: Vec<OsString>,
}

impl Machine {
    /// Returns the bytes that go between the attributes and the records, where no other reader
    /// looks. perf's own place for them is after the last record, which a killed recording never reaches.
    pub(super) fn preface(&self) -> Vec<u8> {
        let mut out = Bytes::default();
        out.raw(PREFACE_MAGIC).string(self.hostname.as_bytes());
        out.string(self.kernel_release.as_bytes()).u32(self.cpus_available).u32(self.cpus_online);
        out.strings(&self.command_line);
        out.0.resize(out.0.len().next_multiple_of(8), 0);
        out.0
    }

    pub(super) fn of_preface(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes.strip_prefix(PREFACE_MAGIC)?);
        Some(Self {
            hostname: string(&mut fields)?,
            kernel_release: string(&mut fields)?,
            cpus_available: fields.u32()?,
            cpus_online: fields.u32()?,
            command_line: strings(&mut fields)?,
        })
    }
}

pub(super) fn string(fields: &mut Fields) -> Option<OsString> {
    let len = fields.u32()?;
    Some(OsStr::from_bytes(Fields(fields.bytes(len.into())?).text()).into())
}

pub(super) fn strings(fields: &mut Fields) -> Option<Vec<OsString>> {
    (0..fields.u32()?).map(|_| string(fields)).collect()
}
