//! Reads the programs' exact counts, which are mapped into our memory.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use aya::maps::Map;
use memmap2::MmapRaw;
use sgxprof_ebpf::counters::{Key, ROWS, Row, SPARE_ROWS};
use sgxprof_ebpf::events::CpuState;

use super::tick_arrays::{element, map_array};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowIndex(u32);

pub struct Counters {
    rows: MmapRaw,
    cpus: MmapRaw,
}

impl Counters {
    pub(super) fn map(rows: Map, cpus: Map, cpu_count: usize) -> Result<Self> {
        Ok(Self {
            rows: map_array::<Row>(rows, ROWS as usize)?,
            cpus: map_array::<CpuState>(cpus, cpu_count)?,
        })
    }

    pub fn set_counting(&self, on: bool) {
        self.set_on_each_cpu(offset_of!(CpuState, counting), on.into());
    }

    pub fn set_interval_factor(&self, factor: u64) {
        self.set_on_each_cpu(offset_of!(CpuState, interval_factor), factor);
    }

    fn set_on_each_cpu(&self, field: usize, value: u64) {
        for at in (field..self.cpus.len()).step_by(size_of::<CpuState>()) {
            word(&self.cpus, at).store(value, Ordering::Release);
        }
    }

    /// Returns the rows that have counted anything. A spare row gets a key with no process and no number.
    pub fn rows(&self) -> impl Iterator<Item = (RowIndex, Row)> {
        let count = |index: &u32| word(&self.rows, row_offset(*index) + offset_of!(Row, count));
        (0..ROWS).filter(move |index| count(index).load(Ordering::Acquire) > 0).map(|index| {
            let mut row: Row = element(&self.rows, index);
            if index < SPARE_ROWS {
                row.key = Key { kind: index, number: Self::NO_NUMBER, ..Key::default() };
            }
            (RowIndex(index), row)
        })
    }

    pub const NO_NUMBER: u64 = u64::MAX - 2;

    /// Clears a row in which nothing counts any more. The tag is its first word, and is cleared last.
    pub fn free(&self, RowIndex(index): RowIndex) {
        for at in (row_offset(index)..row_offset(index + 1)).step_by(8).rev() {
            word(&self.rows, at).store(0, Ordering::Release);
        }
    }
}

fn row_offset(row: u32) -> usize {
    row as usize * size_of::<Row>()
}

fn word(array: &MmapRaw, at: usize) -> &AtomicU64 {
    assert!(at.is_multiple_of(8) && at + 8 <= array.len());
    // SAFETY: the word is aligned and inside the mapping, which outlives the reference.
    unsafe { AtomicU64::from_ptr(array.as_mut_ptr().add(at).cast()) }
}
