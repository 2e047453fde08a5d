//! What the two flame graphs of one event show, in the SVG file and on the page alike.

use sgxprof_core::event::Event;

use super::Diff;
use super::amounts::MergedStacks;
use super::basis::BasisKind;
use super::noise::{Change, NoiseTest, Verdict};
use crate::export::call_tree::NodeId;
use crate::export::palette::{GONE, GREW, NEUTRAL, NEW, Paint, SHRANK};
use crate::model::Unit;

pub const LEGEND: [(Paint, &str); 5] = [
    (NEUTRAL, "within noise (~)"),
    (GREW, "grew"),
    (NEW, "new"),
    (SHRANK, "shrank"),
    (GONE, "gone"),
];

pub struct Graphs<'a> {
    diff: &'a Diff<'a>,
    event: Event,
    unit: Unit,
    test: NoiseTest,
    pub merged: MergedStacks,
}

impl<'a> Graphs<'a> {
    pub fn new(diff: &'a Diff<'a>, event: Event) -> Self {
        let merged = MergedStacks::new(diff, event);
        let unit = diff.profiles[1].measured(event).map(|it| it.unit).unwrap_or_default();
        Self { diff, event, unit, test: NoiseTest::among(2 * merged.tree.nodes().len()), merged }
    }

    /// What one side's amounts are divided by. It is 0 if the side has none.
    pub fn exposure(&self, side: usize) -> f64 {
        self.merged.scales[side].map_or(0.0, |scale| scale.exposure.size)
    }

    /// What a frame's width stands for.
    pub fn size(&self, side: usize, node: NodeId) -> f64 {
        let (total, exposure) = (self.merged.sums[node].total.0[side].value, self.exposure(side));
        if exposure > 0.0 { total / exposure } else { 0.0 }
    }

    /// How a frame's total has changed, and how its own amount has.
    pub fn changes(&self, node: NodeId) -> [Change; 2] {
        let of_total = if node == NodeId::ROOT { NoiseTest::of_totals() } else { self.test };
        let sums = self.merged.sums[node];
        [self.merged.compare(of_total, sums.total), self.merged.compare(self.test, sums.own)]
    }

    pub fn words(&self, change: Change) -> String {
        let [old, new, change] = self.diff.basis.cells(change, self.unit);
        format!("{old} → {new} {change}").trim_end().to_owned()
    }

    /// The file of one side, and its total.
    pub fn caption(&self, side: usize) -> String {
        let (basis, path) = (&self.diff.basis, self.diff.profiles[side].origin.path.display());
        let all = basis.figure(Some(self.size(side, NodeId::ROOT)), self.unit);
        match basis.kind {
            BasisKind::Share => path.to_string(),
            _ => format!("{path}, {all} {}", basis.words),
        }
    }

    /// Sentences on what either side lacks.
    pub fn gaps(&self) -> Vec<String> {
        let sides = ["old", "new"].into_iter().zip(self.diff.profiles);
        let of_sides = sides.flat_map(|(side, profile)| {
            profile
                .gaps(self.event)
                .iter()
                .map(move |why| format!("Not measured in {side}: {why}."))
        });
        of_sides.collect()
    }
}

/// Returns a position in [`LEGEND`], and how strong its colour is, from 0 to 1. The larger the change,
/// the stronger the colour, up to a factor of two.
pub fn shade(change: Change) -> (usize, f64) {
    let doublings = change.new.zip(change.old).map_or(0.0, |(new, old)| (new / old).log2().abs());
    let strength = 0.4 + 0.6 * doublings.min(1.0);
    match change.verdict {
        Some(Verdict::Noise) | None => (0, 0.7),
        Some(Verdict::Grew) => (1, strength),
        Some(Verdict::New) => (2, 1.0),
        Some(Verdict::Shrank) => (3, strength),
        Some(Verdict::Gone) => (4, 1.0),
    }
}
