//! The names of the routines that share a blob, such as `call_stub` and those that copy arrays.
//!
//! The JVM keeps a list of them, which only libjvm's full symbol table leads to.

use std::ops::Range;

use super::fields;
use crate::addr::Addr;
use crate::memory::Memory;

pub const LIST_SYMBOL: &str = "_ZN12StubCodeDesc5_listE";

const MAX_ROUTINES: usize = 4096;

#[derive(Default)]
pub struct StubRoutines {
    list: Option<Addr>,
    /// The newest entry that has been read. The list grows at its head.
    newest: u64,
    /// The code of each, and the address of its name.
    routines: Vec<(Range<Addr>, Addr)>,
}

impl StubRoutines {
    pub fn new(list: Option<Addr>) -> Self {
        Self { list, ..Self::default() }
    }

    pub fn name_at(&mut self, at: Addr, memory: &dyn Memory) -> Option<String> {
        let head = memory.word(self.list?).ok()?;
        let mut entry = head;
        while entry != self.newest && entry != 0 && self.routines.len() < MAX_ROUTINES {
            let [next, _group, name, start, end]: [u64; 5] = fields::read(Addr(entry), memory)?;
            self.routines.push((Addr(start)..Addr(end), Addr(name)));
            entry = next;
        }
        self.newest = head;
        let (_, name) = self.routines.iter().find(|(code, _)| code.contains(&at))?;
        fields::name(*name, memory)
    }
}
