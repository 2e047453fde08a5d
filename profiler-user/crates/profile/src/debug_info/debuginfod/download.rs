//! Fetches one file, within limits of time and size.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use sgxprof_core::text::memory_size;
use sgxprof_os::target_fs::open_regular;
use ureq::tls::{RootCerts, TlsConfig};

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DownloadLimits {
    /// How long a server may send nothing.
    pub silence: Duration,
    pub time: Duration,
    pub bytes: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    NotFound,
    /// The words complete a sentence that begins with the server.
    OfFile(String),
    /// Asking it for another file would fail too.
    OfServer(String),
}

/// Writes what is at `url` to `file`. `on_answer` is called when the server has begun to send it.
pub fn download(
    url: &str,
    mut file: &File,
    limits: DownloadLimits,
    on_answer: impl FnOnce(),
) -> Result<(), Failure> {
    // The library cannot limit the time between two reads, so they are on a thread of their own.
    let (sender, chunks) = mpsc::sync_channel(64);
    let url = url.to_owned();
    let reader = move || {
        let failure = read_chunks(&url, limits, |chunk| sender.send(Ok(chunk)).is_ok()).err();
        failure.map(|failure| sender.send(Err(failure)))
    };
    thread::Builder::new().name("sgxprof-download".into()).spawn(reader).map_err(cannot_save)?;
    let (start, mut len, mut on_answer) = (Instant::now(), 0, Some(on_answer));
    loop {
        let left = limits.time.saturating_sub(start.elapsed());
        let chunk = match chunks.recv_timeout(limits.silence.min(left)) {
            _ if start.elapsed() >= limits.time => Err(Failure::OfServer(format!(
                "took over {} s for one file (DEBUGINFOD_MAXTIME)",
                limits.time.as_secs()
            ))),
            Ok(chunk) => chunk,
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            Err(mpsc::RecvTimeoutError::Timeout) => Err(Failure::OfServer(format!(
                "sent nothing for {} s (DEBUGINFOD_TIMEOUT)",
                limits.silence.as_secs()
            ))),
        }?;
        on_answer.take().into_iter().for_each(|call| call());
        len += chunk.len() as u64;
        ensure_fits(len, limits)?;
        file.write_all(&chunk).map_err(cannot_save)?;
    }
}

pub fn cannot_save(error: impl std::fmt::Display) -> Failure {
    Failure::OfFile(format!("has a file that cannot be saved ({error:#})"))
}

fn ensure_fits(len: u64, limits: DownloadLimits) -> Result<(), Failure> {
    let words = || format!("has a file of over {} (DEBUGINFOD_MAXSIZE)", memory_size(limits.bytes));
    if len <= limits.bytes { Ok(()) } else { Err(Failure::OfFile(words())) }
}

fn read_chunks(
    url: &str,
    limits: DownloadLimits,
    mut take: impl FnMut(Vec<u8>) -> bool,
) -> Result<(), Failure> {
    let mut body = open(url, limits)?;
    loop {
        let mut chunk = vec![0; CHUNK_BYTES];
        let len = body.read(&mut chunk);
        chunk.truncate(len.map_err(|error| Failure::OfFile(format!("broke off ({error})")))?);
        if chunk.is_empty() || !take(chunk) {
            return Ok(());
        }
    }
}

fn open(url: &str, limits: DownloadLimits) -> Result<Box<dyn Read>, Failure> {
    if let Some(path) = url.strip_prefix("file://") {
        return match open_regular(path.as_ref()) {
            Ok(file) => Ok(Box::new(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Failure::NotFound),
            Err(error) => Err(Failure::OfFile(format!("has a file that cannot be read ({error})"))),
        };
    }
    if url.starts_with("https:") && !has_instructions_for_tls() {
        return Err(Failure::OfServer("needs a CPU with AVX2 and ADX for https".into()));
    }
    resolve_without_modules();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls_graviola::default_provider().into());
    let config = ureq::Agent::config_builder()
        .user_agent(concat!("sgxprof/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.build())
        .timeout_global(Some(limits.time + Duration::from_secs(1)));
    match config.build().new_agent().get(url).call() {
        Ok(response) => {
            ensure_fits(response.body().content_length().unwrap_or(0), limits)?;
            Ok(Box::new(response.into_body().into_reader()))
        }
        Err(ureq::Error::StatusCode(404)) => Err(Failure::NotFound),
        Err(ureq::Error::StatusCode(code)) => {
            Err(Failure::OfFile(format!("answered with status {code}")))
        }
        Err(error) => Err(Failure::OfServer(format!("cannot be reached ({error})"))),
    }
}

/// The ciphers panic without these.
fn has_instructions_for_tls() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("adx")
        && is_x86_feature_detected!("aes");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// A static program can crash in the modules that `/etc/nsswitch.conf` names, since they need the
/// machine's own C library. These two are built in.
fn resolve_without_modules() {
    #[cfg(all(target_feature = "crt-static", target_env = "gnu"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            // SAFETY: both strings end with NUL, and no thread of ours has looked a host up yet.
            unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
        });
    }
}
