//! Chromium, behind the driver that translates WebDriver for it.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::installed::Installed;
use super::{Scheme, Server};
use crate::privilege::is_root;
use crate::tools::write_launcher;

/// Without most of these, Chromium calls its makers at every start.
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --remote-debugging-pipe";
/// Drivers for a GPU, and what only a desktop needs.
const UNUSED: [&str; 5] =
    ["chromium", "mesa-libgallium", "libgl1-mesa-dri", "x11-utils", "xdg-utils"];

pub fn from_debian() -> Result<Installed> {
    let packages = ["chromium-headless-shell", "chromium-driver"];
    Installed::new("usr/lib/chromium/chromium-headless-shell", &packages, &UNUSED)
}

pub fn server(home: &Path, scheme: Scheme) -> Result<Server> {
    let Installed { tree, command_line } = from_debian()?;
    let launcher = home.join("chromium-headless-shell");
    write_launcher(&launcher, &command_line)?;
    let mut flags = Vec::from_iter(FLAGS.split(' ').map(String::from));
    flags.push(format!("--user-data-dir={}", home.join("profile").display()));
    let is_light = u8::from(scheme == Scheme::Light);
    flags.push(format!("--blink-settings=preferredColorScheme={is_light}"));
    // Its sandbox refuses root.
    flags.extend(is_root().then(|| "--no-sandbox".into()));
    let mut command = tree.command("usr/bin/chromedriver");
    command.arg("--port=0");
    let capabilities = json!({"goog:chromeOptions": {"binary": launcher, "args": flags}});
    Ok(Server { command, before_port: "successfully on port ", capabilities })
}
