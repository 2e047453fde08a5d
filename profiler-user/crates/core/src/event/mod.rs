//! The events of `record -e`, and what is counted of each.

mod durations;
mod paging;
pub mod poll;
mod row;
mod sample;

use std::fmt;
use std::str::FromStr;

pub use durations::Durations;
pub use paging::{Evictions, PageIns};
pub use row::{Group, Row, title};
pub use sample::EventSample;
pub use sgxprof_ebpf::counters::Event;

pub fn name(event: Event) -> &'static str {
    match event {
        Event::Cpu => "cpu",
        Event::Ocall => "ocall",
        Event::Ecall => "ecall",
        Event::Aex => "aex",
        Event::Epc => "epc",
        Event::OffCpu => "off-cpu",
        Event::Memory => "memory",
    }
}

/// What one of its kind is called.
pub fn noun(event: Event) -> &'static str {
    match event {
        Event::Cpu => "sample",
        Event::Ocall | Event::Ecall => "call",
        Event::Aex => "exit",
        Event::Epc => "fault",
        Event::OffCpu => "wait",
        Event::Memory => "page",
    }
}

/// Whether each of its kind has a duration.
pub fn is_timed(event: Event) -> bool {
    !matches!(event, Event::Aex | Event::Memory)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventSet(u32);

impl EventSet {
    pub const CPU: Self = Self(1 << Event::Cpu as u32);

    /// What `all` means. It leaves out `memory`, whose many stacks would distort the other events
    /// while an enclave starts.
    pub const ALL: Self = Self((1 << Event::ALL.len()) - 1 - (1 << Event::Memory as u32));

    pub fn has(self, event: Event) -> bool {
        self.0 >> event as u32 & 1 != 0
    }

    pub fn bits(self) -> u32 {
        self.0
    }

    pub fn iter(self) -> impl Iterator<Item = Event> + Clone {
        Event::ALL.iter().copied().filter(move |event| self.has(*event))
    }

    /// A wait needs them to know that it is in an OCALL.
    pub fn needs_transitions(self) -> bool {
        self.iter().any(|event| !matches!(event, Event::Cpu | Event::Epc | Event::Memory))
    }

    /// Whether it needs the probes on the SGX driver's faults.
    pub fn needs_faults(self) -> bool {
        self.has(Event::Epc) || self.has(Event::Memory)
    }
}

impl FromIterator<Event> for EventSet {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        Self(events.into_iter().fold(0, |bits, event| bits | 1 << event as u32))
    }
}

impl fmt::Display for EventSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(name).collect::<Vec<_>>().join(","))
    }
}

impl FromStr for EventSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const CHOICES: &str =
            "give cpu, ocall, ecall, aex, epc, off-cpu, all (those six) or memory";
        let words =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let mut events = Vec::new();
        for word in words {
            let plain = word.to_ascii_lowercase().replace(['-', '_'], "");
            let is_it = |event: &&Event| {
                let name = name(**event).replace('-', "");
                plain == name || plain.strip_suffix('s') == Some(&name)
            };
            let before = events.len();
            events.extend(Event::ALL.iter().filter(is_it));
            events.extend(Self::ALL.iter().filter(|_| plain == "all"));
            events.extend((plain == "cpuclock").then_some(Event::Cpu));
            events.extend((plain == "mem").then_some(Event::Memory));
            if events.len() == before {
                return Err(format!("there is no event `{word}`; {CHOICES}"));
            }
        }
        if events.is_empty() { Err(CHOICES.into()) } else { Ok(events.into_iter().collect()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_taken_as_people_write_them() {
        let parsed = |text: &str| text.parse::<EventSet>().map(|events| events.to_string());
        assert_eq!(parsed("all").unwrap(), "cpu,ocall,ecall,aex,epc,off-cpu");
        assert_eq!(parsed("OffCPU, OCALLs,cpu-clock,ocall,").unwrap(), "cpu,ocall,off-cpu");
        assert_eq!(parsed("mem,all").unwrap(), "cpu,ocall,ecall,aex,epc,off-cpu,memory");
        assert!(parsed("cpu,cycles").unwrap_err().contains("`cycles`"));
        assert!(parsed(" ,").is_err());
    }
}
