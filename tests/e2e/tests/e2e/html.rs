//! The pages of `report` and `diff`, in a headless Chromium and Firefox. Their figures are held against
//! perf's, and against those of `report` itself.

mod address;
mod comparison;
mod figures;
mod gramine;
mod large;
mod names;
pub mod page;
mod phone;
mod webdriver;
mod with_ocalls;

use std::process::Command;

use e2e::{CpuMode, Lab, Profile, Sample, counted};
use xtask::browser::{Browser, Scheme};
use xtask::process::Run;
use xtask::workloads::Workloads;

use self::page::Page;

/// The figure before the first `%`.
#[track_caller]
fn share(text: &str) -> f64 {
    let number = text.split_once('%').and_then(|it| it.0.rsplit([' ', '<']).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no share in {text:?}"))
}

/// The page shows one decimal.
#[track_caller]
fn expect_share(text: &str, percent: f64) {
    assert!((share(text) - percent).abs() < 0.051, "{text}, and not {percent}");
}

/// The samples in a range that the page gives as `… 0.5 s to 1.5 s`.
fn in_range(lab: &Lab, profile: &Profile, words: &str) -> Profile {
    // Its times count from the start of the recording, which is among the file's totals.
    let file = lab.read("perf.data");
    let start = file.rsplit_once(r#""started_nanos":"#).unwrap().1.split([',', '}']).next();
    let start = start.unwrap().parse::<f64>().unwrap() / 1e9;
    let words = Vec::from_iter(words.rsplit(' '));
    let [from, to] = [4, 1].map(|at| start + words[at].parse::<f64>().unwrap());
    profile.only(|it| (from..to).contains(&it.seconds))
}

fn top_function(page: &mut Page) -> String {
    page.text("#functions tbody tr:first-child .name")
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_demo_can_be_zoomed_searched_and_inverted() {
    let lab = Lab::new();
    // The picture is for the manual, so its paths must not be this checkout's.
    let paths = format!("-fdebug-prefix-map={}/=", machine::workspace_root().display());
    Workloads::Enclave.build_as(&lab.path("enclave.elf"), &[paths]).unwrap();
    lab.in_guest(counted(), "sgxprof record -e all -- enclave-host enclave.elf demo --seconds 3");
    let cpu = lab.profile("perf.data").event("cpu-clock").at_least(1000);
    lab.here("sgxprof report -o page.html");
    for browser in Browser::ALL {
        let mut page = Page::new(browser, Scheme::Light).with(&lab.path("page.html"));
        let light = colours_of_places(&mut page);
        zoom_search_and_invert(&mut page, &cpu);
        if browser == Browser::Chromium {
            page.hide_scroll_bars();
            page.resize(1200, 860);
            page.load(&lab.path("page.html"), "");
            page.find("sift_down");
            page.screenshot(&machine::target_dir().join("report.png"));
        }
        let mut page = Page::new(browser, Scheme::Dark).with(&lab.path("page.html"));
        assert_ne!(colours_of_places(&mut page), light);
    }
}

/// The graph's colours must be the legend's.
fn colours_of_places(page: &mut Page) -> [String; 2] {
    [("sift_down", "enclave"), ("host_thread", "host")].map(|(name, place)| {
        let frame = page.find(name);
        assert_eq!(page.colour_at(frame), page.legend_colour(place));
        page.legend_colour(place)
    })
}

fn zoom_search_and_invert(page: &mut Page, cpu: &Profile) {
    let sorting = page.find("sift_down");
    expect_share(&page.told("share"), cpu.percent(|it| it.has("sift_down")));
    assert_eq!(
        page.told("samples").replace(',', ""),
        cpu.count(|it| it.has("sift_down")).to_string()
    );
    assert_eq!([page.told("place"), page.told("image")], ["enclave", "enclave.elf"]);
    assert!(page.told("source").contains("demo.c:"), "{}", page.text("#tooltip"));

    // It has two callers.
    let cipher = cpu.percent(|it| it.has("chacha20_block"));
    expect_share(&page.search("CHACHA20_b"), cipher);
    assert_eq!(page.texts("#functions td.name"), ["chacha20_block"]);
    assert_eq!(page.colour_at(sorting), "pale");
    assert_eq!(page.search("no such function"), "no match");
    page.press("Escape");
    assert_eq!(page.text("#matched"), "");

    let caller = page.find("median_salary");
    for way_back in ["#back", "#reset"] {
        page.drag(caller, caller);
        assert_eq!(page.at_both_ends(caller), ["median_salary"; 2]);
        page.click(way_back);
        assert_ne!(page.at_both_ends(caller), ["median_salary"; 2]);
    }

    page.press("i");
    let first = page.in_row(1, 0.01);
    page.hover(first);
    // The cipher is about as heavy, but the graph shows its inlined functions apart.
    assert_eq!(page.text("#tooltip h3"), "sift_down");
    let row = page.texts("#functions td.name").iter().position(|name| name == "sift_down");
    assert_eq!(page.told("share"), page.texts("#functions .share:first-child")[row.unwrap()]);
    let callee = page.find("host_thread");
    assert!(callee[1] > first[1]);

    let inlined = (0..50).map(|step| f64::from(step) / 50.0).find_map(|across| {
        let point = page.in_row(1, across);
        page.hover(point);
        (page.text("#tooltip h3") == "mix").then_some(point)
    });
    let inlined = page.off_the_edge(inlined.unwrap());
    assert_eq!(page.told("place"), "enclave, inlined");
    assert_eq!(page.colour_at(inlined), "pale");
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn the_views_follow_the_range_and_the_event() {
    let lab = Lab::new();
    let script = r#"
        phases='for it in ocalls page_faults; do enclave-host "$ENCLAVE" $it --seconds 0.6; done'
        sgxprof record -F 999 -e all --summary summary.json -- bash -c "$phases"
    "#;
    lab.in_guest(counted(), script);
    let profile = lab.profile("perf.data");
    lab.here("sgxprof report -o page.html");
    for mut page in Page::in_each_browser(&lab.path("page.html")) {
        follow_the_range_and_the_event(&mut page, &lab, &profile);
    }
}

fn follow_the_range_and_the_event(page: &mut Page, lab: &Lab, profile: &Profile) {
    let cpu = profile.event("cpu-clock").at_least(800);
    let kernel = |page: &mut Page| page.text("#places li:has(.kernel)");
    // A tick now and then falls into the driver's fault handler, which counts as paging.
    let in_kernel = |it: &Sample| it.mode == CpuMode::Kernel && !it.has("sgx_vma_fault");
    let all_kernel = cpu.percent(in_kernel);
    expect_share(&kernel(page), all_kernel);
    assert!(page.text("#sections").contains("page fault"), "{}", page.text("#sections"));

    page.select(0.15, 0.4);
    page.find("host_ocall_work");
    assert_eq!(page.search("touch_pages"), "no match");
    page.select(0.9, 0.65);
    let selected = in_range(lab, profile, &page.text("#range")).event("cpu-clock").at_least(200);
    expect_share(&page.text("#matched"), selected.percent(|it| it.has("touch_pages")));
    expect_share(&kernel(page), selected.percent(in_kernel));
    let total = &page.texts("#functions .share")[1];
    expect_share(total, selected.percent(|it| it.has("touch_pages")));
    assert_eq!(page.search("host_ocall_work"), "no match");
    page.press("Escape");
    let fault = page.find("handle_mm_fault");
    assert_eq!(page.colour_at(fault), page.legend_colour("kernel"));
    page.click("#clear-range");
    expect_share(&kernel(page), all_kernel);

    page.click("#timeline");
    page.press("ArrowRight Shift+ArrowRight ArrowRight ArrowRight ArrowRight");
    assert_eq!(page.search("touch_pages"), "no match");
    page.click("#timeline");
    expect_share(&page.text("#matched"), cpu.percent(|it| it.has("touch_pages")));

    page.press("4");
    assert!(page.text("#events [aria-selected=true]").starts_with("aex"));
    let is_fault = |it: &Sample| it.has("[aex page fault]");
    expect_share(&page.search("[aex page fault]"), profile.event("aex").percent(is_fault));
    page.press("Escape");
    let marker = page.find("[aex page fault]");
    assert!(!page.told("count").is_empty() && !page.told("marker").is_empty());
    assert_eq!(page.colour_at(marker), "pale");

    // Calls need a known runtime.
    page.click("#events > :nth-child(2)");
    assert_eq!(page.text("#events [aria-selected=true]"), "ocall not measured");
    let reason = &lab.summary("summary.json").events["ocall"].not_measured[0];
    assert!(page.text("#event").contains(reason), "{}", page.text("#event"));
    assert_eq!(page.texts("#stacks"), [""; 0]);
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn a_name_stays_text_and_an_empty_recording_says_so() {
    const NAME: &str = "</script><b><!--\u{2028}\u{202e}\x07&amp;";
    const SHOWN: &str = r"</script><b><!--\u{2028}\u{202e}\u{7}&amp;";
    let lab = Lab::new();
    Command::new("objcopy")
        .args(["--strip-debug", "--redefine-sym", &format!("recursion_leaf={NAME}")])
        .args([Workloads::Enclave.build().unwrap(), lab.path("<b>.elf")])
        .run()
        .unwrap();
    let script = "
        sgxprof record -e cpu,aex -- enclave-host '<b>.elf' recursion --parameter 3 --seconds 0.3
        start app sleep 100
        sgxprof record -o empty.data -d 0.1 -p ${pid[app]} -e off-cpu,cpu
    ";
    lab.in_guest(counted(), script);
    lab.here("sgxprof report -o page.html; sgxprof report -i empty.data -o empty.html");
    for mut page in Page::in_each_browser(&lab.path("page.html")) {
        page.find(SHOWN);
        assert_eq!(page.told("image"), "<b>.elf");
        assert_eq!(top_function(&mut page), SHOWN);
        assert!(page.text("#sections").contains(SHOWN), "{}", page.text("#sections"));
        assert!(page.text("#command").contains("<b>.elf"));
        page.click("#functions .name button");
        assert!(share(&page.text("#matched")) > 50.0);
        assert_eq!(page.text("#lines h2"), format!("Hot lines of {SHOWN}"));
        assert_eq!(page.eval::<u32>("document.querySelectorAll('b:not(#events b)').length"), 0);

        page.load(&lab.path("empty.html"), "");
        page.press("1");
        assert!(page.text("#event").starts_with("No samples of cpu"), "{}", page.text("main"));
    }
}
