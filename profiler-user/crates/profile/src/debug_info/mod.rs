//! The files that hold an image's debug information: how they are read, and where they are found.
//!
//! An image's DWARF is in its own file or in a separate debug file. Either may leave *parts* of it to
//! further files. `dwz` moves what several programs have in common into a shared file. With split
//! DWARF, each unit keeps only its lines and addresses. The rest is in its `.dwo` file, or in a `.dwp`
//! package of all those.

mod debuginfod;
mod file;
mod links;
mod package;
mod parts;
mod section;

pub use debuginfod::Debuginfod;
pub use file::{DwarfFile, DwarfSections, DwarfUnit};
pub use links::{SharedLink, SplitLink};
pub use parts::{Part, PartSearch, SplitFiles, SplitUnit};
pub use section::DwarfSection;
