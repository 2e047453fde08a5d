//! A value that readers load without a lock, and that an ordinary thread replaces whole.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

/// A reader runs at real-time priority while a target's thread waits, so it must not free memory.
/// Each replaced value is therefore kept here until no reader holds it, and a writer frees it.
#[derive(Debug, Default)]
pub(crate) struct Snapshot<T> {
    current: ArcSwap<T>,
    replaced: Mutex<Vec<Arc<T>>>,
}

impl<T> Snapshot<T> {
    /// Returns the current value. It takes no lock.
    #[inline]
    pub(crate) fn load(&self) -> Guard<Arc<T>> {
        self.current.load()
    }

    pub(crate) fn publish(&self, value: T) {
        let old = self.current.swap(Arc::new(value));
        self.replaced.lock().push(old);
        self.free_unused();
    }

    /// Frees the replaced values that no reader holds any more.
    pub(crate) fn free_unused(&self) {
        self.replaced.lock().retain(|value| Arc::strong_count(value) > 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_value_is_freed_by_the_writer_and_not_by_its_last_reader() {
        let (snapshot, first) = (Snapshot::<Arc<u32>>::default(), Arc::new(1));
        let first_lives = Arc::downgrade(&first);
        snapshot.publish(first);
        let held_by_reader = snapshot.load();
        snapshot.publish(Arc::new(2));
        assert_eq!((***held_by_reader, ***snapshot.load()), (1, 2));
        drop(held_by_reader);
        assert_eq!(first_lives.strong_count(), 1);
        snapshot.free_unused();
        assert_eq!(first_lives.strong_count(), 0);
    }
}
