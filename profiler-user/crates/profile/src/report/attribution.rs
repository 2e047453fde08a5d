//! Picks the function of a stack that its program's author would look at.

use std::collections::HashMap;

use itertools::Itertools;
use sgxprof_core::place::Place;

use super::library_code::library_functions;
use crate::model::{Cell, Function, FunctionId, StackId, Stacks};

/// Below this share, the heaviest function is one among many and no place to start.
const NOTABLE_SHARE: f64 = 0.1;

pub struct Attribution<'a> {
    stacks: &'a Stacks,
    is_library: Vec<bool>,
}

/// The function with the most weight in some cells.
#[derive(Clone, Copy, Debug)]
pub struct TopCaller<'a> {
    pub function: &'a Function,
    /// Its share of those cells, from 0 to 1.
    pub share: f64,
}

impl TopCaller<'_> {
    pub fn has_most(&self) -> bool {
        self.share > 0.5
    }

    /// The end of a sentence about a figure, such as ", mostly in parse".
    pub fn words(&self) -> String {
        let name = &self.function.name;
        match self.share {
            _ if self.has_most() => format!(", mostly in {name}"),
            share @ NOTABLE_SHARE.. => format!(", {:.0}% of it in {name}", share * 100.0),
            _ => String::new(),
        }
    }
}

impl<'a> Attribution<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        Self { stacks, is_library: library_functions(stacks) }
    }

    /// The innermost function that is not library code, and in the enclave if the stack has one there. `call`
    /// is the name of the call, which its proxies have too.
    fn caller(&self, stack: StackId, call: &str) -> Option<FunctionId> {
        let stacks = self.stacks;
        let is_inside = stacks.calls(stack).any(|id| stacks[id].place == Place::Enclave);
        let place = if is_inside { Place::Enclave } else { Place::Host };
        stacks.calls(stack).find(|id| {
            let function = &stacks[*id];
            function.place == place
                && !self.is_library[id.index()]
                && &*function.identity.name != call
        })
    }

    pub fn top_caller<'b>(
        &self,
        cells: impl Iterator<Item = &'b Cell>,
        call: &str,
    ) -> Option<TopCaller<'a>> {
        let (mut by_function, mut total) = (HashMap::<_, f64>::new(), 0.0);
        for cell in cells {
            total += cell.weight.value as f64;
            if let Some(function) = self.caller(cell.stack, call) {
                *by_function.entry(function).or_default() += cell.weight.value as f64;
            }
        }
        let (function, value) =
            by_function.into_iter().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)))?;
        (total > 0.0).then(|| TopCaller { function: &self.stacks[function], share: value / total })
    }
}

/// The cells by the name of their leaf, which for an event is `[TITLE]`.
pub fn by_leaf<'a>(stacks: &'a Stacks, cells: &'a [Cell]) -> HashMap<&'a str, Vec<&'a Cell>> {
    cells.iter().filter_map(|cell| Some((&*stacks.leaf(cell.stack)?.name, cell))).into_group_map()
}

#[cfg(test)]
mod tests {
    use sgxprof_core::event::Event;

    use super::*;
    use crate::model::Profile;

    #[test]
    fn a_call_is_charged_to_its_caller_and_not_to_its_proxy_or_handler() {
        let through =
            |caller| ["main", "e:serve", caller, "e:save", "e:sgx_ocall", "save", "[ocall save]"];
        let profile =
            Profile::example(Event::Ocall, &[(&through("e:log"), 3), (&through("e:flush"), 1)]);
        let cells = profile.events[&Event::Ocall].cells.iter();
        let TopCaller { function, share } =
            Attribution::new(&profile.stacks).top_caller(cells, "save").unwrap();
        assert_eq!((&*function.name, share), ("log", 0.75));
    }

    #[test]
    fn only_more_than_half_is_mostly() {
        for (samples, expected) in
            [(51, ", mostly in memory_allocate"), (50, ", 50% of it in memory_allocate"), (2, "")]
        {
            let stacks: [(&[&str], _); 2] = [
                (&["e:event_base_loop", "e:memory_allocate", "e:memset"], samples),
                (&["e:memcpy"], 100 - samples),
            ];
            let profile = Profile::example(Event::Epc, &stacks);
            let cells = profile.events[&Event::Epc].cells.iter();
            assert_eq!(
                Attribution::new(&profile.stacks).top_caller(cells, "").unwrap().words(),
                expected
            );
        }
    }
}
