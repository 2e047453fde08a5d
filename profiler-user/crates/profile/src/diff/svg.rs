//! A differential flame graph. A graph of the new recording alone has no room for what has
//! vanished, so the old recording is drawn too.

use std::io::{self, Write};

use sgxprof_core::event::Event;

use super::Diff;
use super::amounts::MergedStacks;
use super::basis::BasisKind;
use super::noise::{Change, NoiseTest, Verdict};
use crate::export::call_tree::NodeId;
use crate::export::flame::{Colour, FlameGraphSvg, Graph};
use crate::model::Profile;

const GREW: Colour = Colour([0xf2, 0x72, 0x62]);
const NEW: Colour = Colour([0xf7, 0xb9, 0x3e]);
const SHRANK: Colour = Colour([0x5f, 0xa2, 0xf2]);
const GONE: Colour = Colour([0x58, 0xcf, 0xc4]);
const NOISE: Colour = Colour([0xdd, 0xdf, 0xe3]);
const LEGEND: [(Colour, &str); 5] =
    [(GREW, "grew"), (NEW, "new"), (SHRANK, "shrank"), (GONE, "gone"), (NOISE, "within noise (~)")];

pub fn write(diff: &Diff, event: Event, out: &mut dyn Write) -> io::Result<()> {
    let (profiles, basis, merged) = (diff.profiles, &diff.basis, MergedStacks::new(diff, event));
    let MergedStacks { tree, sums, .. } = &merged;
    let test = NoiseTest::among(2 * tree.nodes().len());
    let unit = profiles[1].measured(event).map(|recorded| recorded.unit).unwrap_or_default();
    let describe = |node: NodeId| {
        let of_total = if node == NodeId::ROOT { NoiseTest::of_totals() } else { test };
        let total = merged.compare(of_total, sums[node].total);
        let own = merged.compare(test, sums[node].own);
        let words = |change| {
            let [old, new, change] = basis.cells(change, unit);
            format!("{old} → {new} {change}").trim_end().to_owned()
        };
        let place = tree.label(node).place_prefix();
        (colour(total), format!("{place}total {}, self {}", words(total), words(own)))
    };
    let [old, new] = [0, 1].map(|side| {
        let exposure =
            merged.scales[side].map(|scale| scale.exposure.size).filter(|size| *size > 0.0);
        move |node: NodeId| exposure.map_or(0.0, |size| sums[node].total.0[side].value / size)
    });
    let caption = |side: &str, profile: &Profile, all: f64| {
        let (path, all) = (profile.origin.path.display(), basis.figure(Some(all), unit));
        match basis.kind {
            BasisKind::Share => format!("{side}: {path}"),
            _ => format!("{side}: {path}, {all} {}", basis.words),
        }
    };
    let mut notes = vec![format!(
        "Widths are {}, on one scale in both graphs. Colour shows how a frame's total changed.",
        basis.words
    )];
    notes.extend(basis.reason.split_inclusive(". ").map(|sentence| sentence.trim_end().to_owned()));
    notes.extend(profiles[1].filter.iter().map(|filter| format!("Filter: {filter}")));
    for (side, profile) in ["old", "new"].into_iter().zip(profiles) {
        let gaps = profile.measured(event).into_iter().flat_map(|recorded| &recorded.not_measured);
        notes.extend(gaps.map(|why| format!("Not measured in {side}: {why}.")));
    }
    let graphs = [
        Graph { caption: caption("Old", profiles[0], old(NodeId::ROOT)), size: &old },
        Graph { caption: caption("New", profiles[1], new(NodeId::ROOT)), size: &new },
    ];
    let title = format!("What changed in {}", diff.event_name(event));
    FlameGraphSvg { title, notes, legend: &LEGEND, tree, graphs: &graphs, describe: &describe }
        .write(out)
}

/// The larger the change, the stronger the colour, up to a factor of two.
fn colour(change: Change) -> Colour {
    let doublings = change.new.zip(change.old).map_or(0.0, |(new, old)| (new / old).log2().abs());
    let shade = |full| NOISE.towards(full, 0.4 + 0.6 * doublings.min(1.0));
    match change.verdict {
        Some(Verdict::Grew) => shade(GREW),
        Some(Verdict::Shrank) => shade(SHRANK),
        Some(Verdict::New) => NEW,
        Some(Verdict::Gone) => GONE,
        Some(Verdict::Noise) | None => NOISE,
    }
}
