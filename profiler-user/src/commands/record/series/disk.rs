//! A full disk costs samples, and neither the file nor the rest of the recording. Ending would also
//! end a command that we have started.

use std::io::{self, ErrorKind};

use sgxprof_os::terminal;
use sgxprof_profile::perf_data::Writer;

#[derive(Default)]
pub struct DiskSpace {
    /// It stays set until a flush works again.
    is_full: bool,
    pub first_refusal: Option<io::Error>,
}

impl DiskSpace {
    /// Whether the file can take another sample, and still be finished.
    pub fn has_room(&mut self, writer: &mut Writer) -> io::Result<bool> {
        Ok(!self.is_full && self.allows(writer.reserve())?)
    }

    /// Says whether all is in the file. If not, the rest waits for the next try.
    pub fn flush(&mut self, writer: &mut Writer) -> io::Result<bool> {
        self.allows(writer.flush())
    }

    fn allows(&mut self, result: io::Result<()>) -> io::Result<bool> {
        self.is_full = result.is_err();
        match result {
            Err(error) if !is_out_of_space(&error) => return Err(error),
            Err(error) if self.first_refusal.is_none() => {
                terminal::say(format!(
                    "Note: The file cannot grow: {error}. Samples are counted as lost until there \
                     is room again."
                ));
                self.first_refusal = Some(error);
            }
            _ => {}
        }
        Ok(!self.is_full)
    }
}

/// An exceeded quota and `ulimit -f` count too.
pub fn is_out_of_space(error: &io::Error) -> bool {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}
