//! The operators that a function can be called after.

/// Returns the operator's sign or word, and the number of its operands in an expression. That is 0
/// if its expression has a grammar of its own.
pub fn find(code: &str) -> Option<(&'static str, usize)> {
    let tables = [&IRREGULAR[..], &UNARY, &BINARY].into_iter().enumerate();
    let mut all = tables.flat_map(|(operands, table)| table.iter().map(move |it| (it, operands)));
    all.find(|((known, _), _)| *known == code).map(|((_, sign), operands)| (*sign, operands))
}

const IRREGULAR: [(&str, &str); 9] = [
    ("aw", "co_await"),
    ("cl", "()"),
    ("da", "delete[]"),
    ("dl", "delete"),
    ("ix", "[]"),
    ("na", "new[]"),
    ("nw", "new"),
    ("pt", "->"),
    ("qu", "?"),
];

const UNARY: [(&str, &str); 8] = [
    ("ad", "&"),
    ("co", "~"),
    ("de", "*"),
    ("mm", "--"),
    ("ng", "-"),
    ("nt", "!"),
    ("pp", "++"),
    ("ps", "+"),
];

const BINARY: [(&str, &str); 33] = [
    ("aN", "&="),
    ("aS", "="),
    ("aa", "&&"),
    ("an", "&"),
    ("cm", ","),
    ("dV", "/="),
    ("ds", ".*"),
    ("dv", "/"),
    ("eO", "^="),
    ("eo", "^"),
    ("eq", "=="),
    ("ge", ">="),
    ("gt", ">"),
    ("lS", "<<="),
    ("le", "<="),
    ("ls", "<<"),
    ("lt", "<"),
    ("mI", "-="),
    ("mL", "*="),
    ("mi", "-"),
    ("ml", "*"),
    ("ne", "!="),
    ("oR", "|="),
    ("oo", "||"),
    ("or", "|"),
    ("pL", "+="),
    ("pl", "+"),
    ("pm", "->*"),
    ("rM", "%="),
    ("rS", ">>="),
    ("rm", "%"),
    ("rs", ">>"),
    ("ss", "<=>"),
];
