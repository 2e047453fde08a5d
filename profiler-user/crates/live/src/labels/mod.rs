//! The workers' part of `--label`: tells the readers where each enclave keeps the variable, and
//! refuses a value that was read by a plan which has turned out to be wrong.

use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::enclave::StateError;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{Image, MappedImage, thread_local};
use sgxprof_core::label::{
    Label, LabelLocation, LabelLocator, LabelPlan, LabelValue, MissingLabel,
};
use sgxprof_core::memory::Memory;
use sgxprof_core::sampler::{Boundary, CaptureHeader, Generation, Ocall, WhyUnread};

use crate::images::{ImageFinder, ProcessCode};
use crate::stacks::CallStack;
use crate::tuning::{LABEL_LOAD_TIME, LABEL_PAUSE_FACTOR, LABEL_PAUSES};

/// This runtime's programs share one enclave, and nothing tells whose FS base a thread has.
const MANY_PROGRAMS: &str = "occlum";

/// What is kept of one process.
#[derive(Debug, Default)]
pub struct ProcessLabels {
    pub plan: LabelPlan,
    /// A reader with an older view has read no label.
    told_from: Generation,
    /// A reader with an older view has gone by a route that has since been given up.
    valid_from: Generation,
    /// The generation of the images from which the routes were worked out.
    searched: Generation,
    next_search: Time,
    pause: Duration,
}

impl ProcessLabels {
    /// The readers read labels from the process's next view on.
    pub fn new(process: &mut ProcessCode) -> Self {
        let mut labels = Self { told_from: process.generation.advance(), ..Self::default() };
        labels.plan.is_on = true;
        labels
    }

    /// The label of a sample. Building its stack has shown any new code.
    pub fn label(
        &mut self,
        (header, stack): (&CaptureHeader, &CallStack),
        process: &mut ProcessCode,
        images: &ImageFinder,
        variables: &mut LabelLocator,
    ) -> Result<LabelValue, MissingLabel> {
        let Label { entry, value } = self.as_read(header, stack, process)?;
        let is_settled =
            matches!(value, Ok(_) | Err(MissingLabel::NotSet | MissingLabel::Unreadable));
        let is_new = self.plan.location(entry) == Err(MissingLabel::NotReady);
        if is_new || (!is_settled && header.time >= self.next_search) {
            let (began, resolved_before) = (process.machine.now(), process.last_resolved);
            drop_replaced(process, |_| true);
            images.preload_listed(process, began.plus(LABEL_LOAD_TIME));
            if let Some(base) = header.enclave_base() {
                images.resolve(process, entry, base, header.time);
            }
            self.update(entry, process, variables);
            self.pause = (self.pause * 2).clamp(LABEL_PAUSES.start, LABEL_PAUSES.end);
            // The next search does not load the same images again, so their time does not count.
            let now = process.machine.now();
            let has_loaded = process.last_resolved != resolved_before;
            let cost = if has_loaded { Duration::ZERO } else { now.since(began) };
            self.next_search = now.plus(self.pause.max(cost * LABEL_PAUSE_FACTOR));
        } else if process.last_resolved > self.searched {
            self.update(entry, process, variables);
            // More images are likely to follow.
            self.pause = Duration::ZERO;
        }
        let is_current = header.generation >= self.valid_from;
        value.and_then(|value| is_current.then_some(value).ok_or(MissingLabel::NotReady))
    }

    fn as_read(
        &self,
        header: &CaptureHeader,
        stack: &CallStack,
        process: &ProcessCode,
    ) -> Result<Label, MissingLabel> {
        match header.boundary {
            _ if process.is_simulated() => Err(MissingLabel::Simulated),
            _ if stack.is_others_ocall => Err(MissingLabel::Outside),
            Boundary::Inside { entry, .. } | Boundary::InOcall(Ocall { entry: Ok(entry), .. }) => {
                // The reader had not been told yet, or the runtime has saved no FS base.
                let unread = match header.generation >= self.told_from {
                    true => self.plan.location(entry).err().unwrap_or(MissingLabel::NoStorage),
                    false => MissingLabel::NotReady,
                };
                Ok(header.label.unwrap_or(Label { entry, value: Err(unread) }))
            }
            Boundary::Unread(why) | Boundary::InOcall(Ocall { entry: Err(why), .. }) => {
                Err(match why {
                    WhyUnread::State(StateError::Production) => MissingLabel::Production,
                    _ => MissingLabel::Unconfirmed,
                })
            }
            Boundary::Outside | Boundary::Exiting => Err(MissingLabel::Outside),
        }
    }

    /// Works out the routes of this enclave and of the process's others.
    fn update(&mut self, entry: Addr, process: &mut ProcessCode, variables: &mut LabelLocator) {
        drop_replaced(process, thread_local::has_variables);
        let others = self.plan.entries().filter(|other| *other != entry);
        for entry in Vec::from_iter(others.chain([entry])) {
            let route = location(entry, process, variables);
            let had_route = self.plan.location(entry).is_ok();
            // The last samples of an enclave that is gone were read by a good route.
            if had_route && process.memory.as_deref().word(entry).is_err() {
                continue;
            }
            if self.plan.set(entry, route) {
                let generation = process.generation.advance();
                if had_route {
                    self.valid_from = generation;
                }
            }
        }
        self.searched = process.generation;
    }
}

fn location(
    entry: Addr,
    process: &ProcessCode,
    variables: &mut LabelLocator,
) -> Result<LabelLocation, MissingLabel> {
    if process.runtime() == Some(MANY_PROGRAMS) {
        return Err(MissingLabel::UnknownLayout);
    }
    variables.location(entry, &images_of(entry, process), &process.memory.as_deref())
}

/// Forgets those of the suspect images in enclaves that other code has replaced.
fn drop_replaced(process: &mut ProcessCode, is_suspect: fn(&Image) -> bool) {
    let suspects = process.regions.iter().filter(|(_, region)| {
        region.backing.is_enclave()
            && region.image().is_some_and(|mapped| is_suspect(&mapped.image))
    });
    for start in Vec::from_iter(suspects.map(|(range, _)| range.start)) {
        process.revalidate(start, process.machine.now());
    }
}

/// Of an enclave that no runtime lists, only the image with the entry point is known to be its own.
fn images_of(entry: Addr, process: &ProcessCode) -> Vec<MappedImage> {
    let hints = process.hints.as_ref();
    let enclaves = hints.iter().flat_map(|hints| &hints.enclaves);
    let own = enclaves.clone().filter(|own| own.base <= entry).max_by_key(|own| own.base);
    let next = enclaves.map(|enclave| enclave.base).filter(|base| *base > entry).min();
    let extent = own.and_then(|own| {
        let end = own.size.map(|size| own.base.plus(size)).or(next).unwrap_or(Addr(u64::MAX));
        Some(own.base..end).filter(|extent| extent.contains(&entry))
    });
    // An image that has been unloaded stays in memory. A runtime that guesses at files has no
    // full list.
    let list = hints.filter(|hints| hints.files.is_empty() && !hints.images.is_empty());
    let is_loaded = |at| list.is_none_or(|list| list.images.iter().any(|image| image.header == at));
    let regions = process.regions.iter().filter(|(_, region)| region.backing.is_enclave());
    let mut images = Vec::from_iter(regions.filter_map(|(range, region)| {
        let image = region.image()?;
        let is_inside = extent.as_ref().is_some_and(|extent| extent.contains(&image.start()));
        (range.contains(&entry) || (is_inside && is_loaded(image.start()))).then(|| image.clone())
    }));
    images.sort_by_key(MappedImage::start);
    images.dedup_by_key(|mapped| (mapped.start(), mapped.image.rules.id));
    images
}
