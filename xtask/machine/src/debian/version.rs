//! Debian's version numbers (Debian Policy, section 5.6.12).

use std::cmp::Ordering;

/// Orders two versions of the form `[epoch:]upstream[-revision]`.
pub(super) fn compare(a: &str, b: &str) -> Ordering {
    let pairs = parts(a).into_iter().zip(parts(b));
    pairs.fold(Ordering::Equal, |order, (a, b)| order.then_with(|| compare_part(a, b)))
}

/// Whether `version` starts with the whole numbers of `series`, with or without its epoch.
pub(super) fn in_series(version: &str, series: &str) -> bool {
    let digit = |c: char| c.is_ascii_digit();
    let without_epoch = version.split_once(':').map_or(version, |(_, rest)| rest);
    let version = if series.contains(':') { version } else { without_epoch };
    version
        .strip_prefix(series)
        .is_some_and(|rest| !(series.ends_with(digit) && rest.starts_with(digit)))
}

fn parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision]
}

fn compare_part(mut a: &str, mut b: &str) -> Ordering {
    while !(a.is_empty() && b.is_empty()) {
        let order = next_run(&mut a).cmp(&next_run(&mut b));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// Takes a run of non-digits and the number after it, and returns a key that sorts them.
fn next_run<'a>(text: &mut &'a str) -> (Vec<i32>, usize, &'a str) {
    let mut take = |digits: bool| {
        let end = text.find(|c: char| c.is_ascii_digit() != digits);
        let (run, rest) = text.split_at(end.unwrap_or(text.len()));
        *text = rest;
        run
    };
    // A tilde sorts before the end of the run (0), and letters before all else.
    let weight = |byte: u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => i32::from(byte),
        _ => i32::from(byte) + 256,
    };
    let letters = take(false).bytes().map(weight).chain([0]).collect();
    let number = take(true).trim_start_matches('0');
    (letters, number.len(), number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_sort_as_in_dpkg() {
        let rising = [
            "1.0~~",
            "1.0~rc1",
            "1.0",
            "1.0-1~bpo13+1",
            "1.0-1",
            "1.0-1+b1",
            "1.0a",
            "1.0+ds",
            "1.9",
            "1.10",
            "99999999999999999999999",
            "1:0.1",
        ];
        for (i, a) in rising.iter().enumerate() {
            for (j, b) in rising.iter().enumerate() {
                assert_eq!(compare(a, b), i.cmp(&j), "{a} against {b}");
            }
        }
        assert!(compare("0:1.01-0", "1.1").is_eq());
    }

    #[test]
    fn a_series_is_made_of_whole_numbers() {
        assert!(in_series("6.1.0-50", "6.1") && !in_series("6.12.1", "6.1"));
        assert!(in_series("1:11.1.4+ds", "11.1") && in_series("1:11.1.4+ds", "1:11"));
        assert!(in_series("1.95.0", "1.95.") && in_series("3", ""));
    }
}
