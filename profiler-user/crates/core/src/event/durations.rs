//! How many events there were, and how long they took.

use sgxprof_ebpf::counters::{BUCKETS, Row, bucket, middle};

#[derive(Clone, Debug)]
pub struct Durations {
    pub count: u64,
    pub nanos: u64,
    pub inner_nanos: u64,
    pub longest: u64,
    buckets: Box<[u64; BUCKETS]>,
}

impl Default for Durations {
    fn default() -> Self {
        Self { count: 0, nanos: 0, inner_nanos: 0, longest: 0, buckets: Box::new([0; _]) }
    }
}

impl Durations {
    /// Adds what a row has counted since it was `earlier`.
    pub fn add(&mut self, row: &Row, earlier: Option<&Row>) {
        let gained = |field: fn(&Row) -> u64| field(row).saturating_sub(earlier.map_or(0, field));
        self.count += gained(|row| row.count);
        self.nanos += gained(|row| row.time);
        self.inner_nanos += gained(|row| row.inner_time);
        for (index, sum) in self.buckets.iter_mut().enumerate() {
            let before = earlier.map_or(0, |earlier| earlier.buckets[index]);
            let count = row.buckets[index].wrapping_sub(before);
            *sum += u64::from(count);
            if count > 0 {
                // The row knows only its longest ever, which may have come earlier.
                self.longest = self.longest.max(middle(index).min(row.longest));
            }
        }
        if gained(|row| row.longest) > 0 {
            self.longest = self.longest.max(row.longest);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.nanos += other.nanos;
        self.inner_nanos += other.inner_nanos;
        self.add_histogram(&other.buckets, other.longest);
    }

    /// Adds `count` events that are all alike.
    pub fn add_each(&mut self, count: u32, nanos: u64, inner_nanos: u64) {
        let count = u64::from(count);
        self.count = self.count.saturating_add(count);
        self.nanos = self.nanos.saturating_add(nanos.saturating_mul(count));
        self.inner_nanos = self.inner_nanos.saturating_add(inner_nanos.saturating_mul(count));
        self.longest = self.longest.max(nanos);
        self.buckets[bucket(nanos)] += count;
    }

    /// Adds to the percentiles only.
    pub fn add_histogram(&mut self, buckets: &[u64; BUCKETS], longest: u64) {
        for (sum, count) in self.buckets.iter_mut().zip(buckets) {
            *sum += count;
        }
        self.longest = self.longest.max(longest);
    }

    /// The middle of each bucket that is not empty, with its count.
    pub fn buckets(&self) -> Vec<(u64, u64)> {
        let counted = self.buckets.iter().enumerate().filter(|(_, count)| **count > 0);
        counted.map(|(index, count)| (middle(index), *count)).collect()
    }

    /// Adds what [`Self::buckets`] has returned, to the percentiles only.
    pub fn add_buckets(&mut self, buckets: &[(u64, u64)]) {
        // Anybody can write these into a file, and `percentile` multiplies their sum.
        const MAX_COUNT: u64 = 1 << 46;
        for &(nanos, count) in buckets {
            let sum = &mut self.buckets[bucket(nanos)];
            *sum = sum.saturating_add(count).min(MAX_COUNT);
        }
    }

    /// The duration that `percent` of the events did not exceed.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let rank = (self.buckets.iter().sum::<u64>() * percent).div_ceil(100).max(1);
        let mut below = 0;
        let bucket = self.buckets.iter().position(|count| {
            below += count;
            below >= rank
        })?;
        Some(if bucket + 1 == BUCKETS { self.longest } else { middle(bucket).min(self.longest) })
    }
}

#[cfg(test)]
pub mod tests {
    use sgxprof_ebpf::counters::Key;

    use super::*;

    /// A row that has counted each duration so many times.
    pub fn row(key: Key, events: &[(u64, u32)]) -> Row {
        let mut row =
            Row { tag: 1, key, count: 0, time: 0, inner_time: 0, longest: 0, buckets: [0; _] };
        for &(nanos, times) in events {
            row.count += u64::from(times);
            row.time += nanos * u64::from(times);
            row.longest = row.longest.max(nanos);
            row.buckets[bucket(nanos)] = row.buckets[bucket(nanos)].wrapping_add(times);
        }
        row
    }

    #[test]
    fn percentiles_are_close_and_never_above_the_longest() {
        let mut durations = Durations::default();
        assert_eq!(durations.percentile(50), None);
        durations.add(&row(Key::default(), &[(2000, 980), (1 << 20, 20)]), None);
        assert!(durations.percentile(50).unwrap().abs_diff(2000) < 140);
        assert_eq!(durations.percentile(99), Some(1 << 20));
    }

    #[test]
    fn every_bucket_is_read_back_as_itself() {
        let (mut durations, mut copy) = (Durations::default(), Durations::default());
        durations.add_histogram(&std::array::from_fn(|index| index as u64), 0);
        copy.add_buckets(&durations.buckets());
        assert_eq!(copy.buckets, durations.buckets);
    }

    #[test]
    fn a_bucket_that_wraps_round_loses_nothing() {
        let earlier = row(Key::default(), &[(2000, u32::MAX)]);
        let mut durations = Durations::default();
        durations.add(&earlier, None);
        let later = row(Key::default(), &[(2000, u32::MAX), (2000, 5), (90_000, 9)]);
        durations.add(&later, Some(&earlier));
        assert_eq!(durations.count, u64::from(u32::MAX) + 14);
        assert_eq!(durations.buckets.iter().sum::<u64>(), durations.count);
    }
}
