//! A set of fixed size that readers and a worker share without a lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::hash::slot_of;

const BUCKETS: usize = 2048;
const WAYS: usize = 4;

/// It may forget a key at any time, but never invents one. Zero is no key.
pub struct AtomicSet(Box<[[AtomicU64; WAYS]]>);

impl Default for AtomicSet {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| Default::default()).collect())
    }
}

impl AtomicSet {
    fn find(&self, key: u64, value: u64) -> Option<&AtomicU64> {
        self.0[slot_of::<BUCKETS>(key)].iter().find(|slot| slot.load(Relaxed) == value)
    }

    pub fn contains(&self, key: u64) -> bool {
        key != 0 && self.find(key, key).is_some()
    }

    pub fn insert(&self, key: u64) {
        let victim = || &self.0[slot_of::<BUCKETS>(key)][slot_of::<WAYS>(key.swap_bytes())];
        self.find(key, key)
            .or_else(|| self.find(key, 0))
            .unwrap_or_else(victim)
            .store(key, Relaxed);
    }

    pub fn remove(&self, key: u64) {
        let bucket = &self.0[slot_of::<BUCKETS>(key)];
        bucket.iter().for_each(|slot| _ = slot.compare_exchange(key, 0, Relaxed, Relaxed));
    }

    pub fn clear(&self) {
        self.0.iter().flatten().for_each(|slot| slot.store(0, Relaxed));
    }
}
