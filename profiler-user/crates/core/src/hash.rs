//! The slot of a key in a table of fixed size, for the tables that a reader keeps without
//! allocating.

/// Fibonacci hashing, which takes one multiplication. `SLOTS` must be a power of two above 1.
#[inline(always)]
pub fn slot_of<const SLOTS: usize>(key: u64) -> usize {
    const { assert!(SLOTS.is_power_of_two() && SLOTS > 1) };
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOTS.ilog2())) as usize
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn neighbouring_instructions_and_pages_get_slots_of_their_own() {
        for stride in [1, 16, 4096] {
            let keys = (0..64).map(|index| 0x7f00_0000_0000 + index * stride);
            assert_eq!(BTreeSet::from_iter(keys.map(slot_of::<1024>)).len(), 64, "{stride}");
        }
    }
}
