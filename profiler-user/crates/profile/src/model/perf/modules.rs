//! The names of a kernel module's functions, as a small ELF file.

use std::io::Read;
use std::path::Path;

use goblin::elf::Elf;
use goblin::elf::sym::STT_FUNC;
use sgxprof_core::addr::{Addr, ElfAddr};
use sgxprof_core::image::{BuildId, Extent, Headers, stub};
use sgxprof_os::kernel::{Kernel, Module};

use crate::model::source::Files;

/// With its DWARF, the largest driver has some hundreds of megabytes.
const MAX_MODULE_BYTES: u64 = 1 << 30;

/// What perf and the kernel call the module at this path, as in `[nf_tables]`.
pub fn module_name(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let plain = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    let plain = plain.or_else(|| Some(name.rsplit_once(".ko")?.0))?;
    Some(format!("[{}]", plain.replace('-', "_")))
}

/// One kernel lays one module out alike each time. Without an id, the module must be where it was.
pub fn names_of_loaded(
    name: &str,
    id: Option<&BuildId>,
    kernel: Option<&BuildId>,
    loaded_at: Option<Addr>,
) -> Option<Vec<u8>> {
    let module = Module::loaded().into_iter().find(|module| module.name == name)?;
    let is_same = match id {
        Some(id) => module.build_id().as_ref() == Some(id),
        None => loaded_at == Some(module.range.start),
    };
    (is_same && Kernel::running()?.build_id.as_ref() == Some(kernel?)).then_some(())?;
    module.as_elf(&module.id(), &Kernel::symbols_with_modules())
}

pub fn names_in_file(id: &BuildId, path: &Path, files: &Files) -> Option<Vec<u8>> {
    files.candidates(id, path).find_map(|file| names_in(&content(file)?, id))
}

/// Distributions compress their modules, and perf caches them as they are.
fn content(file: impl Read) -> Option<Vec<u8>> {
    let all = |from: &mut dyn Read| {
        let mut bytes = Vec::new();
        from.take(MAX_MODULE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    let bytes = all(&mut { file })?;
    let mut packed = &bytes[..];
    match packed {
        [0x1f, 0x8b, ..] => all(&mut flate2::read::GzDecoder::new(packed)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            all(&mut ruzstd::decoding::StreamingDecoder::new(&mut packed).ok()?)
        }
        [0xfd, b'7', b'z', ..] => all(&mut lzma_rust2::XzReader::new_mem_limit(
            packed,
            true,
            (MAX_MODULE_BYTES >> 10) as u32,
        )),
        _ => Some(bytes),
    }
}

/// The kernel puts the first section of code at a module's start. Where the others go depends on
/// its version, so their functions get no names.
fn names_in(file: &Vec<u8>, id: &BuildId) -> Option<Vec<u8>> {
    (Headers::of_any_file(file).ok()?.build_id_of_file(file).as_ref() == Some(id)).then_some(())?;
    let elf = Elf::parse(file).ok()?;
    let (index, text) = elf.section_headers.iter().enumerate().find(|(_, section)| {
        let name = elf.shdr_strtab.get_at(section.sh_name).unwrap_or_default();
        section.is_executable() && section.sh_size > 0 && !name.starts_with(".init")
    })?;
    let (offset, address) = (Module::CODE_AT, ElfAddr(Module::CODE_AT.0));
    let functions = elf.syms.iter().filter(|it| it.st_type() == STT_FUNC && it.st_shndx == index);
    let functions = functions.filter_map(|symbol| {
        let name = elf.strtab.get_at(symbol.st_name).filter(|name| name.len() <= 512)?;
        Some((name.as_bytes(), address.plus(symbol.st_value), symbol.st_size))
    });
    let code = Extent { offset, address, len: text.sh_size };
    Some(stub::names_only(id, code, &Vec::from_iter(functions)))
}
