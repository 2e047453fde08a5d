//! Ids as sgxprof's own PID namespace numbers them. The kernel's helper for that knows only the
//! tasks that are directly in a namespace, and not those in one below it.

use aya_ebpf::Global;
use sgxprof_ebpf::kernel::Field;

use crate::task::{address_of, field};

/// The inode of our namespace, or 0 in the initial one. The verifier then skips all of this file.
#[unsafe(no_mangle)]
static PID_NAMESPACE: Global<u32> = Global::new(0);

/// Linux's MAX_PID_NS_LEVEL.
const MAX_LEVEL: u32 = 32;
/// A `struct upid` is a number and a pointer.
const NUMBER_BYTES: u64 = 16;

#[inline(always)]
pub fn is_nested() -> bool {
    PID_NAMESPACE.load() != 0
}

/// Returns 0 for a task that we cannot see, as in perf's records.
#[inline(never)]
pub fn thread_id(task: u64) -> u32 {
    number_of(task).unwrap_or(0)
}

#[inline(always)]
pub fn process_id(task: u64) -> u32 {
    thread_id(field(task, Field::TaskLeader).unwrap_or(0))
}

/// A task has a number at each level, from the initial namespace down to its own.
#[inline(always)]
fn number_of(task: u64) -> Option<u32> {
    let id: u64 = field(task, Field::TaskId)?;
    let (deepest, numbers): (u32, _) =
        (field(id, Field::IdLevel)?, address_of(id, Field::IdNumbers)?);
    for level in 1..MAX_LEVEL + 1 {
        if level > deepest {
            break;
        }
        let number = numbers.wrapping_add(u64::from(level) * NUMBER_BYTES);
        let inode: u32 = field(field(number, Field::NumberNamespace)?, Field::NamespaceInode)?;
        if inode == PID_NAMESPACE.load() {
            return field(number, Field::NumberValue);
        }
    }
    None
}
