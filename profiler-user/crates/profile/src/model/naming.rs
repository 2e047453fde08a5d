//! Turns a sample's addresses into a stack of named frames.

use std::ops::Range;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::unwind::{UnwindMethod, Unwinder};
use sgxprof_os::kernel::Kernel;

use super::frames::FrameNamer;
use super::generated::GeneratedNames;
use super::images::Images;
use super::interpreted::InterpretedNamer;
use super::options::WantedEnclave;
use super::space::{AddressSpace, Region};
use super::{ReadOptions, StackId, UNKNOWN};
use crate::perf_data::markers::{is_event_marker, is_in_marker_page, marker_at};
use crate::perf_data::names::{is_generated_code, is_interpreted, is_without_image};
use crate::perf_data::{MappingRecord, Producer, SampleRecord as Sample};
use crate::schema::Totals;

/// A day of a build server has some millions.
pub const MAX_MAPPINGS: u64 = 50_000_000;

/// The one image of Gramine's files that lies outside the enclave.
const GRAMINE_LOADER: &str = "loader";

pub struct StackNamer {
    pub images: Images,
    pub frames: FrameNamer,
    interpreted: InterpretedNamer,
    /// It is absent until the recording has turned out to need it.
    pub generated: Option<GeneratedNames>,
    wanted: Option<WantedEnclave>,
    kernel: AddressSpace,
    spaces: FxHashMap<Pid, AddressSpace>,
    mappings: u64,
    pub unwinder: Unwinder,
    /// The addresses of the current sample, from the leaf on.
    chain: Vec<Addr>,
    /// The bases of the enclaves that the current sample passes through.
    pub passed: Vec<Addr>,
    /// The enclaves that have the wanted image, by process and base.
    with_image: Vec<(Pid, Addr)>,
}

impl StackNamer {
    pub fn new(images: Images, options: &ReadOptions) -> Self {
        let (frames, wanted) = (FrameNamer::new(options), options.filter.enclave.clone());
        let (kernel, spaces, mappings, chain, with_image) = Default::default();
        let unwinder = Unwinder::new(UnwindMethod::Auto);
        let interpreted = InterpretedNamer::new(options.no_inline);
        Self {
            images,
            frames,
            interpreted,
            generated: None,
            wanted,
            kernel,
            spaces,
            mappings,
            unwinder,
            chain,
            passed: Vec::new(),
            with_image,
        }
    }

    /// Forgets all that holds for one file alone.
    pub fn begin_file(&mut self) {
        (self.kernel, self.spaces, self.mappings, self.with_image) = Default::default();
        (self.generated, self.passed) = Default::default();
        self.interpreted.begin_file();
    }

    pub fn map(&mut self, mapping: &MappingRecord, totals: Option<&Totals>) -> Result<()> {
        self.images.descriptions.add(mapping)?;
        self.interpreted.names.add(mapping)?;
        let start = mapping.range.start;
        if !mapping.is_code
            || is_in_marker_page(start)
            || is_event_marker(start)
            || is_interpreted(start)
        {
            return Ok(());
        }
        self.mappings += 1;
        ensure!(self.mappings <= MAX_MAPPINGS, "it has over {MAX_MAPPINGS} mappings");
        let image = self.images.add(mapping, totals)?;
        let place = match self.images.producer {
            _ if Kernel::is_named(mapping.path)
                || (mapping.is_kernels() && self.images.producer == Producer::Sgxprof) =>
            {
                Place::Kernel
            }
            Producer::Sgxprof if mapping.in_enclave => Place::Enclave,
            Producer::Gramine if self.images.name(image) != GRAMINE_LOADER => Place::Enclave,
            _ => Place::Host,
        };
        let mut region = Region::new(start, mapping.offset, image, place);
        (region.is_generated, region.has_no_image) =
            (is_generated_code(mapping), is_without_image(mapping));
        let listed = totals.filter(|_| place == Place::Enclave);
        region.enclave = listed.and_then(|totals| totals.enclave_at(mapping.pid, start));
        if let Some(wanted) = self.wanted.as_ref().filter(|_| place == Place::Enclave) {
            let base = region.enclave;
            region.is_wanted = match wanted {
                WantedEnclave::Base(wanted) => base == Some(*wanted),
                WantedEnclave::Image(name) => {
                    name == self.images.name(image)
                        || base.is_some_and(|base| self.with_image.contains(&(mapping.pid, base)))
                }
            };
        }
        match place {
            Place::Kernel => self.kernel.map(mapping.range.clone(), region),
            _ => self.spaces.entry(mapping.pid).or_default().map(mapping.range.clone(), region),
        }
        Ok(())
    }

    /// It must see every mapping before [`Self::map`] does, if an enclave is wanted by an image: its
    /// other images may come earlier.
    pub fn look_ahead(&mut self, mapping: &MappingRecord, totals: Option<&Totals>) {
        if let Some(WantedEnclave::Image(name)) = &self.wanted
            && mapping.in_enclave
            && mapping.path.ends_with(name)
            && let Some(base) =
                totals.and_then(|totals| totals.enclave_at(mapping.pid, mapping.range.start))
            && !self.with_image.contains(&(mapping.pid, base))
        {
            self.with_image.push((mapping.pid, base));
        }
    }

    /// Returns `None` if the stack does not pass through the wanted enclave. An event's own frames are left out.
    pub fn stack(&mut self, sample: &Sample) -> Option<StackId> {
        let space = self.spaces.entry(sample.task.pid).or_default();
        self.chain.clear();
        self.passed.clear();
        self.chain.extend(sample.chain());
        match sample.raw_stack {
            Some(raw) => space.unwind(raw, &self.images, &mut self.unwinder, &mut self.chain),
            None if self.chain.is_empty() => self.chain.push(sample.ip),
            None => {}
        }
        if self.wanted.is_some()
            && !self.chain.iter().any(|at| space.at(*at).is_some_and(|region| region.is_wanted))
        {
            return None;
        }
        let mut stack = StackId::default();
        let mut latest: Option<(&Range<Addr>, &Region)> = None;
        for &at in self.chain.iter().rev().filter(|at| !is_event_marker(**at)) {
            if let Some(pushed) = self.interpreted.push(stack, at, &mut self.frames.stacks) {
                stack = pushed;
                continue;
            }
            let is_kernel = (at.0 as i64) < 0;
            if latest.is_none_or(|(range, _)| !range.contains(&at)) {
                latest = if is_kernel { &self.kernel } else { &*space }.regions.get(at);
                self.passed.extend(latest.and_then(|(_, region)| region.enclave));
            }
            if let Some((_, region)) = latest {
                let (frames, images) = (&mut self.frames, &self.images);
                let code = (&mut self.generated, &mut self.interpreted);
                stack = push_in(
                    (frames, images),
                    code,
                    stack,
                    (region, at),
                    (sample.task.pid, sample.time),
                );
                continue;
            }
            let (name, place) = match marker_at(at) {
                Some(marker) => (marker.name(), marker.place()),
                None if is_kernel => (UNKNOWN, Place::Kernel),
                None if self.images.producer == Producer::Gramine => (UNKNOWN, Place::Enclave),
                None => (UNKNOWN, Place::Host),
            };
            stack = self.frames.push_marker(stack, name, place);
        }
        Some(stack)
    }

    /// Puts the frames at an address of `region` on top of a stack.
    pub fn push_in(
        &mut self,
        stack: StackId,
        region: &Region,
        at: Addr,
        pid: Pid,
        time: Option<Time>,
    ) -> StackId {
        let code = (&mut self.generated, &mut self.interpreted);
        push_in((&mut self.frames, &self.images), code, stack, (region, at), (pid, time))
    }

    /// Puts a marker on top, which belongs where the frame below it does.
    pub fn mark(&mut self, stack: StackId, name: &str) -> StackId {
        let place = self.frames.stacks.leaf(stack).map_or(Place::Host, |leaf| leaf.place);
        self.frames.push_marker(stack, name, place)
    }
}

#[inline]
fn push_in(
    (frames, images): (&mut FrameNamer, &Images),
    (generated, interpreted): (&mut Option<GeneratedNames>, &mut InterpretedNamer),
    stack: StackId,
    (region, at): (&Region, Addr),
    (pid, time): (Pid, Option<Time>),
) -> StackId {
    if let Some(generated) = generated.as_mut().filter(|_| region.has_no_image) {
        let (names, time) =
            (generated.of(pid, interpreted.names.program_of(pid)), time.unwrap_or_default());
        if let Some(frame) = names.frame_at(at, time..=time, region.place == Place::Enclave) {
            return interpreted.push_generated(stack, &frame, &mut frames.stacks);
        }
    }
    match region.is_generated {
        true => frames.push_marker(stack, Marker::Jit.name(), region.place),
        false => frames.push(stack, region, at, images),
    }
}
