//! Times and sizes, as people write them in options.

use std::time::Duration;

use crate::ids::Pid;

/// Splits `1.5 h 30m` into its first number, that one's unit, and the rest.
fn first_amount(text: &str) -> Option<(f64, &str, &str)> {
    let (number, rest) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (unit, rest) = rest
        .split_at(rest.find(|character: char| !character.is_alphabetic()).unwrap_or(rest.len()));
    Some((number.trim().parse().ok().filter(|number| *number >= 0.0)?, unit, rest.trim_start()))
}

fn seconds_in(unit: &str) -> Option<f64> {
    Some(match &*unit.to_lowercase() {
        // It means megabytes in some options, and months to some people.
        _ if unit == "M" => return None,
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1e-9,
        "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => 1e-6,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 7.0 * 86_400.0,
        _ => return None,
    })
}

/// Parses a time with its units, such as `500ms`, `3 days` or `1h30m`. It may be zero.
pub fn time_with_unit(text: &str) -> Option<Duration> {
    let (mut rest, mut sum, mut larger) = (text.trim(), Duration::ZERO, f64::INFINITY);
    loop {
        let (number, unit, after) = first_amount(rest)?;
        let scale = seconds_in(unit).filter(|scale| *scale < larger)?;
        sum = sum.checked_add(Duration::try_from_secs_f64(number * scale).ok()?)?;
        (rest, larger) = (after, scale);
        if rest.is_empty() {
            return Some(sum);
        }
    }
}

/// Parses a time above zero. A number without a unit means seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = time_with_unit(text).or_else(|| {
        let (seconds, ..) = first_amount(text).filter(|(_, unit, _)| unit.is_empty())?;
        Duration::try_from_secs_f64(seconds).ok()
    });
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| "give a time above zero, such as 30, 0.5, 500ms, 2m, 1h30m or 1d".into())
}

/// Parses a size with its unit, into bytes. As in perf, the units are powers of 1,024, and `m` is
/// not a unit.
pub fn size_with_unit(text: &str) -> Option<u64> {
    let (number, unit, _) =
        first_amount(text).filter(|(_, unit, rest)| *unit != "m" && rest.is_empty())?;
    let power = match &*unit.to_lowercase() {
        "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return None,
    };
    Some((number * 1024_f64.powi(power)) as u64)
}

/// The value of one `-p`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pids(pub Vec<Pid>);

/// Parses a list of process ids. It also takes the output of `pidof` and `pgrep`.
pub fn pids(text: &str) -> Result<Pids, String> {
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let pid = |word: &str| match word.parse() {
        Ok(pid @ 1..) => Ok(Pid(pid)),
        _ => Err(format!("`{word}` is not a process id; `pgrep NAME` finds one")),
    };
    let pids: Vec<_> = words.map(pid).collect::<Result<_, _>>()?;
    if pids.is_empty() {
        Err("no process id was given; is the process running?".into())
    } else {
        Ok(Pids(pids))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_work_as_people_write_them() {
        for (text, millis) in [
            ("30", 30_000),
            (" 0.5 ", 500),
            ("250ms", 250),
            ("1000 µs", 1),
            ("2 m", 120_000),
            ("10S", 10_000),
            ("1h30m", 5_400_000),
            ("1 hour 5 secs", 3_605_000),
            ("1d", 86_400_000),
            ("3 Days", 259_200_000),
            ("1w", 604_800_000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "0", "0d", "-1", "inf", "1e400", "1,5", "d", "1m30", "1s1h", "1h-5m", "2M"]
        {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_text_is_both_a_time_and_a_size() {
        let pieces = ["0", "1", "99999999999", ".", "-", " ", "s", "d", "m", "M", "G", "b", "µ"];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(12), [0; 2]);
        for _ in 0..20_000 {
            let text: String =
                (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
            let [is_time, is_size] = [duration(&text).is_ok(), size_with_unit(&text).is_some()];
            assert!(!(is_time && is_size), "{text}");
            accepted = [accepted[0] + u32::from(is_time), accepted[1] + u32::from(is_size)];
        }
        assert!(accepted.iter().all(|count| *count > 100), "{accepted:?}");
    }
}
