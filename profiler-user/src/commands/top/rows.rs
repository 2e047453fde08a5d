//! Puts a process's row together from its enclaves, its samples and its counts.

use std::collections::HashMap;
use std::time::Duration;

use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::place::Place;
use sgxprof_live::events::Watcher;
use sgxprof_live::inventory::Listed;

use super::counts::Gains;
use super::snapshot::{Figure, Mode, Row, RowId};
use super::window::{Anchor, Window};

const NO_EPC: &str = "a simulation has no EPC";
const NO_EXITS: &str = "a simulation has no asynchronous exits";
const BY_PROCESS: &str = "counted only for the process as a whole";
const UNREADABLE: &str = "samples do not tell a process's production enclaves apart";

/// What the samples have shown of a process.
pub struct Activity {
    pub window: Window,
    /// The CPU time of this interval.
    time: HashMap<(Anchor, Place), Duration>,
}

impl Activity {
    pub fn new(window: Duration) -> Self {
        Self { window: Window::new(window), time: HashMap::new() }
    }

    pub fn charge(&mut self, anchor: Anchor, place: Place, period: Duration) {
        *self.time.entry((anchor, place)).or_default() += period;
    }

    pub fn begin_interval(&mut self) {
        self.time.clear();
    }
}

/// The time since the last refresh.
pub struct Interval<'a> {
    pub until: Time,
    /// Its length for samples, and for counts.
    pub sampled: Duration,
    pub counted: Duration,
    pub gains: &'a Gains,
    pub events: EventSet,
    /// Or why there is none.
    pub watcher: Result<&'a Watcher, &'a str>,
    /// Why the driver could not be asked.
    pub no_driver: Option<&'a str>,
}

impl Interval<'_> {
    /// `enclaves` are those of one process.
    pub fn row(&self, enclaves: &[Listed], activity: &Activity) -> Option<Row> {
        let owner = &enclaves.first()?.owner;
        let real = || enclaves.iter().filter(|it| !it.simulated);
        let rate = |event| self.rate(owner.pid, event, self.gains.of_process(owner.pid, event));
        let if_real = |figure, why: &str| real().next().map_or(Err(why.into()), |_| figure);
        let is_uniform = enclaves.iter().all(|it| mode(it) == mode(&enclaves[0]));
        let mut row = Row {
            id: RowId { pid: owner.pid, part: None },
            process: owner.process.clone(),
            container: owner.container.clone(),
            runtime: owner.runtime,
            mode: if is_uniform { mode(&enclaves[0]) } else { Mode::Mixed },
            cpu: self.percent(activity, |_, _| true),
            inside: self.percent(activity, |_, place| place == Place::Enclave),
            exits: if_real(rate(Event::Aex), NO_EXITS),
            ocalls: rate(Event::Ocall),
            ecalls: rate(Event::Ecall),
            page_ins: if_real(rate(Event::Epc), NO_EPC),
            size: enclaves.iter().map(|it| self.bytes(it, it.size)).sum(),
            resident: if_real(real().map(|it| self.bytes(it, it.resident)).sum(), NO_EPC),
            hot: activity.window.hot(self.until, |_| true),
            parts: Vec::new(),
        };
        if enclaves.len() > 1 {
            row.parts = enclaves.iter().map(|it| self.part(&row, it, activity)).collect();
        }
        Some(row)
    }

    fn part(&self, whole: &Row, enclave: &Listed, activity: &Activity) -> Row {
        let (pid, base) = (whole.id.pid, enclave.base.unwrap_or_default());
        let holds = |anchor: Anchor| anchor.is_some_and(|it| enclave.extent().contains(&it));
        let if_readable = |figure| match mode(enclave) {
            Mode::Production => Err(UNREADABLE.into()),
            _ => figure,
        };
        let if_real = |figure| if enclave.simulated { Err(NO_EPC.into()) } else { figure };
        let by_process = |figure: &Figure| figure.clone().and(Err(BY_PROCESS.into()));
        let inside = self.percent(activity, |at, place| holds(at) && place == Place::Enclave);
        Row {
            id: RowId { pid, part: Some(base) },
            process: whole.process.clone(),
            container: whole.container.clone(),
            runtime: whole.runtime,
            mode: mode(enclave),
            cpu: if_readable(self.percent(activity, |at, _| holds(at))),
            inside: if_readable(inside),
            exits: by_process(&whole.exits),
            ocalls: by_process(&whole.ocalls),
            ecalls: by_process(&whole.ecalls),
            page_ins: if_real(self.rate(pid, Event::Epc, self.gains.page_ins(pid, base))),
            size: self.bytes(enclave, enclave.size),
            resident: if_real(self.bytes(enclave, enclave.resident)),
            hot: activity.window.hot(self.until, holds),
            parts: Vec::new(),
        }
    }

    fn percent(&self, activity: &Activity, wanted: impl Fn(Anchor, Place) -> bool) -> Figure {
        let times = activity.time.iter().filter(|((anchor, place), _)| wanted(*anchor, *place));
        Ok(100.0 * times.map(|(_, time)| time).sum::<Duration>().div_duration_f64(self.sampled))
    }

    fn rate(&self, pid: Pid, event: Event, count: u64) -> Figure {
        if !self.events.has(event) {
            return Err("left out by -e".into());
        }
        let coverage = self.watcher?.coverage_of(pid, event);
        match coverage.is_measured {
            true => Ok(count as f64 / self.counted.as_secs_f64()),
            false => Err(Vec::from_iter(coverage.gaps).join("; ")),
        }
    }

    fn bytes(&self, enclave: &Listed, bytes: Option<u64>) -> Figure {
        bytes.map(|it| it as f64).ok_or_else(|| match self.no_driver {
            _ if enclave.simulated => "the runtime does not say".into(),
            Some(why) => format!("the driver cannot be asked: {why}"),
            None => "the driver does not list the enclave".into(),
        })
    }

    /// What the process's rates leave out, although they are measured.
    pub fn gaps(&self, pid: Pid) -> Vec<String> {
        let Ok(watcher) = self.watcher else { return Vec::new() };
        let coverages = self.events.iter().map(|event| (event, watcher.coverage_of(pid, event)));
        let gaps = coverages.filter(|(_, it)| it.is_measured).flat_map(|(event, it)| {
            let event = event::name(event);
            it.gaps.into_iter().map(move |what| format!("{event} of {pid} leaves out {what}."))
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

    fn row(enclaves: &[Listed], activity: &Activity) -> Row {
        let interval = Interval {
            until: Time(0),
            sampled: 4 * SECOND,
            counted: 4 * SECOND,
            gains: &Gains::default(),
            events: "cpu,aex,epc".parse().unwrap(),
            watcher: Err("the kernel is too old"),
            no_driver: Some("no BTF"),
        };
        interval.row(enclaves, activity).unwrap()
    }

    #[test]
    fn what_is_not_measured_has_its_reason_and_an_idle_cpu_is_zero() {
        let real = row(&[Listed::default()], &Activity::new(SECOND));
        assert_eq!((real.cpu, real.mode), (Ok(0.0), Mode::Unknown));
        assert_eq!(real.exits.unwrap_err(), "the kernel is too old");
        assert_eq!(real.ocalls.unwrap_err(), "left out by -e");
        assert_eq!(real.resident.unwrap_err(), "the driver cannot be asked: no BTF");

        let simulated = Listed { simulated: true, size: Some(4096), ..Listed::default() };
        let it = row(&[simulated], &Activity::new(SECOND));
        assert_eq!((it.mode, it.size), (Mode::Simulation, Ok(4096.0)));
        let reasons = [it.exits, it.page_ins, it.resident].map(Result::unwrap_err);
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
        let mut activity = Activity::new(SECOND);
        activity.charge(Some(Addr(0x1000)), Place::Enclave, SECOND);
        activity.charge(Some(Addr(0x1800)), Place::Host, SECOND);
        activity.charge(None, Place::Enclave, 2 * SECOND);
        let whole = row(&[enclave(0x1000, true), enclave(0x2000, false)], &activity);
        assert_eq!((whole.cpu, whole.inside), (Ok(100.0), Ok(75.0)));
        assert_eq!((whole.mode, whole.size), (Mode::Mixed, Ok(8192.0)));
        let [debug, production] = <[Row; 2]>::try_from(whole.parts).unwrap();
        assert_eq!((debug.cpu, debug.inside), (Ok(50.0), Ok(25.0)));
        assert_eq!(production.cpu.unwrap_err(), UNREADABLE);
    }
}
