//! The limits that all readers share: the timer's interval, and the words read from each enclave.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::addr::Addr;
use crate::hash::slot_of;
use crate::ids::{Pid, Time, nanos};

/// Each word that is read takes a lock that the enclave's page faults need too.
pub const MAX_WORDS_PER_SECOND: u64 = 1_000_000;

const NANOS_PER_WORD: u64 = 1_000_000_000 / MAX_WORDS_PER_SECOND;

/// How much of that may be spent ahead, as on the copies of stacks while images load.
const BURST: Duration = Duration::from_millis(500);

/// Enclaves that share an account only get less.
const ACCOUNTS: usize = 1024;

/// What all readers share.
pub struct SamplingLimits {
    /// The time between two ticks that is wanted now.
    interval: AtomicU64,
    accounts: Box<[Account]>,
    /// If this is false, a sample shows only that its thread was in an enclave.
    pub reads_enclaves: bool,
}

/// The words that have been read from one enclave.
#[derive(Default)]
pub struct Account {
    /// When they will have been paid for.
    paid_until: AtomicU64,
    /// How many have been read since the last review.
    words: AtomicU64,
}

impl SamplingLimits {
    pub fn new(interval: Duration) -> Self {
        Self {
            interval: nanos(interval).into(),
            accounts: (0..ACCOUNTS).map(|_| Account::default()).collect(),
            reads_enclaves: true,
        }
    }

    pub fn interval(&self) -> Duration {
        Duration::from_nanos(self.interval.load(Relaxed))
    }

    /// Each reader follows at its next sample.
    pub fn set_interval(&self, interval: Duration) {
        self.interval.store(nanos(interval), Relaxed);
    }

    /// The account of the enclave with this entry point, unless it is overdrawn.
    pub(super) fn account(&self, pid: Pid, entry: Addr, now: Time) -> Option<&Account> {
        let account = &self.accounts[slot_of::<ACCOUNTS>(entry.0 ^ u64::from(pid.0))];
        (Time(account.paid_until.load(Relaxed)) <= now.plus(BURST)).then_some(account)
    }

    /// The most words that were read from one enclave since the last call.
    pub fn take_most_words(&self) -> u64 {
        let used = self.accounts.iter().filter(|account| account.words.load(Relaxed) > 0);
        used.map(|account| account.words.swap(0, Relaxed)).max().unwrap_or(0)
    }
}

impl Account {
    pub(super) fn charge(&self, words: u64, now: Time) {
        self.paid_until.fetch_max(now.0, Relaxed);
        self.paid_until.fetch_add(words * NANOS_PER_WORD, Relaxed);
        self.words.fetch_add(words, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_enclave_gets_its_allowance_and_costs_no_other_anything() {
        let limits = SamplingLimits::new(Duration::from_millis(1));
        for now in (0..10_000).map(|millis| Time(millis * 1_000_000)) {
            limits
                .account(Pid(1), Addr(0x1000), now)
                .iter()
                .for_each(|account| account.charge(8000, now));
            assert!(limits.account(Pid(2), Addr(0x1000), now).is_some());
        }
        let allowed = MAX_WORDS_PER_SECOND * 21 / 2;
        assert!(limits.take_most_words().abs_diff(allowed) < 10_000);
        assert_eq!(limits.take_most_words(), 0);
    }
}
