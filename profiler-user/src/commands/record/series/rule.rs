//! When a new file begins: the value of `--switch-output`, and the clock that goes by it.

use std::str::FromStr;
use std::time::Duration;

use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::text::size;
use sgxprof_core::units::{size_with_unit, time_with_unit};

/// A file begins with some kilobytes of mappings, and the collector works in rounds of 100 ms.
const MIN_BYTES: u64 = 64 << 10;
const MIN_TIME: Duration = Duration::from_millis(100);

const FORMS: &str = "give signal, a time (30s, 5m, 2h, 1d) or a size (500K, 100M, 1G), or several \
                     with commas";

/// SIGUSR1 begins a new file under every rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SwitchRule {
    every: Option<Duration>,
    bytes: Option<u64>,
}

impl FromStr for SwitchRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rule = Self::default();
        for word in text.split(',').map(str::trim) {
            if ["signal", "sigusr1", "usr1"].contains(&&*word.to_ascii_lowercase()) {
                continue;
            }
            let is_repeated = if let Some(bytes) = size_with_unit(word) {
                let bytes = Some(bytes).filter(|bytes| *bytes >= MIN_BYTES);
                rule.bytes.replace(bytes.ok_or("give a size of 64K or more")?).is_some()
            } else {
                let time =
                    Some(time_with_unit(word).ok_or(FORMS)?).filter(|time| *time >= MIN_TIME);
                rule.every.replace(time.ok_or("give a time of 0.1s or more")?).is_some()
            };
            if is_repeated {
                return Err("give one time and one size at most".into());
            }
        }
        Ok(rule)
    }
}

impl SwitchRule {
    /// A sentence for the start of the recording, which shows how `100m` was understood.
    pub fn describe(&self) -> String {
        let every = self.every.map(|every| format!("every {} s, ", every.as_secs_f64()));
        let bytes = self.bytes.map(|bytes| format!("after {}, ", size(bytes)));
        let own: String = every.into_iter().chain(bytes).collect();
        let or = if own.is_empty() { "" } else { "or " };
        format!("A new file begins {own}{or}on `kill -USR1 {}`.", std::process::id())
    }
}

/// Goes by the time of the samples, so that a late collector cuts at the same places.
pub struct Schedule {
    rule: SwitchRule,
    next: Time,
}

impl Schedule {
    pub fn new(rule: SwitchRule, start: Time) -> Self {
        Self { rule, next: rule.every.map_or(Time::FOREVER, |every| start.plus(every)) }
    }

    /// Whether a file of this size ends before `time`. The intervals do not drift.
    pub fn is_due(&mut self, time: Time, bytes: u64) -> bool {
        let passed = self.rule.every.filter(|_| time >= self.next);
        if let Some(every) = passed {
            let into_interval = nanos(time.since(self.next)) % nanos(every);
            self.next = time.minus(Duration::from_nanos(into_interval)).plus(every);
        }
        passed.is_some() || self.rule.bytes.is_some_and(|most| bytes >= most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_work_as_people_write_them() {
        for (text, seconds, bytes) in [
            ("signal", None, None),
            ("30s", Some(30), None),
            ("100m", Some(6000), None),
            ("SIGNAL, 1.5 H", Some(5400), None),
            ("1d", Some(86_400), None),
            ("100M", None, Some(100 << 20)),
            ("100mb", None, Some(100 << 20)),
            ("2 hours,0.5GiB", Some(7200), Some(1 << 29)),
        ] {
            let every = seconds.map(Duration::from_secs);
            assert_eq!(text.parse(), Ok(SwitchRule { every, bytes }), "{text}");
        }
        for text in ["", "30", "0s", "-1G", "1ms", "1K", "1h,2h", "1,5G", "infs", "1y", "./app"] {
            assert!(text.parse::<SwitchRule>().is_err(), "{text}");
        }
    }

    #[test]
    fn no_text_gives_a_rule_that_is_always_due() {
        let pieces = ["0", "1", "99999999999", ".", "-", ",", " ", "s", "d", "G", "é", "signal"];
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let text: String =
                (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
            if let Ok(rule) = text.parse() {
                assert!(!Schedule::new(rule, Time(5)).is_due(Time(6), 4096), "{text}");
            }
        }
    }

    #[test]
    fn intervals_keep_their_places_after_a_gap() {
        let at = |millis| Time(0).plus(Duration::from_millis(millis));
        let mut schedule = Schedule::new("1s".parse().unwrap(), at(0));
        let due =
            [999, 1300, 1999, 2000, 7500, 7999, 8000].map(|millis| schedule.is_due(at(millis), 0));
        assert_eq!(due, [false, true, false, true, true, false, true]);
    }
}
