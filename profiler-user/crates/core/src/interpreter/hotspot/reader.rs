//! Steps from a frame of generated code to its caller, while the thread is parked.

use bytemuck::{Pod, Zeroable};

use super::code_cache::{Blob, BlobId, BlobKind, CodeCache};
use super::fields;
use super::frame_rule::{FrameRule, INTERPRETED_FRAME_BYTES, r13};
use super::method::MethodId;
use super::note::Note;
use super::shared_table::SharedTable;
use super::value::Value;
use crate::addr::Addr;
use crate::interpreter::{FrameNotes, FrameReader};
use crate::memory::Memory;
use crate::unwind::{CutReason, FrameState, Pc, Register, Slot, follows_call};

/// An interpreted frame has at most 65,535 words each of operands and of its callee's locals.
const MAX_FRAME_BYTES: u64 = 1 << 20;

/// What is known of one address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Site {
    blob: BlobId,
    rule: FrameRule,
}

/// A method that was on a stack after this many collections had begun. Only a later one can
/// unload it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LiveMethod {
    id: MethodId,
    collections: u64,
}

pub struct JavaReader {
    pub code: CodeCache,
    /// Where Java methods return to the stub through which the JVM has called them.
    call_stub_return: Addr,
    /// The JVM's count of collections, if each that can unload classes raises it when it begins.
    collection_count: Option<Addr>,
    sites: SharedTable<Site>,
    methods: SharedTable<LiveMethod>,
}

impl JavaReader {
    pub fn new(code: CodeCache, call_stub_return: Addr, collection_count: Option<Addr>) -> Self {
        let (sites, methods) = (SharedTable::new(), SharedTable::new());
        Self { code, call_stub_return, collection_count, sites, methods }
    }

    pub fn collections(&self, memory: &dyn Memory) -> Option<u32> {
        fields::read(self.collection_count?, memory)
    }

    /// Spares the readers their reads of a method, until the next collection. The method must have
    /// been on the stack of a parked thread.
    pub fn vouch_for(&self, method: Addr, id: MethodId, collections: u32) {
        self.methods.insert(method.0, &LiveMethod { id, collections: collections.into() });
    }

    fn site(
        &self,
        frame: &mut FrameState,
        stack: &dyn Memory,
        memory: &dyn Memory,
    ) -> Result<Site, CutReason> {
        let (at, is_return) = (frame.pc.addr(), matches!(frame.pc, Pc::Return(_)));
        let key = at.0 << 1 | u64::from(is_return);
        if let Some(site) = self.sites.get(key).filter(|site| self.code.holds(site.blob, memory)) {
            return Ok(site);
        }
        let unknown = if is_return { CutReason::BadReturnAddress } else { CutReason::NoRules };
        let blob = self.code.blob_at(at, memory).ok_or(unknown)?;
        let mut pushed = None;
        if blob.id.kind == BlobKind::INTERPRETER && !is_return {
            let distance = Addr(frame.value(Register::RBP, &stack)?).above(frame.sp(&stack)?);
            pushed = distance.filter(|bytes| *bytes < INTERPRETED_FRAME_BYTES).map(|it| it as i32);
        }
        let rule = match frame.pc {
            Pc::Return(_) if at == self.call_stub_return => Some(FrameRule::of_frame_pointer()),
            Pc::Return(_) if let Some(rule) = self.deoptimised(at, &blob, memory) => Some(rule),
            // The interpreter pushes return addresses of its own choice.
            Pc::Return(_)
                if blob.id.kind != BlobKind::INTERPRETER && !follows_call(at, &memory) =>
            {
                None
            }
            pc => FrameRule::at(pc, &blob, pushed, memory),
        };
        let site = Site { blob: blob.id, rule: rule.ok_or(unknown)? };
        if pushed.is_none() {
            self.sites.insert(key, &site);
        }
        Ok(site)
    }

    /// The JVM deoptimises a waiting frame by making its callee return to a handler. It keeps the
    /// true return address in the frame.
    fn deoptimised(&self, at: Addr, blob: &Blob, memory: &dyn Memory) -> Option<FrameRule> {
        let (nmethod, start) = (&self.code.layout.nmethod, blob.id.start());
        let frame_bytes = blob.frame_bytes.filter(|_| blob.id.kind == BlobKind::NMETHOD)?;
        let is_here = |handler| self.code.address_in(start, handler, memory) == Some(at);
        nmethod.deopt_handlers.into_iter().any(is_here).then_some(())?;
        let slot = fields::read(nmethod.original_pc_offset.of(start), memory)?;
        let position = Value::of(Register::RSP).plus(slot).loaded()?;
        Some(FrameRule { position, ..FrameRule::of_size(frame_bytes) })
    }

    fn is_deopt_handler(&self, at: Addr, memory: &dyn Memory) -> bool {
        let blob = self.code.blob_at(at, memory);
        blob.is_some_and(|blob| self.deoptimised(at, &blob, memory).is_some())
    }

    fn interpreted(
        &self,
        rule: &FrameRule,
        frame: &mut FrameState,
        [stack, memory]: [&dyn Memory; 2],
        notes: &FrameNotes,
    ) -> Result<Note, CutReason> {
        let saved = rule.position.read(frame, stack);
        let method = Addr(rule.method.read(frame, stack)?);
        let noted = notes.frames.iter().rev().find_map(|raw| Note::from_raw(raw).collections());
        let collections = noted.or_else(|| self.collections(memory));
        let is_current = |live: &LiveMethod| Some(live.collections) == collections.map(u64::from);
        let id = (self.methods.get(method.0).filter(is_current).map(|live| live.id))
            .or_else(|| MethodId::read(method, &self.code.layout, memory))
            .ok_or(CutReason::BadFramePointer)?;
        // The frame's slot is written only before calls.
        let current = frame.value(r13(), &stack).ok();
        let index = [current, saved.ok()].into_iter().find_map(|at| id.index_of(Addr(at?)));
        if index.is_none() && id.has_bytecodes() && matches!(frame.pc, Pc::Return(_)) {
            return Err(CutReason::BadFramePointer);
        }
        Ok(Note::Interpreted { method, version: id.version, index, collections })
    }
}

impl FrameReader for JavaReader {
    fn has_generated(&self, at: Addr) -> bool {
        self.code.contains(at)
    }

    fn step(
        &self,
        frame: &mut FrameState,
        stack: &dyn Memory,
        memory: &dyn Memory,
        notes: &mut FrameNotes,
    ) -> Result<Option<FrameState>, CutReason> {
        let (Site { blob, rule }, sp) = (self.site(frame, stack, memory)?, frame.sp(&stack)?);
        let is_near = |at: u64| Addr(at).above(sp).is_some_and(|bytes| bytes <= MAX_FRAME_BYTES);
        if rule.return_address.register() == Some(Register::RBP)
            && !is_near(frame.value(Register::RBP, &stack)?)
        {
            return Err(CutReason::BadFramePointer);
        }
        let is_interpreted = rule.method != Value::NONE;
        let note = if is_interpreted {
            self.interpreted(&rule, frame, [stack, memory], notes)?
        } else {
            let pc = match rule.position {
                Value::NONE => frame.pc.addr(),
                original => Addr(original.read(frame, stack)?),
            };
            Note::Generated { blob: blob.start(), version: blob.version, pc }
        };
        notes.push(note.to_raw(sp)).map_err(|_| CutReason::TooDeep)?;

        let caller_sp = rule.caller_sp.read(frame, stack)?;
        let caller_rbp = rule.caller_rbp.slot(frame, stack)?;
        let to = Addr(rule.return_address.read(frame, stack)?);
        // Only stubs are called by native code.
        if blob.kind != BlobKind::STUB && !self.code.contains(to) {
            return Err(CutReason::BadReturnAddress);
        }
        let pc = match blob.kind {
            // Its caller has stopped at a poll, which is no call.
            BlobKind::SAFEPOINT if !self.is_deopt_handler(to, memory) => Pc::Interrupted(to),
            _ => Pc::Return(to),
        };
        let mut caller = FrameState::new(pc);
        caller.set(Register::RSP, Slot::Value(caller_sp));
        caller.set(Register::RBP, caller_rbp);
        Ok(Some(caller))
    }
}
