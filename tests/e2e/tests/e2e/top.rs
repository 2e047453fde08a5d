//! `sgxprof top`, on a real pseudo-terminal and as plain text.

use std::ops::RangeBounds;
use std::process::Command;

use e2e::{Lab, counted, printed, without_root};

/// `on NAME ORDER...` gives an order to a job that runs `$PTY`, and waits until it is carried out.
/// `pid NAME` adds a job's process id to its log.
const ORDERS: &str = r#"
    on() { local name=$1; shift; tell $name "$*\n"; await $name ^done; }
    pid() { echo "pid ${pid[$1]}" >>$1.log; }
"#;

fn lab() -> Lab {
    Lab::new().with("PTY", env!("CARGO_BIN_EXE_pty"))
}

#[track_caller]
fn shown(lab: &Lab, file: &str) -> String {
    let text = lab.read(file);
    println!("{file}:\n{text}");
    text
}

/// The text below a heading that is set flush right, in the first line that has the word `key`.
#[track_caller]
fn cell<'a>(screen: &'a str, key: &str, heading: &str) -> &'a str {
    let mut lines = screen.lines().skip_while(|line| !line.contains(heading));
    let end = lines.next().and_then(|line| line.find(heading)).unwrap() + heading.len();
    let line = &lines.find(|line| line.split(' ').any(|word| word == key)).unwrap()[..end];
    let words = if line.ends_with("iB") { 2 } else { 1 };
    line.rmatch_indices(' ').nth(words - 1).map_or(line, |(at, _)| &line[at + 1..])
}

#[track_caller]
pub fn expect(screen: &str, key: &str, heading: &str, range: impl RangeBounds<f64>) -> f64 {
    let text = cell(screen, key, heading);
    let value = text.trim_end_matches(" MiB").replace(',', "").parse().ok();
    value.filter(|it| range.contains(it)).unwrap_or_else(|| panic!("{heading} of {key}: {text}"))
}

fn pid(lab: &Lab, job: &str) -> String {
    printed(&lab.read(&format!("{job}.log")), "pid")
}

#[track_caller]
fn expect_clean_end(lab: &Lab, file: &str) -> String {
    let end = shown(lab, file);
    assert!(end.starts_with("status 0\ntaken true\nrestored true\n"));
    end
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn enclaves_come_and_go_on_a_terminal_and_a_picked_one_shows_its_functions() {
    let lab = lab();
    let script = r#"
        start top "$PTY" 100 24 sgxprof top -d 0.5
        on top see No enclave
        start idle enclave-host "$ENCLAVE" shares --production --on-input
        pid idle
        on top see ${pid[idle]} prod
        start busy enclave-host "$ENCLAVE" shares --until-eof
        pid busy
        await busy ^ready
        # The first frames cover its start, and the loading of its images.
        on top frames 4
        on top save table

        on top size 44 9
        on top see PID CPU%
        on top frames 1
        on top save small
        on top size 1 1
        on top frames 2
        on top size 200 60
        on top see PID ECALL/s
        on top save large
        on top size 100 40

        on top 'type \x1a\r'
        on top see share_10
        on top frames 2
        on top save functions
        finish busy
        on top see Ended:
        on top 'type \x1b'
        on top see 1 enclave
        on top see ${pid[idle]} prod
        on top save left
        kill ${pid[idle]}
        finish idle 143
        on top see No enclave
        on top type q
        on top end quit
        finish top
    "#;
    lab.in_guest(counted().epc_mib(16), &[ORDERS, script].concat());
    let (idle, busy) = (pid(&lab, "idle"), pid(&lab, "busy"));

    let table = shown(&lab, "table");
    assert!(table.contains("2 enclaves  EPC 16 MiB"));
    assert!(table.lines().nth(2).unwrap().contains(&format!(" {busy} ")), "the busiest is first");
    expect(&table, &busy, "CPU%", 80.0..=101.0);
    expect(&table, &busy, "ENCL%", 78.0..=101.0);
    // The kernel ticks at 250 Hz. Our own timer's 499 are left out.
    expect(&table, &busy, "EXIT/s", 180.0..300.0);
    assert_eq!(["CPU%", "EXIT/s", "OCALL/s"].map(|it| cell(&table, &idle, it)), ["0.0", "0", "-"]);
    assert!(table.contains(&format!("- OCALL/s, ECALL/s of {busy}, {idle}: the runtime is not")));
    let size = printed::<u64>(&lab.read("idle.log"), "size");
    assert_eq!(cell(&table, &idle, "SIZE"), format!("{} KiB", size >> 10));

    for (file, lines, has_all_columns) in [("small", 9, false), ("large", 60, true)] {
        let screen = shown(&lab, file);
        assert!(screen.starts_with("sgxprof top") && screen.contains("IN EPC") == has_all_columns);
        assert!(screen.lines().nth(lines - 1).unwrap().starts_with("q quit"));
        assert_eq!(cell(&screen, &idle, "CPU%"), "0.0");
        expect(&screen, &busy, "CPU%", 80.0..=101.0);
    }

    let functions = shown(&lab, "functions");
    expect(&functions, &busy, "CPU%", 80.0..=101.0);
    assert!(functions.lines().nth(6).unwrap().contains("enclave  share_60"));
    expect(&functions, "share_60", "SELF%", 53.0..66.0);
    expect(&functions, "share_30", "SELF%", 24.0..36.0);
    expect(&functions, "level_9", "TOTAL%", 95.0..=100.0);
    assert!(!shown(&lab, "left").contains(&format!(" {busy} ")));
    assert!(printed::<bool>(&expect_clean_end(&lab, "quit"), "colour"));
    assert!(!lab.path("perf.data").exists() && !lab.path(".debug").exists());
}

/// The sum of a rate over all refreshes of a job's log, which are a second apart.
fn total(lab: &Lab, job: &str, heading: &str) -> f64 {
    let (log, pid) = (shown(lab, &format!("{job}-top.log")), pid(lab, job));
    let refreshes = log.split("\n\n").filter(|it| it.contains(heading));
    refreshes.map(|it| expect(it, &pid, heading, 0.0..)).sum()
}

/// What the emulated CPU has counted during a job's work.
fn truth(lab: &Lab, job: &str, counter: &str) -> f64 {
    let [before, after] = ["before", "after"].map(|when| {
        let counters: serde_json::Value =
            serde_json::from_str(&lab.read(&format!("{job}.{when}"))).unwrap();
        counters[counter].as_f64().unwrap()
    });
    after - before
}

#[test]
#[ignore = "needs the emulated machine: run with cargo xtask test"]
fn plain_text_has_the_rates_that_the_emulated_cpu_counts() {
    let app = e2e::fortanix_app();
    let lab = lab().with("RUNNER", app.runner).with("SGXS", app.sgxs);
    let script = r#"
        PATH+=:/run/machine/bin
        # measure NAME INPUT: lets a job that waits for input work for two refreshes.
        measure() {
            pid $1
            start $1-top sgxprof top -F 19 -p ${pid[$1]}
            await $1-top '^sgxprof top'
            sgx-counters >$1.before
            tell $1 "$2\n"
            await $1-top '^sgxprof top'
            await $1-top '^sgxprof top'
            kill -STOP ${pid[$1]}
            await $1-top '^sgxprof top'
            sgx-counters >$1.after
            kill -KILL ${pid[$1]}
            finish $1 137
            finish $1-top
        }
        start walker enclave-host "$ENCLAVE" heap_walk --heap-pages 6000 --production --on-input
        await walker ^size
        measure walker go

        cache_program "$RUNNER"
        start caller "$RUNNER" --signature dummy "$SGXS"
        await caller ^ready
        measure caller 'count 100000000'

        start two enclave-host "$ENCLAVE" shares --beside "$ENCLAVE_FP"
        pid two
        await two ^ready
        await two ^ready
        sgxprof top -e cpu -n 1 --functions 1 >two.txt
    "#;
    lab.in_guest(counted().epc_mib(16), &[ORDERS, script].concat());
    let rates = [
        ("walker", "EXIT/s", "aex"),
        ("walker", "PGIN/s", "page_ins"),
        ("caller", "OCALL/s", "eexit"),
    ];
    for (job, heading, counter) in rates {
        let (ours, truth) = (total(&lab, job, heading), truth(&lab, job, counter));
        println!("{heading} adds up to {ours}, and the model has {truth}");
        // A refresh comes up to a tenth of a second late.
        assert!(truth > 1000.0 && (ours / truth - 1.0).abs() < 0.1);
    }
    let (log, walker) = (lab.read("walker-top.log"), pid(&lab, "walker"));
    assert_eq!(cell(&log, &walker, "SIZE"), "32 MiB");
    expect(&log, &walker, "IN EPC", 8.0..=16.0);
    assert!(log.ends_with("Every process that -p named has ended.\n") && !log.contains('\x1b'));

    let (two, process) = (shown(&lab, "two.txt"), pid(&lab, "two"));
    assert!(
        two.contains("2 enclaves") && two.contains("PGIN/s of") && two.contains("left out by -e")
    );
    assert_eq!(cell(&two, &process, "EXIT/s"), "-");
    expect(&two, &process, "CPU%", 80.0..=101.0);
    let log = lab.read("two.log");
    let bases = Vec::from_iter(log.lines().filter(|line| line.starts_with("base ")));
    assert_eq!(bases.len(), 2);
    for base in bases.iter().map(|line| format!("{:#x}", printed::<u64>(line, "base"))) {
        expect(&two, &base, "CPU%", 30.0..65.0);
        let (_, functions) = two.split_once(&format!("{base}: ")).unwrap();
        assert!(functions.lines().nth(2).unwrap().contains("share_60"));
    }
}

#[test]
#[ignore = "needs root: run with cargo xtask test"]
fn every_way_to_end_gives_the_terminal_back() {
    let lab = lab();
    let script = r#"
        start target cat
        top() {
            start $1 "$PTY" 80 24 env "${@:2}" sgxprof top -e cpu -d 0.1 -p ${pid[target]} ${options-}
        }
        ends() { on $1 end $1.end; finish $1; }
        up() { top "$@"; on $1 see No enclave; }

        up plain NO_COLOR=1
        on plain 'type \x03'
        ends plain

        up term
        on term signal SIGTSTP
        on term frames 2
        on term signal SIGSTOP
        on term signal SIGCONT
        on term type '?'
        on term see EXIT/s interrupts
        on term signal SIGTERM
        ends term

        options='-n 2' top counted
        ends counted

        sgxprof top -e cpu -d 0.1 -p ${pid[target]} 2>pipe.err | head -1 >pipe.out
        [[ ${PIPESTATUS[0]} == 0 ]]

        up orphan
        finish target
        ends orphan
    "#;
    lab.as_root(&[ORDERS, script].concat());
    assert!(!printed::<bool>(&expect_clean_end(&lab, "plain.end"), "colour"));
    assert!(printed::<bool>(&expect_clean_end(&lab, "term.end"), "colour"));
    assert!(expect_clean_end(&lab, "counted.end").contains("0 enclaves"));
    assert!(expect_clean_end(&lab, "orphan.end").contains("has ended"));
    assert!(lab.read("pipe.out").starts_with("sgxprof top") && lab.read("pipe.err").is_empty());
}

#[test]
fn without_root_it_is_refused_before_it_takes_the_screen() {
    let lab = lab();
    let mut top = Command::new("sgxprof");
    let top = without_root(top.args(["top", "-p"]));
    let words = Vec::from_iter([top.get_program()].into_iter().chain(top.get_args()));
    let script = r#"
        start top "$PTY" 100 24 $TOP $$
        on top end refused
        finish top
    "#;
    let lab = lab.with("TOP", words.join(" ".as_ref()));
    lab.here(&[ORDERS, script].concat());
    let end = shown(&lab, "refused");
    assert!(end.starts_with("status 1\ntaken false\nrestored true\n") && end.contains("with sudo"));
}
