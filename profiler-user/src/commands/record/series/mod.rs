//! `--switch-output`: one recording as a series of files, each of which stands alone.

mod disk;
mod finisher;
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
pub use disk::DiskSpace;
pub use rule::SwitchRule;
use sgxprof_core::ids::Time;
use sgxprof_core::text;
use sgxprof_core::text::{counted, printable};
use sgxprof_os::sudo::{IfExists, IfMissing, InvokingUser};
use sgxprof_os::{clock, terminal};
use sgxprof_profile::perf_data::{Finished, Format, Machine, PerfDataSink, Writer};
use sgxprof_profile::schema::{Totals, WrittenFile};
use tokio::signal::unix::{SignalKind, signal};

use self::disk::is_out_of_space;
pub use self::finisher::EndedFile;
use self::finisher::FileFinisher;
use self::folder::{CreatedFile, NameTimestamp, SeriesFolder};
use self::rule::Schedule;
use super::RecordOptions;

/// With more files than this waiting to be closed, the samples wait too.
const MAX_WAITING: usize = 16;

/// The time between two tries to begin a file.
const PAUSE: Duration = Duration::from_secs(1);

/// When SIGUSR1 came, or 0 if it has been answered.
#[derive(Clone, Default)]
pub struct SwitchRequest(Arc<AtomicU64>);

impl SwitchRequest {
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

/// What a recording has written.
#[derive(Debug, Default)]
pub struct WrittenFiles {
    /// The files that are still there, from the oldest on.
    pub kept: Vec<WrittenFile>,
    pub written: u64,
    pub bytes: u64,
    /// This counts the samples of deleted files too.
    pub samples: u64,
    /// Why samples or a file's end are missing.
    pub disk_full: Option<io::Error>,
    pub has_unfinished: bool,
    pub last_pack: Option<String>,
    /// The terminal has had this notice already.
    pub first_failure: Option<String>,
    /// The file of a recording that is no series.
    only: Option<Finished>,
    /// Where that file is in the end.
    pub only_path: Option<PathBuf>,
}

impl WrittenFiles {
    /// Finishes a file and counts it. If there is no room for its end, it is valid even so.
    fn finish_file(&mut self, writer: Writer, machine: &Machine) -> io::Result<Option<Finished>> {
        let (samples, unfinished_len) = (writer.samples(), writer.written_bytes());
        let finished = match writer.finish(machine) {
            Err(error) if is_out_of_space(&error) => {
                self.disk_full = Some(error);
                None
            }
            other => Some(other?),
        };
        self.has_unfinished |= finished.is_none();
        self.written += 1;
        self.samples += samples;
        self.bytes += finished.as_ref().map_or(unfinished_len, |file| file.len);
        Ok(finished)
    }

    /// Says something at once, and keeps the first such thing for the summary.
    fn note(&mut self, text: String) {
        terminal::say(format!("Note: {}", printable(&text)));
        self.first_failure.get_or_insert(text);
    }

    /// Appends the totals to a file that has been counted already.
    fn add_totals(&mut self, file: &mut Finished, totals: &Totals) -> io::Result<()> {
        let before = file.len;
        let added = file.add_totals(&serde_json::to_vec(totals)?);
        self.bytes += file.len - before;
        added
    }

    /// It does nothing for a series, whose files have totals of their own.
    pub fn add_totals_to_only_file(&mut self, totals: &Totals) -> io::Result<()> {
        let Some(mut file) = self.only.take() else { return Ok(()) };
        let added = self.add_totals(&mut file, totals);
        file.trim();
        self.kept[0].bytes = file.len;
        added
    }

    /// The file to read first: the latest that has samples.
    pub fn latest(&self) -> Option<&Path> {
        let file = self.kept.iter().rfind(|file| file.samples > 0).or(self.kept.last());
        file.map(|file| file.path.as_ref())
    }

    /// The end of the sentence "Wrote samples to ...".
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
            1 => format!("One is kept: {last}"),
            all if all == self.written => format!("{first} to {last}"),
            some => format!("{} are kept: {first} to {last}", text::grouped(some)),
        })
    }
}

/// Where the writer's records go.
pub enum Output {
    One { path: PathBuf, file: File, has_pack: bool, user: InvokingUser, machine: Machine },
    Series(Series),
}

pub struct Series {
    folder: Arc<SeriesFolder>,
    format: Format,
    machine: Machine,
    schedule: Schedule,
    request: SwitchRequest,
    named: NameTimestamp,
    open: (File, CreatedFile),
    is_first: bool,
    /// When the next file last could not be begun.
    failed: Option<Time>,
    to_finisher: SyncSender<(EndedFile, Totals)>,
    finisher: Option<JoinHandle<Result<WrittenFiles>>>,
}

impl Output {
    /// Creates the first file.
    pub fn create(
        options: &RecordOptions,
        user: &InvokingUser,
        machine: Machine,
        request: SwitchRequest,
    ) -> Result<(Self, Writer)> {
        let cannot_write = |error| anyhow!("cannot write {}: {error}", options.output.display());
        let format = options.format();
        let Some(rule) = options.switch_output else {
            let had_file = options.output.is_file();
            let file = user.create(&options.output, IfExists::KeepAsOld)?;
            let writer = new_writer(&file, format, &machine)
                .inspect_err(|_| drop(take_back(&options.output, had_file, user)));
            let (path, user) = (options.output.clone(), user.clone());
            let output = Self::One { path, file, has_pack: options.pack, user, machine };
            return Ok((output, writer.map_err(cannot_write)?));
        };
        let folder = Arc::new(SeriesFolder::of(&options.output, user)?);
        let mut named = NameTimestamp::default().next(Duration::ZERO);
        let open = folder.create_at(&mut named)?;
        let writer = new_writer(&open.0, format, &machine);
        let writer = writer.inspect_err(|_| drop(folder.remove(&open.1))).map_err(cannot_write)?;
        let finisher = FileFinisher::new(Arc::clone(&folder), machine.clone(), options);
        let (to_finisher, waiting) = mpsc::sync_channel(MAX_WAITING);
        let thread = thread::Builder::new().name("sgxprof-close".into());
        let series = Series {
            folder,
            format,
            machine,
            schedule: Schedule::new(rule, clock::now()),
            request,
            named,
            open,
            is_first: true,
            failed: None,
            to_finisher,
            finisher: Some(thread.spawn(move || finisher.run(waiting))?),
        };
        Ok((Self::Series(series), writer))
    }

    pub fn is_series(&self) -> bool {
        matches!(self, Self::Series(_))
    }

    /// Whether what happens at `time` belongs into the next file.
    pub fn is_due(&mut self, time: Time, writer: &Writer) -> bool {
        let Self::Series(series) = self else { return false };
        if series.failed.is_some_and(|failed| time < failed.plus(PAUSE)) {
            return false;
        }
        // Empty files would push out those worth keeping. But a user who sends the signal waits for one.
        let is_due = series.schedule.is_due(time, writer.bytes()) && writer.samples() > 0;
        series.request.take_if_before(time) || is_due
    }

    /// Begins the next file, and returns the one that has ended. If none can begin, the open one goes on.
    pub fn switch(
        &mut self,
        time: Time,
        sink: &mut PerfDataSink,
        is_flushed: bool,
    ) -> Option<EndedFile> {
        let Self::Series(series) = self else { return None };
        let next = if is_flushed { series.begin(time) } else { Err(anyhow!("the disk is full")) };
        let complain = |error: &anyhow::Error| {
            if series.failed.replace(time).is_none() {
                let why = printable(&format!("{error:#}"));
                terminal::say(format!(
                    "Note: Recording goes on in the current file, since no new one can begin: {why}."
                ));
            }
        };
        let (next_writer, next) = next.inspect_err(complain).ok()?;
        let (writer, names) = sink.switch_file(next_writer);
        let (file, created) = std::mem::replace(&mut series.open, next);
        (series.is_first, series.failed) = (false, None);
        Some(EndedFile { writer, file, created, names: Some(names) })
    }

    pub fn finish_ended(&mut self, file: EndedFile, totals: Totals) -> Result<()> {
        if let Self::Series(series) = self
            && series.to_finisher.send((file, totals)).is_err()
        {
            join(series.finisher.take())?;
        }
        Ok(())
    }

    /// Closes the last file, whose names must be in the cache by now. Only a series has `totals` yet.
    pub fn finish(self, writer: Writer, totals: Option<Totals>) -> Result<WrittenFiles> {
        match self {
            Self::One { mut path, file, has_pack, user, machine } => {
                let (samples, mut files) = (writer.samples(), WrittenFiles::default());
                files.only = files.finish_file(writer, &machine)?;
                if let Some(now) = user.find_again(&file, &path)? {
                    if let Some((finished, copy)) = files.only.as_mut().zip(now.copy) {
                        finished.move_to(copy);
                    }
                    files.note(now.notice);
                    path = now.path;
                }
                let text = |path: &Path| path.to_string_lossy().into_owned();
                let pack = has_pack.then(|| text(&sgxprof_profile::pack::default_path(&path)));
                files.only_path = Some(path.clone());
                let path = text(&path);
                files.kept.push(WrittenFile { path, bytes: files.bytes, samples, pack });
                Ok(files)
            }
            Self::Series(Series { folder, open, is_first, to_finisher, finisher, .. }) => {
                let (file, created) = open;
                let totals = totals.unwrap_or_default();
                let has_events = totals.events.values().any(|event| !event.rows.is_empty());
                if writer.samples() > 0 || has_events || !totals.lost.is_empty() || is_first {
                    let last = EndedFile { writer, file, created, names: None };
                    // If the finisher is gone, it has left the reason.
                    let _ = to_finisher.send((last, totals));
                } else {
                    folder.remove(&created)?;
                }
                drop(to_finisher);
                join(finisher)
            }
        }
    }
}

impl Series {
    fn begin(&mut self, time: Time) -> Result<(Writer, (File, CreatedFile))> {
        self.named = self.named.next(clock::now().since(time));
        let (file, created) = self.folder.create_at(&mut self.named)?;
        let writer = new_writer(&file, self.format, &self.machine)
            .inspect_err(|_| drop(self.folder.remove(&created)))
            .with_context(|| {
                format!("cannot write {}", self.folder.path_of(&created.name).display())
            })?;
        Ok((writer, (file, created)))
    }
}

fn new_writer(file: &File, format: Format, machine: &Machine) -> io::Result<Writer> {
    let mut writer = Writer::new(file.try_clone()?, format, machine)?;
    writer.reserve().map(|()| writer)
}

/// Removes a file that could not begin. The next try would keep it in place of a recording.
fn take_back(path: &Path, had_file: bool, user: &InvokingUser) -> Result<()> {
    let folder = user.folder(path.parent().unwrap_or(path), IfMissing::Refuse)?;
    let path = folder.path_of(path.file_name().unwrap_or_default());
    match had_file {
        true => fs::rename(path.with_added_extension("old"), path)?,
        false if path.is_file() => fs::remove_file(path)?,
        false => {}
    }
    Ok(())
}

fn join(finisher: Option<JoinHandle<Result<WrittenFiles>>>) -> Result<WrittenFiles> {
    let ended = finisher.and_then(|thread| thread.join().ok());
    ended.unwrap_or_else(|| Err(anyhow!("the thread that closes files has crashed")))
}
