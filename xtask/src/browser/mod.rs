//! Headless browsers for the tests. Each is served over WebDriver BiDi, on a free port of loopback,
//! and connects to nothing itself.

mod chromium;
mod firefox;
mod installed;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Browser {
    Chromium,
    Firefox,
}

/// The colours that the user's system prefers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Light,
    Dark,
}

/// What listens for a session.
pub struct Server {
    pub command: Command,
    /// Its output has these words just before its port.
    pub before_port: &'static str,
    /// What the session must ask for.
    pub capabilities: Value,
}

impl Browser {
    pub const ALL: [Self; 2] = [Self::Chromium, Self::Firefox];

    /// The browser keeps all its files in `home`, which must exist.
    pub fn server(self, home: &Path, scheme: Scheme) -> Result<Server> {
        let mut server = match self {
            Self::Chromium => chromium::server(home, scheme)?,
            Self::Firefox => firefox::server(home, scheme)?,
        };
        server.command.env("HOME", home).env("TMPDIR", home);
        for folder in ["CACHE", "CONFIG", "DATA", "STATE"] {
            server.command.env_remove(format!("XDG_{folder}_HOME"));
        }
        Ok(server)
    }

    /// Fetches all of them.
    pub fn set_up() -> Result<()> {
        chromium::from_debian()?;
        firefox::from_debian().map(drop)
    }
}
