//! Keeps one process's mirror in step with its enclaves.

use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::ids::Time;

use crate::enclave_memory::access::*;
use crate::enclave_memory::read_problem::NoMirror;
use crate::enclave_memory::spans::Spans;
use crate::tuning::MIRROR_RETRY_PAUSE;

/// A mirror's own libraries may happen to lie where an enclave must go.
const TRIES_FOR_ADDRESSES: u32 = 4;

#[derive(Debug)]
struct ReadyMirror {
    process: Box<dyn MirrorProcess>,
    mapped: MappedMirror,
}

#[derive(Debug, Default)]
pub struct MirrorManager {
    /// This one serves for what it has mapped until the next one is ready.
    ready: Option<ReadyMirror>,
    starting: Option<Box<dyn MirrorProcess>>,
    /// Whether the latest try was for the enclaves that the process has now.
    is_current: bool,
    /// Whether the target's descriptors have to be listed at the next review.
    may_have_new_enclave: bool,
    /// Whether the mirror's descriptors have to be compared with the target's before the next read.
    may_have_lost_enclave: bool,
    tries: u32,
    not_before: Time,
    /// Why the latest try has left some enclave without a mirror.
    pub refusal: Option<NoMirror>,
}

impl MirrorManager {
    pub fn memory(&self) -> Option<&Arc<AnyMirrorMemory>> {
        self.ready.as_ref().map(|ready| &ready.mapped.memory)
    }

    pub fn is_starting(&self) -> bool {
        self.starting.is_some()
    }

    /// Whether the present enclaves have a mirror, or are known to get none.
    pub fn is_settled(&self) -> bool {
        self.is_current && !self.is_starting()
    }

    /// Whether it holds neither a mirror nor a refusal.
    pub fn is_empty(&self) -> bool {
        self.ready.is_none() && !self.is_starting() && self.refusal.is_none()
    }

    /// From when on `advance` or `end_if_charged` has something to do.
    pub fn due(&self) -> Time {
        let could_be_charged =
            self.ready.as_ref().is_some_and(|ready| ready.mapped.is_in_own_cgroup);
        if could_be_charged || self.may_have_lost_enclave || self.is_starting() {
            Time::default()
        } else if self.is_current {
            Time::FOREVER
        } else {
            self.not_before
        }
    }

    fn end_if(&mut self, is_useless: impl FnOnce(&mut ReadyMirror) -> bool) {
        self.is_current &= self.ready.take_if(is_useless).is_none();
    }

    /// A mirror of an enclave that has been replaced would show the old one's memory.
    pub fn suspect_new_enclave(&mut self) {
        (self.may_have_new_enclave, self.may_have_lost_enclave) = (true, true);
    }

    /// This must be called each time that the spans have been read.
    pub fn review(&mut self, access: &dyn ProcessAccess, have_spans_changed: bool) {
        if have_spans_changed {
            (self.is_current, self.may_have_lost_enclave) = (false, true);
        }
        if std::mem::take(&mut self.may_have_new_enclave) && self.is_current {
            let latest = self.starting.as_ref().or(self.ready.as_ref().map(|ready| &ready.process));
            self.is_current =
                latest.is_some_and(|mirror| mirror.descriptors() == access.descriptors());
        }
        self.end_if(|ReadyMirror { process, mapped }| {
            mapped.memory.is_gone() || !(mapped.is_in_own_cgroup || process.is_in_targets_cgroup())
        });
    }

    /// Ends a mirror in our own cgroup as soon as evicted pages are charged to it.
    pub fn end_if_charged(&mut self, access: &dyn ProcessAccess) {
        self.end_if(|ready| ready.mapped.is_in_own_cgroup && !access.may_mirror_in_own_cgroup());
    }

    /// Starts a mirror if one is due, and waits for it until it is `patience` old.
    pub fn advance(&mut self, access: &dyn ProcessAccess, spans: &Spans, patience: Duration) {
        if spans.is_empty() {
            *self = Self { is_current: true, ..Self::default() };
        }
        let is_suspect = std::mem::take(&mut self.may_have_lost_enclave);
        self.end_if(|ready| is_suspect && !ready.process.has_targets_enclaves());
        if !self.is_current && !self.is_starting() && access.now() >= self.not_before {
            (self.is_current, self.may_have_new_enclave, self.refusal) = (true, false, None);
            match access.start_mirror() {
                Ok(process) => self.starting = Some(process),
                Err(why) => self.note_refusal(why, access.now()),
            }
        }
        let Some(mut process) = self.starting.take_if(|mirror| mirror.has_answered(patience))
        else {
            return;
        };
        match process.take_answer() {
            Ok(mapped) => {
                let mirrored = mapped.memory.spans();
                let lacks_one = spans.0.iter().any(|span| mirrored.at(span.start).is_none());
                self.refusal = (lacks_one && self.is_current).then_some(NoMirror::Closed);
                (self.ready, self.tries) = (Some(ReadyMirror { process, mapped }), 0);
                let is_suspect = self.may_have_new_enclave || !self.is_current;
                self.end_if(|ready| is_suspect && !ready.process.has_targets_enclaves());
            }
            Err(NoMirror::AddressTaken) if self.tries + 1 < TRIES_FOR_ADDRESSES => {
                (self.is_current, self.tries) = (false, self.tries + 1);
                self.advance(access, spans, patience);
            }
            Err(why) => self.note_refusal(why, access.now()),
        }
    }

    fn note_refusal(&mut self, why: NoMirror, now: Time) {
        (self.refusal, self.tries, self.not_before) = (Some(why), 0, now.plus(MIRROR_RETRY_PAUSE));
    }
}
