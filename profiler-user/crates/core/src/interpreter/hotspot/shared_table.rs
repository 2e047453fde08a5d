//! A cache of fixed size that readers share. Nobody ever waits: a slot that is being written
//! misses, and a second writer gives up.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use bytemuck::Pod;

use crate::hash::slot_of;

const SLOTS: usize = 4096;

/// Each slot is a sequence number, a key and a value. The number is 0 while the slot is empty, and
/// odd while it is being written.
pub struct SharedTable<T> {
    words: Box<[AtomicU64]>,
    value: PhantomData<T>,
}

impl<T: Pod> SharedTable<T> {
    const SLOT_WORDS: usize = {
        assert!(size_of::<T>().is_multiple_of(8));
        2 + size_of::<T>() / 8
    };

    pub fn new() -> Self {
        let words = (0..SLOTS * Self::SLOT_WORDS).map(|_| AtomicU64::new(0)).collect();
        Self { words, value: PhantomData }
    }

    fn slot(&self, key: u64) -> (&AtomicU64, &AtomicU64, &[AtomicU64]) {
        let slot = &self.words[slot_of::<SLOTS>(key) * Self::SLOT_WORDS..][..Self::SLOT_WORDS];
        (&slot[0], &slot[1], &slot[2..])
    }

    pub fn get(&self, key: u64) -> Option<T> {
        let (sequence, owner, words) = self.slot(key);
        let before = sequence.load(Ordering::Acquire);
        if before == 0 || before % 2 == 1 || owner.load(Ordering::Relaxed) != key {
            return None;
        }
        let mut value = T::zeroed();
        for (bytes, word) in bytemuck::bytes_of_mut(&mut value).chunks_mut(8).zip(words) {
            bytes.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
        }
        fence(Ordering::Acquire);
        (sequence.load(Ordering::Relaxed) == before).then_some(value)
    }

    pub fn insert(&self, key: u64, value: &T) {
        let (sequence, owner, words) = self.slot(key);
        let before = sequence.fetch_or(1, Ordering::Acquire);
        if before % 2 == 1 {
            return;
        }
        fence(Ordering::Release);
        owner.store(key, Ordering::Relaxed);
        for (bytes, word) in bytemuck::bytes_of(value).as_chunks().0.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        sequence.store(before + 2, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "the table exists for threads")]
    fn a_value_is_never_torn_or_that_of_another_key() {
        let table = SharedTable::<[u64; 8]>::new();
        assert_eq!(table.get(0), None);
        let rival = (2..).find(|key| slot_of::<SLOTS>(*key) == slot_of::<SLOTS>(1)).unwrap();
        std::thread::scope(|scope| {
            for key in [1, rival] {
                let table = &table;
                scope.spawn(move || {
                    for round in 0..20_000 {
                        table.insert(key, &[key << 32 | round; 8]);
                        let is_own = |got: [u64; 8]| got == [got[0]; 8] && got[0] >> 32 == key;
                        assert!(table.get(key).is_none_or(is_own));
                    }
                });
            }
        });
        table.insert(1, &[7; 8]);
        assert_eq!((table.get(1), table.get(rival)), (Some([7; 8]), None));
    }
}
