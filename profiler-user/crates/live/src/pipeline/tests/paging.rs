//! Enclaves on a machine that pages, where they are read only through a mirror.

use sgxprof_core::enclave::Geometry;
use sgxprof_core::sampler::Boundary;

use super::*;
use crate::enclave_memory::read_problem::NoMirror;
use crate::enclave_memory::scripted::{Conditions, ScriptedProcess};
use crate::machine::scripted::Call;

const HOST: Pid = Pid(11);
const BASE: Addr = Addr(1 << 32);

/// [`HOST`] has an enclave whose image is in the file `/enclave`.
fn with_enclave(conditions: impl FnOnce(&mut Conditions)) -> (Scene, ScriptedProcess) {
    let mut scene = Scene::new();
    scene.fork(ROOT, HOST);
    scene.machine.write_file(Path::new("/enclave"), &small_elf());
    scene.machine.change(HOST, |process| process.command_line = vec!["/enclave".into()]);
    let (memory, range) = (scene.machine.memory(HOST), BASE..BASE.plus(PAGE));
    memory.change_conditions(|own| own.is_paging = true);
    memory.change_conditions(conditions);
    memory.add_enclave(range.clone());
    memory.put(BASE, &small_elf());
    let mapping = Mapping { range, backing: Backing::Enclave };
    scene.machine.map_code(HOST, mapping.clone());
    scene.report(Change::Mapped { pid: HOST, mapping });
    scene.settle();
    (scene, memory)
}

/// Has a tick in the enclave and one in another process, and returns the first's leaf and flaw.
fn sample(scene: &mut Scene) -> (String, Option<&'static str>) {
    let capture = scene.tick(HOST);
    let geometry = Geometry { base: BASE, frame_size: PAGE };
    capture.header.boundary = Boundary::Inside { geometry, entry: BASE, entering: false };
    capture.parts[0].place = Place::Enclave;
    capture.copies[0].frame.pc = Pc::Interrupted(BASE.plus(0x108));
    scene.tick(ROOT);
    let before = scene.leaves_of(ROOT).len();
    scene.settle();
    assert_eq!(scene.leaves_of(ROOT)[before..], ["/root"]);
    let seen = scene.samples().into_iter().rfind(|seen| seen.pid == HOST).unwrap();
    (seen.leaf, seen.flaw)
}

#[test]
fn a_slow_mirror_costs_stacks_only_until_it_is_there() {
    let delay = Duration::from_secs(3);
    let (mut scene, memory) = with_enclave(|conditions| conditions.mirror_delay = delay);
    assert_eq!(sample(&mut scene), ("[enclave]".into(), Some("rules_not_ready")));
    scene.machine.advance(delay);
    scene.settle();
    assert_eq!(sample(&mut scene).0, "/enclave");
    let activity = memory.activity();
    assert!(activity.mirror_reads > 0);
    assert_eq!((activity.mirrors_started, activity.direct_reads), (1, 0));
}

#[test]
fn with_a_refused_mirror_the_enclave_is_not_read_and_the_user_is_told() {
    let refusal = Some(NoMirror::Closed);
    let (mut scene, memory) = with_enclave(|conditions| conditions.mirror_refusal = refusal);
    assert_eq!(sample(&mut scene).0, "[enclave]");
    let activity = memory.activity();
    assert_eq!((activity.mirror_reads, activity.direct_reads), (0, 0));
    assert!(activity.notice.is_some());
}

#[test]
fn a_short_epc_on_a_kernel_that_does_not_preempt_ends_all_reading() {
    let (mut scene, memory) = with_enclave(|conditions| conditions.lacks_preemption = true);
    assert_eq!(sample(&mut scene), ("[enclave]".into(), Some("epc_short")));
    let activity = memory.activity();
    assert_eq!((activity.mirror_reads, activity.direct_reads), (0, 0));
}

#[test]
fn a_mirror_lets_go_of_an_enclave_that_has_ended_although_no_sample_comes() {
    let (mut scene, memory) = with_enclave(|_| ());
    assert_eq!(sample(&mut scene).0, "/enclave");
    assert_eq!(memory.activity().mirrors_running, 1);
    memory.remove_enclave(BASE);
    scene.machine.advance(Duration::from_secs(2));
    scene.settle();
    assert_eq!(memory.activity().mirrors_running, 0);
}

#[test]
fn a_worker_that_never_catches_up_still_keeps_the_mirror_up_to_date() {
    let (mut scene, memory) = with_enclave(|_| ());
    memory.remove_enclave(BASE);
    scene.machine.advance(Duration::from_secs(2));
    let blocked = scene.machine.block(HOST, Call::MappedFile);
    scene.tick(HOST);
    assert_eq!(memory.activity().mirrors_running, 1);
    scene.round();
    blocked.wait_until_reached();
    assert_eq!(memory.activity().mirrors_running, 0);
}
