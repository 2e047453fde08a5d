//! Works out, for one address of generated code, where its frame keeps what a walk needs.

use bytemuck::{Pod, Zeroable};
use iced_x86::{FlowControl, Mnemonic};

use super::code_cache::{Blob, BlobKind};
use super::trace::{Branches, Exit, Trace};
use super::value::Value;
use crate::memory::Memory;
use crate::unwind::{Pc, Register};

/// The slots of an interpreted frame, from rbp.
const CALLER_SP_SLOT: i32 = -8;
const METHOD_SLOT: i32 = -24;
const BYTECODE_SLOT: i32 = -64;

/// An interpreted frame is complete once rsp lies this far below rbp.
pub const INTERPRETED_FRAME_BYTES: u64 = 72;

/// The interpreter builds a frame within about 40 instructions of a method's entry.
const MAX_INTERPRETER_STEPS: usize = 64;
const MAX_COMPILED_STEPS: usize = 64;
/// A stub that is longer has a frame pointer.
const MAX_STUB_STEPS: usize = 160;

/// An epilogue has fewer instructions than this between its last pop and its return.
const STEPS_WITHOUT_STACK: usize = 6;

/// The interpreter keeps the address of the current bytecode there. While a method is being
/// entered, it holds the caller's rsp.
pub fn r13() -> Register {
    Register::from_dwarf(13).expect("it is a general register")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FrameRule {
    pub return_address: Value,
    pub caller_sp: Value,
    pub caller_rbp: Value,
    /// Only an interpreted frame has it.
    pub method: Value,
    /// It is an interpreted frame's bytecode, or the address at which a deoptimised one stood.
    pub position: Value,
}

impl FrameRule {
    fn new(return_address: Value, caller_sp: Value, caller_rbp: Value) -> Self {
        Self { return_address, caller_sp, caller_rbp, method: Value::NONE, position: Value::NONE }
    }

    /// `pushed` is the distance from rsp up to rbp, if an interpreted frame is half built.
    pub fn at(pc: Pc, blob: &Blob, pushed: Option<i32>, memory: &dyn Memory) -> Option<Self> {
        let trace = |branches| Trace::new(pc.addr(), blob.code.clone(), branches, memory);
        match (blob.id.kind, blob.frame_bytes) {
            (BlobKind::INTERPRETER, _) => Some(interpreted(pc, pushed, trace(Branches::Forward))),
            (BlobKind::NMETHOD, Some(bytes)) if blob.handlers.is_some_and(|at| at <= pc.addr()) => {
                Some(Self::of_size(bytes))
            }
            (BlobKind::NMETHOD, Some(bytes)) => {
                Some(compiled(pc, blob, bytes, trace(Branches::FallThrough)))
            }
            _ => stub(pc, blob, trace),
        }
    }

    /// The rule of a frame of `bytes` that has the caller's rbp just below the return address.
    pub fn of_size(bytes: i32) -> Self {
        let top = Value::of(Register::RSP).plus(bytes);
        Self::below(top, |address| address.loaded().unwrap_or(Value::NONE))
    }

    pub fn of_frame_pointer() -> Self {
        let top = Value::of(Register::RBP).plus(16);
        Self::below(top, |address| address.loaded().unwrap_or(Value::NONE))
    }

    fn below(top: Value, load: impl Fn(Value) -> Value) -> Self {
        Self::new(load(top.plus(-8)), top, load(top.plus(-16)))
    }

    /// The trace has left nothing but the return address on the stack.
    fn frameless(trace: &Trace) -> Self {
        Self::new(trace.load(trace.sp()), trace.sp().plus(8), trace.get(Register::RBP))
    }

    /// The trace has taken the return address off the stack, into `register`.
    fn popped_into(register: Register, trace: &Trace) -> Self {
        Self::new(trace.get(register), trace.sp(), trace.get(Register::RBP))
    }
}

/// The rule of code that passes an exception on. It pops the return address, mostly into rdx, and
/// jumps to the handler.
fn throwing(exit: Exit, trace: &Trace) -> Option<FrameRule> {
    let rule = FrameRule::popped_into(Register::RDX, trace);
    match (exit, trace.last_popped) {
        (Exit::JumpToRegister(to), Some((popped, return_address)))
            if popped == Register::RDX || popped == to && to == Register::RCX =>
        {
            Some(FrameRule { return_address, ..rule })
        }
        (Exit::JumpToRegister(Register::RBX), _) => Some(rule),
        _ => None,
    }
}

fn interpreted(pc: Pc, pushed: Option<i32>, mut trace: Trace) -> FrameRule {
    if let Some(bytes) = pushed {
        trace.set(Register::RBP, trace.sp().plus(bytes));
    }
    let exit = (0..MAX_INTERPRETER_STEPS).try_for_each(|_| match trace.peek()? {
        // The frame is complete up to here.
        instruction if instruction.mnemonic() == Mnemonic::Leave => Err(Exit::Lost),
        instruction => trace.pass(&instruction),
    });
    match (exit, pc) {
        (Err(exit), _) if let Some(rule) = throwing(exit, &trace) => rule,
        (Err(Exit::Return | Exit::JumpOut), Pc::Interrupted(_)) => FrameRule::frameless(&trace),
        (Err(Exit::JumpToRegister(register)), Pc::Interrupted(_)) => {
            FrameRule::popped_into(register, &trace)
        }
        _ => {
            let rbp = trace.get(Register::RBP);
            // A frame that is already there may go on to store other bytecodes.
            let is_new = rbp != Value::of(Register::RBP);
            let slot = |offset| match is_new {
                true => trace.load(rbp.plus(offset)),
                false => rbp.plus(offset).loaded().unwrap_or(Value::NONE),
            };
            FrameRule {
                method: slot(METHOD_SLOT),
                position: slot(BYTECODE_SLOT),
                ..FrameRule::new(slot(8), slot(CALLER_SP_SLOT), slot(0))
            }
        }
    }
}

fn compiled(pc: Pc, blob: &Blob, frame_bytes: i32, mut trace: Trace) -> FrameRule {
    let in_prologue = |at| blob.frame_complete.is_some_and(|end| at < end);
    let mut quiet_steps = 0;
    let exit = (0..MAX_COMPILED_STEPS).try_for_each(|_| {
        let (instruction, sp) = (trace.peek()?, trace.sp());
        let calls =
            matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
        if calls || quiet_steps >= STEPS_WITHOUT_STACK && !in_prologue(trace.pc) {
            return Err(Exit::Lost);
        }
        trace.pass(&instruction)?;
        quiet_steps = if trace.sp() == sp { quiet_steps + 1 } else { 0 };
        Ok(())
    });
    // A call need not return, so other code may follow it.
    let is_exact = matches!(pc, Pc::Interrupted(_));
    let has_left = exit == Err(Exit::Return)
        || is_exact && (exit == Err(Exit::JumpOut) || trace.has_popped_rbp());
    if has_left {
        FrameRule::frameless(&trace)
    } else if is_exact && (in_prologue(pc.addr()) || trace.saved_rbp) {
        FrameRule::below(trace.sp().plus(frame_bytes), |address| trace.load(address))
    } else {
        // Around the call of some stubs, a few words lie below the frame.
        let is_inside = !trace.has_popped_rbp();
        let popped = trace.sp().above(Register::RSP).filter(|_| is_inside).unwrap_or(0);
        FrameRule::of_size(frame_bytes.saturating_add(popped.max(0)))
    }
}

fn stub<'a>(pc: Pc, blob: &Blob, start: impl Fn(Branches) -> Trace<'a>) -> Option<FrameRule> {
    let follow = |branches| {
        let mut trace = start(branches);
        let exit =
            (0..MAX_STUB_STEPS).try_for_each(|_| trace.peek().and_then(|it| trace.pass(&it)));
        (exit, trace)
    };
    let (mut exit, mut trace) = follow(Branches::Forward);
    // The branches may have led to the handling of an error, or of a deoptimised caller.
    if matches!(exit, Err(Exit::Lost | Exit::JumpThroughMemory))
        && let (returns @ Err(Exit::Return), other) = follow(Branches::FallThrough)
    {
        (exit, trace) = (returns, other);
    }
    let traced = match exit {
        Ok(()) if trace.has_popped_rbp() => Some(FrameRule::frameless(&trace)),
        Ok(()) | Err(Exit::Lost) => None,
        // It goes on into the interpreter, with the arguments between the two stack pointers.
        Err(Exit::JumpToRegister(Register::RCX)) if blob.id.kind == BlobKind::ADAPTER => {
            Some(FrameRule { caller_sp: trace.get(r13()), ..FrameRule::frameless(&trace) })
        }
        Err(exit) if let Some(rule) = throwing(exit, &trace) => Some(rule),
        Err(_) => Some(FrameRule::frameless(&trace)),
    };
    let is_known = |value: Value| match pc {
        Pc::Interrupted(_) => value.register().is_some(),
        Pc::Return(_) => matches!(value.register(), Some(Register::RSP | Register::RBP)),
    };
    let is_usable = |rule: &FrameRule| is_known(rule.return_address) && is_known(rule.caller_rbp);
    let by_frame_pointer = || {
        let top = trace.get(Register::RBP).plus(16);
        let has_frame = !trace.has_popped_rbp();
        has_frame.then(|| FrameRule::below(top, |address| trace.load(address)))
    };
    traced.filter(is_usable).or_else(|| match (pc, blob.frame_bytes) {
        (Pc::Return(_), Some(bytes)) => Some(FrameRule::of_size(bytes)),
        _ => by_frame_pointer().filter(is_usable),
    })
}
