//! Captures that the workers have finished, for the merger to fill again. Allocating and moving a
//! new one for each sample would cost the target 3% more.

use parking_lot::Mutex;

use super::program::MergedCapture;

/// It is enough for one round of ten busy CPUs.
const MAX_SPARE: usize = 512;
/// A capture that has grown larger than this is not kept.
const MAX_KEPT_FRAMES: usize = 256;

#[derive(Default)]
pub(super) struct SpareCaptures(
    #[expect(clippy::vec_box, reason = "they travel boxed")] Vec<Box<MergedCapture>>,
);

impl SpareCaptures {
    pub fn keep(&mut self, merged: Box<MergedCapture>) {
        let capture = &merged.capture;
        if self.0.len() < MAX_SPARE
            && capture.frames.capacity() <= MAX_KEPT_FRAMES
            && capture.interpreted.frames.capacity() <= MAX_KEPT_FRAMES
            && capture.interpreted.copied.0.capacity() == 0
            && capture.bytes.capacity() == 0
        {
            self.0.push(merged);
        }
    }

    /// It still holds an earlier sample.
    pub fn take(&mut self, shared: &Mutex<Self>) -> Box<MergedCapture> {
        if self.0.is_empty() {
            std::mem::swap(self, &mut shared.lock());
        }
        self.0.pop().unwrap_or_default()
    }

    pub fn hand_over(&mut self, shared: &Mutex<Self>) {
        let shared = &mut shared.lock().0;
        self.0.truncate(MAX_SPARE - shared.len());
        shared.append(&mut self.0);
    }
}
