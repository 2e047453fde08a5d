//! Which pages of each enclave have been touched, and which of those touches get a stack.

/// The capacity of the map `FOOTPRINTS`, whose key is an enclave's serial.
pub const MAX_FOOTPRINTS: u32 = 1 << 12;
/// The capacity of the map `TOUCHED`. That is 128 GiB of enclaves.
pub const MAX_GROUPS: u32 = 1 << 16;

/// One page table maps a group of this many pages.
pub const GROUP_PAGES: u64 = 512;

/// Each of an enclave's first touches gets a stack until there have been twice this many. From then
/// on, a stack stands for this share of the touches so far, on average.
const RESOLUTION: u64 = 4096;

/// The length of the array `COPY`, in which `on_copy` puts the kernel's memory.
pub const COPY_BYTES: usize = 4096;

/// The key of `TOUCHED`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Group {
    pub serial: u64,
    /// The number of its first page, divided by [`GROUP_PAGES`].
    pub number: u64,
    /// This is 1 for the pages that were mapped before the probe was set. User space writes those
    /// entries and the kernel the others, so neither can undo a change of the other.
    pub is_earlier: u64,
}

/// The value of `TOUCHED`: a bit for each page of a group.
pub type PageBits = [u64; GROUP_PAGES as usize / 64];

/// An enclave as of its latest fault. It stays when the enclave has ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct Footprint {
    /// The first process that had a fault in it, in our own PID namespace.
    pub pid: u64,
    /// The time of that fault.
    pub since: u64,
    /// The address of the driver's `struct sgx_encl`.
    pub in_kernel: u64,
    pub base: u64,
    pub size: u64,
    pub resident_pages: u64,
    /// The faults whose group has found no room in `TOUCHED`.
    pub untracked_faults: u64,
    pub stacks: TouchSelector,
}

/// Chooses the first touches whose stacks are taken. It goes by their number and not by the clock, so
/// a function's share does not depend on how fast it touches pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "bytemuck", derive(bytemuck::Pod, bytemuck::Zeroable))]
pub struct TouchSelector {
    touches: u64,
    /// How many there had been at the latest stack, and how many there will be at the next.
    taken_at: u64,
    due_at: u64,
}

impl TouchSelector {
    /// Returns how many touches this one stands for, or 0 if it is not taken. Those are the touches
    /// since the previous stack, so the weights never add up to more than there were.
    #[inline(always)]
    pub fn weigh(&mut self, random: impl FnOnce() -> u32) -> u64 {
        self.touches += 1;
        if self.touches < self.due_at {
            return 0;
        }
        // Even gaps could lock onto a cycle in the program.
        let mean_gap = (self.touches / RESOLUTION).max(1);
        self.due_at = self.touches + 1 + u64::from(random()) % ((2 * mean_gap - 1) | 1);
        self.touches - core::mem::replace(&mut self.taken_at, self.touches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weights(touches: u64) -> impl Iterator<Item = u64> {
        let (mut selector, mut random) = (TouchSelector::default(), fastrand::Rng::with_seed(2));
        (0..touches).map(move |_| selector.weigh(|| random.u32(..)))
    }

    #[test]
    fn each_page_of_the_first_32_mib_gets_a_stack() {
        assert!(weights(8192).all(|weight| weight == 1));
    }

    #[test]
    fn four_gib_take_few_stacks_which_miss_little_and_follow_no_cycle() {
        const PAGES: u64 = 1 << 20;
        let (mut stacks, mut by_turn) = (0, [0; 4]);
        for (page, weight) in weights(PAGES).enumerate() {
            stacks += weight.min(1);
            by_turn[page % 4] += weight;
        }
        assert!((25_000..32_000).contains(&stacks), "{stacks}");
        assert!((PAGES - PAGES / 2048..=PAGES).contains(&by_turn.iter().sum()), "{by_turn:?}");
        assert!(by_turn.iter().all(|sum| sum.abs_diff(PAGES / 4) < PAGES / 50), "{by_turn:?}");
    }
}
