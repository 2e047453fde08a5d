//! What the summary says about `--label`.

use std::cmp::Reverse;

use sgxprof_core::label::MissingLabel;
use sgxprof_core::text::{counted, grouped};
use sgxprof_profile::report::section::{Column, Section};
use sgxprof_profile::schema::Labels;

const SHOWN_VALUES: usize = 5;

pub fn section(labels: &Labels) -> Section {
    let row = |percent: f64, value: String| vec![format!("{percent:.1}%"), value];
    let (shown, rest) = labels.values.split_at(labels.values.len().min(SHOWN_VALUES));
    let mut rows =
        Vec::from_iter(shown.iter().map(|share| row(share.percent, share.value.to_string())));
    if !rest.is_empty() || labels.distinct.is_none() {
        let percent = rest.iter().map(|share| share.percent).sum::<f64>() + labels.other_percent;
        let count =
            labels.distinct.map_or("many".into(), |all| grouped((all - shown.len()) as u64));
        rows.push(row(percent, format!("({count} more)")));
    }
    if !labels.unlabelled.is_empty() {
        rows.push(row(labels.unlabelled_percent, "(no label)".into()));
    }
    let mut causes = Vec::from_iter(&labels.unlabelled);
    causes.sort_by_key(|(_, count)| Reverse(**count));
    let notes = causes.into_iter().map(|(cause, count)| {
        format!("No label in {}: {}.", counted(*count, "sample"), cause.names().1)
    });
    let columns = [Column::figure("share"), Column::text("value")];
    let title = format!("CPU time by {}", labels.symbol);
    Section { rows, notes: notes.collect(), ..Section::new(title, &columns) }
}

/// Says what to do about the causes for which samples had no label.
pub fn notices(labels: &Labels) -> impl Iterator<Item = String> {
    let symbol = &labels.symbol;
    // While an enclave starts, its images come one by one.
    let was_found =
        labels.was_read || labels.causes.iter().any(|cause| *cause > MissingLabel::NotFound);
    labels.causes.iter().filter_map(move |cause| match cause {
        MissingLabel::Production => Some(format!(
            "The CPU lets nobody read {symbol} in a production enclave. Labels need a debug \
                 enclave, which protects nothing."
        )),
        MissingLabel::Simulated => Some(format!(
            "{symbol} is not read in a simulated enclave: the kernel's samples lack the FS base."
        )),
        MissingLabel::NotFound if !was_found => Some(format!(
            "No image of an enclave had a symbol {symbol}. Check the name with `nm -C`; if the \
                 image is stripped, name its ELF file with --image."
        )),
        _ if labels.was_read => None,
        MissingLabel::NotThreadLocal => {
            Some(format!("{symbol} is not thread-local. Declare it with __thread or thread_local."))
        }
        MissingLabel::Ambiguous => Some(format!(
            "Several thread-local variables are called {symbol}. Give one a name of its own."
        )),
        MissingLabel::WrongSize => Some(format!(
            "The size of {symbol} does not fit its type: an integer has 1, 2, 4 or 8 bytes, and \
                 a pointer 8."
        )),
        MissingLabel::UnknownLayout => Some(format!(
            "{symbol} was found, but not where its loader keeps it. Labels work in an \
                 enclave's main image, and in programs and libraries under Gramine."
        )),
        MissingLabel::Unreadable => {
            Some(format!("The value of {symbol} led to unreadable memory. Is it of that type?"))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use sgxprof_core::label::LabelValue;
    use sgxprof_profile::schema::LabelShare;

    use super::*;

    #[test]
    fn values_that_are_not_shown_have_one_row() {
        let share =
            |value| LabelShare { value: LabelValue::Unsigned(value), samples: 1, percent: 1.0 };
        let mut labels = Labels {
            symbol: "id".into(),
            samples: 100,
            distinct: None,
            values: (0..7).map(share).collect(),
            other_percent: 93.0,
            unlabelled_percent: 0.0,
            unlabelled: [].into(),
            was_read: true,
            causes: Vec::new(),
        };
        assert_eq!(section(&labels).rows[5..], [["95.0%", "(many more)"]]);
        labels.distinct = Some(100);
        assert_eq!(section(&labels).rows[5..], [["95.0%", "(95 more)"]]);
    }
}
