//! Damaged files and code, and what the tests of each runtime share.

use std::sync::Arc;

use iced_x86::Register;

use super::code::SegmentBytes;
use super::{code, *};
use crate::addr::{Bias, FileOffset, PAGE};
use crate::image::{Content, Image};
use crate::runtime::assemble;
use crate::runtime::fake::FakeHost;

/// An image in a made-up process.
pub struct Mapped(Arc<Image>, Addr);

impl Mapped {
    /// Puts the image in memory with no relocation done, and makes it the file at `path`.
    pub fn copy(host: &mut FakeHost, path: &'static str, header: Addr, image: Image) -> Self {
        for segment in image.headers.segments() {
            let bytes = segment.extent.read(image.content.source().unwrap()).unwrap();
            host.memory.put(header.plus(segment.extent.address.0), &bytes);
        }
        let image = Arc::new(image);
        host.images.insert(path, image.clone());
        Self(image, header)
    }

    pub fn new(host: &mut FakeHost, path: &'static str, header: u64, image: Image) -> Self {
        host.maps.push(format!("{header:x}-{:x} r--p 0 fe:00 3 {path}", header + PAGE));
        Self::copy(host, path, Addr(header), image)
    }

    pub fn at(&self, label: &str) -> Addr {
        self.1.plus(self.0.symbol(label).expect(label).start.0)
    }
}

pub fn add_vdso(host: &mut FakeHost, function: &str) {
    host.maps.push("f0000000-f0001000 r-xp 0 00:00 0 [vdso]".into());
    host.memory.put(Addr(0xf000_0000), format!("\x7fELF\0{function}").as_bytes());
}

/// `routine NAME, "CODE"` is a function with a size, and `object` the same for data.
pub fn linked(source: &str, symbols: bool) -> Image {
    let macros = r"
        .macro routine name, code
            .text; .type \name, @function; \name: function; \code; end_function
            .size \name, . - \name
        .endm
        .macro object name, words:vararg
            .data; .balign 8; .type \name, @object; \name: .quad \words; .size \name, . - \name
        .endm
    ";
    assemble(&[macros, source].concat(), symbols)
}

/// The names of one kind in the answer for a TCS, or for calls that have none.
pub fn named(names: &[CallNames], tcs: Option<Addr>, kind: CallKind) -> Vec<(u64, &str)> {
    let is_for = |names: &&CallNames| match (&names.enclave, tcs) {
        (Some(range), Some(tcs)) => range.contains(&tcs),
        (range, tcs) => range.is_none() && tcs.is_none(),
    };
    let calls = names.iter().find(is_for).unwrap().calls.iter().filter(|(key, _)| key.0 == kind);
    let declared = calls.filter(|(_, callee)| !callee.name.starts_with(char::is_uppercase));
    declared.map(|(key, callee)| (key.1, &*callee.name)).collect()
}

const PROXIES: &str = r#"
    routine target, "ret"
    .fill 128, 1, 0xcc
    routine first, "xor edi, edi; jmp target"
    routine other, "ret"
    routine after_a_call, "mov edi, 9; call other; mov edi, 1; call target; ret"
    routine computed, "mov edi, 2; add edi, eax; call target; ret"
    routine clobbered, "mov edi, 3; call other; call target; ret"
    routine twin, "mov edi, 4; jmp target"
    routine other_twin, "mov edi, 4; jmp target"
    routine split.part.0, "mov edi, 5; jmp target"
    routine indirect, "jmp rax"
    object table, first, other, other, 7
"#;

#[test]
fn a_proxy_has_a_number_only_if_it_alone_passes_that_constant() {
    let image = linked(PROXIES, true);
    let target = [image.symbol("target").unwrap().start];
    let found = code::proxies(&image, &SegmentBytes::of_code(&image), &target, Register::RDI);
    let expected = [(0, "first"), (1, "after_a_call"), (5, "split")];
    assert_eq!(found, expected.map(|(number, name)| (number, name.into())).into());
}

#[test]
fn a_bridge_that_serves_two_calls_names_neither() {
    let image = linked(PROXIES, true);
    let file = LinkedFile::read(&image).unwrap();
    let bridges = file.words(&image.symbol("table").unwrap());
    assert_eq!(file.served_by(&bridges, ""), [(0, "first".into())].into());
}

#[test]
fn a_function_ends_where_those_that_it_jumps_to_return() {
    let placed = MappedImage::new(linked(PROXIES, true).into(), Bias::default());
    let range = |name| placed.bias().apply_range(&placed.image.symbol(name).unwrap());
    let expected = (range("first").start, vec![range("target").end.minus(1)]);
    assert_eq!(code::start_and_returns(&placed, "first"), Some(expected));
    assert_eq!(code::start_and_returns(&placed, "indirect"), None);
}

#[test]
fn a_damaged_file_gives_names_or_none() {
    let whole = linked(PROXIES, true);
    let (table, _) = whole.headers.section_table();
    let bytes = whole.content.source().unwrap().bytes(FileOffset(0), table.offset.0 + table.len);
    let bytes = bytes.unwrap();
    let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
    let mut random = fastrand::Rng::with_seed(8);
    let named = (0..500).filter_map(|_| {
        let mut bytes = bytes.clone();
        for _ in 0..8 {
            let at = (random.choice(&used)? + random.usize(..8)) % bytes.len();
            bytes[at] = random.u8(..);
        }
        let image = Image::load("a.so".into(), Content::Generated(bytes), |_| None).ok()?;
        let file = LinkedFile::read(&image)?;
        let words: Vec<_> = file.symbols().flat_map(|symbol| file.words(&symbol.range)).collect();
        for word in &words {
            file.string(*word);
        }
        code::proxies(
            &image,
            &SegmentBytes::of_all(&image),
            &words[..words.len().min(8)],
            Register::RDI,
        );
        file.ocalls(&words, "fir", Bias::default()).pop()
    });
    assert!((50..500).contains(&named.count()));
}
