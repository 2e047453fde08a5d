//! Made-up runs outside and inside an enclave, in which a sample is a millisecond.

use serde_json::{Value, json};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::Pid;
use sgxprof_core::place::Place;

use crate::diff::Diff;
use crate::diff::amounts::MergedStacks;
use crate::diff::c_library::UNNAMED;
use crate::diff::tests::{compared, job, named};
use crate::model::Profile;
use crate::perf_data::Producer;
use crate::schema::{Enclave, Totals};

/// Each line is a stack and its samples.
fn run(lines: &[&str], enclave: Option<Enclave>) -> Profile {
    let stacks = Vec::from_iter(lines.iter().map(|line| Vec::from_iter(line.split(' '))));
    let stacks = stacks.iter().map(|stack| {
        let (samples, names) = stack.split_last().unwrap();
        (names, samples.parse().unwrap())
    });
    let mut profile = job(&Vec::from_iter(stacks));
    profile.origin.has_stacks = true;
    profile.totals = Some(Totals { enclaves: Vec::from_iter(enclave), ..Totals::default() });
    profile
}

fn gramine(debug: bool, simulated: bool) -> Option<Enclave> {
    let (pid, runtime) = (Pid(7), Some("gramine".into()));
    Some(Enclave { pid, runtime, debug, simulated, ..Enclave::default() })
}

fn ordinary() -> Profile {
    let lines = [
        "main sum 400",
        "main walk 10",
        "main copy __memmove_avx_unaligned_erms@libc.so.6 100",
        "main copy malloc@libc.so.6 libc.so.6+0x90@libc.so.6 50",
        "main save __libc_write@libc.so.6 k:vfs_write 40",
    ];
    run(&lines, None)
}

fn in_gramine() -> Profile {
    let lines = [
        "e:main e:sum 520",
        "e:main e:walk 110",
        "e:main e:walk k:asm_exc_page_fault k:sgx_vma_fault 250",
        "e:main e:walk k:asm_exc_page_fault k:find_vma 50",
        "e:main e:sum k:asm_exc_page_fault k:do_anonymous_page 5",
        "e:main e:copy e:__memcpy_sse2_unaligned@libc.so.6 100",
        "e:main e:copy e:__GI___libc_malloc@libc.so.6 e:_int_malloc@libc.so.6 50",
        "e:main e:save e:write@libc.so.6 e:memcpy@libsysdb.so 70",
        "e:main e:save e:write@libc.so.6 e:[eexit] 200",
        "e:main e:save e:write@libc.so.6 sgx_ocall_write@loader k:vfs_write 40",
        "main@loader 30",
    ];
    run(&lines, gramine(true, false))
}

/// The extra milliseconds of each part, which must add up.
fn extras(outside: &Profile, inside: &Profile) -> Value {
    let [cost, reversed] = [compared(outside, inside), compared(inside, outside)]
        .map(|(mut json, _)| json["sgx_cost"].take());
    assert_eq!([&cost["parts"], &cost["total"]], [&reversed["parts"], &reversed["total"]]);
    let millis = |part: &Value| part["extra_nanos"].as_f64().map(|nanos| (nanos / 1e6) as i64);
    let parts = cost["parts"].as_object().unwrap();
    assert_eq!(Some(parts.values().filter_map(millis).sum()), millis(&cost["total"]));
    Value::from_iter(parts.iter().map(|(name, part)| (name.clone(), json!(millis(part)))))
}

#[test]
fn the_parts_add_up_in_either_order() {
    let expected = json!({"transitions": 200, "paging": 300, "code_that_pages": 100,
        "runtime": 100, "same_code": 120, "kernel": 5});
    assert_eq!(extras(&ordinary(), &in_gramine()), expected);
    let (_, text) = compared(&in_gramine(), &ordinary());
    assert!(
        text.contains("paging 0 300.0 ms +300.0 ms 36% walk") && text.contains("Old takes 2.38")
    );
    assert_eq!(compared(&in_gramine(), &in_gramine()).0["sgx_cost"], Value::Null);
}

#[test]
fn functions_are_paired_across_places_and_c_libraries_but_not_with_the_runtimes() {
    let (json, _) = compared(&ordinary(), &in_gramine());
    for (name, measure, expected) in [
        ("sum", "self", json!([4e8, 5.2e8, true])),
        ("main", "total", json!([6e8, 1.395e9, true])),
        ("memcpy", "self", json!([1e8, 1e8, true])),
        ("malloc", "self", json!([5e7, 5e7, true])),
        ("memcpy (libsysdb.so)", "self", json!([0.0, 7e7, false])),
        ("main (loader)", "self", json!([0.0, 3e7, false])),
        ("vfs_write", "self", json!([4e7, 4e7, false])),
    ] {
        let function = named(&json["events"]["cpu"]["functions"], name);
        let Value::Object(change) = &function[measure] else { panic!("{name}") };
        assert_eq!(json!([change["old"], change["new"], function["across_places"]]), expected);
    }
}

#[test]
fn a_stripped_c_librarys_copying_is_paired_with_a_named_ones() {
    let outside = run(&["main libc.so.6+0x90@libc.so.6 100"], None);
    let inside = run(&["e:main e:__memset_avx2@libc.so.6 100"], gramine(true, false));
    let (json, _) = compared(&outside, &inside);
    let function = named(&json["events"]["cpu"]["functions"], UNNAMED);
    assert_eq!(function["self"], json!({"old": 1e8, "new": 1e8, "verdict": "noise"}));
}

#[test]
fn code_without_a_name_is_paired_whichever_link_has_led_to_its_file() {
    let outside = run(&["main libz.so.1.3+0x90@libz.so.1.3 100"], None);
    let inside = run(&["e:main e:libz.so.1+0x90@libz.so.1 100"], gramine(true, false));
    let (json, _) = compared(&outside, &inside);
    let function = named(&json["events"]["cpu"]["functions"], "libz.so+0x90");
    assert_eq!(function["total"], json!({"old": 1e8, "new": 1e8, "verdict": "noise"}));
}

#[test]
fn stacks_of_perf_without_callers_get_a_remark() {
    for (line, has_remark) in [("sum 400", true), ("_start start main sum 400", false)] {
        let mut outside = run(&[line], None);
        outside.origin.producer = Producer::Perf;
        let (_, text) = compared(&outside, &in_gramine());
        assert_eq!(text.contains("--call-graph dwarf"), has_remark);
    }
}

#[test]
fn an_sdks_host_and_enclave_may_share_a_name_and_a_call_path_is_one_tower() {
    let outside = run(&["main serve hash 300", "main log 50"], None);
    let lines = [
        "main ecall e:enclave_entry e:serve e:hash 330",
        "main hash 20",
        "main log 50",
        "main sign 9",
    ];
    let inside = run(&lines, Some(Enclave { debug: true, ..Enclave::default() }));
    let diff = Diff::new([&outside, &inside], EventSet::CPU, None).unwrap();
    let MergedStacks { tree, sums, .. } = MergedStacks::new(&diff, Event::Cpu);
    let hashes = tree.nodes().filter(|node| tree.label(*node).text == "hash");
    let found = hashes.map(|node| (tree.label(node).place, sums[node].own.0.map(|it| it.value)));
    assert_eq!(Vec::from_iter(found), [(Place::Enclave, [3e8, 3.3e8]), (Place::Host, [0.0, 2e7])]);
    let parts = extras(&outside, &inside);
    assert_eq!([&parts["same_code"], &parts["host"]], [50, 9]);
}

#[test]
fn a_production_enclave_is_one_part_and_not_a_faster_program() {
    let lines =
        ["e:[enclave] 900", "e:[enclave] k:asm_exc_page_fault k:sgx_vma_fault 70", "e:[eexit] 30"];
    let expected = json!({"transitions": 30, "paging": 70, "runtime": null, "same_code": null,
        "unsplit": 340, "kernel": -40});
    assert_eq!(extras(&ordinary(), &run(&lines, gramine(false, false))), expected);
}

#[test]
fn a_simulated_enclave_can_be_either_side() {
    let lines = ["e:main e:sum 400", "e:main e:save e:write@libc.so.6 e:memcpy@libsysdb.so 70"];
    let direct = run(&lines, gramine(true, true));
    assert_eq!(extras(&ordinary(), &direct)["runtime"], 70);
    let parts = extras(&direct, &in_gramine());
    assert_eq!([&parts["runtime"], &parts["transitions"]], [30, 200]);
    let killed = Profile { totals: None, ..run(&lines, None) };
    assert_eq!(compared(&direct, &killed).0["sgx_cost"], Value::Null);
}

#[test]
fn a_run_whose_enclave_went_unseen_is_no_ordinary_run() {
    for unseen in [run(&["async_exit_pointer@loader 500"], None), run(&[], None)] {
        assert_eq!(compared(&unseen, &in_gramine()).0["sgx_cost"], Value::Null);
    }
}
