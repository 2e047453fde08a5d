//! Other people's readers of our files, put into the cache on first use.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use machine::debian::{Packages, Suite, Tree};

use crate::conda;
use crate::tools::cargo_install;

const SAMPLY: &str = "0.13.1";

#[derive(Clone, Copy, Debug)]
pub enum Reader {
    /// `flamegraph.pl`, of which Devel::NYTProf has a copy.
    FlameGraph,
    Xmllint,
    /// An SVG renderer.
    Resvg,
    /// Go's.
    Pprof,
    Jq,
    Samply,
    HotspotParser,
}

impl Reader {
    pub const ALL: [Self; 7] = [
        Self::FlameGraph,
        Self::Xmllint,
        Self::Resvg,
        Self::Pprof,
        Self::Jq,
        Self::Samply,
        Self::HotspotParser,
    ];

    /// Fetches all of them.
    pub fn set_up() -> Result<()> {
        Self::ALL.into_iter().try_for_each(|reader| reader.command().map(drop))
    }

    /// It has no variables, so it reads nobody's settings and asks no symbol server.
    pub fn command(self) -> Result<Command> {
        let mut command = match self {
            Self::FlameGraph => flame_graph()?,
            Self::Xmllint => small_tools()?.command("usr/bin/xmllint"),
            Self::Jq => small_tools()?.command("usr/bin/jq"),
            Self::Resvg => resvg()?,
            Self::Pprof => pprof()?,
            Self::Samply => Command::new(samply()?),
            Self::HotspotParser => hotspot_parser()?,
        };
        command.env_clear();
        Ok(command)
    }
}

fn with_dependencies(suite: Suite, names: &[&str]) -> Result<Tree> {
    names.iter().fold(Packages::of(suite), |set, it| set.newest(it)).with_dependencies().unpack()
}

fn small_tools() -> Result<Tree> {
    let names = ["jq", "libxml2-utils", "resvg", "fonts-dejavu-mono", "perl-base"];
    with_dependencies(Suite::Trixie, &names)
}

fn resvg() -> Result<Command> {
    let tree = small_tools()?;
    let mut resvg = tree.command("usr/bin/resvg");
    resvg.args(["--skip-system-fonts", "--monospace-family", "DejaVu Sans Mono"]);
    resvg.arg("--use-fonts-dir").arg(tree.path("usr/share/fonts"));
    Ok(resvg)
}

fn flame_graph() -> Result<Command> {
    let scripts = Packages::of(Suite::Trixie).newest("libdevel-nytprof-perl").unpack()?;
    let tree = small_tools()?;
    let mut perl = tree.command("usr/bin/perl");
    perl.arg("-I").arg(tree.path("usr/lib/x86_64-linux-gnu/perl-base"));
    perl.arg(scripts.path("usr/share/perl5/Devel/NYTProf/flamegraph.pl"));
    Ok(perl)
}

/// Later versions of Go have only its source.
fn pprof() -> Result<Command> {
    let go = Packages::of(Suite::Trixie).newest("golang-1.24-go").unpack()?;
    Ok(Command::new(go.path("usr/lib/go-1.24/pkg/tool/linux_amd64/pprof")))
}

/// Trixie has no hotspot. The parser needs few of the libraries that its package asks for.
fn hotspot_parser() -> Result<Command> {
    let hotspot = Packages::of(Suite::Bookworm).newest("hotspot").unpack()?;
    let libraries = with_dependencies(Suite::Bookworm, &["libqt5network5", "libdw1", "libzstd1"])?;
    let mut words = libraries.command_line("");
    words.pop(); // Only the loader is that tree's.
    let mut parser = Command::new(&words[0]);
    parser
        .args(&words[1..])
        .arg(hotspot.path("usr/lib/x86_64-linux-gnu/libexec/hotspot-perfparser"));
    Ok(parser)
}

/// Debian has none, and a build takes minutes.
fn samply() -> Result<PathBuf> {
    if conda::is_available() {
        match conda::environment(&[&format!("samply={SAMPLY}")]) {
            Ok(prefix) => return Ok(prefix.join("bin/samply")),
            Err(error) => eprintln!("{error:#}; building it instead"),
        }
    }
    let built = cargo_install("samply", SAMPLY, |cargo, _| {
        cargo.arg("--debug").env("CARGO_PROFILE_DEV_DEBUG", "false");
        Ok(())
    });
    Ok(built?.join("samply"))
}
