//! The native code in which a function's own time was spent, when it is blamed for its callees.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use sgxprof_core::place::Place;

use super::blame::CalleeFacts;
use super::{Function, UNKNOWN, Weight};

/// A table shows so many parts of a function, if each has this share of all weight.
pub(crate) const SHOWN_PARTS: usize = 3;
pub(crate) const PART_SHARE: f64 = 0.02;

/// The part of a function's own weight that was spent in one image, or in one marker.
#[derive(Clone, Debug, Serialize)]
pub struct NativePart {
    pub place: Place,
    /// It is empty for a marker.
    pub image: String,
    /// The function that has over half of the part, if there is one.
    pub function: Option<String>,
    #[serde(rename = "self")]
    pub own: Weight,
    /// The weight of the code in it that has no name.
    #[serde(skip)]
    pub(super) nameless: Weight,
    #[serde(skip)]
    pub(super) is_interpreter: bool,
    /// Whether the reader learns something from it. An interpreter is always at work, so its time
    /// is news only if one of its functions has most of the owner's.
    #[serde(skip)]
    is_telling: bool,
}

impl NativePart {
    /// Adds up the callees of a function whose own weight is `own`. The heaviest part comes first.
    pub(crate) fn of<'a>(
        callees: impl IntoIterator<Item = (&'a Function, CalleeFacts, Weight)>,
        own: Weight,
    ) -> Vec<Self> {
        let mut by_image = BTreeMap::<_, (BTreeMap<&Arc<str>, Weight>, Weight)>::new();
        for (function, facts, weight) in callees {
            let Function { place, image, identity, .. } = function;
            let marker = image.is_empty().then_some(&identity.name);
            let key = (*place, image, marker, facts.is_interpreter);
            let (by_name, nameless) = by_image.entry(key).or_default();
            *by_name.entry(&identity.name).or_default() += weight;
            if facts.is_nameless {
                *nameless += weight;
            }
        }
        let parts = by_image.into_iter().map(|((place, image, _, is_interpreter), sums)| {
            let (by_name, nameless) = sums;
            let all: Weight = by_name.values().copied().sum();
            let top = by_name.into_iter().find(|(_, weight)| weight.value > all.value / 2);
            let top = top.filter(|(name, _)| image.is_empty() || &***name != UNKNOWN);
            let has_most = top.is_some_and(|(_, weight)| weight.value > own.value / 2);
            let (image, function) = (image.to_string(), top.map(|(name, _)| name.to_string()));
            let is_telling = !is_interpreter || has_most;
            Self { place, image, function, own: all, nameless, is_interpreter, is_telling }
        });
        parts.sorted_by_key(|part| Reverse(part.own.value)).collect()
    }

    /// The parts that are worth showing in a table whose whole weight is `whole`.
    pub fn shown(parts: &[Self], whole: u64) -> impl Iterator<Item = &Self> {
        let is_large = move |part: &&Self| part.own.value as f64 >= PART_SHARE * whole as f64;
        parts.iter().filter(|part| part.is_telling).filter(is_large).take(SHOWN_PARTS)
    }

    /// Such as `in libz.so.1, mostly deflate`.
    pub fn words(&self) -> String {
        let image = &*self.image;
        let Some(name) = self.function.as_deref() else {
            let has_no_name = self.nameless == self.own;
            return format!("in {}{image}", if has_no_name { "unnamed code of " } else { "" });
        };
        match name.strip_prefix(image) {
            _ if image.is_empty() => format!("in {name}"),
            Some(offset) if offset.starts_with("+0x") => format!("in {image}, mostly at {offset}"),
            _ => format!("in {image}, mostly {name}"),
        }
    }
}
