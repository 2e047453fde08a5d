//! One event whose stack was taken.

use serde::Serialize;

use super::poll::Poll;
use super::{Event, Group, title};
use crate::addr::{Addr, PAGE};

/// Its JSON goes into the recording.
#[derive(Clone, Debug, Serialize)]
pub struct EventSample {
    #[serde(skip)]
    pub event: Event,
    #[serde(rename = "kind")]
    pub group: Group,
    pub name: String,
    /// How many events it stands for.
    pub weight: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nanos: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_nanos: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Addr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instruction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll: Option<Poll>,
}

impl EventSample {
    pub fn title(&self) -> String {
        title(self.event, self.group, &self.name)
    }

    /// The names of the frames that show the event above its stack, from the leaf on.
    pub fn frames(&self) -> impl Iterator<Item = String> {
        let detail = self.region.or(self.instruction).map(String::from);
        [Some(self.title()), detail].into_iter().flatten().map(|name| format!("[{name}]"))
    }

    /// What it stands for: nanoseconds, for an exit a count, and for a touched page bytes.
    pub fn period(&self) -> u64 {
        let each = if self.event == Event::Memory { PAGE } else { self.nanos.unwrap_or(1) };
        each.saturating_mul(self.weight.into())
    }
}
