//! The exact counts that the programs keep. User space sees them as plain memory: a system call on
//! a map makes the kernel skip our programs on that CPU for as long as it lasts.

numbered! {
    /// What a row counts.
    pub enum Kind {
        /// The scope is a TCS or 0, and the number is the runtime's.
        Ecall = 1,
        Ocall,
        SwitchlessEcall,
        SwitchlessOcall,
        /// The number is a [`crate::thread::Cause`].
        Aex,
        /// The scope is an enclave's base, as for the other kinds that count pages. The number is a
        /// [`Fault`].
        Fault,
        /// A request to the driver, by its number.
        Request,
        /// The number is a [`Phase`].
        PageIn,
        Eviction,
        PageAdded,
        /// The number is a [`NthFault`].
        Pages,
        /// The number is a system call's, or one of the `WAIT_` constants.
        Sleep,
        Runnable,
        /// Time for which one of our threads had the CPU instead.
        Displaced,
        /// A page that was touched for the first time. The scope is its enclave's base.
        Touch,
        /// A slow call or wait whose stack was not taken. The number is its [`Event`].
        SlowMissed,
        /// A call of this [`Event`] that ended but had not been seen to begin.
        Unmatched,
    }
}

numbered! {
    /// What a user asks for. Each is sampled at a rate of its own.
    pub enum Event {
        Cpu = 0,
        Ocall,
        Ecall,
        Aex,
        Epc,
        OffCpu,
        Memory,
    }
}

numbered! {
    pub enum Fault {
        /// The driver had no page to give, and the thread will fault again.
        Retry = 0,
        FirstTouch,
        PageIn,
        DynamicAdd,
    }
}

numbered! {
    pub enum Phase {
        Running = 0,
        Building,
        /// Our own reads have brought the page in.
        Profiling,
    }
}

numbered! {
    /// How often a page has faulted.
    pub enum NthFault {
        First = 0,
        Second,
        /// There was no room to tell.
        Untracked,
    }
}

pub const WAIT_IN_HOST: u64 = u64::MAX;
pub const WAIT_AFTER_AEX: u64 = u64::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Key {
    /// The id in our own PID namespace, or 0 for a process outside it.
    pub pid: u32,
    pub kind: u32,
    pub scope: u64,
    pub number: u64,
}

impl Key {
    #[inline(always)]
    pub const fn new(pid: u32, kind: Kind, scope: u64, number: u64) -> Self {
        Self { pid, kind: kind as u32, scope, number }
    }

    /// Hashes the key. The result is never 0, which marks a free row.
    #[inline(always)]
    pub const fn tag(&self) -> u64 {
        const fn mix(hash: u64, word: u64) -> u64 {
            let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ product >> 29
        }
        mix(mix(mix(0, self.pid as u64 | (self.kind as u64) << 32), self.scope), self.number) | 1
    }
}

/// The length of the array `ROWS`. A key's row is the first in a run of [`ROWS_PER_KEY`] that is free
/// or has its tag. Once user space has freed a row, a key may get a second one, so rows must be added up.
pub const ROWS: u32 = 8192;
pub const ROWS_PER_KEY: u32 = 16;
/// The first rows take what finds no room, each for the [`Kind`] of its number.
pub const SPARE_ROWS: u32 = Kind::Unmatched as u32 + 1;

#[inline(always)]
pub const fn first_row(tag: u64) -> u32 {
    SPARE_ROWS + (tag >> 32) as u32 % (ROWS - SPARE_ROWS - ROWS_PER_KEY)
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Row {
    pub tag: u64,
    /// This is valid once `count` is above 0.
    pub key: Key,
    pub count: u64,
    /// This and the next two are in nanoseconds.
    pub time: u64,
    /// An ECALL's time in its OCALLs.
    pub inner_time: u64,
    pub longest: u64,
    /// A histogram of the durations. Its counts wrap round.
    pub buckets: [u32; BUCKETS],
}
const _: () = assert!(size_of::<Row>() == 1024);

/// There are eight buckets to each power of two, from 128 ns to 137 s. The first and the last also
/// take the durations beyond.
pub const BUCKETS: usize = 240;
const FIRST_POWER: u32 = 7;

#[inline(always)]
pub const fn bucket(nanos: u64) -> usize {
    let power = (nanos | 1 << FIRST_POWER).ilog2();
    let step = if nanos >> FIRST_POWER == 0 { 0 } else { nanos >> (power - 3) & 7 };
    let index = (power - FIRST_POWER) as usize * 8 + step as usize;
    if index < BUCKETS { index } else { BUCKETS - 1 }
}

/// The duration in the middle of a bucket.
pub const fn middle(bucket: usize) -> u64 {
    (17 + 2 * (bucket as u64 % 8)) << (FIRST_POWER as usize + bucket / 8 - 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buckets_middle_is_within_7_percent_of_its_durations() {
        let mut nanos = 128;
        while nanos < 137_000_000_000 {
            assert!(middle(bucket(nanos)).abs_diff(nanos) * 100 < nanos * 7, "{nanos}");
            nanos += nanos / 97;
        }
        assert_eq!([0, 127, u64::MAX].map(bucket), [0, 0, BUCKETS - 1]);
    }

    #[test]
    fn half_as_many_keys_as_rows_nearly_all_find_one() {
        let mut taken = [false; ROWS as usize];
        let keys = (0..u64::from(ROWS) / 2)
            .map(|index| Key::new(7, Kind::Ocall, (index / 40) << 20, index % 40));
        let without_row = keys.filter(|key| {
            let run = &mut taken[first_row(key.tag()) as usize..][..ROWS_PER_KEY as usize];
            run.iter_mut().find(|taken| !**taken).map(|taken| *taken = true).is_none()
        });
        assert!(without_row.count() < 10);
    }
}
