//! SECINFO: what a page is, and what the enclave may do with it.

use super::{Access, Exception, Fields, Rights, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageType {
    Secs = 0,
    Tcs = 1,
    Regular = 2,
    VersionArray = 3,
    Trimmed = 4,
}

const READ: u8 = 1 << 0;
const WRITE: u8 = 1 << 1;
const EXECUTE: u8 = 1 << 2;
const RIGHTS: u8 = READ | WRITE | EXECUTE;
/// EAUG, EMODT and EMODPR each set one of these, and EACCEPT clears them.
const PENDING: u8 = 1 << 3;
const MODIFIED: u8 = 1 << 4;
const RESTRICTED: u8 = 1 << 5;
const CHANGES: u8 = PENDING | MODIFIED | RESTRICTED;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SecInfo {
    pub kind: PageType,
    flags: u8,
}

impl SecInfo {
    pub const SIZE: usize = 64;
    /// What EAUG makes.
    pub const AUGMENTED: Self = Self { kind: PageType::Regular, flags: READ | WRITE | PENDING };

    pub fn without_rights(kind: PageType) -> Self {
        Self { kind, flags: 0 }
    }

    pub fn modified_to(kind: PageType) -> Self {
        Self { kind, flags: MODIFIED }
    }

    pub fn parse(bytes: &[u8; Self::SIZE]) -> Result<Self, Exception> {
        let [flags, kind, reserved @ ..] = *bytes;
        require(flags & !(RIGHTS | CHANGES) == 0 && reserved.is_zero())?;
        let kind = match kind {
            0 => PageType::Secs,
            1 => PageType::Tcs,
            2 => PageType::Regular,
            3 => PageType::VersionArray,
            4 => PageType::Trimmed,
            _ => return Err(Exception::PROTECTION),
        };
        Ok(Self { kind, flags })
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        bytes.put(0, &[self.flags, self.kind as u8]);
        bytes
    }

    pub fn restricted_to(self, other: Self) -> Self {
        Self { flags: self.flags & (other.flags | !RIGHTS) | RESTRICTED, ..self }
    }

    pub fn extended_by(self, other: Self) -> Self {
        Self { flags: self.flags | other.flags & RIGHTS, ..self }
    }

    pub fn accepted(self) -> Self {
        Self { flags: self.flags & RIGHTS, ..self }
    }

    /// No page can be writable but not readable.
    pub fn has_sound_rights(self) -> bool {
        self.flags & (READ | WRITE) != WRITE
    }

    /// Whether the page is out of use until EACCEPT. One that is only restricted is not.
    pub fn awaits_acceptance(self) -> bool {
        self.flags & (PENDING | MODIFIED) != 0
    }

    /// Whether EACCEPT takes it as a request.
    pub fn names_a_change(self) -> bool {
        match self.kind {
            PageType::Regular => self.flags & CHANGES != 0 && self.flags & MODIFIED == 0,
            PageType::Tcs | PageType::Trimmed => self.flags & CHANGES == MODIFIED,
            PageType::Secs | PageType::VersionArray => false,
        }
    }

    /// EACCEPT's comparison, which leaves out the bit for a restriction.
    pub fn matches(self, request: Self) -> bool {
        self.kind == request.kind && (self.flags ^ request.flags) & !RESTRICTED == 0
    }

    /// What the enclave's own code may do with the page now.
    pub fn usable(self) -> Rights {
        let in_use = self.kind == PageType::Regular && !self.awaits_acceptance();
        let has = |right: u8| in_use && self.flags & right != 0;
        Rights { read: has(READ), write: has(WRITE), execute: has(EXECUTE) }
    }

    pub fn allows(self, access: Access) -> bool {
        match access {
            Access::Read => self.usable().read,
            Access::Write => self.usable().write,
        }
    }

    /// Whether such a page lies in an enclave's address range.
    pub fn is_child(self) -> bool {
        matches!(self.kind, PageType::Tcs | PageType::Regular | PageType::Trimmed)
    }
}
