//! The grammar of types and template arguments.

use super::node::{Id, Node};
use super::parser::Parser;

const BUILTINS: [(&str, &str); 32] = [
    ("v", "void"),
    ("w", "wchar_t"),
    ("b", "bool"),
    ("c", "char"),
    ("a", "signed char"),
    ("h", "unsigned char"),
    ("s", "short"),
    ("t", "unsigned short"),
    ("i", "int"),
    ("j", "unsigned int"),
    ("l", "long"),
    ("m", "unsigned long"),
    ("x", "long long"),
    ("y", "unsigned long long"),
    ("n", "__int128"),
    ("o", "unsigned __int128"),
    ("f", "float"),
    ("d", "double"),
    ("e", "long double"),
    ("g", "__float128"),
    ("z", "..."),
    ("Dd", "decimal64"),
    ("De", "decimal128"),
    ("Df", "decimal32"),
    ("Dh", "half"),
    ("Di", "char32_t"),
    ("Ds", "char16_t"),
    ("Du", "char8_t"),
    ("Da", "auto"),
    ("Dc", "decltype(auto)"),
    ("Dn", "decltype(nullptr)"),
    ("DF16b", "std::bfloat16_t"),
];

const QUALIFIERS: [(&str, &str); 5] = [
    ("r", " restrict"),
    ("V", " volatile"),
    ("K", " const"),
    ("Do", " noexcept"),
    ("Dx", " transaction_safe"),
];

impl Parser<'_> {
    pub fn type_(&mut self) -> Option<Id> {
        if let Some(name) = self.choose(&BUILTINS) {
            return Some(self.add(Node::Builtin(name)));
        }
        if self.eat("DF") {
            let bits = Node::Number(self.number()?);
            let (format, bits) =
                (self.choose(&[("_", "_Float#"), ("x", "_Float#x")])?, self.add(bits));
            return Some(self.format(format, [bits]));
        }
        self.nested(|parser| {
            let found = match parser.peek() {
                [b'S', second] if second != b't' => {
                    let name = parser.substitution()?;
                    if parser.peek()[0] != b'I' {
                        return Some(name);
                    }
                    parser.with_arguments(name)?
                }
                _ => parser.compound_type()?,
            };
            Some(parser.remember(found))
        })
    }

    fn compound_type(&mut self) -> Option<Id> {
        let qualifiers = self.qualifiers()?;
        if self.eat("F") {
            return self.function_type(qualifiers);
        }
        if !qualifiers.is_empty() {
            let plain = self.type_()?;
            let qualify = |inner, word| self.add(Node::Qualified(inner, word));
            return Some(qualifiers.into_iter().fold(plain, qualify));
        }
        let node = if let Some(sign) = self.choose(&[("P", "*"), ("R", "&"), ("O", "&&")]) {
            Node::Pointer(self.type_()?, sign)
        } else if let Some(word) = self.choose(&[("C", " _Complex"), ("G", " _Imaginary")]) {
            Node::Qualified(self.type_()?, self.text(word))
        } else if self.eat("M") {
            Node::MemberPointer { class: self.type_()?, member: self.type_()? }
        } else if self.eat("A") {
            Node::Array { len: self.length()?, element: self.type_()? }
        } else if self.eat("Dp") {
            Node::Expansion(self.type_()?)
        } else if self.eat("Dv") {
            self.eat("_");
            let len = self.length()?;
            Node::Qualified(self.type_()?, self.format(" __vector(#)", [len]))
        } else if let Some(format) =
            self.choose(&[("DB", "_BitInt(#)"), ("DU", "unsigned _BitInt(#)")])
        {
            Node::Format(format, vec![self.length()?])
        } else if self.eat("Dt") || self.eat("DT") {
            Node::Format("decltype (#)", vec![self.list("E", Self::expression)?])
        } else if let Some(format) = self.choose(&[("Dk", "# auto"), ("DK", "# decltype(auto)")]) {
            Node::Format(format, vec![self.name()?.0])
        } else {
            return self.named_type();
        };
        Some(self.add(node))
    }

    fn named_type(&mut self) -> Option<Id> {
        match self.peek() {
            // These say whether it is a struct, a union or an enum.
            [b'T', b's' | b'u' | b'e'] => self.take(2).and_then(|_| Some(self.name()?.0)),
            [b'T', _] => {
                let parameter = self.template_parameter()?;
                if self.peek()[0] != b'I' || self.is_in_conversion {
                    return Some(parameter);
                }
                self.remember(parameter);
                self.with_arguments(parameter)
            }
            // A compiler's own type, and its own qualifier.
            [b'u', _] => self.take(1).and_then(|_| self.simple_name()),
            [b'U', b'0'..=b'9'] => {
                let word = self.take(1).and_then(|_| self.simple_name())?;
                let qualified = Node::Qualified(self.type_()?, self.format(" #", [word]));
                Some(self.add(qualified))
            }
            [b'0'..=b'9' | b'N' | b'Z' | b'S' | b'U' | b'L' | b'W', _] => Some(self.name()?.0),
            _ => None,
        }
    }

    fn simple_name(&mut self) -> Option<Id> {
        self.source_name().and_then(|name| self.with_arguments(name))
    }

    /// That of an array or a vector, with its `_`.
    fn length(&mut self) -> Option<Id> {
        let len = match self.peek() {
            [b'0'..=b'9' | b'_', _] => {
                self.take_while(u8::is_ascii_digit).map(|len| self.text(len))
            }
            _ => self.expression(),
        };
        self.expect("_").and(len)
    }

    /// Returns them in the order in which they are printed.
    pub fn qualifiers(&mut self) -> Option<Vec<Id>> {
        let mut all = Vec::new();
        loop {
            let (format, operands) = if let Some(word) = self.choose(&QUALIFIERS) {
                all.push(self.text(word));
                continue;
            } else if self.eat("DO") {
                (" noexcept(#)", self.list("E", Self::expression)?)
            } else if self.eat("Dw") {
                (" throw(#)", self.list("E", Self::type_)?)
            } else {
                all.reverse();
                return Some(all);
            };
            all.push(self.format(format, [operands]));
        }
    }

    fn function_type(&mut self, mut qualifiers: Vec<Id>) -> Option<Id> {
        // It is `extern "C"`.
        self.eat("Y");
        let (result, parameters) = (Some(self.type_()?), self.parameters()?);
        let reference = self.choose(&[("RE", Some(" &")), ("OE", Some(" &&")), ("E", None)])?;
        qualifiers.extend(reference.map(|text| self.text(text)));
        Some(self.add(Node::Function { result, parameters, qualifiers }))
    }

    pub fn parameters(&mut self) -> Option<Id> {
        let mut all = vec![self.type_()?];
        while !matches!(self.peek(), [0 | b'E' | b'.' | b'@' | b'Q', _] | [b'R' | b'O', b'E']) {
            all.push(self.type_()?);
        }
        if matches!(all[..], [only] if matches!(self.nodes[only], Node::Builtin("void"))) {
            all.clear();
        }
        Some(self.add(Node::List(all)))
    }

    pub fn template_parameter(&mut self) -> Option<Id> {
        self.expect("T")?;
        // Only constraints and the lambdas within templates state a level.
        if self.eat("L") {
            self.index(10)?;
        }
        self.index(10).map(|index| self.add(Node::Parameter(index)))
    }

    /// Adds the template arguments that come next, if any do.
    pub fn with_arguments(&mut self, name: Id) -> Option<Id> {
        if self.peek()[0] != b'I' {
            return Some(name);
        }
        self.template_arguments().map(|arguments| self.add(Node::Template { name, arguments }))
    }

    pub fn template_arguments(&mut self) -> Option<Id> {
        self.expect("I")?;
        let outer = (self.last_name, std::mem::take(&mut self.is_in_conversion));
        let mut all = Vec::new();
        while !self.eat("E") {
            all.push(self.template_argument()?);
            self.skip_constraint()?;
        }
        (self.last_name, self.is_in_conversion) = outer;
        Some(self.add(Node::List(all)))
    }

    pub fn template_argument(&mut self) -> Option<Id> {
        while self.has_declaration() {
            self.declaration()?;
        }
        match self.peek() {
            [b'X', _] => {
                let expression = self.take(1).and_then(|_| self.expression());
                self.expect("E").and(expression)
            }
            [b'L', _] => self.expression(),
            [b'J' | b'I', _] => self.nested(|parser| {
                let pack =
                    parser.take(1).and_then(|_| parser.until("E", Self::template_argument))?;
                Some(parser.add(Node::Pack(pack)))
            }),
            _ => self.type_(),
        }
    }

    pub fn has_declaration(&self) -> bool {
        matches!(self.peek(), [b'T', b'y' | b'k' | b'n' | b't' | b'p'])
    }

    /// That of a template's parameter.
    pub fn declaration(&mut self) -> Option<Id> {
        self.nested(|parser| {
            let (kind, letter) = match parser.take(2)? {
                "Ty" => (parser.text("typename"), "T"),
                "Tk" => (parser.name()?.0, "T"),
                "Tn" => (parser.type_()?, "N"),
                "Tt" => {
                    let mut all = Vec::new();
                    while !parser.eat("E") {
                        all.push(parser.declaration()?);
                        parser.skip_constraint()?;
                    }
                    let all = parser.add(Node::List(all));
                    (parser.format("template<#> class", [all]), "TT")
                }
                "Tp" => {
                    let one = parser.declaration()?;
                    let Node::Declared { letter, .. } = parser.nodes[one] else { return None };
                    (parser.format("#...", [one]), letter)
                }
                _ => return None,
            };
            Some(parser.add(Node::Declared { kind, letter }))
        })
    }

    /// A `requires` clause is long, and seldom what tells two functions apart.
    pub fn skip_constraint(&mut self) -> Option<()> {
        if self.eat("Q") { self.expression().map(drop) } else { Some(()) }
    }
}
