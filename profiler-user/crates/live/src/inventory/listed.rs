//! One enclave of the list, put together from what the driver and the runtime say.

use std::ops::Range;

use serde::Serialize;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Pid;
use sgxprof_core::image::ImageFacts;
use sgxprof_core::runtime::{Hints, ListedEnclave};

use crate::bpf::DriverEnclave;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Owner {
    pub pid: Pid,
    pub process: String,
    pub container: Option<String>,
    pub runtime: Option<&'static str>,
}

/// What is not known is absent. Sizes are in bytes.
#[derive(Debug, Default, Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub owner: Owner,
    pub base: Option<Addr>,
    pub size: Option<u64>,
    pub committed: Option<u64>,
    pub resident: Option<u64>,
    pub debug: Option<bool>,
    pub simulated: bool,
    pub threads: Option<u32>,
    pub images: Vec<ImageFacts>,
}

impl Listed {
    /// The addresses that it may have.
    pub fn extent(&self) -> Range<Addr> {
        let base = self.base.unwrap_or_default();
        base..Addr(base.0.saturating_add(self.size.unwrap_or(u64::MAX)))
    }
}

/// A process's enclaves, by base, and at least one. The driver's word counts over the runtime's,
/// which the target can forge.
pub fn merge<'a>(
    owner: &Owner,
    from_driver: impl Iterator<Item = &'a DriverEnclave>,
    hints: Option<&Hints>,
) -> Vec<Listed> {
    let blank = || Listed { owner: owner.clone(), ..Listed::default() };
    let real = |enclave: &DriverEnclave| Listed {
        base: Some(enclave.base),
        size: Some(enclave.size),
        committed: Some(enclave.committed),
        resident: Some(enclave.resident),
        debug: Some(enclave.debug),
        ..blank()
    };
    let mut enclaves: Vec<_> = from_driver.map(real).collect();
    let (known, simulated) = (enclaves.len(), hints.is_some_and(|hints| hints.simulated));
    for &ListedEnclave { base, size, debug, threads } in
        hints.iter().flat_map(|hints| &hints.enclaves)
    {
        if let Some(same) =
            enclaves[..known].iter_mut().find(|enclave| enclave.extent().contains(&base))
        {
            same.threads = threads;
        } else if known == 0 || simulated {
            enclaves.push(Listed { base: Some(base), size, debug, simulated, threads, ..blank() });
        }
    }
    if enclaves.is_empty() {
        enclaves.push(Listed { simulated, ..blank() });
    }
    enclaves.sort_by_key(|enclave| enclave.base);
    enclaves
}

/// Gives each image to the enclave that holds it. They come in order, perhaps several times.
pub fn share_out(enclaves: &mut [Listed], images: impl Iterator<Item = ImageFacts>) {
    for image in images {
        if let Some(enclave) =
            enclaves.iter_mut().rfind(|enclave| enclave.extent().contains(&image.address))
            && enclave.images.last() != Some(&image)
        {
            enclave.images.push(image);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REAL: DriverEnclave =
        DriverEnclave { base: Addr(0x8000), size: 0x8000, debug: false, committed: 2, resident: 1 };

    fn hints(simulated: bool) -> Hints {
        let at = |base| ListedEnclave { base, size: None, debug: Some(true), threads: Some(4) };
        let enclaves = vec![at(Addr(0x2_0000)), at(Addr(0x9000))];
        Hints { simulated, enclaves, ..Hints::default() }
    }

    fn merged(from_driver: &[DriverEnclave], hints: Option<Hints>) -> Vec<Listed> {
        merge(&Owner::default(), from_driver.iter(), hints.as_ref())
    }

    #[test]
    fn a_runtime_adds_to_the_drivers_enclaves_but_invents_none() {
        let [only] = &merged(&[REAL], Some(hints(false)))[..] else { panic!() };
        assert_eq!((only.base, only.debug, only.threads), (Some(REAL.base), Some(false), Some(4)));
        let both = merged(&[REAL], Some(hints(true)));
        assert_eq!(Vec::from_iter(both.iter().map(|enclave| enclave.simulated)), [false, true]);
    }

    #[test]
    fn without_the_driver_what_is_unknown_stays_unknown() {
        let [unknown] = &merged(&[], None)[..] else { panic!() };
        assert_eq!((unknown.base, unknown.size, unknown.debug), (None, None, None));

        let mut enclaves = merged(&[], Some(hints(false)));
        let image =
            |at| ImageFacts { path: None, address: Addr(at), build_id: None, lacks_file: true };
        share_out(&mut enclaves, [0x9000, 0x9000, 0xa000, 0x2_0000].into_iter().map(image));
        let found = enclaves.iter().map(|enclave| (enclave.resident, enclave.images.len()));
        assert_eq!(Vec::from_iter(found), [(None, 2), (None, 1)]);
    }
}
