//! The EPC pages that were moved for one enclave, by what was going on at the time.

use derive_more::AddAssign;
use serde::{Deserialize, Serialize};

#[derive(AddAssign, Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct PageIns {
    pub running: u64,
    pub building: u64,
    /// The page-ins that our own reads have caused.
    pub profiler: u64,
}

#[derive(AddAssign, Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Evictions {
    pub running: u64,
    pub building: u64,
}
