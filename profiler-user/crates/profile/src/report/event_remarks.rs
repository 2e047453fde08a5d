//! The sentences below an event's table, which come from the recorder's totals.

use std::cmp::Reverse;

use sgxprof_core::addr::PAGE;
use sgxprof_core::event::poll::{Descriptor, Flags, Poll};
use sgxprof_core::event::{Event, noun};
use sgxprof_core::text::{counted, grouped, memory_size, time};

use crate::aggregate::source_words;
use crate::model::EventProfile;
use crate::schema::{Estimate, EventTotals, FunctionEstimate, PagedEnclave, Paging};
use crate::text_width::shortened;

/// How many functions, enclaves or descriptors a sentence names.
const SHOWN_ITEMS: usize = 3;
const SHOWN_NAME_CHARS: usize = 60;

pub fn remarks(event: Event, totals: &EventTotals, profile: &EventProfile) -> Vec<String> {
    let (mut lines, noun) = (Vec::new(), noun(event));
    // The totals are those of the whole file, so these lines do not fit a filtered profile.
    if profile.is_exact {
        // With stacks at hand, the table itself names the functions.
        if profile.cells.is_empty() {
            let functions = totals.functions.iter().take(SHOWN_ITEMS);
            lines.extend(estimates(
                "function",
                functions.map(|sum| (name_and_line(sum), &sum.estimate)),
            ));
        }
        let detail = if event == Event::Aex { "instruction" } else { "memory region" };
        lines.extend(estimates(
            detail,
            totals.details.iter().map(|(name, sum)| (name.clone(), sum)),
        ));
        lines.extend(totals.paging.iter().flat_map(paging));
        lines.extend(totals.longest.iter().find_map(|long| {
            let (took, title) = (time(long.sample.nanos?), long.sample.title());
            let poll = poll(long.sample.poll.as_ref()?);
            Some(format!("The longest poll ({title}) took {took}: {poll}."))
        }));
    }
    if let Some(nanos) = totals.probe_nanos {
        lines.push(format!("Measuring adds about {} to each {noun}.", time(nanos)));
    }
    if let Some(Estimate { count: count @ 1.., nanos }) = totals.unfinished {
        let so_far = nanos.map(|nanos| format!(" ({} until then)", time(nanos)));
        let (count, so_far) = (counted(count, noun), so_far.unwrap_or_default());
        lines.push(format!("Not counted: {count} still open when the recording ended{so_far}."));
    }
    if let Some(count @ 1..) = totals.begun_earlier {
        let count = counted(count, noun);
        lines.push(format!("Not counted: {count} already open when the probes were set."));
    }
    lines
}

fn name_and_line(FunctionEstimate { name, file, line, .. }: &FunctionEstimate) -> String {
    match file {
        Some(file) => {
            // A namesake has its file in its name already.
            let plain = name.split(" (").next().unwrap_or(name);
            format!("{plain} ({})", source_words(file, *line))
        }
        None => name.clone(),
    }
}

fn estimates<'a>(
    key: &str,
    counts: impl Iterator<Item = (String, &'a Estimate)>,
) -> Option<String> {
    let each = Vec::from_iter(counts.map(|(name, estimate)| {
        format!("{} {}", shortened(&name, SHOWN_NAME_CHARS), grouped(estimate.count))
    }));
    (!each.is_empty()).then(|| format!("By {key}, estimated from samples: {}.", each.join(", ")))
}

fn paging(paging: &Paging) -> Vec<String> {
    let mut enclaves = Vec::from_iter(&paging.enclaves);
    enclaves.sort_by_key(|enclave| Reverse((enclave.page_ins.running, enclave.distinct_pages)));
    let mut lines = Vec::from_iter(enclaves.into_iter().take(SHOWN_ITEMS).map(paged_enclave));
    if let Some(count @ 1..) = paging.other_evictions {
        lines.push(format!("Enclaves that were not profiled had {}.", counted(count, "eviction")));
    }
    let [epc, ksgxd] = [paging.epc_bytes.map(memory_size), paging.ksgxd_nanos.map(time)]
        .map(|figure| figure.unwrap_or("not measured".into()));
    lines.push(format!("Size of the EPC: {epc}. CPU time of ksgxd, which evicts pages: {ksgxd}."));
    lines
}

fn paged_enclave(enclave: &PagedEnclave) -> String {
    let PagedEnclave { pid, base, page_ins, evictions, .. } = enclave;
    let size = |pages: u64| memory_size(pages.saturating_mul(PAGE));
    let evicted = |count: Option<u64>| {
        count.map_or("evictions not measured".into(), |count| counted(count, "eviction"))
    };
    let repeated = match enclave.repeated_pages {
        0 => "no page faulted twice".into(),
        pages => format!("{} of that faulted more than once", size(pages)),
    };
    let ours = match page_ins.profiler {
        0 => String::new(),
        count => format!(" (and {} caused by sgxprof)", grouped(count)),
    };
    let mut text = format!(
        "Enclave {base} of process {pid} had faults in {} of its memory, and {repeated}. While it \
         ran: {}{ours}, {}.",
        size(enclave.distinct_pages),
        counted(page_ins.running, "page-in"),
        evicted(evictions.map(|evictions| evictions.running)),
    );
    if enclave.pages_built > 0 {
        let evicted = evicted(evictions.map(|evictions| evictions.building));
        text += &format!(" While it was built: {} added, {evicted}.", size(enclave.pages_built));
    }
    text
}

/// The descriptors that were ready come first.
fn poll(poll: &Poll) -> String {
    let flags = |flags: &Flags| match flags.names.is_empty() {
        true => "nothing".into(),
        false => flags.names.join("|"),
    };
    let describe = |Descriptor { fd, kind, asked, returned }: &Descriptor| {
        let kind = kind.unwrap_or("fd");
        format!("{kind} {fd} asked for {} and got {}", flags(asked), flags(returned))
    };
    let mut descriptors = Vec::from_iter(&poll.descriptors);
    descriptors.sort_by_key(|descriptor| descriptor.returned.names.is_empty());
    let timeout = poll.timeout_nanos.map_or("none".into(), time);
    let count = counted(poll.count, "descriptor");
    let mut parts = vec![format!("{count}, timeout {timeout}, result {}", poll.result)];
    parts.extend(descriptors.into_iter().take(SHOWN_ITEMS).map(describe));
    parts.join("; ")
}
