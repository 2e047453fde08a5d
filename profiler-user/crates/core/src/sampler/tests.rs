//! What a sample keeps when its thread was parked, and when it was not.

use std::time::Duration;

use sgxprof_ebpf::thread::{State, ThreadState};

use super::{Parking, Sampler, *};
use crate::addr::Addr;
use crate::enclave::StateError;
use crate::enclave::tests::Thread;
use crate::ids::{Task, Tid, Time};
use crate::memory::fake::FakeMemory;
use crate::memory::{CopiedMemory, Memory};
use crate::place::{CallGraph, Place};
use crate::runtime::boundary::{HostFrame, SuspendedThread};
use crate::runtime::{Hints, HostProcess, Runtime};
use crate::sampler::record::{RawSample, UserState};
use crate::unwind::tests::Shape::*;
use crate::unwind::tests::{GeneratedProgram, Shape};
use crate::unwind::{FrameState, Register, UnwindMethod};

const AUTO: CallGraph = CallGraph::Unwind(UnwindMethod::Auto);
const HOST_CALLS: [Shape; 3] = [Root, Fixed, Framed];
const ENCLAVE_CALLS: [Shape; 3] = [Root, ByRbx, Fixed];
const KERNEL_IP: Addr = Addr(0xffff_ffff_8100_0000);

/// Gives its answers in turn.
struct Scripted {
    since_the_tick: bool,
    answers: Vec<Result<(), WhyUnconfirmed>>,
}

impl Parking for Scripted {
    fn since_the_tick(&self) -> bool {
        self.since_the_tick
    }

    fn lost(&self) -> Option<WhyUnconfirmed> {
        None
    }

    fn confirm(&mut self) -> Result<(), WhyUnconfirmed> {
        let answer = self.answers.remove(0);
        self.since_the_tick &= answer.is_ok();
        answer
    }
}

/// In the host's stack, whose frames have 48 bytes.
const IN_SECOND_FRAME: Addr = Addr(0x7ffc_0000_0800 - 60);

struct Answering(Option<SuspendedThread>);

impl Runtime for Answering {
    fn inspect(&self, _: &HostProcess) -> Option<Hints> {
        None
    }

    fn suspended(&self, _: Addr, _: &dyn Memory) -> Option<SuspendedThread> {
        self.0
    }
}

struct Scene {
    host: GeneratedProgram,
    enclave: GeneratedProgram,
    view: View<FakeMemory>,
    frame: FrameState,
    window: Vec<u8>,
    task: Task,
    in_kernel: bool,
    at: ThreadState,
}

impl Scene {
    /// A host thread, whose stack the kernel has copied `window_len` bytes of.
    fn in_host(window_len: usize) -> Self {
        let mut memory = FakeMemory::default();
        let host = GeneratedProgram::at(Addr(0x40_0000), &mut memory);
        let enclave = GeneratedProgram::at(Thread::USUAL.at(0), &mut memory);
        let frame = host.call(&HOST_CALLS, Addr(0x7ffc_0000_0800), &mut memory);
        let mut window = vec![0; window_len];
        memory.read(Addr(frame.known(Register::RSP).unwrap()), &mut window).unwrap();
        let code = vec![host.code.clone(), enclave.code.clone()];
        let (generation, label) = Default::default();
        let view = View {
            generation,
            code,
            label,
            memory,
            runtime: None,
            library_os: None,
            interpreter: None,
        };
        let (task, at) = Default::default();
        Self { host, enclave, view, frame, window, task, in_kernel: false, at }
    }

    /// The same thread after `exits` nested exits from its enclave.
    fn after_aex(exits: u64) -> Self {
        let mut scene = Self::in_host(256);
        let memory = &mut scene.view.memory;
        let stack = |index| Thread::USUAL.at(0x1_0000 * (index + 1));
        let frames: Vec<_> = (0..exits)
            .map(|index| scene.enclave.call(&ENCLAVE_CALLS, stack(index), memory))
            .collect();
        let host =
            [Register::RSP, Register::RBP].map(|register| scene.frame.known(register).unwrap());
        let aex = Thread::USUAL.exit(&frames, host, memory);
        let aep = scene.frame.pc.addr().0;
        scene.frame = scene
            .frame
            .with(Register::RAX, 3)
            .with(Register::RBX, aex.tcs.0)
            .with(Register::RCX, aep);
        scene
    }

    /// A thread in an OCALL, which its runtime says was `entered_from` there, if it can be read.
    fn in_ocall(state: State, entered_from: Option<HostFrame>) -> Self {
        let mut scene = Self::in_host(256);
        let frame =
            scene.enclave.call(&ENCLAVE_CALLS, Thread::USUAL.at(0x1_0000), &mut scene.view.memory);
        let entry = scene.enclave.start(Root);
        let suspended = entered_from.map(|entered_from| SuspendedThread {
            frame,
            entry,
            fs_base: None,
            entered_from,
        });
        scene.view.runtime = Some(Box::leak(Box::new(Answering(suspended))));
        scene.at = ThreadState {
            tcs: 0x9000,
            host_sp: IN_SECOND_FRAME.0,
            host_bp: 0,
            state: state as u64,
        };
        scene
    }

    fn sample(&self, call_graph: CallGraph, answers: &[Result<(), WhyUnconfirmed>]) -> Capture {
        let mut sampler = new_sampler(call_graph);
        self.sample_by(&mut sampler, answers);
        sampler.capture
    }

    fn sample_by(&self, sampler: &mut Sampler, answers: &[Result<(), WhyUnconfirmed>]) {
        let mut parking = Scripted { since_the_tick: true, answers: answers.to_vec() };
        self.sample_with(sampler, &mut parking);
        assert_eq!(parking.answers, [], "every answer is asked for");
    }

    fn sample_with(&self, sampler: &mut Sampler, parking: &mut Scripted) {
        let start = Addr(self.frame.known(Register::RSP).unwrap());
        let stack = CopiedMemory { start, bytes: &self.window };
        let sample = RawSample {
            event: None,
            with_poll: None,
            task: self.task,
            time: Time(0),
            in_kernel: self.in_kernel,
            ip: KERNEL_IP,
            kernel_chain: &[],
            user: Some(UserState::new(self.frame, stack)),
        };
        let process = Process::new(Some(&self.view), Some(&self.view.memory));
        sampler.capture.header.task = self.task;
        sampler.sample(&sample, self.at, &process, parking);
    }

    fn whole_chain(&self, exits: usize) -> Vec<Addr> {
        [self.enclave.bodies(&ENCLAVE_CALLS).repeat(exits), self.host.bodies(&HOST_CALLS)].concat()
    }
}

fn new_sampler(call_graph: CallGraph) -> Sampler {
    Sampler::new(call_graph, SamplingLimits::new(Duration::from_millis(1)).into())
}

fn addresses(capture: &Capture) -> Vec<Addr> {
    capture.frames.iter().map(|frame| frame.pc.addr()).collect()
}

#[test]
fn a_parked_thread_gives_each_nested_exit_and_then_the_host() {
    for exits in [1, 2] {
        let scene = Scene::after_aex(exits);
        let capture = scene.sample(AUTO, &[Ok(())]);
        assert_eq!(addresses(&capture), scene.whole_chain(exits as usize));
        assert!(capture.parts.iter().all(|part| part.end == PartEnd::Whole));
    }
}

#[test]
fn an_unconfirmed_read_keeps_only_the_host_frames() {
    let scene = Scene::after_aex(1);
    let capture = scene.sample(AUTO, &[Err(WhyUnconfirmed::SwitchedOut); 3]);
    assert_eq!(
        capture.header.boundary,
        Boundary::Unread(WhyUnread::Unconfirmed(WhyUnconfirmed::SwitchedOut))
    );
    assert_eq!(addresses(&capture), scene.whole_chain(0));
}

#[test]
fn hiding_an_enclave_keeps_the_kernels_frames_and_the_hosts() {
    let scene = Scene { in_kernel: true, ..Scene::after_aex(2) };
    let (mut capture, why) = (scene.sample(AUTO, &[Ok(())]), WhyUnread::State(StateError::Paging));
    capture.hide_enclave(why);
    assert_eq!(capture.header.boundary, Boundary::Unread(why));
    assert_eq!(addresses(&capture), [vec![KERNEL_IP], scene.whole_chain(0)].concat());
}

#[test]
fn an_enclave_that_is_gone_is_not_taken_for_a_production_one() {
    let mut scene = Scene::after_aex(1);
    scene.view.memory = FakeMemory::default();
    let boundary = |answers| scene.sample(AUTO, answers).header.boundary;
    assert_eq!(boundary(&[Ok(())]), Boundary::Unread(WhyUnread::State(StateError::Production)));
    let unconfirmed = Boundary::Unread(WhyUnread::Unconfirmed(WhyUnconfirmed::Migrated));
    assert_eq!(boundary(&[Err(WhyUnconfirmed::Migrated); 3]), unconfirmed);
}

#[test]
fn a_debug_enclave_that_is_destroyed_before_a_late_read_is_no_production_one() {
    let (mut scene, mut sampler) = (Scene::after_aex(1), new_sampler(AUTO));
    scene.sample_by(&mut sampler, &[Ok(())]);
    scene.view.memory = FakeMemory::default();
    let why = WhyUnconfirmed::SwitchedOut;
    scene.sample_by(&mut sampler, &[Err(why), Ok(())]);
    assert_eq!(sampler.capture.header.boundary, Boundary::Unread(WhyUnread::Unconfirmed(why)));

    let never_read = scene.sample(AUTO, &[Err(why), Ok(())]).header.boundary;
    assert_eq!(never_read, Boundary::Unread(WhyUnread::State(StateError::Production)));
}

#[test]
fn a_second_try_does_not_trust_the_old_copy_of_the_host_stack() {
    let mut scene = Scene::after_aex(1);
    scene.window.fill(0);
    let capture = scene.sample(AUTO, &[Err(WhyUnconfirmed::SwitchedOut), Ok(())]);
    assert_eq!(addresses(&capture), scene.whole_chain(1));
}

#[test]
fn kernel_time_is_not_put_on_a_later_exit() {
    let scene = Scene { in_kernel: true, ..Scene::after_aex(1) };
    assert_eq!(
        addresses(&scene.sample(AUTO, &[Ok(())])),
        [vec![KERNEL_IP], scene.whole_chain(1)].concat()
    );
    let capture = scene.sample(AUTO, &[Err(WhyUnconfirmed::SwitchedOut)]);
    assert_eq!(addresses(&capture), [vec![KERNEL_IP], scene.whole_chain(0)].concat());
}

#[test]
fn host_frames_past_the_kernels_copy_need_a_confirmation() {
    let scene = Scene::in_host(64);
    assert_eq!(addresses(&scene.sample(AUTO, &[Ok(())])), scene.whole_chain(0));
    let capture = scene.sample(AUTO, &[Err(WhyUnconfirmed::Migrated)]);
    assert_eq!(addresses(&capture), scene.whole_chain(0)[..2]);
    assert_eq!(capture.parts[0].end, PartEnd::Unconfirmed);
}

#[test]
fn host_frames_past_the_kernels_copy_are_dropped_if_its_top_has_changed() {
    let mut scene = Scene::in_host(64);
    scene.window[8] ^= 1;
    assert_eq!(scene.sample(AUTO, &[]).parts[0].end, PartEnd::Unconfirmed);
}

#[test]
fn a_system_call_may_change_only_the_frame_that_its_argument_points_to() {
    // The innermost frame has 48 bytes, of which the last 8 are its return address.
    let is_whole = |in_kernel, is_system_call, changed: usize| {
        let mut scene = Scene { in_kernel, ..Scene::in_host(64) };
        let sp = scene.frame.known(Register::RSP).unwrap();
        let rcx = if is_system_call { scene.frame.pc.addr().0 } else { 0 };
        scene.frame = scene.frame.with(Register::RCX, rcx).with(Register::RSI, sp + 16);
        let byte = scene.window[changed] ^ 1;
        scene.view.memory.put(Addr(sp + changed as u64), &[byte]);
        let mut parking = Scripted { since_the_tick: true, answers: vec![Ok(())] };
        let mut sampler = new_sampler(AUTO);
        scene.sample_with(&mut sampler, &mut parking);
        sampler.capture.parts.last().unwrap().end == PartEnd::Whole
    };
    let tolerated = Vec::from_iter((0..64).filter(|changed| is_whole(true, true, *changed)));
    assert_eq!(tolerated, Vec::from_iter(16..40));
    assert!(!is_whole(true, false, 16) && !is_whole(false, true, 16));
}

#[test]
fn a_tick_in_the_kernel_without_rules_reads_nothing_beyond_the_kernels_copy() {
    let copied_bytes = |in_kernel, answers| {
        let mut scene = Scene { in_kernel, ..Scene::in_host(64) };
        scene.view.code.clear();
        scene.sample(AUTO, answers).bytes.len()
    };
    assert!(copied_bytes(false, &[Ok(())]) > 64);
    assert_eq!(copied_bytes(true, &[]), 64);
}

#[test]
fn a_further_thread_without_rules_is_read_on_only_if_the_kernels_copy_is_full() {
    let copied_bytes = |window_len, answers| {
        let mut scene = Scene::in_host(64);
        let top = Addr(scene.frame.known(Register::RSP).unwrap());
        scene.view.memory.put(top, &[0; 16 << 10]);
        scene.view.code.clear();
        scene.window = vec![0; window_len];
        scene.task.tid = Tid(1);
        scene.sample(AUTO, answers).bytes.len()
    };
    assert_eq!(copied_bytes(64, &[]), 64);
    assert!(copied_bytes(8 << 10, &[Ok(())]) >= 16 << 10);
}

fn ocall_of(capture: &Capture) -> (Result<(), WhyUnread>, Splice, Option<usize>) {
    let Boundary::InOcall(Ocall { entry, splice }) = capture.header.boundary else { panic!() };
    (entry.map(drop), splice, capture.header.search.and_then(|search| search.result()))
}

#[test]
fn an_ocall_has_its_callers_frames_and_the_host_frame_that_entered() {
    let scene = Scene::in_ocall(State::Unknown, Some(HostFrame::Holding(IN_SECOND_FRAME)));
    let capture = scene.sample(AUTO, &[Ok(())]);
    let [host, enclave] = [scene.host.bodies(&HOST_CALLS), scene.enclave.bodies(&ENCLAVE_CALLS)];
    assert_eq!(addresses(&capture), [&host[..], &enclave].concat());
    assert_eq!(ocall_of(&capture), (Ok(()), Splice::Found, Some(1)));

    let capture = scene.sample(AUTO, &[Err(WhyUnconfirmed::Migrated)]);
    assert_eq!(addresses(&capture), host);
    assert_eq!(ocall_of(&capture).0, Err(WhyUnread::Unconfirmed(WhyUnconfirmed::Migrated)));
}

#[test]
fn an_entry_from_another_stack_or_another_frame_is_not_this_threads() {
    for frame in
        [HostFrame::Holding(Addr(0x7ffb_0000_0000)), HostFrame::WithFramePointer(IN_SECOND_FRAME)]
    {
        let capture = Scene::in_ocall(State::Unknown, Some(frame)).sample(AUTO, &[Ok(())]);
        assert_eq!(ocall_of(&capture), (Ok(()), Splice::Found, None));
    }
}

#[test]
fn a_thread_that_gets_away_from_a_production_enclave_leaves_nothing_unconfirmed() {
    let (scene, mut sampler) = (Scene::in_ocall(State::InOcall, None), new_sampler(AUTO));
    let (why, production) =
        (WhyUnconfirmed::Migrated, Err(WhyUnread::State(StateError::Production)));
    let entries = [Err(why), Ok(()), Err(why)].map(|answer| {
        scene.sample_by(&mut sampler, &[answer]);
        ocall_of(&sampler.capture).0
    });
    assert_eq!(entries, [Err(WhyUnread::Unconfirmed(why)), production, production]);

    // A debug enclave of the same process is not taken for one.
    Scene::after_aex(1).sample_by(&mut sampler, &[Err(why); 3]);
    assert_eq!(sampler.capture.header.boundary, Boundary::Unread(WhyUnread::Unconfirmed(why)));
}

#[test]
fn only_a_probe_can_tell_of_a_production_enclaves_ocall() {
    let unprobed = Scene::in_ocall(State::Unknown, None).sample(AUTO, &[]);
    assert_eq!(unprobed.header.boundary, Boundary::Outside);
    let probed = Scene::in_ocall(State::InOcall, None).sample(AUTO, &[Ok(())]);
    let production = Err(WhyUnread::State(StateError::Production));
    assert_eq!(ocall_of(&probed), (production, Splice::FoundOrRoot, Some(1)));
}

#[test]
fn a_stack_is_copied_up_to_the_first_unreadable_page() {
    let mut scene = Scene::after_aex(1);
    assert_eq!(scene.sample(CallGraph::Dwarf(64), &[Ok(())]).bytes.len(), 64);
    let for_perf = scene.sample(CallGraph::Dwarf(8192), &[Ok(())]);
    scene.view.code.pop();
    let until_the_rules_are_ready = scene.sample(AUTO, &[Ok(())]);
    for capture in [for_perf, until_the_rules_are_ready] {
        assert_eq!(
            capture.parts[0],
            StackPart { place: Place::Enclave, frames: 0, end: PartEnd::Copied }
        );
        assert_eq!(capture.bytes.len(), 3 * 48);
        assert_eq!(
            capture.copies[0].frame.known(Register::RBX),
            Some(Thread::USUAL.at(0x1_0000 - 64).0)
        );
    }
}
