//! Processes that come, change and go, with and without the kernel's reports.

use sgxprof_core::ids::Tid;
use sgxprof_ebpf::ThreadUsage;

use super::*;

const CHILD: Pid = Pid(11);

#[test]
fn each_sample_is_read_by_the_mappings_of_its_own_time() {
    let mut scene = Scene::new();
    scene.tick(ROOT);
    scene.settle();
    // The workers hear of all this at once, when only the last program is left.
    scene.fork(ROOT, CHILD);
    scene.tick(CHILD);
    scene.exec(CHILD, "/first");
    scene.tick(CHILD);
    scene.exec(CHILD, "/second");
    scene.tick(CHILD);
    scene.settle();
    assert_eq!(scene.leaves_of(CHILD), ["/root", "/first", "/second"]);
    let programs = Vec::from_iter(scene.samples().iter().map(|seen| seen.program));
    assert_eq!(scene.log.lock().forgotten, programs[1..3]);
}

/// The targets' CPU time at the end of a recording without a tick, after [`ROOT`] has used `used`.
fn cpu_time_without_a_tick(used: Duration, then: impl FnOnce(&mut Scene)) -> Option<Duration> {
    let mut scene = Scene::new();
    for clock in [Duration::from_secs(7), Duration::from_secs(7) + used] {
        scene.machine.change(ROOT, |process| process.cpu_time = Some(clock));
        scene.settle();
    }
    then(&mut scene);
    scene.settle();
    scene.merger.begin_ending();
    scene.merger.usage().sums.measured_cpu_time()
}

#[test]
fn the_time_of_a_target_that_no_tick_has_found_is_that_of_its_clock() {
    for used in [Duration::ZERO, Duration::from_millis(30)] {
        assert_eq!(cpu_time_without_a_tick(used, |_| ()), Some(used));
    }
}

#[test]
fn a_target_that_ends_before_its_time_is_measured_has_none_and_not_zero() {
    let used = Duration::from_millis(30);
    assert_eq!(cpu_time_without_a_tick(used, |scene| scene.exit(ROOT)), None);
    let exit_and_reap = |scene: &mut Scene| {
        scene.exit(ROOT);
        scene.report(Change::Reaped { pid: ROOT, cpu_time: Duration::from_secs(7) + used });
    };
    assert_eq!(cpu_time_without_a_tick(used, exit_and_reap), Some(used));
}

#[test]
fn a_first_sample_stands_for_the_life_of_a_new_thread_and_of_no_other() {
    const LIFE: Duration = Duration::from_millis(25);
    let mut scene = Scene::new();
    let tick = |scene: &mut Scene, task: Task| {
        let header = &mut scene.tick(task.pid).header;
        let usage = ThreadUsage { cpu_nanos: LIFE.as_nanos() as u64, switches: 0 };
        (header.task, header.usage) = (task, Some(usage));
    };
    let (thread, other_child) = (Task { pid: ROOT, tid: Tid(20) }, Pid(12));
    scene.report(Change::Started { task: thread, parent: main_thread(ROOT) });
    tick(&mut scene, thread);
    scene.fork(ROOT, CHILD);
    tick(&mut scene, main_thread(CHILD));

    tick(&mut scene, main_thread(ROOT));
    // A thread that calls `exec` takes the main thread's id.
    scene.fork(ROOT, other_child);
    let caller = Task { pid: other_child, tid: Tid(21) };
    scene.report(Change::Started { task: caller, parent: main_thread(other_child) });
    scene.report(Change::Ended { task: main_thread(other_child) });
    tick(&mut scene, main_thread(other_child));
    scene.settle();
    let mut samples = scene.samples();
    samples.sort_by_key(|seen| seen.time);
    assert_eq!(
        Vec::from_iter(samples.iter().filter_map(|seen| seen.period)),
        [LIFE, LIFE, PERIOD, PERIOD]
    );
}

#[test]
fn frames_that_a_reader_took_by_the_view_of_an_ids_earlier_holder_are_cut() {
    let mut scene = Scene::new();
    scene.fork(ROOT, CHILD);
    scene.exec(CHILD, "/earlier");
    scene.tick(CHILD);
    scene.settle();
    let view_of_child = |scene: &Scene| scene.merger.views().get(CHILD).unwrap().generation;
    let stale = view_of_child(&scene);
    scene.exit(CHILD);
    scene.tick(ROOT);
    scene.fork(ROOT, CHILD);
    scene.settle();
    for generation in [stale, view_of_child(&scene)] {
        let capture = scene.tick(CHILD);
        capture.header.generation = generation;
        capture.frames = vec![Pc::Interrupted(CODE_AT.plus(0x108)).into()];
        capture.parts = vec![StackPart { place: Place::Host, frames: 1, end: PartEnd::Whole }];
    }
    scene.settle();
    assert_eq!(scene.leaves_of(CHILD), ["/earlier", "/root", "/root"]);
    let flaws = Vec::from_iter(scene.samples()[2..].iter().map(|seen| seen.flaw));
    assert_eq!(flaws, [Some("code_replaced"), None]);
}

#[test]
fn a_stranger_that_has_taken_a_targets_id_unreported_is_not_recorded() {
    let mut scene = Scene::new();
    scene.tick(ROOT);
    scene.fork(ROOT, CHILD);
    scene.exit(CHILD);
    // The kernel still runs the thread for a while after that report.
    scene.tick(CHILD);
    scene.settle();
    scene.machine.start(CHILD, Pid(1), "stranger");
    map_program(&scene.machine, CHILD, "/stranger");
    scene.tick(CHILD);
    scene.settle();
    assert_eq!(scene.leaves_of(CHILD), ["/root"]);
    assert_eq!(*scene.ignored.lock(), [CHILD]);
}

#[test]
fn after_a_lost_report_a_process_that_goes_on_keeps_its_images() {
    let mut scene = Scene::new();
    scene.tick(ROOT);
    scene.report(Change::Lost);
    scene.tick(ROOT);
    scene.settle();
    let [before, after] = &scene.samples()[..] else { panic!() };
    assert_eq!((before.program, before.since), (after.program, after.since));
    assert_eq!(scene.log.lock().forgotten, []);
    assert_eq!(scene.finish().losses.reports_dropped, 1);
}

#[test]
fn after_a_lost_report_the_table_catches_up_with_the_machine() {
    let mut scene = Scene::new();
    let [executes, ends, unseen, stranger] = [11, 12, 13, 14].map(Pid);
    for pid in [executes, ends] {
        scene.fork(ROOT, pid);
        scene.tick(pid);
    }
    scene.settle();

    map_program(&scene.machine, ROOT, "/mapped-over");
    scene.machine.exec(executes, "executed");
    map_program(&scene.machine, executes, "/executed");
    scene.machine.end(ends);
    for (pid, parent) in [(unseen, ROOT), (stranger, Pid(1))] {
        scene.machine.start(pid, parent, "new");
        map_program(&scene.machine, pid, &format!("/new-{pid}"));
    }
    scene.report(Change::Lost);
    for pid in [ROOT, executes, ends, unseen, stranger] {
        scene.tick(pid);
    }
    scene.settle();
    assert_eq!(scene.leaves_of(ROOT), ["/mapped-over"]);
    assert_eq!(scene.leaves_of(executes), ["/root", "/executed"]);
    assert_eq!(scene.leaves_of(ends), ["/root", "/root"]);
    assert_eq!(scene.leaves_of(unseen), ["/new-13"]);
    assert!(scene.leaves_of(stranger).is_empty() && scene.ignored.lock().contains(&stranger));

    scene.machine.advance(Duration::from_secs(10));
    scene.settle();
    let mut targets = scene.merger.targets();
    targets.sort();
    assert_eq!(targets, [ROOT, executes, unseen]);
}

#[test]
fn any_process_is_a_target_for_as_long_as_its_program_has_an_enclave() {
    let enclave = Mapping { range: Addr(1 << 32)..Addr(2 << 32), backing: Backing::Enclave };
    let [early, late, unreported, plain, mirror] = [20, 21, 22, 23, 24].map(Pid);
    let machine = ScriptedMachine::new(OWN);
    for pid in [early, late, unreported, plain, mirror] {
        machine.start(pid, Pid(1), "any");
    }
    machine.map_code(early, enclave.clone());
    machine.map_code(mirror, enclave.clone());
    machine.change(mirror, |process| process.is_mirror = true);
    let mut scene = Scene::of(machine, Selection::AnyEnclave);
    let targets = |scene: &mut Scene| {
        scene.settle();
        let mut targets = scene.merger.targets();
        targets.sort();
        assert!(!scene.ignored.lock().iter().any(|pid| targets.contains(pid)));
        targets
    };
    assert_eq!(targets(&mut scene), [early]);
    scene.machine.map_code(late, enclave.clone());
    scene.report(Change::Mapped { pid: late, mapping: enclave.clone() });
    scene.exec(early, "/no-enclave");
    assert_eq!(targets(&mut scene), [late]);
    scene.machine.map_code(unreported, enclave);
    scene.report(Change::Lost);
    assert_eq!(targets(&mut scene), [late, unreported]);
}

#[test]
fn a_sinks_error_ends_the_recording() {
    let mut scene = Scene::new();
    scene.log.lock().is_broken = true;
    scene.tick(ROOT);
    scene.settle();
    assert!(scene.merger.has_failed());
    let error = scene.merger.finish(scene.machine.now(), ReaderLosses::default()).err().unwrap();
    assert_eq!(error.to_string(), "the disk is broken");
}

#[test]
fn an_interval_tells_who_forked_a_process_and_how_many_threads_it_had_at_once() {
    let mut scene = Scene::new();
    scene.fork(ROOT, CHILD);
    scene.exec(CHILD, "/child");
    let thread = |tid| Task { pid: CHILD, tid: sgxprof_core::ids::Tid(tid) };
    let started = |tid| Change::Started { task: thread(tid), parent: main_thread(CHILD) };
    let ended = |tid| Change::Ended { task: thread(tid) };
    for change in [started(20), started(21), ended(20), ended(21), ended(22), started(23)] {
        scene.report(change);
    }
    scene.settle();
    let families = scene.finish().processes.families(|pid| pid == ROOT);
    let [root, child] = families[..] else { panic!("{families:?}") };
    assert!(child.is_child_of(&root) && child.executed_nanos > child.born_nanos, "{families:?}");
    assert_eq!(child.most_threads, Some(3));
}
