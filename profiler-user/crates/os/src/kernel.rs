//! The running kernel's place and symbols.

mod modules;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;

use sgxprof_core::addr::{Addr, ElfAddr, FileOffset};
use sgxprof_core::image::{BuildId, Extent, stub};

pub use self::modules::Module;

pub struct Kernel {
    pub text: Addr,
    /// Modules and eBPF programs begin here, above the kernel's own text.
    pub modules: Addr,
    pub build_id: Option<BuildId>,
}

impl Kernel {
    pub const NAME: &str = "[kernel.kallsyms]";

    /// Whether this is the path of the kernel's mapping.
    pub fn is_named(path: &Path) -> bool {
        path.as_os_str().as_encoded_bytes().starts_with(Self::NAME.as_bytes())
    }

    /// Returns `None` if the kernel hides its addresses.
    pub fn running() -> Option<Self> {
        let lines =
            BufReader::new(File::open("/proc/kallsyms").ok()?).lines().map_while(Result::ok);
        let is_start = |line: &String| line.ends_with(" _text");
        let text = parse(&lines.into_iter().find(is_start)?)?.0;
        let build_id =
            fs::read("/sys/kernel/notes").ok().and_then(|notes| BuildId::in_notes(&notes, 4));
        // They begin lower in a kernel that is built without KASLR.
        const USUAL_MODULES: Addr = Addr(0xffff_ffff_c000_0000);
        let lowest = Module::loaded().first().map(|module| module.range.start);
        let modules =
            lowest.filter(|at| (text..USUAL_MODULES).contains(at)).unwrap_or(USUAL_MODULES);
        (text.0 != 0).then_some(Self { text, modules, build_id })
    }

    /// Returns the running kernel's symbols as an ELF file, if the kernel has this build id.
    pub fn running_as_elf(id: &BuildId) -> Option<Vec<u8>> {
        Self::running()
            .filter(|kernel| kernel.build_id.as_ref() == Some(id))
            .and_then(|_| Self::symbols().as_elf(id))
    }

    /// The kernel's own lines of `/proc/kallsyms`. Those of modules follow, and are left out:
    /// they move with every boot, so a kept copy would give wrong names.
    pub fn symbols() -> KernelSymbols {
        KernelSymbols(fs::read_to_string("/proc/kallsyms").unwrap_or_default()).without_modules()
    }

    /// The addresses of some of the kernel's own symbols, unless it hides them.
    pub fn addresses_of<const N: usize>(names: [&str; N]) -> [Option<Addr>; N] {
        let (mut found, mut line) = ([None; N], String::new());
        let file = Self::running().and_then(|_| File::open("/proc/kallsyms").ok());
        let Some(mut file) = file.map(BufReader::new) else { return found };
        while found.contains(&None) && file.read_line(&mut line).is_ok_and(|len| len > 0) {
            let name = line.trim_end().rsplit(' ').next();
            if let Some(index) = names.iter().position(|wanted| Some(*wanted) == name) {
                found[index] = parse(&line).map(|(address, ..)| address);
            }
            line.clear();
        }
        found
    }

    /// The code of some of the kernel's own functions, in rising order, unless it hides its addresses.
    /// The list is read only as far as the last of them.
    pub fn code_of(names: &[&str]) -> Vec<Range<Addr>> {
        let file = Self::running().and_then(|_| File::open("/proc/kallsyms").ok());
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).lines());
        KernelSymbols::through(names, lines.map_while(Result::ok))
            .ranges(|name| names.contains(&name))
    }

    /// They hold only for as long as no module is loaded or removed.
    pub fn symbols_with_modules() -> KernelSymbols {
        KernelSymbols::with_modules(fs::read_to_string("/proc/kallsyms").unwrap_or_default())
    }
}

/// The lines are in the format of `/proc/kallsyms`, and sorted by address.
#[derive(Default)]
pub struct KernelSymbols(pub String);

impl KernelSymbols {
    fn with_modules(kallsyms: String) -> Self {
        let mut all = Self(kallsyms);
        let others = all.0.split_off(all.own_len());
        if let Some((last, ..)) = all.0.lines().next_back().and_then(parse) {
            all.0 += &modules::sorted_lines(last, &others);
        }
        all
    }

    /// Takes lines up to the one that ends the last of these symbols.
    fn through(names: &[&str], lines: impl Iterator<Item = String>) -> Self {
        let (mut text, mut missing) = (String::new(), names.to_vec());
        for line in lines {
            text.extend([&line, "\n"]);
            if missing.is_empty() {
                break;
            }
            missing.retain(|name| line.rsplit(' ').next() != Some(name));
        }
        Self(text)
    }

    fn own_len(&self) -> usize {
        let line_of = |tab| self.0[..tab].rfind('\n').map_or(0, |end| end + 1);
        self.0.find('\t').map_or(self.0.len(), line_of)
    }

    pub fn without_modules(&self) -> Self {
        Self(self.0[..self.own_len()].into())
    }

    pub fn names(&self, sorted: impl Iterator<Item = Addr>) -> impl Iterator<Item = Option<&str>> {
        self.functions(sorted).map(|function| Some(function?.0))
    }

    /// The function at each of the `sorted` addresses, and its module in brackets.
    pub fn functions(
        &self,
        sorted: impl Iterator<Item = Addr>,
    ) -> impl Iterator<Item = Option<(&str, Option<&str>)>> {
        let mut symbols = self.0.lines().filter_map(|line| Some((parse(line)?, line))).peekable();
        let mut current = None;
        sorted.map(move |address| {
            while let Some(symbol) = symbols.next_if(|((start, ..), _)| *start <= address) {
                current = Some(symbol);
            }
            let (symbol, line) = current.filter(|_| symbols.peek().is_some())?;
            is_code(&symbol).then(|| (symbol.2, module_of(line)))
        })
    }

    /// The code of the functions whose names are wanted, in rising order.
    pub fn ranges(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Range<Addr>> {
        let mut lines = self.0.lines().peekable();
        let mut ranges = Vec::new();
        while let Some(line) = lines.next() {
            if line.rsplit(' ').next().map(without_module).is_some_and(&is_wanted) {
                let symbols =
                    parse(line).filter(is_code).zip(lines.peek().and_then(|next| parse(next)));
                ranges.extend(symbols.map(|((start, ..), (end, ..))| start..end));
            }
        }
        ranges
    }

    /// Returns the same names as an ELF file, which perf takes for the kernel's own. perf 7.3 ignores a
    /// cached list, and would name the addresses by whichever kernel it runs on.
    pub fn as_elf(&self, id: &BuildId) -> Option<Vec<u8>> {
        let symbols: Vec<_> = self.0.lines().filter_map(parse).collect();
        let functions = symbols.array_windows().filter(|[symbol, _]| is_code(symbol));
        let functions: Vec<_> = functions
            .filter_map(|[(start, _, name), (next, ..)]| {
                Some((name.as_bytes(), ElfAddr(start.0), next.above(*start)?))
            })
            .collect();
        let (address, (_, last, last_len)) = (functions.first()?.1, functions.last()?);
        let len = last.plus(*last_len).above(address)?;
        Some(stub::names_only(id, Extent { offset: FileOffset(0), address, len }, &functions))
    }
}

fn is_code((_, kind, _): &(Addr, &str, &str)) -> bool {
    matches!(*kind, "t" | "T" | "w" | "W")
}

fn module_of(line: &str) -> Option<&str> {
    Some(line.split_once('\t')?.1)
}

fn without_module(name: &str) -> &str {
    name.split_once('\t').map_or(name, |(name, _)| name)
}

fn parse(line: &str) -> Option<(Addr, &str, &str)> {
    let (address, rest) = line.split_once(' ')?;
    let (kind, name) = rest.split_once(' ')?;
    Some((Addr(u64::from_str_radix(address, 16).ok()?), kind, without_module(name)))
}

#[cfg(test)]
mod tests {
    use sgxprof_core::image::{Content, Image};

    use super::*;

    #[test]
    fn the_list_is_read_up_to_the_end_of_the_last_wanted_function() {
        let all = "100 T first\n200 t second\n300 t third\n400 T _end\n";
        let read = |names| KernelSymbols::through(names, all.lines().map(String::from)).0;
        assert_eq!(read(&["second", "first"]), "100 T first\n200 t second\n300 t third\n");
        assert_eq!(read(&["first", "absent"]), all);
    }

    #[test]
    fn an_address_outside_the_kernels_functions_has_no_name() {
        let symbols = KernelSymbols("100 T first\n200 t second\n300 D data\n400 T _end\n".into());
        let addresses = [0xff, 0x100, 0x1ff, 0x200, 0x310, 0x9000].map(Addr);
        let names: Vec<_> = symbols.names(addresses.into_iter()).collect();
        assert_eq!(names, [None, Some("first"), Some("first"), Some("second"), None, None]);

        assert_eq!(symbols.ranges(|name| name != "first"), [Addr(0x200)..Addr(0x300)]);

        let file = Content::Generated(symbols.as_elf(&BuildId::new(b"id")).unwrap());
        let in_elf = Image::load("vmlinux".into(), file, |_| None).unwrap().symbols;
        let name = |at: Addr| in_elf.at(ElfAddr(at.0)).map(|symbol| in_elf.name(symbol));
        assert!(addresses.map(name).iter().map(Option::as_deref).eq(names));
    }
}
