//! Which function of a stack gets a sample's own time. Every table of functions goes by this.
//!
//! In an interpreted program it is the innermost function of the application, since the interpreter
//! and the libraries below it work on its behalf. Code without a name passes its time to its nearest
//! named caller. In all other cases it is the function that was running.

use sgxprof_core::place::Place;

use super::libraries::is_runtime_image;

/// A frame of a live sample or of a recording.
pub(crate) trait StackFrame: Copy {
    fn is_application(self) -> bool;
    /// Whether it is code that no symbol covers, or generated code without a name.
    fn is_nameless(self) -> bool;
    fn is_marker(self) -> bool;
    fn place(self) -> Place;
    /// The name of its file, without a folder.
    fn image(&self) -> &str;
}

pub(crate) struct Blame<F> {
    pub owner: F,
    /// The code that was running, unless that is the owner itself.
    pub callee: Option<(F, CalleeFacts)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CalleeFacts {
    /// Whether the running code has no name. The callee may then be its caller in the same image.
    pub is_nameless: bool,
    /// Whether it belongs to the program that runs the application's functions.
    pub is_interpreter: bool,
}

/// `frames` go from the leaf to the root. An empty stack blames nobody.
pub(crate) fn blame<F: StackFrame>(
    mut frames: impl Iterator<Item = F> + Clone,
) -> Option<Blame<F>> {
    let leaf = frames.clone().next()?;
    let on_leaf = Some(Blame { owner: leaf, callee: None });
    if leaf.is_application() || leaf.place() == Place::Profiler {
        return on_leaf;
    }
    let is_nameless = leaf.place() != Place::Kernel && leaf.is_nameless();
    let named = is_nameless.then(|| named_caller(leaf, frames.clone())).flatten();
    let Some(owner) = frames.find(|frame| frame.is_application()) else {
        let callee = Some((leaf, CalleeFacts { is_nameless, is_interpreter: false }));
        return named.map(|owner| Blame { owner, callee }).or(on_leaf);
    };
    let is_native = |frame: &F| !frame.image().is_empty() && frame.image() != owner.image();
    let interpreter = frames.find(is_native);
    let is_interpreter = interpreter.iter().chain([&owner]).any(|it| it.image() == leaf.image());
    let entry = named.filter(|frame| frame.image() == leaf.image());
    let callee = Some((entry.unwrap_or(leaf), CalleeFacts { is_nameless, is_interpreter }));
    Some(Blame { owner, callee })
}

/// The search ends at a marker and at the enclave's boundary. A C library that has merely started a
/// stripped program is not to blame for it either.
fn named_caller<F: StackFrame>(leaf: F, frames: impl Iterator<Item = F> + Clone) -> Option<F> {
    let mut in_place = frames.clone().take_while(|frame| frame.place() == leaf.place()).enumerate();
    let (depth, caller) = in_place.find(|(_, frame)| !frame.is_nameless())?;
    let only_calls_back = is_runtime_image(caller.image(), caller.place())
        && frames.take(depth).any(|frame| !is_runtime_image(frame.image(), frame.place()));
    (!caller.is_marker() && !only_calls_back).then_some(caller)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::example::function;

    /// The owner and the callee of a stack that is given from the root on.
    fn blamed(stack: &str) -> String {
        let functions = Vec::from_iter(stack.split(' ').rev().map(function));
        let Blame { owner, callee } = blame(functions.iter()).unwrap();
        let callee = callee.map(|(callee, facts)| {
            format!(
                " < {}{}",
                callee.name,
                if facts.is_interpreter { " (interpreter)" } else { "" }
            )
        });
        format!("{}{}", owner.name, callee.unwrap_or_default())
    }

    #[test]
    fn the_innermost_function_of_the_application_gets_all_below_it() {
        for (below, expected) in [
            ("", "hot"),
            (" PyNumber_Add", "hot < PyNumber_Add (interpreter)"),
            (" call deflate@libz.so libz.so+0x10@libz.so", "hot < deflate"),
            (" call libz.so+0x10@libz.so", "hot < libz.so+0x10"),
            (" e:write k:vfs_write", "hot < vfs_write"),
            (" write [ocall]", "hot < [ocall]"),
            (" sort eval key@a.py:9", "key"),
        ] {
            assert_eq!(blamed(&format!("eval main@a.py:1 hot@a.py:5{below}")), expected);
        }
    }

    #[test]
    fn code_without_a_name_is_blamed_on_the_nearest_named_caller_that_tells_something() {
        for (stack, expected) in [
            ("main pack z.so+0x10@z.so z.so+0x20@z.so", "pack < z.so+0x20"),
            ("main [unknown]@z.so", "main < [unknown]"),
            ("main run [jit] [jit]", "run < [jit]"),
            ("app+0x1 malloc@libc.so.6 libc.so.6+0x2@libc.so.6", "malloc < libc.so.6+0x2"),
            ("start@libc.so.6 app+0x1 app+0x2", "app+0x2"),
            ("start@libc.so.6 app+0x1 libc.so.6+0x2@libc.so.6", "libc.so.6+0x2"),
            ("main ecall e:enclave.so+0x1", "enclave.so+0x1"),
            ("main [cut] app+0x1", "app+0x1"),
            ("main k:read k:[unknown]@[kernel]", "[unknown]"),
        ] {
            assert_eq!(blamed(stack), expected, "{stack}");
        }
    }
}
