//! The page of `diff`. Its new recording has three times the old one's work.

use e2e::Lab;

use super::figures::number;
use super::names::IN_SVG;
use super::page::Page;

pub fn both_graphs_zoom_together_and_show_places(page: &mut Page, lab: &Lab) {
    page.load(&lab.path("diff.html"), "");
    assert!(page.text("#above").contains("new.data") && page.text("#sections").contains("spin"));
    page.graph = "#new";
    let [x, y] = page.find("share_60");
    assert_eq!([page.told("place"), page.told("change")], ["enclave", "grew"]);
    let words = page.told("total");
    let (old, new) = words.split_once(" → ").unwrap();
    let ratio = number(old).0 / number(new.rsplit_once(' ').unwrap().0).0;
    // `find` stops near a frame's upper edge, and the strip of its place is the last 4 pixels.
    let [fill, strip] = [[x, y], [x, y + 14.0]];
    assert_eq!(page.colour_at(fill), page.legend_colour("grew"));
    assert_eq!(page.colour_at(strip), page.legend_colour("enclave"));
    page.press("c");
    assert_eq!(page.colour_at(fill), page.legend_colour("enclave"));
    assert_eq!(page.colour_at(strip), page.legend_colour("grew"));

    page.drag(fill, fill);
    page.reload();
    let [_, top] = page.in_row(0, 0.0);
    assert_eq!(page.at_both_ends(fill), ["share_60"; 2]);
    page.graph = "#old";
    let depth = ((y - top) / 20.0).round() as u32;
    let in_old = [0.02, ratio - 0.05, ratio + 0.05].map(|across| {
        let point = page.in_row(depth, across);
        page.hover(point);
        page.text("#tooltip h3")
    });
    assert_eq!(in_old, ["share_60", "share_60", ""], "it is on the new graph's scale");
    let shares = page.search("share_30");
    assert!(shares.split(" → ").all(|it| (super::share(it) - 30.0).abs() < 20.0), "{shares}");
    page.press("Enter 2");
    assert!(page.view().contains("event=aex") && page.view().contains("zoom="));
    page.graph = "#flame";
}

pub fn so_do_those_of_the_svg(page: &mut Page, lab: &Lab) {
    page.load(&lab.path("diff.svg"), "");
    let [before, after, other]: [Vec<f64>; 3] = page.eval(&format!(
        r#"(() => {{ {IN_SVG}
            const before = widths("share_60");
            click("share_60");
            return [before, widths("share_60"), widths("share_30")];
        }})()"#
    ));
    let widest = |widths: &[f64]| widths.iter().copied().fold(0.0, f64::max);
    assert!(widest(&after) > 1170.0 && widest(&other) == 0.0, "{after:?}, {other:?}");
    assert!((after[0] / widest(&after) - before[0] / widest(&before)).abs() < 0.01);
}
