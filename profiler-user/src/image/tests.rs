//! Images from real ELF files: this test program, and the small one of the markers.

use super::*;
use crate::addr::PAGE;
use crate::memory::fake::FakeMemory;
use crate::perf_data::Marker;

pub fn small_elf() -> Vec<u8> {
    let Content::Generated(bytes) = &Marker::image().image.content else { panic!() };
    bytes.clone()
}

#[test]
fn a_running_function_has_its_name_and_rules() {
    let address = Addr(a_running_function_has_its_name_and_rules as *const () as u64);
    let mut mappings = crate::process::procfs::mappings(crate::ids::Pid::own());
    let (mapping, _) = mappings.find(|(it, _)| it.range.contains(&address)).unwrap();
    let crate::process::Backing::File { path, zero, .. } = mapping.backing else { panic!() };
    let image =
        Image::load(path.to_path_buf(), Content::File(File::open(&path).unwrap()), |_| None)
            .unwrap();
    let offset = FileOffset(mapping.range.start.above(zero).unwrap());
    let stated = image.bias_of_mapping(mapping.range.start, offset).unwrap().remove(address);

    let symbol = image.symbols.at(stated).unwrap();
    assert!(image.symbols.name(symbol).ends_with("::a_running_function_has_its_name_and_rules"));
    assert_eq!(image.rules.eh_frame.function_at(stated), Some(symbol.range()));

    let memory = crate::process::ProcessMemory::open(crate::ids::Pid::own()).unwrap();
    let without_file = InMemory::find(address, Addr(0), &memory).unwrap().0.into_image(None);
    assert_eq!(without_file.rules.eh_frame.function_at(stated), Some(symbol.range()));
}

#[test]
fn an_image_is_found_below_its_code_and_matches_only_its_own_file() {
    let with_id = small_elf();
    let id_at = with_id.windows(4).position(|it| it == b"GNU\0").unwrap();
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
        let (found, code) = InMemory::find(pc, base, &memory).unwrap();
        assert_eq!((found.bias.remove(pc), code.start), (ElfAddr(0x108), pc.page_start()));
        assert!(InMemory::find(pc.plus(PAGE), base, &memory).is_none(), "past the image's code");

        assert!(found.came_from(&file));
        let mut rebuilt = file.clone();
        rebuilt[telling_byte] ^= 1;
        assert!(!found.came_from(&rebuilt));
        assert!(!found.came_from(&file[..100].to_vec()));
    }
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
        let mut memory = FakeMemory::default();
        for extent in image.headers.segments().map(|it| it.extent) {
            let bytes = extent.read(image.content.source().unwrap()).unwrap();
            memory.put(Bias::default().apply(extent.address), &bytes);
        }
        let in_memory = InMemory::at(Addr(0), &memory).unwrap().into_image(None);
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
            image.symbols.iter().inspect(|it| drop(image.symbols.name(it))).collect();
        assert!(symbols.is_sorted_by(|a, b| a.range().end <= b.start));
        true
    });
    assert!((1000..20_000).contains(&loaded.count()));
}
