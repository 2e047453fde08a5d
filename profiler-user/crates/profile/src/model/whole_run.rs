//! Whether a recording holds a command from its start to its end.

use std::time::Duration;

use sgxprof_core::units::duration;

use super::totals::Totals;

/// Version 1 of the totals does not tell, so the recorder's command line decides: it must have
/// started a command, and `-d` must not have run out.
pub fn is_whole_run(totals: &Totals, command_line: &[String]) -> bool {
    let length = Duration::from_nanos(totals.duration_nanos);
    totals.whole_run.unwrap_or_else(|| {
        limit_of_command(command_line).is_some_and(|limit| limit.is_none_or(|limit| length < limit))
    })
}

/// Reads a command line of `sgxprof record` 0.1.0. It returns `None` if that has started no
/// command, and otherwise the value of `-d`.
fn limit_of_command(command_line: &[String]) -> Option<Option<Duration>> {
    const FLAGS: [&str; 3] = ["all", "pack", "verbose"];
    let mut words = command_line.iter().map(String::as_str).skip(1);
    words.find(|word| *word == "record")?;
    let mut limit = None;
    loop {
        let word = words.next()?;
        let (name, value) = match (word.strip_prefix("--"), word.strip_prefix('-')) {
            (Some(""), _) => return words.next().map(|_| limit),
            (Some(flag), _) if FLAGS.contains(&flag) => continue,
            (Some(long), _) => long.split_once('=').unwrap_or((long, "")),
            (_, Some(letters)) => match letters.trim_start_matches(['a', 'g', 'v']) {
                "" => continue,
                rest => rest.split_at_checked(1)?,
            },
            (None, None) => return Some(limit),
        };
        let value = if value.is_empty() { words.next()? } else { value.trim_start_matches('=') };
        if matches!(name, "d" | "duration") {
            limit = Some(duration(value).ok()?);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_whole(totals: &str, line: &str) -> bool {
        let json = format!(r#"{{"duration_nanos": 5001000000, {totals}}}"#);
        let words = Vec::from_iter(line.split(' ').map(String::from));
        is_whole_run(&Totals::parse(json.as_bytes()).unwrap(), &words)
    }

    #[test]
    fn an_old_file_goes_by_its_command_line() {
        for (line, expected) in [
            ("sgxprof record -- ./job", true),
            ("/opt/sgxprof -v record -o a.data -F 99 ./job -d 1 -p 2", true),
            ("sgxprof record -d 1m -- ./job", true),
            ("sgxprof record -gd5 -- ./server", false),
            ("sgxprof record --duration=500ms ./server", false),
            ("sgxprof record -p 7", false),
            ("sgxprof record -o job", false),
            ("", false),
        ] {
            assert_eq!(is_whole(r#""version": 1"#, line), expected, "{line}");
        }
    }

    #[test]
    fn the_recorders_own_word_comes_first() {
        assert!(!is_whole(r#""version": 2, "whole_run": false"#, "sgxprof record -- ./job"));
    }
}
