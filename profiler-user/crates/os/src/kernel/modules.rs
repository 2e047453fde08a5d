//! The kernel's modules, and their symbols.
//!
//! A module lies elsewhere after each boot, but its functions keep their distances from its start. So
//! its names go into a file of their own, which serves every recording of that module.

use std::fs;
use std::ops::Range;

use sgxprof_core::addr::{Addr, ElfAddr, FileOffset, PAGE};
use sgxprof_core::image::{BuildId, Extent, stub};

use super::{KernelSymbols, is_code, module_of, parse};

/// These are listed like modules. Their code comes and goes, and nothing tells its length.
const NO_MODULES: [&str; 3] = ["[bpf]", "[__builtin__ftrace]", "[__builtin__kprobes]"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// It stands in brackets, as perf writes it.
    pub name: String,
    /// It begins with the module's code, and may go beyond that.
    pub range: Range<Addr>,
}

impl Module {
    /// Where its code begins in its file of names.
    pub const CODE_AT: FileOffset = FileOffset(PAGE);

    /// They are sorted by address. There are none if the kernel hides its addresses.
    pub fn loaded() -> Vec<Self> {
        Self::parse(&fs::read_to_string("/proc/modules").unwrap_or_default())
    }

    fn parse(list: &str) -> Vec<Self> {
        let module = |line: &str| {
            let mut words = line.split(' ');
            let (name, size) = (words.next()?, words.next()?.parse().ok()?);
            let start = words.nth(3)?.parse().ok().filter(|start| *start != Addr(0))?;
            Some(Self { name: format!("[{name}]"), range: start..start.plus(size) })
        };
        let mut all = Vec::from_iter(list.lines().filter_map(module));
        all.sort_by_key(|module| module.range.start);
        // From Linux 6.4 on, the size includes data that lies elsewhere.
        for next in 1..all.len() {
            all[next - 1].range.end = all[next - 1].range.end.min(all[next].range.start);
        }
        all
    }

    pub fn build_id(&self) -> Option<BuildId> {
        let folder = self.name.trim_matches(['[', ']']);
        let notes = fs::read(format!("/sys/module/{folder}/notes/.note.gnu.build-id")).ok()?;
        BuildId::in_notes(&notes, 4)
    }

    /// The id of its file of names. The kernel decides how a module is laid out.
    pub fn id(&self) -> BuildId {
        let read = |path: &str| fs::read(path).ok().filter(|bytes| !bytes.is_empty());
        let kernel = read("/sys/kernel/notes").and_then(|notes| BuildId::in_notes(&notes, 4));
        let ids = self.build_id().zip(kernel);
        let (name, start) = (self.name.as_bytes(), self.range.start.0.to_le_bytes());
        match ids {
            Some((own, kernel)) => BuildId::derived(&[name, own.bytes(), kernel.bytes()]),
            None => {
                let boot = read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
                BuildId::derived(&[name, &start, &boot])
            }
        }
    }

    /// The loaded module that has this name and id.
    pub fn find(name: &str, id: &BuildId) -> Option<Self> {
        Self::loaded().into_iter().find(|module| module.name == name && module.id() == *id)
    }

    /// Returns `None` if `symbols` have no function of it.
    pub fn as_elf(&self, id: &BuildId, symbols: &KernelSymbols) -> Option<Vec<u8>> {
        let lines = Vec::from_iter(symbols.0[symbols.own_len()..].lines());
        let function = |[line, next]: &[&'_ str; 2]| {
            let (start, ..) = parse(line).filter(is_code)?;
            let is_own = module_of(line) == Some(&self.name) && self.range.contains(&start);
            let at = ElfAddr(Self::CODE_AT.0 + start.above(self.range.start)?);
            is_own.then_some((at, parse(next)?.0.above(start)?))
        };
        let functions = lines.array_windows().filter_map(|pair| {
            let (at, len) = function(pair)?;
            Some((parse(pair[0])?.2.as_bytes(), at, len))
        });
        let functions = Vec::from_iter(functions);
        let (_, last, last_len) = functions.last()?;
        let (offset, address) = (Self::CODE_AT, ElfAddr(Self::CODE_AT.0));
        let len = last.plus(*last_len).above(address)?;
        Some(stub::names_only(id, Extent { offset, address, len }, &functions))
    }
}

/// Sorts the lines that follow the kernel's own in `/proc/kallsyms`. A function reaches up to the
/// next line, so a line of data is added where it might otherwise take in unlisted code.
pub(super) fn sorted_lines(last_of_kernel: Addr, text: &str) -> String {
    let symbols = text.lines().filter_map(|line| Some((parse(line)?, module_of(line)?)));
    let mut symbols = Vec::from_iter(symbols.filter(|((start, ..), _)| *start > last_of_kernel));
    symbols.sort_by_key(|((start, ..), _)| *start);
    let end = |at: Addr| format!("{:x} d end\t[]\n", at.0);
    let mut lines = end(last_of_kernel);
    for (index, (symbol @ (start, _, name), module)) in symbols.iter().enumerate() {
        if !is_code(symbol) || NO_MODULES.contains(module) {
            lines += &end(*start);
            continue;
        }
        lines += &format!("{:x} t {name}\t{module}\n", start.0);
        let (next, page_end) = (symbols.get(index + 1), start.plus(1).page_end());
        let goes_on =
            |(next, owner): &(_, &str)| (is_code(next) && owner == module) || next.0 <= page_end;
        if !next.is_some_and(goes_on) {
            lines += &end(page_end);
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::{Content, Image};

    use super::*;

    #[test]
    fn a_modules_functions_have_names_and_take_in_no_other_code() {
        let symbols = KernelSymbols::with_modules(
            "100 T own\n200 T _einittext\n9100 t last\t[a]\n7000 t other\t[b]\n8000 T first\t[a]\n\
             f000 d data\t[a]\nc000 t bpf_prog_1\t[bpf]\n"
                .into(),
        );
        let addresses = [0x100, 0x300, 0x7fff, 0x9000, 0x9100, 0xa000, 0xc010].map(Addr);
        let found = Vec::from_iter(symbols.functions(addresses.into_iter()));
        let [a, b] = [Some("[a]"), Some("[b]")];
        let named = [("own", None), ("other", b), ("first", a), ("last", a)].map(Some);
        assert_eq!(found, [named[0], None, named[1], named[2], named[3], None, None]);

        let modules = Module::parse(
            "a 16384 0 - Live 0x8000\nb 8192 1 a, Live 0x7000 (E)\nc 1 0 - Live 0x0\n",
        );
        let ranges = Vec::from_iter(modules.iter().map(|module| module.range.clone()));
        assert_eq!(ranges, [Addr(0x7000)..Addr(0x8000), Addr(0x8000)..Addr(0xc000)]);
        let file = Content::Generated(modules[1].as_elf(&BuildId::new(b"id"), &symbols).unwrap());
        let in_elf = Image::load("[a]".into(), file, |_| None).unwrap().symbols;
        let name = |at| in_elf.at(ElfAddr(at)).map(|symbol| in_elf.name(symbol));
        assert_eq!(
            [0x1000, 0x2100, 0x3000].map(name),
            [Some("first".into()), Some("last".into()), None]
        );
        assert_eq!(symbols.without_modules().0, "100 T own\n200 T _einittext\n");
    }
}
