//! Whether a recording holds a command from its start to its end.

use std::time::Duration;

use sgxprof_core::units::duration;

use crate::schema::Totals;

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
        // No file of a series holds a whole run, and this option may come without a value.
        if name == "switch-output" {
            return None;
        }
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

    /// The outer `None` says that no command was started.
    fn limit_in_millis(arguments: &str) -> Option<Option<u128>> {
        let line = format!("sgxprof record {arguments}");
        let limit = limit_of_command(&Vec::from_iter(line.split(' ').map(String::from)))?;
        Some(limit.map(|limit| limit.as_millis()))
    }

    #[test]
    fn no_option_of_the_first_version_is_taken_for_a_command() {
        let with_values = "-p --pid --cgroup --container -e --event --slow -F --freq \
            --max-overhead -o --output --call-graph --image --label --summary";
        let mut options = Vec::from_iter(
            ["-a", "--all", "-g", "-v", "--verbose", "--pack", "-gv", "-gF99"].map(String::from),
        );
        for name in with_values.split_whitespace() {
            options.extend([format!("{name} record"), format!("{name}=d5")]);
        }
        for option in options {
            assert_eq!(limit_in_millis(&option), None, "{option}");
            assert_eq!(limit_in_millis(&format!("{option} --")), None, "{option}");
            assert_eq!(limit_in_millis(&format!("{option} job -d 9")), Some(None), "{option}");
            assert_eq!(
                limit_in_millis(&format!("{option} -d 2 job")),
                Some(Some(2000)),
                "{option}"
            );
        }
    }

    #[test]
    fn a_time_limit_is_found_in_each_of_its_spellings() {
        for option in [
            "-d 1.5",
            "-d1.5s",
            "-d=1500ms",
            "-gd 1.5sec",
            "--duration 0.025min",
            "--duration=1500000us",
            "-d 1h -d 1.5",
        ] {
            assert_eq!(limit_in_millis(&format!("{option} -- job")), Some(Some(1500)), "{option}");
        }
        assert_eq!(limit_in_millis("-- -d 5"), Some(None));
        assert_eq!(["-d soon job", "-d"].map(limit_in_millis), [None; 2]);
    }

    #[test]
    fn a_series_is_no_whole_run() {
        for arguments in
            ["--switch-output -p 7", "--switch-output -d 5 job", "--switch-output=1G job"]
        {
            assert_eq!(limit_in_millis(arguments), None, "{arguments}");
        }
    }

    #[test]
    fn the_recorders_own_word_comes_first() {
        assert!(!is_whole(r#""version": 2, "whole_run": false"#, "sgxprof record -- ./job"));
    }
}
