use serde_json::json;
use sgxprof_core::event::Event;
use sgxprof_core::ids::Time;
use sgxprof_core::units::Pids;

use super::*;
use crate::model::example::PERIOD;
use crate::model::{Filter, Profile};
use crate::schema::Totals;

const SCRIPT: &str = "main@bash";
const LAUNCH: &str = "main@loader load_enclave.constprop.0@loader get_topology_info@loader";
const BUILD: &str =
    "main@loader load_enclave.constprop.0@loader add_pages_to_enclave@loader k:ioctl";
const MANIFEST: &str = "e:pal_linux_main@libpal.so e:toml_parse@libpal.so";
const HELPER: &str = "e:pal_start_thread@libpal.so";
const LINK: &str = "e:_start@ld-linux-x86-64.so.2 e:mmap@libc.so.6";
const HASH: &str = "e:_start@ld-linux-x86-64.so.2 e:load_trusted_file@libsysdb.so";
const CONSTRUCT: &str = "e:_start e:__libc_start_main@libc.so.6 e:set_up";
const MAIN: &str = "e:_start e:__libc_start_main@libc.so.6 e:__libc_start_call_main@libc.so.6 \
                    e:app+0x10 e:load_trusted_file@libsysdb.so";
const KEYS: &str = "e:pal_linux_main@libpal.so e:init_child_process@libpal.so";
const RECEIVE: &str = "e:libos_init@libsysdb.so e:receive_checkpoint_and_restore@libsysdb.so";
const SPAWN: &str = "sgx_create_process@loader";
const SEND: &str =
    "e:main e:create_process_and_send_checkpoint@libsysdb.so e:write_exact@libsysdb.so";

/// The recording begins at 100 ms, and so do the samples, which follow each other by the period.
fn track(totals: serde_json::Value, filter: &Filter, samples: &[(u32, &str)]) -> Phases {
    let mut totals: Totals = serde_json::from_value(totals).unwrap();
    totals.started_nanos = 100 * PERIOD;
    let mut tracker = PhaseTracker::new(Some(&totals), filter);
    let mut profile = Profile::default();
    for (index, (pid, stack)) in (101..).zip(samples) {
        profile.events.clear();
        profile = profile.with(Event::Cpu, &[(&Vec::from_iter(stack.split_whitespace()), 1)]);
        let cell = profile.events[&Event::Cpu].cells[0];
        tracker.add(Pid(*pid), Time(index * PERIOD), cell.stack, cell.weight, &profile.stacks);
    }
    tracker.finish()
}

fn gramine(debug: bool, processes: serde_json::Value) -> serde_json::Value {
    let enclave = |pid| json!({"pid": pid, "runtime": "gramine", "debug": debug});
    json!({"enclaves": [enclave(7), enclave(8)], "processes": processes})
}

fn launched(debug: bool) -> serde_json::Value {
    gramine(debug, json!([{"pid": 7, "executed_nanos": 101 * PERIOD + 1}]))
}

fn of_one(totals: serde_json::Value, stacks: &[&str]) -> Phases {
    track(totals, &Filter::default(), &Vec::from_iter(stacks.iter().map(|stack| (7, *stack))))
}

fn samples(weights: &PhaseWeights) -> Vec<(Phase, u64)> {
    weights.iter().map(|(phase, weight)| (*phase, weight.samples)).collect()
}

#[test]
fn a_start_goes_from_the_exec_to_the_last_phase_before_main() {
    let stacks =
        [SCRIPT, LAUNCH, BUILD, BUILD, MANIFEST, HELPER, HASH, LINK, CONSTRUCT, HELPER, MAIN, HASH];
    let phases = of_one(launched(true), &stacks);
    let [start] = &phases.starts[..] else { panic!("{phases:?}") };
    use Phase::*;
    let expected =
        [(Launching, 1), (Manifest, 1), (Building, 2), (Hashing, 1), (Loading, 2), (Other, 1)];
    assert_eq!(samples(&start.phases), expected);
    assert_eq!((start.until, start.elapsed), (Until::Main, Duration::from_nanos(8 * PERIOD - 1)));
}

#[test]
fn a_process_whose_beginning_is_not_in_the_report_has_no_start() {
    let stacks = [(7, BUILD), (7, BUILD), (7, HASH), (7, MAIN)];
    let born = |at: u64| gramine(true, json!([{"pid": 7, "born_nanos": at * PERIOD}]));
    let starts = |totals, filter: Filter| track(totals, &filter, &stacks).starts.len();
    assert_eq!(starts(born(100), Filter::default()), 1);
    assert_eq!(starts(born(99), Filter::default()), 0);
    assert_eq!(starts(gramine(true, json!([])), Filter::default()), 0);
    assert_eq!(starts(born(100), Filter { time: "1ms,".parse().ok(), ..Filter::default() }), 0);
    assert_eq!(starts(born(100), Filter { comm: vec!["app".into()], ..Filter::default() }), 0);
}

#[test]
fn a_start_says_how_far_it_was_followed() {
    let until = |totals, stacks: &[&str]| {
        let start = of_one(totals, &[&[SCRIPT], stacks].concat()).starts.remove(0);
        (start.until, start.phases.values().map(|weight| weight.samples).sum::<u64>())
    };
    assert_eq!(until(launched(false), &[BUILD, "e:[enclave]", BUILD]), (Until::Built, 1));
    assert_eq!(until(launched(true), &[BUILD, "e:[enclave]", HASH, MAIN]), (Until::Main, 3));
    // A cut stack may be a constructor's, and a program may have a parser of its own.
    let unclear = [BUILD, "[cut] e:toml_parse", "[cut] e:load_trusted_file@libsysdb.so"];
    assert_eq!(until(launched(true), &unclear), (Until::LastSample, 1));
    assert_eq!(until(launched(true), &[BUILD, "e:runtime.main"]), (Until::Main, 1));

    let mut other = launched(true);
    other["enclaves"][0]["runtime"] = json!("intel-sgx-sdk");
    let create = "main sgx_create_enclave";
    let stacks = ["main", create, "main sgx_create_enclave e:init", "main e:work", create];
    assert_eq!(until(other.clone(), &stacks), (Until::Built, 3));
    assert_eq!(until(other, &["main k:sgx_ioc_enclave_add_pages", "e:work"]), (Until::Built, 1));
}

#[test]
fn forks_are_counted_and_divided_between_parent_and_child() {
    let child = |pid, at: u64| json!({"pid": pid, "parent": 7, "born_nanos": at * PERIOD, "executed_nanos": (at + 2) * PERIOD});
    // The launcher's script has forked the first, and the last has ended without a sample.
    let parent = json!({"pid": 7, "executed_nanos": 50 * PERIOD});
    let totals = gramine(true, json!([child(6, 40), parent, child(8, 100), child(9, 110)]));
    let stacks = [
        (8, SPAWN),
        (8, BUILD),
        (8, KEYS),
        (7, SEND),
        (8, RECEIVE),
        (7, SEND),
        (8, MAIN),
        (8, HASH),
        (8, "k:do_group_exit"),
        (7, "k:do_group_exit"),
    ];
    let phases = track(totals.clone(), &Filter::default(), &stacks);
    use Phase::*;
    assert_eq!((phases.forks, phases.starts.len(), phases.of_forks().samples), (Some(2), 0, 7));
    assert_eq!(samples(&phases.in_parents), [(Connecting, 1), (Sending, 2)]);
    let [child] = &phases.children[..] else { panic!("{phases:?}") };
    assert_eq!(
        samples(&child.phases),
        [(Building, 1), (Connecting, 1), (Receiving, 1), (Ending, 1)]
    );
    assert_eq!(child.elapsed, Duration::from_nanos(5 * PERIOD));

    let of_parent = Filter { pid: vec![Pids(vec![Pid(7)])], ..Filter::default() };
    assert_eq!(track(totals, &of_parent, &[(7, SEND)]).forks, None);
}
