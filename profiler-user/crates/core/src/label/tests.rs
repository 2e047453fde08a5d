//! Locates variables in this very process, through its real loader, and reads values in generated
//! memory.

#![expect(
    clippy::disallowed_types,
    clippy::disallowed_methods,
    reason = "these tests build and run real libraries"
)]

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use super::plan::{Guard, TlsStorage};
use super::spec::LabelType;
use super::*;
use crate::addr::Bias;
use crate::image::{Image, MappedImage};
use crate::mapping::Backing;
use crate::memory::Memory;
use crate::memory::fake::{FakeMemory, OwnMemory, own_mappings};

const ENTRY: Addr = Addr(0x1000);

fn read(
    location: Result<LabelLocation, MissingLabel>,
    fs_base: Addr,
    memory: &impl Memory,
) -> Result<LabelValue, MissingLabel> {
    let mut plan = LabelPlan::default();
    plan.is_on = true;
    plan.set(ENTRY, location);
    plan.read(fs_base, ENTRY, memory).unwrap().value
}

/// On x86-64, glibc's handle of a thread is its FS base.
fn own_fs_base() -> Addr {
    // SAFETY: the call takes no argument.
    Addr(unsafe { libc::pthread_self() })
}

/// A library that is loaded into this process.
struct Library {
    handle: usize,
    folder: tempfile::TempDir,
}

impl Library {
    fn load(source: &str, flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.c"), source).unwrap();
        let build = format!("${{CC:-cc}} -O2 -fPIC -shared -Wl,--build-id {flags} a.c -o a.so");
        assert!(
            Command::new("sh")
                .args(["-c", &build])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        let path = CString::new(folder.path().join("a.so").as_os_str().as_bytes()).unwrap();
        // SAFETY: the path is a C string, and the library has no constructor.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) } as usize;
        assert_ne!(handle, 0);
        Self { handle, folder }
    }

    fn function(&self, name: &CStr) -> extern "C" fn(i64) {
        // SAFETY: the handle is open, and each function of these libraries has that type.
        unsafe { std::mem::transmute(libc::dlsym(self.handle as _, name.as_ptr())) }
    }

    /// Without libc among the images, only the relocations can tell.
    fn location(&self, wanted: &str, with_libc: bool) -> Result<LabelLocation, MissingLabel> {
        let own = self.folder.path().canonicalize().unwrap();
        let is_wanted =
            |path: &Path| path.starts_with(&own) || (with_libc && path.ends_with("libc.so.6"));
        let mut images = Vec::new();
        for mapping in own_mappings() {
            if let Backing::File { path, zero, .. } = mapping.backing
                && zero == mapping.range.start
                && is_wanted(&path)
            {
                let file = crate::image::example::read_file(&path);
                let image = Image::load(path.to_path_buf(), file, |_| None).unwrap();
                let bias = Bias::between(image.headers.header_address().unwrap(), zero);
                images.push(MappedImage::new(image.into(), bias));
            }
        }
        images.dedup_by(|a, b| a.image.name == b.image.name);
        LabelLocator::new(wanted.parse().unwrap()).location(ENTRY, &images, &OwnMemory)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and none of its functions is called after this.
        unsafe { libc::dlclose(self.handle as _) };
    }
}

const SOURCE: &str = r#"
    __thread char before[24] = "padding";
    __thread short exported;
    static __thread volatile long hidden;
    __thread int mangled __asm__("_ZN3app6tenantE");
    int shared;
    void set(long value) { exported = value; hidden = value + 1; mangled = value + 2; }
    void first(long value) { static __thread volatile int twice __asm__("twice.0"); twice = value; }
    void second(long value) { static __thread volatile int twice __asm__("twice.1"); twice = value; }
"#;

#[test]
fn a_librarys_variable_is_found_under_every_model() {
    for (flags, with_libc) in
        [("", true), ("-ftls-model=initial-exec", true), ("-ftls-model=initial-exec", false)]
    {
        let library = Library::load(SOURCE, flags);
        library.function(c"set")(-5);
        for (wanted, expected) in [
            ("exported", Ok(LabelValue::Unsigned(65_531))),
            ("exported,signed", Ok(LabelValue::Signed(-5))),
            ("hidden, Signed", Ok(LabelValue::Signed(-4))),
            ("app::tenant,signed", Ok(LabelValue::Signed(-3))),
            ("before", Ok(LabelValue::text(b"padding"))),
            ("before,pointer", Err(MissingLabel::WrongSize)),
            ("shared", Err(MissingLabel::NotThreadLocal)),
            ("twice", Err(MissingLabel::Ambiguous)),
            ("absent", Err(MissingLabel::NotFound)),
        ] {
            let found = read(library.location(wanted, with_libc), own_fs_base(), &OwnMemory);
            assert_eq!(found, expected, "{wanted} with {flags:?}, {with_libc}");
        }
    }
}

#[test]
fn a_block_of_a_library_that_is_gone_is_never_read() {
    let old = Library::load(SOURCE, "");
    let (set, (report, reported), (_hold, held)) =
        (old.function(c"set"), mpsc::channel(), mpsc::channel::<()>());
    thread::spawn(move || {
        set(7);
        report.send(own_fs_base()).unwrap();
        let _ = held.recv();
    });
    let (other, memory) = (reported.recv().unwrap(), OwnMemory);
    let old_location = old.location("exported", true);
    assert_eq!(read(old_location, other, &memory), Ok(LabelValue::Unsigned(7)));
    assert_eq!(read(old_location, own_fs_base(), &memory), Err(MissingLabel::NoStorage));

    drop(old);
    let new = Library::load(SOURCE, "");
    assert_eq!(read(old_location, other, &memory), Err(MissingLabel::NotReady));
    assert_eq!(read(new.location("exported", true), other, &memory), Err(MissingLabel::NoStorage));
    assert_eq!(new.location("exported", false), Err(MissingLabel::UnknownLayout));
}

const FS_BASE: Addr = Addr(0x8000);

fn generated(storage: TlsStorage, kind: LabelType, size: u64) -> (LabelLocation, FakeMemory) {
    let mut memory = FakeMemory::default();
    memory.put_words(FS_BASE, &[FS_BASE.0, FS_BASE.0 + 16]);
    (
        LabelLocation { guard: Guard { at: FS_BASE.plus(0x800), word: 0 }, storage, kind, size },
        memory,
    )
}

#[test]
fn a_string_ends_at_its_nul_its_array_or_the_limit() {
    let long = [b'x'; 100];
    for (kind, size, text, expected) in [
        (LabelType::Chars, 3, &b"abcd"[..], Ok("abc".to_owned())),
        (LabelType::Chars, 100, &long, Ok("x".repeat(64) + "...")),
        (LabelType::Chars, 64, &long, Ok("x".repeat(64))),
        (LabelType::Pointer, 8, b"ab\0", Ok("ab".into())),
        (LabelType::Pointer, 8, b"\0", Err(MissingLabel::NotSet)),
        (LabelType::Pointer, 8, b"no end", Err(MissingLabel::Unreadable)),
    ] {
        // The text ends with the readable memory.
        let at = Addr(0x3000).minus(text.len() as u64);
        let variable = if kind == LabelType::Pointer { FS_BASE.minus(8) } else { at };
        let offset = -(FS_BASE.above(variable).unwrap() as i64);
        let (location, mut memory) = generated(TlsStorage::Static(offset), kind, size);
        memory.put(at, text);
        memory.put_words(FS_BASE.minus(8), &[at.0]);
        assert_eq!(read(Ok(location), FS_BASE, &memory).map(|value| value.to_string()), expected);
        assert!(memory.reads.get() <= 5);
        assert_eq!(read(Ok(location), FS_BASE.plus(8), &memory), Err(MissingLabel::NoStorage));
    }
}

#[test]
fn a_module_beyond_musls_vector_has_no_value() {
    let (location, mut memory) =
        generated(TlsStorage::Musl { module: 2, offset: 8 }, LabelType::Unsigned, 4);
    memory.put_words(Addr(0x5000), &[1, 42]);
    for (modules, expected) in
        [(2, Ok(LabelValue::Unsigned(42))), (1, Err(MissingLabel::NoStorage))]
    {
        memory.put_words(FS_BASE.plus(16), &[modules, 0x4000, 0x5000]);
        assert_eq!(read(Ok(location), FS_BASE, &memory), expected);
    }
}

#[test]
fn different_strings_stay_different_and_harmless() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut seen = std::collections::HashMap::new();
    for _ in 0..20_000 {
        let bytes: Vec<_> = (0..random.usize(1..6))
            .map(|_| *random.choice(b"\\x2c0, \n\x1b\xc3\xa9").unwrap())
            .collect();
        let shown = LabelValue::text(&bytes).to_string();
        assert!(!shown.contains(|c: char| c.is_control() || c == ',') && !shown.ends_with(' '));
        assert_eq!(*seen.entry(shown).or_insert(bytes.clone()), bytes);
    }
}

#[test]
fn json_rounds_no_number() {
    let values =
        [LabelValue::Signed(-3), LabelValue::Unsigned(1 << 53), LabelValue::text(b"a,\"\xff")];
    assert_eq!(serde_json::to_string(&values).unwrap(), r#"[-3,"9007199254740992","a,\"\\xff"]"#);
}

#[test]
fn a_type_follows_the_last_comma() {
    let symbol = |text: &str| text.parse::<LabelSpec>().map(|wanted| wanted.symbol).ok();
    assert_eq!(symbol(" T<a, b>::id ").as_deref(), Some("T<a, b>::id"));
    assert_eq!(symbol("T<a, b>::id,chars").as_deref(), Some("T<a, b>::id"));
    assert!(["", ",signed", "a,b", "a,string", "a\nb"].iter().all(|text| symbol(text).is_none()));
}
