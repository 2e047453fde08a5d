//! One tab of a headless browser, over WebDriver BiDi.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;
use tungstenite::WebSocket;
use xtask::browser::{Browser, Scheme, Server};

/// Only a hang reaches it, even on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// Dropping it ends the browser and all its children.
struct Running {
    server: Child,
    home: TempDir,
}

impl Running {
    fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
    }

    fn port(&mut self, before_port: &str) -> u16 {
        let end = Instant::now() + DEADLINE;
        loop {
            let log = self.log();
            let rest = log.split_once(before_port).map_or("", |(_, rest)| rest);
            if let Some((port, _)) = rest.split_once(|c: char| !c.is_ascii_digit()) {
                return port.parse().unwrap();
            }
            let is_alive = self.server.try_wait().unwrap().is_none();
            assert!(is_alive && Instant::now() < end, "the browser did not start:\n{log}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.server.id() as i32), Signal::SIGKILL);
        let _ = self.server.wait();
    }
}

pub struct Tab {
    socket: WebSocket<TcpStream>,
    running: Running,
    calls: u64,
    pub context: Value,
    /// What the page has logged, and the requests that it has made.
    pub events: Vec<Value>,
}

impl Tab {
    pub fn new(browser: Browser, scheme: Scheme) -> Self {
        let home = tempfile::tempdir().unwrap();
        let Server { mut command, before_port, capabilities } =
            browser.server(home.path(), scheme).unwrap();
        let log = File::create(home.path().join("log")).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        let mut running = Running { server: command.spawn().unwrap(), home };
        let port = running.port(before_port);
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_nodelay(true).unwrap();
        let (socket, _) =
            tungstenite::client(format!("ws://127.0.0.1:{port}/session"), stream).unwrap();
        let mut tab = Self { socket, running, calls: 0, context: Value::Null, events: Vec::new() };
        tab.call("session.new", json!({"capabilities": {"alwaysMatch": capabilities}}));
        // In Firefox's first tab, the focus is in the address bar.
        tab.context = tab.call("browsingContext.create", json!({"type": "tab"}))["context"].take();
        let events = ["log.entryAdded", "network.beforeRequestSent"];
        tab.call("session.subscribe", json!({"events": events, "contexts": [tab.context]}));
        tab
    }

    /// Calls a method that takes the tab as its `context`.
    #[track_caller]
    pub fn act(&mut self, method: &str, mut params: Value) -> Value {
        params["context"] = self.context.clone();
        self.call(method, params)
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let request = json!({"id": self.calls, "method": method, "params": params});
        // If the browser has gone, the wait below says why.
        let _ = self.socket.send(request.to_string().into());
        loop {
            let message = self.socket.read().unwrap_or_else(|error| {
                panic!("the browser did not answer {method}: {error}\n{}", self.running.log())
            });
            let Ok(mut message) = serde_json::from_slice::<Value>(&message.into_data()) else {
                continue;
            };
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{request}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }
}
