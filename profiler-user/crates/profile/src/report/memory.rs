//! The section on an enclave's memory and threads, which `stat`, `record` and `report` print.

use itertools::Itertools;
use sgxprof_core::text::{counted, grouped, memory_size, percent};
use sgxprof_core::usage::{EnclaveUsage, Figure, Resource};

use super::section::{Column, Section};

/// With more enclaves than this, those that are configured alike share a section.
const MAX_SINGLE_ENCLAVES: usize = 3;
const MAX_SECTIONS: usize = 6;

const COLUMNS: [Column; 5] = [
    Column::text(""),
    Column::figure("used"),
    Column::figure("configured"),
    Column::figure("share"),
    Column::text("setting"),
];

/// One section for each enclave, or for each kind of enclave if there are many.
pub fn memory_sections(enclaves: &[EnclaveUsage]) -> Vec<Section> {
    let groups = match enclaves.len() {
        ..=MAX_SINGLE_ENCLAVES => enclaves.iter().map(|usage| vec![usage]).collect(),
        _ => by_configuration(enclaves),
    };
    let mut sections = Vec::from_iter(groups.iter().take(MAX_SECTIONS).map(|group| section(group)));
    let left_out: usize = groups.iter().skip(MAX_SECTIONS).map(Vec::len).sum();
    if let Some(last) = sections.last_mut().filter(|_| left_out > 0) {
        last.notes.push(format!("The JSON has {}.", counted(left_out as u64, "more enclave")));
    }
    sections
}

/// The groups of the largest enclaves come first.
fn by_configuration(enclaves: &[EnclaveUsage]) -> Vec<Vec<&EnclaveUsage>> {
    let groups = enclaves.iter().into_group_map_by(|&usage| {
        let amounts = [&usage.heap, &usage.stack, &usage.threads].map(|it| it.configured.value);
        (std::cmp::Reverse(usage.size.value), &usage.runtime, &usage.name, amounts)
    });
    groups.into_iter().sorted_by_key(|(key, _)| *key).map(|(_, group)| group).collect()
}

fn title(group: &[&EnclaveUsage]) -> String {
    let EnclaveUsage { pid, base, runtime, name, .. } = group[0];
    let about = [name, runtime].into_iter().flatten().join(", ");
    let about = if about.is_empty() { about } else { format!(" ({about})") };
    match (group.len(), base.filter(|base| base.0 != 0)) {
        (1, None) => format!("Memory of the enclave in process {pid}{about}"),
        (1, Some(base)) => format!("Memory of the enclave at {base} in process {pid}{about}"),
        (count, _) => format!("Memory of {count} enclaves{about}, with the largest of each figure"),
    }
}

/// The largest of several enclaves' figures is only a lower bound if any of them may be larger.
fn largest<'a>(figures: impl Iterator<Item = &'a Figure> + Clone) -> Figure {
    let mut open = figures.clone().filter(|figure| figure.value.is_none() || figure.at_least);
    if open.clone().next().is_none() {
        return figures
            .max_by_key(|figure| (figure.value, !figure.at_most))
            .cloned()
            .unwrap_or_default();
    }
    let value = figures.filter(|figure| !figure.at_most).filter_map(|figure| figure.value).max();
    let reason = open.find_map(|figure| figure.reason.clone());
    Figure { value, at_least: value.is_some(), at_most: false, reason }
}

struct Line {
    label: &'static str,
    text: fn(u64) -> String,
    resource: Resource,
}

fn lines(group: &[&EnclaveUsage]) -> [Line; 5] {
    let of = |field: fn(&EnclaveUsage) -> &Resource| Resource {
        peak: largest(group.iter().map(|usage| &field(usage).peak)),
        ..field(group[0]).clone()
    };
    let pages = |field: fn(&EnclaveUsage) -> &Figure| Resource {
        peak: largest(group.iter().map(|usage| field(usage))),
        configured: group[0].size.clone(),
        setting: None,
    };
    let line = |label, text, resource| Line { label, text, resource };
    [
        line("heap peak", memory_size as fn(u64) -> String, of(|usage| &usage.heap)),
        line("stack peak", memory_size, of(|usage| &usage.stack)),
        line("thread peak", grouped, of(|usage| &usage.threads)),
        line("touched pages", memory_size, pages(|usage| &usage.touched)),
        line("resident pages", memory_size, pages(|usage| &usage.resident)),
    ]
}

impl Line {
    fn row(&self) -> Vec<String> {
        let Resource { peak, configured, setting } = &self.resource;
        let bound = if peak.at_least {
            ">= "
        } else if peak.at_most {
            "<= "
        } else {
            ""
        };
        let used = peak.value.map(|value| format!("{bound}{}", (self.text)(value)));
        let share = peak.value.zip(configured.value.filter(|amount| *amount > 0));
        vec![
            self.label.into(),
            used.unwrap_or("-".into()),
            configured.value.map_or("-".into(), self.text),
            share.map_or(String::new(), |(used, all)| format!("{bound}{}", percent(used, all))),
            setting.clone().unwrap_or_default(),
        ]
    }
}

fn section(group: &[&EnclaveUsage]) -> Section {
    let lines = lines(group);
    let mut section = Section::new(title(group), &COLUMNS);
    let has_figure = |line: &&Line| {
        let Resource { peak, configured, setting } = &line.resource;
        peak.value.is_some() || (setting.is_some() && configured.value.is_some())
    };
    section.rows.extend(lines.iter().filter(has_figure).map(Line::row));

    let remarks =
        lines.iter().filter_map(|Line { label, resource: Resource { peak, .. }, .. }| {
            let verdict = match peak.value {
                Some(_) if peak.at_most => "Only an upper bound",
                Some(_) => "Only a lower bound",
                None => "Not measured",
            };
            Some(((verdict, peak.reason.as_deref()?), *label))
        });
    let remarks = Vec::from_iter(remarks);
    for remark @ (verdict, reason) in remarks.iter().map(|(remark, _)| remark).unique() {
        let labels = remarks.iter().filter(|(other, _)| other == remark).map(|(_, label)| label);
        section.notes.push(format!("{verdict} ({}): {reason}.", labels.format(", ")));
    }
    for Resource { configured, setting, peak } in lines.iter().map(|line| &line.resource) {
        if let (Some(setting), Some(reason)) = (setting, &configured.reason)
            && configured.reason != peak.reason
        {
            section.notes.push(format!("No limit is shown for {setting}: {reason}."));
        }
    }
    section
}

#[cfg(test)]
mod tests {
    use sgxprof_core::ids::Pid;
    use sgxprof_os::terminal::Screen;

    use super::*;

    fn enclave(pid: u32, heap_peak: Figure) -> EnclaveUsage {
        let resource = |peak, configured, setting: &str| Resource {
            peak,
            configured: Figure::exact(configured),
            setting: Some(setting.into()),
        };
        EnclaveUsage {
            pid: Pid(pid),
            runtime: Some("intel-sdk".into()),
            size: Figure::exact(16 << 20),
            resident: Figure::exact(4 << 20),
            heap: resource(heap_peak, 8 << 20, "HeapMaxSize"),
            stack: resource(Figure::unknown("it was evicted"), 64 << 10, "StackMaxSize"),
            threads: resource(Figure::exact(1), 4, "TCSNum"),
            ..EnclaveUsage::default()
        }
    }

    fn text(enclaves: &[EnclaveUsage]) -> String {
        let text = Section::text(&memory_sections(enclaves), Screen::PLAIN);
        text.lines().map(|line| line.split_whitespace().join(" ")).join("\n")
    }

    #[test]
    fn a_peak_stands_beside_its_setting_and_a_missing_one_has_a_reason() {
        let expected = "Memory of the enclave in process 7 (intel-sdk)\n\
            used configured share setting\n\
            heap peak >= 2 MiB 8 MiB >= 25.0% HeapMaxSize\n\
            stack peak - 64 KiB StackMaxSize\n\
            thread peak 1 4 25.0% TCSNum\n\
            resident pages 4 MiB 16 MiB 25.0%\n\
            Only a lower bound (heap peak): it has ended.\n\
            Not measured (stack peak): it was evicted.";
        assert_eq!(text(&[enclave(7, Figure::lower_bound(2 << 20, "it has ended"))]), expected);
    }

    #[test]
    fn many_enclaves_share_a_section_in_which_one_unread_peak_leaves_a_lower_bound() {
        let mut all =
            Vec::from_iter((1..=4).map(|n| enclave(n, Figure::exact(u64::from(n) << 20))));
        assert!(text(&all).starts_with("Memory of 4 enclaves (intel-sdk)"));
        assert!(text(&all).contains("heap peak 4 MiB 8 MiB"));
        all.push(enclave(5, Figure::unknown("it ended at once")));
        assert!(text(&all).contains("heap peak >= 4 MiB 8 MiB"));
        assert!(text(&all).contains("Only a lower bound (heap peak): it ended at once."));
    }
}
