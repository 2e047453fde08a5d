//! Tests that pass through all of the crate's modules.

use std::fs;

use crate::model::{Profile, ReadOptions, Split};
use crate::perf_data::example::{CALL_GRAPHS, recording};

fn read(bytes: &[u8]) -> anyhow::Result<Profile> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    Profile::read(file.path(), &ReadOptions::default(), Split { by_thread: true, by_time: true })
}

#[test]
fn a_damaged_file_gives_a_profile_or_an_error() {
    let mut random = fastrand::Rng::with_seed(5);
    for call_graph in CALL_GRAPHS {
        let whole = recording(call_graph);
        let sound = read(&whole).unwrap();
        let accepted = (0..150).filter(|_| {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..12) {
                bytes[random.usize(..whole.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            bytes.truncate(random.usize(..4 * whole.len()));
            let Ok(profile) = read(&bytes) else { return false };
            assert!(profile.events.values().map(|event| event.total.samples).sum::<u64>() <= 30);
            crate::export::write_every_format(&profile);
            crate::diff::write_every_format([&profile, &sound]);
            true
        });
        assert!((75..150).contains(&accepted.count()));
    }
}
