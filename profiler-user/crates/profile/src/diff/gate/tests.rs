//! The gate on made-up runs, in which a sample is a millisecond.

use std::time::Duration;

use serde_json::json;
use sgxprof_core::event::Group;
use sgxprof_os::terminal::Screen;

use super::*;
use crate::diff::tests::{calls, cpu, job};
use crate::model::{Profile, ThreadId};
use crate::report::section::Section;
use crate::schema::Totals;

/// A whole run, as in `main f 300, main g 200`.
fn run(text: &str) -> Profile {
    let stacks = Vec::from_iter(text.split(", ").map(|stack| Vec::from_iter(stack.split(' '))));
    let stacks = stacks.iter().map(|stack| {
        let (samples, names) = stack.split_last().unwrap();
        (names, samples.parse().unwrap())
    });
    Profile { totals: Some(Totals::default()), ..job(&Vec::from_iter(stacks)) }
}

fn gated<'a>(profiles: [&'a Profile; 2], limit: &str, events: &str) -> Diff<'a> {
    let events = events.parse().unwrap_or_default();
    Diff::new(profiles, events, None).unwrap().with_gate(limit.parse().ok())
}

/// The names of all that failed, where a total is `total`.
fn failures_of(profiles: [&Profile; 2], limit: &str, events: &str) -> String {
    let gate = gated(profiles, limit, events).gate.unwrap();
    assert_ne!(gate.outcome, Outcome::Undecided, "{}", gate.sentence());
    let failed = gate.checks.iter().filter(|check| check.failed);
    Vec::from_iter(failed.map(|it| it.name.as_deref().unwrap_or("total"))).join(" ")
}

fn failures(old: &str, new: &str, limit: &str) -> String {
    failures_of([&run(old), &run(new)], limit, "")
}

#[test]
fn a_limit_works_as_people_write_it() {
    for (text, percent) in [("5", 5.0), ("5%", 5.0), (" 2.5 % ", 2.5), ("0", 0.0), ("1e2", 100.0)] {
        assert_eq!(text.parse(), Ok(Limit(percent)));
    }
    for text in ["", "%", "-5", "nan", "inf", "5%%", "five", "2,5"] {
        assert!(text.parse::<Limit>().is_err(), "{text}");
    }
}

#[test]
fn growth_must_be_above_the_limit_and_beyond_noise() {
    let (old, new) = ("main f 4000, main g 4000", "main f 6000, main g 4000");
    let at = |limit| failures(old, new, limit);
    assert_eq!(["24", "26", "49", "51"].map(at), ["total f", "f", "f", ""]);
    assert_eq!(failures(new, old, "0"), "");
    assert_eq!(failures(old, "main f 4200, main g 4200", "0"), "");
}

#[test]
fn time_that_only_moved_is_no_growth() {
    let apart = "main f 500, main f g 1500, main h 2000";
    for (how, other) in [
        ("renamed", "main f 500, main f renamed 1500, main h 2000"),
        ("its caller renamed", "main renamed 500, main renamed g 1500, main h 2000"),
        ("inlined", "main f 2000, main h 2000"),
        ("inlined at one site", "main f 1900, main f g 100, main h 2000"),
        ("called from elsewhere", "main f 500, main h g 1500, main h 2000"),
        ("stripped", "main f 500, main f app+0x40 1500, main h 2000"),
        ("unread", "main f 250, main f g 750, main h 1000, main [enclave] 2000"),
    ] {
        assert_eq!([failures(apart, other, "0"), failures(other, apart, "0")], ["", ""], "{how}");
    }
}

#[test]
fn a_function_fails_though_another_makes_up_for_it() {
    assert_eq!(failures("main f 1000, main g 3000", "main f 2000, main g 2000", "10"), "f");
}

#[test]
fn a_new_or_tiny_function_is_measured_against_a_twentieth_of_the_run() {
    let old = "main f 10000, main tiny 10";
    let (new, grown) = (format!("{old}, main fresh 300"), "main f 10000, main tiny 310");
    assert_eq!(["55", "65"].map(|limit| failures(old, &new, limit)), ["main", ""]);
    assert_eq!(["55", "65"].map(|limit| failures(old, grown, limit)), ["tiny", ""]);
    assert_eq!(failures(old, "main f 10000, main tiny 105", "0"), "");
    let sentence = gated([&run(old), &run(&new)], "5", "").gate.unwrap().sentence();
    assert!(sentence.contains("main (grew, mostly in its new callee fresh)"), "{sentence}");
    assert_eq!(failures("f 10000", "f 10000, fresh 300", "5"), "fresh");
}

#[test]
fn growth_that_is_spread_over_callees_is_found_in_their_caller() {
    let with = |each: u32| {
        let callees = (0..50).map(|n| format!(", main parse f{n} {each}"));
        format!("main other 9000{}", String::from_iter(callees))
    };
    assert_eq!(failures(&with(20), &with(30), "10"), "parse");
}

#[test]
fn the_kernels_work_is_its_callers_but_the_machines_is_nobodys() {
    let old = "main f 1000, main g k:vfs_read 100";
    assert_eq!(failures(old, "main f 1000, main g k:vfs_read 900", "10"), "total g");
    let clearing =
        |samples| failures(old, &format!("{old}, main f k:clear_page_erms {samples}"), "5");
    assert_eq!([600, 2000].map(clearing), ["", "total"]);
}

#[test]
fn every_format_says_what_failed() {
    let [old, new] = [1000, 2000].map(|samples| run(&format!("main f|<b> {samples}, main g 500")));
    let diff = gated([&old, &new], "10%", "");
    let json = serde_json::to_value(diff.json(Some(0))).unwrap();
    let (gate, check) = (&json["gate"], &json["gate"]["checks"][1]);
    assert_eq!([&gate["outcome"], &gate["limit_percent"]], [&json!("failed"), &json!(10.0)]);
    let found = json!([check["kind"], check["name"], check["old"], check["new"], check["failed"]]);
    assert_eq!(found, json!(["function", "f|<b>", 1e9, 2e9, true]));
    let (table, markdown) =
        (Section::text(&diff.sections(None), Screen::PLAIN), diff.markdown(None));
    assert!(table.lines().any(|line| line.contains("FAILED") && line.ends_with("f|<b>")));
    assert!(markdown.lines().any(|it| it.starts_with("| FAILED") && it.ends_with(r"`f\|<b>` |")));
    assert!(markdown.find("### Events") < markdown.find("<details>"));
    assert!(diff.headlines()[0].ends_with("cpu time (+67%); cpu time of f|<b> (+100%)."));
}

#[test]
fn nothing_to_compare_is_no_pass() {
    let (good, mut lossy, mut unmeasured) = (run("f 500"), run("f 500"), run("f 500"));
    lossy.totals.as_mut().unwrap().lost_nanos = Some(200_000_000);
    unmeasured.events.get_mut(&Event::Cpu).unwrap().is_unmeasured = true;
    let (shares, few) = (Profile { duration: None, ..cpu(&[(&["f"], 500)]) }, run("f 3"));
    let only_calls = Profile::example(Event::Ocall, &[(&["f"], 500)]);
    for (old, new, events, cause) in [
        (&good, &job(&[]), "", "new has no sample"),
        (&job(&[]), &good, "", "old has no sample"),
        (&good, &unmeasured, "", "not measured in new"),
        (&good, &shares, "", "only shares"),
        (&few, &few, "", "too little"),
        (&good, &lossy, "", "miss much"),
        (&good, &only_calls, "", "cpu: it was not recorded in new"),
        (&good, &good, "cpu,ocall", "ocall: it was not recorded in old"),
    ] {
        let gate = gated([old, new], "5", events).gate.unwrap();
        assert_eq!(gate.outcome, Outcome::Undecided, "{cause}");
        assert!(gate.sentence().contains(cause), "{}", gate.sentence());
    }
    let with_more = run("f 500").with(Event::Ocall, &[(&["f"], 5)]);
    let gate = gated([&good, &with_more], "5", "").gate.unwrap();
    assert_eq!(gate.outcome, Outcome::Passed);
    assert_eq!(gate.caveats(), ["ocall is not judged: it was not recorded in old."]);
}

#[test]
fn a_pass_that_may_hide_something_says_so() {
    let caveats = |old, new| gated([&old, &new], "2", "").gate.unwrap().caveats().concat();
    assert_eq!(caveats(run("f 500"), run("f 505")), "");
    assert!(caveats(run("f 500"), run("f 530")).contains("(+6%) is above the limit"));
    assert!(caveats(run("f 500"), run("f 40")).contains("did all its work"));
    assert!(caveats(cpu(&[(&["f"], 900)]), run("f 900")).contains("per second"));
}

#[test]
fn a_program_that_hardly_runs_is_judged_by_its_waits_if_it_has_any() {
    let outcome = |sleeps, events| {
        let waits = with_rows(Event::OffCpu, 1000, &[("nanosleep", sleeps, 10_000)]);
        let profile = waits.with(Event::Cpu, &[(&["f"], 3)]);
        gated([&profile; 2], "5", events).gate.unwrap().outcome
    };
    assert_eq!(outcome(100, ""), Outcome::Passed);
    assert_eq!([outcome(0, ""), outcome(100, "cpu,off-cpu")], [Outcome::Undecided; 2]);
}

/// A whole run with exact rows, each a name, a count and the microseconds of one.
fn with_rows(event: Event, millis: u64, rows: &[(&str, u64, u64)]) -> Profile {
    let all = Vec::from_iter(rows.iter().map(|row| (row.0, row.1, row.2 * 1000, None)));
    let mut profile = calls(&all);
    let mut recorded = profile.events.remove(&Event::Ocall).unwrap();
    for row in recorded.rows.iter_mut().filter(|_| event == Event::OffCpu) {
        row.kind = if row.name == "host code" { Group::Runnable } else { Group::Sleeping };
    }
    recorded.by_thread.extend([0, 1].map(|id| (ThreadId(id), Default::default())));
    profile.events = [(event, recorded)].into();
    Profile { is_whole_run: true, duration: Some(Duration::from_millis(millis)), ..profile }
}

#[test]
fn calls_are_judged_by_their_count_unless_timing_decides_it() {
    let with = |read, write, futex| {
        with_rows(
            Event::Ocall,
            1000,
            &[("read", read, 1), ("write", write, 1), ("futex", futex, 1)],
        )
    };
    let old = with(90_000, 5_000, 5_000);
    let found = |new| failures_of([&old, &new], "5", "");
    assert_eq!(found(with(100_000, 5_000, 5_000)), "total read");
    assert_eq!(found(with(90_000, 7_000, 5_000)), "write");
    assert_eq!(found(with(50_000, 45_000, 5_000)), "");
    assert_eq!(found(with(90_000, 5_000, 9_000)), "");
    assert_eq!(found(with(90_000, 5_000, 50_000)), "total");
}

#[test]
fn waiting_fails_only_if_the_run_took_longer_and_the_load_does_not_explain_it() {
    let found = |old: &[_], millis, new: &[_]| {
        let [old, new] =
            [(1000, old), (millis, new)].map(|it| with_rows(Event::OffCpu, it.0, it.1));
        failures_of([&old, &new], "10", "")
    };
    let (naps, syncs) = ([("nanosleep", 100, 5000)], [("fsync", 100, 2000)]);
    assert_eq!(found(&naps, 1500, &[("nanosleep", 100, 10_000)]), "total");
    assert_eq!(found(&naps, 1000, &[("nanosleep", 100, 10_000)]), "");
    assert_eq!(found(&syncs, 1400, &[("fsync", 100, 6000)]), "");
    assert_eq!(found(&syncs, 2800, &[("fsync", 100, 20_000)]), "total");
    assert_eq!(found(&syncs, 9000, &[("fsync", 100, 80_000), ("host code", 100, 79_000)]), "");
    assert_eq!(found(&syncs, 9000, &[("fsync", 100, 2000), ("futex", 1, 8_000_000)]), "");
}

/// A run of about a second in 40 functions, of which the third takes `factor` times as long as usual.
/// The machine's speed varies by 2.5%, that of each function by 3% more, and one run in ten has a
/// burst in the kernel.
fn simulated(random: &mut fastrand::Rng, factor: f64) -> Profile {
    let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
    let speed = 1.0 + 0.025 * normal();
    let times = Vec::from_iter((1..=40).map(|rank| {
        let usual = if rank == 3 { 230.0 * factor } else { 230.0 } / f64::from(rank);
        usual * speed * (1.0 + 0.03 * normal())
    }));
    let (all, mut samples) = (times.iter().sum::<f64>(), [0; 40]);
    for _ in 0..all as usize {
        let mut left = random.f64() * all;
        let is_hit = |time: &f64| {
            left -= time;
            left < 0.0
        };
        samples[times.iter().position(is_hit).unwrap_or(0)] += 1;
    }
    let burst = if random.u8(..10) == 0 { random.u32(1..400) } else { 1 };
    let stacks = samples.iter().enumerate().filter(|(_, samples)| **samples > 0);
    let stacks = stacks.map(|(at, samples)| format!(", main part{} f{at} {samples}", at % 5));
    run(&format!("main k:post_alloc_hook {burst}{}", String::from_iter(stacks)))
}

#[test]
fn unchanged_runs_pass_and_a_known_regression_fails() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut failed_of_100 = |factor| {
        let mut pair = || [1.0, factor].map(|factor| simulated(&mut random, factor));
        (0..100).filter(|_| !failures_of(pair().each_ref(), "0", "").is_empty()).count()
    };
    // The function has 8% of the run.
    let [unchanged, doubled, tripled] = [1.0, 2.0, 3.0].map(&mut failed_of_100);
    println!("of 100 pairs, {unchanged} unchanged, {doubled} doubled and {tripled} tripled failed");
    assert!(unchanged <= 1 && doubled >= 50 && tripled == 100);
}
