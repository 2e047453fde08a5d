//! The grammar of the expressions in template arguments and in `decltype`.

use super::node::{Id, Node};
use super::operators;
use super::parser::Parser;

/// Each has its format, and a letter for each operand: an expression, a type, a name, template arguments or a list of
/// expressions.
const REGULAR: [(&str, (&str, &str)); 27] = [
    ("pp_", ("++$", "e")),
    ("mm_", ("--$", "e")),
    ("pp", ("$++", "e")),
    ("mm", ("$--", "e")),
    ("ix", ("$[#]", "ee")),
    ("qu", ("$?$ : $", "eee")),
    ("dt", ("$.$", "ee")),
    ("pt", ("$->$", "ee")),
    ("gt", ("($>$)", "ee")),
    ("dc", ("dynamic_cast<#>(#)", "te")),
    ("sc", ("static_cast<#>(#)", "te")),
    ("cc", ("const_cast<#>(#)", "te")),
    ("rc", ("reinterpret_cast<#>(#)", "te")),
    ("ti", ("typeid (#)", "t")),
    ("te", ("typeid (#)", "e")),
    ("st", ("sizeof (#)", "t")),
    ("sz", ("sizeof $", "e")),
    ("at", ("alignof (#)", "t")),
    ("az", ("alignof $", "e")),
    ("nx", ("noexcept(#)", "e")),
    ("aw", ("co_await $", "e")),
    ("dl", ("delete $", "e")),
    ("da", ("delete[] $", "e")),
    ("tw", ("throw $", "e")),
    ("tr", ("throw", "")),
    ("gs", ("::#", "e")),
    ("sP", ("sizeof...(#)", "a")),
];

/// These are like the above, but need no parentheses as operands.
const PRIMARY: [(&str, (&str, &str)); 6] = [
    ("tl", ("#{#}", "tl")),
    ("il", ("{#}", "l")),
    ("di", (".#=$", "ne")),
    ("dx", ("[#]=$", "ee")),
    ("dX", ("[# ... #]=$", "eee")),
    ("fpT", ("this", "")),
];

const INTEGERS: [(&str, &str); 6] = [
    ("int", "##"),
    ("unsigned int", "##u"),
    ("long", "##l"),
    ("unsigned long", "##ul"),
    ("long long", "##ll"),
    ("unsigned long long", "##ull"),
];

impl Parser<'_> {
    pub fn expression(&mut self) -> Option<Id> {
        self.nested(|parser| {
            if let Some(form) = parser.choose(&REGULAR) {
                return parser.regular(form);
            }
            if let Some(form) = parser.choose(&PRIMARY) {
                return parser.regular(form).map(|inner| parser.add(Node::Primary(inner)));
            }
            match &parser.peek() {
                [b'L', _] => parser.take(1).and_then(|_| parser.literal()),
                [b'T', _] => parser.template_parameter(),
                [b'0'..=b'9', _] | b"on" | b"dn" => parser.unresolved_name(None),
                [b'u', _] => parser.take(1).and_then(|_| parser.regular(("#(#)", "na"))),
                b"fp" => parser.function_parameter(),
                b"fL" if parser.rest[2..].starts_with(|it: char| it.is_ascii_digit()) => {
                    parser.function_parameter()
                }
                _ => parser.take(2).and_then(|code| parser.operation(code)),
            }
        })
    }

    fn regular(&mut self, (format, operands): (&'static str, &str)) -> Option<Id> {
        let operand = |kind| match kind {
            b'e' => self.expression(),
            b't' => self.type_(),
            b'n' => self.source_name(),
            b'a' => self.list("E", Self::template_argument),
            _ => self.list("E", Self::expression),
        };
        let operands = operands.bytes().map(operand).collect::<Option<_>>()?;
        Some(self.add(Node::Format(format, operands)))
    }

    fn operation(&mut self, code: &str) -> Option<Id> {
        let node = match code {
            "sr" => return self.scoped_name(),
            "nw" | "na" => return self.allocation(),
            "fl" | "fr" | "fL" | "fR" => return self.fold(code),
            "rq" | "rQ" => return self.requirements(code),
            "sp" => Node::Expansion(self.expression()?),
            "sZ" => Node::PackSize(self.expression()?),
            "cl" => {
                let mut callee = self.expression()?;
                if let Node::Encoding { name, .. } = self.nodes[callee] {
                    callee = name;
                }
                Node::Format("$(#)", vec![callee, self.list("E", Self::expression)?])
            }
            "cv" => match (self.type_()?, self.eat("_")) {
                (target, true) => {
                    Node::Format("(#)(#)", vec![target, self.list("E", Self::expression)?])
                }
                (target, false) => Node::Format("(#)$", vec![target, self.expression()?]),
            },
            _ => match operators::find(code)? {
                (sign, 1) => {
                    let mut operand = self.expression()?;
                    if let Node::Encoding { name, function } = self.nodes[operand]
                        && let Node::Function { qualifiers, .. } = &self.nodes[function]
                        && qualifiers.is_empty()
                        && matches!(self.nodes[name], Node::Scoped(..))
                    {
                        operand = name;
                    }
                    Node::Format("#$", vec![self.text(sign), operand])
                }
                (sign, 2) => Node::Format(
                    "$#$",
                    vec![self.expression()?, self.text(sign), self.expression()?],
                ),
                _ => return None,
            },
        };
        Some(self.add(node))
    }

    fn literal(&mut self) -> Option<Id> {
        if self.eat("_Z") || self.eat("Z") {
            let entity = self.encoding();
            return self.expect("E").and(entity);
        }
        let kind = self.type_()?;
        let sign = if self.eat("n") { "-" } else { "" };
        let digits = self.take_while(|byte| *byte != b'E')?;
        self.expect("E")?;
        let builtin = if let Node::Builtin(name) = self.nodes[kind] { name } else { "" };
        let [sign, value] = [sign, digits].map(|text| self.text(text));
        Some(match (builtin, digits, INTEGERS.iter().find(|(name, _)| *name == builtin)) {
            (_, "", _) => kind,
            (.., Some((_, format))) => self.format(format, [sign, value]),
            ("bool", "0", _) => self.format("false", []),
            ("bool", "1", _) => self.format("true", []),
            ("float" | "double" | "long double" | "__float128", ..) => {
                self.format("(#)#[#]", [kind, sign, value])
            }
            _ => self.format("(#)##", [kind, sign, value]),
        })
    }

    fn function_parameter(&mut self) -> Option<Id> {
        if self.take(2)? == "fL" {
            self.number().and_then(|_| self.expect("p"))?;
        }
        self.qualifiers()?;
        let number = Node::Number(self.index(10)? + 1);
        let children = [self.text("#"), self.add(number)];
        let parameter = self.format("{parm##}", children);
        Some(self.add(Node::Primary(parameter)))
    }

    fn scoped_name(&mut self) -> Option<Id> {
        let is_path = self.peek()[0].is_ascii_digit() && !self.has_old_scopes;
        let scope = if is_path { self.path(false) } else { self.type_() }?;
        self.unresolved_name(Some(scope))
    }

    fn unresolved_name(&mut self, scope: Option<Id>) -> Option<Id> {
        let mut name = match self.eat("dn") {
            true if self.peek()[0].is_ascii_digit() => self.regular(("~#", "n")),
            true => self.regular(("~#", "t")),
            false => self.unqualified_name(),
        }?;
        if let Some(scope) = scope {
            name = self.add(Node::Scoped(scope, name));
        }
        self.with_arguments(name)
    }

    fn allocation(&mut self) -> Option<Id> {
        let place = self.until("_", Self::expression)?;
        let place = match place.is_empty() {
            true => self.text(""),
            false => {
                let place = self.add(Node::List(place));
                self.format("(#) ", [place])
            }
        };
        let made = self.type_()?;
        let value = match self.choose(&[("E", ("", "")), ("pi", ("(#)", "l"))]) {
            Some(form) => self.regular(form),
            None => self.expression(),
        }?;
        Some(self.format("new ###", [place, made, value]))
    }

    fn fold(&mut self, code: &str) -> Option<Id> {
        let (sign, _) = self.take(2).and_then(operators::find)?;
        let (sign, first) = (self.text(sign), self.expression()?);
        Some(match code {
            "fl" => self.format("(...#$)", [sign, first]),
            "fr" => self.format("($#...)", [first, sign]),
            _ => self
                .expression()
                .map(|second| self.format("($#...#$)", [first, sign, sign, second]))?,
        })
    }

    /// They occur in constraints, which are not printed.
    fn requirements(&mut self, code: &str) -> Option<Id> {
        if code == "rQ" {
            self.until("_", Self::type_)?;
        }
        self.until("E", |parser| match parser.take(1)? {
            "T" => parser.type_(),
            "Q" => parser.expression(),
            "X" => {
                let expression = parser.expression()?;
                parser.eat("N");
                if parser.eat("R") { Some(parser.name()?.0) } else { Some(expression) }
            }
            _ => None,
        })?;
        Some(self.text("requires {...}"))
    }
}
