//! The kernel's exact counts of one refresh, by process.

use std::collections::HashMap;

use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::counters::{Key, Kind, Phase};
use sgxprof_ebpf::thread::Cause;
use sgxprof_live::bpf::Counters;

#[derive(Default)]
pub struct ProcessCounts {
    /// Of `epc`, only the page-ins are counted.
    of_processes: HashMap<(Pid, Event), u64>,
    page_ins: HashMap<(Pid, Addr), u64>,
    /// The events for which the kernel's table had no row, so that their process is not known.
    pub without_process: u64,
}

impl ProcessCounts {
    pub fn new<'a>(by_key: impl Iterator<Item = (&'a Key, &'a u64)>) -> Self {
        let mut counts = Self::default();
        for (key, count) in by_key {
            counts.add(key, *count);
        }
        counts
    }

    fn add(&mut self, key: &Key, count: u64) {
        let is_spare = key.number == Counters::NO_NUMBER;
        let event = match Kind::of(key.kind) {
            Some(Kind::Ocall | Kind::SwitchlessOcall) => Event::Ocall,
            Some(Kind::Ecall | Kind::SwitchlessEcall) => Event::Ecall,
            Some(Kind::Aex) if key.number != Cause::OurTimer as u64 => Event::Aex,
            Some(Kind::PageIn) if is_spare || key.number == Phase::Running as u64 => Event::Epc,
            _ => return,
        };
        if is_spare {
            self.without_process += count;
            return;
        }
        *self.of_processes.entry((Pid(key.pid), event)).or_default() += count;
        if event == Event::Epc {
            *self.page_ins.entry((Pid(key.pid), Addr(key.scope))).or_default() += count;
        }
    }

    pub fn of_process(&self, pid: Pid, event: Event) -> u64 {
        self.of_processes.get(&(pid, event)).copied().unwrap_or(0)
    }

    pub fn page_ins(&self, pid: Pid, base: Addr) -> u64 {
        self.page_ins.get(&(pid, base)).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_profiler_or_the_building_caused_is_left_out() {
        let rows = [
            (Key::new(7, Kind::Aex, 0, Cause::OurTimer as u64), 499),
            (Key::new(7, Kind::Aex, 0, Cause::Timer as u64), 250),
            (Key::new(7, Kind::PageIn, 0x1000, Phase::Running as u64), 3),
            (Key::new(7, Kind::PageIn, 0x9000, Phase::Running as u64), 4),
            (Key::new(7, Kind::PageIn, 0x1000, Phase::Profiling as u64), 50),
            (Key::new(7, Kind::PageIn, 0x1000, Phase::Building as u64), 60),
            (Key::new(0, Kind::Ocall, 0, Counters::NO_NUMBER), 9),
        ];
        let counts = ProcessCounts::new(HashMap::from(rows).iter());
        assert_eq!(
            [Event::Aex, Event::Epc].map(|event| counts.of_process(Pid(7), event)),
            [250, 7]
        );
        assert_eq!((counts.page_ins(Pid(7), Addr(0x1000)), counts.without_process), (3, 9));
    }
}
