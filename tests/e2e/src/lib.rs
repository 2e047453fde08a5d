//! The harness of the end-to-end tests: a [`Lab`] runs the profiler, and stock perf reads its file.

mod events;
mod lab;
mod other_user;
mod profile;
mod sample;
mod summary;

pub use events::Event;
pub use lab::{Lab, Recording, counted, fortanix_app, printed};
pub use other_user::{OtherUser, give_to_other_user, without_root};
pub use profile::Profile;
pub use sample::{CpuMode, Frame, Sample};
pub use summary::{Image, Summary};
