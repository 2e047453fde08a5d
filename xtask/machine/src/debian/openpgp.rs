//! Checks the one kind of OpenPGP message that an archive uses: clear text with version 4 RSA
//! signatures (RFC 4880, sections 5.2.3, 5.2.4 and 7). `ring` does the cryptography.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{
    RSA_PKCS1_2048_8192_SHA256, RSA_PKCS1_2048_8192_SHA512, RsaPublicKeyComponents,
};

const RSA: u8 = 1;
const SIGNATURE_PACKET: u8 = 2;
const TEXT_SIGNATURE: u8 = 1;

pub(super) type Key = RsaPublicKeyComponents<Vec<u8>>;

/// The keys that sign Debian's archive.
pub(super) fn debian_keys() -> Vec<Key> {
    let key = |(_fingerprint, packet): (&str, Vec<u8>)| {
        let mut fields = Bytes(&packet);
        let [4, _, _, _, _, RSA] = fields.take(6)? else {
            return None;
        };
        let (n, e) = (fields.integer()?.to_vec(), fields.integer()?.to_vec());
        Some(Key { n, e })
    };
    key_packets().filter_map(key).collect()
}

fn key_packets() -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    include_str!("archive-keys.txt").split("\n\n").filter_map(|paragraph| {
        let mut lines = paragraph.lines().filter(|line| !line.starts_with('#'));
        let fingerprint = lines.next()?;
        Some((fingerprint, BASE64_STANDARD.decode(lines.collect::<String>()).ok()?))
    })
}

/// The signed text of `message`, if one of `keys` signed it. Nothing unsigned is returned.
pub(super) fn verified_text(message: &str, keys: &[Key]) -> Result<String> {
    let (lines, packets) = split(message).context("it is not a signed OpenPGP message")?;
    let canonical = lines.join("\r\n");
    let mut packets = Bytes(&packets);
    let good = std::iter::from_fn(|| packets.packet())
        .filter(|&(tag, _)| tag == SIGNATURE_PACKET)
        .take(16)
        .any(|(_, body)| check(body, canonical.as_bytes(), keys) == Some(true));
    ensure!(good, "it has no good signature by a key of Debian's archive");
    Ok(lines.join("\n"))
}

/// The lines of text, and the signature packets.
fn split(message: &str) -> Option<(Vec<&str>, Vec<u8>)> {
    let mut lines = message.lines().map(|line| line.trim_end_matches([' ', '\t']));
    lines.find(|&line| line == "-----BEGIN PGP SIGNED MESSAGE-----")?;
    lines.find(|line| line.is_empty())?;
    let text = (lines.by_ref())
        .take_while(|&line| line != "-----BEGIN PGP SIGNATURE-----")
        .map(|line| line.strip_prefix("- ").unwrap_or(line))
        .collect();
    lines.find(|line| line.is_empty())?;
    let is_checksum = |line: &str| line.starts_with('=') && line.len() == 5;
    let armour: String =
        lines.take_while(|line| !is_checksum(line) && !line.starts_with('-')).collect();
    Some((text, BASE64_STANDARD.decode(armour).ok()?))
}

/// Whether one of `keys` made the signature, or `None` for a kind that is not supported.
fn check(packet: &[u8], text: &[u8], keys: &[Key]) -> Option<bool> {
    let mut fields = Bytes(packet);
    let algorithm = match fields.take(4)? {
        [4, TEXT_SIGNATURE, RSA, 8] => &RSA_PKCS1_2048_8192_SHA256,
        [4, TEXT_SIGNATURE, RSA, 10] => &RSA_PKCS1_2048_8192_SHA512,
        _ => return None,
    };
    let hashed = &packet[..6 + fields.counted(2)?.len()];
    let _unhashed = fields.counted(2)?;
    let _digest_start = fields.take(2)?;
    let value = fields.integer()?;
    let length = u32::try_from(hashed.len()).ok()?.to_be_bytes();
    let signed = [text, hashed, &[4, 0xff], &length].concat();
    Some(keys.iter().any(|key| {
        // OpenPGP drops leading zeros, and PKCS #1 wants them.
        let zeros = vec![0; key.n.len().saturating_sub(value.len())];
        key.verify(algorithm, &signed, &[&zeros, value].concat()).is_ok()
    }))
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some((self.take(width)?.iter()).fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.number(width)?;
        self.take(count)
    }

    fn integer(&mut self) -> Option<&'a [u8]> {
        let bits = self.number(2)?;
        self.take(bits.div_ceil(8))
    }

    /// A packet's tag and body, in the old or the new framing.
    fn packet(&mut self) -> Option<(u8, &'a [u8])> {
        let first = self.take(1)?[0];
        if first & 0x40 == 0 {
            return Some((first >> 2 & 0xf, self.counted(1 << (first & 3))?));
        }
        let length = match self.number(1)? {
            short @ ..192 => short,
            high @ 192..224 => ((high - 192) << 8) + self.number(1)? + 192,
            255 => self.number(4)?,
            _ => return None,
        };
        Some((first & 0x3f, self.take(length)?))
    }
}

#[cfg(test)]
mod tests {
    use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

    use super::super::download::hex;
    use super::*;

    #[test]
    fn each_key_has_its_stated_fingerprint() {
        assert_eq!(debian_keys().len(), 3);
        for (fingerprint, packet) in key_packets() {
            let length = u16::try_from(packet.len()).unwrap().to_be_bytes();
            let framed = [&[0x99], &length[..], &packet].concat();
            let computed = hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &framed).as_ref());
            assert_eq!(computed.to_uppercase(), fingerprint);
        }
    }
}
