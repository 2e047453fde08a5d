//! The rules on what is read when, tried on a scripted process.

use sgxprof_core::ids::Time;

use super::scripted::{Conditions, NoMirror, ScriptedProcess};
use super::*;

const PID: Pid = Pid(40);
const ENCLAVE: Range<Addr> = Addr(0x10_0000)..Addr(0x20_0000);
const TCS: Addr = Addr(0x11_0000);
const IN_ENCLAVE: Addr = Addr(0x12_0000);
const IN_HOST: Addr = Addr(0x5000);

const SKIPPED: Result<u64, ReadError> = Err(ReadError::Unreadable);

/// A process whose enclave holds the word 7, and whose host holds the word 3.
struct Target {
    process: ScriptedProcess,
    memory: ProcessMemory,
    clock: Arc<AtomicU64>,
}

impl Target {
    /// Its enclave has not been heard of yet.
    fn unknown(set: impl FnOnce(&mut Conditions)) -> Self {
        let clock = Arc::new(AtomicU64::new(1_000_000_000_000));
        let shared_clock = clock.clone();
        let process = ScriptedProcess::new(PID, move || Time(shared_clock.load(Relaxed)));
        process.change_conditions(set);
        process.add_enclave(ENCLAVE);
        process.put(IN_ENCLAVE, &7_u64.to_le_bytes());
        process.put(IN_HOST, &3_u64.to_le_bytes());
        Self { memory: process.open_memory(), process, clock }
    }

    /// Its enclave has been noted, and it has been maintained once.
    fn new(set: impl FnOnce(&mut Conditions)) -> Self {
        let target = Self::unknown(set);
        target.memory.note_enclave_code(&ENCLAVE);
        target.pass(0);
        target
    }

    /// The same on a machine that has paged before, so that it needs a mirror.
    fn mirrored(set: impl FnOnce(&mut Conditions)) -> Self {
        Self::new(|conditions| {
            conditions.has_paged_before_start = true;
            set(conditions);
        })
    }

    fn needs_maintenance(&self) -> bool {
        self.memory.needs_maintenance(Time(self.clock.load(Relaxed)))
    }

    /// Lets time pass, and then does what the pipeline does in a round. Returns whether work was due.
    fn pass(&self, milliseconds: u64) -> bool {
        self.clock.fetch_add(milliseconds * 1_000_000, Relaxed);
        let is_due = self.needs_maintenance();
        if is_due {
            self.memory.maintain();
        }
        is_due
    }

    fn sample(&self) -> SampleMemory<'_> {
        self.memory.for_sample(PID.main_thread(), Some(TCS))
    }

    fn set_paging(&self, is_paging: bool) {
        self.process.change_conditions(|conditions| conditions.is_paging = is_paging);
    }

    /// Puts another enclave, which holds `word`, where the first one was.
    fn replace_enclave(&self, word: u64) {
        self.process.remove_enclave(TCS);
        self.process.add_enclave(ENCLAVE);
        self.process.put(IN_ENCLAVE, &word.to_le_bytes());
        self.memory.note_enclave_code(&ENCLAVE);
    }

    /// How many reads of enclaves went through the process, and how many through a mirror.
    fn reads(&self) -> (usize, usize) {
        let activity = self.process.activity();
        (activity.direct_reads, activity.mirror_reads)
    }

    /// How many mirrors have been started, and how many of them still run.
    fn mirrors(&self) -> (usize, usize) {
        let activity = self.process.activity();
        (activity.mirrors_started, activity.mirrors_running)
    }

    fn notice(&self) -> Option<String> {
        self.process.activity().notice
    }
}

#[test]
fn a_machine_that_has_never_paged_needs_no_mirror_and_one_review_a_second() {
    let target = Target::new(|_| {});
    assert_eq!((target.sample().word(IN_ENCLAVE), target.memory.word(IN_ENCLAVE)), (Ok(7), Ok(7)));
    assert_eq!(target.sample().word(IN_HOST), Ok(3));
    assert_eq!((0..300).filter(|_| target.pass(10)).count(), 3);
    assert_eq!(target.process.activity().reviews, 4);
    assert_eq!((target.reads(), target.mirrors()), ((2, 0), (0, 0)));
}

#[test]
fn a_process_without_enclaves_needs_no_maintenance() {
    let target = Target::unknown(|conditions| conditions.is_paging = true);
    target.process.remove_enclave(TCS);
    assert_eq!(target.memory.word(Addr(0x9000)), Err(ReadError::Unreadable));
    assert!(!target.pass(0) && !target.pass(5000));
}

#[test]
fn asking_whether_maintenance_is_due_takes_no_lock() {
    let target = Target::new(|_| {});
    let _held = target.memory.maintenance.lock();
    assert!(!target.needs_maintenance());
    assert_eq!(target.sample().word(IN_ENCLAVE), Ok(7));
}

#[test]
fn a_reader_finds_a_new_enclave_itself_and_asks_for_maintenance() {
    let target = Target::unknown(|_| {});
    let sample = target.sample();
    assert_eq!(sample.word(IN_ENCLAVE), Ok(7));
    assert!(sample.awaits_maintenance() && target.pass(0));
    assert!(!target.sample().awaits_maintenance() && !target.pass(0));
}

#[test]
fn once_the_machine_has_paged_no_read_goes_through_the_target() {
    let target = Target::new(|_| {});
    target.set_paging(true);
    let sample = target.sample();
    assert_eq!((sample.word(IN_ENCLAVE), sample.word(IN_HOST)), (SKIPPED, Ok(3)));
    assert!(sample.has_skipped_read() && sample.awaits_maintenance());
    assert!(target.memory.has_paged_since_start() && target.pass(0));
    // Pages stay evicted when the paging is over.
    target.set_paging(false);
    assert_eq!((target.sample().word(IN_ENCLAVE), target.memory.word(IN_ENCLAVE)), (Ok(7), Ok(7)));
    assert_eq!((target.reads(), target.mirrors()), ((0, 2), (1, 1)));
    assert_eq!((0..200).filter(|_| target.pass(10)).count(), 2);
}

#[test]
fn an_ordinary_thread_notices_paging_before_it_reads() {
    let target = Target::new(|_| {});
    target.set_paging(true);
    assert_eq!(target.memory.word(IN_ENCLAVE), Ok(7));
    assert_eq!(target.reads(), (0, 1));
}

#[test]
fn paging_that_is_noticed_during_a_sample_ends_its_direct_reads() {
    let target = Target::new(|_| {});
    let sample = target.sample();
    target.set_paging(true);
    drop(target.sample());
    assert_eq!((sample.word(IN_ENCLAVE), target.reads()), (SKIPPED, (0, 0)));
}

#[test]
fn without_preemption_nothing_is_read_while_the_machine_pages() {
    let target = Target::mirrored(|conditions| conditions.lacks_preemption = true);
    target.set_paging(true);
    let sample = target.sample();
    assert_eq!((sample.word(IN_ENCLAVE), target.memory.word(IN_ENCLAVE)), (SKIPPED, SKIPPED));
    assert!(sample.has_skipped_read() && target.memory.enclave_reads_could_hang());
    assert_eq!((target.reads(), target.memory.skipped_reads()), ((0, 0), 2));
    target.set_paging(false);
    assert!(!target.memory.enclave_reads_could_hang());
    assert_eq!((target.sample().word(IN_ENCLAVE), target.reads()), (Ok(7), (0, 1)));
}

#[test]
fn with_preemption_a_mirror_is_read_while_the_machine_pages() {
    let target = Target::new(|conditions| conditions.is_paging = true);
    assert_eq!((target.sample().word(IN_ENCLAVE), target.reads()), (Ok(7), (0, 1)));
    assert!(!target.memory.enclave_reads_could_hang());
}

#[test]
fn a_slow_mirror_is_used_once_it_is_there() {
    let target = Target::mirrored(|conditions| conditions.mirror_delay = Duration::from_secs(12));
    assert_eq!(target.memory.word(IN_ENCLAVE), SKIPPED);
    assert_eq!(target.notice(), None);
    target.memory.await_mirror();
    assert!(target.notice().unwrap().contains("over 10 s"));
    assert!(target.pass(11_990));
    let sample = target.sample();
    assert_eq!(sample.word(IN_ENCLAVE), SKIPPED);
    assert!(sample.awaits_maintenance() && target.pass(10));
    assert_eq!(target.sample().word(IN_ENCLAVE), Ok(7));
    assert_eq!((target.reads(), target.mirrors()), ((0, 1), (1, 1)));
}

#[test]
fn a_read_waits_briefly_for_a_mirror_and_a_commands_start_for_longer() {
    let delayed = |milliseconds| {
        Target::mirrored(|conditions| conditions.mirror_delay = Duration::from_millis(milliseconds))
    };
    let (quick, slow) = (delayed(90), delayed(9000));
    assert_eq!(quick.sample().word(IN_ENCLAVE), SKIPPED);
    assert_eq!((quick.memory.word(IN_ENCLAVE), slow.memory.word(IN_ENCLAVE)), (Ok(7), SKIPPED));
    slow.memory.await_mirror();
    assert_eq!((slow.sample().word(IN_ENCLAVE), slow.notice()), (Ok(7), None));
}

#[test]
fn a_refusal_is_reported_once_it_has_cost_a_read() {
    let target =
        Target::mirrored(|conditions| conditions.mirror_refusal = Some(NoMirror::Forbidden));
    assert!(!target.pass(10));
    assert_eq!(target.notice(), None);
    let sample = target.sample();
    assert_eq!(sample.word(IN_ENCLAVE), SKIPPED);
    assert!(sample.has_skipped_read() && !sample.awaits_maintenance());
    assert!(target.pass(10) && !target.pass(10));
    let notice = target.notice().unwrap();
    assert!(notice.contains("process 40") && notice.contains("CAP_SYS_PTRACE"), "{notice}");
    // There is no new try while the enclaves stay the same.
    target.pass(5000);
    assert_eq!((target.reads(), target.mirrors()), ((0, 0), (1, 0)));
}

#[test]
fn a_refusal_is_followed_by_a_pause_although_the_enclaves_change() {
    let target = Target::mirrored(|conditions| conditions.mirror_refusal = Some(NoMirror::Failed));
    target.process.change_conditions(|conditions| conditions.mirror_refusal = None);
    let second = Addr(0x30_0000)..Addr(0x40_0000);
    target.process.add_enclave(second.clone());
    target.memory.note_enclave_code(&second);
    assert!(target.pass(10) && !target.pass(230));
    assert_eq!(target.mirrors(), (1, 0));
    assert!(target.pass(10));
    assert_eq!((target.sample().word(IN_ENCLAVE), target.mirrors()), (Ok(7), (2, 1)));
}

#[test]
fn a_mirror_whose_addresses_are_taken_is_tried_four_times() {
    let refusal = Some(NoMirror::AddressTaken);
    assert_eq!(
        Target::mirrored(|conditions| conditions.mirror_refusal = refusal).mirrors(),
        (4, 0)
    );
}

#[test]
fn a_mirror_in_our_own_cgroup_is_ended_at_the_first_eviction() {
    let target = Target::mirrored(|conditions| conditions.mirror_stays_in_own_cgroup = true);
    assert_eq!(target.sample().word(IN_ENCLAVE), Ok(7));
    target.set_paging(true);
    target.pass(10);
    assert_eq!(target.mirrors().1, 0);
    assert_eq!(target.memory.word(IN_ENCLAVE), SKIPPED);
    assert!(target.notice().unwrap().contains("cgroup"));
}

#[test]
fn the_mirror_of_a_replaced_enclave_is_not_read_for_the_new_one() {
    let target = Target::mirrored(|_| {});
    target.replace_enclave(8);
    assert_eq!(target.memory.word(IN_ENCLAVE), Ok(8));
    target.process.change_conditions(|conditions| conditions.mirror_delay = Duration::from_secs(1));
    target.replace_enclave(9);
    target.pass(0);
    assert_eq!(target.sample().word(IN_ENCLAVE), SKIPPED);
    target.pass(1000);
    assert_eq!((target.sample().word(IN_ENCLAVE), target.mirrors()), (Ok(9), (3, 1)));
}

#[test]
fn a_mirror_whose_enclave_is_replaced_while_it_starts_is_never_read() {
    let target = Target::mirrored(|conditions| conditions.mirror_delay = Duration::from_millis(50));
    target.replace_enclave(8);
    target.pass(50);
    assert_eq!(target.sample().word(IN_ENCLAVE), SKIPPED);
    target.pass(10);
    target.pass(50);
    assert_eq!(target.sample().word(IN_ENCLAVE), Ok(8));
}

#[test]
fn a_span_that_grows_gets_a_new_mirror_while_the_old_one_serves() {
    let target = Target::mirrored(|_| {});
    target.process.change_conditions(|conditions| conditions.mirror_delay = Duration::from_secs(1));
    let added = ENCLAVE.end;
    target.process.grow_enclave(TCS, added.plus(0x1000));
    target.process.put(added, &8_u64.to_le_bytes());
    for unknown in [added.minus(4), added] {
        assert_eq!(target.sample().word(unknown), Err(ReadError::Unreadable));
    }
    assert!(target.pass(10));
    let sample = target.sample();
    assert_eq!((sample.word(IN_ENCLAVE), sample.word(added)), (Ok(7), SKIPPED));
    assert!(sample.has_skipped_read());
    target.pass(1000);
    assert_eq!(target.sample().word(added), Ok(8));
    assert_eq!((target.reads(), target.mirrors()), ((0, 2), (2, 1)));
}

#[test]
fn a_direct_read_never_leaves_its_span() {
    let target = Target::new(|_| {});
    target.process.put(ENCLAVE.end.minus(8), &[1; 16]);
    let across = ENCLAVE.end.minus(4);
    assert!(target.sample().word(across).is_err() && target.memory.word(across).is_err());
    assert_eq!(target.reads(), (0, 0));
}

#[test]
fn a_mirror_lets_go_of_an_enclave_a_second_after_the_target() {
    let target = Target::mirrored(|_| {});
    target.process.remove_enclave(TCS);
    target.pass(1000);
    assert_eq!(target.mirrors(), (1, 0));
    assert!(!target.pass(5000));
}

#[test]
fn a_process_that_has_ended_is_gone_and_not_skipped() {
    let refused = Target::mirrored(|conditions| conditions.mirror_refusal = Some(NoMirror::Closed));
    for target in [Target::new(|_| {}), Target::mirrored(|_| {}), refused] {
        let sample = target.sample();
        target.process.end();
        for at in [IN_ENCLAVE, IN_HOST] {
            assert_eq!([sample.word(at), target.memory.word(at)], [Err(ReadError::Gone); 2]);
        }
        assert!(target.memory.is_gone() && !sample.has_skipped_read());
        target.pass(1000);
        assert_eq!((target.mirrors().1, target.notice()), (0, None));
        assert!(!target.pass(5000));
    }
}
