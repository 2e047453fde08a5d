//! Reads the uRTS's list of `debug_enclave_info_t`, which holds every enclave, production ones too.
//!
//! The list's head is not exported and the library is shipped stripped. So the head is looked for:
//! it is a word of the library's data that points at a node, and each node holds a marker.

use std::collections::BTreeSet;
use std::iter;
use std::ops::Range;
use std::path::Path;

use crate::addr::{Addr, PAGE};
use crate::mapping::Backing;
use crate::memory::Memory;
use crate::runtime::edl::EdlEnclave;
use crate::runtime::{Hints, HostProcess, ListedEnclave, ListedImage};

const MARKER: u32 = 0x83d0_ce23;

/// The marker is the upper half of one of these words of a node: from 2.14 on, from 2.8 on, and
/// before.
const MARKER_WORDS: [usize; 3] = [9, 8, 7];

const DEBUG: u64 = 2;

/// A node is a member of the uRTS's `CEnclave`, whose image address and size lie this far below it.
const OWNER_BYTES: u64 = 96;

/// The `CEnclave` has its OCALL table this many words after the marker.
const TABLE_AFTER_MARKER: usize = 3;

const MAX_DATA_BYTES: u64 = 1 << 20;
const MAX_CANDIDATES: usize = 4096;
const MAX_ENCLAVES: usize = 1024;

/// This bounds the threads of all enclaves together.
const MAX_THREADS: usize = 1 << 16;

pub struct Node {
    at: Addr,
    next: Addr,
    pub image: Addr,
    /// It lies below the image if the enclave has an ELRANGE of its own.
    pub base: Addr,
    pub threads: Addr,
    pub debug: bool,
    pub path: Addr,
    /// It is absent unless the enclave exports the variable.
    pub heap_peak: Option<Addr>,
    table_at: Addr,
}

impl Node {
    fn read(at: Addr, host: &HostProcess) -> Option<Self> {
        let words: [u64; 10] = host.words(at).ok()?;
        let marked = MARKER_WORDS.into_iter().find(|word| (words[*word] >> 32) as u32 == MARKER)?;
        let [next, image, threads, kind, path, heap_peak, _, elrange, ..] = words.map(Addr);
        let base = if marked == MARKER_WORDS[0] { elrange } else { image };
        // A node that was freed keeps its marker, but not its threads.
        (threads.0 != 0 && image.0.is_multiple_of(PAGE) && base <= image).then_some(Self {
            at,
            next,
            image,
            base,
            threads,
            debug: kind.0 & DEBUG != 0,
            path,
            heap_peak: Some(heap_peak).filter(|at| *at > image),
            table_at: at.plus(8 * (marked + TABLE_AFTER_MARKER) as u64),
        })
    }

    /// The size of an ELRANGE is kept nowhere.
    pub fn size(&self, host: &HostProcess) -> Option<u64> {
        self.image_size(host).filter(|size| self.image == self.base && size.is_power_of_two())
    }

    /// The size of the image with its heap and its threads.
    pub fn image_size(&self, host: &HostProcess) -> Option<u64> {
        let [image, size] = host.words(self.at.minus(OWNER_BYTES)).ok()?;
        (Addr(image) == self.image).then_some(size)
    }

    fn listed_image(&self, host: &HostProcess) -> ListedImage {
        ListedImage { header: self.image, path: host.path_at(self.path) }
    }

    /// Takes the nodes that it reads from `budget`.
    fn count_threads(&self, host: &HostProcess, budget: &mut usize) -> Option<u32> {
        let (mut at, mut count) = (self.threads, 0);
        while at.0 != 0 {
            *budget = budget.checked_sub(1)?;
            (at, count) = (Addr(host.word(at).ok()?), count + 1);
        }
        Some(count)
    }
}

pub fn nodes(host: &HostProcess, holds_urts: impl Fn(&Path) -> bool) -> Vec<Node> {
    let mut seen = BTreeSet::new();
    let mut nodes = Vec::new();
    let pointers = host.heap_pointers(data(host, holds_urts), MAX_DATA_BYTES);
    for head in pointers.filter(|at| at.0.is_multiple_of(8)).take(MAX_CANDIDATES) {
        let mut unseen = |at| seen.insert(at).then(|| Node::read(at, host))?;
        let list = iter::successors(unseen(head), |node| unseen(node.next));
        nodes.extend(list.take(MAX_ENCLAVES - nodes.len()));
    }
    nodes.sort_by_key(|node| node.base);
    nodes
}

/// The enclaves and images that the libraries which hold a uRTS have listed.
pub fn listed(host: &HostProcess, holds_urts: impl Fn(&Path) -> bool) -> Hints {
    let nodes = nodes(host, holds_urts);
    let mut budget = MAX_THREADS;
    let enclave = |node: &Node| ListedEnclave {
        base: node.base,
        size: node.size(host),
        debug: Some(node.debug),
        threads: node.count_threads(host, &mut budget),
    };
    Hints {
        enclaves: nodes.iter().map(enclave).collect(),
        images: nodes.iter().map(|node| node.listed_image(host)).collect(),
        ..Hints::default()
    }
}

/// An enclave gets its table with the program's first ECALL.
pub fn with_tables(host: &HostProcess, holds_urts: impl Fn(&Path) -> bool) -> Vec<EdlEnclave> {
    let enclave = |node: &Node| {
        Some(EdlEnclave {
            range: node.image..node.image.plus(node.image_size(host)?),
            table: host.word(node.table_at).ok().filter(|table| *table != 0).map(Addr),
            image: node.listed_image(host),
        })
    };
    nodes(host, holds_urts).iter().filter_map(enclave).collect()
}

/// Each library's writable mapping, and the anonymous one after it, where a large `.bss` goes on.
/// The kernel may have merged that with a neighbour, of which only the start is taken.
fn data(
    host: &HostProcess,
    holds_urts: impl Fn(&Path) -> bool,
) -> impl Iterator<Item = Range<Addr>> {
    host.mappings.iter().enumerate().filter_map(move |(index, (mapping, permissions))| {
        let path = mapping.backing.path()?;
        let Range { start, end } = mapping.range;
        let bss = host.mappings.get(index + 1).filter(|(next, permissions)| {
            next.range.start == end && permissions.writable && next.backing == Backing::Anonymous
        });
        let end = bss.map_or(end, |(bss, _)| bss.range.end.min(end.plus(MAX_DATA_BYTES / 4)));
        (permissions.writable && holds_urts(path)).then_some(start..end)
    })
}
