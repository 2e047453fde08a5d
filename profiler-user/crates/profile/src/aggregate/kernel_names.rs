//! The names of the kernel's functions, for samples that are ranked once or again and again.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_os::kernel::KernelSymbols;

/// A function's name, and its module in brackets if it is not the kernel's own.
pub type KernelName<'a> = (&'a str, Option<&'a str>);

pub trait KernelNames {
    /// The function at each of the `sorted` addresses.
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<KernelName<'_>>>;
}

/// Each call goes through all symbols.
impl KernelNames for KernelSymbols {
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<KernelName<'_>>> {
        self.functions(sorted.iter().copied()).collect()
    }
}

/// It takes a while to build, and then answers quickly.
#[derive(Default)]
pub struct KernelIndex {
    /// Each function's code and its part of `names`, in the order of their addresses.
    functions: Vec<(Range<Addr>, Range<usize>)>,
    /// A module follows its function's name after a tab.
    names: String,
}

impl KernelIndex {
    pub fn new(symbols: &KernelSymbols) -> Self {
        let (mut index, mut ranges) = (Self::default(), symbols.ranges(|_| true));
        ranges.retain(|code| !code.is_empty());
        for (name, code) in symbols.functions(ranges.iter().map(|code| code.start)).zip(&ranges) {
            let Some((name, module)) = name else { continue };
            let start = index.names.len();
            index.names += name;
            index.names.extend(module.into_iter().flat_map(|module| ["\t", module]));
            index.functions.push((code.clone(), start..index.names.len()));
        }
        index
    }
}

impl KernelNames for KernelIndex {
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<KernelName<'_>>> {
        let name_at = |at: &Addr| {
            let later = self.functions.partition_point(|(code, _)| code.start <= *at);
            let (code, name) = &self.functions[later.checked_sub(1)?];
            let mut parts = self.names[name.clone()].split('\t');
            Some((parts.next().filter(|_| code.contains(at))?, parts.next()))
        };
        sorted.iter().map(name_at).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_gives_the_names_that_the_list_does() {
        let list = "100 T first\n200 t alias\n200 t second\t[fat]\n300 D data\n400 T _end\n";
        let symbols = KernelSymbols(list.into());
        let addresses = [0xff, 0x100, 0x1ff, 0x200, 0x300, 0x400].map(Addr);
        let first = Some(("first", None));
        let expected = [None, first, first, Some(("second", Some("[fat]"))), None, None];
        assert_eq!(symbols.names_at(&addresses), expected);
        assert_eq!(KernelIndex::new(&symbols).names_at(&addresses), expected);
    }
}
