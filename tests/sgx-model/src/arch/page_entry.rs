//! An entry of a page table, and the rights that the model has withheld from it.

use super::Physical;

pub(super) const PRESENT: u64 = 1 << 0;
pub(super) const WRITABLE: u64 = 1 << 1;
pub(super) const USER: u64 = 1 << 2;
pub(super) const ACCESSED: u64 = 1 << 5;
pub(super) const LARGE: u64 = 1 << 7;
pub(super) const FRAME: u64 = 0x000f_ffff_ffff_f000;
const NO_EXECUTE: u64 = 1 << 63;

/// In a page fault's error code, which otherwise uses the bits of an entry.
const INSTRUCTION_FETCH: u32 = 1 << 4;

/// Each right's bit, and the bit that says that the model has flipped it. The CPU and Linux both
/// ignore the latter, and Linux clears it whenever it sets the rights anew.
const MARKS: [(u64, u64); 3] = [(USER, 1 << 52), (WRITABLE, 1 << 53), (NO_EXECUTE, 1 << 54)];

/// What user mode may do with a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Rights {
    /// Whether they cover the access that caused a page fault.
    pub fn cover(self, error_code: u32) -> bool {
        match error_code {
            code if code & INSTRUCTION_FETCH != 0 => self.execute,
            code if u64::from(code) & WRITABLE != 0 => self.write,
            _ => self.read,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageEntry(pub u64);

impl PageEntry {
    pub fn frame(self) -> Physical {
        Physical(self.0 & FRAME)
    }

    pub fn rights(self) -> Rights {
        let read = self.0 & USER != 0;
        let (write, execute) = (self.0 & WRITABLE != 0, self.0 & NO_EXECUTE == 0);
        Rights { read, write: read && write, execute: read && execute }
    }

    /// The entry as the kernel wrote it.
    pub fn original(self) -> Self {
        let marked = MARKS.into_iter().filter(|(_, mark)| self.0 & mark != 0);
        Self(marked.fold(self.0, |entry, (bit, mark)| entry ^ bit ^ mark))
    }

    /// The kernel's entry, less what `limit` forbids. Paging cannot forbid reading alone.
    pub fn limited_to(self, limit: Rights) -> Self {
        let original = self.original();
        let granted = original.rights();
        let excess = [
            granted.read && !limit.read && !limit.execute,
            granted.write && !limit.write,
            granted.execute && !limit.execute,
        ];
        let withheld = MARKS.into_iter().zip(excess).filter(|&(_, excess)| excess);
        Self(withheld.fold(original.0, |entry, ((bit, mark), _)| entry ^ bit ^ mark))
    }

    /// Whether it lacks a right that `other` has.
    pub fn is_stricter_than(self, other: Self) -> bool {
        let (own, other) = (self.rights(), other.rights());
        other.read & !own.read | other.write & !own.write | other.execute & !own.execute
    }
}
