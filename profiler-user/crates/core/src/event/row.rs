//! One line of an event's table: a call, a cause of exits, a kind of fault or of wait.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::{Durations, Event, is_timed};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub kind: Group,
    pub name: String,
    pub count: u64,
    /// The times are absent for exits and touched pages.
    pub nanos: Option<u64>,
    /// An ECALL's time without its OCALLs.
    pub own_nanos: Option<u64>,
    pub p50_nanos: Option<u64>,
    pub p99_nanos: Option<u64>,
    pub max_nanos: Option<u64>,
    /// The samples behind an estimate. It is absent if the row is exact.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
}

impl Row {
    pub fn new(event: Event, kind: Group, name: String, durations: &Durations) -> Self {
        let timed = |nanos: Option<u64>| nanos.filter(|_| is_timed(event));
        let has_ocalls = (event, kind) == (Event::Ecall, Group::Call);
        Self {
            kind,
            name,
            count: durations.count,
            nanos: timed(Some(durations.nanos)),
            own_nanos: has_ocalls.then(|| durations.nanos.saturating_sub(durations.inner_nanos)),
            p50_nanos: timed(durations.percentile(50)),
            p99_nanos: timed(durations.percentile(99)),
            max_nanos: timed(Some(durations.longest)),
            samples: None,
        }
    }

    /// Its name for a person, such as `ocall write` or `sleeping in futex`.
    pub fn title(&self, event: Event) -> String {
        super::title(event, self.kind, &self.name)
    }

    /// The title within its event's table.
    pub fn short_title(&self, event: Event) -> String {
        let title = self.title(event);
        title.strip_prefix(&format!("{} ", super::name(event))).unwrap_or(&title).to_owned()
    }

    /// Sorts by time, with those last that the total leaves out.
    pub fn rank(&self) -> (bool, Reverse<(Option<u64>, u64)>) {
        (self.kind.is_apart(), Reverse((self.nanos, self.count)))
    }

    /// The count and the time of an event with these rows.
    pub fn total(event: Event, rows: &[Self]) -> (u64, Option<u64>) {
        let own = rows.iter().filter(|row| !row.kind.is_apart());
        let nanos = own.clone().filter_map(|row| row.nanos).fold(0, u64::saturating_add);
        (own.map(|row| row.count).fold(0, u64::saturating_add), is_timed(event).then_some(nanos))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    Call,
    Switchless,
    Exit,
    Fault,
    Request,
    Sleeping,
    Runnable,
    Building,
    Profiler,
}

impl Group {
    /// Whether it is left out of its event's total.
    pub fn is_apart(self) -> bool {
        matches!(self, Self::Building | Self::Profiler)
    }
}

/// A row's name for a person, and in brackets for the frame that ends its chains.
pub fn title(event: Event, group: Group, name: &str) -> String {
    let event = super::name(event);
    match group {
        Group::Call | Group::Exit | Group::Fault | Group::Request => format!("{event} {name}"),
        Group::Switchless => format!("switchless {event} {name}"),
        Group::Sleeping => format!("sleeping in {name}"),
        Group::Runnable => format!("waiting for a CPU in {name}"),
        Group::Building => format!("building: {name}"),
        Group::Profiler => format!("by sgxprof: {name}"),
    }
}
