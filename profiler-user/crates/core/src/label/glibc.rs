//! Reads glibc's own list of the images that have thread-local storage.
//!
//! The dynamic loader keeps the list in `_rtld_global`, with a slot for each image. Since 2.34,
//! libc exports for debuggers where the list and its fields are.

use super::plan::{Guard, TlsStorage};
use crate::addr::Addr;
use crate::image::MappedImage;
use crate::memory::Memory;

/// This symbol also marks an image as glibc.
pub const LOADER_STATE: &str = "__nptl_rtld_global";
const LIST_FIELD: &str = "_thread_db_rtld_global__dl_tls_dtv_slotinfo_list";
/// Where a `link_map` says how far below the FS base its block lies.
const OFFSET_FIELD: &str = "_thread_db_link_map_l_tls_offset";

const MAX_MODULES: u64 = 4096;

/// Locates the variable at `offset` in a library's block. The guard is the generation of the
/// library's slot, which `dlclose` changes.
pub fn storage(
    libc: &MappedImage,
    library: &MappedImage,
    offset: u64,
    memory: &impl Memory,
) -> Option<(TlsStorage, Guard)> {
    // A field is described by three 32-bit numbers: its bits, its elements and its offset.
    let field = |name| Some(memory.word(libc.address_of(name)?.plus(4)).ok()? >> 32);
    let state = Addr(memory.word(libc.address_of(LOADER_STATE)?).ok()?);
    let list = Addr(memory.word(state.plus(field(LIST_FIELD)?)).ok()?);
    let dynamic = library.bias().apply(library.image.headers.dynamic()?.address);
    let (module, guard, map) = slots(list, memory).zip(0..).find_map(|(at, module)| {
        let [word, map] = memory.words(at).ok().filter(|[_, map]| *map != 0)?;
        let [_bias, _name, its_dynamic] = memory.words(Addr(map)).ok()?;
        (Addr(its_dynamic) == dynamic).then_some((module, Guard { at, word }, Addr(map)))
    })?;
    let storage = match memory.word(map.plus(field(OFFSET_FIELD)?)).ok()?.cast_signed() {
        below @ 1.. => TlsStorage::Static(offset.cast_signed().wrapping_sub(below)),
        _ => TlsStorage::Glibc { module, offset, generation: guard.word },
    };
    Some((storage, guard))
}

/// Each piece of the list has a length, a pointer to the next piece, and pairs of a generation and
/// a `link_map`.
fn slots(list: Addr, memory: &impl Memory) -> impl Iterator<Item = Addr> {
    let piece = |at: Addr| Some((at, memory.words(at).ok().filter(|[len, _]| *len > 0)?));
    std::iter::successors(piece(list), move |(_, [_, next])| piece(Addr(*next)))
        .flat_map(|(at, [len, _])| (1..=len).map(move |index| at.plus(16 * index)))
        .take(MAX_MODULES as usize)
}
