//! The grammar of symbols and names.

use super::Detail;
use super::node::{Id, Node};
use super::operators;
use super::parser::Parser;

const OF_TYPE: [(&str, &str); 6] = [
    ("TV", "vtable for #"),
    ("TT", "VTT for #"),
    ("TI", "typeinfo for #"),
    ("TS", "typeinfo name for #"),
    ("TF", "typeinfo fn for #"),
    ("TA", "template parameter object for #"),
];
const OF_VARIABLE: [(&str, &str); 3] = [
    ("GV", "guard variable for #"),
    ("TH", "TLS init function for #"),
    ("TW", "TLS wrapper function for #"),
];
/// Each has the number of offsets that come before the function.
const OF_FUNCTION: [(&str, (&str, usize)); 6] = [
    ("Tc", ("covariant return thunk to #", 2)),
    ("GTt", ("transaction clone for #", 0)),
    ("GTn", ("non-transaction clone for #", 0)),
    ("GA", ("hidden alias for #", 0)),
    ("Th", ("non-virtual thunk to #", 0)),
    ("Tv", ("virtual thunk to #", 0)),
];

/// Each has its usual name, its full name, and the name of its constructor.
const ABBREVIATIONS: [(&str, [&str; 3]); 6] = [
    ("Sa", ["std::allocator", "std::allocator", "allocator"]),
    ("Sb", ["std::basic_string", "std::basic_string", "basic_string"]),
    (
        "Ss",
        [
            "std::string",
            "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            "basic_string",
        ],
    ),
    ("Si", ["std::istream", "std::basic_istream<char, std::char_traits<char> >", "basic_istream"]),
    ("So", ["std::ostream", "std::basic_ostream<char, std::char_traits<char> >", "basic_ostream"]),
    (
        "Sd",
        ["std::iostream", "std::basic_iostream<char, std::char_traits<char> >", "basic_iostream"],
    ),
];

/// A name, and the qualifiers that it has if it is a method's.
type Name = (Id, Vec<Id>);

impl Parser<'_> {
    /// All that follows `_Z`.
    pub fn symbol(&mut self, detail: Detail) -> Option<Id> {
        match self.peek() {
            [b'T' | b'G', _] => {}
            _ if detail == Detail::Name => return Some(self.name()?.0),
            _ => {}
        }
        self.encoding().filter(|_| matches!(self.peek(), [0 | b'.' | b'@', _]))
    }

    pub fn encoding(&mut self) -> Option<Id> {
        self.nested(|parser| {
            if let [b'T' | b'G', _] = parser.peek() {
                return parser.special_name();
            }
            let (name, qualifiers) = parser.name()?;
            if let [0 | b'.' | b'@' | b'E', _] = parser.peek() {
                return Some(name);
            }
            // These are the conditions of Clang's attribute.
            if parser.eat("Ua9enable_if") {
                parser.template_arguments()?;
            }
            let template = parser.nodes.template_of(name);
            let has_result = template.is_some_and(|(name, _)| !parser.nodes.is_special(name));
            let result = if has_result { Some(parser.type_()?) } else { None };
            let parameters = parser.parameters()?;
            parser.skip_constraint()?;
            let function = parser.add(Node::Function { result, parameters, qualifiers });
            if let Node::Local(..) = parser.nodes[name] {
                parser.drop_return_type(function);
            }
            Some(parser.add(Node::Encoding { name, function }))
        })
    }

    pub fn drop_return_type(&mut self, function: Id) {
        if let Node::Function { result, .. } = &mut self.nodes[function] {
            *result = None;
        }
    }

    fn special_name(&mut self) -> Option<Id> {
        if let Some(format) = self.choose(&OF_TYPE) {
            let subject = self.template_argument()?;
            return Some(self.format(format, [subject]));
        }
        if let Some(format) = self.choose(&OF_VARIABLE) {
            let (variable, _) = self.name()?;
            return Some(self.format(format, [variable]));
        }
        if self.eat("GR") {
            let (variable, _) = self.name()?;
            let number = Node::Number(self.index(36).unwrap_or(0));
            let children = [self.text("#"), self.add(number), variable];
            return Some(self.format("reference temporary ## for #", children));
        }
        if self.eat("TC") {
            let whole = self.type_()?;
            self.skip_offsets(1)?;
            let base = self.type_()?;
            return Some(self.format("construction vtable for #-in-#", [base, whole]));
        }
        if self.eat("GI") {
            let module = self.module()??;
            return Some(self.format("initializer for module #", [module]));
        }
        let [_, kind] = self.peek();
        let (format, adjustments) = self.choose(&OF_FUNCTION)?;
        self.skip_offsets(usize::from(kind == b'h') + 2 * usize::from(kind == b'v'))?;
        for _ in 0..adjustments {
            let count = self.choose(&[("h", 1), ("v", 2)])?;
            self.skip_offsets(count)?;
        }
        let function = self.encoding()?;
        Some(self.format(format, [function]))
    }

    fn skip_offsets(&mut self, count: usize) -> Option<()> {
        (0..count).try_for_each(|_| {
            self.eat("n");
            self.take_while(u8::is_ascii_digit).and_then(|_| self.expect("_"))
        })
    }

    pub fn name(&mut self) -> Option<Name> {
        if self.eat("N") {
            return self.nested_name();
        }
        if self.eat("Z") {
            return self.nested(Self::local_name);
        }
        let is_in_std = self.eat("St");
        let is_substituted = !is_in_std && self.peek()[0] == b'S';
        let mut name = if is_substituted { self.substitution()? } else { self.unqualified_name()? };
        if is_in_std {
            let std = self.text("std");
            name = self.add(Node::Scoped(std, name));
        }
        if self.peek()[0] == b'I' && !is_substituted {
            self.remember(name);
        }
        Some((self.with_arguments(name)?, Vec::new()))
    }

    fn nested_name(&mut self) -> Option<Name> {
        let mut qualifiers = self.qualifiers()?;
        let reference = self.choose(&[("R", " &"), ("O", " &&")]);
        qualifiers.extend(reference.map(|text| self.text(text)));
        // The object is an explicit parameter.
        self.eat("H");
        Some((self.path(true)?, qualifiers))
    }

    /// The parts of a name, up to and with their `E`.
    pub fn path(&mut self, remembers: bool) -> Option<Id> {
        let mut path = None;
        loop {
            let (next, is_new) = match (self.peek(), path) {
                ([b'I', _], Some(name)) => (self.with_arguments(name)?, true),
                // A lambda lies in the initialiser of what came before.
                ([b'M', _], Some(name)) => (self.take(1).map(|_| name)?, false),
                ([b'S', b't'], None) => (self.take(2).map(|_| self.text("std"))?, false),
                ([b'S', _], None) => (self.substitution()?, false),
                ([b'T', _], None) => (self.template_parameter()?, true),
                ([b'D', b't' | b'T'], None) => (self.type_()?, false),
                (_, None) => (self.unqualified_name()?, true),
                (_, Some(scope)) => {
                    let name = self.unqualified_name()?;
                    (self.add(Node::Scoped(scope, name)), true)
                }
            };
            if self.eat("E") {
                return Some(next);
            }
            path = Some(if is_new && remembers { self.remember(next) } else { next });
        }
    }

    fn local_name(&mut self) -> Option<Name> {
        let mut outer = self.encoding()?;
        self.expect("E")?;
        if let Node::Encoding { function, .. } = self.nodes[outer] {
            self.drop_return_type(function);
        }
        if self.eat("d") {
            let number = Node::Number(self.index(10)? + 1);
            let children = [outer, self.text("#"), self.add(number)];
            outer = self.format("#::{default arg##}", children);
        }
        let (inner, qualifiers) =
            if self.eat("s") { (self.text("string literal"), Vec::new()) } else { self.name()? };
        self.skip_discriminator();
        Some((self.add(Node::Local(outer, inner)), qualifiers))
    }

    /// It tells entities of one name in one function apart.
    fn skip_discriminator(&mut self) {
        if let [b'_', b'0'..=b'9' | b'_'] = self.peek() {
            let is_long = self.choose(&[("__", true), ("_", false)]) == Some(true);
            if self.number().is_some_and(|number| number >= 10) && is_long {
                self.eat("_");
            }
        }
    }

    pub fn unqualified_name(&mut self) -> Option<Id> {
        let module = self.module()?;
        // It is a friend with constraints.
        let is_friend = self.eat("F");
        let mut name = match self.peek() {
            [b'0'..=b'9', _] => self.source_name()?,
            [b'L', _] => {
                let name = self.take(1).and_then(|_| self.source_name())?;
                self.skip_discriminator();
                name
            }
            [b'D', b'C'] => {
                let names = self.take(2).and_then(|_| self.list("E", Self::source_name))?;
                self.format("[#]", [names])
            }
            [b'C' | b'D', _] => self.constructor()?,
            [b'U', _] => self.nested(Self::unnamed_type)?,
            _ => self.operator_name()?,
        };
        if let Some(module) = module {
            name = self.format("#@#", [name, module]);
        }
        let is_special = self.nodes.is_special(name);
        name = self.with_tags(name)?;
        if is_friend {
            name = self.format("#[friend]", [name]);
        }
        Some(if is_special { self.add(Node::Special(name)) } else { name })
    }

    fn module(&mut self) -> Option<Option<Id>> {
        let mut module = None;
        while let Some(format) = self.choose(&[("WP", "#:#"), ("W", "#.#")]) {
            let name = self.source_name()?;
            let whole = module.map_or(name, |outer| self.format(format, [outer, name]));
            module = Some(self.remember(whole));
        }
        Some(module)
    }

    fn with_tags(&mut self, mut name: Id) -> Option<Id> {
        let last_name = self.last_name;
        while self.eat("B") {
            let tag = self.source_name()?;
            name = self.format("#[abi:#]", [name, tag]);
        }
        self.last_name = last_name;
        Some(name)
    }

    pub fn source_name(&mut self) -> Option<Id> {
        let len = self.number().filter(|len| *len > 0)?;
        let name = match self.take(len)? {
            name if name.starts_with("_GLOBAL__N") => self.text("(anonymous namespace)"),
            name => self.text(name),
        };
        self.last_name = Some(name);
        Some(name)
    }

    fn constructor(&mut self) -> Option<Id> {
        let (format, is_inherited) =
            self.choose(&[("CI", ("#", true)), ("C", ("#", false)), ("D", ("~#", false))])?;
        self.take(1).filter(|kind| "012345".contains(kind))?;
        if is_inherited {
            self.type_()?;
        }
        let name = self.format(format, [self.last_name?]);
        Some(self.add(Node::Special(name)))
    }

    fn unnamed_type(&mut self) -> Option<Id> {
        if self.eat("Ut") {
            let number = Node::Number(self.index(10)? + 1);
            let children = [self.text("#"), self.add(number)];
            return Some(self.format("{unnamed type##}", children));
        }
        self.expect("Ul")?;
        let mut template = Vec::new();
        while self.has_declaration() {
            template.push(self.declaration()?);
        }
        self.skip_constraint()?;
        let parameters = self.parameters()?;
        self.skip_constraint()?;
        let number = self.expect("E").and_then(|()| self.index(10))? + 1;
        Some(self.add(Node::Lambda { template, parameters, number }))
    }

    fn operator_name(&mut self) -> Option<Id> {
        self.eat("on");
        if self.eat("cv") {
            let was_in_conversion = std::mem::replace(&mut self.is_in_conversion, true);
            let target = self.type_()?;
            self.is_in_conversion = was_in_conversion;
            let name = self.format("operator #", [target]);
            return Some(self.add(Node::Special(name)));
        }
        let (format, name) = match self.take(2)? {
            "li" => ("operator\"\" #", self.source_name()?),
            code if code.starts_with('v') => ("operator #", self.source_name()?),
            code => match operators::find(code)?.0 {
                word if word.starts_with(char::is_alphabetic) => ("operator #", self.text(word)),
                sign => ("operator#", self.text(sign)),
            },
        };
        Some(self.format(format, [name]))
    }

    pub fn substitution(&mut self) -> Option<Id> {
        let Some([usual, full, constructor]) = self.choose(&ABBREVIATIONS) else {
            let index = self.expect("S").and_then(|()| self.index(36))?;
            return self.substitutions.get(index).copied();
        };
        self.last_name = Some(self.text(constructor));
        let is_constructed = matches!(self.peek(), [b'C' | b'D', b'0'..=b'5']);
        let name = self.text(if is_constructed { full } else { usual });
        let tagged = self.with_tags(name)?;
        Some(if tagged == name { name } else { self.remember(tagged) })
    }
}
