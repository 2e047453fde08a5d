//! Which events a recording of `cpu` alone points to.

use std::ffi::OsString;
use std::path::Path;

use sgxprof_core::event;
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::place::Place;
use sgxprof_core::text::shell_word;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_profile::aggregate::TickCounts;
use sgxprof_profile::schema::{NextEvents, Totals};

/// The shares of CPU time from which the host and the kernel are worth a closer look.
const HOST_SHARE: f64 = 0.1;
const KERNEL_SHARE: f64 = 0.05;
/// With fewer busy CPUs than this, the waits are worth a closer look.
const BUSY_CPUS: f64 = 0.7;

/// There is no advice unless an enclave was sampled.
pub fn next_events(ticks: &TickCounts, totals: &Totals) -> Option<NextEvents> {
    let are_all_simulated = totals.enclaves.iter().map(|enclave| enclave.simulated).min()?;
    let cpu_nanos = ticks.total().value;
    let host = ticks.of(Place::Host).value + ticks.transition_nanos;
    let shares = [host as f64 / cpu_nanos as f64, ticks.share(Place::Kernel)];
    // The time that recording took from the targets was not spent waiting.
    let busy_nanos = cpu_nanos + totals.cost.as_ref().map_or(0, |cost| cost.nanos);
    let sudo = InvokingUser::detect().is_under_sudo().then(|| "sudo".into());
    let arguments = sudo.into_iter().chain(std::env::args_os());
    let busy_cpus = busy_nanos as f64 / totals.duration_nanos as f64;
    Some(advise(shares, busy_cpus, are_all_simulated, arguments))
}

/// `host` includes the transitions. `arguments` are those of this recording, with the program.
fn advise(
    [host, kernel]: [f64; 2],
    busy_cpus: f64,
    simulated: bool,
    arguments: impl Iterator<Item = OsString>,
) -> NextEvents {
    let (mut events, mut reasons) = (Vec::new(), Vec::new());
    if host >= HOST_SHARE {
        events.extend([Event::Ocall, Event::Ecall]);
        let place = "in the host, or in entering and leaving enclaves";
        reasons.push(format!("{:.0}% of the CPU time is {place}", host * 100.0));
    }
    if kernel >= KERNEL_SHARE {
        events.push(Event::Ocall);
        events.extend([Event::Aex, Event::Epc].iter().filter(|_| !simulated));
        reasons.push(format!("{:.0}% of the CPU time is in the kernel", kernel * 100.0));
    }
    if busy_cpus < BUSY_CPUS {
        events.push(Event::OffCpu);
        reasons.push(format!("the targets kept only {:.0}% of one CPU busy", busy_cpus * 100.0));
    }
    if events.is_empty() {
        events.push(Event::OffCpu);
        reasons.push(
            "little CPU time is spent outside the enclave, but other threads may be waiting".into(),
        );
    }
    let events = EventSet::from_iter(events);
    let mut words: Vec<_> = arguments.map(|word| shell_word(Path::new(&word))).collect();
    let after_record =
        words.iter().skip(1).position(|word| word == "record").map_or(words.len(), |at| at + 2);
    words.insert(after_record, format!("-e cpu,{events}"));
    let events = events.iter().map(|event| event::name(event).into()).collect();
    NextEvents { events, reason: reasons.join("; "), command: words.join(" ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(shares: [f64; 2], busy_cpus: f64, simulated: bool) -> String {
        let arguments = ["sgxprof", "-v", "record", "--", "my app"].map(OsString::from);
        advise(shares, busy_cpus, simulated, arguments.into_iter()).command
    }

    #[test]
    fn each_sign_adds_its_events_to_the_same_command() {
        assert_eq!(
            command([0.4, 0.0], 1.0, false),
            "sgxprof -v record -e cpu,ocall,ecall -- 'my app'"
        );
        assert!(command([0.0, 0.5], 1.0, false).contains("-e cpu,ocall,aex,epc --"));
        assert!(command([0.0, 0.5], 0.1, true).contains("-e cpu,ocall,off-cpu --"));
    }
}
