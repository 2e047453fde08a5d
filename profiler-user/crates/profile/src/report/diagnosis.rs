//! What a report concludes from the time of the samples, whichever weight its tables then show.

use serde::Serialize;
use sgxprof_core::text::percent;

use super::attribution::Attribution;
use super::breakdown::is_library_os;
use super::findings::Finding;
use super::phases::{Forks, Startup};
use super::section::Section;
use super::time::Times;
use crate::model::Profile;

/// From this share of the CPU time on, a report points to the views that explain it.
const NOTABLE_SHARE: f64 = 0.1;

#[derive(Serialize)]
pub struct Diagnosis {
    time: Times,
    pub findings: Vec<Finding>,
    startup: Option<Startup>,
    forks: Option<Forks>,
    #[serde(skip)]
    pub(super) phase_sections: Vec<Section>,
    #[serde(skip)]
    pub(super) time_section: Section,
}

impl Diagnosis {
    /// The profile must still have its own weights.
    pub fn of(profile: &Profile) -> Self {
        Self::with(profile, &Attribution::new(&profile.stacks))
    }

    pub(super) fn with(profile: &Profile, attribution: &Attribution) -> Self {
        let time = Times::of(profile);
        let mut time_section = time.section(profile);
        time_section.notes.extend(further_views(profile, &time));
        let (startup, forks) = (Startup::of(profile), Forks::of(profile));
        let of_startup = startup.iter().map(|startup| startup.section(profile));
        let phase_sections = of_startup.chain(forks.iter().map(|it| it.section(profile))).collect();
        let findings = Finding::all(profile, &time, attribution);
        Self { time, findings, startup, forks, phase_sections, time_section }
    }
}

/// The sentence that leads from the time by place to `--by`.
fn further_views(profile: &Profile, time: &Times) -> Option<String> {
    let (cpu, stacks) = (profile.cpu_time()?, &profile.stacks);
    let is_in_it = Vec::from_iter(stacks.functions().iter().map(is_library_os));
    let in_library_os = cpu.cells.iter().filter(|cell| {
        stacks.code_ids(cell.stack).next().is_some_and(|leaf| is_in_it[leaf.index()])
    });
    let in_library_os = in_library_os.map(|cell| cell.weight.value).fold(0, u64::saturating_add);
    let whole = cpu.total.value;
    let is_notable = |nanos: u64| nanos > 0 && nanos as f64 >= NOTABLE_SHARE * whole as f64;
    if is_notable(in_library_os) {
        return Some(format!(
            "The library OS itself took {} of the CPU time. `--by syscall` and `--by file` show what \
             it did for the program, and `--by layer` shows all layers.",
            percent(in_library_os, whole)
        ));
    }
    let is_unread = profile.totals.iter().flat_map(|totals| &totals.enclaves).any(|it| !it.debug);
    (profile.origin.has_stacks && !is_unread && time.kernel_nanos.is_some_and(is_notable)).then(|| {
        "`--by syscall` divides the time among system calls, and `--by layer` between the program \
         and what lies below it."
            .into()
    })
}
