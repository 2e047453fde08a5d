//! The names of the kernel's functions, for samples that are ranked once or again and again.

use std::ops::Range;

use sgxprof_core::addr::Addr;
use sgxprof_os::kernel::KernelSymbols;

pub trait KernelNames {
    /// The function at each of the `sorted` addresses.
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<&str>>;
}

/// Each call goes through all symbols.
impl KernelNames for KernelSymbols {
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<&str>> {
        self.names(sorted.iter().copied()).collect()
    }
}

/// It takes a while to build, and then answers quickly.
#[derive(Default)]
pub struct KernelIndex {
    /// Each function's code and its part of `names`, in the order of their addresses.
    functions: Vec<(Range<Addr>, Range<usize>)>,
    names: String,
}

impl KernelIndex {
    pub fn new(symbols: &KernelSymbols) -> Self {
        let (mut index, mut ranges) = (Self::default(), symbols.ranges(|_| true));
        ranges.retain(|code| !code.is_empty());
        for (name, code) in symbols.names(ranges.iter().map(|code| code.start)).zip(&ranges) {
            let Some(name) = name else { continue };
            let start = index.names.len();
            index.names += name;
            index.functions.push((code.clone(), start..index.names.len()));
        }
        index
    }
}

impl KernelNames for KernelIndex {
    fn names_at(&self, sorted: &[Addr]) -> Vec<Option<&str>> {
        let name_at = |at: &Addr| {
            let later = self.functions.partition_point(|(code, _)| code.start <= *at);
            let (code, name) = &self.functions[later.checked_sub(1)?];
            code.contains(at).then(|| &self.names[name.clone()])
        };
        sorted.iter().map(name_at).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_gives_the_names_that_the_list_does() {
        let list = "100 T first\n200 t alias\n200 t second\n300 D data\n400 T _end\n";
        let symbols = KernelSymbols(list.into());
        let addresses = [0xff, 0x100, 0x1ff, 0x200, 0x300, 0x400].map(Addr);
        let expected = [None, Some("first"), Some("first"), Some("second"), None, None];
        assert_eq!(symbols.names_at(&addresses), expected);
        assert_eq!(KernelIndex::new(&symbols).names_at(&addresses), expected);
    }
}
