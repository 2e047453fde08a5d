//! A process whose file or memory does not answer holds up nobody else.

use super::*;
use crate::machine::scripted::{BlockedCall, Call};

const STUCK: Pid = Pid(11);

/// [`STUCK`] has had one tick, and its worker waits in `call`.
fn with_stuck_process(call: Call) -> (Scene, BlockedCall) {
    let mut scene = Scene::new();
    let blocked = scene.machine.block(STUCK, call);
    scene.fork(ROOT, STUCK);
    scene.exec(STUCK, "/on-a-dead-server");
    scene.tick(STUCK);
    scene.round();
    blocked.wait_until_reached();
    (scene, blocked)
}

#[test]
fn the_others_go_on_and_its_own_samples_come_whole_and_in_order() {
    for call in [Call::OpenMemory, Call::Root, Call::MappedFile] {
        let (mut scene, blocked) = with_stuck_process(call);
        for _ in 0..500 {
            scene.tick(ROOT);
            scene.tick(STUCK);
        }
        scene.run_until(|log| {
            log.samples.len() == 500 && log.rounds.last().is_some_and(|round| !round.is_complete)
        });
        assert_eq!(scene.leaves_of(ROOT), ["/root"; 500]);

        drop(blocked);
        scene.settle();
        scene.settle();
        assert_eq!(scene.leaves_of(STUCK), ["/on-a-dead-server"; 501]);
        assert!(scene.samples()[500..].is_sorted_by_key(|seen| seen.time));
        let last = *scene.log.lock().rounds.last().unwrap();
        assert_eq!((last.until, last.is_complete), (scene.machine.now(), true));
        assert_eq!(scene.finish().losses, Default::default());
    }
}

#[test]
fn a_complete_round_is_followed_by_no_older_sample() {
    let (mut scene, blocked) = with_stuck_process(Call::MappedFile);
    let waiting = scene.machine.now();
    scene.tick(ROOT);
    scene.run_until(|log| !log.samples.is_empty() && log.rounds.len() > 3);
    for round in &scene.log.lock().rounds {
        assert!(round.is_complete && round.until < waiting, "{round:?}");
    }
    drop(blocked);
}

#[test]
fn at_the_end_its_samples_and_their_time_are_counted_as_lost() {
    let (mut scene, _blocked) = with_stuck_process(Call::MappedFile);
    for pid in [STUCK, STUCK, ROOT] {
        scene.tick(pid);
    }
    scene.run_until(|log| !log.samples.is_empty());
    let losses = scene.finish().losses;
    assert_eq!((losses.process_stuck, losses.time, losses.queue_full), (3, 3 * PERIOD, 0));
}

#[test]
fn its_backlog_gives_up_copies_of_stacks_before_it_loses_a_sample() {
    let (mut scene, blocked) = with_stuck_process(Call::MappedFile);
    let bytes = 1 << 20;
    for _ in 0..100 {
        let capture = scene.tick(STUCK);
        (capture.bytes, capture.copies[0].len) = (vec![0; bytes], bytes as u32);
    }
    scene.round();
    // These have nothing to give up.
    for _ in 0..100 {
        scene.tick(STUCK).frames = vec![
            Pc::Return(CODE_AT.plus(0x108)).into();
            bytes / size_of::<sgxprof_core::unwind::NativeFrame>()
        ];
    }
    scene.round();
    drop(blocked);
    scene.settle();
    let (samples, losses) = (scene.samples(), scene.finish().losses);
    let cut = samples.iter().filter(|seen| seen.flaw == Some("rules_not_ready")).count();
    assert_eq!((cut, losses.queue_full), (36 + 64, 36));
    assert_eq!((samples.len() as u64 + losses.queue_full, losses.time), (201, 36 * PERIOD));
    assert!(samples.iter().all(|seen| seen.leaf == "/on-a-dead-server"));
}

#[test]
fn its_children_go_on_without_it_and_name_nothing_from_before() {
    let (mut scene, _blocked) = with_stuck_process(Call::MappedFile);
    let child = Pid(12);
    scene.fork(STUCK, child);
    scene.tick(child);
    scene.round();
    scene.machine.advance(crate::tuning::FORK_PATIENCE);
    scene.run_until(|log| log.samples.len() == 1);
    scene.tick(child);
    scene.run_until(|log| log.samples.len() == 2);
    assert_eq!(scene.leaves_of(child), ["[cut]", "/on-a-dead-server"]);
}

#[test]
fn a_stuck_stranger_keeps_no_enclave_from_being_found() {
    let mut scene = Scene::of(ScriptedMachine::new(OWN), Selection::AnyEnclave);
    for pid in [STUCK, Pid(12)] {
        scene.machine.start(pid, Pid(1), "any");
    }
    let enclave = Mapping { range: Addr(1 << 32)..Addr(2 << 32), backing: Backing::Enclave };
    scene.machine.map_code(Pid(12), enclave);
    let blocked = scene.machine.block(STUCK, Call::Mappings);
    scene.report(Change::Lost);
    scene.round();
    blocked.wait_until_reached();
    let views = Arc::clone(scene.merger.views());
    scene.run_until(|_| views.get(Pid(12)).is_some());
    assert_eq!(scene.merger.targets(), [Pid(12)]);
}
