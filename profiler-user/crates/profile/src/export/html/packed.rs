//! Long lists of numbers as short text: LEB128, then zlib, then base64. `unpack` in the page reads it.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::ZlibEncoder;

#[derive(Default)]
pub struct PackedNumbers(Vec<u8>);

impl PackedNumbers {
    pub fn push(&mut self, numbers: &[u64]) {
        for &number in numbers {
            // Protocol buffers write a length as LEB128.
            prost::encode_length_delimiter(number as usize, &mut self.0).expect("a Vec has room");
        }
    }

    pub fn text(&self) -> io::Result<String> {
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::new(3));
        zlib.write_all(&self.0)?;
        Ok(BASE64_STANDARD.encode(zlib.finish()?))
    }
}
