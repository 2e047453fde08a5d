//! Recordings that share one cache, with files that share one build id.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};

use sgxprof_core::addr::{ElfAddr, FileOffset};
use sgxprof_core::image::{Extent, stub};
use sgxprof_os::image_file;
use sgxprof_os::target_fs::open_regular;
use tempfile::TempDir;

use super::budget::ByteLimit;
use super::*;

struct Sandbox(TempDir);

fn shared_id() -> BuildId {
    BuildId::new(&[0xab; 20])
}

/// All of these have one build id and one layout, and names of one length give one size.
fn program(function: &str) -> Vec<u8> {
    let code = Extent { offset: FileOffset(0), address: ElfAddr(0), len: 0x200 };
    stub::names_only(&shared_id(), code, &[(function.as_bytes(), ElfAddr(0x100), 16)])
}

/// Turns the symbol table into a section of no type and with another name.
fn without_symbols(mut program: Vec<u8>) -> Vec<u8> {
    use goblin::elf::section_header::SHT_SYMTAB;

    let elf = goblin::elf::Elf::parse(&program).unwrap();
    let index = elf.section_headers.iter().position(|section| section.sh_type == SHT_SYMTAB);
    let header = elf.header.e_shoff as usize + index.unwrap() * usize::from(elf.header.e_shentsize);
    program[header..][..8].fill(0);
    program
}

fn function_in(file: File) -> (BuildId, String) {
    let image = Image::load("x".into(), image_file::content(file), |_| None).unwrap();
    let name = image.symbols.name(image.symbols.at(ElfAddr(0x100)).unwrap());
    (image.build_id.unwrap(), name)
}

impl Sandbox {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn folder(&self) -> CacheFolder {
        CacheFolder::at(self.0.path().join("cache"))
    }

    fn install(&self, name: &str, bytes: &[u8]) -> Arc<Image> {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        let file = image_file::content(File::open(&path).unwrap());
        Image::load(path, file, |_| None).unwrap().into()
    }

    fn begin(&self, limits: CacheLimits) -> BuildIdCache {
        BuildIdCache::with_limits(&self.folder(), &InvokingUser::detect(), limits).unwrap()
    }

    fn record(&self, image: &Arc<Image>) -> StoredImage {
        let mut cache = self.begin(CacheLimits::DEFAULT);
        let stored = cache.keep(image);
        assert_eq!(cache.close().unwrap(), None);
        stored
    }

    fn restore(&self, stored: &StoredImage, image: Arc<Image>) {
        let cache = self.begin(CacheLimits::DEFAULT);
        cache.restore(
            image,
            (stored.id.as_ref().unwrap(), &stored.path),
            stored.description.as_ref(),
        );
        assert_eq!(cache.close().unwrap(), None);
    }

    /// What perf finds in the cache.
    fn in_perf(&self, stored: &StoredImage) -> Option<String> {
        let entry = self.folder().root.join(folder::link_to(stored.id.as_ref()?));
        let (id, name) = function_in(File::open(entry.join("elf")).ok()?);
        (Some(id) == stored.id).then_some(name)
    }

    fn in_report(&self, stored: &StoredImage) -> Option<String> {
        let mapped = (stored.id.as_ref()?, &*stored.path);
        let found =
            self.folder().files_of(mapped, stored.description.as_ref(), open_regular).pop()?;
        Some(function_in(image_file::duplicate(found.content.file()?).unwrap()).1)
    }

    #[track_caller]
    fn expect(&self, stored: &StoredImage, name: &str) {
        assert_eq!(
            [self.in_perf(stored), self.in_report(stored)],
            [(); 2].map(|()| Some(name.into()))
        );
    }

    /// Returns how many entries were removed.
    fn prune(&self) -> usize {
        let listing = CacheListing::of(&self.folder(), &InvokingUser::detect()).unwrap();
        listing
            .entries
            .iter()
            .filter(|entry| entry.is_ours && listing.remove(entry).unwrap())
            .count()
    }

    /// Makes an entry by hand, and returns its folder.
    fn plant(&self) -> PathBuf {
        let (root, place) = (self.folder().root, folder::entry("/app".as_ref(), &shared_id()));
        let link = root.join(folder::link_to(&shared_id()));
        for folder in [&root.join(&place), link.parent().unwrap()] {
            fs::create_dir_all(folder).unwrap();
        }
        symlink(Path::new("../..").join(&place), link).unwrap();
        root.join(place)
    }
}

#[test]
fn each_file_with_one_id_keeps_its_names_and_is_stored_once() {
    let sandbox = Sandbox::new();
    let recorded = ["first", "other", "a longer one", "first", "other"]
        .map(|name| (sandbox.record(&sandbox.install("app", &program(name))), name));
    for (stored, name) in &recorded {
        sandbox.expect(stored, name);
    }
    assert_eq!(
        (&recorded[0].0.id, &recorded[0].0.path),
        (&Some(shared_id()), &sandbox.0.path().join("app"))
    );
    assert_eq!(sandbox.prune(), 3);
}

#[test]
fn two_files_of_one_recording_keep_their_names() {
    let sandbox = Sandbox::new();
    let mut cache = sandbox.begin(CacheLimits::DEFAULT);
    let stored =
        ["first", "other"].map(|name| (cache.keep(&sandbox.install(name, &program(name))), name));
    cache.close().unwrap();
    for (stored, name) in &stored {
        sandbox.expect(stored, name);
    }
}

#[test]
fn a_pruned_id_goes_to_no_other_file() {
    let sandbox = Sandbox::new();
    let first = sandbox.record(&sandbox.install("app", &program("first")));
    assert_eq!(sandbox.prune(), 1);
    assert_eq!(sandbox.in_report(&first).unwrap(), "first");

    sandbox.expect(&sandbox.record(&sandbox.install("app", &program("other"))), "other");
    assert_eq!([sandbox.in_perf(&first), sandbox.in_report(&first)], [None, None]);
    sandbox.record(&sandbox.install("moved", &program("first")));
    sandbox.expect(&first, "first");
}

#[test]
fn only_the_recorded_file_is_restored_under_its_id() {
    let sandbox = Sandbox::new();
    // The first has the build id itself, and the second an id that follows from its content.
    let recorded = ["first", "other"]
        .map(|name| (sandbox.record(&sandbox.install("app", &program(name))), name));
    fs::remove_file(sandbox.0.path().join("app")).unwrap();
    assert_eq!(sandbox.prune(), 2);
    for (stored, name) in &recorded {
        sandbox.restore(stored, sandbox.install("given", &program("third")));
        assert_eq!([sandbox.in_perf(stored), sandbox.in_report(stored)], [None, None], "{name}");
        sandbox.restore(stored, sandbox.install("given", &program(name)));
        sandbox.expect(stored, name);
    }
}

#[test]
fn a_debug_file_that_was_not_recorded_is_not_restored() {
    let sandbox = Sandbox::new();
    let stripped = sandbox.install("app", &without_symbols(program("first")));
    let stored = sandbox.record(&stripped);
    assert_eq!(sandbox.prune(), 1);
    let [file, debug] = [stripped, sandbox.install("debug", &program("other"))]
        .map(|image| File::open(&image.name).unwrap());
    let with_debug =
        Image::load("app".into(), image_file::content(file), |_| Some(image_file::boxed(debug)));
    let with_debug = with_debug.unwrap();
    assert!(with_debug.debug_file.is_some());
    sandbox.restore(&stored, with_debug.into());
    let entry = sandbox.folder().root.join(folder::link_to(stored.id.as_ref().unwrap()));
    assert!(entry.join("elf").exists() && !entry.join("debug").exists());
}

#[test]
fn a_report_takes_no_other_file_from_a_cache_that_was_deleted_and_filled_again() {
    let sandbox = Sandbox::new();
    let first = sandbox.record(&sandbox.install("app", &program("first")));
    fs::remove_dir_all(sandbox.folder().root).unwrap();
    sandbox.record(&sandbox.install("app", &program("other")));
    assert_eq!(sandbox.in_report(&first), None);
}

#[test]
fn an_entry_of_the_first_version_keeps_its_names_and_its_id() {
    let sandbox = Sandbox::new();
    let elf = sandbox.plant().join("elf");
    fs::write(&elf, program("first")).unwrap();
    fs::set_permissions(elf, PermissionsExt::from_mode(0o600)).unwrap();
    let old = StoredImage {
        path: sandbox.0.path().join("app"),
        id: Some(shared_id()),
        description: None,
    };
    let other = sandbox.install("app", &program("a longer one"));
    sandbox.expect(&sandbox.record(&other), "a longer one");
    sandbox.expect(&old, "first");

    assert_eq!(sandbox.prune(), 2);
    sandbox.expect(&sandbox.record(&other), "a longer one");
    assert_eq!([sandbox.in_perf(&old), sandbox.in_report(&old)], [None, None]);
}

#[test]
fn an_entry_of_perfs_is_not_pruned_and_stops_following_its_file() {
    let sandbox = Sandbox::new();
    let (image, entry) = (sandbox.install("app", &program("first")), sandbox.plant());
    fs::hard_link(&image.name, entry.join("elf")).unwrap();
    fs::write(entry.join("probes"), "").unwrap();
    let first = sandbox.record(&image);
    sandbox.expect(&sandbox.record(&sandbox.install("app", &program("other"))), "other");
    assert_eq!((sandbox.prune(), &first.id), (1, &Some(shared_id())));
    sandbox.expect(&first, "first");
}

#[test]
fn a_file_that_anybody_can_write_takes_no_build_id() {
    let sandbox = Sandbox::new();
    let forged = sandbox.install("forged", &program("other"));
    fs::set_permissions(&forged.name, PermissionsExt::from_mode(0o666)).unwrap();
    sandbox.expect(&sandbox.record(&forged), "other");
    assert!(!sandbox.folder().has(&shared_id()));
}

#[test]
fn a_file_that_is_overwritten_after_it_was_loaded_keeps_its_names() {
    let sandbox = Sandbox::new();
    let image = sandbox.install("app", &program("first"));
    let modified = image.name.metadata().unwrap().modified().unwrap();
    // The kernel stamps files by a clock that ticks every few milliseconds.
    thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&image.name, program("other")).unwrap();
    File::open(&image.name).unwrap().set_modified(modified).unwrap();
    sandbox.expect(&sandbox.record(&image), "first");
}

#[test]
fn past_the_limits_an_image_gets_its_names_and_then_nothing() {
    let sandbox = Sandbox::new();
    let limit = |total| ByteLimit { total, per_user: 0 };
    let folders = 4096 * (sandbox.0.path().iter().count() as u64 + 3);
    let mut cache =
        sandbox.begin(CacheLimits { copies: limit(150_000), names: limit(2 * folders + 4096) });
    let [whole, names, nothing] = ["first", "other", "third"].map(|name| {
        cache.keep(&sandbox.install(name, &[program(name), vec![1; 100_000]].concat()))
    });
    let notice = cache.close().unwrap().unwrap();
    assert!(notice.contains("/other, and nothing of /") && notice.contains("/third. "), "{notice}");
    sandbox.expect(&whole, "first");
    sandbox.expect(&names, "other");
    assert_eq!(
        [sandbox.in_perf(&nothing), sandbox.in_report(&nothing)],
        [None, Some("third".into())]
    );
    let listing = CacheListing::of(&sandbox.folder(), &InvokingUser::detect()).unwrap();
    assert!(listing.entries.iter().map(|entry| entry.bytes).sum::<u64>() < 105_000);
}

#[test]
fn no_user_takes_the_whole_of_a_limit() {
    use super::budget::{Budget, FileOwner};
    let mut account = Budget::new(CacheLimits::DEFAULT).copies;
    let takers = [
        FileOwner::User(1),
        FileOwner::User(1),
        FileOwner::User(2),
        FileOwner::Trusted,
        FileOwner::Trusted,
    ];
    assert_eq!(takers.map(|owner| account.take(owner, 1 << 30)), [true, false, true, true, true]);
    assert!(!account.take(FileOwner::Trusted, 1) && !account.take(FileOwner::User(1), u64::MAX));
}

#[test]
fn what_a_running_recording_needs_is_not_pruned() {
    let sandbox = Sandbox::new();
    let mut cache = sandbox.begin(CacheLimits::DEFAULT);
    cache.keep(&sandbox.install("app", &program("first")));
    cache.end_file().wait();
    assert_eq!(sandbox.prune(), 0);
    cache.close().unwrap();
    // A child that another test is starting has our descriptors until it runs its program.
    assert!((0..10_000).any(|_| sandbox.prune() == 1));
}

#[test]
fn no_name_leads_among_the_links_or_into_another_entry() {
    let id = shared_id();
    let place = |name: &str| folder::entry(name.as_ref(), &id).parent().unwrap().to_owned();
    assert_eq!(place("/.build-id/ab"), Path::new("_.build-id/ab"));
    assert_eq!(place(&format!("/../lib/{id}/debug")), Path::new(&format!("lib/_{id}/debug")));
}
