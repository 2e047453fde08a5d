//! Reads files from a mirror, with progress, and checks them.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ring::digest::{self, SHA256};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use super::mirror::Mirror;

/// A file as a signed list describes it.
#[derive(Clone, Debug)]
pub(super) struct RemoteFile {
    pub path: String,
    pub size: u64,
    pub sha256: String,
}

/// The error that a newer index may cure.
#[derive(Debug)]
pub(super) struct NotOnMirror(pub String);

impl fmt::Display for NotOnMirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the mirror does not have {}", self.0)
    }
}

impl std::error::Error for NotOnMirror {}

pub(super) struct Client {
    url: String,
    agent: Agent,
}

impl Client {
    pub fn new(mirror: Mirror) -> Self {
        let apt_proxy = || Proxy::new(mirror.proxy.as_deref()?).ok();
        let agent = Agent::config_builder()
            .proxy(Proxy::try_from_env().or_else(apt_proxy))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .timeout_recv_body(Some(Duration::from_secs(3600)))
            .build();
        Self { url: mirror.url, agent: agent.into() }
    }

    /// A file for which no checksum is known, cut at `limit` bytes.
    pub fn text(&self, path: &str, limit: u64) -> Result<String> {
        retried(|| {
            io::read_to_string(self.open(path)?.take(limit))
                .with_context(|| format!("cannot download {path}"))
        })
    }

    /// Writes `file` to `to`, and fails unless it has the stated checksum.
    pub fn save(&self, file: &RemoteFile, to: &Path, progress: &mut Progress) -> Result<()> {
        let before = progress.done;
        retried(|| {
            progress.done = before;
            let mut from = self.open(&file.path)?.take(file.size);
            let (mut out, mut hash) = (File::create(to)?, digest::Context::new(&SHA256));
            let mut buffer = vec![0; 1 << 16];
            loop {
                let count = (from.read(&mut buffer))
                    .with_context(|| format!("the download of {} broke off", file.path))?;
                if count == 0 {
                    break;
                }
                hash.update(&buffer[..count]);
                (out.write_all(&buffer[..count]))
                    .with_context(|| format!("cannot write {}", to.display()))?;
                progress.advance(count as u64);
            }
            ensure!(
                hex(hash.finish().as_ref()) == file.sha256,
                "the mirror's {} does not have the checksum that Debian signed; \
                 try again, or set SGXPROF_DEBIAN_MIRROR to another mirror",
                file.path
            );
            Ok(())
        })
    }

    fn open(&self, path: &str) -> Result<Box<dyn Read>> {
        if let Some(folder) = self.url.strip_prefix("file:") {
            return match File::open(Path::new(folder).join(path)) {
                Ok(file) => Ok(Box::new(file)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Err(NotOnMirror(path.to_owned()).into())
                }
                Err(error) => Err(error).context(format!("cannot read {path} in {folder}")),
            };
        }
        // Some object stores read a plus sign as a space.
        let url = format!("{}/{}", self.url, path.replace('+', "%2b"));
        match self.agent.get(url).call() {
            Ok(response) => Ok(Box::new(response.into_body().into_reader())),
            Err(ureq::Error::StatusCode(404 | 410)) => Err(NotOnMirror(path.to_owned()).into()),
            // A mirror's address may hold a password, which comes before the last `@`.
            Err(error) => Err(error).context(format!(
                "cannot download {path} from {}; check the network, \
                 or set SGXPROF_DEBIAN_MIRROR to another mirror",
                self.url.rsplit('@').next().unwrap_or_default()
            )),
        }
    }
}

fn retried<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..2 {
        match attempt() {
            Err(error) if !error.is::<NotOnMirror>() => {}
            result => return result,
        }
    }
    attempt()
}

/// Tells the user of a download: one changing line on a terminal, else a line now and then.
pub(super) struct Progress {
    total: u64,
    done: u64,
    shown: Instant,
    terminal: bool,
}

impl Progress {
    pub fn announce(what: &str, total: u64) -> Self {
        eprintln!("Downloading {what} ({})", megabytes(total));
        Self { total, done: 0, shown: Instant::now(), terminal: io::stderr().is_terminal() }
    }

    fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        let (interval, end) = if self.terminal { (100, '\r') } else { (5000, '\n') };
        if self.shown.elapsed() >= Duration::from_millis(interval) {
            self.shown = Instant::now();
            eprint!("  {} of {}{end}", megabytes(self.done), megabytes(self.total));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.terminal {
            eprint!("\x1b[K");
        }
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", (bytes as f64 / 1e6).max(0.1))
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&SHA256, bytes).as_ref())
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
