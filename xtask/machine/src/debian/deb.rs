//! Unpacks the files of a `.deb`: an `ar` archive around a compressed `tar`.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail};
use liblzma::read::XzDecoder;

pub(super) fn unpack(deb: &Path, folder: &Path) -> Result<()> {
    let mut members = ar::Archive::new(BufReader::new(File::open(deb)?));
    while let Some(member) = members.next_entry() {
        let member = member?;
        let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        let files: Box<dyn Read> = match name.strip_prefix("data.tar") {
            None => continue,
            Some("") => Box::new(member),
            Some(".xz") => Box::new(XzDecoder::new(member)),
            Some(_) => bail!("it holds {name}, and only xz is supported"),
        };
        // `tar` refuses to write outside `folder`, and drops owners and set-id bits.
        return Ok(tar::Archive::new(BufReader::new(files)).unpack(folder)?);
    }
    bail!("it holds no data.tar")
}
