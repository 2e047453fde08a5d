//! Turns the graph of a name into text.
//!
//! A C type surrounds what is declared with it, as in `int (*)[3]`. So each node has a left part and
//! a right part. A template's parameter has a meaning only in a scope, since one node can be referred
//! to from within several functions.

use super::node::{Id, Node, Nodes};

const MAX_DEPTH: usize = 512;
/// Empty packs take steps and give no text.
const STEPS_PER_BYTE: usize = 8;

/// A node, and the index of the scope in which it is seen.
#[derive(Clone, Copy)]
struct Seen(Id, usize);

#[derive(Clone, Copy)]
enum Scope<'a> {
    None,
    /// A list of template arguments, which are seen in their own scope.
    Function(Seen),
    /// A lambda's parameters come before its arguments are known. It has declared these.
    Lambda(&'a [Id]),
}

struct Printer<'a> {
    nodes: &'a Nodes<'a>,
    text: String,
    max_bytes: usize,
    is_brief: bool,
    scopes: Vec<Scope<'a>>,
    /// Which element of a pack is meant, within an expansion.
    element: Option<usize>,
    /// The length of the text when a list last ended with an empty pack.
    empty_pack_at: usize,
    depth: usize,
    steps_left: usize,
}

/// A lambda is called after its function, whose parameters can be more lambdas. If that makes the
/// text too long, those parameters are left out.
pub fn print(nodes: &Nodes, root: Id, max_bytes: usize) -> Option<String> {
    [false, true].into_iter().find_map(|is_brief| {
        let (text, element, empty_pack_at, depth) = Default::default();
        let (scopes, steps_left) = (vec![Scope::None], max_bytes * STEPS_PER_BYTE);
        let mut printer = Printer {
            nodes,
            text,
            max_bytes,
            is_brief,
            scopes,
            element,
            empty_pack_at,
            depth,
            steps_left,
        };
        printer.whole(Seen(root, 0)).map(|()| printer.text)
    })
}

impl<'a> Printer<'a> {
    fn put(&mut self, text: &str) -> Option<()> {
        self.text.push_str(text);
        (self.text.len() <= self.max_bytes).then_some(())
    }

    fn step(&mut self) -> Option<()> {
        self.steps_left.checked_sub(1).map(|left| self.steps_left = left)
    }

    fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.step().filter(|()| self.depth < MAX_DEPTH)?;
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    fn enter(&mut self, scope: Scope<'a>) -> usize {
        self.scopes.push(scope);
        self.scopes.len() - 1
    }

    fn argument(&self, index: usize, scope: usize) -> Option<Seen> {
        let Scope::Function(Seen(list, outer)) = self.scopes[scope] else { return None };
        let Node::List(arguments) = &self.nodes[list] else { return None };
        Some(Seen(*arguments.get(index)?, outer))
    }

    /// Replaces a parameter by its argument.
    fn resolve(&mut self, mut seen: Seen) -> Option<Seen> {
        while let Node::Parameter(index) = self.nodes[seen.0]
            && !matches!(self.scopes[seen.1], Scope::Lambda(_))
        {
            seen = self.step().and_then(|()| self.argument(index, seen.1))?;
            if let (Node::Pack(all), Some(element)) = (&self.nodes[seen.0], self.element) {
                seen.0 = *all.get(element)?;
            }
        }
        Some(seen)
    }

    /// What a type is without its qualifiers.
    fn unqualified(&mut self, seen: Seen) -> Option<Seen> {
        let mut seen = self.resolve(seen)?;
        while let Node::Qualified(inner, _) = self.nodes[seen.0] {
            seen = self.step().and_then(|()| self.resolve(Seen(inner, seen.1)))?;
        }
        Some(seen)
    }

    /// A reference to a reference is one reference.
    fn pointee(&mut self, inner: Seen, mut sign: &'static str) -> Option<(Seen, &'static str)> {
        let mut inner = self.resolve(inner)?;
        while let (Node::Pointer(next, other @ ("&" | "&&")), "&" | "&&") =
            (&self.nodes[inner.0], sign)
        {
            sign = sign.min(other);
            inner = self.step().and_then(|()| self.resolve(Seen(*next, inner.1)))?;
        }
        Some((inner, sign))
    }

    /// Whether a pointer to it needs parentheses.
    fn binds_tighter(&mut self, seen: Seen) -> Option<bool> {
        let Seen(id, _) = self.unqualified(seen)?;
        Some(matches!(self.nodes[id], Node::Array { .. } | Node::Function { .. }))
    }

    fn has_right_part(&mut self, mut seen: Seen) -> Option<bool> {
        loop {
            seen = self.step().and_then(|()| self.unqualified(seen))?;
            match self.nodes[seen.0] {
                Node::Pointer(inner, _) | Node::MemberPointer { member: inner, .. } => {
                    seen.0 = inner
                }
                _ => return self.binds_tighter(seen),
            }
        }
    }

    fn whole(&mut self, seen: Seen) -> Option<()> {
        self.left(seen).and_then(|()| self.right(seen))
    }

    fn left(&mut self, seen: Seen) -> Option<()> {
        let (Seen(id, scope), nodes) = (self.resolve(seen)?, self.nodes);
        let see = |id: &Id| Seen(*id, scope);
        self.nested(|out| match &nodes[id] {
            Node::Name(text) => out.put(text),
            Node::Builtin(text) => out.put(text),
            Node::Number(number) => out.put(&number.to_string()),
            Node::Format(format, children) => out.format(format, children, scope),
            Node::List(items) | Node::Pack(items) => out.list(items, scope),
            Node::Scoped(outer, inner) | Node::Local(outer, inner) => {
                out.format("#::#", &[*outer, *inner], scope)
            }
            Node::Special(inner) | Node::Primary(inner) | Node::Declared { kind: inner, .. } => {
                out.whole(see(inner))
            }
            Node::Template { name, arguments } => out.template(see(name), see(arguments)),
            Node::Lambda { template, parameters, number } => {
                out.lambda(template, *parameters, *number)
            }
            Node::Encoding { name, .. } if out.is_brief && out.depth > 1 => {
                out.format("#(...)", &[*name], scope)
            }
            Node::Encoding { name, function } => {
                let template = nodes.template_of(*name);
                let inner =
                    template.map_or(scope, |(_, all)| out.enter(Scope::Function(see(&all))));
                out.left(Seen(*function, inner))?;
                out.whole(see(name))?;
                out.right(Seen(*function, inner))
            }
            Node::Function { result: None, .. } => Some(()),
            Node::Function { result: Some(result), .. } => {
                out.left(see(result))?;
                if out.has_right_part(see(result))? { Some(()) } else { out.put(" ") }
            }
            Node::Qualified(inner, word) => out.qualified(see(inner), see(word)),
            Node::Pointer(inner, sign) => {
                let (inner, sign) = out.pointee(see(inner), sign)?;
                out.open(inner).and_then(|_| out.put(sign))
            }
            Node::MemberPointer { class, member } => {
                let is_open = out.open(see(member))?;
                out.format(if is_open { "#::*" } else { " #::*" }, &[*class], scope)
            }
            Node::Array { element, .. } => out.left(see(element)),
            Node::Parameter(index) => out.lambda_parameter(*index, scope),
            Node::Expansion(pattern) => out.expansion(see(pattern)),
            Node::PackSize(pack) => match out.pack_len(see(pack))? {
                Some(len) => out.put(&len.to_string()),
                None => out.format("sizeof...(#)", &[*pack], scope),
            },
        })
    }

    fn right(&mut self, seen: Seen) -> Option<()> {
        let (Seen(id, scope), nodes) = (self.resolve(seen)?, self.nodes);
        let see = |id: &Id| Seen(*id, scope);
        self.nested(|out| match &nodes[id] {
            Node::Function { result, parameters, qualifiers } => {
                out.format("(#)", &[*parameters], scope)?;
                qualifiers.iter().try_for_each(|word| out.whole(see(word)))?;
                result.iter().try_for_each(|result| out.right(see(result)))
            }
            Node::Qualified(inner, _) => out.right(see(inner)),
            Node::Pointer(inner, sign) => {
                out.pointee(see(inner), sign).and_then(|it| out.close(it.0))
            }
            Node::MemberPointer { member, .. } => out.close(see(member)),
            Node::Array { len, element } => {
                out.format(if out.text.ends_with(']') { "[#]" } else { " [#]" }, &[*len], scope)?;
                out.right(see(element))
            }
            _ => Some(()),
        })
    }

    /// Prints what comes before a pointer's sign, and says whether that ends with a parenthesis.
    fn open(&mut self, pointee: Seen) -> Option<bool> {
        self.left(pointee)?;
        let is_needed = self.binds_tighter(pointee)?;
        let Seen(id, _) = self.unqualified(pointee)?;
        let is_close =
            matches!(self.nodes[id], Node::Function { .. }) && self.text.ends_with([' ', '*']);
        self.put(if !is_needed {
            ""
        } else if is_close {
            "("
        } else {
            " ("
        })
        .map(|()| is_needed)
    }

    fn close(&mut self, pointee: Seen) -> Option<()> {
        if self.binds_tighter(pointee)? {
            self.put(")")?;
        }
        self.right(pointee)
    }

    /// An argument may have the qualifier already, and a function takes none.
    fn qualified(&mut self, inner: Seen, word: Seen) -> Option<()> {
        self.left(inner)?;
        let Seen(plain, _) = self.unqualified(inner)?;
        match (&self.nodes[word.0], &self.nodes[plain]) {
            (Node::Name(text), _) if self.text.ends_with(text) => Some(()),
            (_, Node::Function { .. }) => Some(()),
            _ => self.whole(word),
        }
    }

    fn format(&mut self, format: &str, children: &[Id], scope: usize) -> Option<()> {
        let mut children = children.iter().map(|child| Seen(*child, scope));
        for part in format.split_inclusive(['#', '$']) {
            self.put(part.trim_end_matches(['#', '$']))?;
            match part.as_bytes().last() {
                Some(b'#') => self.whole(children.next()?)?,
                Some(b'$') => self.operand(children.next()?)?,
                _ => {}
            }
        }
        Some(())
    }

    fn operand(&mut self, seen: Seen) -> Option<()> {
        match self.nodes[seen.0] {
            Node::Name(_) | Node::Scoped(..) | Node::Primary(_) => self.whole(seen),
            _ => self.format("(#)", &[seen.0], seen.1),
        }
    }

    fn list(&mut self, items: &[Id], scope: usize) -> Option<()> {
        let start = self.text.len();
        items.iter().try_for_each(|item| self.item(start, Seen(*item, scope)))
    }

    /// The list began at `start` in the text. An empty pack gets no comma.
    fn item(&mut self, start: usize, item: Seen) -> Option<()> {
        let before = self.text.len();
        let comma = if before > start { ", " } else { "" };
        self.put(comma).and_then(|()| self.whole(item))?;
        if self.text.len() == before + comma.len() {
            self.text.truncate(before);
            self.empty_pack_at = before;
        }
        Some(())
    }

    fn template(&mut self, name: Seen, arguments: Seen) -> Option<()> {
        // A conversion's type can be one of the arguments that follow it.
        match self.nodes[name.0] {
            _ if !self.nodes.is_special(name.0) => self.whole(name)?,
            Node::Scoped(class, last) => {
                self.format("#::", &[class], name.1)?;
                let scope = self.enter(Scope::Function(arguments));
                self.whole(Seen(last, scope))?;
            }
            _ => {
                let scope = self.enter(Scope::Function(arguments));
                self.whole(Seen(name.0, scope))?;
            }
        }
        self.put(if self.text.ends_with('<') { " <" } else { "<" })?;
        self.whole(arguments)?;
        // GNU's tools leave the space out after an empty pack.
        let needs_space = self.text.ends_with('>') && self.empty_pack_at != self.text.len();
        self.put(if needs_space { " >" } else { ">" })
    }

    fn lambda(&mut self, template: &'a [Id], parameters: Id, number: usize) -> Option<()> {
        let scope = self.enter(Scope::Lambda(template));
        self.put("{lambda")?;
        for (index, declared) in template.iter().enumerate() {
            self.format(if index == 0 { "<# " } else { ", # " }, &[*declared], scope)?;
            self.lambda_parameter(index, scope)?;
        }
        self.format(if template.is_empty() { "(#)" } else { ">(#)" }, &[parameters], scope)?;
        self.put(&format!("#{number}}}"))
    }

    fn lambda_parameter(&mut self, index: usize, scope: usize) -> Option<()> {
        let Scope::Lambda(template) = self.scopes[scope] else { return None };
        match template.get(index).map(|declared| &self.nodes[*declared]) {
            Some(Node::Declared { letter, .. }) => self.put(&format!("${letter}{index}")),
            _ => self.put(&format!("auto:{}", index + 1)),
        }
    }

    fn expansion(&mut self, pattern: Seen) -> Option<()> {
        let Some(len) = self.pack_len(pattern)? else {
            return self.operand(pattern).and_then(|()| self.put("..."));
        };
        let (start, outer) = (self.text.len(), self.element);
        for element in 0..len {
            self.element = Some(element);
            self.item(start, pattern)?;
        }
        self.element = outer;
        Some(())
    }

    /// The length of the first pack in a pattern, if it has one.
    fn pack_len(&mut self, Seen(id, scope): Seen) -> Option<Option<usize>> {
        let children = match &self.nodes[id] {
            Node::Parameter(index) => {
                let argument = self.argument(*index, scope).map(|it| &self.nodes[it.0]);
                return Some(if let Some(Node::Pack(all)) = argument {
                    Some(all.len())
                } else {
                    None
                });
            }
            Node::Format(_, all) | Node::List(all) | Node::Pack(all) => &all[..],
            Node::Function { result, parameters, .. } => {
                &[result.unwrap_or(*parameters), *parameters]
            }
            Node::Scoped(first, second)
            | Node::Qualified(first, second)
            | Node::Template { name: first, arguments: second }
            | Node::MemberPointer { class: first, member: second }
            | Node::Array { len: first, element: second } => &[*first, *second],
            Node::Pointer(inner, _) | Node::Primary(inner) => &[*inner],
            _ => &[],
        };
        for child in children {
            if let Some(len) = self.nested(|out| out.pack_len(Seen(*child, scope)))? {
                return Some(Some(len));
            }
        }
        Some(None)
    }
}
