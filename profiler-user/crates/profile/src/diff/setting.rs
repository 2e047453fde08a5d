//! Where a recorded program ran: as an ordinary process, in a simulated enclave or in a real one.

use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;

use crate::model::Profile;

/// A recording with one of these has an enclave, even if no sample fell into it or perf made it.
const SGX_FUNCTIONS: [&str; 5] =
    ["__vdso_sgx_enter_enclave", "async_exit_pointer", "sgx_ioctl", "sgx_vma_fault", "sgx_ecall"];

/// Each has more of SGX than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Setting {
    Ordinary,
    /// `gramine-direct`, or an SDK's simulation mode.
    Simulated,
    Enclave,
}

impl Setting {
    /// It is absent if the samples do not settle it.
    fn of(profile: &Profile) -> Option<Self> {
        profile.events.values().find(|event| event.total.samples > 0)?;
        let functions = profile.stacks.functions();
        let enclaves = profile.totals.iter().flat_map(|totals| &totals.enclaves);
        let mut enclaves = enclaves.filter(|enclave| {
            profile.filter.is_none() || profile.threads.iter().any(|it| it.pid == enclave.pid)
        });
        if functions.iter().any(|function| function.place == Place::Enclave) {
            // Without the recorder's list, a simulated enclave looks like a real one.
            let is_simulated = enclaves.clone().next().is_some() && enclaves.all(|it| it.simulated);
            return Some(if is_simulated { Self::Simulated } else { Self::Enclave });
        }
        let has_rows = |event| profile.measured(event).is_some_and(|it| !it.rows.is_empty());
        let has_sgx = enclaves.next().is_some()
            || [Event::Ocall, Event::Ecall, Event::Aex].into_iter().any(has_rows)
            || functions.iter().any(|function| SGX_FUNCTIONS.contains(&&*function.identity.name));
        (!has_sgx).then_some(Self::Ordinary)
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Ordinary => "an ordinary run",
            Self::Simulated => "a simulated enclave",
            Self::Enclave => "an enclave",
        }
    }
}

/// Two recordings that differ in their setting.
#[derive(Clone, Copy, Debug)]
pub struct Crossing {
    /// Those of the old recording and of the new.
    pub settings: [Setting; 2],
}

impl Crossing {
    pub fn of(profiles: [&Profile; 2]) -> Option<Self> {
        let settings = [Setting::of(profiles[0])?, Setting::of(profiles[1])?];
        let is_certain =
            settings.contains(&Setting::Ordinary) || profiles.iter().all(|it| it.totals.is_some());
        (settings[0] != settings[1] && is_certain).then_some(Self { settings })
    }

    /// The side with more of SGX.
    pub fn inside(self) -> usize {
        usize::from(self.settings[1] > self.settings[0])
    }

    pub fn outside(self) -> usize {
        1 - self.inside()
    }
}
