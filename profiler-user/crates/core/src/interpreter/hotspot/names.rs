//! Turns a reader's notes into named frames, on a worker.
//!
//! By then a method may have been unloaded, and its memory reused. So a name is used only if it was
//! read from something with the version that the reader saw.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::code_cache::{BlobKind, CodeCache};
use super::compiled::CompiledMethod;
use super::fields;
use super::method::Method;
use super::note::Note;
use super::reader::JavaReader;
use super::stubs::StubRoutines;
use crate::addr::Addr;
use crate::ids::Time;
use crate::interpreted::{InterpretedFrame, InterpretedFunction, Language};
use crate::interpreter::{FrameReader, Interpreter, MissingFrames, PlacedFrame, SampledStack};
use crate::memory::Memory;
use crate::unwind::Pc;

/// Beyond this, all that has been read is forgotten.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// Something that has been at its address since this time, or longer.
struct Known<T> {
    since: Time,
    value: T,
}

enum Code {
    Compiled { tables: CompiledMethod, methods: HashMap<Addr, Arc<Method>> },
    Stub { name: String },
}

struct NamedBlob {
    code: Code,
    /// The frames at each address that has been sampled, from the innermost on.
    frames: HashMap<Addr, Vec<InterpretedFrame>>,
}

pub struct JavaNames {
    reader: Arc<JavaReader>,
    in_enclave: bool,
    routines: StubRoutines,
    methods: HashMap<(Addr, u64), Known<Arc<Method>>>,
    blobs: HashMap<(Addr, u32), Known<NamedBlob>>,
    kept_bytes: usize,
    collections: Known<u32>,
}

impl JavaNames {
    pub fn new(reader: JavaReader, routines: StubRoutines, in_enclave: bool) -> Self {
        Self {
            reader: reader.into(),
            in_enclave,
            routines,
            methods: HashMap::new(),
            blobs: HashMap::new(),
            kept_bytes: 0,
            collections: Known { since: Time::default(), value: 0 },
        }
    }

    /// Whether nothing that was on a stack at the sample's time can have been unloaded since.
    fn no_collection_since(&mut self, sample: &SampledStack, memory: &dyn Memory) -> bool {
        let Some(count) = self.reader.collections(memory) else { return false };
        if count != self.collections.value {
            self.collections = Known { since: sample.now, value: count };
        }
        self.collections.since <= sample.time
    }

    fn method(
        &mut self,
        key: (Addr, u64),
        now: Time,
        memory: &dyn Memory,
    ) -> Option<&Known<Arc<Method>>> {
        match self.methods.entry(key) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(place) => {
                let method = Method::read(key.0, &self.reader.code.layout, memory);
                let method = method.filter(|method| method.id.version == key.1)?;
                self.kept_bytes += method.heap_bytes();
                Some(place.insert(Known { since: now, value: method.into() }))
            }
        }
    }

    fn blob(
        &mut self,
        key: (Addr, u32),
        now: Time,
        memory: &dyn Memory,
    ) -> Option<&Known<NamedBlob>> {
        let place = match self.blobs.entry(key) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let cache = &self.reader.code;
        let blob = cache.blob(key.0, memory).filter(|blob| blob.id.version == key.1)?;
        let code = if blob.id.kind == BlobKind::NMETHOD {
            let tables = CompiledMethod::read(&blob, cache, memory)?;
            tables.is_alive(cache, memory).then_some(())?;
            self.kept_bytes += tables.heap_bytes();
            Code::Compiled { tables, methods: HashMap::new() }
        } else {
            let name = fields::pointer(cache.layout.blob.name.of(key.0), memory)?;
            Code::Stub { name: fields::name(name, memory)? }
        };
        self.kept_bytes += size_of::<NamedBlob>();
        Some(place.insert(Known { since: now, value: NamedBlob { code, frames: HashMap::new() } }))
    }

    /// The frames at `pc` in a blob that has been read.
    fn frames_in(
        &mut self,
        key: (Addr, u32),
        pc: Pc,
        memory: &dyn Memory,
    ) -> Option<&[InterpretedFrame]> {
        let NamedBlob { code, frames } = &mut self.blobs.get_mut(&key)?.value;
        let place = match frames.entry(pc.addr()) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let in_enclave = self.in_enclave;
        let frames = match code {
            Code::Stub { name } => {
                let routine = self.routines.name_at(pc.for_lookup(), memory);
                let function = InterpretedFunction {
                    language: Language::Java,
                    name: routine.as_deref().unwrap_or(name).into(),
                    file: None,
                    first_line: None,
                    is_application: false,
                };
                let function = function.into();
                vec![InterpretedFrame { function, line: None, is_inlined: false, in_enclave }]
            }
            Code::Compiled { tables, methods } => {
                let scopes = tables.scopes_at(pc.addr());
                let mut frames = Vec::new();
                for (depth, scope) in (1..).zip(&scopes) {
                    let method = match methods.entry(scope.method) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(place) => {
                            let method =
                                method_of(tables, scope.method, &self.reader.code, memory)?;
                            self.kept_bytes += method.heap_bytes();
                            place.insert(method.into())
                        }
                    };
                    frames.push(InterpretedFrame {
                        function: Arc::clone(&method.function),
                        line: scope.index.and_then(|index| method.line_at(index)),
                        is_inlined: depth < scopes.len(),
                        in_enclave,
                    });
                }
                frames
            }
        };
        self.kept_bytes += size_of::<(Addr, Vec<InterpretedFrame>)>() + size_of_val(&*frames);
        Some(place.insert(frames))
    }

    /// `is_parked` says whether the note was made before the thread ran on. If not, what it saw may
    /// have replaced what the thread was running.
    fn frames_of(
        &mut self,
        (note, pc): (Note, Pc),
        is_parked: bool,
        sample: &SampledStack,
        memory: &dyn Memory,
    ) -> Result<Vec<InterpretedFrame>, MissingFrames> {
        let doubt = sample.read.err().unwrap_or(MissingFrames::Unconfirmed);
        match note {
            Note::Interpreted { method: at, version, index, collections } => {
                let known = self.method((at, version), sample.now, memory);
                let Known { since, value } = known.ok_or(MissingFrames::Replaced)?;
                let (was_there, method) = (*since <= sample.time, Arc::clone(value));
                if !(is_parked || was_there || self.no_collection_since(sample, memory)) {
                    return Err(doubt);
                }
                if let Some(collections) = collections.filter(|_| is_parked) {
                    self.reader.vouch_for(at, method.id, collections);
                }
                Ok(vec![InterpretedFrame {
                    function: Arc::clone(&method.function),
                    line: index.and_then(|index| method.line_at(index)),
                    is_inlined: false,
                    in_enclave: self.in_enclave,
                }])
            }
            Note::Generated { blob, version, pc: at } => {
                let known = self.blob((blob, version), sample.now, memory);
                let Known { since, value } = known.ok_or(MissingFrames::Replaced)?;
                let was_there = *since <= sample.time || matches!(value.code, Code::Stub { .. });
                let has_sweeper = self.reader.code.layout.jdk.has_sweeper();
                if !(is_parked
                    || was_there
                    || !has_sweeper && self.no_collection_since(sample, memory))
                {
                    return Err(doubt);
                }
                let pc = if at == pc.addr() { pc } else { Pc::Return(at) };
                let frames = self.frames_in((blob, version), pc, memory);
                frames.map(Vec::from).ok_or(MissingFrames::Replaced)
            }
        }
    }
}

/// Reads a method that `compiled` refers to, which keeps it loaded.
fn method_of(
    compiled: &CompiledMethod,
    at: Addr,
    cache: &CodeCache,
    memory: &dyn Memory,
) -> Option<Method> {
    Method::read(at, &cache.layout, memory).filter(|_| compiled.is_alive(cache, memory))
}

impl Interpreter for JavaNames {
    fn reader(&self) -> Arc<dyn FrameReader> {
        Arc::clone(&self.reader) as _
    }

    fn name_frames(
        &mut self,
        sample: &SampledStack,
        memory: &dyn Memory,
        named: &mut Vec<PlacedFrame>,
    ) -> Result<(), MissingFrames> {
        if self.kept_bytes > MAX_KEPT_BYTES {
            (self.methods, self.blobs, self.kept_bytes) = Default::default();
        }
        let mut notes = sample.notes.frames.iter().enumerate().peekable();
        let mut result = Ok(());
        for (place, native) in sample.native.iter().enumerate() {
            if !self.reader.has_generated(native.pc.for_lookup()) {
                continue;
            }
            let frames = match notes.next_if(|(_, raw)| raw.anchor == native.sp) {
                Some((number, raw)) => {
                    let is_parked = sample.read.is_ok() && number < sample.parked_notes;
                    self.frames_of((Note::from_raw(raw), native.pc), is_parked, sample, memory)
                }
                None => Err(sample.read.err().unwrap_or(MissingFrames::Inconsistent)),
            };
            let placed = |frame| PlacedFrame { native: Some(place), frame };
            result = result.and(frames.map(|frames| named.extend(frames.into_iter().map(placed))));
        }
        result
    }
}
