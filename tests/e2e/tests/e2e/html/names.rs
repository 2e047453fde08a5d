//! The long names of `tests/programs/long_names.cpp`, and the SVG file.

use std::collections::BTreeSet;

use e2e::Lab;

use super::page::Page;

/// Functions for an SVG file, which find a frame by the end of its name.
pub const IN_SVG: &str = r#"
    const groups = (end) => [...document.querySelectorAll("g > title")]
        .filter((it) => it.textContent.split("\n")[0].endsWith(end)).map((it) => it.parentNode);
    const widths = (end) => groups(end).map((it) => it.children[1].getBoundingClientRect().width);
    const click = (end) => groups(end)[0].dispatchEvent(new MouseEvent("click"));
    const press = (key) => dispatchEvent(new KeyboardEvent("keydown", { key }));
"#;

/// The table must have the four methods, in words that differ and that are not cut off.
pub fn expect_distinct_methods(page: &mut Page) {
    let names = page.texts("#functions td.name");
    let methods = BTreeSet::from_iter(names.iter().filter(|name| name.ends_with("_record")));
    assert_eq!(methods.len(), 4, "{names:#?}");
    assert!(methods.iter().any(|name| name.contains("Thimble")), "{names:#?}");
    assert!(page.eval::<bool>(
        "[...document.querySelectorAll('#functions td.name span')].every((it) =>
            it.scrollWidth <= it.clientWidth && it.clientHeight < 30)"
    ));
}

pub fn long_names_read_differently(page: &mut Page, lab: &Lab) {
    page.load(&lab.path("names.html"), "");
    expect_distinct_methods(page);
    assert!(page.search("needle").ends_with(" functions"));
    assert_eq!(page.texts("#functions td.name:not(.inlined)").len(), 3);
}

pub fn the_svg_zooms_and_finds_the_middle_of_a_name(page: &mut Page, lab: &Lab) {
    page.load(&lab.path("names.html"), "search=needle");
    let share = super::share(&page.text("#matched"));
    page.load(&lab.path("names.svg"), "");
    let (found, facts): (String, Vec<bool>) = page.eval(&format!(
        r#"(() => {{ {IN_SVG}
            const [[whole], [before]] = [widths("all"), widths("::lookup_record")];
            click("::lookup_record");
            const isFull = (end) => Math.abs(widths(end)[0] - whole) < 0.1;
            const facts = [isFull("::lookup_record"), isFull("all"), widths("::remove_record")[0] === 0];
            press("Escape");
            facts.push(Math.abs(widths("::lookup_record")[0] - before) < 0.1);
            facts.push(groups("::lookup_record")[0].children[2].textContent.endsWith("_record"));
            globalThis.prompt = () => "NEEDLE";
            press("/");
            return [document.querySelector(".search").textContent, facts];
        }})()"#
    ));
    assert_eq!(facts, [true; 5]);
    assert!(share > 50.0 && (super::share(&found) - share).abs() < 0.11, "{found}, not {share}");
}

pub fn the_svg_has_the_pages_colours(page: &mut Page, lab: &Lab) {
    lab.here("sgxprof report -o page.svg");
    page.load(&lab.path("page.svg"), "");
    let legend: Vec<[String; 2]> = page.eval(
        "[...document.querySelectorAll('svg > rect[height=\"12\"]')].map((it) =>
            [it.nextElementSibling.textContent, getComputedStyle(it).fill])",
    );
    page.load(&lab.path("page.html"), "");
    for place in ["enclave", "host", "kernel"] {
        assert!(legend.contains(&[place.into(), page.legend_colour(place)]), "{legend:?}");
    }
}
