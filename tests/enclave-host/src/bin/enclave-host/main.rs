//! Runs a workload of `tests/enclaves` in an enclave.

mod calls;

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use enclave_host::{Access, Enclave, EntryFunction, Layout, Offset, PAGE, Placement, Tcs};

use crate::calls::{Caller, FreshPages, host_ecall};

/// Runs a workload in a test enclave, until a limit is reached or the process is ended.
///
/// It prints the enclave's base and size, "ready" once every thread has been inside, and at the end
/// the rounds done, a checksum and its own CPU time.
#[derive(Parser)]
struct Options {
    /// The enclave's ELF file
    image: PathBuf,
    /// The workload's name, such as shares or demo
    workload: String,
    /// The workload's parameter, such as the depth of recursion; 0 is its default
    #[arg(long, default_value_t = 0)]
    parameter: u64,
    /// Stop after this many rounds on each thread
    #[arg(long)]
    rounds: Option<u64>,
    /// Stop this long after "ready"
    #[arg(long, value_parser = seconds, conflicts_with = "until_eof")]
    seconds: Option<Duration>,
    /// Stop when standard input ends
    #[arg(long)]
    until_eof: bool,
    /// After "ready", replace the process by the command in the next line of standard input
    #[arg(long, conflicts_with_all = ["seconds", "until_eof"])]
    exec_input: bool,
    /// Enter only after a line of standard input, or its end
    #[arg(long)]
    on_input: bool,
    /// Map the gap below the image, so that the enclave can accept pages there
    #[arg(long, conflicts_with = "base_zero")]
    map_gap: bool,
    /// Make a mapping of each page of that gap
    #[arg(long, requires = "map_gap")]
    by_page: bool,
    /// Close the enclave's descriptor of the SGX device once it is mapped
    #[arg(long)]
    close_device: bool,
    /// End the main thread before "ready", and work on the others
    #[arg(long)]
    end_main_thread: bool,
    /// Leave the enclave and enter it again after this many rounds
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    rounds_per_ecall: Option<u64>,
    /// Enter by an ENCLU in this program, not through the vDSO
    #[arg(long)]
    own_enclu: bool,
    /// Put the enclave's base at address 0; give --image-gap-pages 16 or more with it
    #[arg(long)]
    base_zero: bool,
    /// Run the workload in a second enclave at the same time
    #[arg(long, value_name = "IMAGE")]
    beside: Option<PathBuf>,
    /// Afterwards, destroy the enclave and run the workload in another
    #[arg(long, value_name = "IMAGE")]
    then: Option<PathBuf>,
    /// Leave the work to a child that inherits the enclave
    #[arg(long, conflicts_with_all = ["beside", "then"])]
    fork: bool,
    /// Keep mapping and unmapping host memory on another thread, as an allocator may
    #[arg(long)]
    churn: bool,
    /// A file for the workload `plugins` to load
    #[arg(long)]
    plugin: Vec<PathBuf>,
    #[command(flatten)]
    layout: Layout,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// What the threads share.
struct Job<'a> {
    options: &'a Options,
    stop: Arc<AtomicBool>,
    workload: CString,
    entry_function: EntryFunction,
    entered: Barrier,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if !options.end_main_thread {
        return run_all(&options);
    }
    thread::spawn(move || {
        while fs::read_link("/proc/self/exe").is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
        let result = run_all(&options).inspect_err(|error| eprintln!("{error:#}"));
        std::process::exit(result.is_err().into())
    });
    // SAFETY: this ends the calling thread alone, and no other borrows from its stack.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!("the thread has ended")
}

fn run_all(options: &Options) -> Result<()> {
    if options.churn {
        thread::spawn(|| {
            while FreshPages::new(1).is_ok() {
                thread::sleep(Duration::from_micros(500));
            }
        });
    }
    thread::scope(|scope| {
        let beside = options.beside.as_ref().map(|image| scope.spawn(|| run(options, image)));
        run(options, &options.image)?;
        beside.map_or(Ok(()), |thread| thread.join().expect("a thread panicked"))
    })?;
    options.then.as_ref().map_or(Ok(()), |image| run(options, image))
}

fn run(options: &Options, image: &Path) -> Result<()> {
    let path = image.display();
    let file = fs::read(image).with_context(|| format!("cannot read {path}"))?;
    let plan = options.layout.plan(&file).with_context(|| format!("cannot lay out {path}"))?;
    let placement = if options.base_zero { Placement::AtZero } else { Placement::Anywhere };
    let enclave = Enclave::load(&plan, placement)?;
    if options.map_gap {
        let gap = u64::from(options.layout.image_gap_pages) * PAGE;
        let step = if options.by_page { PAGE } else { gap };
        for start in (0..gap).step_by(step as usize) {
            enclave.map(Offset(start), step, Access::ReadWrite)?;
        }
    }
    if options.close_device {
        close_device()?;
    }
    println!("base {}\nsize {}", enclave.address(Offset(0)), enclave.size());
    if options.on_input {
        io::stdin().read_line(&mut String::new())?;
    }
    if options.fork && forked_and_waited()? {
        return Ok(());
    }

    let job = &Job {
        stop: Arc::default(),
        workload: CString::new(options.workload.as_str())?,
        entry_function: if options.own_enclu {
            EntryFunction::own_enclu()
        } else {
            EntryFunction::vdso()?
        },
        entered: Barrier::new(enclave.threads().len()),
        options,
    };
    let results: Vec<_> = thread::scope(|scope| {
        let threads =
            enclave.threads().iter().map(|&tcs| scope.spawn(move || host_thread(job, tcs)));
        let threads: Vec<_> = threads.collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).collect()
    });
    let (mut rounds, mut checksum) = (0, 0_u64);
    for result in results {
        let outcome = result?;
        rounds += outcome.rounds;
        checksum = checksum.wrapping_add(outcome.checksum);
    }
    println!("rounds {rounds}\nchecksum {checksum}\ncpu_seconds {}", cpu_time().as_secs_f64());
    Ok(())
}

/// Puts another file in its place, since the loader closes that number later.
fn close_device() -> Result<()> {
    let other = fs::File::open("/dev/null")?;
    for link in fs::read_dir("/proc/self/fd")? {
        let link = link?;
        if fs::read_link(link.path())?.ends_with("sgx_enclave") {
            let number = link.file_name().to_string_lossy().parse()?;
            // SAFETY: the number stays open, so its owner can still close it.
            ensure!(unsafe { libc::dup2(other.as_raw_fd(), number) } == number, "dup2 has failed");
        }
    }
    Ok(())
}

/// Returns false in the child, and true in the parent once the child has succeeded.
fn forked_and_waited() -> Result<bool> {
    // SAFETY: the process has no other thread yet.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
    let mut status = 0;
    // SAFETY: `status` is a live integer.
    let succeeded = child == 0 || unsafe { libc::waitpid(child, &mut status, 0) } == child;
    ensure!(succeeded && status == 0, "the child has failed");
    Ok(child != 0)
}

struct Outcome {
    rounds: u64,
    checksum: u64,
}

// Tests look for this name in call chains.
#[unsafe(no_mangle)]
#[inline(never)]
fn host_thread(job: &Job, tcs: Tcs) -> Result<Outcome> {
    let options = job.options;
    let mut caller =
        Caller::new(job.entry_function, tcs, &job.workload, options.parameter, &job.stop);
    caller.plugins = options.plugin.iter().map(fs::read).collect::<io::Result<_>>()?;
    let first_visit = host_ecall(&mut caller, 0);
    let speaks = job.entered.wait().is_leader();
    first_visit?;
    if speaks {
        println!("ready");
        stop_later(options, Arc::clone(&job.stop));
    }
    let (mut rounds, limit) = (0, options.rounds.unwrap_or(u64::MAX));
    while rounds < limit && !job.stop.load(Ordering::Relaxed) {
        rounds +=
            host_ecall(&mut caller, options.rounds_per_ecall.unwrap_or(limit).min(limit - rounds))?;
    }
    Ok(Outcome { rounds, checksum: caller.checksum() })
}

fn stop_later(options: &Options, stop: Arc<AtomicBool>) {
    let Options { seconds, until_eof, exec_input, .. } = *options;
    // A new thread maps memory, which holds up a profiler's reads for most of a short workload.
    if seconds.is_none() && !until_eof && !exec_input {
        return;
    }
    thread::spawn(move || {
        match seconds {
            Some(time) => thread::sleep(time),
            // An error ends the input too.
            None if until_eof => drop(io::copy(&mut io::stdin(), &mut io::sink())),
            None => {
                let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
                let mut words = line.split_whitespace();
                let error = Command::new(words.next().unwrap_or_default()).args(words).exec();
                eprintln!("cannot run {line}: {error}");
            }
        }
        stop.store(true, Ordering::Relaxed);
    });
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a live timespec.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    assert_eq!(status, 0, "Linux has a CPU clock for every process");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
