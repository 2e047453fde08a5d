use super::*;
use crate::model::FileId;
use crate::model::example::PERIOD;

const READ: &str = "e:chroot_read@libsysdb.so";
const VERIFY: &str = "e:read_and_verify_trusted_file@libsysdb.so";
const WRITE: &str = "e:chroot_encrypted_write@libsysdb.so";
const FLUSH: &str = "e:ipf_write.part.0@libsysdb.so";
const STREAM: &str = "e:PalStreamRead@libpal.so";

/// The frames, their samples, and those of them that name each file.
type Stack<'a> = (&'a [&'a str], u64, &'a [(&'a str, u64)]);

fn profile(stacks: &[Stack]) -> Profile {
    let plain = Vec::from_iter(stacks.iter().map(|(names, samples, _)| (*names, *samples)));
    let mut profile = Profile::example(Event::Cpu, &plain);
    let cpu = profile.events.get_mut(&Event::Cpu).unwrap();
    for whole in std::mem::take(&mut cpu.cells) {
        let (.., files) = stacks.iter().find(|it| it.1 == whole.weight.samples).unwrap();
        let rest = whole.weight.samples - files.iter().map(|(_, samples)| samples).sum::<u64>();
        let named = files.iter().map(|&(name, samples)| (cpu.files.add(Ok(name.into())), samples));
        for (file, samples) in named.chain([(FileId::default(), rest)]).filter(|it| it.1 > 0) {
            let weight = Weight { samples, value: samples * PERIOD };
            cpu.cells.push(Cell { file, weight, ..whole });
        }
    }
    profile
}

/// The samples of each row: all, hashing, encrypting and moving.
fn rows(profile: &Profile) -> Vec<(FileName, Option<FileKind>, [u64; 4])> {
    let row = |FileTime { file, kind, total, hashing, encrypting, moving }| {
        (file, kind, [total, hashing, encrypting, moving].map(|weight| weight.samples))
    };
    file_times(file_samples(profile, Event::Cpu)).into_iter().map(row).collect()
}

#[test]
fn a_files_time_is_split_by_the_work() {
    let profile = profile(&[
        (&["e:main", READ, VERIFY, "e:sha256"], 50, &[("/a", 40), ("/b", 10)]),
        (&["e:main", READ, VERIFY, STREAM, "k:copy"], 7, &[("/a", 7)]),
        (&["e:main", READ], 3, &[("/a", 1), ("/plain", 2)]),
        (&["e:main", WRITE, FLUSH, "e:aes"], 20, &[("/db", 20)]),
        (&["e:main", WRITE, FLUSH, "e:cb_write@libsysdb.so", "k:copy"], 5, &[("/db", 5)]),
        (&["e:main", "e:ipf_write@app"], 99, &[]),
    ]);
    let expected = [
        (Ok("/a".into()), Some(FileKind::Trusted), [48, 40, 0, 8]),
        (Ok("/db".into()), Some(FileKind::Encrypted), [25, 0, 20, 5]),
        (Ok("/b".into()), Some(FileKind::Trusted), [10, 10, 0, 0]),
        (Ok("/plain".into()), Some(FileKind::Plain), [2, 0, 0, 2]),
    ];
    assert_eq!(rows(&profile), expected);
}

#[test]
fn time_without_a_name_says_why() {
    let profile = profile(&[
        (&["e:main", READ, VERIFY], 9, &[("/a", 1)]),
        (&["e:[enclave]", "sgx_ocall_pread"], 7, &[]),
        (&["e:[enclave]", "e:[unconfirmed]"], 5, &[]),
        (&["e:main", "e:libsysdb.so+0x10@libsysdb.so"], 3, &[]),
    ]);
    let expected = [
        (Err(MissingFile::NotRecorded), Some(FileKind::Trusted), [8, 8, 0, 0]),
        (Err(MissingFile::EnclaveNotRead), None, [7, 0, 0, 0]),
        (Err(MissingFile::Unconfirmed), None, [5, 0, 0, 0]),
        (Err(MissingFile::NoSymbols), None, [3, 0, 0, 0]),
        (Ok("/a".into()), Some(FileKind::Trusted), [1, 1, 0, 0]),
    ];
    assert_eq!(rows(&profile), expected);
}
