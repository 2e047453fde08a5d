//! Turns settings and trials into checks. What was tried counts for more than what a setting says.

mod access;
mod events;
mod kernel;
mod sgx;
#[cfg(test)]
pub mod tests;

use sgxprof_core::event::Event;
use sgxprof_live::bpf::Refusal;

use super::check::{Check, Verdict};
use super::machine::Machine;
use super::trials::{Programs, Timers, Trials};

const SUDO: &str = "Run it with sudo.";

/// The checks without which no enclave can be profiled.
pub const ESSENTIAL: [&str; 5] = ["sgx", "driver", "enclave", "ptrace", "event cpu"];

#[derive(Clone, Copy)]
struct Facts<'a> {
    machine: &'a Machine,
    trials: &'a Trials,
}

pub fn all(machine: &Machine, trials: &Trials) -> Vec<Check> {
    let facts = Facts { machine, trials };
    let checks = [
        sgx::cpu(facts).of("sgx"),
        sgx::driver(facts).of("driver"),
        sgx::enclave(facts).of("enclave"),
        kernel::programs(facts).of("kernel"),
        access::capabilities(facts).of("privileges"),
        access::perf_events(facts).of("perf events"),
        access::locked_memory(facts).of("locked memory"),
        kernel::symbols(facts).of("kernel symbols"),
        access::pid_namespace(facts).of("pid namespace"),
        kernel::lockdown(facts).of("lockdown"),
        access::ptrace(facts).of("ptrace"),
        access::security_modules(facts).of("security modules"),
        kernel::preemption(facts).of("preemption"),
        kernel::mirrors(facts).of("mirrors"),
        kernel::real_time(facts).of("real-time"),
    ];
    let of_event = |event: &Event| {
        events::event(facts, *event).of(format!("event {}", sgxprof_core::event::name(*event)))
    };
    checks.into_iter().chain(Event::ALL.iter().map(of_event)).collect()
}

impl<'a> Facts<'a> {
    fn programs(self) -> Option<&'a Programs> {
        self.trials.programs.as_ref().ok()
    }

    fn timers(self) -> Option<&'a Timers> {
        self.programs()?.timers.as_ref().ok()
    }

    /// Returns why no recording could start.
    fn refusal(self) -> Option<&'a str> {
        let programs = self.trials.programs.as_ref();
        programs.and_then(|programs| programs.timers.as_ref()).err().map(String::as_str)
    }

    /// Returns a failure if a recording is refused for a cause that `is_relevant` accepts.
    fn refused(self, is_relevant: impl Fn(&Refusal) -> bool) -> Option<Verdict> {
        let refusal = self.trials.refusal.as_ref().filter(|refusal| is_relevant(refusal))?;
        Some(Verdict::failed(refusal.cause(), refusal.fix() + "."))
    }

    /// Whether a refusal says nothing of the machine, since sudo may lift it.
    fn is_ordinary_user(self) -> bool {
        self.machine.rights.are_ordinary() && self.timers().is_none()
    }

    /// Returns the verdict for something that can be tried only once a recording can start.
    fn untried(self, what: &str) -> Verdict {
        match self.is_ordinary_user() {
            true => Verdict::not_checked(format!("{what} needs root"), SUDO),
            false => Verdict::not_checked(
                format!("{what} was not tried, since no recording can start"),
                "Fix what has failed first.",
            ),
        }
    }
}
