//! Names the calls of the runtimes that declare them in EDL files: the Intel SDK, Occlum and Open
//! Enclave.
//!
//! A generator turns each EDL file into C code for both sides. The calling side gets a *proxy* for
//! each call, which passes the call's number to the runtime. The other side gets a table of
//! *bridges*, each of which unpacks the arguments and calls the user's function. A call's number is
//! its place in that table.

pub mod code;
mod file;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

pub use file::{DefinedSymbol, LinkedFile, served_call};

use super::boundary::{CallKind, CallNames, Callee};
use super::{HostProcess, ListedImage};
use crate::addr::Addr;
use crate::image::{ImageInMemory, MappedImage, begins_image};
use crate::mapping::Backing;
use crate::memory::Memory;

/// The most EDLs of one file that are named.
pub(crate) const MAX_EDLS: usize = 64;

/// These bound the files that are looked at, and the enclaves whose files are read.
const MAX_FILES: usize = 1024;
const MAX_NAMED_ENCLAVES: usize = 64;

/// How much of a file's first mapping is searched for the names that it imports.
const MAX_IMPORTS_BYTES: u64 = 4 << 20;

pub(crate) const VDSO_ENTRY: &str = "__vdso_sgx_enter_enclave";

pub type Calls = BTreeMap<(CallKind, u64), Callee>;

/// A call whose handler is not known.
pub fn call(kind: CallKind, number: u64, name: impl Into<String>) -> ((CallKind, u64), Callee) {
    ((kind, number), Callee { name: name.into(), handler: None })
}

/// The host's side of one EDL.
pub struct Edl {
    /// The address of its table of OCALLs.
    pub table: Addr,
    pub calls: Calls,
    /// The numbers of these calls differ from those of any other EDL.
    pub switchless: Calls,
}

pub struct EdlEnclave {
    pub range: Range<Addr>,
    /// The host's table of its OCALLs, once the runtime has been given that table.
    pub table: Option<Addr>,
    pub image: ListedImage,
}

/// What is known of the calls of a process.
pub struct HostEdls {
    pub built_in: Calls,
    pub edls: Vec<Edl>,
    /// Whether the host has no EDL but these.
    pub is_complete: bool,
    pub enclaves: Vec<EdlEnclave>,
}

impl HostEdls {
    /// Names the calls of each enclave. `of_file` gives the names in an enclave's file.
    pub fn names(
        self,
        host: &HostProcess,
        of_file: impl Fn(&LinkedFile) -> Calls,
    ) -> Vec<CallNames> {
        let is_sole = |edl: &&Edl| {
            let mut tables = self.enclaves.iter().filter_map(|enclave| enclave.table);
            self.is_complete && self.edls.len() == 1 && tables.all(|table| table == edl.table)
        };
        let sole = self.edls.first().filter(is_sole);
        let mut anywhere = self.built_in.clone();
        anywhere.extend(self.edls.iter().flat_map(|edl| edl.switchless.clone()));
        anywhere.extend(sole.into_iter().flat_map(|edl| edl.calls.clone()));

        let own = self.enclaves.iter().enumerate().map(|(index, enclave)| {
            let edl = self.edls.iter().find(|edl| Some(edl.table) == enclave.table).or(sole);
            let mut calls = edl.map(|edl| edl.calls.clone()).unwrap_or_default();
            if index < MAX_NAMED_ENCLAVES {
                add_from_file(&mut calls, in_file(host, &enclave.image, &of_file));
            }
            calls.extend(self.built_in.clone());
            CallNames { enclave: Some(enclave.range.clone()), calls }
        });
        [CallNames { enclave: None, calls: anywhere }].into_iter().chain(own).collect()
    }
}

/// A file may have been replaced since it was loaded. Only a production enclave cannot show that.
fn in_file(
    host: &HostProcess,
    listed: &ListedImage,
    of_file: impl Fn(&LinkedFile) -> Calls,
) -> Option<Calls> {
    let image = host.files.image(listed.path.as_ref()?)?;
    let source = image.content.source()?;
    let is_loaded = ImageInMemory::at(listed.header, host).is_none_or(|at| at.came_from(source));
    is_loaded.then(|| LinkedFile::read(&image))?.map(|file| of_file(&file))
}

/// The host's proxies can have a prefix. Any other difference shows that the file is not theirs.
fn add_from_file(calls: &mut Calls, of_file: Option<Calls>) {
    let agrees = |(key, callee): (&_, &Callee)| {
        calls.get(key).is_none_or(|proxy| proxy.name.ends_with(&callee.name))
    };
    for (key, callee) in of_file.filter(|of_file| of_file.iter().all(agrees)).unwrap_or_default() {
        let handler = calls.get(&key).and_then(|callee| callee.handler);
        calls.insert(key, Callee { handler, ..callee });
    }
}

/// The mapped files that import or export a name that begins with `name`.
pub(crate) fn users_of(
    host: &HostProcess,
    name: &str,
    except: impl Fn(&Path) -> bool,
) -> Vec<MappedImage> {
    let mut files = BTreeMap::new();
    for (path, range) in host.file_starts() {
        if files.len() < MAX_FILES {
            files.entry(path).or_insert(range);
        }
    }
    let users = files.into_iter().filter(|(path, start)| !except(path) && holds(host, start, name));
    users.filter_map(|(path, _)| host.image(|mapped| mapped == path)).collect()
}

/// Whether `range` is the start of an ELF file, with `text` in it.
fn holds(host: &HostProcess, range: &Range<Addr>, text: &str) -> bool {
    if !begins_image(host, range.start) {
        return false;
    }
    let mut bytes = vec![0; range.end.above(range.start).unwrap_or(0).min(MAX_IMPORTS_BYTES) as _];
    if host.read(range.start, &mut bytes).is_err() {
        host.read_until_unreadable(range.start, &mut bytes);
    }
    memchr::memmem::find(&bytes, text.as_bytes()).is_some()
}

/// Both runtimes enter through the vDSO whenever it has the function.
pub(crate) fn vdso_can_enter(host: &HostProcess) -> bool {
    let mut mappings = host.mappings.iter().map(|(mapping, _)| mapping);
    mappings
        .any(|mapping| mapping.backing == Backing::Vdso && holds(host, &mapping.range, VDSO_ENTRY))
}
