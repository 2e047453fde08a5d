//! The graph of a name. A node refers only to earlier ones.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Id(usize);

pub enum Node<'a> {
    Name(&'a str),
    Number(usize),
    /// Each `#` stands for the next child, and each `$` for the next as an operand, which may need
    /// parentheses.
    Format(&'static str, Vec<Id>),
    /// Its items have commas between them.
    List(Vec<Id>),
    Scoped(Id, Id),
    /// A function, and something that is defined in it.
    Local(Id, Id),
    Template {
        name: Id,
        arguments: Id,
    },
    /// A constructor, a destructor or a conversion, none of which states a return type.
    Special(Id),
    Lambda {
        template: Vec<Id>,
        parameters: Id,
        number: usize,
    },
    /// A template parameter that a lambda declares, with the letter of its kind.
    Declared {
        kind: Id,
        letter: &'static str,
    },
    /// A function's name with its type.
    Encoding {
        name: Id,
        function: Id,
    },

    Builtin(&'static str),
    Function {
        result: Option<Id>,
        parameters: Id,
        qualifiers: Vec<Id>,
    },
    /// A type with a word after it, such as ` const`.
    Qualified(Id, Id),
    /// The text is `*`, `&` or `&&`.
    Pointer(Id, &'static str),
    MemberPointer {
        class: Id,
        member: Id,
    },
    Array {
        len: Id,
        element: Id,
    },
    /// A template's parameter, by its index.
    Parameter(usize),
    /// The arguments that one parameter stands for.
    Pack(Vec<Id>),
    /// A pattern that is repeated for each of those.
    Expansion(Id),
    PackSize(Id),
    /// An expression that needs no parentheses.
    Primary(Id),
}

#[derive(Default)]
pub struct Nodes<'a>(Vec<Node<'a>>);

impl<'a> Nodes<'a> {
    pub fn add(&mut self, node: Node<'a>) -> Id {
        self.0.push(node);
        Id(self.0.len() - 1)
    }

    /// The name and the arguments of the template that a function's name ends with.
    pub fn template_of(&self, name: Id) -> Option<(Id, Id)> {
        match self[self.innermost(name)] {
            Node::Template { name, arguments } => Some((name, arguments)),
            _ => None,
        }
    }

    pub fn is_special(&self, name: Id) -> bool {
        let last = match self[name] {
            Node::Scoped(_, last) => last,
            _ => name,
        };
        matches!(self[last], Node::Special(_))
    }

    fn innermost(&self, mut name: Id) -> Id {
        while let Node::Local(_, inner) = self[name] {
            name = inner;
        }
        name
    }
}

impl<'a> Index<Id> for Nodes<'a> {
    type Output = Node<'a>;

    fn index(&self, id: Id) -> &Node<'a> {
        &self.0[id.0]
    }
}

impl IndexMut<Id> for Nodes<'_> {
    fn index_mut(&mut self, id: Id) -> &mut Self::Output {
        &mut self.0[id.0]
    }
}
