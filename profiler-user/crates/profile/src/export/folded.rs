//! Folded stacks: a line for each, with `;` between its frames and its value after a space.

use std::io::{self, Write};

use sgxprof_core::event::Event;
use sgxprof_core::place::Place;
use sgxprof_core::text::printable;

use super::call_tree::{FrameName, NodeId};
use crate::model::{Function, Profile};

/// The lines come in the order of their bytes.
pub fn folded(profile: &Profile, event: Event, out: &mut dyn Write) -> io::Result<()> {
    let (tree, sums) = super::merged_stacks(profile, event, frame_name);
    let children = tree.children_by(|node| node);
    // This lists what can follow a line's first `at` bytes: a last frame with its value, or a frame
    // that has callees.
    let endings = |node: NodeId, at: usize| {
        let mut all = Vec::new();
        if node == NodeId::ROOT && sums[node].own.value > 0 {
            all.push((format!("[no stack] {}\n", sums[node].own.value), at, None));
        }
        for &child in children.of(node) {
            let (name, own) = (&tree.label(child).text, sums[child].own.value);
            all.extend((own > 0).then(|| (format!("{name} {own}\n"), at, None)));
            let has_callees = sums[child].total.value > own;
            all.extend(has_callees.then(|| (format!("{name};"), at, Some(child))));
        }
        all.sort_unstable_by(|a, b| b.cmp(a));
        all
    };
    let (mut line, mut pending) = (String::new(), endings(NodeId::ROOT, 0));
    while let Some((text, at, caller)) = pending.pop() {
        line.replace_range(at.., &text);
        match caller {
            Some(node) => pending.extend(endings(node, line.len())),
            None => out.write_all(line.as_bytes())?,
        }
    }
    Ok(())
}

/// The text holds the place, so frames merge exactly if they read the same.
fn frame_name(function: &Function) -> FrameName {
    let name = if function.is_application { &function.identity.name } else { &function.name };
    let mut text = printable(name.trim()).replace(';', ":");
    // Readers take `name 12 34` for a stack with two values, and `# name` for a comment.
    let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if let Some((head, number)) = text.rsplit_once(char::is_whitespace)
        && is_number(number)
    {
        text = format!("{head}_{number}");
    }
    if text.is_empty() || text.starts_with('#') {
        text.insert(0, '_');
    }
    text += match function.place {
        _ if function.is_marker => "",
        _ if function.is_application => "_[i]",
        Place::Enclave => "_[e]",
        Place::Kernel => "_[k]",
        Place::GuestKernel => "_[gk]",
        Place::GuestUser => "_[gu]",
        Place::Host if ["_[e]", "_[k]", "_[i]"].iter().any(|end| text.ends_with(end)) => "_",
        Place::Host | Place::Profiler => "",
    };
    FrameName { text, ..FrameName::root() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(stacks: &[(&[&str], u64)]) -> Vec<String> {
        let mut out = Vec::new();
        folded(&Profile::example(Event::Cpu, stacks), Event::Cpu, &mut out).unwrap();
        String::from_utf8(out).unwrap().lines().map(|line| line.replace("000000", "M")).collect()
    }

    #[test]
    fn stacks_are_merged_and_sorted_and_tell_their_places() {
        let found = lines(&[
            (&["main", "e:f", "k:f"], 1),
            (&["main.x"], 2),
            (&["main", "f"], 3),
            (&["main"], 4),
            (&["main", "f"], 5),
            (&[], 6),
            (&["[cut]", "e:f"], 7),
        ]);
        let expected = [
            "[cut];f_[e] 7M",
            "[no stack] 6M",
            "main 4M",
            "main.x 2M",
            "main;f 8M",
            "main;f_[e];f_[k] 1M",
        ];
        assert_eq!(found, expected);
        assert!(found.is_sorted());
    }

    #[test]
    fn no_name_can_pass_for_a_frame_a_line_a_value_or_a_place() {
        let names = ["a;b", "a:b", "c\nd 1", "e 1.5 ", "# f", "", "g_[k]", "sha256"];
        let stacks = names.each_ref().map(|name| (std::slice::from_ref(name), 1));
        let expected =
            ["_ 1M", "_# f 1M", "a:b 2M", r"c\nd_1 1M", "e_1.5 1M", "g_[k]_ 1M", "sha256 1M"];
        assert_eq!(lines(&stacks), expected);
    }

    #[test]
    fn a_deep_stack_is_whole() {
        let found = lines(&[(&vec!["f"; 100_000], 1)]);
        assert_eq!(found[0].split(';').count(), 100_000);
    }
}
