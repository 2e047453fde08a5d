//! The time constants of the live path, each with its reason.
//!
//! They were chosen on the emulated machine and on machines without SGX.

use std::ops::Range;
use std::time::Duration;

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

const fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

// The timer and the readers.

/// The timer's interval without `cpu`, when it only finds processes and their images. It is a prime
/// number of milliseconds, so that it keeps step with no periodic work.
pub const IDLE_TICK_INTERVAL: Duration = millis(53);
/// The rate is never lowered further than to this interval, so that a profile still shows something.
pub const MAX_TICK_INTERVAL: Duration = millis(200);
/// A jittered interval is kept at least this long, since each change puts the next tick off by one
/// reading.
pub const JITTER_HOLD_TIME: Duration = millis(30);
/// A reader that comes later than this was held up by more than the thread's work in the kernel.
pub const MAX_HANDOVER: Duration = millis(20);
/// The watchdog demotes a reader whose sample lasts this long, so that a read that spins cannot keep
/// a CPU. The scheduler may take two more ticks to act on that.
pub const MAX_SAMPLE_TIME: Range<Duration> = millis(18)..millis(38);
/// The same once reads may spin for the EPC. The watchdog's alarm then has to be moved more often.
pub const MAX_SAMPLE_TIME_WHILE_PAGING: Range<Duration> = millis(10)..millis(15);
/// From Linux 6.12 on, a thread that wakes preempts one with a longer slice. A sample fits into this.
pub const SHORT_SLICE: Duration = Duration::from_micros(250);
/// A thread's scheduling policy is taken to stay the same for this long, which saves most samples a
/// system call.
pub const POLICY_LIFE: Duration = millis(50);
/// A reader stays away from its CPU for this long after it has seen a real-time thread there, which
/// would starve it again.
pub const UNPINNED_TIME: Duration = secs(1);
/// A reader that has been told to stop keeps its pin and its priority for this long. One that needs
/// longer is kept from running by a real-time target.
pub const READER_STOP_GRACE: Duration = millis(50);

// The main thread.

/// The readers' pins are checked this often, since a change to our cpuset takes them away unreported.
pub const SUPERVISOR_PAUSE: Duration = millis(250);
/// Beside a real-time target, a starving reader has to be found before its ring is full.
pub const SUPERVISOR_SHORT_PAUSE: Duration = millis(20);
/// The CPUs are listed this often, since a container may get no reports of hotplug.
pub const HOTPLUG_PAUSE: Duration = secs(1);
/// With `--max-overhead` the pauses between reviews of the cost begin short and double, so that even
/// a short recording keeps to the limit.
pub const COST_REVIEW_PAUSES: Range<Duration> = millis(10)..millis(250);
/// A review waits this long for enough samples to judge by.
pub const COST_REVIEW_PATIENCE: Duration = secs(2);
/// The start waits this long for the targets' probes, and as long again for their mirrors. It is a
/// little more than a slow mirror gets, and bounds what a stuck target can delay.
pub const START_PATIENCE: Duration = secs(12);
/// Images are loaded for this long before the first sample, since until they are, each sample costs
/// the target a copy of its stack. The others load when a sample meets them.
pub const PRELOAD_TIME: Duration = millis(400);
/// The start waits this long for an image whose loading has begun by then.
pub const PRELOAD_PATIENCE: Duration = secs(3);
/// At the end, a reader or a worker may show no progress for this long while the user waits. It is
/// then taken to be stuck in the kernel. The build-id cache allows its thread the same time.
pub const STUCK_PATIENCE: Duration = sgxprof_os::stuck::PATIENCE;
/// At the end, a worker that shows no progress is waited for this long if nobody asks us to stop. A
/// network's file system can take that long to come back.
pub const UNATTENDED_PATIENCE: Duration = secs(60);
/// `list` looks this long for one process's images, so that a hostile one cannot hold it up.
pub const LIST_IMAGE_TIME: Duration = secs(10);

// The merging thread.

/// It sleeps this long unless it is woken. Each round costs as much as a sample, and a killed
/// recording loses the last one.
pub const ROUND: Duration = millis(100);
/// A reader that cannot run holds back the other CPUs' captures for this long. Their queues have
/// room for several times that.
pub const READER_PATIENCE: Duration = millis(500);
/// A process that is behind holds back the end of a round for this long. Most images load sooner, so
/// most samples reach the file of their own time.
pub const PROCESS_PATIENCE: Duration = millis(500);
/// While jobs wait for a worker, they are looked at again after a pause within these bounds, and
/// get another worker then.
pub const WORKER_POLL: Range<Duration> = Duration::from_micros(200)..millis(10);
/// The processes' clocks are compared with their periods only if the readers are no further behind,
/// which is about one tick.
pub const MAX_CLOCK_SKEW: Duration = millis(2);
/// Ended processes and their rows of counters are forgotten this often, before a storm of short
/// processes can fill the kernel's table.
pub const SWEEP_INTERVAL: Duration = secs(1);
/// A thread is remembered this long after its end, since freeing a large enclave takes it seconds.
pub const ENDED_THREAD_LIFE: Duration = secs(5);
/// A thread's CPU time can be this old, since it is the longest time between two of the scheduler's
/// ticks.
pub const SCHEDULER_TICK: Duration = millis(10);
/// The account of a thread that has had no sample for this long starts afresh, which bounds their
/// number.
pub const THREAD_ACCOUNT_LIFE: Duration = secs(600);

// The workers.

/// A worker looks at its priority and at the process's mirror after samples of this much time. That
/// is twice in a usual round, and costs far less than a look for each sample.
pub const WORKER_REVIEW_INTERVAL: Duration = millis(50);
/// A worker gets a higher priority once its work is this old, which is well over one round.
pub const WORKER_BEHIND: Duration = millis(200);
/// It gives that up once its work is this fresh.
pub const WORKER_CAUGHT_UP: Duration = millis(20);
/// A forked child waits this long for its parent's worker to hand over the parent's images. A large
/// program's images load within a second or two.
pub const FORK_PATIENCE: Duration = secs(5);
/// One process may take this much CPU time in one go for the search for its images, for the same
/// reason.
pub const IMAGE_SEARCH_BURST: Duration = secs(5);
/// After that it gets one part in this many, since an enclave can change its code without end.
pub const IMAGE_SEARCH_PARTS: u32 = 5;
/// Pages that held no header are not searched again for this long, since each may have to be paged in.
pub const FAILED_SEARCH_LIFE: Duration = secs(60);
/// The layout of a candidate file is trusted for this long, which covers one program's start but not
/// a rebuild.
pub const LAYOUT_INDEX_LIFE: Duration = secs(10);
/// A runtime is asked again for the name of a call after a pause that doubles within these bounds,
/// since some calls never get one.
pub const CALL_NAME_PAUSES: Range<Duration> = millis(20)..secs(60);
/// The end of an interval waits this long for a worker that is setting probes, which takes
/// milliseconds. After that, the unfinished calls count as not measured.
pub const PROBE_SETTING_PATIENCE: Duration = millis(500);
/// A library need never be sampled, so while there is no label the runtime is asked again and again
/// what it has loaded. The pauses double within these bounds.
pub const LABEL_PAUSES: Range<Duration> = millis(10)..secs(1);
/// Such a pause also lasts this many times as long as a search that loaded nothing.
pub const LABEL_PAUSE_FACTOR: u32 = 20;
/// One search for a label goes on loading images for this long, and then lets samples through.
pub const LABEL_LOAD_TIME: Duration = millis(100);
/// An interpreter that is still starting is asked again this often, as long as it has samples.
pub const INTERPRETER_RETRY: Duration = millis(10);

// Enclave memory and mirrors.

/// A process's enclaves are listed again this often, so that a mirror lets go of one that has ended.
pub const SPAN_REVIEW_INTERVAL: Duration = secs(1);
/// Unless a new enclave is known of, the pause after such a review lasts this many times as long as
/// the review, since a process can have very many mappings.
pub const SPAN_REVIEW_PAUSE_FACTOR: u32 = 20;
/// A worker's read waits for a mirror that is younger than this, since most are ready by then.
pub const USUAL_MIRROR_START: Duration = millis(100);
/// A command's start waits for a mirror that is younger than this, since the driver visits every page
/// of a large enclave. A mirror that takes longer is used once it is there.
pub const SLOW_MIRROR_START: Duration = secs(10);
/// No mirror is started for this long after one has failed, which bounds what a target that keeps
/// changing can cost.
pub const MIRROR_RETRY_PAUSE: Duration = millis(250);
/// ksgxd's state is read again after this time. It is woken with 31 pages left, and paging those in
/// takes longer.
pub const KSGXD_STATE_LIFE: Duration = Duration::from_micros(200);
/// Paging counts as over once ksgxd has slept for this long, since it also sleeps briefly between
/// two batches of evictions.
pub const QUIET_AFTER_PAGING: Duration = millis(250);
/// The kernel's mode of preemption is read again after this time. A switch of the mode patches the
/// kernel's code, which takes longer.
pub const PREEMPTION_MODE_LIFE: Duration = Duration::from_micros(200);
/// A system call that tries whether the kernel preempts has to last this long, which spans a time
/// slice and the two ticks that `preempt=lazy` needs.
pub const PREEMPTION_TRIAL_TIME: Duration = millis(16);

// The eBPF programs and perf events.

/// A CPU's ring has room for the samples of this time, so that its reader may be held up for that long.
pub const RING_TIME: Duration = millis(50);
/// A process is ignored for only this long if we would not learn that it has ended, or has become a
/// target.
pub const BRIEF_IGNORE_TIME: Duration = secs(1);
/// The timer that measures what an interrupt costs ticks this often, so that the trial delays the
/// start by only a few milliseconds.
pub const TRIAL_TICK_INTERVAL: Duration = Duration::from_micros(250);

// The peaks of an enclave's memory.

/// The pause between two reads of an enclave's counters. It grows with the enclave's age, since most
/// peaks come early. Its end is also how long an enclave can be held after its process has let go.
pub const PEAK_READ_PAUSES: Range<Duration> = ROUND..secs(1);
/// The same for its stacks, which take thousands of words.
pub const STACK_SEARCH_PAUSES: Range<Duration> = ROUND..secs(30);
/// The last search of an enclave's stacks ends after this long, since the user waits for it.
pub const LAST_STACK_SEARCH: Duration = secs(1);
/// The peaks of an ended enclave are kept for as long as the kernel's figures may still list it.
pub const ENDED_PEAKS_LIFE: Duration = secs(60);
