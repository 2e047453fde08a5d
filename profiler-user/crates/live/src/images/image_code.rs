//! An image's machine code, for the unwind rules that are worked out from it.

use std::ops::Range;

use sgxprof_core::addr::ElfAddr;
use sgxprof_core::image::Image;
use sgxprof_core::unwind::ImageCode;

pub(super) struct CodeOf<'a>(pub &'a Image);

impl ImageCode for CodeOf<'_> {
    fn read_code(&self, at: ElfAddr, into: &mut [u8]) -> Option<()> {
        self.0.read(at, into)
    }

    /// Sections come first, since older linkers put constants into the segment of code too.
    fn code_ranges(&self) -> Vec<Range<ElfAddr>> {
        let Image { content, headers, .. } = self.0;
        let Some(source) = content.source() else { return Vec::new() };
        match headers.sections(source).map(|sections| Vec::from_iter(sections.code())) {
            Ok(sections) if !sections.is_empty() => sections,
            _ => headers.code().map(|code| code.addresses()).collect(),
        }
    }
}
