//! The advice on files that lack symbols, which `record`, `top` and `report` give alike.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use super::blame::StackFrame;
use super::{Function, FunctionWeight, ShownFrames, Weight};

/// Less than this share of the CPU time, or fewer samples, are not worth the reader's trouble.
const MIN_SHARE: f64 = 0.05;
const MIN_SAMPLES: u64 = 10;
const NAMED_FILES: usize = 3;

/// The CPU time in code without names. An interpreter's does not count while the functions of its
/// application explain it.
#[derive(Default)]
pub struct MissingNames<'a> {
    by_image: BTreeMap<&'a str, Weight>,
    generated: Weight,
}

impl<'a> MissingNames<'a> {
    pub fn of_ranked(functions: &'a [FunctionWeight], frames: ShownFrames) -> Self {
        let mut missing = Self::default();
        for FunctionWeight { function, weight, parts, .. } in functions {
            // The parts of a function without a name are empty.
            if function.is_nameless() {
                missing.add(function, weight.own);
            }
            for part in parts.iter().filter(|part| !part.is_interpreter) {
                let name = part.function.as_deref().unwrap_or_default();
                missing.add_to(&part.image, name, part.nameless);
            }
        }
        // Without the application's frames, generated code reads [jit] even if it has a name.
        if frames == ShownFrames::Native {
            missing.generated = Weight::default();
        }
        missing
    }

    /// `function` is the one without a name, or another of its image.
    pub(crate) fn add(&mut self, function: &'a Function, weight: Weight) {
        if function.place != Place::Kernel {
            self.add_to(&function.image, &function.name, weight);
        }
    }

    fn add_to(&mut self, image: &'a str, name: &str, weight: Weight) {
        if name == Marker::Jit.name() {
            self.generated += weight;
        } else if !image.is_empty() && !image.starts_with('[') {
            *self.by_image.entry(image).or_default() += weight;
        }
    }

    /// `whole` is all CPU time. A file that one of the `earlier` notes names is left out.
    pub fn notes(&self, whole: u64, earlier: &[String]) -> Vec<String> {
        let share = |weight: Weight| {
            let share = weight.value as f64 / whole.max(1) as f64;
            (share >= MIN_SHARE && weight.samples >= MIN_SAMPLES).then_some(share * 100.0)
        };
        let is_named = |image: &str| {
            let mut words = earlier.iter().flat_map(|note| note.split([' ', '/', ',', ':']));
            words.any(|word| word == image)
        };
        let files = (self.by_image.iter().sorted_by_key(|(_, weight)| Reverse(weight.value)))
            .filter(|(image, _)| !is_named(image))
            .filter_map(|(image, weight)| Some(format!("{:.0}% in {image}", share(*weight)?)))
            .take(NAMED_FILES)
            .join(", ");
        let of_files = (!files.is_empty()).then(|| {
            format!(
                "Some CPU time is in code that lacks symbols: {files}. To name it, install the \
                 file's debug package, link a debug file to it, or give one with --image. \
                 `sgxprof report` also asks the servers in DEBUGINFOD_URLS."
            )
        });
        let of_generated = share(self.generated).map(|percent| {
            format!(
                "{percent:.0}% of the CPU time is in generated code that has no names, [jit]. To name \
                 it, have its runtime write a perf map, as `node --perf-basic-prof` does, or name one \
                 with --perf-map."
            )
        });
        of_files.into_iter().chain(of_generated).collect()
    }
}
