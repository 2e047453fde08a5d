//! Firefox, which speaks WebDriver BiDi itself.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::installed::Installed;
use super::{Scheme, Server};

/// Drivers for a GPU, and what only a desktop needs.
const UNUSED: [&str; 7] = [
    "mesa-libgallium",
    "libgl1-mesa-dri",
    "adwaita-icon-theme",
    "dconf-gsettings-backend",
    "libgtk-3-common",
    "procps",
    "xkb-data",
];

const PREFERENCES: &str = include_str!("firefox-preferences.js");

pub fn from_debian() -> Result<Installed> {
    Installed::new("usr/lib/firefox-esr/firefox-esr", &["firefox-esr"], &UNUSED)
}

pub fn server(home: &Path, scheme: Scheme) -> Result<Server> {
    let Installed { tree, command_line } = from_debian()?;
    let profile = home.join("profile");
    fs::create_dir(&profile)?;
    let own = [
        (
            "layout.css.prefers-color-scheme.content-override",
            json!(u8::from(scheme == Scheme::Light)),
        ),
        // Its libraries and fonts are not where its sandbox expects them.
        (
            "security.sandbox.content.read_path_whitelist",
            json!(format!("{}/", tree.root().display())),
        ),
    ];
    let own = own.map(|(name, value)| format!("user_pref(\"{name}\", {value});\n")).concat();
    fs::write(profile.join("user.js"), format!("{PREFERENCES}{own}"))?;
    let mut command = Command::new(&command_line[0]);
    command.args(&command_line[1..]);
    command.args(["--headless", "--no-remote", "--remote-debugging-port=0", "--profile"]);
    command.arg(profile).arg("about:blank");
    // With the first, it ends itself rather than connect to another machine.
    command.env("MOZ_DISABLE_NONLOCAL_CONNECTIONS", "1").env("MOZ_CRASHREPORTER_DISABLE", "1");
    Ok(Server { command, before_port: "listening on ws://127.0.0.1:", capabilities: json!({}) })
}
