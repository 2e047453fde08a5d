//! Reads a recording or a pack, and fails if another file's bytes take its place meanwhile.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use sgxprof_core::image::FileVersion;
use sgxprof_os::image_file;

use super::read::Header;
use super::writer::HEADER_LEN;

const COMPARED_BYTES: u64 = 16 << 10;

/// A running recording may go on growing: it changes its header, and none of the records that it has.
pub struct OverwriteGuard {
    file: File,
    version: FileVersion,
    /// The first and the last bytes of the records, each with their offset. They hold the samples'
    /// times, and so differ in any other recording.
    known: [(u64, Vec<u8>); 2],
}

impl OverwriteGuard {
    pub fn new(mut file: File) -> io::Result<Self> {
        let version = image_file::version(&file)?;
        let growing = Header::read(&mut file).ok().filter(|header| !header.is_finished());
        let len = file.metadata()?.len().min(growing.map_or(u64::MAX, |header| header.data.end));
        let read = |start: u64| {
            let start = start.max(HEADER_LEN).min(len);
            let mut bytes = vec![0; COMPARED_BYTES.min(len - start) as usize];
            file.read_exact_at(&mut bytes, start).map(|()| (start, bytes))
        };
        let known = [read(0), read(len.saturating_sub(COMPARED_BYTES))];
        let [Ok(first), Ok(last)] = known else { return Err(overwritten()) };
        file.rewind()?;
        Ok(Self { file, version, known: [first, last] })
    }

    fn check(&mut self) -> io::Result<()> {
        let version = image_file::version(&self.file)?;
        let is_there = |(at, known): &(u64, Vec<u8>)| {
            let mut bytes = vec![0; known.len()];
            self.file.read_exact_at(&mut bytes, *at).is_ok() && bytes == *known
        };
        if version != self.version && !self.known.iter().all(is_there) {
            return Err(overwritten());
        }
        self.version = version;
        Ok(())
    }
}

fn overwritten() -> io::Error {
    io::Error::other("it was overwritten while it was read; try again")
}

impl Read for OverwriteGuard {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(into)?;
        self.check().map(|()| len)
    }
}

impl Seek for OverwriteGuard {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::example::file_with;

    use super::*;
    use crate::perf_data::Reader;
    use crate::perf_data::example::{CALL_GRAPHS, recording};

    #[test]
    fn a_recording_may_grow_while_it_is_read_and_may_not_be_overwritten() {
        let [first, other, _] = CALL_GRAPHS.map(recording);
        let walk_after = |change: &dyn Fn(&File) -> io::Result<()>| {
            let file = file_with(&first);
            let mut reader =
                Reader::new(OverwriteGuard::new(file.try_clone().unwrap()).unwrap()).unwrap();
            change(&file).unwrap();
            reader.walk(|_| Ok(())).map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(walk_after(&|file| file.write_all_at(b"more", first.len() as u64)), Ok(()));
        let refusal = Err(overwritten().to_string());
        assert_eq!(walk_after(&|file| file.write_all_at(&other, 0)), refusal);
        assert_eq!(walk_after(&|file| file.set_len(first.len() as u64 / 2)), refusal);
    }
}
