//! The rules of the addresses that walks have met of late, so that each is compiled once.

use super::Cut;
use super::eh_frame::Interpreter;
use super::quick::Quick;
use super::rule::Rule;
use super::rules::{MappedRules, RulesId};
use crate::addr::{Addr, ElfAddr};

const SETS: usize = 512;

#[derive(Clone, Copy, Default)]
pub struct Cached {
    key: Option<(RulesId, ElfAddr)>,
    pub quick: Option<Quick>,
    pub rule: Option<Result<Rule, Cut>>,
    /// The bytes that a call of the vDSO from here has pushed unstated, once that is known.
    pub undeclared: Option<u8>,
    /// It is a function's last byte, and nobody has seen a call end there. `quick` waits for that.
    is_open_end: bool,
}

impl Cached {
    /// Whether the next address can be a return address. At a function's end it may as well be a
    /// pointer to whatever follows, and would then take the name of a function that never ran.
    pub fn may_precede_return(&mut self, is_call: impl FnOnce() -> bool) -> bool {
        if self.is_open_end && is_call() {
            self.is_open_end = false;
            self.quick = quick(self.rule);
        }
        !self.is_open_end
    }
}

fn quick(rule: Option<Result<Rule, Cut>>) -> Option<Quick> {
    Quick::of(&rule?.ok()?)
}

pub struct RuleCache {
    interpreter: Interpreter,
    /// Each with the way that was used last. With one way, two frames of a hot stack could take turns.
    sets: Box<[([Cached; 2], bool)]>,
}

impl Default for RuleCache {
    fn default() -> Self {
        Self { interpreter: Interpreter::default(), sets: vec![Default::default(); SETS].into() }
    }
}

impl RuleCache {
    /// One walk gets to compile only so much. The next finds that done, and gets further.
    #[inline]
    pub fn begin_walk(&mut self) {
        self.interpreter.bytes_run = 0;
    }

    #[inline]
    pub fn at(&mut self, at: Addr, image: &MappedRules) -> &mut Cached {
        // Processes that have one image at different addresses share its entries.
        let address = image.bias.remove(at);
        let hash = (address.0 ^ image.rules.id.0 << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let (ways, latest) = &mut self.sets[hash as usize % SETS];
        let key = Some((image.rules.id, address));
        if ways[usize::from(*latest)].key != key {
            *latest = !*latest;
            let way = &mut ways[usize::from(*latest)];
            if way.key != key && self.interpreter.is_spent() {
                *way = Cached { rule: Some(Err(Cut::BadRules)), ..Cached::default() };
            } else if way.key != key {
                let rule = image.rules.rule_at(address, &mut self.interpreter);
                let is_open_end =
                    image.rules.function_at(address).is_some_and(|it| it.end == address.plus(1));
                let quick = quick(rule).filter(|_| !is_open_end);
                *way = Cached { key, quick, rule, undeclared: None, is_open_end };
            }
        }
        &mut ways[usize::from(*latest)]
    }
}
