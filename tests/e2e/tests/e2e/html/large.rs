//! A page of a million made-up samples. The test prints how long each step takes.

use std::time::Instant;

use e2e::Lab;
use xtask::browser::{Browser, Scheme};
use xtask::process::{Run, cargo};

use super::page::Page;
use super::{share, top_function};

#[test]
#[ignore = "needs the browsers: run with cargo xtask test"]
fn a_million_samples_and_two_thousand_frames_are_all_there() {
    let lab = Lab::new();
    let mut generate = cargo();
    generate.args(["test", "--workspace", "--lib", "--bins", "a_million_samples_fit_a_small_page"]);
    generate
        .args(["--", "--ignored", "--nocapture"])
        .env("SGXPROF_LARGE_PAGE", lab.path("page.html"));
    print!("{}", generate.capture().unwrap());

    for browser in Browser::ALL {
        use_every_view(Page::new(browser, Scheme::Light), &lab);
    }
}

fn use_every_view(mut page: Page, lab: &Lab) {
    let mut timed = |what: &str, step: &dyn Fn(&mut Page)| {
        let start = Instant::now();
        step(&mut page);
        println!("{what}: {:.0?}", start.elapsed());
    };
    timed("load", &|page| page.load(&lab.path("page.html"), ""));
    timed("search", &|page| assert_eq!(page.search("recurse"), "2.0% in 1 function"));
    timed("clear the search", &|page| page.press("Escape"));
    timed("select a range", &|page| page.select(0.25, 0.75));
    timed("divide by image", &|page| page.click("#views [value=image]"));
    timed("divide by function", &|page| page.click("#views [value=function]"));
    timed("invert", &|page| page.click("#invert"));
    timed("select a range, inverted", &|page| page.select(0.1, 0.9));
    timed("clear it, inverted", &|page| page.click("#clear-range"));
    timed("zoom, inverted", &|page| {
        let point = page.in_row(1, 0.01);
        page.drag(point, point);
    });
    timed("go down 2,000 frames", &|page| page.press("End"));
    assert!(page.text("#range").starts_with("1,000,000 samples"));
    assert_eq!(top_function(&mut page), "bottom");
    assert_eq!([page.text("#tooltip h3"), page.told("samples")], ["recurse", "20,000"]);

    page.press("i Home");
    assert_eq!(
        [page.text("#tooltip h3"), page.told("samples")],
        ["stacks that end in bottom", "20,000"]
    );
    page.press("Escape ArrowDown ArrowRight ArrowRight ArrowRight ArrowRight Enter End");
    assert_eq!(page.text("#tooltip h3"), "bottom");
    assert_eq!(share(&page.told("self")), 2.0);
    assert!(page.eval::<f64>("document.querySelector('#flame').scrollTop") > 1900.0 * 20.0);
    page.press("Backspace");
    assert_eq!([page.text("#tooltip h3"), page.told("samples")], ["all", "1,000,000"]);
}
