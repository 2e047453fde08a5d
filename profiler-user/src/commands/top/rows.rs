//! Puts a process's row together from its enclaves, its samples and its counts.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::place::Place;
use sgxprof_live::events::Coverage;
use sgxprof_live::inventory::Listed;
use sgxprof_profile::aggregate::KernelIndex;

use super::counts::ProcessCounts;
use super::snapshot::{Figure, Mode, Row, RowId};
use super::window::{EnclaveAddr, Window};

const NO_EPC: &str = "a simulation has no EPC";
const NO_EXITS: &str = "a simulation has no asynchronous exits";
const BY_PROCESS: &str = "counted only for the process as a whole";
const UNREADABLE: &str =
    "a sample does not show which of a process's production enclaves it was in";

/// One process's CPU time since the last refresh.
pub type CpuTimes = HashMap<(EnclaveAddr, Place), Duration>;

/// It makes one process's row for one refresh.
pub struct RowBuilder<'a> {
    pub window: &'a Window,
    pub kernel: &'a KernelIndex,
    pub cpu_times: &'a CpuTimes,
    pub until: Time,
    /// The time that the samples cover, and the time that the counts cover.
    pub sampled: Duration,
    pub counted: Duration,
    pub counts: &'a ProcessCounts,
    pub events: EventSet,
    /// What is counted for each process, or why nothing is.
    pub coverage: Result<&'a HashMap<Pid, BTreeMap<Event, Coverage>>, &'a str>,
    /// Why the driver could not be asked.
    pub no_driver: Option<&'a str>,
}

impl RowBuilder<'_> {
    /// `enclaves` are those of one process.
    pub fn row(&self, enclaves: &[Listed]) -> Option<Row> {
        let owner = &enclaves.first()?.owner;
        let real = || enclaves.iter().filter(|enclave| !enclave.simulated);
        let rate = |event| self.rate(owner.pid, event, self.counts.of_process(owner.pid, event));
        let if_real = |figure, why: &str| real().next().map_or(Err(why.into()), |_| figure);
        let is_uniform = enclaves.iter().all(|enclave| mode(enclave) == mode(&enclaves[0]));
        let resident = real().map(|enclave| self.bytes(enclave, enclave.resident)).sum();
        let mut row = Row {
            id: RowId { pid: owner.pid, part: None },
            process: owner.process.clone(),
            container: owner.container.clone(),
            runtime: owner.runtime,
            mode: if is_uniform { mode(&enclaves[0]) } else { Mode::Mixed },
            cpu: self.percent(|_, _| true),
            inside: self.percent(|_, place| place == Place::Enclave),
            exits: if_real(rate(Event::Aex), NO_EXITS),
            ocalls: rate(Event::Ocall),
            ecalls: rate(Event::Ecall),
            page_ins: if_real(rate(Event::Epc), NO_EPC),
            size: enclaves.iter().map(|enclave| self.bytes(enclave, enclave.size)).sum(),
            resident: if_real(resident, NO_EPC),
            hot: self.window.hot(self.until, self.kernel, |_| true),
            parts: Vec::new(),
        };
        if enclaves.len() > 1 {
            row.parts = enclaves.iter().map(|enclave| self.part(&row, enclave)).collect();
        }
        Some(row)
    }

    fn part(&self, whole: &Row, enclave: &Listed) -> Row {
        let (pid, base) = (whole.id.pid, enclave.base.unwrap_or_default());
        let holds = |at: EnclaveAddr| at.is_some_and(|at| enclave.extent().contains(&at));
        let if_readable = |figure| match mode(enclave) {
            Mode::Production => Err(UNREADABLE.into()),
            _ => figure,
        };
        let if_real = |figure| if enclave.simulated { Err(NO_EPC.into()) } else { figure };
        let by_process = |figure: &Figure| figure.clone().and(Err(BY_PROCESS.into()));
        let inside = self.percent(|at, place| holds(at) && place == Place::Enclave);
        Row {
            id: RowId { pid, part: Some(base) },
            process: whole.process.clone(),
            container: whole.container.clone(),
            runtime: whole.runtime,
            mode: mode(enclave),
            cpu: if_readable(self.percent(|at, _| holds(at))),
            inside: if_readable(inside),
            exits: by_process(&whole.exits),
            ocalls: by_process(&whole.ocalls),
            ecalls: by_process(&whole.ecalls),
            page_ins: if_real(self.rate(pid, Event::Epc, self.counts.page_ins(pid, base))),
            size: self.bytes(enclave, enclave.size),
            resident: if_real(self.bytes(enclave, enclave.resident)),
            hot: self.window.hot(self.until, self.kernel, holds),
            parts: Vec::new(),
        }
    }

    fn percent(&self, wanted: impl Fn(EnclaveAddr, Place) -> bool) -> Figure {
        let times = self.cpu_times.iter().filter(|((at, place), _)| wanted(*at, *place));
        Ok(100.0 * times.map(|(_, time)| time).sum::<Duration>().div_duration_f64(self.sampled))
    }

    fn rate(&self, pid: Pid, event: Event, count: u64) -> Figure {
        if !self.events.has(event) {
            return Err("left out by -e".into());
        }
        let coverage = self.coverage?.get(&pid).and_then(|by_event| by_event.get(&event));
        let coverage = coverage.ok_or("it has no probes yet")?;
        match coverage.is_measured {
            true => Ok(count as f64 / self.counted.as_secs_f64()),
            false => Err(Vec::from_iter(coverage.gaps.clone()).join("; ")),
        }
    }

    fn bytes(&self, enclave: &Listed, bytes: Option<u64>) -> Figure {
        bytes.map(|bytes| bytes as f64).ok_or_else(|| match self.no_driver {
            _ if enclave.simulated => "the runtime does not report it".into(),
            Some(why) => format!("the SGX driver cannot be asked: {why}"),
            None => "the SGX driver does not list the enclave".into(),
        })
    }

    /// What the process's rates leave out, although they are measured.
    pub fn gaps(&self, pid: Pid) -> Vec<String> {
        let by_event = self.coverage.ok().and_then(|coverage| coverage.get(&pid));
        let measured = by_event.into_iter().flatten().filter(|(_, coverage)| coverage.is_measured);
        let gaps = measured.flat_map(|(event, coverage)| {
            let rate = format!("The {} rate of process {pid}", event::name(*event));
            coverage.gaps.iter().map(move |what| format!("{rate} leaves out {what}."))
        });
        gaps.collect()
    }
}

fn mode(enclave: &Listed) -> Mode {
    match enclave.debug {
        _ if enclave.simulated => Mode::Simulation,
        Some(true) => Mode::Debug,
        Some(false) => Mode::Production,
        None => Mode::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::addr::Addr;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn row(enclaves: &[Listed], cpu_times: &CpuTimes) -> Row {
        let builder = RowBuilder {
            window: &Window::new(SECOND),
            kernel: &KernelIndex::default(),
            cpu_times,
            until: Time(0),
            sampled: 4 * SECOND,
            counted: 4 * SECOND,
            counts: &ProcessCounts::default(),
            events: "cpu,aex,epc".parse().unwrap(),
            coverage: Err("the kernel is too old"),
            no_driver: Some("no BTF"),
        };
        builder.row(enclaves).unwrap()
    }

    #[test]
    fn what_is_not_measured_has_its_reason_and_an_idle_cpu_is_zero() {
        let real = row(&[Listed::default()], &CpuTimes::new());
        assert_eq!((real.cpu, real.mode), (Ok(0.0), Mode::Unknown));
        assert_eq!(real.exits.unwrap_err(), "the kernel is too old");
        assert_eq!(real.ocalls.unwrap_err(), "left out by -e");
        assert_eq!(real.resident.unwrap_err(), "the SGX driver cannot be asked: no BTF");

        let simulated = Listed { simulated: true, size: Some(4096), ..Listed::default() };
        let simulation = row(&[simulated], &CpuTimes::new());
        assert_eq!((simulation.mode, simulation.size), (Mode::Simulation, Ok(4096.0)));
        let reasons =
            [simulation.exits, simulation.page_ins, simulation.resident].map(Result::unwrap_err);
        assert_eq!(reasons, [NO_EXITS, NO_EPC, NO_EPC]);
    }

    #[test]
    fn each_of_several_enclaves_gets_only_the_time_that_is_known_to_be_its_own() {
        let enclave = |base, debug| Listed {
            base: Some(Addr(base)),
            size: Some(0x1000),
            debug: Some(debug),
            ..Listed::default()
        };
        let cpu_times = CpuTimes::from([
            ((Some(Addr(0x1000)), Place::Enclave), SECOND),
            ((Some(Addr(0x1800)), Place::Host), SECOND),
            ((None, Place::Enclave), 2 * SECOND),
        ]);
        let whole = row(&[enclave(0x1000, true), enclave(0x2000, false)], &cpu_times);
        assert_eq!((whole.cpu, whole.inside), (Ok(100.0), Ok(75.0)));
        assert_eq!((whole.mode, whole.size), (Mode::Mixed, Ok(8192.0)));
        let [debug, production] = <[Row; 2]>::try_from(whole.parts).unwrap();
        assert_eq!((debug.cpu, debug.inside), (Ok(50.0), Ok(25.0)));
        assert_eq!(production.cpu.unwrap_err(), UNREADABLE);
    }
}
