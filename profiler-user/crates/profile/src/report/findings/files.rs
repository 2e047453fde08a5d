//! Findings on Gramine's encrypted and trusted files.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::time;

use super::remedies::{self, Hashing};
use super::signs::Sign;
use super::{Evidence, Finding, LONG_START_NANOS, Stake};
use crate::model::Weight;
use crate::report::files::{FileKind, FileSamples, FileWork, file_samples, file_times};

const LISTED_FILES: usize = 5;

const EVERY_PROGRAMS_FILES: [&str; 2] = ["ld-linux-x86-64.so.2", "libc.so.6"];
/// A large program takes so many times as long to check as those files and the library OS do.
const LARGE_PROGRAM_FACTOR: u64 = 5;

fn sum<'a>(samples: impl IntoIterator<Item = &'a FileSamples>) -> Weight {
    samples.into_iter().map(|samples| samples.weight).sum()
}

fn file_name(samples: &FileSamples) -> Option<&str> {
    samples.file.as_ref().ok()?.rsplit('/').next()
}

/// The files that take longest, as the end of a sentence and for the JSON.
fn top_files(samples: &[FileSamples]) -> (String, Vec<Value>) {
    let times = file_times(samples.iter().cloned());
    let named = times.iter().filter_map(|time| Some((time.file.as_ref().ok()?, time.total.value)));
    let (count, all) = (named.clone().count(), sum(samples).value);
    let words = named.clone().next().map(|(name, nanos)| match nanos as f64 / all as f64 {
        share if share > 0.5 => format!(", mostly for {name}"),
        share if count == 1 => format!(", {:.0}% of it for {name}", share * 100.0),
        share => format!(", for {count} files, of which {name} leads with {:.0}%", share * 100.0),
    });
    let file = |(name, nanos): (&std::sync::Arc<str>, u64)| json!({"path": **name, "nanos": nanos});
    (words.unwrap_or_default(), named.take(LISTED_FILES).map(file).collect())
}

impl Evidence<'_> {
    pub(super) fn files(&self) -> [Option<Finding>; 2] {
        if !self.has_ticks() {
            return [None, None];
        }
        let mut all = file_samples(self.profile, Event::Cpu);
        // What a fork hashes again is the fork's cost.
        all.retain(|samples| !self.signs.has(samples.stack, Sign::Fork));
        let of_kind = |wanted| {
            let is_wanted = |it: &&FileSamples| it.work.is_some_and(|(kind, _)| kind == wanted);
            Vec::from_iter(all.iter().filter(is_wanted).cloned())
        };
        [self.encrypted(&of_kind(FileKind::Encrypted)), self.trusted(of_kind(FileKind::Trusted))]
    }

    fn sum_with(&self, samples: &[FileSamples], sign: Sign) -> Weight {
        sum(samples.iter().filter(|samples| self.signs.has(samples.stack, sign)))
    }

    fn encrypted(&self, samples: &[FileSamples]) -> Option<Finding> {
        let total = Some(sum(samples)).filter(|total| self.matters(*total))?.value;
        let is_cipher = |it: &&FileSamples| matches!(it.work, Some((_, FileWork::Encrypting)));
        let cipher = sum(samples.iter().filter(is_cipher)).value;
        let writing = self.sum_with(samples, Sign::Writing).value;
        let is_mostly_writing = writing > total / 2;
        let (percent, (for_files, files)) = (self.percent(total), top_files(samples));
        let text = format!(
            "Encrypted files take {percent:.0}% of the CPU time{for_files}. Most of it goes to {}.",
            if is_mostly_writing { "writing" } else { "opening and reading" }
        );
        let numbers = json!({
            "percent": percent,
            "encrypting_nanos": cipher,
            "moving_nanos": total - cipher,
            "writing_nanos": writing,
            "files": files,
        });
        let remedy = remedies::encrypted_files(self.profile, is_mostly_writing);
        Some(Finding::new("encrypted_files", Stake::Cpu(total), text, remedy, numbers))
    }

    fn trusted(&self, mut samples: Vec<FileSamples>) -> Option<Finding> {
        let in_enclave =
            self.profile.stacks.functions().iter().filter(|it| it.place == Place::Enclave);
        let images = BTreeSet::from_iter(in_enclave.map(|function| &*function.image));
        // A program that has a mount of its own is hashed when that is made, before it is loaded.
        let is_code = |it: &FileSamples| file_name(it).is_some_and(|name| images.contains(name));
        // The stacks of a process that ends before its images are read lack the dynamic linker.
        let is_loading = |samples: &FileSamples| {
            let has = |sign| self.signs.has(samples.stack, sign);
            has(Sign::Loading) || (has(Sign::Cut) || is_code(samples)) && !has(Sign::Reading)
        };
        let is_unavoidable = |it: &&FileSamples| {
            self.signs.has(it.stack, Sign::LoadingGramine)
                || file_name(it).is_some_and(|name| EVERY_PROGRAMS_FILES.contains(&name))
        };
        let all_loading = sum(samples.iter().filter(|it| is_loading(it))).value;
        let least = sum(samples.iter().filter(|it| is_loading(it)).filter(is_unavoidable)).value;
        // Every program has to be checked once, so that counts only for a large one.
        let counts_loading =
            all_loading >= LONG_START_NANOS && all_loading / LARGE_PROGRAM_FACTOR >= least;
        samples.retain(|samples| counts_loading || !is_loading(samples));
        let total = Some(sum(&samples)).filter(|total| self.matters(*total))?.value;

        let later = Vec::from_iter(samples.iter().filter(|it| !is_loading(it)).cloned());
        let opening = self.sum_with(&later, Sign::Opening).value;
        let (loading, reading) = (total - sum(&later).value, sum(&later).value - opening);
        let parts = [
            (loading, Hashing::Loading, "as programs are loaded"),
            (opening, Hashing::Opening, "as files are first opened"),
            (reading, Hashing::Reading, "as files are read or mapped"),
        ];
        let (most, mostly, when) = parts.into_iter().max_by_key(|(nanos, ..)| *nanos)?;
        let (percent, (for_files, files)) = (self.percent(total), top_files(&samples));
        let subject = if loading < all_loading {
            "Apart from loading programs, checking"
        } else {
            "Checking"
        };
        let text = format!(
            "{subject} the hashes of trusted files takes {percent:.0}% of the CPU time{for_files}. \
             Of that, {} is spent {when}.",
            time(most)
        );
        let numbers = json!({
            "percent": percent,
            "loading_nanos": loading,
            "opening_nanos": opening,
            "reading_nanos": reading,
            "files": files,
        });
        let remedy = remedies::trusted_files(self.profile, mostly);
        Some(Finding::new("trusted_files", Stake::Cpu(total), text, remedy, numbers))
    }
}
