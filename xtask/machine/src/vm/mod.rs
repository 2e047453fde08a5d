//! Describes an emulated machine, and runs one command on it.

mod initramfs;
mod kernel;
mod modules;
mod outcome;
mod parts;
mod qemu;
mod saved;
mod session;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use guest_init::Job;

use self::kernel::Kernel;
pub use self::kernel::KernelChoice;
pub use self::outcome::{DeadlinePassed, Outcome};
use self::parts::Parts;
use self::qemu::RunFiles;
use crate::{cache_dir, target_dir, workspace_root};

const MOST_CPUS: u32 = 64;
/// Each takes a PCI slot.
const MOST_WRITABLE_FOLDERS: usize = 20;
/// The host's variables that the command inherits, besides `PATH`.
const INHERITED: [&str; 5] = ["LANG", "LC_ALL", "TERM", "TZ", "RUST_BACKTRACE"];

/// An x86-64 machine with SGX, which sees the host's files at their own paths.
///
/// It can write to the checkout, cargo's target folder, the working folder and any folder given to
/// [`Vm::writable`]. Each [`Vm::run`] begins with a machine that has just booted.
#[derive(Clone, Debug)]
#[must_use]
pub struct Vm {
    kernel: KernelChoice,
    cpus: Option<u32>,
    count_instructions: bool,
    slow_clock: bool,
    transition_cost: u32,
    epc_mib: u32,
    memory_mib: u32,
    deadline: Duration,
    kernel_args: Vec<String>,
    modules: Vec<String>,
    env: Vec<(OsString, OsString)>,
    folder: PathBuf,
    writable: Vec<PathBuf>,
    stream_output: bool,
    share_boot: bool,
}

impl Default for Vm {
    fn default() -> Self {
        Self::new()
    }
}

impl Vm {
    pub const DEFAULT_EPC_MIB: u32 = 128;
    pub const DEFAULT_MEMORY_MIB: u32 = 2048;
    /// A cost for [`Vm::slow_transitions`] of the order that is reported for hardware.
    pub const TRANSITION_COST: u32 = 4000;

    pub fn new() -> Self {
        Self {
            kernel: KernelChoice::usual(),
            cpus: None,
            count_instructions: false,
            slow_clock: false,
            transition_cost: 0,
            epc_mib: Self::DEFAULT_EPC_MIB,
            memory_mib: Self::DEFAULT_MEMORY_MIB,
            deadline: Duration::from_secs(600),
            kernel_args: Vec::new(),
            modules: Vec::new(),
            env: Vec::new(),
            folder: ".".into(),
            writable: Vec::new(),
            stream_output: false,
            share_boot: false,
        }
    }

    /// The Debian kernel series: `5.10`, `6.1`, `6.12`, `6.18`, or `7` for the newest 7.x.
    pub fn kernel(self, series: &str) -> Self {
        self.kernel_choice(KernelChoice::Series(series.to_owned()))
    }

    /// The default is `$SGXPROF_KERNEL_FILE`, or the series `$SGXPROF_KERNEL`, or 6.12.
    pub fn kernel_choice(mut self, kernel: KernelChoice) -> Self {
        self.kernel = kernel;
        self
    }

    /// The default is 2, or 1 with counted instructions.
    pub fn cpus(mut self, count: u32) -> Self {
        self.cpus = Some(count);
        self
    }

    /// Makes each instruction last one guest nanosecond, whatever the load on the host.
    pub fn count_instructions(mut self) -> Self {
        self.count_instructions = true;
        self
    }

    /// Makes the guest's time pass at a quarter of the host's, so that its CPUs seem that much faster.
    pub fn slow_clock(mut self) -> Self {
        self.slow_clock = true;
        self
    }

    /// Makes EENTER, ERESUME and EEXIT last `instructions` longer. An interrupt that falls due
    /// meanwhile lands on the next instruction.
    pub fn slow_transitions(mut self, instructions: u32) -> Self {
        self.transition_cost = instructions;
        self
    }

    pub fn epc_mib(mut self, size: u32) -> Self {
        self.epc_mib = size;
        self
    }

    /// The size of all memory, the EPC included.
    pub fn memory_mib(mut self, size: u32) -> Self {
        self.memory_mib = size;
        self
    }

    /// How long the machine may run, by the host's clock. The default is 10 minutes.
    pub fn deadline(mut self, time: Duration) -> Self {
        self.deadline = time;
        self
    }

    pub fn kernel_arg(mut self, arg: &str) -> Self {
        self.kernel_args.push(arg.to_owned());
        self
    }

    /// Loads a module of the guest's kernel. The guest cannot load one by itself.
    pub fn module(mut self, name: &str) -> Self {
        self.modules.push(name.to_owned());
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// The command's working folder. The default is the caller's.
    pub fn current_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.folder = folder.as_ref().into();
        self
    }

    /// Lets the guest write to the host's `folder`.
    pub fn writable(mut self, folder: impl AsRef<Path>) -> Self {
        self.writable.push(folder.as_ref().into());
        self
    }

    /// Passes the command's output on as it comes, instead of keeping it in the [`Outcome`].
    pub fn stream_output(mut self) -> Self {
        self.stream_output = true;
        self
    }

    /// Saves the machine once it has booted. This run and the process's later ones on a like
    /// machine resume from there, which takes a fraction of the time.
    pub fn share_boot(mut self) -> Self {
        self.share_boot = true;
        self
    }

    /// Downloads and builds what the machine needs, and does not boot it.
    pub fn prepare(&self) -> Result<()> {
        Kernel::get(&self.kernel)?;
        Parts::get().map(drop)
    }

    /// Boots the machine and runs `command` as root, with no input. What is missing is downloaded
    /// or built first, which does not count against the deadline.
    ///
    /// A command that fails is an [`Outcome`] too. An error means that the machine did not start,
    /// that it crashed, or that the [`DeadlinePassed`].
    pub fn run(&self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Outcome> {
        self.check_limits()?;
        let job = self.job(command.into_iter().map(|word| word.as_ref().into()).collect())?;
        let kernel = Kernel::get(&self.kernel)?;
        let modules = kernel.modules(&self.modules)?;
        let parts = Parts::get()?;

        let files = RunFiles::new()?;
        initramfs::write(&files.initramfs, &parts.init, &modules)?;
        let command = || qemu::command(self, parts, &kernel, &job, &files);
        let mut qemu = command();
        if self.share_boot {
            qemu.args(["-incoming", &saved::after_boot(self, &job, command(), &files)?]);
        }
        qemu.args(["-chardev", "stdio,id=port,signal=off"]);
        session::run(qemu, self, &job, &files)
    }

    pub fn cpu_count(&self) -> u32 {
        self.cpus.unwrap_or(if self.count_instructions { 1 } else { 2 })
    }

    fn check_limits(&self) -> Result<()> {
        ensure!(
            (1..=MOST_CPUS).contains(&self.cpu_count()),
            "the machine takes 1 to {MOST_CPUS} CPUs"
        );
        // QEMU then runs all CPUs on one thread, and tells a plugin the wrong one.
        ensure!(
            !self.count_instructions || self.cpu_count() == 1,
            "instructions can be counted on one CPU only"
        );
        ensure!(
            !(self.count_instructions && self.slow_clock),
            "a clock that counts instructions cannot be slowed"
        );
        let (largest, least) = (qemu::LARGEST_EPC_MIB, qemu::LEAST_MEMORY_MIB);
        ensure!((1..=largest).contains(&self.epc_mib), "the EPC takes 1 to {largest} MiB");
        ensure!(self.memory_mib >= least, "the machine needs at least {least} MiB of memory");
        Ok(())
    }

    fn job(&self, command: Vec<OsString>) -> Result<Job> {
        ensure!(!command.is_empty(), "no command was given");
        let mut path = env::var_os("PATH").unwrap_or_default();
        path.push(format!(":/usr/sbin:/usr/bin:/sbin:/bin:{}", Job::TOOLS));
        let mut env: Vec<(OsString, OsString)> = vec![
            ("PATH".into(), path),
            ("HOME".into(), Job::HOME.into()),
            ("USER".into(), "root".into()),
            ("CARGO_TARGET_DIR".into(), target_dir().into()),
            ("SGXPROF_CACHE".into(), cache_dir()?.into()),
        ];
        env.extend(INHERITED.iter().filter_map(|name| Some((name.into(), env::var_os(name)?))));
        env.extend_from_slice(&self.env);
        let words = (env.iter().flat_map(|(name, value)| [name, value])).chain(&command);
        ensure!(
            words.flat_map(|word| word.as_encoded_bytes()).all(|&byte| byte != 0),
            "the command or its environment holds a NUL byte"
        );
        Ok(Job {
            writable: self.writable_folders()?,
            folder: real_folder(&self.folder)?,
            env,
            command,
            settle: self.count_instructions,
            unix_seconds: SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(),
        })
    }

    /// The folders to share, less those that lie in another.
    fn writable_folders(&self) -> Result<Vec<PathBuf>> {
        fs::create_dir_all(target_dir())?;
        let mut folders = [workspace_root(), &target_dir(), &self.folder]
            .into_iter()
            .chain(self.writable.iter().map(PathBuf::as_path))
            .map(real_folder)
            .collect::<Result<Vec<_>>>()?;
        // The guest has its own of these, and the root stays read-only.
        folders.retain(|folder| {
            !["/", "/dev", "/run"].iter().any(|own| folder == Path::new(own))
                && !["/proc", "/sys"].iter().any(|own| folder.starts_with(own))
        });
        folders.sort();
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        ensure!(
            folders.len() <= MOST_WRITABLE_FOLDERS,
            "at most {MOST_WRITABLE_FOLDERS} folders can be writable; name one that holds several"
        );
        Ok(folders)
    }
}

fn real_folder(path: &Path) -> Result<PathBuf> {
    let problem = || format!("cannot share {} with the guest", path.display());
    let real = path.canonicalize().with_context(problem)?;
    ensure!(real.is_dir(), "{}: it is not a folder", problem());
    Ok(real)
}
