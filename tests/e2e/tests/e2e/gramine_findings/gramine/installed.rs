//! What shows under `gramine-direct` too.

mod long;

use std::fs;

use e2e::Lab;
use machine::debian::{Packages, Suite};
use machine::workspace_root;
use serde_json::Value;
use xtask::gramine::sign;
use xtask::process::Run;

use crate::report;

const SQLITE: &str = "-Dprogram=/usr/bin/sqlite3";
const BASH: &str = "-Dprogram=/bin/bash";

/// A table of 1 MB.
const FILL: &str = "create table t(k integer primary key, v); \
    with recursive c(i) as (select 1 union all select i + 1 from c where i < 1000) \
    insert into t select i, printf('%.900c', 'x') from c;";

/// A lab with a signed manifest for each name, from the template's settings.
fn lab(manifests: &[(&str, &[&str])]) -> Lab {
    let packages = Packages::of(Suite::Bookworm).newest("sqlite3").newest("bash");
    let tree = packages.newest("memcached").with_dependencies().unpack().unwrap();
    let lab = Lab::new().with_gramine().without_kernel_names().with("FILL", FILL);
    for folder in ["trusted", "plain", "secret"] {
        fs::create_dir(lab.path(folder)).unwrap();
    }
    tree.command("usr/bin/sqlite3").arg(lab.path("trusted/words.db")).arg(FILL).capture().unwrap();
    let template = workspace_root().join("tests/gramine-findings/program.manifest.template");
    let root = format!("-Droot={}", tree.root().display());
    for (name, settings) in manifests {
        sign(&lab.path(""), name, &template, &[&[&*root], *settings].concat()).unwrap();
    }
    lab
}

/// `record NAME ARGUMENTS...` makes NAME.data by a default `record`, and `look_up PAGES ROWS` prints
/// a query that reads rows all over the table, with a cache of so many pages.
fn script(launcher: &str, body: &str) -> String {
    format!(
        r#"record() {{ sgxprof record -o $1.data -- "${launcher}" "${{@:2}}" >$1.out; }}
        look_up() {{
            echo "pragma cache_size = $1; with recursive c(i) as
                (select 1 union all select i + 1 from c where i < $2)
                select sum(length((select v from t where k = i * 7919 % 1000 + 1))) from c;"
        }}
        {body}"#
    )
}

struct Report(Value);

impl Report {
    fn of(lab: &Lab, name: &str) -> Self {
        let report = Self(report::json(lab, &format!("--no-inline -i {name}.data")));
        let findings = report.0["findings"].as_array().unwrap();
        println!("{name}: {:.0} ms of CPU time", report.cpu_nanos() / 1e6);
        findings.iter().for_each(|finding| println!("  {finding}"));
        assert!(findings.iter().map(|it| it["at_stake_nanos"].as_u64()).rev().is_sorted());
        report
    }

    fn cpu_nanos(&self) -> f64 {
        self.0["time"]["cpu_nanos"].as_f64().unwrap()
    }

    fn kinds(&self) -> Vec<&str> {
        let findings = self.0["findings"].as_array().unwrap();
        findings.iter().map(|finding| finding["kind"].as_str().unwrap()).collect()
    }

    #[track_caller]
    fn expect_healthy(&self) {
        assert_eq!(self.kinds(), [""; 0]);
    }

    /// It must rank first, and its remedy must name the setting.
    #[track_caller]
    fn expect(&self, kind: &str, setting: &str) -> &Value {
        let first = &self.0["findings"][0];
        assert_eq!(first["kind"], kind);
        assert!(first["remedy"].as_str().unwrap().contains(setting), "{first}");
        first
    }

    /// The remedy must save that part of what was said to be at stake.
    #[track_caller]
    fn expect_saving(&self, after: &Self, part: f64) {
        let stake = self.0["findings"][0]["at_stake_nanos"].as_f64().unwrap();
        let saved = self.cpu_nanos() - after.cpu_nanos();
        assert!(saved > part * stake, "{saved} ns were saved, of {stake}");
    }
}

/// The CPU time of a phase in a list of them.
fn phase(phases: &Value, name: &str) -> f64 {
    let found = phases.as_array().unwrap().iter().find(|it| it["phase"] == name);
    found.map_or(0.0, |phase| phase["cpu_nanos"].as_f64().unwrap())
}

/// SQLite's cache holds a twelfth of the table at first, and then all of it.
fn file_runs(rows: u32) -> String {
    format!(
        r#"record healthy sqlite /plain/a.db "$FILL $(look_up 2000 {rows})"
        record encrypted sqlite /secret/a.db "$FILL $(look_up 20 {rows})"
        record encrypted-cached sqlite /secret/b.db "$FILL $(look_up 2000 {rows})"
        record temporary sqlite /tmp/a.db "$FILL $(look_up 20 {rows})"
        record trusted sqlite file:/trusted/words.db?immutable=1 "$(look_up 20 {rows})"
        record trusted-cached sqlite file:/trusted/words.db?immutable=1 "$(look_up 2000 {rows})""#
    )
}

fn expect_files(lab: &Lab) {
    for (name, kind, setting, path) in [
        ("encrypted", "encrypted_files", "fs.mounts", "/secret/a.db"),
        ("trusted", "trusted_files", "sgx.trusted_files", "/trusted/words.db"),
    ] {
        let before = Report::of(lab, name);
        let finding = before.expect(kind, setting);
        assert_eq!(finding["numbers"]["files"][0]["path"], path);
        assert!(finding["remedy"].as_str().unwrap().contains("PRAGMA cache_size"));
        before.expect_saving(&Report::of(lab, &format!("{name}-cached")), 0.5);
        assert_eq!(lab.read(&format!("{name}.out")), lab.read("healthy.out"));
    }
    Report::of(lab, "healthy").expect_healthy();
    Report::of(lab, "temporary").expect_healthy();
}

fn forking(manifest: &str, count: u32) -> String {
    format!("{manifest} -c 'for i in {{1..{count}}}; do x=$(echo $i); done; echo $x'")
}

fn without_forks(manifest: &str, count: u32) -> String {
    format!("{manifest} -c 'for i in {{1..{count}}}; do printf -v x $i; done; echo $x'")
}

#[test]
#[ignore = "needs Gramine and root: run with cargo xtask test"]
fn encrypted_and_trusted_files_are_found_and_a_cache_helps() {
    let lab = lab(&[("sqlite", &[SQLITE])]);
    lab.as_root(&script("DIRECT", &file_runs(20_000)));
    expect_files(&lab);
}

#[test]
#[ignore = "needs Gramine and root: run with cargo xtask test"]
fn forks_are_counted_and_a_recording_that_began_later_has_no_start() {
    let lab = lab(&[("bash", &[BASH])]);
    // The later children have work to do, since one that ends before its code is found shows no phase.
    let runs = format!(
        r#"record forking {}
        record built-in {}
        start app "$DIRECT" bash -c 'echo ready; read; for n in 1 2 3; do (for i in {{1..50000}}; do :; done); done'
        await app ^ready
        start profiler sgxprof record -F 1999 -o later.data -p ${{pid[app]}}; await profiler ^Recording
        tell app '\n'; finish app; finish profiler"#,
        forking("bash", 20),
        without_forks("bash", 20)
    );
    lab.as_root(&script("DIRECT", &runs));
    let [before, after, later] = ["forking", "built-in", "later"].map(|it| Report::of(&lab, it));
    assert_eq!(before.expect("fork", "built-in commands")["numbers"]["forks"], 20);
    before.expect_saving(&after, 0.5);
    after.expect_healthy();
    assert!(after.0["forks"].is_null());
    assert!(phase(&before.0["startup"]["phases"], "hashing") > 0.0, "{}", before.0["startup"]);
    assert!(phase(&before.0["forks"]["child"], "hashing") > 0.0, "{}", before.0["forks"]);
    assert!(later.0["startup"].is_null());
    assert_eq!(later.0["forks"]["count"], 3);
    assert!(report::text(&lab, "-i forking.data").contains("\n20 forks: "));
}
