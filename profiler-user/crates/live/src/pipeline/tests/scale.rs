//! Many CPUs, and a long time.

use std::collections::BTreeMap;

use super::*;

#[test]
fn the_captures_of_256_cpus_are_merged_by_time_with_the_reports_between_them() {
    let mut scene = Scene::new();
    let (mut random, mut cpus) = (fastrand::Rng::with_seed(5), vec![VecDeque::new(); 256]);
    let mut expected = BTreeMap::<_, Vec<_>>::new();
    let pids = Vec::from_iter((100..108).map(Pid));
    for program in 0..5 {
        for &pid in &pids {
            if program == 0 {
                scene.fork(ROOT, pid);
            }
            scene.exec(pid, &format!("/{pid}-{program}"));
        }
        for _ in 0..4000 {
            let pid = pids[random.usize(..pids.len())];
            let time = scene.tick(pid).header.time;
            cpus[random.usize(..256)].extend(scene.cpus[0].pop_back());
            expected.entry(pid).or_default().push((time, format!("/{pid}-{program}")));
        }
    }
    scene.cpus = cpus;
    scene.settle();
    let mut seen = BTreeMap::<_, Vec<_>>::new();
    for Seen { pid, time, leaf, .. } in scene.samples() {
        seen.entry(pid).or_default().push((time, leaf));
    }
    assert!(seen == expected);
}

#[test]
fn a_month_of_processes_leaves_nothing_behind_and_its_intervals_add_up() {
    const HOURS: u32 = 30 * 24;
    const AT_A_TIME: u32 = 10;
    let mut scene = Scene::new();
    scene.log.lock().wants_intervals = true;
    scene.tick(ROOT);
    for hour in 0..HOURS {
        // The ids come round again every four days.
        let pids = Vec::from_iter((0..AT_A_TIME).map(|own| Pid(100 + hour % 96 * AT_A_TIME + own)));
        for &pid in &pids {
            scene.fork(ROOT, pid);
            scene.tick(pid);
        }
        scene.settle();
        for pid in pids {
            scene.exit(pid);
        }
        scene.reader_losses.ring_full += u64::from(hour % 3);
        scene.machine.advance(Duration::from_secs(3600));
        scene.settle();
        assert_eq!(scene.merger.targets(), [ROOT]);
        assert_eq!(scene.merger.views().pids(), [ROOT]);
        assert_eq!(scene.merger.backlogs(), 1);
    }
    let (whole, log) = (scene.finish(), scene.log.lock());
    assert!(log.samples.iter().all(|seen| seen.leaf == "/root"));
    let children = (HOURS * AT_A_TIME) as usize;
    assert_eq!((log.samples.len(), log.forgotten.len()), (children + 1, children));
    assert!(log.intervals.len() > HOURS as usize);
    assert!(log.intervals.iter().all(|interval| interval.losses.ring_full <= 2));
    assert_eq!(whole.losses.ring_full, u64::from(HOURS));
}

#[test]
fn a_capture_that_a_tick_has_overtaken_gets_its_time_but_another_cpus_keeps_its_own() {
    let mut scene = Scene::new();
    let early = scene.machine.advance(PERIOD);
    let overtaking = scene.tick(ROOT).header.time;
    scene.settle();
    for cpu in [0, 1].map(sgxprof_core::ids::Cpu) {
        let header = &mut scene.tick(ROOT).header;
        (header.time, header.cpu) = (early, cpu);
    }
    scene.settle();
    let times = Vec::from_iter(scene.samples().iter().map(|seen| seen.time));
    assert_eq!(times, [overtaking, overtaking, early]);
}
