//! Servers on loopback that misbehave. The end-to-end tests have a real one.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

/// Returns its address, and the number of requests that it has had.
fn server(answer: impl Fn(&mut TcpStream) + Send + 'static) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, requests) = (listener.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&requests);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            count.fetch_add(1, Ordering::SeqCst);
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            answer(&mut stream);
        }
    });
    (format!("http://{url}"), requests)
}

fn sending(text: &'static str) -> (String, Arc<AtomicUsize>) {
    server(move |stream| drop(stream.write_all(text.as_bytes())))
}

const RIGHT: &str = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nright";

struct Client(Debuginfod, tempfile::TempDir);

impl Client {
    fn new(urls: &str, more: &[(&str, &str)]) -> Self {
        let cache = tempfile::tempdir().unwrap();
        let all =
            [("DEBUGINFOD_URLS", urls), ("DEBUGINFOD_CACHE_PATH", cache.path().to_str().unwrap())];
        let variable = |name: &str| Some(all.iter().chain(more).find(|it| it.0 == name)?.1.into());
        Self(Debuginfod::new(&InvokingUser::detect(), variable).unwrap(), cache)
    }

    fn gets(&self, id: &str) -> bool {
        let fits = |file: &File| {
            let text = std::fs::read(sgxprof_os::target_fs::descriptor_path(file));
            text.unwrap() == b"right"
        };
        self.0.fetch((&id.parse().unwrap(), "debuginfo"), "/bin/app".as_ref(), fits).is_some()
    }
}

#[test]
fn no_server_is_asked_unless_one_is_named() {
    for urls in [None, Some(""), Some(" \t\n"), Some("ima:ignore")] {
        let variable = |name: &str| urls.filter(|_| name == "DEBUGINFOD_URLS").map(OsString::from);
        assert!(Debuginfod::new(&InvokingUser::detect(), variable).is_none());
    }
    let client =
        Client::new(" a.invalid:80/\thttps://b.invalid//\r\n", &[("DEBUGINFOD_MAXSIZE", "0")]);
    assert_eq!(client.0.urls, ["http://a.invalid:80", "https://b.invalid"]);
    assert_eq!(client.0.limits.bytes, u64::MAX);
}

#[test]
fn the_next_server_is_tried_and_a_file_is_fetched_once() {
    let (missing, _) = sending("HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n");
    let (right, requests) = sending(RIGHT);
    let client = Client::new(&format!("{missing} {right}"), &[]);
    assert!(client.gets("abcd") && client.gets("abcd") && client.0.notes().is_empty());
    assert_eq!(requests.load(Ordering::SeqCst), 1);
    assert!(client.1.path().join("abcd/debuginfo").is_file());
}

#[test]
fn a_bad_answer_is_not_kept_and_gets_a_note() {
    let endless = server(|stream| {
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
        while stream.write_all(&[0; 4096]).is_ok() {}
    });
    for ((url, _), words) in [
        (sending("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwrong"), "from another build"),
        (sending("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nright"), "broke off"),
        (sending("HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n"), "DEBUGINFOD_MAXSIZE"),
        (sending("HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n"), "status 503"),
        (sending("no HTTP\r\n\r\n"), "cannot be reached"),
        (endless, "DEBUGINFOD_MAXSIZE"),
    ] {
        let with_password = url.replace("://", "://me:secret@");
        let client = Client::new(&with_password, &[("DEBUGINFOD_MAXSIZE", "100000")]);
        assert!(!client.gets("abcd"));
        let notes = client.0.notes().concat();
        assert!(notes.contains(&format!("for app: {url} ")) && notes.contains(words), "{notes}");
        assert_eq!(std::fs::read_dir(&client.1).unwrap().count(), 0);
    }
}

#[test]
fn a_server_that_stalls_is_asked_only_once() {
    for limit in ["DEBUGINFOD_TIMEOUT", "DEBUGINFOD_MAXTIME"] {
        let (url, requests) = server(|stream| {
            let _ = stream.write_all(&RIGHT.as_bytes()[..RIGHT.len() - 1]);
            std::mem::forget(stream.try_clone());
        });
        let client = Client::new(&url, &[(limit, "1")]);
        assert!(!client.gets("abcd") && !client.gets("abce"));
        assert!(requests.load(Ordering::SeqCst) <= 1 && client.0.notes().concat().contains(limit));
    }
}
