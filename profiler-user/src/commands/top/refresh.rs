//! Makes a snapshot for each refresh. Listing the enclaves reads the targets and can wait for
//! them, so this runs on a thread of its own.

use sgxprof_core::event::EventSet;
use sgxprof_core::ids::{Time, nanos};
use sgxprof_core::text::counted;
use sgxprof_live::inventory::Inventory;
use sgxprof_live::pipeline::{Notices, RateNotice};
use sgxprof_os::epc::epc_bytes;
use sgxprof_profile::aggregate::KernelIndex;
use sgxprof_profile::schema::missing_time;

use super::counts::ProcessCounts;
use super::rows::{CpuTimes, RowBuilder};
use super::sink::{RefreshData, Windows};
use super::snapshot::Snapshot;
use super::window::Window;

/// The advice is the same for every process, and the screen is small.
const MAX_NOTES_ON_NAMES: usize = 2;

pub struct SnapshotBuilder {
    pub inventory: Inventory,
    pub windows: Windows,
    pub shows_functions: bool,
    pub kernel: KernelIndex,
    pub events: EventSet,
    /// Why no event but `cpu` is measured.
    pub refusal: Option<String>,
    pub notices: Notices,
    pub rate_notice: RateNotice,
    pub started: Time,
    pub frequency: u32,
}

impl SnapshotBuilder {
    pub fn snapshot(&mut self, data: RefreshData) -> Snapshot {
        let RefreshData { sampled, cpu_times, interval } = data;
        let (enclaves, events) = (self.inventory.enclaves(), interval.events.as_ref());
        let counts = ProcessCounts::new(events.iter().flat_map(|events| &events.by_key));
        let no_driver = enclaves.no_driver.as_deref();
        let (no_window, no_times) = (Window::new(self.windows.length), CpuTimes::new());
        let (mut rows, mut notices) = (Vec::new(), self.notices.texts());
        for (pid, enclaves) in &enclaves.by_process {
            let windows = self.windows.by_process.lock();
            let builder = RowBuilder {
                window: windows.get(pid).map_or(&no_window, |(_, window)| window),
                kernel: &self.kernel,
                cpu_times: cpu_times.get(pid).unwrap_or(&no_times),
                until: sampled.end,
                sampled: sampled.end.since(sampled.start),
                counted: interval.end.since(interval.start),
                counts: &counts,
                events: self.events,
                coverage: (events.map(|events| &events.process_coverage))
                    .ok_or(self.refusal.as_deref().unwrap_or_default()),
                no_driver,
            };
            rows.extend(builder.row(enclaves));
            notices.extend(builder.gaps(*pid));
        }
        if counts.without_process > 0 {
            notices.push(format!(
                "The rates leave out {}, because the kernel's table of counters was full.",
                counted(counts.without_process, "event")
            ));
        }
        notices.extend(missing_time(nanos(interval.losses.time)));
        notices.extend(self.rate_notice.get());
        let missing = rows.iter().flat_map(|row| {
            row.hot.missing_names.iter().map(|note| format!("In process {}: {note}", row.id.pid))
        });
        notices.extend(missing.take(MAX_NOTES_ON_NAMES).filter(|_| self.shows_functions));
        notices.sort();
        let elapsed = sampled.end.since(self.started);
        Snapshot { elapsed, frequency: self.frequency, epc_bytes: epc_bytes(), rows, notices }
    }
}
