//! Follows the perf maps and jitdumps of a process, from its first sample in generated code on.
//!
//! All of this can wait for the target's file system, so it runs on a worker.

mod followed;
mod search;

use std::sync::Arc;

use sgxprof_core::generated_code::{CodeNames, NamedCode};
use sgxprof_core::ids::Time;
use sgxprof_core::runtime::GRAMINE;
use sgxprof_core::sample::Program;

pub(super) use self::search::AllPerfMaps;
use self::search::Search;
use super::Sink;
use super::context::Context;
use super::notices::Topic;
use crate::images::ProcessCode;

/// A program with fewer samples in nameless code is not worth a notice.
const SAMPLES_FOR_NOTICE: u64 = 50;

/// What a process has read of its files, which a forked child begins with.
#[derive(Clone, Default)]
pub(super) struct KnownCode {
    readings: Vec<Arc<[Arc<NamedCode>]>>,
    files: u16,
}

#[derive(Default)]
pub(super) struct PerfMaps {
    pub names: CodeNames,
    /// When the program was first heard of.
    began: Time,
    known: KnownCode,
    /// `names` and the sink have had this many of the readings.
    passed_on: usize,
    search: Option<Search>,
    /// All that the process had written by then has been read.
    read_at: Time,
    nameless_samples: u64,
}

impl PerfMaps {
    pub fn new(began: Time, known: KnownCode) -> Self {
        Self { began, known, ..Self::default() }
    }

    /// It is called for a sample in generated code.
    pub fn catch_up<S: Sink>(
        &mut self,
        time: Time,
        (program, code): (&Program, &ProcessCode),
        context: &Context<S>,
    ) {
        if time >= self.read_at {
            self.read(code, false, context);
        }
        self.pass_on(program, context);
    }

    /// It is called for a sample that was running generated code without a name.
    pub fn note_nameless<S>(&mut self, context: &Context<S>) {
        self.nameless_samples += 1;
        if self.nameless_samples == SAMPLES_FOR_NOTICE
            && let Some(advice) = self.search.as_ref().and_then(Search::advice_on_manifest)
        {
            context.notices.post(Topic::PerfMapHidden, advice);
        }
    }

    /// The last look, since some runtimes write only at their end.
    pub fn finish<S: Sink>(
        &mut self,
        (program, code): (&Program, &ProcessCode),
        has_ended: bool,
        context: &Context<S>,
    ) {
        let Some(search) = &mut self.search else { return };
        search.look_again();
        self.read(code, has_ended, context);
        self.pass_on(program, context);
        let refusal = self.search.as_ref().and_then(Search::refusal);
        if let Some(text) = refusal.filter(|_| self.nameless_samples >= SAMPLES_FOR_NOTICE) {
            context.notices.post(Topic::PerfMapRefused, text);
        }
    }

    pub fn for_child<S>(&mut self, code: &ProcessCode, context: &Context<S>) -> KnownCode {
        // The last address is that of the kernel's [vsyscall]. Gramine's fork begins with an `exec`.
        let mut regions = code.regions.iter().filter(|(range, _)| (range.start.0 as i64) > 0);
        if code.runtime() != Some(GRAMINE)
            && regions.any(|(_, region)| region.backing.is_anonymous())
        {
            self.read(code, false, context);
        }
        self.known.clone()
    }

    fn read<S>(&mut self, code: &ProcessCode, has_ended: bool, context: &Context<S>) {
        self.read_at = code.machine.now();
        let search = self.search.get_or_insert_with(|| {
            let search = Search::new(code, self.began);
            self.known.readings.extend(search.is_contained(code.pid).then(Arc::default));
            search
        });
        search.look_if_due(code, &mut self.known.files, context);
        let mut new = Vec::new();
        for file in &mut search.files {
            file.read(&*code.machine, has_ended, &mut new);
            if let Some(text) = file.failure() {
                context.notices.post(Topic::PerfMapFailed, text);
            }
        }
        if !new.is_empty() {
            self.known.readings.push(new.into());
        }
    }

    fn pass_on<S: Sink>(&mut self, program: &Program, context: &Context<S>) {
        for entries in &self.known.readings[self.passed_on..] {
            for entry in entries.iter() {
                self.names.add(entry);
            }
            context.with_sink(|sink| {
                sink.name_code(program, entries);
                Ok(())
            });
        }
        self.passed_on = self.known.readings.len();
    }
}
