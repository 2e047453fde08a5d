//! Reads Gramine's own records of what it has loaded. They change while we read them.
//!
//! The PAL has a `link_map` for the LibOS. The LibOS has a tree of all mappings, in which a file's
//! mapping leads to the file's URI. A debug build also keeps a list for gdb on the host.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::host_path;
use crate::addr::Addr;
use crate::image::begins_image;
use crate::memory::Memory;
use crate::runtime::{HostProcess, ListedImage};

/// The most entries of one tree or list.
pub(super) const MAX_ENTRIES: usize = 16384;

/// Where a `libos_handle` keeps the pointer to its URI.
const HANDLE_URI: u64 = 96;

/// Finds the LibOS by the PAL's `link_map` for it, which has a bias, the first address and a name.
pub fn libos(host: &HostProcess, pal: Addr, pal_file: &Path) -> Option<ListedImage> {
    let map = pal.plus(host.files.symbol(pal_file, "g_entrypoint_map")?);
    let [_, header, name] = host.words(map).ok()?;
    (header != 0).then(|| ListedImage { header: Addr(header), path: host.path_at(Addr(name)) })
}

/// The images among the LibOS's mappings, in order. Its vDSO has no file.
pub fn mapped(host: &HostProcess, libos: &ListedImage) -> Vec<ListedImage> {
    let tree = libos.path.as_ref().and_then(|path| host.files.symbol(path, "vma_tree"));
    let root = tree.and_then(|tree| host.word(libos.header.plus(tree)).ok());
    let mut vmas = root.map_or_else(Vec::new, |root| vmas(host, Addr(root)));
    vmas.sort_unstable_by_key(|vma| vma.start);
    // The data segment of a small library maps the file's first page once more.
    let mut handles = HashSet::new();
    let may_begin_image = |vma: &&Vma| match vma.handle {
        Some(handle) => vma.offset == 0 && handles.insert(handle),
        None => vma.is_executable && vma.start != libos.header,
    };
    let path = |handle: Addr| {
        let uri = host.path_at(Addr(host.word(handle.plus(HANDLE_URI)).ok()?))?;
        host_path(uri.as_os_str().as_bytes())
    };
    vmas.iter()
        .filter(may_begin_image)
        .filter(|vma| begins_image(host, vma.start))
        .map(|vma| ListedImage { header: vma.start, path: vma.handle.and_then(path) })
        .collect()
}

/// Reads the list for gdb, which only a debug build of Gramine fills. A node has a name, a bias and
/// the next node. A program that is not position-independent has bias 0, and is left to the search.
pub fn in_debug_map(host: &HostProcess) -> Vec<ListedImage> {
    let head = host.symbol(|path| host.is_program(path), "g_debug_map");
    let mut seen = HashSet::new();
    let mut node = |at: u64| host.words::<3>(Addr(at)).ok().filter(|_| at != 0 && seen.insert(at));
    let first = head.and_then(|head| node(host.word(head).ok()?));
    std::iter::successors(first, |[.., next]| node(*next))
        .take(MAX_ENTRIES)
        .filter(|[_, bias, _]| begins_image(host, Addr(*bias)))
        .map(|[name, bias, _]| ListedImage { header: Addr(bias), path: host.path_at(Addr(name)) })
        .collect()
}

/// A `libos_vma`.
pub struct Vma {
    pub start: Addr,
    pub end: Addr,
    pub flags: u32,
    pub is_writable: bool,
    is_executable: bool,
    handle: Option<Addr>,
    offset: u64,
}

/// Links point at the node within each `libos_vma`, which follows the fields that we want.
pub fn vmas(memory: &impl Memory, root: Addr) -> Vec<Vma> {
    let (mut vmas, mut pending, mut seen) = (Vec::new(), vec![root], HashSet::new());
    while seen.len() < MAX_ENTRIES
        && let Some(node) = pending.pop()
    {
        if node.0 == 0 || !seen.insert(node) {
            continue;
        }
        let Ok([first, second, third, protection, handle, offset, left, right]) =
            memory.words(node.minus(48))
        else {
            continue;
        };
        pending.extend([left, right].map(Addr));
        // From v1.8 these are begin, end and valid end. Before, the last two were begin and end.
        let [start, end] =
            if third <= second { [first, second] } else { [second, third] }.map(Addr);
        let (flags, is_writable) =
            ((protection >> 32) as u32, protection & libc::PROT_WRITE as u64 != 0);
        let is_executable = protection & libc::PROT_EXEC as u64 != 0;
        let handle = (handle != 0).then_some(Addr(handle));
        vmas.push(Vma { start, end, flags, is_writable, is_executable, handle, offset });
    }
    vmas
}
