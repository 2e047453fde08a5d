//! The view in the address.

use e2e::Lab;

use super::page::Page;

/// The words of all that a view consists of.
fn words(page: &mut Page) -> Vec<String> {
    let mut all = page.texts(
        "[aria-selected=true], [aria-pressed=true], [aria-sort], #meaning, #range, #total, #matched, \
         #direction, #stacks tr, .more",
    );
    all.extend(page.eval::<Vec<String>>(
        "[...document.querySelectorAll('input, select')].map((it) => it.value)",
    ));
    all
}

/// The words, and the pixels of the timeline and the graph.
fn seen(page: &mut Page) -> (Vec<String>, Vec<u32>) {
    page.hover([2.0, 2.0]);
    let hashes = "[...document.querySelectorAll('canvas')].map((it) =>
        [...it.toDataURL()].reduce((hash, c) => (hash * 31 + c.charCodeAt(0)) >>> 0, 0))";
    (words(page), page.eval(hashes))
}

/// Returns the view, without the range, which depends on where the browser puts the timeline.
pub fn the_view_outlasts_a_reload_and_the_history(page: &mut Page, lab: &Lab) -> String {
    page.load(&lab.path("page.html"), "");
    let steps: [&dyn Fn(&mut Page); 9] = [
        &|page| page.press("2"),
        &|page| page.select(0.05, 0.95),
        &|page| {
            let frame = page.find("fortanix_app::boundary::nap");
            page.drag(frame, frame);
        },
        &|page| drop(page.search("Sleep")),
        &|page| page.click("#by-total"),
        &|page| page.click("#weights [value=count]"),
        &|page| page.click("#invert"),
        &|page| page.click("#views [value=pid]"),
        &|page| page.click("#breakdown button"),
    ];
    let mut history = vec![seen(page)];
    for step in steps {
        step(page);
        let now = seen(page);
        assert_ne!(Some(&now), history.last(), "{}", page.view());
        history.push(now);
    }
    let (view, last) = (page.view(), history.last().unwrap());
    page.reload();
    assert_eq!(&seen(page), last, "after a reload of {view}");
    // A drag and a typed word are one step each.
    for earlier in history.iter().rev().skip(1) {
        page.travel(-1);
        assert_eq!(&seen(page), earlier, "back at {}", page.view());
    }
    page.travel(4);
    assert_eq!(seen(page), history[4], "forward at {}", page.view());
    page.load(&lab.path("page.html"), &view);
    assert_eq!(&seen(page), last, "opened as {view}");
    view.split('&').filter(|part| !part.starts_with("time=")).collect()
}

pub fn the_zoom_outlasts_inverting_and_another_event(page: &mut Page, lab: &Lab) {
    const NAP: &str = "fortanix_app::boundary::nap";
    page.load(&lab.path("page.html"), "event=ocall");
    let frame = page.find(NAP);
    let time = page.told("time");
    page.drag(frame, frame);
    let root = |page: &mut Page| {
        let point = page.in_row(0, 0.5);
        page.hover(point);
        [page.text("#tooltip h3"), page.told("time")]
    };
    page.press("i");
    assert_eq!(root(page), [format!("stacks through {NAP}"), time]);
    page.press("i");
    assert_eq!(page.at_both_ends(frame), [NAP; 2]);

    page.press("i");
    let marker = page.in_row(1, 0.01);
    page.hover(marker);
    let [name, time] = [page.text("#tooltip h3"), page.told("time")];
    page.drag(marker, marker);
    page.press("i");
    let [title, all_such] = root(page);
    assert_eq!(title, format!("stacks that end in {name}"));
    assert!(super::figures::number(&all_such).0 >= super::figures::number(&time).0);
    page.click("#reset");
    assert_eq!(page.view(), "event=ocall");

    // An event that lacks the frame says so, and does not forget it. The shell has no enclave.
    const SHELLS_WAIT: &str = "[sleeping in wait4]";
    page.load(&lab.path("page.html"), "event=off-cpu");
    let frame = page.find(SHELLS_WAIT);
    page.drag(frame, frame);
    page.press("5");
    assert!(page.text("#direction").contains("no samples here"));
    page.press("6");
    assert_eq!(page.at_both_ends(frame), [SHELLS_WAIT; 2]);

    page.load(&lab.path("shares.html"), "");
    let frame = page.find("share_60");
    page.drag(frame, frame);
    page.press("2");
    page.eval::<()>("document.querySelector('#flame').focus()");
    page.press("Enter");
    assert_eq!(page.text("#tooltip h3"), "share_60");
    assert!(!page.told("count").is_empty());
}

pub fn a_damaged_or_foreign_address_does_no_harm(page: &mut Page, lab: &Lab) {
    page.load(&lab.path("page.html"), "");
    let usual = seen(page);
    for view in [
        "top",
        "%E0%A4%A&=&&%00",
        "event=__proto__&by=constructor&weight=&sort=toString&inverted=yes&__proto__=1",
        "time=9,1&rows=-5&lines=NaN",
        "time=1e99,Infinity&rows=x",
        "time=900,901",
        "time=.,..",
    ] {
        page.ask_for(view);
        assert_eq!(seen(page), usual, "{view}");
    }
    let total = page.text("#total");
    let foreign = format!("pid=999999&label=<b>&zoom={0}&inverted-zoom={0}", "zz.".repeat(5000));
    page.load(&lab.path("page.html"), &format!("{foreign}&rows=1e300&search=<img src=x>"));
    assert_eq!(page.text("#total"), total);
    assert!(page.text("#ignored").ends_with("the process and the label."));
    assert!(page.text("#direction").contains("no samples here"));
    assert_eq!(page.text("#matched"), "no match");
    assert_eq!(page.eval::<u32>("document.querySelectorAll('img, b:not(#events b)').length"), 0);
}
