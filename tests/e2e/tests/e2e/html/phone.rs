//! The pages at the width of a phone, and under a finger.

use e2e::Lab;

use super::names::expect_distinct_methods;
use super::page::Page;

/// Nothing sticks out, and no name of up to 30 letters takes two lines in a table of figures.
fn expect_room(page: &mut Page) {
    let is_narrow = "document.documentElement.scrollWidth <= document.documentElement.clientWidth";
    assert!(page.eval::<bool>(is_narrow), "{}", page.view());
    let wrapped: Vec<String> = page.eval(
        "[...document.querySelectorAll('td.name span, td.text')].filter((it) => {
            const range = new Range();
            range.selectNodeContents(it);
            return it.textContent.length <= 30 && range.getBoundingClientRect().height > 30;
        }).map((it) => it.textContent)",
    );
    assert_eq!(wrapped, [""; 0]);
}

pub fn names_have_room_and_a_tap_shows_a_tooltip(page: &mut Page, lab: &Lab) {
    page.resize(375, 740);
    for (file, view) in [("diff.html", ""), ("page.html", "by=syscall"), ("names.html", "")] {
        page.load(&lab.path(file), view);
        expect_room(page);
    }
    expect_distinct_methods(page);

    page.load(&lab.path("page.html"), "event=ocall");
    let frame = page.in_row(1, 0.1);
    page.tap(frame);
    assert!(!page.told("share").is_empty() && page.told("tap") == "again to zoom");
    assert!(page.eval::<bool>(
        "((it) => it.left >= 0 && it.right <= innerWidth && it.top >= 0 && it.bottom <= innerHeight)
            (document.querySelector('#tooltip').getBoundingClientRect())"
    ));
    assert_eq!(page.view(), "event=ocall");
    page.tap(frame);
    assert!(page.view().contains("zoom="), "{}", page.view());

    page.tap(frame);
    let moment = page.point("#timeline", 0.5, 30.0);
    page.tap(moment);
    assert!(page.text("#tooltip h3").contains(" s to "));
    let elsewhere = page.point("#time h2", 0.5, 8.0);
    page.tap(elsewhere);
    assert_eq!(page.text("#tooltip"), "");
}
