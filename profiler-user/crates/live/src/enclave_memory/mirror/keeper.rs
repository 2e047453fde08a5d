//! Keeps one process's mirror in step with its enclaves.

use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::ids::{Pid, Time};
use sgxprof_os::clock;
use sgxprof_os::procfs::device;

use super::{Mirror, MirrorMemory, charge};
use crate::enclave_memory::Spans;
use crate::enclave_memory::obstacle::NoMirror;

/// A mirror's own libraries may happen to lie where an enclave must go.
const TRIES_FOR_ADDRESSES: u32 = 4;

/// The pause after a refusal, which bounds what a target that keeps changing can cost.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug)]
struct Ready {
    mirror: Mirror,
    memory: Arc<MirrorMemory>,
    /// Whether it is in our own memory cgroup, and the target in another.
    has_stayed: bool,
}

#[derive(Debug, Default)]
pub struct Keeper {
    /// It serves for what it has mapped until the next one is ready.
    ready: Option<Ready>,
    starting: Option<Mirror>,
    /// Whether the latest try was for the enclaves that the process has now.
    is_current: bool,
    /// Whether the target's descriptors have to be listed at the next review.
    may_have_new_enclave: bool,
    /// Whether the mirror's have to be compared with them before the next read.
    may_have_lost_enclave: bool,
    tries: u32,
    not_before: Time,
    /// Why the latest try has left some enclave without a mirror.
    pub refusal: Option<NoMirror>,
}

impl Keeper {
    pub fn memory(&self) -> Option<&Arc<MirrorMemory>> {
        self.ready.as_ref().map(|it| &it.memory)
    }

    pub fn is_starting(&self) -> bool {
        self.starting.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.is_current && !self.is_starting()
    }

    fn drop_if(&mut self, is_useless: impl FnOnce(&mut Ready) -> bool) {
        self.is_current &= self.ready.take_if(is_useless).is_none();
    }

    /// A mirror of an enclave that has been replaced would show the old one's memory.
    pub fn suspect_new_enclave(&mut self) {
        (self.may_have_new_enclave, self.may_have_lost_enclave) = (true, true);
    }

    /// Must be told each time that the spans have been read.
    pub fn review(&mut self, pid: Pid, have_changed: bool) {
        if have_changed {
            (self.is_current, self.may_have_lost_enclave) = (false, true);
        }
        if std::mem::take(&mut self.may_have_new_enclave) && self.is_current {
            let latest = self.starting.as_ref().or(self.ready.as_ref().map(|it| &it.mirror));
            self.is_current = latest.is_some_and(|it| it.descriptors == device::descriptors(pid));
        }
        self.drop_if(|it| {
            it.memory.file.is_gone()
                || !(it.has_stayed || charge::have_one_cgroup(it.mirror.pid, pid))
        });
    }

    /// Ends a mirror in our own cgroup as soon as evicted pages are charged to it.
    pub fn watch_charge(&mut self) {
        self.drop_if(|it| it.has_stayed && !charge::may_stay());
    }

    /// Starts a mirror if one is due, and waits for it until it is `patience` old.
    pub fn advance(&mut self, pid: Pid, spans: &Spans, patience: Duration) {
        if spans.is_empty() {
            *self = Self { is_current: true, ..Self::default() };
        }
        let is_suspect = std::mem::take(&mut self.may_have_lost_enclave);
        self.drop_if(|it| is_suspect && !it.mirror.has_targets_enclaves());
        if !self.is_current && !self.is_starting() && clock::now() >= self.not_before {
            (self.is_current, self.may_have_new_enclave, self.refusal) = (true, false, None);
            match Mirror::start(pid) {
                Ok(mirror) => self.starting = Some(mirror),
                Err(why) => self.refuse(why),
            }
        }
        let Some(mut mirror) = self.starting.take_if(|it| it.has_answered(patience)) else {
            return;
        };
        match mirror.open() {
            Ok((memory, has_stayed)) => {
                let lacks_one = spans.0.iter().any(|it| memory.spans.at(it.start).is_none());
                self.refusal = (lacks_one && self.is_current).then_some(NoMirror::Closed);
                (self.ready, self.tries) = (Some(Ready { mirror, memory, has_stayed }), 0);
                let is_suspect = self.may_have_new_enclave || !self.is_current;
                self.drop_if(|it| is_suspect && !it.mirror.has_targets_enclaves());
            }
            Err(NoMirror::AddressTaken) if self.tries + 1 < TRIES_FOR_ADDRESSES => {
                (self.is_current, self.tries) = (false, self.tries + 1);
                self.advance(pid, spans, patience);
            }
            Err(why) => self.refuse(why),
        }
    }

    fn refuse(&mut self, why: NoMirror) {
        (self.refusal, self.tries, self.not_before) = (Some(why), 0, clock::now().plus(PAUSE));
    }
}
