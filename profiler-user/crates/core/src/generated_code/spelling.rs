//! What the name of a piece of code tells.

use std::num::NonZeroU32;

use crate::interpreted::{InterpretedFunction, Language};

const MAX_NAME_BYTES: usize = 1024;

/// How V8 begins the names of the program's functions.
const V8_FUNCTIONS: [&str; 6] =
    ["JS:", "Eval:", "Script:", "Function:", "LazyCompile:", "InterpretedFunction:"];

/// How V8, HotSpot, Wasmtime, .NET and CPython begin the names of their own code. CPython's stubs
/// are named after the program's functions, which have frames of their own.
const RUNTIME_PREFIXES: [&str; 16] = [
    "Builtin:",
    "BytecodeHandler:",
    "Handler:",
    "Stub:",
    "RegExp:",
    "RegExp.",
    "Callback:",
    "JS:js-to-wasm",
    "JS:wasm-to-js",
    "StubRoutines",
    "I2C/C2I adapters",
    "vtable stub",
    "itable stub",
    "wasmtime_builtin_",
    "stub<",
    "py::",
];

fn is_runtimes_own(name: &str) -> bool {
    name == "Interpreter"
        || RUNTIME_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (name.contains("_trampoline") && name.contains("wasm"))
}

/// V8 writes each line of its map at once, and has its own idea of the addresses of source lines.
pub fn is_from_v8(function: &InterpretedFunction) -> bool {
    let prefixes = V8_FUNCTIONS.iter().chain(&RUNTIME_PREFIXES[..7]);
    prefixes.into_iter().any(|prefix| function.name.starts_with(prefix))
}

/// Splits ` file:line:column` off the end. Both the name and the file may hold spaces.
fn with_source(text: &str) -> Option<(&str, &str, NonZeroU32)> {
    let (rest, column) = text.rsplit_once(':')?;
    let (rest, line) = rest.rsplit_once(':')?;
    let line = column.parse::<u32>().ok().and(line.parse().ok())?;
    let starts = [" /", " file://"].iter().filter_map(|start| rest.find(start));
    let space = starts.min().or(rest.rfind(' '))?;
    Some((&rest[..space], &rest[space + 1..], line))
}

pub fn function_of(text: &[u8]) -> Option<InterpretedFunction> {
    let text = String::from_utf8_lossy(text.trim_ascii());
    let (name, file, first_line) = match with_source(&text) {
        Some((name, file, line)) => (name, Some(file).filter(|file| !file.is_empty()), Some(line)),
        None => (&*text, None, None),
    };
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_NAME_BYTES)].into();
    (!name.is_empty()).then(|| InterpretedFunction {
        language: Language::Jit,
        name: cut(name),
        file: file.map(cut),
        first_line,
        is_application: !is_runtimes_own(name),
    })
}
