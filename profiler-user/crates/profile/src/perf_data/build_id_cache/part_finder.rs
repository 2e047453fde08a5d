//! Looks for the other parts of images' DWARF while a recording runs.
//!
//! That can mean thousands of files, so no sample waits for it. It has a thread of its own, because
//! the one that writes the cache has only the rights of the user behind sudo.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use sgxprof_core::image::Image;

use crate::debug_info::{Part, PartSearch};

/// The copies of other images wait meanwhile. A report and a pack look for what is left themselves.
const MAX_SEARCH_TIME: Duration = Duration::from_secs(10);

/// An image, the names of the parts that are not wanted, and where the others go.
type Request = (Arc<Image>, HashSet<String>, mpsc::SyncSender<Part>);

pub struct PartFinder(mpsc::Sender<Request>);

impl PartFinder {
    /// The search has the rights of the calling thread, as far as the target has them too.
    pub fn start() -> io::Result<Self> {
        let (requests, todo) = mpsc::channel::<Request>();
        thread::Builder::new().name("sgxprof-dwarf".into()).spawn(move || {
            for (image, known, parts) in todo {
                if let Some(search) = PartSearch::new(&image, [], None) {
                    search.collect(
                        |name| known.contains(name),
                        MAX_SEARCH_TIME,
                        |part| parts.send(part).is_ok(),
                    );
                }
            }
        })?;
        Ok(Self(requests))
    }

    /// The search ends when the result is dropped.
    pub fn find(&self, image: &Arc<Image>, known: HashSet<String>) -> mpsc::IntoIter<Part> {
        let (sender, parts) = mpsc::sync_channel(4);
        // If the thread is gone, there are no parts.
        let _ = self.0.send((Arc::clone(image), known, sender));
        parts.into_iter()
    }
}
