//! How a recording is read, and which of its samples count.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use derive_more::Display;
use itertools::Itertools;
use sgxprof_core::addr::Addr;
use sgxprof_core::generated_code::GivenMap;
use sgxprof_core::text::time;
use sgxprof_core::units;
use sgxprof_core::units::Pids;

use super::Thread;

#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// No DWARF is read, so frames have no lines and no inlined functions.
    pub no_inline: bool,
    /// Each address gets frames of its own, and the profile keeps its images.
    pub keeps_code: bool,
    /// ELF files, or folders of them, to search in addition to the build-id cache.
    pub image: Vec<PathBuf>,
    pub perf_maps: Vec<GivenMap>,
    pub filter: Filter,
}

/// Which samples count. An empty field lets all of them through.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub pid: Vec<Pids>,
    pub tid: Vec<Pids>,
    /// Names of threads or processes.
    pub comm: Vec<String>,
    pub enclave: Option<WantedEnclave>,
    pub label: Vec<String>,
    pub time: Option<Span>,
}

impl Filter {
    pub fn takes(&self, thread: &Thread, process_name: Option<&str>) -> bool {
        let has = |ids: &[Pids], id| {
            ids.is_empty() || ids.iter().flat_map(|list| &list.0).any(|pid| pid.0 == id)
        };
        let is_named = |name: &String| *name == thread.name || Some(&**name) == process_name;
        // perf shows a label as SYMBOL=VALUE, and so people type it.
        let is_label = |wanted: &String| {
            let values = [Some(&**wanted), wanted.split_once('=').map(|(_, value)| value)];
            thread.label.is_some() && values.contains(&thread.label.as_deref())
        };
        has(&self.pid, thread.pid.0)
            && has(&self.tid, thread.tid.0)
            && (self.comm.is_empty() || self.comm.iter().any(is_named))
            && (self.label.is_empty() || self.label.iter().any(is_label))
    }

    /// `None` if every sample counts.
    pub fn words(&self) -> Option<String> {
        let ids = |ids: &[Pids]| {
            ids.iter().flat_map(|list| &list.0).map(ToString::to_string).collect_vec()
        };
        let parts = [
            ("process", ids(&self.pid)),
            ("thread", ids(&self.tid)),
            ("name", self.comm.clone()),
            ("enclave", self.enclave.iter().map(ToString::to_string).collect()),
            ("label", self.label.clone()),
            ("time", self.time.iter().map(ToString::to_string).collect()),
        ];
        let given = parts.iter().filter(|(_, values)| !values.is_empty());
        let words =
            given.map(|(what, values)| format!("{what} {}", values.join(" or "))).join(", ");
        (!words.is_empty()).then_some(words)
    }
}

#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub enum WantedEnclave {
    Base(Addr),
    /// A file's name.
    Image(String),
}

impl FromStr for WantedEnclave {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().rsplit('/').next().unwrap_or_default() {
            "" => Err("give a base address, as `sgxprof list` shows it, or the name of an image"),
            name => Ok(name.parse().map_or_else(|_| Self::Image(name.into()), Self::Base)),
        }
    }
}

/// A part of a recording, by the time since its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub from: Duration,
    pub to: Option<Duration>,
}

impl Span {
    pub fn contains(self, time: Duration) -> bool {
        self.from <= time && self.to.is_none_or(|to| time < to)
    }

    /// How much of a recording of that length it covers.
    pub fn len_within(self, whole: Duration) -> Duration {
        self.to.unwrap_or(whole).min(whole).saturating_sub(self.from)
    }
}

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HOW: &str =
            "give two times after the recording's start, as in 5,20 or 500ms-2s or 30,";
        let (from, to) =
            ["..", "-", ","].iter().find_map(|separator| text.split_once(separator)).ok_or(HOW)?;
        let is_zero =
            |text: &str| text.trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0);
        let end = |text: &str| match text.trim() {
            "" => Ok(None),
            zero if is_zero(zero) => Ok(Some(Duration::ZERO)),
            other => units::duration(other).map(Some).map_err(|_| HOW),
        };
        let span = Self { from: end(from)?.unwrap_or_default(), to: end(to)? };
        if span.contains(span.from) { Ok(span) } else { Err("its end must come after its start") }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |offset| time(sgxprof_core::ids::nanos(offset));
        match (self.from.is_zero(), self.to) {
            (true, Some(to)) => write!(f, "up to {}", words(to)),
            (_, Some(to)) => write!(f, "{} to {}", words(self.from), words(to)),
            (_, None) => write!(f, "from {} on", words(self.from)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_and_enclaves_work_as_people_write_them() {
        let ms = Duration::from_millis;
        for (text, from, to) in [
            ("5,20", 5000, Some(20_000)),
            ("500ms - 2s", 500, Some(2000)),
            ("0..1.5", 0, Some(1500)),
            ("-2m", 0, Some(120_000)),
            ("30,", 30_000, None),
        ] {
            assert_eq!(text.parse(), Ok(Span { from: ms(from), to: to.map(ms) }), "{text}");
        }
        assert!(
            ["5", "20,5", "1,5-2,5", "a,b", "0,0"].iter().all(|text| text.parse::<Span>().is_err())
        );
        assert_eq!("0X7F00".parse(), Ok(WantedEnclave::Base(Addr(0x7f00))));
        assert_eq!("./out/e.so".parse(), Ok(WantedEnclave::Image("e.so".into())));
    }
}
