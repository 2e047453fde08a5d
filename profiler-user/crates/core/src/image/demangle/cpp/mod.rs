//! Demangles the names of C++, as the Itanium ABI has them, into the words that gdb and `addr2line`
//! print.
//!
//! A mangled name refers back to its own earlier parts (`S_`) and to its template arguments (`T_`).
//! So it is first parsed into a graph, and then printed. The graph of a short name can stand for
//! gigabytes of text, so depth, steps and length all have limits.

mod expressions;
mod names;
mod node;
mod operators;
mod parser;
mod print;
#[cfg(test)]
mod tests;
mod types;

use self::node::Node;
use self::parser::Parser;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Name,
    /// The name with its parameters and qualifiers, and without a return type.
    Signature,
}

/// What follows the name, such as `.cold` or `@GLIBCXX_3.4`, is left out. Returns `None` if the text
/// would have more than `max_bytes`.
pub fn demangle(mangled: &str, detail: Detail, max_bytes: usize) -> Option<String> {
    let mangled = mangled.strip_prefix("_Z")?;
    // Before version 11, GCC wrote a dependent scope as a type. Only trying tells the two apart.
    [false, true].into_iter().find_map(|has_old_scopes| {
        let mut parser = Parser::new(mangled, has_old_scopes);
        let root = parser.symbol(detail)?;
        if let Node::Encoding { function, .. } = parser.nodes[root] {
            parser.drop_return_type(function);
        }
        print::print(&parser.nodes, root, max_bytes)
    })
}
