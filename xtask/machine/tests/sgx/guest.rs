//! Runs a test's body in the emulated machine, by running this same program there.

use std::any::type_name_of_val;
use std::env;
use std::sync::OnceLock;

use machine::{Outcome, Vm};

/// In the guest, this names the machine that was booted.
const VARIABLE: &str = "SGX_TEST_MACHINE";

pub const EPC_MIB: u32 = 2;

/// Each is booted once, and runs all the tests that ask for it.
#[derive(Clone, Copy, Debug)]
pub enum Machine {
    TwoCpus,
    /// One CPU in real time.
    Slow,
    Counted,
    CountedAndSlow,
}

impl Machine {
    /// Runs `body` in the guest. It must be a closure, written in the test function itself.
    pub fn run(self, body: impl FnOnce()) {
        match env::var(VARIABLE) {
            Ok(booted) if booted == format!("{self:?}") => body(),
            // The host does not look at this run's verdict.
            Ok(_) => {}
            Err(_) => {
                let (_crate, path) = type_name_of_val(&body).split_once("::").unwrap();
                let test = path.strip_suffix("::{{closure}}").unwrap();
                let outcome = self.outcome();
                let passed = format!("test {test} ... ok");
                assert!(outcome.stdout_text().lines().any(|line| line == passed), "{outcome}");
                assert!(!outcome.console.contains("WARNING"), "{outcome}");
            }
        }
    }

    fn outcome(self) -> &'static Outcome {
        static OUTCOMES: [OnceLock<anyhow::Result<Outcome>>; 4] = [const { OnceLock::new() }; 4];
        let outcome = OUTCOMES[self as usize].get_or_init(|| {
            let program = env::current_exe()?.into_os_string();
            // One test at a time, since the counters cover the whole machine.
            let args = ["--ignored", "--test-threads=1", "--skip=selftests"].map(Into::into);
            let vm = self.vm().epc_mib(EPC_MIB).env(VARIABLE, format!("{self:?}"));
            vm.env("RUST_BACKTRACE", "0").run([program].into_iter().chain(args))
        });
        outcome.as_ref().unwrap_or_else(|error| panic!("{error:#}"))
    }

    fn vm(self) -> Vm {
        match self {
            Self::TwoCpus => Vm::new().cpus(2),
            // In real time the kernel's share is large, and depends on the host.
            Self::Slow => Vm::new().cpus(1).slow_transitions(10 * Vm::TRANSITION_COST),
            Self::Counted => Vm::new().count_instructions(),
            Self::CountedAndSlow => Self::Counted.vm().slow_transitions(Vm::TRANSITION_COST),
        }
    }
}
