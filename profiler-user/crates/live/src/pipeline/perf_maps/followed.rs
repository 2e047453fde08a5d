//! One perf map or jitdump, which is read as it grows.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use sgxprof_core::generated_code::{Clock, NamedCode, NamesReader, Reading};
use sgxprof_core::ids::Time;

use super::search::Owner;
use crate::machine::Machine;

const PIECE_BYTES: usize = 256 << 10;

/// A file has been written anew if this many bytes before our position have changed.
const TAIL_BYTES: usize = 256;

pub struct FollowedFile {
    pub path: PathBuf,
    /// Whether the process has it open, and so would not write it anew.
    pub is_held: bool,
    /// It keeps other processes from taking the file for theirs.
    pub owner: Arc<Owner>,
    file: File,
    reader: NamesReader,
    position: u64,
    tail: Vec<u8>,
    /// The file had no more than `position` bytes then.
    read_at: Time,
    clock: Clock,
}

impl FollowedFile {
    pub fn new(path: PathBuf, file: File, number: u16, owner: Arc<Owner>, clock: Clock) -> Self {
        let (is_held, position, tail, read_at) = Default::default();
        let reader = NamesReader::new(number);
        Self { path, is_held, owner, file, reader, position, tail, read_at, clock }
    }

    pub fn read(&mut self, machine: &dyn Machine, has_ended: bool, out: &mut Vec<Arc<NamedCode>>) {
        let began = machine.now();
        let Ok(len) = self.file.metadata().map(|metadata| metadata.len()) else { return };
        let (absent_at, clock) = (self.read_at, self.clock);
        let reading = Reading { absent_at, present_at: machine.now(), clock };
        if self.is_rewritten() {
            if self.is_held {
                self.reader.give_up("was overwritten by another process", reading, out);
            }
            self.reader.restart();
            (self.position, self.tail) = Default::default();
        }
        let mut piece = vec![0; len.saturating_sub(self.position).min(PIECE_BYTES as u64) as usize];
        while self.position < len && self.reader.failure.is_none() {
            let wanted = piece.len().min((len - self.position) as usize);
            let Ok(count @ 1..) = self.file.read_at(&mut piece[..wanted], self.position) else {
                return;
            };
            self.reader.read(&piece[..count], reading, out);
            self.position += count as u64;
            self.tail = piece[count.saturating_sub(TAIL_BYTES)..count].to_vec();
        }
        if has_ended {
            self.reader.finish(reading, out);
        }
        self.read_at = began;
    }

    fn is_rewritten(&self) -> bool {
        let mut found = vec![0; self.tail.len()];
        let read = self.file.read_exact_at(&mut found, self.position - self.tail.len() as u64);
        read.is_err() || found != self.tail
    }

    pub fn failure(&self) -> Option<String> {
        let (path, why) = (super::search::shown(&self.path), self.reader.failure?);
        let fix = match self.is_held && why.contains("another") {
            true => " Give each process a folder of its own for it.",
            false => "",
        };
        Some(format!("{path} {why}, so the generated code of later samples has no names.{fix}"))
    }
}
