//! The list for a person: a row for each enclave, with its images below it.

use std::fmt::Write;

use sgxprof_core::text::{memory_size, printable};
use sgxprof_live::inventory::Listed;

use crate::container_id;

const HEADINGS: [&str; 9] =
    ["PID", "PROCESS", "CONTAINER", "RUNTIME", "BASE", "SIZE", "IN EPC", "MODE", "THREADS"];

const UNKNOWN: &str = "?";
const NONE: &str = "-";

pub fn text(enclaves: &[Listed]) -> String {
    let headings = HEADINGS.map(String::from);
    let rows: Vec<_> = enclaves.iter().map(row).collect();
    let width = |column: usize| {
        rows.iter().chain([&headings]).map(|row| row[column].chars().count()).max().unwrap_or(0)
    };
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(width);
    let line = |row: &[String]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    let mut text = line(&headings);
    for (enclave, row) in enclaves.iter().zip(&rows) {
        text += &line(row);
        for image in &enclave.images {
            let name = match (&image.path, &image.build_id) {
                (Some(path), _) => printable(path),
                (None, Some(id)) => format!("(no file with build id {id})"),
                (None, None) => "(no file)".into(),
            };
            let _ = writeln!(text, "    {}  {name}", image.address);
        }
    }
    text
}

fn row(enclave: &Listed) -> [String; HEADINGS.len()] {
    let known = |value: Option<String>| value.unwrap_or_else(|| UNKNOWN.into());
    let owner = &enclave.owner;
    let mode = match (enclave.simulated, enclave.debug) {
        (true, _) => "simulation",
        (_, Some(true)) => "debug",
        (_, Some(false)) => "production",
        (_, None) => UNKNOWN,
    };
    [
        owner.pid.to_string(),
        printable(&owner.process),
        container_id::short(owner.container.as_deref().unwrap_or(NONE)),
        owner.runtime.unwrap_or(UNKNOWN).into(),
        known(enclave.base.map(|base| base.to_string())),
        known(enclave.size.map(memory_size)),
        if enclave.simulated { NONE.into() } else { known(enclave.resident.map(memory_size)) },
        mode.into(),
        known(enclave.threads.map(|threads| threads.to_string())),
    ]
}

#[cfg(test)]
mod tests {
    use sgxprof_core::addr::Addr;
    use sgxprof_core::ids::Pid;
    use sgxprof_core::image::ImageFacts;
    use sgxprof_live::inventory::Owner;

    use super::*;

    #[test]
    fn names_stay_text_and_what_is_unknown_is_not_zero() {
        let owner = Owner { pid: Pid(7), process: "a\x1b[2J".into(), ..Owner::default() };
        let image = ImageFacts {
            path: Some("/x\ny".into()),
            address: Addr(16),
            build_id: None,
            lacks_file: false,
        };
        let (size, resident) = (Some(1 << 30), Some(1536 << 10));
        let enclave = Listed { owner, size, resident, images: vec![image], ..Listed::default() };
        let expected = [
            r"PID  PROCESS     CONTAINER  RUNTIME  BASE  SIZE   IN EPC   MODE  THREADS",
            r"7    a\u{1b}[2J  -          ?        ?     1 GiB  1.5 MiB  ?     ?",
            r"    0x10  /x\ny",
        ];
        assert_eq!(Vec::from_iter(text(&[enclave]).lines()), expected);
    }
}
