//! The parser's state, and the smallest parts of the grammar. No rule goes back in the text, so the
//! time is in proportion to its length.

use super::node::{Id, Node, Nodes};

/// Real names reach about 100.
const MAX_DEPTH: usize = 256;

pub struct Parser<'a> {
    pub rest: &'a str,
    pub nodes: Nodes<'a>,
    /// What `S_`, `S0_` and so on stand for.
    pub substitutions: Vec<Id>,
    /// A constructor is called after this.
    pub last_name: Option<Id>,
    /// Within a conversion's type, template arguments belong to the conversion.
    pub is_in_conversion: bool,
    pub has_old_scopes: bool,
    depth: usize,
}

impl<'a> Parser<'a> {
    pub fn new(rest: &'a str, has_old_scopes: bool) -> Self {
        let (nodes, substitutions, last_name, is_in_conversion, depth) = Default::default();
        Self { rest, nodes, substitutions, last_name, is_in_conversion, has_old_scopes, depth }
    }

    /// The next two bytes, with 0 beyond the end.
    pub fn peek(&self) -> [u8; 2] {
        [0, 1].map(|at| self.rest.as_bytes().get(at).copied().unwrap_or(0))
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, text: &str) -> Option<()> {
        self.eat(text).then_some(())
    }

    /// Eats the first code of the table that comes next, and returns its value.
    pub fn choose<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        table.iter().find(|(code, _)| self.eat(code)).map(|(_, value)| *value)
    }

    pub fn take(&mut self, len: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(len)?;
        Some(taken)
    }

    pub fn take_while(&mut self, is_wanted: impl Fn(&u8) -> bool) -> Option<&'a str> {
        self.take(self.rest.bytes().take_while(is_wanted).count())
    }

    pub fn number(&mut self) -> Option<usize> {
        self.take_while(u8::is_ascii_digit)?.parse::<u32>().ok().map(|number| number as usize)
    }

    /// `_` is 0, `0_` is 1, and so on.
    pub fn index(&mut self, radix: u32) -> Option<usize> {
        let digits = self.take_while(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())?;
        self.expect("_")?;
        match digits {
            "" => Some(0),
            _ => u32::from_str_radix(digits, radix).ok().map(|number| number as usize + 1),
        }
    }

    /// Every rule that can lead back to itself goes through this.
    pub fn nested<T>(&mut self, rule: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let result = (self.depth <= MAX_DEPTH).then(|| rule(self))?;
        self.depth -= 1;
        result
    }

    /// Applies a rule until `end` comes, and eats that too.
    pub fn until(&mut self, end: &str, rule: fn(&mut Self) -> Option<Id>) -> Option<Vec<Id>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(rule(self)?);
        }
        Some(items)
    }

    pub fn list(&mut self, end: &str, rule: fn(&mut Self) -> Option<Id>) -> Option<Id> {
        self.until(end, rule).map(|items| self.add(Node::List(items)))
    }

    pub fn add(&mut self, node: Node<'a>) -> Id {
        self.nodes.add(node)
    }

    pub fn text(&mut self, text: &'a str) -> Id {
        self.add(Node::Name(text))
    }

    pub fn format<const N: usize>(&mut self, format: &'static str, children: [Id; N]) -> Id {
        self.add(Node::Format(format, children.into()))
    }

    /// Lets later parts of the name refer to the node.
    pub fn remember(&mut self, id: Id) -> Id {
        self.substitutions.push(id);
        id
    }
}
