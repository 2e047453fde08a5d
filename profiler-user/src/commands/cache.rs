//! `sgxprof cache`: shows and prunes perf's build-id cache. docs/commands.md describes it.

use std::cmp::Reverse;
use std::iter::once;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sgxprof_core::text::{counted, printable, size};
use sgxprof_core::units;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::terminal;
use sgxprof_profile::perf_data::{CacheEntry, CacheFolder, CacheListing};

const DAY: Duration = Duration::from_secs(86_400);

/// What `prune` keeps if it is given no limit.
const DEFAULT_AGE: Duration = DAY.saturating_mul(30);
const DEFAULT_BYTES: u64 = 4 << 30;

const MAX_SHOWN: usize = 10;

/// Show or prune the build-id cache, which keeps the symbols of recorded programs
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sgxprof cache                          how much it holds, and its largest images
  sgxprof cache prune                    remove what is 30 days old, and keep at most 4 GiB
  sgxprof cache prune --older-than 7d    remove what no recording has used for a week
  sgxprof cache prune --max-size 500M    keep the latest 500 MiB

The cache is ~/.debug, or PERF_BUILDID_DIR. Once an image is pruned, old recordings get its
symbols only while the original file is unchanged. So first run `sgxprof pack` on the recordings
that you want to keep.")]
pub struct CacheOptions {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand, Debug)]
enum Action {
    /// Remove the least recently used images (executables and libraries)
    Prune(PruneOptions),
}

#[derive(clap::Args, Debug)]
struct PruneOptions {
    /// Remove what no recording has used for this long, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = age)]
    older_than: Option<Duration>,

    /// Remove the oldest images until the rest take this much at most, such as 500M or 2G
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_size: Option<u64>,

    /// Remove all that sgxprof has stored
    #[arg(short, long, conflicts_with_all = ["older_than", "max_size"])]
    all: bool,

    /// Also prune the images that perf has stored, which are otherwise kept
    #[arg(long)]
    include_perf: bool,

    /// Show what would be removed, and remove nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
}

/// The unit is required: a number that was meant as days would count as seconds, and remove
/// nearly everything.
fn age(text: &str) -> Result<Duration, &'static str> {
    units::time_with_unit(text).ok_or("give a time with its unit, such as 12h, 7d or 2w")
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let zero = || (text.trim() == "0").then_some(0);
    units::size_with_unit(&text.to_uppercase())
        .or_else(zero)
        .ok_or("give a size with its unit, such as 500M or 2G")
}

impl PruneOptions {
    /// Whether an entry of this age is removed, while all entries together take `bytes`.
    fn removes(&self, age: Duration, bytes: u64) -> bool {
        match (self.older_than, self.max_size) {
            _ if self.all => true,
            (None, None) => age >= DEFAULT_AGE || bytes > DEFAULT_BYTES,
            (oldest, most) => {
                oldest.is_some_and(|oldest| age >= oldest) || most.is_some_and(|most| bytes > most)
            }
        }
    }
}

pub fn run(options: &CacheOptions) -> Result<()> {
    let user = InvokingUser::detect();
    let folder = CacheFolder::of(&user)?;
    let name = printable(&folder.root.to_string_lossy());
    user.act_on_files();
    let listing =
        CacheListing::of(&folder, &user).with_context(|| format!("cannot read {name}"))?;
    let lines = match &options.action {
        None => show(&listing, &name),
        Some(Action::Prune(options)) => {
            prune(&listing, &name, options).with_context(|| format!("cannot prune {name}"))?
        }
    };
    Ok(terminal::print(&(lines.join("\n") + "\n"))?)
}

fn show(listing: &CacheListing, name: &str) -> Vec<String> {
    if listing.entries.is_empty() {
        return vec![format!("The build-id cache {name} holds no image.")];
    }
    let (ours, perfs): (Vec<_>, Vec<_>) = listing.entries.iter().partition(|entry| entry.is_ours);
    let mut largest = Vec::from_iter(&listing.entries);
    largest.sort_by_key(|entry| Reverse(entry.bytes));
    let mut lines = vec![
        format!("The build-id cache {name} holds {}.", amount(&largest)),
        format!("sgxprof has stored {}, and perf {}.", amount(&ours), amount(&perfs)),
        String::new(),
    ];
    lines.extend(table(&largest[..largest.len().min(MAX_SHOWN)]));
    if let more @ 1.. = largest.len().saturating_sub(MAX_SHOWN) {
        lines.push(format!("and {}", counted(more as u64, "smaller image")));
    }
    lines.push("\n`sgxprof cache prune` removes old images; see its --help.".into());
    lines
}

fn prune(listing: &CacheListing, name: &str, options: &PruneOptions) -> Result<Vec<String>> {
    let (candidates, perfs): (Vec<_>, Vec<_>) =
        listing.entries.iter().partition(|entry| entry.is_ours || options.include_perf);
    let mut bytes: u64 = candidates.iter().map(|entry| entry.bytes).sum();
    let (mut removed, mut in_use, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    let remove = if options.dry_run { CacheListing::can_remove } else { CacheListing::remove };
    for entry in candidates {
        if !options.removes(age_of(entry), bytes) {
            kept.push(entry);
        } else if remove(listing, entry).with_context(|| entry.name.display().to_string())? {
            bytes -= entry.bytes;
            removed.push(entry);
        } else {
            in_use.push(entry);
        }
    }
    let mut lines =
        Vec::from_iter(table(&removed).filter(|_| options.dry_run && !removed.is_empty()));
    let verb = if options.dry_run { "Would remove" } else { "Removed" };
    lines.push(format!("{verb} {} from {name}.", amount(&removed)));
    for (entries, why) in [
        (kept, "within the limits. To remove more, use --older-than, --max-size or --all"),
        (in_use, "for a recording that is running"),
        (perfs, "for perf. --include-perf prunes its images too"),
    ] {
        lines.extend((!entries.is_empty()).then(|| format!("Left {} {why}.", amount(&entries))));
    }
    Ok(lines)
}

fn age_of(entry: &CacheEntry) -> Duration {
    SystemTime::now().duration_since(entry.last_used).unwrap_or_default()
}

fn amount(entries: &[&CacheEntry]) -> String {
    let bytes = size(entries.iter().map(|entry| entry.bytes).sum());
    match entries.len() {
        0 => "nothing".into(),
        count => format!("{} ({bytes})", counted(count as u64, "image")),
    }
}

fn table(entries: &[&CacheEntry]) -> impl Iterator<Item = String> {
    let line = |[size, used, by, id, name]: [&str; 5]| {
        format!("{size:>10}  {used:<13}  {by:<9}  {id:<8.8}  {name}")
    };
    let row = move |entry: &&CacheEntry| {
        let used = match age_of(entry).as_secs() / DAY.as_secs() {
            0 => "today".into(),
            days => counted(days, "day") + " ago",
        };
        let by = if entry.is_ours { "sgxprof" } else { "perf" };
        let name = printable(&entry.name.to_string_lossy());
        line([&size(entry.bytes), &used, by, &entry.id.to_string(), &name])
    };
    once(line(["Size", "Last used", "Stored by", "Id", "Image"])).chain(entries.iter().map(row))
}
