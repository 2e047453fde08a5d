//! `sgxprof diff --fail-above` on real runs, and its Markdown through GitHub's own parser.

mod long;

use e2e::Lab;
use machine::debian::{Packages, Suite};
use xtask::process::Run;

/// A lab with `./app`, whose arguments give each of its functions a known amount of work.
fn lab() -> Lab {
    let lab = Lab::new();
    lab.compile("known_costs.c", "app", &["-O2", "-g", "-fno-optimize-sibling-calls"]);
    lab
}

#[test]
#[ignore = "needs root and Debian's packages: run with cargo xtask test"]
fn a_regression_exits_with_3_and_every_format_says_so() {
    let hostile = "@all #1 `|` <img src=x> [a](b) www.example.com a\\|b";
    let lab = lab().with("HOSTILE", hostile);
    // The function grows twentyfold, which is far beyond noise. Even on a fast CPU it has some 30
    // samples in the old run. With none it would be new, and its caller would be judged.
    lab.as_root(
        r#"sgxprof record -F 1999 -o old.data -- ./app steady=6e8 varied=6e7
        sgxprof record -F 1999 -o new.data -- ./app steady=6e8 varied=12e8"#,
    );
    lab.here(
        r#"status() { sgxprof diff --no-inline "$@" >out 2>>errors && echo 0 || echo $?; }
        cp new.data "$HOSTILE"
        {
            for ending in txt json svg html md; do
                status old.data "$HOSTILE" --fail-above 10% -o "failed.$ending"
            done
            status old.data old.data --fail-above 0
            status old.data new.data --fail-above 1e6
            status old.data new.data --fail-above 10 --comm nobody -o undecided.md
            status old.data absent.data --fail-above 10
            status old.data new.data --fail-above -10
        } | xargs >statuses"#,
    );
    assert_eq!(lab.read("statuses"), "3 3 3 3 3 0 0 1 1 2\n", "{}", lab.read("errors"));
    assert!(lab.read("errors").contains("cpu time of varied ("));
    assert!(lab.read("undecided.md").contains("Undecided"));
    for ending in ["txt", "md", "html", "svg"] {
        let text = lab.read(&format!("failed.{ending}"));
        assert!(text.contains("Failed, for growth of more than 10%"), "{ending}");
    }
    let json: serde_json::Value = serde_json::from_str(&lab.read("failed.json")).unwrap();
    let checks = json["gate"]["checks"].as_array().unwrap();
    assert!(checks.iter().any(|check| check["name"] == "varied" && check["failed"] == true));

    let tree =
        Packages::of(Suite::Trixie).newest("cmark-gfm").with_dependencies().unpack().unwrap();
    let mut parser = tree.command("usr/bin/cmark-gfm");
    parser.args("--unsafe -e table -e autolink -e strikethrough".split(' '));
    let html = parser.arg(lab.path("failed.md")).capture().unwrap();
    let as_text =
        r"<code>@all #1 `|` &lt;img src=x&gt; [a](b) www.example.com a\u{5c}|b</code></td>";
    assert!(html.contains(as_text) && html.contains("<code>varied</code></td>"), "{html}");
    assert!(["<a ", "<img", "<del>", "<em>"].iter().all(|tag| !html.contains(tag)), "{html}");
}
