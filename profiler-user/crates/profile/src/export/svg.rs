//! One event's flame graph, coloured by place. An interpreted application has a colour of its own.

use std::collections::HashMap;
use std::io::{self, Write};

use itertools::Itertools;
use sgxprof_core::event::Event;
use sgxprof_core::ids::nanos;
use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;
use sgxprof_core::text::{counted, percent, time};

use super::call_tree::{CallTree, FrameName, NodeId};
use super::flame::{FlameGraphSvg, Graph};
use super::palette::{APPLICATION, NEUTRAL, PAGING, PLACES, Paint, of_place};
use super::starts_paging;
use crate::aggregate::source_words;
use crate::model::{Function, Profile, SourceLine, Weight};

pub fn svg(profile: &Profile, event: Event, out: &mut dyn Write) -> io::Result<()> {
    let unit = profile.events[&event].unit;
    let name_of = |function: &Function| FrameName::new(&*function.name, function);
    let (tree, sums) = super::merged_stacks(profile, event, name_of);
    let (sources, paints) = (hottest_lines(profile, event), paints(&tree));
    let all = sums[NodeId::ROOT].total;
    let amount = |weight: Weight| unit.text(weight.value);
    let describe = |node: NodeId| {
        let (name, total) = (tree.label(node), sums[node].total);
        let place = name.place_prefix();
        let (share, samples) = (percent(total.value, all.value), counted(total.samples, "sample"));
        let own = amount(sums[node].own);
        let source = sources.get(name).map_or("", String::as_str);
        let total = amount(total);
        let details = format!("{place}{share}, total {total}, self {own}, {samples}{source}");
        (paints[node.index()].light, details)
    };
    let length =
        profile.duration.map_or(String::new(), |duration| format!(" in {}", time(nanos(duration))));
    let caption = format!("{}{length}, from {}", amount(all), counted(all.samples, "sample"));
    let used = PLACES.into_iter().filter(|paint| paints.contains(paint));
    let legend = used.map(|paint| (paint.light, paint.name));
    let legend = Vec::from_iter(legend.chain([(NEUTRAL.light, "[marker]")]));
    let picture = FlameGraphSvg {
        title: format!("{} in {}", profile.event_name(event), profile.origin.path.display()),
        notes: super::caveats(profile, event),
        legend: &legend,
        tree: &tree,
        graphs: &[Graph { caption, size: &|node| sums[node].total.value as f64 }],
        describe: &describe,
    };
    picture.write(out)
}

/// The end of the tooltip of each function of an application, with the line that has most of its total.
fn hottest_lines(profile: &Profile, event: Event) -> HashMap<FrameName, String> {
    let (stacks, mut by_frame) = (&profile.stacks, HashMap::<_, Weight>::new());
    for cell in &profile.events[&event].cells {
        for shown in stacks.shown(cell.stack).filter(|shown| shown.function.is_application) {
            *by_frame.entry(shown.id).or_default() += cell.weight;
        }
    }
    // Of the lines of one function, the last is kept.
    let rising = by_frame.into_iter().sorted_by_key(|(id, weight)| (weight.value, *id));
    let words = rising.filter_map(|(id, _)| {
        let (function, SourceLine { file, line }) =
            (&stacks[stacks[id].function], stacks[id].source.as_ref()?);
        let words = format!(", hottest line {}", source_words(file, Some(*line)));
        Some((FrameName::new(&*function.name, function), words))
    });
    words.collect()
}

/// Returns the paint of each node.
fn paints(tree: &CallTree<FrameName>) -> Vec<Paint> {
    let mut all = vec![NEUTRAL];
    for node in tree.nodes().skip(1) {
        let (name, above) = (tree.label(node), all[tree.ancestor(node, 1).index()]);
        all.push(match name.place {
            _ if name.is_application => APPLICATION,
            _ if name.is_marker && name.text != Marker::Enclave.name() => NEUTRAL,
            Place::Kernel if above == PAGING || starts_paging(&name.text, name.place) => PAGING,
            place => of_place(place),
        });
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(stacks: &[(&[&str], u64)]) -> String {
        let mut out = Vec::new();
        svg(&Profile::example(Event::Cpu, stacks), Event::Cpu, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    /// The first value of an attribute after `start`.
    fn number(picture: &str, start: &str, attribute: &str) -> f64 {
        let rest = picture.split_once(start).unwrap().1;
        let value = rest.split_once(&format!(" {attribute}=\"")).unwrap().1;
        value.split('"').next().unwrap().parse().unwrap()
    }

    #[test]
    fn a_frame_is_as_wide_as_its_share_and_stands_on_its_caller() {
        let picture = drawn(&[(&["main", "k:b"], 1), (&["main", "e:a"], 2), (&["main"], 1)]);
        let frame = |name| ["x", "y", "width"].map(|attribute| number(&picture, name, attribute));
        let [main, a, b] = ["<title>main\n", "<title>a\n", "<title>b\n"].map(frame);
        assert_eq!((a[2], b[2]), (main[2] / 2.0, main[2] / 4.0));
        assert_eq!((a[0], b[0]), (main[0], main[0] + a[2]));
        assert!(a[1] == b[1] && a[1] < main[1]);
        assert!(picture.contains("a\nenclave, 50.0%, total 2.0 ms, self 2.0 ms, 2 samples<"));
    }

    #[test]
    fn names_stay_text() {
        let picture = drawn(&[(&["</script><b>&\0\u{ffff}\n]]>"], 1)]);
        assert!(picture.contains("&lt;/script&gt;&lt;b&gt;&amp;\\u{0}\u{fffd}\\n]]&gt;\n"));
        assert!(!picture.contains("<b>") && !picture.contains(['\0', '\u{ffff}']));
    }

    #[test]
    fn a_deep_stack_keeps_its_leaf_in_a_picture_that_can_be_rendered() {
        let picture = drawn(&[(&[vec!["f"; 5000], vec!["leaf"]].concat(), 1)]);
        assert!(number(&picture, "<title>leaf\n", "y") > 0.0);
        assert!(number(&picture, "<svg", "height") < 32_767.0);
    }

    #[test]
    fn a_huge_profile_loses_its_narrowest_frames_and_says_so() {
        let names = Vec::from_iter((0..5000).map(|n| format!("{n}{}", "x".repeat(1000))));
        let stacks = Vec::from_iter(names.iter().map(|name| [&**name; 10]));
        let mut stacks = Vec::from_iter(stacks.iter().map(|stack| (&stack[..], 1)));
        stacks.push((&["wide", "leaf"], 2));
        let picture = drawn(&stacks);
        assert!(picture.len() < 5_000_000, "{}", picture.len());
        assert!(picture.contains("<title>leaf\n") && picture.contains("46,015 narrow frames"));
    }

    #[test]
    fn a_long_name_is_whole_for_the_search_and_its_label_keeps_its_end() {
        let name = format!("Store<{0}, Middle, {0}>::insert", "x".repeat(400));
        let picture = drawn(&[(&[&name], 1)]);
        assert!(picture.contains(&name.replace('<', "&lt;").replace('>', "&gt;")));
        assert!(picture.contains("xxx…xxx") && picture.contains("::insert</text>"));
    }

    #[test]
    fn frames_have_the_palettes_colours_and_paging_has_its_own() {
        let picture = drawn(&[(&["main", "e:touch", "k:fault", "k:sgx_vma_fault", "k:load"], 1)]);
        let [host, enclave, kernel] = [Place::Host, Place::Enclave, Place::Kernel].map(of_place);
        let names = ["main", "touch", "fault", "sgx_vma_fault", "load"];
        for (name, paint) in names.iter().zip([host, enclave, kernel, PAGING, PAGING]) {
            let frame = picture.split_once(&format!("<title>{name}\n")).unwrap().1;
            let fill = frame.split_once(" fill=\"").unwrap().1;
            assert!(fill.starts_with(&paint.light.to_string()), "{name}");
        }
        assert!(picture.contains(">paging</text>") && !picture.contains(">application</text>"));
    }

    #[test]
    fn no_samples_make_no_frames() {
        let picture = drawn(&[]);
        assert!(picture.contains("No samples.") && !picture.contains("<g><title>"));
    }
}
