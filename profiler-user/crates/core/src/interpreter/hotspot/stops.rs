//! Finds the scope that speaks for an instruction of a compiled method.
//!
//! Unless the JVM runs with `-XX:+DebugNonSafepoints`, only its *stops* have scopes: the calls and
//! the safepoint polls. An instruction goes with the next one that it leads to. A *guard* counts
//! too, which is a check of a pointer, a bound or a type that branches to a call if it fails.
//!
//! A counted loop may have no stop at all, and the next one may belong to any other method. Then
//! only what the stops before and after the loop have in common is certain.

use std::collections::{HashSet, VecDeque};

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};

/// How many instructions one search looks at.
const MAX_SEARCHED: usize = 2048;
/// How many of the nearest polls are tried as that of the loop around an instruction.
const MAX_POLLS: usize = 4;
/// A failed guard saves the live registers before its call.
const MAX_TRAP_INSTRUCTIONS: usize = 48;

/// A distance from the start of a method's code.
pub type CodeOffset = u32;

/// Where a scope begins in a method's table of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScopeOffset(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Scope(ScopeOffset),
    Between([ScopeOffset; 2]),
}

pub struct Stops {
    pub code: Vec<u8>,
    /// They are sorted. A call is listed by its end, and a poll by its start.
    pub scopes: Vec<(CodeOffset, ScopeOffset)>,
}

impl Stops {
    pub fn evidence_at(&self, at: CodeOffset) -> Option<Evidence> {
        if let Some(scope) = self.scope_at(at) {
            return Some(Evidence::Scope(scope));
        }
        let ends_search = |it: &Instruction| is_return(it) || self.scope_of(it).is_some();
        let next = self.ahead(vec![at]).find(ends_search)?;
        let leads_here = |from| self.ahead(from).any(|it| it.ip32() == at);
        let closes_loop =
            |stop: &Instruction| !is_return(stop) && leads_here(vec![stop.next_ip32()]);
        // At the end of a loop, what follows the loop can be nearer than the loop's own poll.
        let polls = self
            .ahead(vec![at])
            .filter(|it| self.scope_of(it).is_some() && self.is_poll(it.next_ip32()));
        let next =
            std::iter::once(next).chain(polls.take(MAX_POLLS)).find(closes_loop).unwrap_or(next);
        let after = self.scope_of(&next)?;
        let is_in_loop = leads_here(self.successors(&self.decode(at)?));
        // A poll that leads back here is that of a loop around this one.
        let is_part_of_loop = self.guard_scope(&next).is_some() || self.is_poll(next.next_ip32());
        if !is_in_loop || is_part_of_loop && closes_loop(&next) {
            return Some(Evidence::Scope(after));
        }
        Some(Evidence::Between([self.scope_before(at)?, after]))
    }

    fn scope_at(&self, at: CodeOffset) -> Option<ScopeOffset> {
        let found = self.scopes.binary_search_by_key(&at, |(at, _)| *at);
        found.ok().map(|index| self.scopes[index].1)
    }

    fn scope_of(&self, instruction: &Instruction) -> Option<ScopeOffset> {
        let own = self.scope_at(instruction.next_ip32()).filter(|_| goes_on(instruction));
        own.or_else(|| self.guard_scope(instruction))
    }

    /// The call of a failed guard takes the reason as a negative number in esi.
    fn guard_scope(&self, branch: &Instruction) -> Option<ScopeOffset> {
        (branch.flow_control() == FlowControl::ConditionalBranch).then_some(())?;
        let mut has_reason = false;
        for instruction in self.in_a_row(target(branch)?).take(MAX_TRAP_INSTRUCTIONS) {
            has_reason |= instruction.code() == Code::Mov_r32_imm32
                && instruction.op0_register() == Register::ESI
                && instruction.immediate32().cast_signed() < 0;
            match instruction.flow_control() {
                FlowControl::Next => {}
                FlowControl::Call if has_reason => return self.scope_at(instruction.next_ip32()),
                _ => break,
            }
        }
        None
    }

    fn is_poll(&self, at: CodeOffset) -> bool {
        let reads =
            |it: Instruction| it.mnemonic() == Mnemonic::Test && it.op0_kind() == OpKind::Memory;
        self.decode(at).is_some_and(reads)
    }

    /// The last stop or guard below `at`.
    fn scope_before(&self, at: CodeOffset) -> Option<ScopeOffset> {
        let stop = self.scopes[..self.scopes.partition_point(|(stop, _)| *stop <= at)].last();
        let between = self.in_a_row(stop.map_or(0, |stop| stop.0)).take(16 * MAX_SEARCHED);
        let guards = between.take_while(|it| it.ip32() < at).filter_map(|it| self.guard_scope(&it));
        guards.last().or(stop.map(|stop| stop.1))
    }

    /// The instructions that can run from `starts` on before any stop, the nearest first.
    fn ahead(&self, starts: Vec<CodeOffset>) -> impl Iterator<Item = Instruction> {
        let (mut pending, mut seen) = (VecDeque::from(starts), HashSet::new());
        let next = move || loop {
            let at = pending.pop_front()?;
            if let Some(instruction) = self.decode(at).filter(|_| seen.insert(at)) {
                pending.extend(self.successors(&instruction));
                return Some(instruction);
            }
        };
        std::iter::from_fn(next).take(MAX_SEARCHED)
    }

    fn successors(&self, instruction: &Instruction) -> Vec<CodeOffset> {
        let next = Some(instruction.next_ip32()).filter(|_| goes_on(instruction));
        if next.is_some_and(|next| self.scope_at(next).is_some()) {
            return Vec::new();
        }
        let is_call = instruction.flow_control() == FlowControl::Call;
        next.into_iter().chain(target(instruction).filter(|_| !is_call)).collect()
    }

    fn decode(&self, at: CodeOffset) -> Option<Instruction> {
        self.in_a_row(at).next()
    }

    fn in_a_row(&self, from: CodeOffset) -> impl Iterator<Item = Instruction> {
        let code = self.code.get(from as usize..).unwrap_or_default();
        let decoder = Decoder::with_ip(64, code, from.into(), DecoderOptions::NONE);
        decoder.into_iter().take_while(|instruction| !instruction.is_invalid())
    }
}

fn is_return(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Return
}

/// Whether the next instruction can run after this one.
fn goes_on(instruction: &Instruction) -> bool {
    use FlowControl::{Call, ConditionalBranch, IndirectCall, Next};
    matches!(instruction.flow_control(), Next | ConditionalBranch | Call | IndirectCall)
        && instruction.mnemonic() != Mnemonic::Hlt
}

fn target(branch: &Instruction) -> Option<CodeOffset> {
    (branch.op0_kind() == OpKind::NearBranch64).then_some(())?;
    branch.near_branch_target().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &str = "e800100000";
    /// `inc eax`, and a branch back to it.
    const LOOP: &str = "ffc0 75fc";

    /// A number in brackets is the scope of a stop there, and the bar is the sampled instruction.
    fn evidence(listing: &str) -> Option<Evidence> {
        let (mut stops, mut sampled) = (Stops { code: Vec::new(), scopes: Vec::new() }, 0);
        for word in listing.split(' ') {
            let at = stops.code.len() as u32;
            match word.strip_prefix('[').and_then(|word| word.strip_suffix(']')) {
                Some(scope) => stops.scopes.push((at, ScopeOffset(scope.parse().unwrap()))),
                None if word == "|" => sampled = at,
                None => stops.code.extend(hex::decode(word).unwrap()),
            }
        }
        stops.evidence_at(sampled)
    }

    fn scope(number: u32) -> Option<Evidence> {
        Some(Evidence::Scope(ScopeOffset(number)))
    }

    #[test]
    fn straight_code_goes_with_the_next_call_or_guard_that_it_leads_to() {
        assert_eq!(evidence(&format!("{CALL} [1] 90 | 90 {CALL} [2] c3")), scope(2));
        assert_eq!(evidence(&format!("| eb05 {CALL} [1] {CALL} [2]")), scope(2));
        assert_eq!(evidence(&format!("| 7406 {CALL} [1] c3 bef6ffffff {CALL} [2]")), scope(2));
        assert_eq!(evidence(&format!("| 90 c3 bef6ffffff {CALL} [1]")), None);
    }

    #[test]
    fn a_loop_without_a_stop_does_not_go_with_the_call_after_it() {
        let between = Some(Evidence::Between([1, 2].map(ScopeOffset)));
        assert_eq!(evidence(&format!("{CALL} [1] 90 | {LOOP} {CALL} [2] c3")), between);
        assert_eq!(evidence(&format!("| {LOOP} {CALL} [2] c3")), None);
        // The poll belongs to the next loop.
        assert_eq!(evidence(&format!("| {LOOP} 90 [2] 418502 75fa c3")), None);
    }

    #[test]
    fn a_loop_goes_with_its_own_guard_or_the_poll_of_the_loop_around_it() {
        assert_eq!(evidence(&format!("| {LOOP} 90 [2] 418502 75f6 c3")), scope(2));
        assert_eq!(evidence(&format!("| ffc0 7403 75fa c3 bef6ffffff {CALL} [3]")), scope(3));
    }

    #[test]
    fn the_end_of_a_loop_goes_with_its_poll_and_not_with_what_follows() {
        let body = "90 90 90 90 [2] 418502 | 75f7";
        assert_eq!(evidence(&format!("{body} c3")), scope(2));
        assert_eq!(evidence(&format!("{body} {CALL} [3] c3")), scope(2));
    }

    #[test]
    fn any_code_gives_a_listed_scope_or_none() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let code = Vec::from_iter((0..200).map(|_| random.u8(..)));
            let scopes = (0..8).map(|n| (25 * n + random.u32(..25), ScopeOffset(7))).collect();
            let found = Stops { code, scopes }.evidence_at(random.u32(..220));
            assert!(
                [None, scope(7), Some(Evidence::Between([ScopeOffset(7); 2]))].contains(&found)
            );
        }
    }
}
