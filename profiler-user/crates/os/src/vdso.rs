//! The vDSO, which is the same in every 64-bit process of one kernel.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use sgxprof_core::image::{Content, Image, VDSO};
use sgxprof_core::mapping::Backing;

use crate::procfs;

pub fn own_vdso() -> Option<Arc<Image>> {
    let mut mappings = procfs::mappings(procfs::own_pid()).into_iter();
    let (vdso, _) = mappings.find(|(mapping, _)| mapping.backing == Backing::Vdso)?;
    let mut bytes = vec![0; vdso.range.end.above(vdso.range.start)? as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, vdso.range.start.0).ok()?;
    Image::load(VDSO.into(), Content::Generated(bytes), |_| None).ok().map(Arc::new)
}
