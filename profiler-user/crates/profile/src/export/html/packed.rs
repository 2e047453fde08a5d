//! Long lists of numbers as short text: LEB128, then zlib, then base64. `unpack` in the page reads it.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use itertools::Itertools;

#[derive(Default)]
pub struct PackedNumbers(Vec<u8>);

impl PackedNumbers {
    pub fn push(&mut self, numbers: &[u64]) {
        for &number in numbers {
            // Protocol buffers write a length as LEB128.
            prost::encode_length_delimiter(number as usize, &mut self.0).expect("a Vec has room");
        }
    }

    /// Adds the nodes of a tree, each with its depth and its label. Each is followed by all that it
    /// calls, and the first is the root. `Tree` in the page reads them.
    pub fn push_tree(&mut self, nodes: impl ExactSizeIterator<Item = (u32, u64)>) {
        self.push(&[nodes.len() as u64]);
        for ((before, _), (depth, label)) in nodes.tuple_windows() {
            self.push(&[(before + 1 - depth).into(), label]);
        }
    }

    pub fn text(&self) -> io::Result<String> {
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::new(3));
        zlib.write_all(&self.0)?;
        Ok(BASE64_STANDARD.encode(zlib.finish()?))
    }
}
