//! Rules worked out from machine code, for assembly that has a symbol but neither `.eh_frame` nor a
//! frame pointer. Numerical libraries spend most of their time in such code.
//!
//! Every path from the function's first instruction is followed, to see which registers point into
//! its frame and where it keeps its caller's. What two paths disagree on is unknown. A symbol need
//! not be where calls arrive, so its code must return, and only ever by the word that it found at
//! rsp.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind,
};

use super::frame::Register;
use super::rule::{Cfa, Recovery, Rule};
use crate::addr::find_in_ranges;

pub const MAX_FUNCTION_BYTES: u64 = 256 << 10;
const MAX_STEPS: usize = 1 << 19;
const MAX_ROWS: usize = 128;

/// Where the return address lies, from the CFA.
const RETURN_SLOT: i32 = -8;

/// One function's rules, by offsets into it.
#[derive(Debug, Default)]
pub struct DerivedRules(Box<[(Range<u64>, Rule)]>);

impl DerivedRules {
    /// It has no rules unless all of `code` is understood.
    pub fn from_code(code: &[u8]) -> Self {
        let mut rows: Vec<(Range<u64>, Rule)> = Vec::new();
        for (start, (end, state)) in follow(code).unwrap_or_default() {
            let Some(rule) = state.rule() else { continue };
            match rows.last_mut() {
                Some((range, last)) if range.end == start && *last == rule => range.end = end,
                _ => rows.push((start..end, rule)),
            }
        }
        Self(if rows.len() <= MAX_ROWS { rows.into() } else { Box::default() })
    }

    pub fn rule_at(&self, offset: u64) -> Option<Rule> {
        find_in_ranges(&self.0, offset, |(range, _)| range.clone()).map(|(_, rule)| *rule)
    }
}

/// Follows every path through `code`. For the start of each instruction that can be reached, it
/// gives the end and the state before it.
fn follow(code: &[u8]) -> Option<BTreeMap<u64, (u64, RegisterState)>> {
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let mut effects = InstructionInfoFactory::new();
    let mut reached = BTreeMap::from([(0, (0, RegisterState::at_entry()))]);
    let (mut pending, mut returns) = (BTreeSet::from([0]), false);
    for _ in 0..MAX_STEPS {
        let Some(at) = pending.pop_first() else { return returns.then_some(reached) };
        decoder.set_position(at as usize).ok()?;
        decoder.set_ip(at);
        let instruction = Some(decoder.decode()).filter(|decoded| !decoded.is_invalid())?;
        let (end, before) = reached.get_mut(&at)?;
        *end = instruction.next_ip();
        let (next, target) = (Some(*end), Some(instruction.near_branch_target()));
        let successors = match instruction.flow_control() {
            FlowControl::Return
                if before.get(Register::RSP) != RegisterValue::InFrame(RETURN_SLOT) =>
            {
                return None;
            }
            FlowControl::Return => {
                returns = true;
                continue;
            }
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => [next, None],
            FlowControl::ConditionalBranch => [next, target],
            FlowControl::UnconditionalBranch => [None, target],
            _ => continue,
        };
        let after = before.after(&instruction, &mut effects);
        for next in successors.into_iter().flatten().filter(|next| *next < code.len() as u64) {
            let (end, old) = reached.entry(next).or_insert((0, after));
            let agreed = old.agreed_with(&after);
            if *end == 0 || agreed != *old {
                *old = agreed;
                pending.insert(next);
            }
        }
    }
    None
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RegisterValue {
    Unknown,
    /// What the caller had in this register.
    Callers,
    /// The address at this offset from the CFA.
    InFrame(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RegisterState {
    values: [RegisterValue; Register::COUNT],
    /// The offset from the CFA at which the caller's value is saved.
    saved: [Option<i32>; Register::COUNT],
}

impl RegisterState {
    fn at_entry() -> Self {
        let mut state = Self { values: [RegisterValue::Unknown; _], saved: [None; _] };
        for register in Register::callee_saved() {
            state.values[register.index()] = RegisterValue::Callers;
        }
        state.values[Register::RSP.index()] = RegisterValue::InFrame(RETURN_SLOT);
        state
    }

    fn get(&self, register: Register) -> RegisterValue {
        self.values[register.index()]
    }

    /// The offset from the CFA of the address `bytes` above the one in `base`.
    fn offset(&self, base: Register, bytes: i64) -> Option<i32> {
        let RegisterValue::InFrame(offset) = self.get(base) else { return None };
        bytes.checked_add(offset.into())?.try_into().ok()
    }

    fn agreed_with(mut self, other: &Self) -> Self {
        for index in 0..Register::COUNT {
            if self.values[index] != other.values[index] {
                self.values[index] = RegisterValue::Unknown;
            }
            self.saved[index].take_if(|slot| Some(*slot) != other.saved[index]);
        }
        self
    }

    fn after(&self, instruction: &Instruction, effects: &mut InstructionInfoFactory) -> Self {
        let mut after = *self;
        if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            for register in Register::all() {
                if register != Register::RSP && !Register::callee_saved().contains(&register) {
                    after.point(register, None);
                }
            }
            return after;
        }
        for used in effects.info(instruction).used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
                && let Some(register) = Register::from_decoded(used.register().full_register())
            {
                after.point(register, None);
            }
        }

        let [first, second] = [0, 1].map(|n| {
            Register::from_decoded(instruction.op_register(n))
                .filter(|_| instruction.op_kind(n) == OpKind::Register)
        });
        let is_plain = instruction.memory_index() == iced_x86::Register::None
            && !instruction.has_segment_prefix();
        let operand = Register::from_decoded(instruction.memory_base())
            .filter(|_| is_plain)
            .and_then(|base| self.offset(base, instruction.memory_displacement64() as i64));
        let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
        let sp = |bytes: i32| self.offset(Register::RSP, bytes.into());
        match (instruction.mnemonic(), first, second) {
            (Mnemonic::Push | Mnemonic::Pushfq, ..) => {
                let slot = sp(instruction.stack_pointer_increment());
                after.point(Register::RSP, slot);
                if let Some(register) = first {
                    after.store(register, slot);
                }
            }
            (Mnemonic::Pop | Mnemonic::Popfq, ..) => {
                after.point(Register::RSP, sp(instruction.stack_pointer_increment()));
                if let Some(register) = first {
                    after.load(register, sp(0));
                }
            }
            (Mnemonic::Mov, Some(to), Some(from)) => after.point(to, self.offset(from, 0)),
            (Mnemonic::Mov, None, Some(from)) => after.store(from, operand),
            (Mnemonic::Mov, Some(to), None) if instruction.code() == Code::Mov_r64_rm64 => {
                after.load(to, operand);
            }
            (Mnemonic::Lea, Some(to), _) => after.point(to, operand),
            (Mnemonic::Add, Some(to), _) => {
                after.point(to, immediate.and_then(|bytes| self.offset(to, bytes)));
            }
            (Mnemonic::Sub, Some(to), _) => {
                after.point(to, immediate.and_then(|bytes| self.offset(to, -bytes)));
            }
            // This is speculative load hardening, as in Open Enclave's allocator. The mask is zero
            // on every path that really runs.
            (Mnemonic::Or, Some(Register::RSP), Some(_)) => after.point(Register::RSP, sp(0)),
            _ => {}
        }
        after
    }

    fn point(&mut self, register: Register, offset: Option<i32>) {
        self.values[register.index()] =
            offset.map_or(RegisterValue::Unknown, RegisterValue::InFrame);
    }

    fn store(&mut self, register: Register, slot: Option<i32>) {
        for saved in &mut self.saved {
            saved.take_if(|offset| Some(*offset) == slot);
        }
        if self.get(register) == RegisterValue::Callers {
            self.saved[register.index()] = self.saved[register.index()].or(slot);
        }
    }

    fn load(&mut self, register: Register, slot: Option<i32>) {
        let restores =
            self.saved[register.index()].take_if(|offset| Some(*offset) == slot).is_some();
        self.values[register.index()] =
            if restores { RegisterValue::Callers } else { RegisterValue::Unknown };
    }

    fn rule(&self) -> Option<Rule> {
        if self.offset(Register::RSP, 0).is_some_and(|sp| sp > RETURN_SLOT) {
            return None;
        }
        // Any other register would be lost in a call.
        let mut bases = [Register::RSP].into_iter().chain(Register::callee_saved());
        let cfa =
            bases.find_map(|base| Some(Cfa::Offset(base, self.offset(base, 0)?.checked_neg()?)))?;
        let mut registers = [Recovery::Undefined; Register::COUNT];
        registers[Register::RSP.index()] = Recovery::Same;
        for register in Register::callee_saved() {
            registers[register.index()] = match (self.get(register), self.saved[register.index()]) {
                (RegisterValue::Callers, _) => Recovery::Same,
                (_, slot) => slot.map_or(Recovery::Undefined, Recovery::SavedAtOffset),
            };
        }
        let return_address = Recovery::SavedAtOffset(RETURN_SLOT);
        Some(Rule { cfa, return_address, registers, is_signal_frame: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RET: &[u8] = &[0xc3];
    const PUSH_RBX: &[u8] = &[0x53];
    const POP_RBX: &[u8] = &[0x5b];
    const CLEAR_EBX: &[u8] = &[0x31, 0xdb];
    const SKIP_ONE_BYTE_IF_ZERO: &[u8] = &[0x74, 0x01];

    /// Before each instruction: the CFA, and where the caller's rbx is.
    fn rules(instructions: &[&[u8]]) -> Vec<Option<(Cfa, Recovery)>> {
        let derived = DerivedRules::from_code(&instructions.concat());
        let start = |index| instructions[..index].concat().len() as u64;
        let rules = (0..instructions.len()).map(|index| derived.rule_at(start(index)));
        rules
            .map(|rule| rule.map(|rule| (rule.cfa, rule.registers[Register::RBX.index()])))
            .collect()
    }

    fn by(base: Register, size: i32, rbx: Recovery) -> Option<(Cfa, Recovery)> {
        Some((Cfa::Offset(base, size), rbx))
    }

    #[test]
    fn a_kernel_that_realigns_its_stack_is_followed_through_rbx() {
        let (in_place, saved) = (Recovery::Same, Recovery::SavedAtOffset(-104));
        let (rsp, rbx) = (Register::RSP, Register::RBX);
        let listing: [(&[u8], _); 10] = [
            (&[0x48, 0x83, 0xec, 0x60], by(rsp, 8, in_place)), // sub rsp, 96
            (&[0x48, 0x89, 0x1c, 0x24], by(rsp, 104, in_place)), // mov [rsp], rbx
            (&[0x48, 0x89, 0xe3], by(rsp, 104, in_place)),     // mov rbx, rsp
            (&[0x48, 0x83, 0xe4, 0xc0], by(rsp, 104, saved)),  // and rsp, -64
            (&[0xc4, 0xe2, 0xf5, 0xb8, 0xc2], by(rbx, 104, saved)), // vfmadd231pd
            (&[0x75, 0xf9], by(rbx, 104, saved)),              // jne, back to that
            (&[0x48, 0x89, 0xdc], by(rbx, 104, saved)),        // mov rsp, rbx
            (&[0x48, 0x8b, 0x1c, 0x24], by(rsp, 104, saved)),  // mov rbx, [rsp]
            (&[0x48, 0x83, 0xc4, 0x60], by(rsp, 104, in_place)), // add rsp, 96
            (RET, by(rsp, 8, in_place)),
        ];
        assert_eq!(rules(&listing.map(|line| line.0)), listing.map(|line| line.1));
    }

    #[test]
    fn a_register_is_found_only_if_it_was_saved() {
        let pushed = by(Register::RSP, 16, Recovery::SavedAtOffset(-16));
        assert_eq!(rules(&[PUSH_RBX, CLEAR_EBX, POP_RBX, RET])[2], pushed);
        assert_eq!(rules(&[CLEAR_EBX, RET])[1], by(Register::RSP, 8, Recovery::Undefined));
    }

    #[test]
    fn hardening_against_speculation_leaves_the_stack_where_it_is() {
        let (or_rsp_rsi, or_rsp_8): (&[u8], &[u8]) = (&[0x48, 0x09, 0xf4], &[0x48, 0x83, 0xcc, 8]);
        let pushed = by(Register::RSP, 16, Recovery::Same);
        assert_eq!(rules(&[PUSH_RBX, or_rsp_rsi, POP_RBX, RET])[2], pushed);
        assert_eq!(rules(&[PUSH_RBX, or_rsp_8, POP_RBX, RET]), [None; 4]);
    }

    #[test]
    fn code_that_does_not_behave_like_a_function_gets_no_rules() {
        let label_inside_a_frame = [CLEAR_EBX, POP_RBX, RET];
        let never_returns = [PUSH_RBX, &[0xff, 0xe0], RET];
        let paths_disagree = [SKIP_ONE_BYTE_IF_ZERO, PUSH_RBX, RET];
        let switches_stacks = [CLEAR_EBX, &[0x48, 0x89, 0xfc], RET];
        for code in [label_inside_a_frame, never_returns, paths_disagree, switches_stacks] {
            assert_eq!(rules(&code), [None; 3], "{code:x?}");
        }
    }

    #[test]
    fn any_bytes_give_ordered_rules_within_the_code() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut with_rules = 0;
        for _ in 0..3000 {
            let mut code: Vec<_> = (0..random.usize(..24)).map(|_| random.u8(..)).collect();
            code.extend([0xc3; 16]);
            let DerivedRules(rows) = DerivedRules::from_code(&code);
            assert!(rows.is_sorted_by_key(|(range, _)| range.start), "{code:x?}");
            assert!(rows.iter().all(|(range, _)| range.end <= code.len() as u64), "{code:x?}");
            with_rules += usize::from(!rows.is_empty());
        }
        assert!(with_rules > 100, "{with_rules}");
    }
}
