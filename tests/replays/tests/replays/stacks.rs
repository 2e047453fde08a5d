//! Folded stacks, and the two checks of them: against a file, and against what a program's source says.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use replays::trace::INTERVAL;
use sgxprof_core::ids::nanos;

use crate::pipeline::Facts;

/// `cargo xtask replays` sets this.
const REWRITE: &str = "SGXPROF_REWRITE_STACKS";

/// The frames of `programs/host.c` on the way into an enclave.
pub const HOST: &str = "start_thread;host_thread;host_ecall;enter_enclave";

/// The whole stack of a workload. `path` names its functions, with spaces between them.
pub fn whole(path: &str) -> String {
    format!("{HOST};{}", in_enclave(&format!("enclave_entry enclave_main {path}")))
}

/// The frames of an enclave's functions and markers, whose names have spaces between them.
pub fn in_enclave(names: &str) -> String {
    let frame =
        |name: &str| if name.starts_with('[') { name.into() } else { format!("{name}_[e]") };
    names.split(' ').map(frame).collect::<Vec<String>>().join(";")
}

pub struct Stacks {
    folded: String,
    pub facts: Facts,
}

impl Stacks {
    pub fn new(folded: String, facts: Facts) -> Self {
        Self { folded, facts }
    }

    /// The file has the folded stacks, and then a comment for each cause of a flaw.
    #[track_caller]
    pub fn expect_file(&self, name: &str) {
        let mut found = self.folded.clone();
        for (cause, count) in &self.facts.flaws {
            writeln!(found, "# {cause} {count}").unwrap();
        }
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("stacks/{name}.folded"));
        if env::var_os(REWRITE).is_some() {
            return fs::write(&path, &found).unwrap();
        }
        let expected = fs::read_to_string(&path).unwrap_or_default();
        let only_in = |one: &str, other: &str| {
            let lines = one.lines().filter(|line| !other.lines().any(|same| same == *line));
            lines.map(|line| format!("  {line}\n")).collect::<String>()
        };
        assert!(
            found == expected,
            "the stacks differ from stacks/{name}.folded.\nMissing:\n{}Unexpected:\n{}\
             If the new ones are right, run: cargo xtask replays --stacks-only",
            only_in(&expected, &found),
            only_in(&found, &expected),
        );
    }

    /// Each stack with its number of ticks. A replay has no CPU clocks, so a tick's period is the interval.
    fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.folded.lines().map(|line| {
            let (stack, time) = line.rsplit_once(' ').unwrap();
            let time: u64 = time.parse().unwrap();
            assert_eq!(time % nanos(INTERVAL), 0, "{line}");
            (stack, time / nanos(INTERVAL))
        })
    }

    /// How many ticks have such a stack.
    pub fn count(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        self.iter().filter(|(stack, _)| is_counted(stack)).map(|(_, ticks)| ticks).sum()
    }

    /// At least `percent` of the ticks must have such a stack, apart from its kernel frames. The
    /// ticks that came before the readers knew of the process are left out.
    #[track_caller]
    pub fn expect_share(&self, percent: u64, is_right: impl Fn(&str) -> bool) -> &Self {
        let unattached = self.facts.flaws.get("not_attached").copied().unwrap_or(0);
        let counts = |stack: &str| !user_part(stack).ends_with("[unconfirmed]");
        assert!(self.count(|stack| !counts(stack)) <= unattached, "a replayed thread stands still");
        let right = self.count(|stack| counts(stack) && is_right(user_part(stack)));
        let all = self.count(counts);
        assert!(right > 0 && 100 * right >= percent * all, "{right} of {all}:\n{}", self.folded);
        self
    }

    #[track_caller]
    pub fn expect_all(&self, is_right: impl Fn(&str) -> bool) -> &Self {
        self.expect_share(100, is_right)
    }
}

pub fn user_part(mut stack: &str) -> &str {
    while let Some((callers, _)) = stack.rsplit_once(';').filter(|_| stack.ends_with("_[k]")) {
        stack = callers;
    }
    stack
}
