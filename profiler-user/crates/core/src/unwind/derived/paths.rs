//! Follows every path through a piece of code.
//!
//! A piece need not begin where calls arrive, and its jumps do not reveal every block: there are the
//! cases of a `switch`, and functions without symbols that only pointers lead to. So each
//! such start is tried with the states that it could have. One is kept only if the code that follows
//! confirms it, and nowhere contradicts it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, InstructionInfoFactory};

use super::callees::Callees;
use super::state::{RegisterState, Verdict};
use crate::addr::ElfAddr;
use crate::unwind::flow::{Flow, is_padding};

/// Ordinary code takes less than one step for each byte.
const STEPS_PER_BYTE: usize = 8;
const MIN_STEPS: usize = 4096;

/// How many indirect jumps on either side of a block are tried as its source.
const TRIED_JUMPS: usize = 2;

/// An instruction that can be reached, and the state before it.
#[derive(Clone, Copy)]
struct Reached {
    end: u64,
    flow: Flow,
    state: RegisterState,
}

/// What a start may be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Function,
    /// The target of an indirect jump.
    Case,
    /// Code that runs in a frame which other code has set up.
    InFrame,
}

struct Paths<'a, 'b> {
    decoder: Decoder<'a>,
    range: Range<u64>,
    is_named: bool,
    callees: &'a mut Callees<'b>,
    effects: InstructionInfoFactory,
    steps_left: usize,
    kept: BTreeMap<u64, Reached>,
    indirect_jumps: BTreeMap<u64, RegisterState>,
}

/// The instructions that were understood, in order, each with the state before it. If the piece
/// `is_named`, it begins with a symbol.
pub fn follow(
    code: &[u8],
    start: ElfAddr,
    is_named: bool,
    callees: &mut Callees,
) -> impl Iterator<Item = (Range<ElfAddr>, RegisterState)> + use<> {
    let mut paths = Paths {
        decoder: Decoder::new(64, code, DecoderOptions::NONE),
        range: start.0..start.plus(code.len() as u64).0,
        is_named,
        callees,
        effects: InstructionInfoFactory::new(),
        steps_left: MIN_STEPS + STEPS_PER_BYTE * code.len(),
        kept: BTreeMap::new(),
        indirect_jumps: BTreeMap::new(),
    };
    paths.try_each_start();
    paths.kept.into_iter().map(|(at, reached)| (ElfAddr(at)..ElfAddr(reached.end), reached.state))
}

impl Paths<'_, '_> {
    /// Returns `None` outside the piece, and once the steps are used up.
    fn decode(&mut self, at: u64) -> Option<Instruction> {
        self.steps_left = self.steps_left.checked_sub(1).filter(|_| self.range.contains(&at))?;
        self.decoder.set_position((at - self.range.start) as usize).ok()?;
        self.decoder.set_ip(at);
        Some(self.decoder.decode()).filter(|decoded| decoded.next_ip() > at)
    }

    fn try_each_start(&mut self) -> Option<()> {
        let (mut at, mut may_start) = (self.range.start, true);
        loop {
            if let Some(reached) = self.kept.get(&at) {
                (at, may_start) = (reached.end, true);
                continue;
            }
            let instruction = self.decode(at)?;
            let is_symbol = self.is_named && at == self.range.start;
            if is_symbol || !is_padding(&instruction) {
                if may_start && self.try_start(at) {
                    continue;
                }
                (!is_symbol).then_some(())?;
                may_start = Flow::of(&instruction).ends_block();
            }
            at = instruction.next_ip();
        }
    }

    fn try_start(&mut self, at: u64) -> bool {
        let before = self.indirect_jumps.range(..at).rev().take(TRIED_JUMPS);
        let jumps = before.chain(self.indirect_jumps.range(at..).take(TRIED_JUMPS));
        let mut starts = Vec::from_iter(jumps.map(|(_, state)| (Start::Case, *state)));
        // A jump without a frame may be a tail call, which leads to a function too.
        starts.sort_by_key(|(_, state)| state.is_as_at_entry());
        starts.dedup();
        starts.push((Start::Function, RegisterState::at_entry()));
        starts.push((Start::InFrame, RegisterState::in_frame()));
        let Some(reached) = starts.into_iter().find_map(|(start, state)| {
            let (reached, joins) = self.explore(at, state)?;
            self.is_confirmed(start, &reached, &joins).then_some(reached)
        }) else {
            return false;
        };
        let jumps = reached.iter().filter(|(_, reached)| reached.flow == Flow::IndirectJump);
        self.indirect_jumps.extend(jumps.map(|(at, jump)| (*at, jump.state)));
        self.kept.extend(reached);
        true
    }

    /// Follows the paths from `start` as far as the code that has been kept. Returns what they reach,
    /// and where they join that code. What two paths disagree on is unknown.
    fn explore(&mut self, start: u64, state: RegisterState) -> Option<(Explored, Joins)> {
        let unread = |state| Reached { end: 0, flow: Flow::Invalid, state };
        let (mut reached, mut joins) = (BTreeMap::from([(start, unread(state))]), Joins::new());
        let mut pending = BTreeSet::from([start]);
        while let Some(at) = pending.pop_first() {
            let (instruction, own) = (self.decode(at)?, reached.get_mut(&at)?);
            (own.end, own.flow) = (instruction.next_ip(), Flow::of(&instruction));
            let successors = match own.flow {
                Flow::Invalid => return None,
                Flow::Return | Flow::IndirectJump | Flow::Stop => continue,
                Flow::Call(Some(callee)) if !self.callees.may_return(callee) => continue,
                Flow::Next | Flow::Call(_) => [Some(own.end), None],
                Flow::Branch(target) => [Some(own.end), Some(target)],
                Flow::Jump(target) => [None, Some(target)],
            };
            let after = own.state.after(&instruction, &mut self.effects);
            for next in successors.into_iter().flatten().filter(|next| self.range.contains(next)) {
                if self.kept.contains_key(&next) {
                    joins.insert([at, next], after);
                    continue;
                }
                let old = reached.entry(next).or_insert(unread(after));
                let agreed = old.state.agreed_with(&after);
                if old.end == 0 || agreed != old.state {
                    old.state = agreed;
                    pending.insert(next);
                }
            }
        }
        Some((reached, joins))
    }

    fn is_confirmed(&self, start: Start, reached: &Explored, joins: &Joins) -> bool {
        let joined = joins.iter().map(|([_, to], state)| state.joining(&self.kept[to].state));
        let states_at = |is_wanted: fn(Flow) -> bool| {
            reached.values().filter(move |own| is_wanted(own.flow)).map(|own| &own.state)
        };
        let returns = states_at(|flow| flow == Flow::Return).map(RegisterState::returning);
        if let Some(verdict) = joined.chain(returns).max().filter(|it| *it != Verdict::Open) {
            return verdict == Verdict::Confirmed;
        }
        // Code that does not return must keep the stack aligned at its calls, or end in a tail call.
        let mut calls = states_at(|flow| matches!(flow, Flow::Call(_))).peekable();
        let has_calls = calls.peek().is_some();
        let leaves = |own: &Reached| match own.flow {
            Flow::IndirectJump if start == Start::Case && self.is_named => true,
            Flow::IndirectJump => own.state.is_as_at_entry(),
            Flow::Jump(target) => !self.range.contains(&target) && own.state.is_as_at_entry(),
            _ => false,
        };
        states_at(|flow| flow == Flow::Return).next().is_none()
            && calls.all(RegisterState::may_call)
            && ((has_calls && start != Start::InFrame) || reached.values().any(leaves))
    }
}

type Explored = BTreeMap<u64, Reached>;

/// The state in which execution goes from the first address to the second.
type Joins = BTreeMap<[u64; 2], RegisterState>;
