//! The chain of trust and the cache, against a mirror in a temporary folder.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use liblzma::read::XzEncoder;
use num_bigint::BigUint;
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

use super::download::sha256;
use super::mirror::Mirror;
use super::openpgp::{self, Key};
use super::*;

const INDEX: &str = "dists/trixie/main/binary-amd64/Packages.xz";
const RELEASE: &str = "dists/trixie/InRelease";
const EXPONENT: u32 = 65537;

/// Two Mersenne primes: a key that is no secret, and needs no file.
fn primes() -> [BigUint; 2] {
    [1279_u32, 2203].map(|bits| (BigUint::from(1_u32) << bits) - 1_u32)
}

fn key() -> Key {
    let [p, q] = primes();
    Key { n: (p * q).to_bytes_be(), e: BigUint::from(EXPONENT).to_bytes_be() }
}

fn clear_sign(text: &str) -> String {
    let hashed = [4, 1, 1, 8, 0, 0];
    let signed = [text.replace('\n', "\r\n").as_bytes(), &hashed, &[4, 0xff, 0, 0, 0, 6]].concat();
    let prefix = b"\0\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20";
    let padding = vec![0xff; key().n.len() - 2 - prefix.len() - 32];
    let block = [&[1], &padding[..], prefix, digest(&SHA256, &signed).as_ref()].concat();
    let [p, q] = primes();
    let private = BigUint::from(EXPONENT).modinv(&((&p - 1_u32) * (&q - 1_u32))).unwrap();
    let value = BigUint::from_bytes_be(&block).modpow(&private, &(p * q));
    let bits = (value.bits() as u16).to_be_bytes();
    let body = [&hashed[..], &[0; 4], &bits, &value.to_bytes_be()].concat();
    let packet = [&[0x89], &(body.len() as u16).to_be_bytes()[..], &body].concat();
    format!(
        "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{text}\n\
         -----BEGIN PGP SIGNATURE-----\n\n{}\n-----END PGP SIGNATURE-----\n",
        BASE64_STANDARD.encode(packet)
    )
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    XzEncoder::new(bytes, 0).read_to_end(&mut packed).unwrap();
    packed
}

/// A package whose one file holds `version`.
fn deb(version: &str) -> Vec<u8> {
    let (mut files, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(version.len() as u64);
    header.set_mode(0o644);
    files.append_data(&mut header, "usr/version", version.as_bytes()).unwrap();
    let data = xz(&files.into_inner().unwrap());
    let mut deb = ar::Builder::new(Vec::new());
    deb.append(&ar::Header::new(b"data.tar.xz".into(), data.len() as u64), &data[..]).unwrap();
    deb.into_inner().unwrap()
}

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        site.publish("1", "trixie");
        site
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join("mirror").join(name)
    }

    /// Replaces the whole mirror by one with this version of the package `app`.
    fn publish(&self, version: &str, codename: &str) {
        let (deb, name) = (deb(version), format!("pool/app_{version}.deb"));
        let fields = format!("Filename: {name}\nSize: {}\nSHA256: {}", deb.len(), sha256(&deb));
        let index = xz(format!("Package: app\nVersion: {version}\n{fields}\n").as_bytes());
        let entry = format!("{} {} main/binary-amd64/Packages.xz", sha256(&index), index.len());
        let release = clear_sign(&format!("Codename: {codename}\nSHA256:\n {entry}"));
        let _ = fs::remove_dir_all(self.file(""));
        for (name, bytes) in [(&*name, deb), (INDEX, index), (RELEASE, release.into())] {
            fs::create_dir_all(self.file(name).parent().unwrap()).unwrap();
            fs::write(self.file(name), bytes).unwrap();
        }
    }

    fn archive(&self) -> Archive {
        let mirror = Mirror::named(self.file("").to_str().unwrap()).unwrap();
        Archive::new(mirror, vec![key()], self.0.path().join("cache"))
    }

    /// The version that gets unpacked, or the error's text.
    fn fetch(&self) -> Result<String, String> {
        let folder = TempDir::new_in(&self.0).unwrap();
        let request = Packages::of(Suite::Trixie).newest("app");
        request
            .unpack_from(&self.archive(), folder.path())
            .map_err(|error| format!("{error:#}"))?;
        Ok(fs::read_to_string(folder.path().join("usr/version")).unwrap())
    }
}

#[test]
fn a_warm_cache_needs_no_mirror() {
    let site = Site::new();
    assert_eq!(site.fetch().unwrap(), "1");
    fs::remove_dir_all(site.file("")).unwrap();
    assert_eq!(site.fetch().unwrap(), "1");
}

#[test]
fn an_index_whose_package_has_left_is_refreshed() {
    let site = Site::new();
    site.archive().index(Suite::Trixie, Freshness::Cached).unwrap();
    site.publish("2", "trixie");
    assert_eq!(site.fetch().unwrap(), "2");
}

#[test]
fn a_changed_file_is_refused_and_not_cached() {
    let site = Site::new();
    let checksum = "does not have the checksum";
    for (name, cause) in
        [(RELEASE, "no good signature"), (INDEX, checksum), ("pool/app_1.deb", checksum)]
    {
        let good = fs::read(site.file(name)).unwrap();
        let mut bad = good.clone();
        bad[80] ^= 1;
        fs::write(site.file(name), bad).unwrap();
        let error = site.fetch().unwrap_err();
        assert!(error.contains(cause), "{name}: {error}");
        fs::write(site.file(name), good).unwrap();
    }
    assert_eq!(site.fetch().unwrap(), "1");
}

#[test]
fn another_suites_release_file_is_refused() {
    let site = Site::new();
    site.publish("1", "bullseye");
    assert!(site.fetch().unwrap_err().contains("another suite"));
}

#[test]
fn no_damage_to_a_message_yields_unsigned_text() {
    let (text, keys) = ("Codename: trixie\nSize: 1", [key()]);
    let message = clear_sign(text);
    assert!(openpgp::verified_text(&message, &openpgp::debian_keys()).is_err());
    let wrapped = format!("Size: 2\n\n{message}\nSize: 3\n").replace('\n', "\r\n");
    assert_eq!(openpgp::verified_text(&wrapped, &keys).unwrap(), text);

    for at in 0..message.len() {
        for replacement in ["", "/", "\n", "\u{e9}"] {
            let damaged = [&message[..at], replacement, &message[at + 1..]].concat();
            for damaged in [&*damaged, &message[..at]] {
                if let Ok(verified) = openpgp::verified_text(damaged, &keys) {
                    assert_eq!(verified, text);
                }
            }
        }
    }
}

#[test]
fn no_damage_to_an_index_causes_a_panic() {
    let text = "Package: app\nVersion: 1:2~a-3\nDepends: app:any (>= 1) | b, c\nProvides: c (= 1)\n\
                Filename: f\nSize: 1\nSHA256: 0\n";
    let request = Packages::of(Suite::Trixie).newest("app").with_dependencies();
    let resolves = |text: &str| {
        index::Index::parse(text).is_ok_and(|index| select::select(&request, &[index]).is_ok())
    };
    assert!(resolves(text));
    for at in 0..text.len() {
        for replacement in ["", "\n", "\n ", "(", ")", ":", "|", ",", "<<", "\u{e9}"] {
            resolves(&[&text[..at], replacement, &text[at + 1..]].concat());
        }
    }
}
