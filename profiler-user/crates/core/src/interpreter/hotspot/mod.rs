//! HotSpot, the JVM of OpenJDK 11, 17, 21 and 25.
//!
//! All the code that runs Java is generated, and lies in the code cache: the interpreter, the
//! compiled methods, and the stubs between them. Each piece is a blob. Java's frames are on the
//! thread's native stack, so they are unwound along with the rest. libjvm calls Java through one
//! stub, and has unwind rules that lead back out of the calls that Java makes to it.
//!
//! An interpreted frame has a frame pointer, and keeps its method and its current bytecode below
//! that. A compiled frame has none, but its blob states its size, and has tables of the methods that
//! are inlined in it. While a frame is being built or taken down, and in most stubs, only the
//! machine code says where the return address is.
//!
//! libjvm describes its structures in tables that it exports for debuggers. No flag is needed, and
//! no offset of a field is built in here.

mod code_cache;
mod compiled;
mod fields;
mod frame_rule;
mod layout;
mod method;
mod names;
mod note;
mod numbers;
mod reader;
mod shared_table;
mod stops;
mod stubs;
#[cfg(test)]
mod tests;
mod trace;
mod value;
mod vm_structs;

use code_cache::CodeCache;
use layout::{Jdk, Layout};
use names::JavaNames;
use reader::JavaReader;
use stubs::StubRoutines;
use vm_structs::VmStructs;

use super::{Candidate, Detection};
use crate::addr::Addr;
use crate::memory::Memory;

/// One of these static fields is set if the collector is CMS or Shenandoah, which can unload
/// classes in a collection that they have not counted.
const UNCOUNTED_COLLECTORS: [&str; 2] =
    ["ConcurrentMarkSweepThread::_collector", "ShenandoahHeapRegion::RegionSizeBytes"];

pub fn detect(&Candidate { image, memory, in_enclave }: &Candidate) -> Detection {
    let export = |name| image.address_of(name);
    let Some(of_fields) = export("gHotSpotVMStructs") else { return Detection::Other };
    let Some(of_types) = export("gHotSpotVMTypes") else { return Detection::Other };
    // The tables are complete by the time that the JVM has a heap.
    let heap = vm_structs::find_static("_collectedHeap", of_fields, image, memory);
    let Some(heap) = heap.and_then(|at| fields::pointer(at, memory)) else {
        return Detection::NotYet;
    };
    let Some(structs) = VmStructs::read([of_fields, of_types], image, memory) else {
        return Detection::NotYet;
    };
    let routines = || StubRoutines::new(export(stubs::LIST_SYMBOL));
    match attach(&structs, heap, memory) {
        Ok(Some(reader)) => {
            Detection::Found(Box::new(JavaNames::new(reader, routines(), in_enclave)))
        }
        Ok(None) => Detection::NotYet,
        Err(what) => Detection::Unsupported(format!(
            "{} is {what}, so its Java methods have no names. sgxprof reads HotSpot 11, 17, 21 and 25.",
            image.image.name.display()
        )),
    }
}

/// Returns `None` while the JVM is starting. The error says what kind of JVM it is.
fn attach(
    structs: &VmStructs,
    heap: Addr,
    memory: &dyn Memory,
) -> Result<Option<JavaReader>, String> {
    let lacks = |name: &str| format!("a build of HotSpot without {name}");
    let address = |name| structs.address(name).ok_or_else(|| lacks(name));

    let version = address("Abstract_VM_Version::_vm_major_version")?;
    let Some(version) = fields::read(version, memory) else { return Ok(None) };
    let jdk = Jdk::new(version).ok_or_else(|| format!("HotSpot {version}"))?;
    let layout = Layout::new(jdk, structs).map_err(lacks)?;
    let (heaps, call_stub_return) =
        (address("CodeCache::_heaps")?, address("StubRoutines::_call_stub_return_address")?);

    let is_set = |name| structs.address(name).is_some_and(|at| memory.word(at) != Ok(0));
    let count = structs.offset(&["CollectedHeap::_total_collections"]);
    let count = count.filter(|_| !UNCOUNTED_COLLECTORS.into_iter().any(is_set));
    let code = fields::pointer(heaps, memory).and_then(|at| CodeCache::read(at, layout, memory));
    Ok(code.zip(fields::pointer(call_stub_return, memory)).map(|(code, call_stub_return)| {
        JavaReader::new(code, call_stub_return, count.map(|count| count.of(heap)))
    }))
}
