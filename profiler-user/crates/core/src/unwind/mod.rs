//! Stack unwinding by stated rules, machine code and frame pointers. A walk of [`Unwinder::for_reader`] does no
//! I/O and allocates nothing, so that a real-time reader can run it.

pub(crate) mod arguments;
mod cache;
mod code_range;
mod copied_record;
mod correction;
mod derived;
mod eh_frame;
mod flow;
mod frame;
mod frame_pointer;
mod generated;
mod return_address;
mod rule;
mod rules;
mod search;
mod simple_rule;
#[cfg(test)]
pub mod tests;
mod unstated;

use std::ops::Range;

pub(crate) use arguments::Holder;
use cache::RuleCache;
pub use code_range::{CodeRange, RecentFirst};
pub use correction::Correction;
pub use derived::ImageCode;
pub use eh_frame::EhFrame;
pub(crate) use flow::{is_padding, register_operands};
pub use frame::{FrameState, NativeFrame, Pc, Register, Slot};
pub(crate) use frame_pointer::{PROLOGUE_BYTES, follows_call, frame_setup_len};
use return_address::ReturnKind;
pub use rule::Recovery;
use rule::{Cfa, Rule};
pub use rules::{CodeLookup, CodeMap, MappedRules, PlainFunction, Rules, RulesId};
pub use search::FrameSearch;

use crate::addr::Addr;
use crate::memory::{Memory, ReadError};

/// The most frames of one stack.
pub const MAX_FRAMES: usize = 1024;

/// How often a walk may move to a lower address. Each signal stack and each runtime's stack
/// switch can take one.
const MAX_STACK_SWITCHES: u32 = 16;

/// One walk evaluates at most this many bytes of DWARF expressions. A signal's frame has some 60,
/// and a realigned frame 20.
const MAX_EXPRESSION_BYTES: u32 = 4096;

const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// How far past the ELF entry point a start-up stub without rules makes its calls.
const START_STUB_BYTES: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnwindMethod {
    /// It uses `.eh_frame`, and frame pointers where that has no entry.
    Auto,
    FramePointer,
}

/// Why a walk ended before the outermost frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CutReason {
    TooDeep,
    NoRules,
    BadRules,
    UnknownRegister,
    BadFramePointer,
    BadReturnAddress,
    Loop,
    UnreadableStack,
    CopyTooShort,
}

impl From<ReadError> for CutReason {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Unreadable | ReadError::Gone => Self::UnreadableStack,
            ReadError::NotCopied => Self::CopyTooShort,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackEnd {
    Whole,
    Cut(CutReason),
    /// The rules for the frame that the walk left behind are not ready. That frame is not in the
    /// chain yet, and a later walk can go on from it.
    NotReady,
}

/// What a walk looks at.
pub struct WalkInput<'a, C, S, M> {
    pub map: &'a C,
    pub stack: &'a S,
    /// Machine code, which is read only where the rules fall short.
    pub code: &'a M,
    /// For an enclave's stack, the TCS's entry point. Its function is the outermost frame,
    /// whatever its rules say: the frames beyond it are the host's.
    pub entry: Option<Addr>,
}

/// Code that an interpreter has generated, and whose frames only it can step out of.
pub trait GeneratedCode {
    fn holds(&self, at: Addr) -> bool;

    /// Returns `None` at the root.
    fn caller(
        &mut self,
        frame: &mut FrameState,
        stack: &dyn Memory,
    ) -> Result<Option<FrameState>, CutReason>;
}

/// What the unusual frames of one walk have used up.
#[derive(Default)]
struct WalkCost {
    stack_switches: u32,
    expression_bytes: u32,
}

impl WalkCost {
    /// Refuses a caller that cannot be one. Returns the stack pointers of both frames.
    fn check(
        &mut self,
        frame: &mut FrameState,
        caller: &mut FrameState,
        stack: &impl Memory,
    ) -> Result<[Addr; 2], CutReason> {
        if caller.pc.addr().0 == 0 {
            return Err(CutReason::BadReturnAddress);
        }
        let (sp, caller_sp) = (frame.sp(stack)?, caller.sp(stack)?);
        self.stack_switches += u32::from(caller_sp <= sp);
        if self.stack_switches > MAX_STACK_SWITCHES || (caller_sp, caller.pc) == (sp, frame.pc) {
            return Err(CutReason::Loop);
        }
        Ok([sp, caller_sp])
    }
}

pub struct Unwinder {
    method: UnwindMethod,
    /// Whether it may work rules out from machine code. If not, it leaves that to an unwinder that
    /// may.
    derives: bool,
    cache: RuleCache,
    /// If there is a search, it sees each step of a walk.
    pub search: Option<FrameSearch>,
}

impl Unwinder {
    pub fn new(method: UnwindMethod) -> Self {
        generated::prepare_decoder();
        Self { method, derives: true, cache: RuleCache::default(), search: None }
    }

    pub fn for_reader(method: UnwindMethod) -> Self {
        Self { derives: false, ..Self::new(method) }
    }

    /// Appends `frame` and its callers to `chain`, innermost first. `found` is the number of
    /// frames that earlier walks gave for the same stack.
    pub fn walk(
        &mut self,
        frame: &mut FrameState,
        found: usize,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
        chain: &mut Vec<NativeFrame>,
    ) -> StackEnd {
        self.walk_through(None, frame, found, target, chain)
    }

    /// The registers of the frame that lies `depth` frames further out than `frame`. `passed` must
    /// have room for so many. A search does not see this walk.
    pub(crate) fn caller_at(
        &mut self,
        mut frame: FrameState,
        depth: usize,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
        passed: &mut Vec<NativeFrame>,
    ) -> Option<FrameState> {
        passed.clear();
        let search = self.search.take();
        let end = self.walk(&mut frame, MAX_FRAMES.saturating_sub(depth), target, passed);
        self.search = search;
        (end == StackEnd::Cut(CutReason::TooDeep)).then_some(frame)
    }

    /// This is [`Self::walk`] for a process whose interpreter generates code.
    pub fn walk_through(
        &mut self,
        mut generated: Option<&mut dyn GeneratedCode>,
        frame: &mut FrameState,
        mut found: usize,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
        chain: &mut Vec<NativeFrame>,
    ) -> StackEnd {
        let outermost = target.entry.and_then(|entry| entry_function(entry, target));
        let mut spent = WalkCost::default();
        self.cache.begin_walk();
        loop {
            let at = frame.pc.for_lookup();
            if let Some(generated) = generated.as_deref_mut().filter(|code| code.holds(at)) {
                if found >= MAX_FRAMES {
                    return StackEnd::Cut(CutReason::TooDeep);
                }
                chain.push(frame.position(target.stack));
                found += 1;
                match self.step_generated(generated, frame, target.stack, &mut spent) {
                    Ok(Some(caller)) => *frame = caller,
                    Ok(None) => return StackEnd::Whole,
                    Err(cut) => return StackEnd::Cut(cut),
                }
                continue;
            }
            let image = match target.map.code_at(at) {
                CodeLookup::NotReady => return StackEnd::NotReady,
                CodeLookup::Nothing if found > 0 => {
                    return StackEnd::Cut(CutReason::BadReturnAddress);
                }
                CodeLookup::Nothing => {
                    chain.push(frame.position(target.stack));
                    return StackEnd::Cut(CutReason::NoRules);
                }
                CodeLookup::Bare => None,
                CodeLookup::Image(image) => Some(image),
            };
            if found >= MAX_FRAMES {
                return StackEnd::Cut(CutReason::TooDeep);
            }
            let is_outermost = outermost.as_ref().is_some_and(|function| function.contains(&at));
            if frame.called_vdso
                && let Some(image) =
                    image.filter(|_| self.method == UnwindMethod::Auto && !is_outermost)
            {
                self.drop_undeclared_arguments(frame, image, target.code);
            }
            let is_plain = self.method == UnwindMethod::Auto && self.search.is_none();
            if let Some(image) = image.filter(|_| is_plain && !is_outermost)
                && let Some(simple) = &self.cache.at(at, image).simple
                && let Some(passed) = simple.step(frame, target.stack)
            {
                frame.called_vdso = image.rules.is_vdso;
                chain.push(passed);
                found += 1;
                continue;
            }
            let mut shown = frame.position(target.stack);
            if let Some(image) =
                image.filter(|_| self.method == UnwindMethod::Auto && !is_outermost)
            {
                let cached = self.cache.at(at, image);
                if let Pc::Return(pc) = frame.pc
                    && (cached.is_open_end() || cached.rule.is_none())
                {
                    match cached.return_kind(pc, target.code) {
                        Some(ReturnKind::CoroutineRoot) => {
                            chain.push(NativeFrame { pc: Pc::Interrupted(pc), ..shown });
                            return StackEnd::Whole;
                        }
                        Some(ReturnKind::Sigreturn) => {
                            frame.pc = Pc::Interrupted(pc);
                            continue;
                        }
                        _ if cached.is_open_end() => {
                            return StackEnd::Cut(CutReason::BadReturnAddress);
                        }
                        _ => {}
                    }
                }
                match (cached.rule, frame.pc) {
                    (None, pc) if !self.prepare_unstated(pc, image, target) => {
                        return StackEnd::NotReady;
                    }
                    // A handler returns to a trampoline's first byte. The one before has another
                    // name.
                    (Some(Ok(Rule { is_signal_frame: true, .. })), Pc::Return(pc))
                        if !frame_pointer::follows_call(pc, target.code) =>
                    {
                        shown.pc = Pc::Interrupted(pc);
                    }
                    _ => {}
                }
            }
            let is_near_leaf = (chain.last().into_iter().chain([&shown]))
                .any(|frame| matches!(frame.pc, Pc::Interrupted(_)));
            chain.push(shown);
            found += 1;
            if is_outermost {
                return StackEnd::Whole;
            }
            match self.step(frame, image, is_near_leaf, target, &mut spent) {
                Ok(Some(caller)) => *frame = caller,
                Ok(None) => return StackEnd::Whole,
                Err(cut) => return StackEnd::Cut(cut),
            }
        }
    }

    fn step(
        &mut self,
        frame: &mut FrameState,
        image: Option<&MappedRules>,
        is_near_leaf: bool,
        target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
        spent: &mut WalkCost,
    ) -> Result<Option<FrameState>, CutReason> {
        let stack = target.stack;
        let rule = image
            .filter(|_| self.method == UnwindMethod::Auto)
            .and_then(|image| Some((self.rule_for(frame, image, target.code)?, image)));
        if let Some((Ok(rule), _)) = &rule {
            spent.expression_bytes += rule.expression_bytes();
        }
        let caller = match rule {
            _ if spent.expression_bytes > MAX_EXPRESSION_BYTES => return Err(CutReason::BadRules),
            Some((Ok(Rule { cfa: Cfa::Host, .. }), _)) if target.entry.is_some() => None,
            Some((Ok(Rule { cfa: Cfa::CopiedRecord, .. }), image)) => {
                Some(copied_record::caller(frame, image, stack)?)
            }
            Some((rule, image)) => rule?.caller(frame, &image.rules.eh_frame, stack)?,
            None if image.is_some_and(|image| is_start_stub(frame, image, stack)) => None,
            None if self.method == UnwindMethod::Auto => {
                self.unstated_caller(frame, image, is_near_leaf, target)?
            }
            None => frame_pointer::caller(frame, self.method, image, stack, target.code)?,
        };
        let Some(mut caller) = caller else { return Ok(None) };
        // Such a record is still there after an EEXIT, when the vDSO's frame is not.
        if let Some((Ok(Rule { cfa: Cfa::Record(..), .. }), _)) = rule
            && matches!(target.map.code_at(caller.pc.addr()), CodeLookup::Image(code) if code.rules.is_vdso)
        {
            return Err(CutReason::NoRules);
        }
        caller.called_vdso = image.is_some_and(|image| image.rules.is_vdso);
        let [sp, caller_sp] = spent.check(frame, &mut caller, stack)?;
        if let Some(search) = &mut self.search {
            let rule = rule.as_ref().and_then(|(rule, _)| rule.as_ref().ok());
            search.visit(frame, rule, [sp, caller_sp], stack);
        }
        Ok(Some(caller))
    }

    #[cold]
    fn step_generated(
        &mut self,
        generated: &mut (dyn GeneratedCode + '_),
        frame: &mut FrameState,
        stack: &impl Memory,
        spent: &mut WalkCost,
    ) -> Result<Option<FrameState>, CutReason> {
        let Some(mut caller) = generated.caller(frame, stack)? else { return Ok(None) };
        let stack_pointers = spent.check(frame, &mut caller, stack)?;
        if let Some(search) = &mut self.search {
            search.visit(frame, None, stack_pointers, stack);
        }
        Ok(Some(caller))
    }

    /// The vDSO's enclave entry takes an argument on the stack, and inline assembly pushes it
    /// without a word to the compiler. That shows as an `add rsp` after the call across which an
    /// rsp-based rule stays the same.
    fn drop_undeclared_arguments(
        &mut self,
        frame: &mut FrameState,
        image: &MappedRules,
        code: &impl Memory,
    ) {
        let (Pc::Return(pc), Some(sp)) = (frame.pc, frame.known(Register::RSP)) else { return };
        let bytes = self.cache.at(pc.minus(1), image).undeclared.or_else(|| {
            let mut cfa = |at| Some(self.rule_at(at, image)?.ok()?.cfa);
            let (during, mut next) = (cfa(pc.minus(1)), [0; 4]);
            if matches!(during, Some(Cfa::Offset(Register::RSP, _))) && during == cfa(pc.plus(4)) {
                code.read(pc, &mut next).ok()?;
            }
            let bytes = if let [0x48, 0x83, 0xc4, bytes @ ..0x80] = next { bytes } else { 0 };
            Some(*self.cache.at(pc.minus(1), image).undeclared.insert(bytes))
        });
        frame.set(Register::RSP, Slot::Value(sp.wrapping_add(bytes.unwrap_or(0).into())));
        frame.called_vdso = false;
    }

    /// A thread in a system call can stand just past its function's rules. A signal trampoline
    /// ends with its call. The rules of `clone` end before it, since they are wrong for the child.
    fn rule_for(
        &mut self,
        frame: &FrameState,
        image: &MappedRules,
        code: &impl Memory,
    ) -> Option<Result<Rule, CutReason>> {
        self.rule_at(frame.pc.for_lookup(), image).or_else(|| {
            let Pc::Interrupted(pc) = frame.pc else { return None };
            let is_no_child = frame.known(Register::RAX).is_some_and(|result| result != 0);
            let rule = match self.rule_at(pc.minus(1), image) {
                Some(rule) => rule.ok().filter(|rule| rule.is_signal_frame)?,
                None => self.rule_at(pc.minus(3), image)?.ok().filter(|_| is_no_child)?,
            };
            let mut before = [0; 2];
            (code.read(pc.minus(2), &mut before).is_ok() && before == SYSCALL).then_some(Ok(rule))
        })
    }

    fn rule_at(&mut self, at: Addr, image: &MappedRules) -> Option<Result<Rule, CutReason>> {
        self.cache.at(at, image).rule
    }
}

/// The function at an enclave's entry point, or its target if it is nothing but a jump.
fn entry_function(
    entry: Addr,
    target: &WalkInput<impl CodeMap, impl Memory, impl Memory>,
) -> Option<Range<Addr>> {
    let function = function_at(entry, target.map)?;
    let mut code = [0; 5];
    if function == (entry..entry.plus(5))
        && target.code.read(entry, &mut code).is_ok()
        && let [0xe9, distance @ ..] = code
    {
        return function_at(function.end.offset(i32::from_le_bytes(distance).into()), target.map);
    }
    Some(function)
}

fn function_at(at: Addr, map: &impl CodeMap) -> Option<Range<Addr>> {
    let CodeLookup::Image(MappedRules { rules, bias }) = map.code_at(at) else { return None };
    rules.function_at(bias.remove(at)).map(|function| bias.apply_range(&function))
}

/// The dynamic loader's `_start` has no rules. It runs with the zero rbp that `execve` left.
fn is_start_stub(frame: &mut FrameState, image: &MappedRules, stack: &impl Memory) -> bool {
    let into = image.bias.remove(frame.pc.for_lookup()).above(image.rules.entry);
    into.is_some_and(|into| into < START_STUB_BYTES) && frame.value(Register::RBP, stack) == Ok(0)
}
