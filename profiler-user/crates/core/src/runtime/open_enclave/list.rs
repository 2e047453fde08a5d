//! Reads `oe_debug_enclaves_list`, the host library's list of its debug enclaves.
//!
//! Its nodes lie on the host's heap, and begin with a magic number. Each has an enclave's path,
//! place and threads, and a list of the modules that were loaded into it.

use std::collections::HashSet;
use std::ops::Range;

use super::usage::{Loaded, MAX_THREADS};
use crate::addr::{Addr, PAGE};
use crate::mapping::Backing;
use crate::memory::Memory;
use crate::runtime::{Hints, HostProcess, ListedEnclave, ListedImage};

pub const HEAD: &str = "oe_debug_enclaves_list";
pub const ENCLAVE_MAGIC: u64 = 0xabc5_40ee_14fa_48ce;
pub const MODULE_MAGIC: u64 = 0xf67a_e623_0a18_a2ce;
pub const DEBUG: u64 = 1;
pub const SIMULATED: u64 = 2;

/// This bounds enclaves and modules together.
pub const MAX_NODES: usize = 1024;
/// How much static data is searched for the head, and how many of its pointers are followed.
const MAX_SEARCHED_BYTES: u64 = 4 << 20;
pub const MAX_FOLLOWED: usize = 4096;

/// Where a TCS keeps OSSA.
const SSA_OFFSET_AT: u64 = 16;

struct Node {
    at: Addr,
    version: u64,
    path: Addr,
    base: Addr,
    start: Addr,
    size: u64,
    tcss: Addr,
    threads: u64,
    flags: u64,
}

/// Returns `None` if the process has no such list.
fn nodes(host: &HostProcess) -> Option<Vec<Node>> {
    let mut next = match host.symbol(|path| host.is_program(path), HEAD) {
        Some(head) => host.word(head).ok()?,
        None => search(host)?.0,
    };
    let (mut nodes, mut seen) = (Vec::new(), HashSet::new());
    while let Ok([ENCLAVE_MAGIC, version, after, path, _, start, size, tcss, threads, flags]) =
        host.words(Addr(next))
        && seen.len() < MAX_NODES
        && seen.insert(next)
    {
        let [at, path, start, tcss] = [next, path, start, tcss].map(Addr);
        let base = base_by_tcs(host, tcss).filter(|base| base.0 == 0).unwrap_or(start);
        nodes.push(Node { at, version, path, base, start, size, tcss, threads, flags });
        next = after;
    }
    Some(nodes)
}

pub fn read(host: &HostProcess) -> Option<Hints> {
    let nodes = nodes(host)?;
    let mut seen: HashSet<_> = nodes.iter().map(|node| node.at.0).collect();
    let mut is_new = |node: u64| seen.len() < MAX_NODES && seen.insert(node);
    let image = |header, path| ListedImage { header, path: host.path_at(path) };

    let mut listed = Hints::default();
    for Node { at, version, path, base, start, size, threads, flags, .. } in nodes {
        listed.enclaves.push(ListedEnclave {
            base,
            size: (base == start).then_some(size),
            debug: Some(flags & DEBUG != 0),
            threads: threads.try_into().ok(),
        });
        listed.simulated |= flags & SIMULATED != 0;
        listed.images.push(image(start, path));

        // Modules came with version 2.
        let mut module = if version >= 2 { host.word(at.plus(80)).unwrap_or(0) } else { 0 };
        while let Ok([MODULE_MAGIC, _, after, path, _, start]) = host.words(Addr(module))
            && is_new(module)
        {
            listed.images.push(image(Addr(start), Addr(path)));
            module = after;
        }
    }
    Some(listed)
}

pub fn loaded(host: &HostProcess) -> Option<Vec<Loaded>> {
    let loaded = |node: Node| {
        let mut tcss = vec![[0; 8]; node.threads.min(MAX_THREADS) as usize];
        host.read(node.tcss, tcss.as_flattened_mut()).ok()?;
        Some(Loaded {
            base: node.base,
            image: node.start..node.start.plus(node.size),
            path: host.path_at(node.path),
            tcss: tcss.into_iter().map(|tcs| Addr(u64::from_le_bytes(tcs))).collect(),
            is_simulated: node.flags & SIMULATED != 0,
            instance: None,
        })
    };
    Some(nodes(host)?.into_iter().filter_map(loaded).collect())
}

/// An enclave may have the base 0 and its image further up, and the list then states only the
/// image's place and size. The SSA follows its TCS, and OSSA counts from the base.
fn base_by_tcs(host: &HostProcess, tcss: Addr) -> Option<Addr> {
    let tcs = Addr(host.word(tcss).ok()?);
    Some(tcs.plus(PAGE).minus(host.word(tcs.plus(SSA_OFFSET_AT)).ok()?))
}

/// Looks for the first node, in a program that is stripped or has Open Enclave in a library.
/// Nothing else in static data points at a node.
fn search(host: &HostProcess) -> Option<Addr> {
    host.heap_pointers(static_data(host), MAX_SEARCHED_BYTES)
        .filter(|at| at.0 != 0 && at.0.is_multiple_of(16))
        .take(MAX_FOLLOWED)
        .find(|at| host.word(*at) == Ok(ENCLAVE_MAGIC))
}

/// Each file's `.data`, and the anonymous mapping that continues it with `.bss`. That can be merged
/// with other memory, so only its start counts.
fn static_data<'a>(host: &'a HostProcess) -> impl Iterator<Item = Range<Addr>> + 'a {
    let mut end_of_data = None;
    host.mappings.iter().filter(|(_, rights)| rights.writable).filter_map(move |(mapping, _)| {
        let Range { start, end } = mapping.range;
        match mapping.backing {
            Backing::File { .. } => end_of_data = Some(end),
            Backing::Anonymous if end_of_data == Some(start) => {}
            _ => return None,
        }
        Some(start..end.min(start.plus(MAX_SEARCHED_BYTES / 4)))
    })
}
