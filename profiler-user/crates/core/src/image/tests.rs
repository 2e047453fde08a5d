//! Images from real ELF files: this test program, and a small example.

use super::example::*;
use super::*;
use crate::addr::PAGE;
use crate::memory::Memory;
use crate::memory::fake::{FakeMemory, OwnMemory, own_mappings};

fn loaded(image: &Image) -> FakeMemory {
    let mut memory = FakeMemory::default();
    for extent in image.headers.segments().map(|segment| segment.extent) {
        let bytes = extent.read(image.content.source().unwrap()).unwrap();
        memory.put(Bias::default().apply(extent.address), &bytes);
    }
    memory
}

#[test]
fn a_running_function_has_its_name_and_rules() {
    let address = Addr(a_running_function_has_its_name_and_rules as *const () as u64);
    let mut mappings = own_mappings().into_iter();
    let mapping = mappings.find(|mapping| mapping.range.contains(&address)).unwrap();
    let crate::mapping::Backing::File { path, zero, .. } = mapping.backing else { panic!() };
    let image = Image::load(path.to_path_buf(), read_file(&path), |_| None).unwrap();
    let offset = FileOffset(mapping.range.start.above(zero).unwrap());
    let stated = image.bias_of_mapping(mapping.range.start, offset).unwrap().remove(address);

    let symbol = image.symbols.at(stated).unwrap();
    assert!(image.symbols.name(symbol).ends_with("::a_running_function_has_its_name_and_rules"));
    assert_eq!(image.rules.eh_frame.function_at(stated), Some(symbol.range()));

    let memory = OwnMemory;
    let without_file = ImageInMemory::find(address, Addr(0), &memory).unwrap().0.into_image(None);
    assert_eq!(without_file.rules.eh_frame.function_at(stated), Some(symbol.range()));
}

#[test]
fn an_image_is_found_below_its_code_and_matches_only_its_own_file() {
    let with_id = small_elf();
    let id_at = with_id.windows(4).position(|bytes| bytes == b"GNU\0").unwrap();
    let mut without_id = with_id.clone();
    without_id[id_at] = b'X';
    // Makes `.text` a section with content.
    let text_type_at =
        Headers::read(&with_id).unwrap().section_table().0.offset.0 as usize + 2 * 64 + 4;
    without_id[text_type_at] = 1;
    for (file, telling_byte) in [(with_id, id_at + 4), (without_id, 0x110)] {
        let (base, mut memory) = (Addr(0x10_0000), FakeMemory::default());
        memory.put(base.plus(3 * PAGE), &file);
        let pc = base.plus(3 * PAGE + 0x108);
        let (found, code) = ImageInMemory::find(pc, base, &memory).unwrap();
        assert_eq!((found.bias.remove(pc), code.start), (ElfAddr(0x108), pc.page_start()));
        assert!(
            ImageInMemory::find(pc.plus(PAGE), base, &memory).is_none(),
            "past the image's code"
        );

        assert!(found.came_from(&file));
        let mut rebuilt = file.clone();
        rebuilt[telling_byte] ^= 1;
        assert!(!found.came_from(&rebuilt));
        assert!(!found.came_from(&file[..100].to_vec()));
    }
}

#[test]
fn a_few_breakpoints_leave_an_image_its_file_and_many_do_not() {
    let image = crate::runtime::assemble("function; .fill 200, 1, 0x90; end_function", true);
    let (file, mut memory) = (image.content.source().unwrap(), loaded(&image));
    let code = Bias::default().apply(image.headers.code().next().unwrap().address);
    for (breakpoints, is_same) in [(0, true), (3, true), (100, false)] {
        memory.put(code, &vec![0xcc; breakpoints]);
        assert_eq!(ImageInMemory::at(Addr(0), &memory).unwrap().has_code_of(file), is_same);
    }
}

#[test]
fn damaged_memory_gives_an_image_or_none() {
    let source = ".type f, @function; at f; function; ret; end_function; .size f, . - f";
    let image = crate::runtime::assemble(source, false);
    let (mut random, mut memory) = (fastrand::Rng::with_seed(9), loaded(&image));
    let extents = Vec::from_iter(
        image.headers.segments().map(|segment| segment.extent).filter(|extent| extent.len > 0),
    );
    let found = (0..3000).filter(|_| {
        let extent = extents[random.usize(..extents.len())];
        let at = Addr((extent.address.0 + random.u64(..extent.len)) & !7);
        let (old, wild) = (memory.word(at).unwrap(), [u64::MAX, random.u64(..)][random.usize(..2)]);
        memory.put_words(at, &[wild >> [0, random.u32(..64)][random.usize(..2)]]);
        let found = ImageInMemory::at(Addr(0), &memory).map(|found| {
            found.came_from(image.content.source().unwrap());
            assert!(found.into_image(None).heap_bytes() < 1 << 20);
        });
        memory.put_words(at, &[old]);
        found.is_some()
    });
    assert!((2000..3000).contains(&found.count()));
}

#[test]
fn no_name_reaches_past_its_function_or_its_section() {
    let image = crate::runtime::assemble(
        r#".type sized, @function; at sized; ret; .size sized, 1; int3
           .type last, @function; at last; ret; .size last, 100
           .section .fini, "ax"; .fill 16, 1, 0x90; place after_fini"#,
        true,
    );
    let name = |symbol, offset| {
        let at = image.symbol(symbol).unwrap().start.plus(offset);
        image.symbols.at(at).map(|symbol| image.symbols.name(symbol))
    };
    assert_eq!([name("sized", 0), name("last", 0)].map(Option::unwrap), ["sized", "last"]);
    assert_eq!([name("sized", 1), name("last", 1), name("last", 8)], [None, None, None]);
}

#[test]
fn a_build_id_outside_the_note_segment_is_the_one_that_perf_gets() {
    let load = |bytes| Image::load("x".into(), Content::Generated(bytes), |_| None).unwrap();
    let mut bytes = small_elf();
    // The type of the second program header.
    bytes[64 + 56] = 0;
    let image = load(bytes);
    assert_eq!(image.headers.build_id(image.content.source().unwrap()), None);
    assert_eq!(image.perf_id, Some(load(small_elf()).build_id.unwrap()));
}

#[test]
fn an_image_that_exports_all_its_functions_lacks_no_file() {
    let exported = ".type f, @function; at f; function; ret; end_function; .size f, . - f";
    for (other, lacks_file) in [("", false), ("function; ret; end_function", true)] {
        let image = crate::runtime::assemble(&format!("{exported}; {other}"), false);
        let memory = loaded(&image);
        let in_memory = ImageInMemory::at(Addr(0), &memory).unwrap().into_image(None);
        assert_eq!((image.lacks_file(), in_memory.lacks_file()), (false, lacks_file));
    }
}

#[test]
fn a_damaged_file_gives_an_image_or_an_error() {
    let mut random = fastrand::Rng::with_seed(8);
    let whole = small_elf();
    let loaded = (0..20_000).filter(|_| {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..6) {
            bytes[random.usize(..whole.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        bytes.truncate(random.usize(..4 * whole.len()));
        let Ok(image) = Image::load("x".into(), Content::Generated(bytes), |_| None) else {
            return false;
        };
        image.bias_of_mapping(Addr(PAGE), FileOffset(0));
        let symbols: Vec<_> =
            image.symbols.iter().inspect(|symbol| drop(image.symbols.name(symbol))).collect();
        assert!(symbols.is_sorted_by(|a, b| a.range().end <= b.start));
        true
    });
    assert!((1000..20_000).contains(&loaded.count()));
}
