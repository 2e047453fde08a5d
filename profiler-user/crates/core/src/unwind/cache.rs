//! The rules of the addresses that walks have met recently, so that each is compiled once.

use super::CutReason;
use super::eh_frame::CfiContext;
use super::return_address::ReturnKind;
use super::rule::Rule;
use super::rules::{MappedRules, Rules, RulesId};
use super::simple_rule::SimpleRule;
use crate::addr::{Addr, ElfAddr};
use crate::hash::slot_of;
use crate::memory::Memory;

const SETS: usize = 512;

#[derive(Clone, Copy, Default)]
pub struct CachedRule {
    key: Option<(RulesId, ElfAddr)>,
    pub simple: Option<SimpleRule>,
    pub rule: Option<Result<Rule, CutReason>>,
    /// The bytes that a call of the vDSO from here has pushed without a rule for them, once that is
    /// known.
    pub undeclared: Option<u8>,
    /// What the next address has proved to be. An image's code does not change.
    next: Option<ReturnKind>,
    /// The address is a function's last byte, and nobody has seen a call end there. `simple` stays
    /// empty until then.
    is_open_end: bool,
}

impl CachedRule {
    #[cold]
    fn compile(address: ElfAddr, rules: &Rules, cfi: &mut CfiContext) -> Self {
        if cfi.is_over_budget() {
            return Self { rule: Some(Err(CutReason::BadRules)), ..Self::default() };
        }
        let rule = rules.rule_at(address, cfi);
        let is_open_end =
            rules.function_at(address).is_some_and(|function| function.end == address.plus(1));
        let simple = simplified(rule).filter(|_| !is_open_end);
        Self { key: Some((rules.id, address)), simple, rule, is_open_end, ..Self::default() }
    }

    /// At a function's end, the next address may as well be a pointer to whatever follows. As a
    /// return address it would take the name of a function that never ran.
    pub fn is_open_end(&self) -> bool {
        self.is_open_end
    }

    /// `next` is the address that follows this one.
    pub fn return_kind(&mut self, next: Addr, code: &impl Memory) -> Option<ReturnKind> {
        self.next = self.next.or_else(|| ReturnKind::of(next, code));
        if self.is_open_end && self.next == Some(ReturnKind::AfterCall) {
            self.is_open_end = false;
            self.simple = simplified(self.rule);
        }
        self.next
    }
}

fn simplified(rule: Option<Result<Rule, CutReason>>) -> Option<SimpleRule> {
    SimpleRule::of(&rule?.ok()?)
}

pub struct RuleCache {
    cfi: CfiContext,
    /// Each set has two entries, and says which was used last. With only one, two frames of a hot
    /// stack could keep evicting each other.
    sets: Box<[([CachedRule; 2], bool); SETS]>,
}

impl Default for RuleCache {
    fn default() -> Self {
        let sets = vec![Default::default(); SETS].try_into().ok().expect("it has that length");
        Self { cfi: CfiContext::default(), sets }
    }
}

impl RuleCache {
    /// One walk may compile only so many rules. The next walk finds those in the cache, and gets
    /// further.
    #[inline]
    pub fn begin_walk(&mut self) {
        self.cfi.bytes_run = 0;
    }

    #[inline(always)]
    pub fn at(&mut self, at: Addr, image: &MappedRules) -> &mut CachedRule {
        // Processes that have one image at different addresses share its entries.
        let address = image.bias.remove(at);
        let (ways, latest) = &mut self.sets[slot_of::<SETS>(address.0 ^ image.rules.id.0 << 24)];
        let key = Some((image.rules.id, address));
        if ways[usize::from(*latest)].key != key {
            *latest = !*latest;
            let way = &mut ways[usize::from(*latest)];
            if way.key != key {
                *way = CachedRule::compile(address, &image.rules, &mut self.cfi);
            }
        }
        &mut ways[usize::from(*latest)]
    }
}
