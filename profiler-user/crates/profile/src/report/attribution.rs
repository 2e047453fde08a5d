//! Picks the function of a stack that its program's author would look at.

use std::collections::HashMap;

use itertools::Itertools;
use sgxprof_core::place::Place;

use super::library_code::library_functions;
use crate::aggregate::{CodeOrigin, StackFrame, source_words};
use crate::model::{Cell, FrameId, Function, SourceLine, StackId, Stacks};

/// Below this share, the heaviest function is one among many and no place to start.
const NOTABLE_SHARE: f64 = 0.1;

pub struct Attribution<'a> {
    stacks: &'a Stacks,
    is_library: Vec<bool>,
    /// Only the functions of an interpreted application have one.
    origins: Vec<Option<CodeOrigin>>,
}

/// The function with the most weight in some cells.
#[derive(Clone, Copy, Debug)]
pub struct TopCaller<'a> {
    pub function: &'a Function,
    /// Its share of those cells, from 0 to 1.
    pub share: f64,
    /// The line of an interpreted function that has the most of that weight.
    pub source: Option<&'a SourceLine>,
}

impl TopCaller<'_> {
    pub fn has_most(&self) -> bool {
        self.share > 0.5
    }

    /// Such as `parse`, or `save at store.py:12`.
    pub fn name(&self) -> String {
        let Some(SourceLine { file, line }) = self.source else {
            return self.function.name.to_string();
        };
        format!("{} at {}", self.function.identity.name, source_words(file, Some(*line)))
    }

    /// The end of a sentence about a figure, such as ", mostly in parse".
    pub fn words(&self) -> String {
        let name = self.name();
        match self.share {
            _ if self.has_most() => format!(", mostly in {name}"),
            share @ NOTABLE_SHARE.. => format!(", {:.0}% of it in {name}", share * 100.0),
            _ => String::new(),
        }
    }
}

impl<'a> Attribution<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        let origin = |Function { is_application, identity, .. }: &Function| {
            is_application.then(|| CodeOrigin::of(&identity.name, identity.file.as_deref()))
        };
        let origins = stacks.functions().iter().map(origin).collect();
        Self { stacks, is_library: library_functions(stacks), origins }
    }

    /// In an interpreted program, this is the innermost function of its own, or else of a package, or
    /// else of the standard library.
    fn caller(&self, stack: StackId, call: &str) -> Option<FrameId> {
        let interpreted = self.stacks.shown(stack).filter(|shown| shown.is_application());
        let by_origin = interpreted.min_by_key(|shown| self.origins[shown.frame.function.index()]);
        by_origin.map(|shown| shown.id).or_else(|| self.native_caller(stack, call))
    }

    /// The innermost function that is not library code, and in the enclave if the stack has one there. One
    /// without a name is the last resort. `call` is the name of the call, which its proxies have too.
    fn native_caller(&self, stack: StackId, call: &str) -> Option<FrameId> {
        let frames = self.stacks.shown(stack);
        let is_inside = frames.clone().any(|shown| shown.place() == Place::Enclave);
        let place = if is_inside { Place::Enclave } else { Place::Host };
        let mut own = frames.filter(|shown| {
            shown.place() == place
                && !self.is_library[shown.frame.function.index()]
                && &*shown.function.identity.name != call
        });
        own.clone().find(|shown| !shown.is_nameless()).or_else(|| own.next()).map(|shown| shown.id)
    }

    pub fn top_caller<'b>(
        &self,
        cells: impl Iterator<Item = &'b Cell>,
        call: &str,
    ) -> Option<TopCaller<'a>> {
        let (mut by_frame, mut total) = (HashMap::<_, f64>::new(), 0.0);
        for cell in cells {
            total += cell.weight.value as f64;
            if let Some(caller) = self.caller(cell.stack, call) {
                *by_frame.entry(caller).or_default() += cell.weight.value as f64;
            }
        }
        let stacks = self.stacks;
        let by_function = by_frame.iter().map(|(id, value)| (stacks[*id].function, *value));
        let (id, value) = heaviest(by_function.into_grouping_map().sum())?;
        by_frame.retain(|frame, _| stacks[*frame].function == id);
        let (function, line) = (&stacks[id], &stacks[heaviest(by_frame)?.0]);
        let source = line.source.as_ref().filter(|_| function.is_application);
        (total > 0.0).then(|| TopCaller { function, share: value / total, source })
    }
}

/// Of equal weights, the lowest key wins.
fn heaviest<K: Ord>(weights: HashMap<K, f64>) -> Option<(K, f64)> {
    weights.into_iter().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)))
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
        let TopCaller { function, share, .. } =
            Attribution::new(&profile.stacks).top_caller(cells, "save").unwrap();
        assert_eq!((&*function.name, share), ("log", 0.75));
    }

    #[test]
    fn the_programs_own_line_comes_before_its_libraries_and_a_name_before_an_offset() {
        let (socket, package) =
            ("send@/usr/lib/python3.11/socket.py:9", "get@/site-packages/web.py:4");
        for (stack, expected) in [
            (
                &["main@/a.py:2", "write@/a.py:7", package, socket, "sock_send"][..],
                "write at a.py:7",
            ),
            (&["<module>@/bin/web:1", package, socket, "sock_send"], "get at web.py:4"),
            (&[socket, "sock_send"], "send at socket.py:9"),
            (&["main", "flush", "z.so+0x10@z.so"], "flush"),
            (&["start@libc.so.6", "app+0x10", "app+0x20", "write@libc.so.6"], "app+0x20"),
        ] {
            let profile = Profile::example(Event::Ocall, &[(stack, 1)]);
            let cells = profile.events[&Event::Ocall].cells.iter();
            let top = Attribution::new(&profile.stacks).top_caller(cells, "write");
            assert_eq!(top.unwrap().name(), expected);
        }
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
