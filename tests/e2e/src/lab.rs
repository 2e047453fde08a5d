//! One test's folder, and the places where its scripts run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, io, thread};

use machine::{Counters, Vm};
use tempfile::TempDir;
use xtask::fortanix::FortanixApp;
use xtask::privilege::is_root;
use xtask::process::{Run, on_path};
use xtask::release;
use xtask::tools::Perf;
use xtask::workloads::Workloads;

use crate::{Profile, Summary};

const PRELUDE: &str = include_str!("prelude.sh");
/// Only a hang reaches it, even on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(600);

/// What every script finds in its environment: `sgxprof`, `enclave-host` and the test programs on
/// PATH, and the enclaves in `$ENCLAVE`, `$ENCLAVE_FP` and `$ENCLAVE_NO_TABLES`.
static BUILT: LazyLock<Vec<(&str, OsString)>> = LazyLock::new(|| {
    let programs = [
        release::sgxprof(),
        release::enclave_host(),
        Workloads::Program.build(),
        Workloads::ProgramWithFramePointers.build(),
        Workloads::Program32.build(),
        Workloads::Situations.build(),
    ];
    let mut folders =
        programs.map(|program| program.unwrap().parent().unwrap().to_owned()).to_vec();
    folders.dedup();
    folders.extend(["/usr/bin", "/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    vec![
        ("PATH", env::join_paths(folders).unwrap()),
        ("ENCLAVE", Workloads::Enclave.build().unwrap().into()),
        ("ENCLAVE_FP", Workloads::EnclaveWithFramePointers.build().unwrap().into()),
        ("ENCLAVE_NO_TABLES", Workloads::EnclaveWithoutTables.build().unwrap().into()),
    ]
});

static PERF: LazyLock<Perf> = LazyLock::new(|| Perf::usual().unwrap());

/// A machine with one CPU whose clock counts instructions, so that the host's load changes nothing.
pub fn counted() -> Vm {
    Vm::new().count_instructions()
}

/// The value in the line `KEY VALUE` of a test program's output.
#[track_caller]
pub fn printed<T: FromStr>(output: &str, key: &str) -> T {
    let value =
        output.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("no value for {key} in:\n{output}"))
}

/// The Fortanix EDP program, which is built once in a process.
pub fn fortanix_app() -> FortanixApp {
    static APP: LazyLock<FortanixApp> = LazyLock::new(|| FortanixApp::build().unwrap());
    APP.clone()
}

/// The end of a script's errors, which mostly says why it failed.
fn last_lines(errors: &[u8]) -> String {
    let errors = String::from_utf8_lossy(errors);
    let lines = Vec::from_iter(errors.lines().filter(|line| !line.is_empty()));
    lines[lines.len().saturating_sub(4)..].join("\n")
}

fn labs_folder() -> PathBuf {
    let folder = machine::target_dir().join("e2e");
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// A folder that is a test's working folder and HOME. It is kept if the test fails.
pub struct Lab {
    folder: TempDir,
    variables: Vec<(&'static str, OsString)>,
    deadline: Duration,
    hides_kernel_names: bool,
    _room: File,
}

/// One run of `sgxprof record -- COMMAND`.
pub struct Recording {
    pub profile: Profile,
    pub summary: Summary,
    /// The command's standard output.
    pub output: String,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        Self::create(File::lock_shared, &labs_folder())
    }

    /// A lab beside which no other runs, for a guest that needs its CPUs to run in real time.
    pub fn alone() -> Self {
        Self::create(File::lock, &labs_folder())
    }

    /// A lab in `/tmp`, which every user can reach even if the checkout is in a private folder.
    pub fn public() -> Self {
        Self::create(File::lock_shared, Path::new("/tmp"))
    }

    fn create(lock: fn(&File) -> io::Result<()>, parent: &Path) -> Self {
        // Whoever waits for the room holds the queue, so that later labs cannot overtake.
        let [queue, room] =
            ["queue.lock", "room.lock"].map(|name| File::create(labs_folder().join(name)).unwrap());
        queue.lock().and_then(|()| lock(&room)).and_then(|()| queue.unlock()).unwrap();

        let test = thread::current().name().unwrap_or("lab").replace("::", "-");
        let folder = TempDir::with_prefix_in(test + "-", parent).unwrap();
        let mut variables = BUILT.clone();
        variables.push(("HOME", folder.path().into()));
        Self { folder, variables, deadline: DEADLINE, hides_kernel_names: false, _room: room }
    }

    /// Gives the scripts another variable.
    pub fn with(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// Gives the scripts Gramine's launchers, as `$SGX` and `$DIRECT`.
    pub fn with_gramine(self) -> Self {
        self.with("SGX", on_path("gramine-sgx").unwrap())
            .with("DIRECT", on_path("gramine-direct").unwrap())
    }

    /// For a script that is meant to last this long.
    pub fn lasting(mut self, time: Duration) -> Self {
        self.deadline += time;
        self
    }

    /// Makes the guest's kernel hide its symbols, for a test that looks only at user frames. To read
    /// them takes the emulated CPU about a third of a short recording's time.
    pub fn without_kernel_names(mut self) -> Self {
        self.hides_kernel_names = true;
        self
    }

    pub fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Compiles a file of `tests/programs` into the lab.
    #[track_caller]
    pub fn compile(&self, source: &str, name: &str, options: &[&str]) {
        let mut cc = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
        cc.args(options).arg(machine::workspace_root().join("tests/programs").join(source));
        cc.arg("-o").arg(self.path(name)).capture().unwrap();
    }

    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        let bytes = fs::read(self.path(file)).unwrap_or_else(|error| panic!("{file}: {error}"));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Runs a bash script as root on `vm`, and returns the SGX model's counters. See `prelude.sh`.
    /// Under `cargo xtask matrix --here` it runs on as many CPUs of this machine, with no counters.
    #[track_caller]
    pub fn in_guest(&self, vm: Vm, script: &str) -> Counters {
        if env::var_os(xtask::matrix::HERE).is_some() {
            let last_cpu = vm.cpu_count() - 1;
            self.here(&format!("taskset -pc 0-{last_cpu} $$ >/dev/null\n{script}"));
            return Counters::default();
        }
        let vm = self.variables.iter().fold(vm, |vm, (name, value)| vm.env(name, value));
        let vm = vm
            .env("PIPES", "/run")
            .current_dir(self.folder.path())
            .deadline(self.deadline)
            .share_boot();
        let hide =
            if self.hides_kernel_names { "echo 2 >/proc/sys/kernel/kptr_restrict\n" } else { "" };
        let outcome = vm.run(["bash", "-c", &[PRELUDE, hide, script].concat()]).unwrap();
        println!("{outcome}");
        assert!(outcome.status.success(), "the script failed: {}", last_lines(&outcome.stderr));
        outcome.counters
    }

    /// Runs a bash script on this machine. It may profile only what it starts.
    #[track_caller]
    pub fn here(&self, script: &str) {
        let pipes = tempfile::tempdir().unwrap();
        let output = Command::new("timeout")
            .args([&self.deadline.as_secs().to_string(), "bash", "-c", &[PRELUDE, script].concat()])
            .env_clear()
            .envs(self.variables.iter().cloned())
            .env("PIPES", pipes.path())
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let (status, reason) = (output.status, last_lines(&output.stderr));
        println!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        assert!(status.success(), "the script failed ({status}): {reason}");
    }

    /// Runs a script that needs root and no SGX: on this machine if we are root, since that is quicker,
    /// and else in a guest. Both run in real time, so the test must not depend on the speed of either.
    /// With `SGXPROF_ROOT_IN_GUEST` set, root gets the guest too, and sees what other users see.
    #[track_caller]
    pub fn as_root(&self, script: &str) {
        if is_root() && env::var_os("SGXPROF_ROOT_IN_GUEST").is_none() {
            println!("This script runs on this machine.");
            self.here(script);
        } else {
            println!("This script runs on the emulated machine.");
            self.in_guest(Vm::new(), script);
        }
    }

    /// Runs `sgxprof record ARGUMENTS` on `vm` for each of `runs`, in one boot.
    #[track_caller]
    pub fn record<const N: usize>(&self, vm: Vm, runs: [&str; N]) -> [Recording; N] {
        self.record_by(runs, |script| {
            self.in_guest(vm, script);
        })
    }

    /// Like [`Lab::record`] on the counted clock, but no recording spends time on the host's files,
    /// so images are loaded soon. The runs work in a copy of the lab in the guest's memory, after a
    /// recording of `warm_up` has read what else they need.
    #[track_caller]
    pub fn record_in_memory<const N: usize>(
        &self,
        warm_up: &str,
        runs: [&str; N],
    ) -> [Recording; N] {
        self.record_by(runs, |runs| {
            let script = format!(
                r#"lab=$PWD HOME=/run/lab; cp -r . ~; cd
                sgxprof record -F 9999 -o /run/warm-up.data -- {warm_up} >/dev/null 2>&1
                {runs}
                cp -r .debug *.data *.json *.out "$lab""#
            );
            self.in_guest(counted(), &script);
        })
    }

    /// Like [`Lab::record`], with the script given to `run`.
    #[track_caller]
    pub fn record_by<const N: usize>(
        &self,
        runs: [&str; N],
        run: impl FnOnce(&str),
    ) -> [Recording; N] {
        let line = |(n, arguments)| {
            format!("sgxprof record -o {n}.data --summary {n}.json {arguments} >{n}.out\n")
        };
        run(&runs.iter().enumerate().map(line).collect::<String>());
        std::array::from_fn(|n| Recording {
            profile: self.profile(&format!("{n}.data")),
            summary: self.summary(&format!("{n}.json")),
            output: self.read(&format!("{n}.out")),
        })
    }

    /// What the usual perf finds in `file`.
    #[track_caller]
    pub fn profile(&self, file: &str) -> Profile {
        self.profile_by(&PERF, file)
    }

    #[track_caller]
    pub fn profile_by(&self, perf: &Perf, file: &str) -> Profile {
        self.profile_by_command(perf.command(), file)
    }

    /// `perf` is a command line that ends where perf's subcommand goes.
    #[track_caller]
    pub fn profile_by_command(&self, perf: Command, file: &str) -> Profile {
        let fields = "comm,pid,tid,cpu,misc,time,period,event,ip,sym,dso";
        let arguments =
            ["script", "--ns", "--no-inline", "--max-stack", "4096", "-F", fields, "-i", file];
        Profile::parse(&self.perf(perf, &arguments))
    }

    /// The table of `perf report`, by a function's own time.
    #[track_caller]
    pub fn report(&self, perf: &Perf, file: &str) -> String {
        self.report_with(perf, file, &["--sort", "symbol"])
    }

    #[track_caller]
    pub fn report_with(&self, perf: &Perf, file: &str, options: &[&str]) -> String {
        let usual = ["report", "--stdio", "--no-children", "-g", "none", "-i", file];
        self.perf(perf.command(), &[&usual, options].concat())
    }

    /// What the usual perf prints.
    #[track_caller]
    pub fn perf_output(&self, arguments: &[&str]) -> String {
        self.perf(PERF.command(), arguments)
    }

    #[track_caller]
    fn perf(&self, mut command: Command, arguments: &[&str]) -> String {
        // With no other variable, perf asks no debuginfod server and reads nobody's settings.
        command.env_clear().envs(self.variables.iter().cloned());
        let output = command.current_dir(self.folder.path()).args(arguments).output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "perf {arguments:?}: {}\n{complaints}", output.status);
        print!("{complaints}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    #[track_caller]
    pub fn summary(&self, file: &str) -> Summary {
        let text = self.read(file);
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{file}: {error}\n{text}"))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            self.folder.disable_cleanup(true);
            println!("The test's files are in {}", self.folder.path().display());
        }
    }
}
