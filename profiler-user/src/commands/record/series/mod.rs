//! `--switch-output`: one recording as a series of files, each of which stands alone.

mod closer;
mod disk;
mod folder;
mod rule;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use disk::Disk;
pub use rule::SwitchRule;
use serde::Serialize;
use sgxprof_core::ids::Time;
use sgxprof_core::text;
use sgxprof_core::text::{counted, printable};
use sgxprof_os::sudo::{Existing, InvokingUser, Missing};
use sgxprof_os::{clock, terminal};
use sgxprof_profile::perf_data::{Finished, Machine, Stored, Writer};
use tokio::signal::unix::{SignalKind, signal};

use self::closer::{Closer, Full};
use self::disk::is_shortage;
use self::folder::{Folder, Made, NameTime};
use self::rule::Schedule;
use super::RecordOptions;

/// With more files than this waiting to be closed, the collector waits too.
const MAX_WAITING: usize = 16;

/// The time between two tries to begin a file.
const PAUSE: Duration = Duration::from_secs(1);

/// When SIGUSR1 came, or 0 if it has been answered.
#[derive(Clone, Default)]
pub struct Request(Arc<AtomicU64>);

impl Request {
    /// From now on SIGUSR1 does not kill us, whatever the options are. Nor does `ulimit -f`.
    pub fn listen(options: &RecordOptions) -> Result<Self> {
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let mut signals = signal(SignalKind::user_defined1())?;
        let (request, switches) = (Self::default(), options.switch_output.is_some());
        let asked = Arc::clone(&request.0);
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                asked.store(clock::now().0, Ordering::Relaxed);
                if !switches {
                    terminal::say("Note: SIGUSR1 begins a new file only with --switch-output.");
                }
            }
        });
        Ok(request)
    }

    fn take_if_before(&self, time: Time) -> bool {
        let answer = |asked| (1..=time.0).contains(&asked).then_some(0);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, answer).is_ok()
    }
}

#[derive(Debug, Serialize)]
pub struct FileFacts {
    pub path: String,
    bytes: u64,
    samples: u64,
    pack: Option<String>,
}

/// What a recording has written.
#[derive(Debug, Default, Serialize)]
pub struct Files {
    /// Those that are still there, from the oldest.
    #[serde(rename = "files")]
    kept: Vec<FileFacts>,
    #[serde(rename = "files_written")]
    written: u64,
    pub bytes: u64,
    /// Those of deleted files too.
    #[serde(skip)]
    pub samples: u64,
    /// Why samples or a file's end are missing.
    #[serde(skip)]
    pub shortage: Option<io::Error>,
    #[serde(skip)]
    pub is_unfinished: bool,
    #[serde(skip)]
    pub last_pack: Option<String>,
    /// It has been shown already.
    #[serde(skip)]
    pub first_failure: Option<String>,
    /// The file of a recording that is no series.
    #[serde(skip)]
    only: Option<Finished>,
    /// Where that is in the end.
    #[serde(skip)]
    pub only_path: Option<PathBuf>,
}

impl Files {
    /// Finishes a file, unless there is no room for that. It is valid even then.
    fn count(&mut self, writer: Writer, machine: &Machine) -> io::Result<Option<Finished>> {
        let (samples, unfinished_len) = (writer.samples(), writer.written_bytes());
        let finished = match writer.finish(machine) {
            Err(error) if is_shortage(&error) => {
                self.shortage = Some(error);
                None
            }
            other => Some(other?),
        };
        self.is_unfinished |= finished.is_none();
        self.written += 1;
        self.samples += samples;
        self.bytes += finished.as_ref().map_or(unfinished_len, |it| it.len);
        Ok(finished)
    }

    /// Says something at once, and keeps the first such thing for the summary.
    fn note(&mut self, text: String) {
        terminal::say(format!("Note: {}", printable(&text)));
        self.first_failure.get_or_insert(text);
    }

    /// The totals are those of the whole run, so no file of a series gets them.
    pub fn add_totals(&mut self, json: &[u8]) -> io::Result<()> {
        let (Some(file), [facts]) = (&mut self.only, &mut self.kept[..]) else { return Ok(()) };
        let added = file.add_totals(json);
        file.trim();
        (facts.bytes, self.bytes) = (file.len, file.len);
        added
    }

    /// The one to read first: the latest that has samples.
    pub fn latest(&self) -> Option<&Path> {
        let file = self.kept.iter().rfind(|it| it.samples > 0).or(self.kept.last());
        file.map(|it| it.path.as_ref())
    }

    /// Words that follow "Wrote samples to".
    pub fn describe(&self) -> String {
        match &self.kept[..] {
            [only] if self.written == 1 => printable(&only.path),
            _ => counted(self.written, "file"),
        }
    }

    /// A line of the summary, if there was more than one.
    pub fn range(&self) -> Option<String> {
        let (first, last) = self.kept.first().zip(self.kept.last()).filter(|_| self.written > 1)?;
        let (first, last) = (printable(&first.path), printable(&last.path));
        Some(match self.kept.len() as u64 {
            1 => format!("  One is kept: {last}"),
            all if all == self.written => format!("  {first} to {last}"),
            some => format!("  {} are kept: {first} to {last}", text::grouped(some)),
        })
    }
}

/// Where the writer's records go.
pub enum Output {
    One { path: PathBuf, file: File, has_pack: bool, user: InvokingUser, machine: Machine },
    Series(Series),
}

type NewWriter = Box<dyn Fn(File) -> io::Result<Writer> + Send>;

pub struct Series {
    folder: Arc<Folder>,
    new_writer: NewWriter,
    schedule: Schedule,
    request: Request,
    named: NameTime,
    open: (File, Made),
    is_first: bool,
    /// When the next file last could not be begun.
    failed: Option<Time>,
    full: SyncSender<Full>,
    closer: Option<JoinHandle<Result<Files>>>,
}

impl Output {
    /// Creates the first file. `new_writer` begins each one.
    pub fn create(
        options: &RecordOptions,
        user: &InvokingUser,
        machine: Machine,
        request: Request,
        new_writer: impl Fn(File) -> io::Result<Writer> + Send + 'static,
    ) -> Result<(Self, Writer)> {
        let cannot_write = |error| anyhow!("cannot write {}: {error}", options.output.display());
        let introduced = machine.clone();
        let new_writer = move |file| {
            let mut writer = new_writer(file)?.introduce(&introduced)?;
            writer.reserve().map(|()| writer)
        };
        let Some(rule) = options.switch_output else {
            let had_file = options.output.is_file();
            let file = user.create(&options.output, Existing::KeepAsOld)?;
            let writer = (file.try_clone().and_then(new_writer))
                .inspect_err(|_| drop(take_back(&options.output, had_file, user)));
            let (path, user) = (options.output.clone(), user.clone());
            let output = Self::One { path, file, has_pack: options.pack, user, machine };
            return Ok((output, writer.map_err(cannot_write)?));
        };
        let folder = Arc::new(Folder::of(&options.output, user)?);
        let mut named = NameTime::default().next(Duration::ZERO);
        let open = folder.create_at(&mut named)?;
        let writer = open.0.try_clone().and_then(&new_writer);
        let writer = writer.inspect_err(|_| drop(folder.remove(&open.1))).map_err(cannot_write)?;
        let packs_for = options.pack.then(|| user.clone());
        let closer = Closer::new(Arc::clone(&folder), machine, options.switch_max_files, packs_for);
        let (full, waiting) = mpsc::sync_channel(MAX_WAITING);
        let thread = thread::Builder::new().name("sgxprof-close".into());
        let series = Series {
            folder,
            new_writer: Box::new(new_writer),
            schedule: Schedule::new(rule, clock::now()),
            request,
            named,
            open,
            is_first: true,
            failed: None,
            full,
            closer: Some(thread.spawn(move || closer.run(waiting))?),
        };
        Ok((Self::Series(series), writer))
    }

    /// Begins the next file if what happens at `time` belongs there, and says whether it has.
    /// `end` adds the last records of the file that ends, and sees to its names.
    pub fn switch_if_due(
        &mut self,
        time: Time,
        writer: &mut Writer,
        disk: &mut Disk,
        end: impl FnOnce(&mut Writer) -> Stored,
    ) -> Result<bool> {
        let Self::Series(series) = self else { return Ok(false) };
        if series.failed.is_some_and(|it| time < it.plus(PAUSE)) {
            return Ok(false);
        }
        // Empty files would push out those worth keeping. But who asks for a file waits for one.
        let is_due = series.schedule.is_due(time, writer.bytes()) && writer.samples() > 0;
        if !(series.request.take_if_before(time) || is_due) {
            return Ok(false);
        }
        let next =
            if disk.flush(writer)? { series.begin(time) } else { Err(anyhow!("the disk is full")) };
        let (next_writer, next) = match next {
            Ok(next) => next,
            Err(error) => {
                if series.failed.replace(time).is_none() {
                    let why = printable(&format!("{error:#}"));
                    terminal::say(format!(
                        "Note: The open file goes on, since no new one can begin: {why}."
                    ));
                }
                return Ok(false);
            }
        };
        let stored = Some(end(writer));
        let writer = std::mem::replace(writer, next_writer);
        let (file, made) = std::mem::replace(&mut series.open, next);
        (series.is_first, series.failed) = (false, None);
        if series.full.send(Full { writer, file, made, stored }).is_err() {
            join(series.closer.take())?;
        }
        Ok(true)
    }

    /// Closes the last file, whose names must be in the cache by now.
    pub fn finish(self, writer: Writer) -> Result<Files> {
        match self {
            Self::One { mut path, file, has_pack, user, machine } => {
                let (samples, mut files) = (writer.samples(), Files::default());
                files.only = files.count(writer, &machine)?;
                if let Some(now) = user.find_again(&file, &path)? {
                    files.only.iter_mut().zip(now.copy).for_each(|(it, copy)| it.move_to(copy));
                    files.note(now.notice);
                    path = now.path;
                }
                let text = |path: &Path| path.to_string_lossy().into_owned();
                let pack = has_pack.then(|| text(&sgxprof_profile::pack::default_path(&path)));
                files.only_path = Some(path.clone());
                let path = text(&path);
                files.kept.push(FileFacts { path, bytes: files.bytes, samples, pack });
                Ok(files)
            }
            Self::Series(Series { folder, open: (file, made), is_first, full, closer, .. }) => {
                if writer.samples() > 0 || is_first {
                    // If the closer is gone, it has left the reason.
                    let _ = full.send(Full { writer, file, made, stored: None });
                } else {
                    folder.remove(&made)?;
                }
                drop(full);
                join(closer)
            }
        }
    }
}

impl Series {
    fn begin(&mut self, time: Time) -> Result<(Writer, (File, Made))> {
        self.named = self.named.next(clock::now().since(time));
        let (file, made) = self.folder.create_at(&mut self.named)?;
        let writer = (file.try_clone().and_then(&self.new_writer))
            .inspect_err(|_| drop(self.folder.remove(&made)))
            .with_context(|| {
                format!("cannot write {}", self.folder.path_of(&made.name).display())
            })?;
        Ok((writer, (file, made)))
    }
}

/// Removes a file that could not begin. The next try would keep it in place of a recording.
fn take_back(path: &Path, had_file: bool, user: &InvokingUser) -> Result<()> {
    let folder = user.folder(path.parent().unwrap_or(path), Missing::Refuse)?;
    let path = folder.path_of(path.file_name().unwrap_or_default());
    match had_file {
        true => fs::rename(path.with_added_extension("old"), path)?,
        false if path.is_file() => fs::remove_file(path)?,
        false => {}
    }
    Ok(())
}

fn join(closer: Option<JoinHandle<Result<Files>>>) -> Result<Files> {
    let ended = closer.and_then(|thread| thread.join().ok());
    ended.unwrap_or_else(|| Err(anyhow!("the thread that closes files has crashed")))
}
