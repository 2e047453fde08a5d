//! Makes recordings with OCALLs, long waits, threads, enclaves, labels and long names in one boot, and
//! takes each browser through all that needs them.

use e2e::{Lab, counted};
use xtask::browser::{Browser, Scheme};
use xtask::workloads::Workloads;

use super::page::Page;
use super::{address, comparison, figures, names, phone};

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn every_view_of_a_recording_with_ocalls_works_in_both_browsers() {
    let app = e2e::fortanix_app();
    let lab = Lab::new().with("RUNNER", app.runner).with("SGXS", app.sgxs);
    Workloads::Enclave.build_as(&lab.path("labels.elf"), &["-DLABELS", "labels.c"]).unwrap();
    lab.compile("long_names.cpp", "long_names", &["-O1", "-g", "-fno-exceptions"]);
    let script = r#"
        sgxprof record -F 999 -e all --label tenant_name -- bash -ec '
            for task in "rank 3000" "contend 1"; do echo $task | "$RUNNER" --signature dummy "$SGXS"; done
            enclave-host labels.elf labels --seconds 0.15 --beside labels.elf'
        sgxprof record -F 1999 -e cpu,aex -o names.data -- ./long_names
        sgxprof record -F 1999 -e cpu,aex -o old.data -- enclave-host "$ENCLAVE" shares --seconds 0.1
        sgxprof record -F 1999 -e cpu,aex -o new.data -- enclave-host "$ENCLAVE" shares --seconds 0.3
    "#;
    lab.in_guest(counted(), script);
    lab.here(
        "sgxprof report -n 4 -o page.html; sgxprof report new.data -o shares.html
        for format in html svg; do
            sgxprof report names.data -o names.$format
            sgxprof diff old.data new.data -o diff.$format
        done",
    );
    let mut reports = figures::Reports::new(&lab);
    let views = Browser::ALL.map(|browser| {
        let page = &mut Page::new(browser, Scheme::Light);
        let view = address::the_view_outlasts_a_reload_and_the_history(page, &lab);
        address::the_zoom_outlasts_inverting_and_another_event(page, &lab);
        address::a_damaged_or_foreign_address_does_no_harm(page, &lab);
        figures::each_filter_gives_the_reports_figures(page, &mut reports);
        figures::a_range_within_a_wait_shows_it(page, &mut reports);
        figures::hot_lines_are_the_reports(page, &mut reports);
        figures::a_folded_table_opens(page, &mut reports);
        names::long_names_read_differently(page, &lab);
        names::the_svg_zooms_and_finds_the_middle_of_a_name(page, &lab);
        names::the_svg_has_the_pages_colours(page, &lab);
        comparison::both_graphs_zoom_together_and_show_places(page, &lab);
        comparison::so_do_those_of_the_svg(page, &lab);
        phone::names_have_room_and_a_tap_shows_a_tooltip(page, &lab);
        view
    });
    assert_eq!(views[0], views[1], "an address must mean the same in every browser");
}
