//! Finds a Debian mirror: the one the user names, or else the one that apt uses.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::index::paragraphs;

const VARIABLE: &str = "SGXPROF_DEBIAN_MIRROR";
const CODENAMES: [&str; 7] = ["buster", "bullseye", "bookworm", "trixie", "forky", "duke", "sid"];
/// Other vendors call their suites by these names too.
const ALIASES: [&str; 5] = ["oldoldstable", "oldstable", "stable", "testing", "unstable"];

#[derive(Debug, PartialEq)]
pub(super) struct Mirror {
    /// The folder that holds `dists` and `pool`, with no slash at the end.
    pub url: String,
    /// The proxy that apt is told to use for it.
    pub proxy: Option<String>,
}

impl Mirror {
    pub fn configured() -> Result<Self> {
        match env::var(VARIABLE) {
            Ok(url) if !url.trim().is_empty() => Self::named(&url),
            _ => Self::from_apt(Path::new("/etc/apt")).with_context(|| {
                format!(
                    "apt's configuration names no Debian mirror; set {VARIABLE} to the address \
                     of one, such as http://HOST/debian (it works on any distribution)"
                )
            }),
        }
    }

    pub fn named(url: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let url = if url.starts_with('/') { format!("file:{url}") } else { url.to_owned() };
        ensure!(
            is_supported(&url),
            "{VARIABLE} must start with http://, https:// or file:, as in http://HOST/debian"
        );
        Ok(Self { url, proxy: None })
    }

    fn from_apt(etc: &Path) -> Option<Self> {
        let mut sources = Vec::new();
        for path in files(etc, "sources.list") {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("list") => sources.extend(one_line_sources(&read(&path))),
                Some("sources") => sources.extend(deb822_sources(&read(&path))),
                _ => {}
            }
        }
        let url = (sources.into_iter())
            .filter_map(Source::resolved)
            .filter_map(|source| Some((source.doubt()?, source.url)))
            .min_by_key(|&(doubt, _)| doubt)?
            .1;
        let settings: String = files(etc, "apt.conf").map(|path| read(&path) + "\n").collect();
        let proxy = proxy(&settings, url.split(':').next()?);
        Some(Self { url, proxy })
    }
}

/// `etc/name`, then the files of `etc/name.d` in order.
fn files(etc: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(etc.join(format!("{name}.d"))).into_iter().flatten();
    let mut parts: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    parts.sort();
    [etc.join(name)].into_iter().chain(parts)
}

/// A file that cannot be read names no mirror.
fn read(path: &Path) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
}

fn is_supported(url: &str) -> bool {
    ["http://", "https://", "file:"].iter().any(|scheme| url.starts_with(scheme))
}

struct Source {
    url: String,
    suite: String,
    has_main: bool,
    signed_by: Option<String>,
}

impl Source {
    /// Follows `mirror+file:`, by which Debian's cloud images point to a list of mirrors.
    fn resolved(mut self) -> Option<Self> {
        if let Some(list) = self.url.strip_prefix("mirror+file:") {
            let list = read(Path::new(list));
            let mut urls = list.lines().filter_map(|line| line.split_whitespace().next());
            self.url = urls.find(|url| is_supported(url))?.to_owned();
        }
        self.url.truncate(self.url.trim_end_matches('/').len());
        is_supported(&self.url).then_some(self)
    }

    /// `None` if this is not Debian's main archive; otherwise, the lower the likelier.
    fn doubt(&self) -> Option<u8> {
        let release = (self.suite.trim_end_matches("-backports")).trim_end_matches("-updates");
        let debian_key = (self.signed_by.as_ref()).map(|key| key.contains("debian-archive"));
        let usual_path = self.url.ends_with("/debian");
        let by_codename = CODENAMES.contains(&release);
        let by_alias = ALIASES.contains(&release) && (usual_path || debian_key == Some(true));
        (self.has_main && debian_key != Some(false) && (by_codename || by_alias))
            .then(|| 2 * u8::from(debian_key.is_none()) + u8::from(!usual_path))
    }
}

/// Lines of the form `deb [options] url suite components`.
fn one_line_sources(text: &str) -> Vec<Source> {
    let source = |line: &str| {
        let line = line.split('#').next()?.trim().strip_prefix("deb")?;
        let line = line.strip_prefix([' ', '\t'])?.trim_start();
        let (options, rest) = match line.strip_prefix('[') {
            Some(rest) => rest.split_once(']')?,
            None => ("", line),
        };
        let mut words = rest.split_whitespace().map(|word| word.trim_matches('"'));
        Some(Source {
            url: words.next()?.to_owned(),
            suite: words.next()?.to_owned(),
            has_main: words.any(|component| component == "main"),
            signed_by: (options.split_whitespace())
                .find_map(|option| option.strip_prefix("signed-by=").map(str::to_owned)),
        })
    };
    text.lines().filter_map(source).collect()
}

fn deb822_sources(text: &str) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in paragraphs(text) {
        let enabled = entry.value("Enabled").unwrap_or("yes").to_ascii_lowercase();
        if matches!(&*enabled, "no" | "false" | "off" | "0")
            || !entry.words("Types").any(|kind| kind == "deb")
        {
            continue;
        }
        for url in entry.words("URIs") {
            sources.extend(entry.words("Suites").map(|suite| Source {
                url: url.to_owned(),
                suite: suite.to_owned(),
                has_main: entry.words("Components").any(|component| component == "main"),
                signed_by: entry.words("Signed-By").next().map(str::to_owned),
            }));
        }
    }
    sources
}

/// The last `Acquire::SCHEME::Proxy "url";` in apt's settings.
fn proxy(settings: &str, scheme: &str) -> Option<String> {
    let name = format!("Acquire::{scheme}::Proxy");
    let value = settings.lines().rev().find_map(|line| {
        let mut pieces = line.split('"');
        pieces.next()?.trim().eq_ignore_ascii_case(&name).then(|| pieces.next())?
    })?;
    value.contains("://").then(|| value.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mirror(files: &[(&str, &str)]) -> Option<Mirror> {
        let etc = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = etc.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace("ETC", etc.path().to_str().unwrap())).unwrap();
        }
        Mirror::from_apt(etc.path())
    }

    #[test]
    fn sources_are_read_as_people_write_them() {
        let one_line = [
            "deb http://m.example/debian bookworm main",
            "\u{feff}  deb\thttp://m.example/debian/  stable  contrib main # ours\r\n",
            "deb [ arch=amd64 signed-by=/k/debian-archive-keyring.gpg ] http://m.example/debian sid main",
            "deb cdrom:[Debian GNU/Linux 12]/ bookworm main\n#deb http://old.example/debian trixie main\n\
             deb-src http://src.example/debian trixie main\ndeb http://s.example/ trixie-security main\n\
             deb http://vendor.example/apt trixie main\ndeb http://m.example/debian trixie-backports main",
            "deb mirror+file:ETC/mirrors trixie main",
        ];
        let deb822 = [
            "Types: deb deb-src\n# note\nURIs: http://m.example/debian\nSuites: trixie trixie-updates\n\
             Components: main\nSigned-By: /usr/share/keyrings/debian-archive-keyring.pgp\n",
            "Enabled: No\r\nTypes: deb\r\nURIs: http://off.example/debian\r\nSuites: trixie\r\n\
             Components: main\r\n \r\n\r\ntypes:deb\r\nuris:\r\n http://m.example/debian/\r\n\
             suites: trixie\r\ncomponents: contrib\r\n\tmain",
        ];
        let files = (one_line.map(|text| ("sources.list", text)).into_iter())
            .chain(deb822.map(|text| ("sources.list.d/debian.sources", text)));
        for file in files {
            let found = mirror(&[file, ("mirrors", "# list\nhttp://m.example/debian\tpriority:1")]);
            assert_eq!(found.expect(file.1).url, "http://m.example/debian", "{}", file.1);
        }
    }

    #[test]
    fn other_vendors_are_no_debian_mirror() {
        let list = "deb http://u.example/ubuntu noble main\n\
                    deb http://browser.example/deb stable main\n\
                    deb https://engine.example/linux/debian bookworm stable\n\
                    deb [signed-by=/k/vpn.gpg] https://vpn.example/debian bookworm main\n";
        let inline_key = "Types: deb\nURIs: http://v.example/debian\nSuites: trixie\n\
                          Components: main\nSigned-By:\n -----BEGIN PGP PUBLIC KEY BLOCK-----\n .\n";
        let found = mirror(&[
            ("sources.list", list),
            ("sources.list.d/v.sources", inline_key),
            ("sources.list.d/a.list.save", "deb http://m.example/debian trixie main"),
        ]);
        assert_eq!(found, None);
    }

    #[test]
    fn apts_proxy_is_used() {
        let found = mirror(&[
            ("sources.list", "deb http://m.example/debian trixie main"),
            ("apt.conf.d/01proxy", "Acquire::HTTP::Proxy \"http://p.example:3142\";"),
            ("apt.conf.d/02old", "// Acquire::http::Proxy \"http://old.example\";"),
        ]);
        assert_eq!(found.unwrap().proxy.as_deref(), Some("http://p.example:3142"));
    }

    #[test]
    fn a_named_mirror_needs_a_scheme() {
        assert_eq!(Mirror::named(" /srv/debian/ ").unwrap().url, "file:/srv/debian");
        let error = Mirror::named("m.example/debian").unwrap_err();
        assert!(error.to_string().contains("must start with http://"));
    }
}
