//! Files that are built byte by byte. The end-to-end tests compare real ones with `perf report`.

use std::collections::BTreeMap;
use std::fs;

use itertools::Itertools;
use perf_event_open_sys::bindings as sys;
use serde_json::{Value, json};
use sgxprof_core::addr::{ElfAddr, FileOffset};
use sgxprof_core::event::Event;
use sgxprof_core::image::{BuildId, Extent, stub};

use crate::model::{EventProfile, Profile, ReadOptions, Split};
use crate::perf_data::stock::example::*;
use crate::report::section::Section;
use crate::report::{Order, Overview, TableOptions};

fn read_with(bytes: &[u8], images: &[(&str, &[u8])]) -> anyhow::Result<Profile> {
    let (file, folder) = (tempfile::NamedTempFile::new()?, tempfile::tempdir()?);
    fs::write(&file, bytes)?;
    images.iter().try_for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes))?;
    let options = ReadOptions { image: vec![folder.path().into()], ..ReadOptions::default() };
    Profile::read(file.path(), &options, Split { by_thread: true, by_time: true })
}

fn read(bytes: &[u8]) -> Profile {
    read_with(bytes, &[]).unwrap()
}

/// The value of each stack, which reads `thread: place image function < ...` from the leaf on.
fn stacks(profile: &Profile, event: &EventProfile) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for cell in &event.cells {
        let functions = profile.stacks.calls(cell.stack).map(|id| &profile.stacks[id]);
        let mut frames =
            functions.map(|it| format!("{} {} {}", it.place.name(), it.image, it.name));
        let thread = &profile.threads[cell.thread.0 as usize].name;
        *sums.entry(format!("{thread}: {}", frames.join(" < "))).or_default() += cell.weight.value;
    }
    sums
}

fn report(profile: &Profile) -> (Value, String) {
    let options = TableOptions::new(Order::Own, None);
    let overview = Overview::new(profile, Event::Cpu, &[], options).unwrap();
    let text = Section::text(&overview.all_sections(), sgxprof_os::terminal::Screen::PLAIN);
    (serde_json::to_value(&overview).unwrap(), text)
}

/// An image whose functions have 16 bytes each from `address` on, which is at offset 0x1000.
fn image(id: &[u8], address: u64, names: &[&str]) -> Vec<u8> {
    let starts = (address..).step_by(16).map(ElfAddr);
    let functions = names.iter().zip(starts).map(|(name, at)| (name.as_bytes(), at, 16));
    let code = Extent { offset: FileOffset(0x1000), address: ElfAddr(address), len: 0x1000 };
    stub::names_only(&BuildId::new(id), code, &functions.collect_vec())
}

fn for_arm64(mut image: Vec<u8>) -> Vec<u8> {
    image[18] = goblin::elf::header::EM_AARCH64 as u8;
    image
}

#[test]
fn each_form_is_sorted_by_time_and_children_inherit() {
    for form in FORMS {
        let profile = read(&varied().bytes(form));
        let of_child = |n| (format!("job{n}: host {n} [unknown] < host {n} [unknown]"), 1000);
        let expected = BTreeMap::from_iter((0..20).map(of_child));
        assert_eq!(stacks(&profile, &profile.events[&Event::Cpu]), expected, "{form:?}");
        let in_module =
            |n| (format!("job{n}: kernel [kvm_intel] [unknown] < kernel [kernel] [unknown]"), 3);
        assert_eq!(stacks(&profile, &profile.other_events[0]), (0..20).map(in_module).collect());
        assert_eq!(profile.totals.unwrap().lost["perf_lost"], 5);
        assert!(profile.notes[0].contains("trace of the processor"), "{:?}", profile.notes);
    }
}

#[test]
fn cycles_are_no_time_and_nothing_is_said_of_enclaves() {
    let mut profile = read(&varied().bytes(Form::File));
    let (json, text) = report(&profile);
    assert!(json["time"].as_object().unwrap().values().all(Value::is_null), "{}", json["time"]);
    let total = json!({"samples": 20, "value": 20_000});
    assert_eq!(json["events"]["cycles:P"]["places"], json!([{"place": "host", "total": total}]));
    assert_eq!(json["events"]["cycles:P"]["unit"], "count");
    assert_eq!(json["events"]["page-faults"]["total"]["value"], 60);
    assert!(json["events"]["cpu"].is_null() && json["recording"]["producer"] == "perf");
    assert!(text.contains("cycles:P, by place") && !text.contains("µs"), "{text}");

    assert!(profile.choose_event("page-faults") && !profile.choose_event("cpu"));
    assert_eq!(profile.events[&Event::Cpu].total.value, 60);
    assert!(profile.choose_event("cycles"));
    assert_eq!(profile.event_name(Event::Cpu), "cycles:P");
}

#[test]
fn guests_are_places_of_their_own_and_never_get_the_hosts_names() {
    const TEXT: u64 = 0xffff_ffff_8100_0000;
    let mut file = Example::new(&[CLOCK]);
    file.name(1, 7, "qemu");
    file.map(1, (USER, 7), [0x40_0000, 0x1000], "/qemu");
    file.map(1, (KERNEL, u32::MAX), [TEXT; 2], "[kernel.kallsyms]_text");
    file.map(1, (GUEST_KERNEL, 8), [TEXT; 2], "[guest.kernel.kallsyms.8]_text");
    file.build_id(USER, "/qemu", b"the qemu");
    file.build_id(KERNEL, "[kernel.kallsyms]", b"the host");
    file.build_id(GUEST_KERNEL, "[guest.kernel.kallsyms.8]", b"a guest!");
    for (task, period, at) in [
        ((USER, 7), 1, 0x40_0001),
        ((KERNEL, 7), 2, TEXT + 17),
        ((GUEST_USER, 7), 4, 0x40_0001),
        ((GUEST_KERNEL, 7), 8, TEXT + 17),
        ((GUEST_KERNEL, 8), 16, TEXT + 17),
    ] {
        file.sample(2 + period, task, 0, &[period], &[at]);
    }
    // Both kernels were linked for other addresses than they ran at.
    let images = [
        ("qemu", &image(b"the qemu", 0x1000, &["main"])[..]),
        ("host", &image(b"the host", TEXT - 0x20_0000, &["_text", "vcpu_run"])),
        ("guest", &image(b"a guest!", TEXT + 0x20_0000, &["_text", "idle"])),
    ];
    let profile = read_with(&file.bytes(Form::File), &images).unwrap();
    let expected = [
        ("qemu: host qemu main", 1),
        ("qemu: kernel [kernel] vcpu_run", 2),
        ("qemu: guest user  [unknown]", 4),
        ("qemu: guest kernel  [unknown]", 8),
        (": guest kernel [guest kernel] idle", 16),
    ];
    let expected = BTreeMap::from(expected.map(|(stack, value)| (stack.into(), value)));
    assert_eq!(stacks(&profile, &profile.events[&Event::Cpu]), expected);
    let time = &report(&profile).0["time"];
    let parts = ["cpu", "host", "kernel", "guest_user", "guest_kernel", "enclave", "paging"];
    let parts = parts.map(|part| time[format!("{part}_nanos")].as_u64());
    assert_eq!(parts, [Some(31), Some(1), Some(2), Some(4), Some(24), None, None]);
    crate::export::write_every_format(&profile);
}

#[test]
fn a_chain_from_arm64_is_named_only_by_the_recorded_build() {
    const TEXT: u64 = 0xffff_8000_8001_0000;
    let mut file = Example::new(&[CYCLES]);
    file.arch = "aarch64";
    file.name(1, 7, "app");
    // With pages of 64 KiB, the mapping begins before the code.
    file.map(1, (USER, 7), [0xaaaa_0000_0000, 0], "/app");
    file.map(1, (KERNEL, u32::MAX), [TEXT; 2], "[kernel.kallsyms]_stext");
    file.build_id(USER, "/app", b"first id");
    file.build_id(KERNEL, "[kernel.kallsyms]", b"a kernel");
    // The call is the last instruction of `main`, so it returns to the start of the next function.
    let user = [sys::PERF_CONTEXT_USER, 0xaaaa_0000_1010, 0xaaaa_0000_1010, 0];
    file.sample(
        2,
        (KERNEL, 7),
        0,
        &[9],
        &[&[sys::PERF_CONTEXT_KERNEL, TEXT + 16][..], &user].concat(),
    );
    file.sample(3, (USER, 7), 0, &[1], &[0xaaaa_0000_1020]);
    let kernel = for_arm64(image(b"a kernel", TEXT, &["_stext", "el0_svc"]));
    let named = |id| {
        let app = for_arm64(image(id, 0x1000, &["main", "write", "$x"]));
        let profile =
            read_with(&file.bytes(Form::File), &[("app", &app), ("vmlinux", &kernel)]).unwrap();
        (stacks(&profile, &profile.events[&Event::Cpu]).into_keys().collect_vec(), profile.notes)
    };
    let whole = "app: kernel [kernel] el0_svc < host app write < host app main";
    assert_eq!(named(b"first id"), (vec!["app: host app [unknown]".into(), whole.into()], vec![]));
    let (stacks, notes) = named(b"other id");
    assert_eq!(stacks[1], whole.replace("write", "[unknown]").replace("main", "[unknown]"));
    assert!(notes[0].starts_with("The frames in app are [unknown]"), "{notes:?}");
}

#[test]
fn a_groups_leader_samples_for_all_and_a_foreign_id_counts_for_none() {
    let mut file = Example::new(&[CYCLES, FAULTS]);
    file.is_group = true;
    for (time, event, counts) in [(1, 0, [7, 100, 0]), (2, 0, [7, 250, 4]), (3, 5, [7, 900, 9])] {
        file.sample(time, (USER, 7), event, &counts, &[0x1000]);
    }
    let profile = read(&file.bytes(Form::Pipe));
    let totals = profile.sampled_events().map(|event| (event.total.samples, event.total.value));
    assert_eq!(totals.collect_vec(), [(2, 250), (1, 4)]);
    assert_eq!(profile.notes, ["Left out as damaged: 1 sample."]);
}

#[test]
fn a_cut_or_killed_file_gives_what_it_has_and_says_so() {
    let samples = |profile: &Profile| profile.events[&Event::Cpu].total.samples;
    for form in FORMS {
        let whole = varied().bytes(form);
        let profile = read(&whole[..whole.len() / 2 + 1]);
        assert!((5..15).contains(&samples(&profile)) && profile.totals.is_none(), "{form:?}");
        assert!(profile.notes[0].contains("cut short"), "{form:?}: {:?}", profile.notes);
    }
    let mut killed = varied().bytes(Form::File);
    let field = |at: usize| u64::from_le_bytes(*killed[at..].first_chunk().unwrap()) as usize;
    killed.truncate(field(40) + field(48));
    assert!(read(&killed).notes[0].contains("end is cut"));
    killed[48..56].fill(0);
    let profile = read(&killed);
    assert!(samples(&profile) == 20 && profile.notes[0].contains("was killed"));
    assert_eq!(profile.event_name(Event::Cpu), "cycles");
}

#[test]
fn what_cannot_be_read_says_why() {
    let file = varied().bytes(Form::File);
    for (bytes, why) in [
        (&[b"2ELIFREP", &file[8..]].concat()[..], "big-endian"),
        (&[b"PERFFILE", &file[8..]].concat(), "before 2012"),
        (&file[..200], "cut short"),
        (&varied().bytes(Form::Pipe)[..60], "before its first event"),
    ] {
        let error = format!("{:#}", read_with(bytes, &[]).unwrap_err());
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_damaged_file_gives_a_profile_or_an_error() {
    let mut random = fastrand::Rng::with_seed(14);
    for form in FORMS {
        let whole = varied().bytes(form);
        let accepted = (0..100).filter(|_| {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..12) {
                bytes[random.usize(..whole.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            bytes.truncate(random.usize(..4 * whole.len()));
            let Ok(profile) = read_with(&bytes, &[]) else { return false };
            crate::export::write_every_format(&profile);
            crate::diff::write_every_format([&profile; 2]);
            true
        });
        assert!(accepted.count() > 50, "{form:?}");
    }
}
