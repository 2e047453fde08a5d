//! The settings of a manifest that decide an enclave's size.

use toml::{Table, Value};

use crate::units::size_with_unit;

const DEFAULT_STACK_BYTES: u64 = 256 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    pub is_debug: bool,
    pub has_edmm: bool,
    pub stack_bytes: u64,
    /// The URI of the LibOS.
    pub libos: Option<String>,
}

impl Settings {
    pub fn parse(manifest: &[u8]) -> Option<Self> {
        let table: Table = toml::from_slice(&without_trusted_files(manifest)).ok()?;
        let value = |key: &str| {
            let mut parts = key.split('.');
            let first = table.get(parts.next()?)?;
            parts.try_fold(first, |value, part| value.get(part))
        };
        let is_on = |key| value(key).and_then(Value::as_bool) == Some(true);
        let stack_bytes = match value("sys.stack.size").map(Value::as_str) {
            Some(text) => text?.parse().ok().or_else(|| size_with_unit(&text?.to_uppercase()))?,
            None => DEFAULT_STACK_BYTES,
        };
        // Before v1.8, the entry point is a plain string.
        let libos = value("loader.entrypoint.uri").or_else(|| value("loader.entrypoint"));
        Some(Self {
            is_debug: is_on("sgx.debug"),
            has_edmm: is_on("sgx.edmm_enable"),
            stack_bytes,
            libos: libos.and_then(Value::as_str).map(String::from),
        })
    }
}

/// The signer writes a table for each trusted file, and those can be megabytes.
fn without_trusted_files(manifest: &[u8]) -> Vec<u8> {
    let mut is_in_file = false;
    let lines = manifest.split_inclusive(|byte| *byte == b'\n').filter(|line| {
        if line.starts_with(b"[") {
            is_in_file = line.starts_with(b"[[sgx.trusted_files]]");
        }
        !is_in_file
    });
    Vec::from_iter(lines).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_in_any_form_and_after_the_trusted_files() {
        let signed = "[loader.entrypoint]\nuri = \"file:/l.so\"\n[sgx]\ndebug = true\n\
            [[sgx.trusted_files]]\nuri = \"file:a\"\n[[sgx.trusted_files]]\nuri = \"file:b\"\n\
            [sys.stack]\nsize = \"2M\"\n";
        let by_hand = "loader.entrypoint = 'file:/l.so'\r\nsgx = { debug = true } # edmm_enable\r\n\
            sys.stack.size = '2m'";
        for manifest in [signed, by_hand, &by_hand.replace("2m", "2097152")] {
            let libos = Some("file:/l.so".into());
            let expected =
                Settings { is_debug: true, has_edmm: false, stack_bytes: 2 << 20, libos };
            assert_eq!(Settings::parse(manifest.as_bytes()), Some(expected));
        }
        assert_eq!(Settings::parse(b"").unwrap().stack_bytes, 256 << 10);
        for bad in ["sys.stack.size = 'much'", "sys.stack.size = 5", "[sgx"] {
            assert_eq!(Settings::parse(bad.as_bytes()), None);
        }
    }
}
