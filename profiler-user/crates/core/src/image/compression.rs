//! Sections of debug information, which a linker or `objcopy` may have compressed.
//!
//! The flag `SHF_COMPRESSED` announces a header that names zlib or zstd. In GNU's older form, the
//! section is called `.zdebug_…`, and begins with `ZLIB` and its length.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use goblin::container::Ctx;
use goblin::elf::compression_header::{CompressionHeader, ELFCOMPRESS_ZLIB};
use goblin::elf::section_header::{SHF_COMPRESSED, SectionHeader};

use super::{Extent, Sections, Source};

const ELFCOMPRESS_ZSTD: u32 = 2;
const DAMAGED: &str = "its compressed data is damaged";

#[derive(Clone, Copy, Debug)]
enum Form {
    Plain,
    Standard(Ctx),
    Gnu,
}

#[derive(Clone, Copy, Debug)]
pub struct DebugSection {
    /// Its bytes as they lie in the file.
    pub extent: Extent,
    form: Form,
}

impl DebugSection {
    /// The sections that hold what `name`, such as `.debug_info`, stands for. Only a file that has
    /// not been linked has several.
    pub fn all<'a>(sections: &'a Sections, name: &'a str) -> impl Iterator<Item = Self> + 'a {
        let old_name = name.replacen('.', ".z", 1);
        let found = move |header: &SectionHeader| {
            let is_compressed = header.sh_flags & u64::from(SHF_COMPRESSED) != 0;
            let form = match sections.is_named(header, name) {
                true if is_compressed => Form::Standard(sections.ctx),
                true => Form::Plain,
                false => sections.is_named(header, &old_name).then_some(Form::Gnu)?,
            };
            Some(Self { extent: Extent::of_section(header), form })
        };
        sections.headers.iter().filter(|header| header.sh_size > 0).filter_map(found)
    }

    pub fn is_compressed(&self) -> bool {
        !matches!(self.form, Form::Plain)
    }

    /// Its content, unless that is longer than `limit`.
    pub fn read(&self, source: &(impl Source + ?Sized), limit: u64) -> Result<Vec<u8>> {
        let fits = |len: u64| {
            ensure!(len <= limit, "it is above the limit of {} MiB", limit >> 20);
            Ok(len)
        };
        fits(self.extent.len)?;
        let bytes = self.extent.read(source)?;
        let (method, len, packed) = match self.form {
            Form::Plain => return Ok(bytes),
            Form::Standard(ctx) => {
                let packed = bytes.get(CompressionHeader::size(ctx)..).context(DAMAGED)?;
                let header = CompressionHeader::parse(&bytes, 0, ctx)?;
                (header.ch_type, header.ch_size, packed)
            }
            Form::Gnu => {
                let rest = bytes.strip_prefix(b"ZLIB").and_then(<[u8]>::split_first_chunk);
                let (len, packed) = rest.context(DAMAGED)?;
                (ELFCOMPRESS_ZLIB, u64::from_be_bytes(*len), packed)
            }
        };
        let plain = match method {
            ELFCOMPRESS_ZLIB => from_zlib(packed, fits(len)?),
            ELFCOMPRESS_ZSTD => from_zstd(packed, fits(len)?),
            _ => bail!("it is compressed by method {method}, which is neither zlib nor zstd"),
        };
        plain.filter(|plain| plain.len() as u64 == len).context(DAMAGED)
    }
}

fn from_zlib(packed: &[u8], len: u64) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    // Asking for one more byte reaches the checksum.
    flate2::bufread::ZlibDecoder::new(packed).take(len + 1).read_to_end(&mut plain).ok()?;
    Some(plain)
}

/// lld and mold compress a section in parts, each of which is a frame.
fn from_zstd(packed: &[u8], len: u64) -> Option<Vec<u8>> {
    let mut plain = vec![0; len as usize];
    let written = ruzstd::decoding::FrameDecoder::new().decode_all(packed, &mut plain).ok()?;
    plain.truncate(written);
    Some(plain)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use goblin::container::{Container, Endian};
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;
    use crate::addr::{ElfAddr, FileOffset};

    fn read(form: Form, bytes: &[u8], limit: u64) -> Result<Vec<u8>> {
        let extent = Extent { offset: FileOffset(0), address: ElfAddr(0), len: bytes.len() as u64 };
        DebugSection { extent, form }.read(&bytes.to_vec(), limit)
    }

    #[test]
    fn each_form_gives_its_content_and_a_damaged_one_no_other_length() {
        let plain = Vec::from_iter((0..3000_u32).map(|n| (n * n % 7) as u8));
        let len = plain.len() as u64;
        let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        zlib.write_all(&plain).unwrap();
        let zlib = zlib.finish().unwrap();
        let frames =
            plain.chunks(1000).map(|part| compress_to_vec(part, CompressionLevel::Fastest));
        let zstd = Vec::from_iter(frames.flatten());
        let standard = |method: u64, packed: &[u8]| {
            let form = Form::Standard(Ctx::new(Container::Big, Endian::Little));
            (form, [[method, len, 1].map(u64::to_le_bytes).as_flattened(), packed].concat())
        };
        let gnu = (Form::Gnu, [b"ZLIB", &len.to_be_bytes()[..], &zlib].concat());
        let mut random = fastrand::Rng::with_seed(3);
        for (form, bytes) in [standard(1, &zlib), standard(2, &zstd), gnu] {
            assert_eq!(read(form, &bytes, len).unwrap(), plain);
            assert!(read(form, &bytes, len - 1).unwrap_err().to_string().contains("limit"));
            for _ in 0..500 {
                let mut damaged =
                    bytes[..random.usize(1..3 * bytes.len()).min(bytes.len())].to_vec();
                let at = random.usize(..damaged.len());
                damaged[at] = random.u8(..);
                let found = read(form, &damaged, 1 << 20);
                assert!(found.map_or(true, |found| found.len() == plain.len()));
            }
        }
        let (form, bytes) = standard(9, &zlib);
        assert!(read(form, &bytes, len).unwrap_err().to_string().contains("method 9"));
    }
}
