//! What SGX costs, for a person.

use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::time;

use super::parts::Part;
use super::{Extra, SgxCost};
use crate::diff::Diff;
use crate::diff::basis::{Basis, BasisKind};
use crate::diff::setting::{Crossing, Setting};
use crate::model::{Cell, Profile, Unit, Weight};
use crate::perf_data::Producer;
use crate::report::section::{Column, Section};
use crate::report::time::Times;

/// A smaller share of the enclave's run gets no remark.
const NOTABLE_SHARE: f64 = 0.02;

/// A whole stack has at least the program's entry, the C library's and `main`.
const LEAST_FRAMES: usize = 3;

fn lacks_callers(profile: &Profile) -> bool {
    let (stacks, cpu) = (&profile.stacks, &profile.events[&Event::Cpu]);
    let is_short = |cell: &&Cell| {
        let frames = stacks.code(cell.stack);
        frames.filter(|it| it.place == Place::Host && !it.image.is_empty()).count() < LEAST_FRAMES
    };
    let short: Weight = cpu.cells.iter().filter(is_short).map(|cell| cell.weight).sum();
    short.value > cpu.total.value / 2
}

impl Part {
    /// Its name, and what it is.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Transitions => ["transitions", "entering and leaving"],
            Self::Paging => ["paging", "page faults, in the kernel"],
            Self::CodeThatPages => ["code that pages", "their exits and resumes"],
            Self::Runtime => ["runtime", "the library OS or the SDK"],
            Self::SameCode => ["same code", "the program and its libraries"],
            Self::Unsplit => ["enclave, not split", "the program and the runtime"],
            Self::Startup => ["start-up", "building, hashing, loading"],
            Self::Host => ["host", "code that only the host has"],
            Self::Kernel => ["kernel", "system calls and all else"],
            Self::Profiler => ["profiler", "sgxprof's probes"],
        }
    }
}

impl Extra {
    fn signed(&self) -> String {
        let sign = if self.extra_nanos < 0.0 { '-' } else { '+' };
        let noise = if self.beyond_noise { "" } else { "~" };
        match self.extra_nanos.abs().ceil() as u64 {
            0 => "0".into(),
            nanos => format!("{noise}{sign}{}", time(nanos)),
        }
    }

    /// Shares of a difference that is noise, or no cost, would mean nothing.
    fn cells(&self, total: &Self, basis: &Basis) -> [String; 4] {
        let share = (self.extra_nanos / total.extra_nanos * 100.0).round() as i64;
        let has_share = total.beyond_noise && total.extra_nanos > 0.0;
        let [outside, inside] = [self.outside_nanos, self.inside_nanos]
            .map(|nanos| basis.figure(Some(nanos), Unit::Nanoseconds));
        [outside, inside, self.signed(), if has_share { format!("{share}%") } else { "".into() }]
    }
}

impl SgxCost {
    pub fn section(&self, basis: &Basis) -> Section {
        let (outside, inside) = (self.old.min(self.new), self.old.max(self.new));
        let subject = if inside == Setting::Enclave { "SGX" } else { "the runtime" };
        let mut columns = vec![Column::text("part")];
        let outside_heading = if outside == Setting::Ordinary { "ordinary" } else { "simulated" };
        let inside_heading = if inside == Setting::Enclave { "enclave" } else { "simulated" };
        columns.extend([outside_heading, inside_heading, "extra", "share"].map(Column::figure));
        columns.extend([Column::text("mostly in"), Column::extra("")]);
        let title = format!("What {subject} costs in CPU time, {}", basis.words);
        let mut section = Section::new(title, &columns);
        if let Some(total) = &self.total {
            let parts = self.parts.iter().map(|(part, extra)| (part.words(), extra.as_ref()));
            for ([name, meaning], extra) in parts.chain([(["total", ""], Some(total))]) {
                let unmeasured = || ["", "", "not measured", ""].map(String::from);
                let cells = extra.map_or_else(unmeasured, |extra| extra.cells(total, basis));
                let most = extra.and_then(|extra| extra.mostly_in.clone()).unwrap_or_default();
                let row = [name.into()].into_iter().chain(cells).chain([most, meaning.into()]);
                section.rows.push(row.collect());
            }
        }
        section.notes.push(self.sentence());
        section.notes.extend(self.notes.iter().cloned());
        section
    }

    /// Says what is compared, and how it comes out.
    pub fn sentence(&self) -> String {
        let runs = format!("Old is {} and new is {}", self.old.words(), self.new.words());
        let side = if self.new > self.old { "New" } else { "Old" };
        match self.total.as_ref().filter(|total| total.outside_nanos > 0.0) {
            Some(total) => {
                let factor = total.inside_nanos / total.outside_nanos;
                format!("{runs}. {side} takes {factor:.2} times as much CPU time.")
            }
            None => format!("{runs}."),
        }
    }

    /// What the figures leave out, or cannot tell.
    pub(super) fn remarks(&self, diff: &Diff, crossing: Crossing) -> Vec<String> {
        let [outside, inside] = [crossing.outside(), crossing.inside()].map(|it| diff.profiles[it]);
        let is_unmeasured = |part| matches!(self.parts.get(&part), Some(None));
        let all = self.total.as_ref().map_or(0.0, |total| total.inside_nanos);
        let is_notable = |part| {
            let extra = self.parts.get(&part).and_then(Option::as_ref);
            extra.is_some_and(|extra| extra.inside_nanos > NOTABLE_SHARE * all)
        };
        let mut enclaves = inside.totals.iter().flat_map(|totals| &totals.enclaves);
        let is_production = enclaves.any(|enclave| !enclave.debug);
        let has_kernel = |it: &Profile| Times::of(it).kernel_nanos.is_some_and(|nanos| nanos > 0);
        let same_code = self.parts.get(&Part::SameCode).and_then(Option::as_ref);
        let remarks = [
            (
                same_code.is_some_and(|extra| extra.beyond_noise && extra.extra_nanos < 0.0),
                "The same code took less time in the enclave. Check that both runs did the same work.",
            ),
            (
                diff.basis.kind == BasisKind::PerSecond,
                "Per second, the difference is the cost only if both runs did their work at the same \
                 rate. Otherwise give --per run, or the work of each.",
            ),
            (
                is_unmeasured(Part::SameCode) && is_production,
                "Nobody can see into a production enclave. So the runtime, the program, each entry \
                 and the start-up within the enclave are one part, which is set against the whole \
                 program outside. A debug enclave shows them apart.",
            ),
            (
                is_unmeasured(Part::SameCode) && !is_production,
                "Most of the enclave's code could not be read or has no names. So the runtime and \
                 the program are one part, which is set against the whole program outside.",
            ),
            (
                !is_unmeasured(Part::SameCode) && is_notable(Part::Unsplit),
                "Some of the enclave's code could not be read or has no names, so the runtime and \
                 the same code cost more than is shown for them.",
            ),
            (
                is_notable(Part::CodeThatPages),
                "Code that pages is the program's too. The CPU's exit and resume at a page fault \
                 count as time of the function that faulted, so less paging lowers this part.",
            ),
            (
                is_unmeasured(Part::Paging) && inside.origin.producer == Producer::Sgxprof,
                "Paging is within the kernel's time. To tell it apart takes kernel stacks with names.",
            ),
            (
                inside.origin.producer == Producer::Gramine,
                "Gramine's profiler does not see transitions, paging or the kernel, so the cost is \
                 higher than this.",
            ),
            (
                outside.origin.producer != Producer::Sgxprof && !has_kernel(outside),
                "The ordinary run has no sample in the kernel, which perf leaves out without root. \
                 The kernel's part may be too high.",
            ),
            (
                outside.origin.producer == Producer::Perf && lacks_callers(outside),
                "Most of perf's stacks lack their callers, as in code without frame pointers. That \
                 leaves the parts right, but not the functions. Record with --call-graph dwarf.",
            ),
            (
                true,
                if diff.profiles.iter().all(|it| it.measured(Event::OffCpu).is_some()) {
                    "Waiting is not in these figures, but under off-cpu."
                } else {
                    "Waiting is not in these figures. To compare it, record both with -e cpu,off-cpu."
                },
            ),
        ];
        remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }
}
