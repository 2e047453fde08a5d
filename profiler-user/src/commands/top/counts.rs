//! What the kernel's exact counters have gained from one refresh to the next.

use std::collections::HashMap;

use sgxprof_core::addr::Addr;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Pid;
use sgxprof_ebpf::counters::{Key, Kind, Phase};
use sgxprof_ebpf::thread::Cause;
use sgxprof_live::bpf::Counters;

/// The counts at the last reading.
#[derive(Default)]
pub struct Meter(HashMap<Key, u64>);

#[derive(Default)]
pub struct Gains {
    /// For `epc`, the page-ins.
    of_processes: HashMap<(Pid, Event), u64>,
    page_ins: HashMap<(Pid, Addr), u64>,
    /// Events for which the kernel's table had no row.
    pub homeless: u64,
}

impl Meter {
    /// `rows` are all that the kernel has. A key may have several.
    pub fn read(&mut self, rows: impl Iterator<Item = (Key, u64)>) -> Gains {
        let earlier = std::mem::take(&mut self.0);
        rows.for_each(|(key, count)| *self.0.entry(key).or_default() += count);
        let mut gains = Gains::default();
        for (key, count) in &self.0 {
            // A count falls only if its row was freed, and has been taken again.
            let gain = count.checked_sub(*earlier.get(key).unwrap_or(&0)).unwrap_or(*count);
            gains.add(key, gain);
        }
        gains
    }
}

impl Gains {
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
            self.homeless += count;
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
    fn only_what_is_new_counts() {
        let [write, read] = [1, 2].map(|number| Key::new(7, Kind::Ocall, 0, number));
        let mut meter = Meter::default();
        let mut ocalls =
            |rows: &[(Key, u64)]| meter.read(rows.iter().copied()).of_process(Pid(7), Event::Ocall);
        assert_eq!(ocalls(&[(write, 10)]), 10);
        assert_eq!(ocalls(&[(write, 12), (read, 5), (write, 1)]), 8);
        assert_eq!(ocalls(&[(write, 13), (read, 2)]), 2);
    }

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
        let gains = Meter::default().read(rows.into_iter());
        assert_eq!([Event::Aex, Event::Epc].map(|it| gains.of_process(Pid(7), it)), [250, 7]);
        assert_eq!((gains.page_ins(Pid(7), Addr(0x1000)), gains.homeless), (3, 9));
    }
}
