//! Which enclaves a stack passes through. It can be several, since an OCALL may enter another.

use std::ops::Index;

use indexmap::IndexSet;
use sgxprof_core::addr::Addr;

/// An index into [`EnclaveSets`]. The default is the set of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EnclaveSetId(u32);

/// Sets of enclaves, which are known by their bases within the process of the sample.
#[derive(Debug, Default)]
pub struct EnclaveSets(IndexSet<Vec<Addr>>);

impl EnclaveSets {
    /// `bases` may be in any order, and may repeat.
    pub fn add(&mut self, bases: &mut Vec<Addr>) -> EnclaveSetId {
        if bases.is_empty() {
            return EnclaveSetId::default();
        }
        bases.sort_unstable();
        bases.dedup();
        let known = self.0.get_index_of(bases);
        EnclaveSetId(known.unwrap_or_else(|| self.0.insert_full(bases.clone()).0) as u32 + 1)
    }
}

impl Index<EnclaveSetId> for EnclaveSets {
    type Output = [Addr];

    fn index(&self, id: EnclaveSetId) -> &[Addr] {
        id.0.checked_sub(1).map_or(&[], |index| &self.0[index as usize])
    }
}
