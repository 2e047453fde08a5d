//! Fortanix EDP. Its runner is given a `.sgxs` file, and nothing on the host names the ELF file
//! that was converted to it. cargo's runner adds the suffix to that file's path.

use super::{Hints, Host, Runtime};

pub struct Fortanix;

impl Runtime for Fortanix {
    fn inspect(&self, host: &Host) -> Option<Hints> {
        let converted =
            host.arguments.iter().filter(|it| it.extension().is_some_and(|it| it == "sgxs"));
        let mut files: Vec<_> = converted.clone().map(|it| it.with_extension("")).collect();
        // Somebody who converts by hand may keep both under other names, but side by side.
        files
            .extend(converted.flat_map(|it| ["elf", "so"].map(|suffix| it.with_extension(suffix))));
        (!files.is_empty()).then(|| Hints { runtime: "fortanix-edp", files, ..Hints::default() })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::runtime::fake::FakeHost;

    #[test]
    fn the_elf_file_is_found_from_the_converted_one() {
        let arguments = vec!["ftxsgx-runner", "--signature", "dummy", "out/my.app.sgxs"];
        let hints = FakeHost { arguments, ..FakeHost::default() }.inspect().unwrap();
        assert_eq!((hints.runtime, &*hints.files[0]), ("fortanix-edp", Path::new("out/my.app")));
        assert_eq!(
            FakeHost { arguments: vec!["cat", "sgxs"], ..FakeHost::default() }.inspect(),
            None
        );
    }
}
