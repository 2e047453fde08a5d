//! Carries captures from one reader to the collector, without a lock or an allocation.
//!
//! Each variable-length field of a capture has a ring of its own. The header goes last, so that
//! whoever sees a header finds the rest.

use rtrb::{Consumer, Producer, RingBuffer};
use sgxprof_core::addr::PAGE;
use sgxprof_core::interpreter::RawFrame;
use sgxprof_core::sampler::{Capture, CaptureHeader, StackCopy, StackPart};
use sgxprof_core::unwind::NativeFrame;
use sgxprof_ebpf::events::Poll;

const CAPTURES: usize = 4096;
const FRAMES: usize = 64 << 10;
const INTERPRETED_BYTES: usize = 1 << 20;
const COPIES: usize = 2048;
const POLLS: usize = 1024;
const PATH_BYTES: usize = 256 << 10;
/// Stacks are copied only while images load, or for `dwarf`. Only what is in use stays resident.
const BYTES: usize = 16 << 20;
const RELEASED_AT_ONCE: usize = 256 << 10;

/// A header, and the lengths of the other fields.
type QueuedHeader = (CaptureHeader, [u32; 8]);

pub struct Sender {
    headers: Producer<QueuedHeader>,
    parts: Producer<StackPart>,
    frames: Producer<NativeFrame>,
    interpreted: Producer<RawFrame>,
    interpreted_bytes: Producer<u8>,
    copies: Producer<StackCopy>,
    bytes: Producer<u8>,
    polls: Producer<Poll>,
    file_path: Producer<u8>,
}

pub struct Receiver {
    headers: Consumer<QueuedHeader>,
    parts: Consumer<StackPart>,
    frames: Consumer<NativeFrame>,
    interpreted: Consumer<RawFrame>,
    interpreted_bytes: Consumer<u8>,
    copies: Consumer<StackCopy>,
    bytes: Consumer<u8>,
    /// How many of them have been taken, and wait to be released.
    spent: usize,
    polls: Consumer<Poll>,
    file_path: Consumer<u8>,
}

pub fn queue() -> (Sender, Receiver) {
    let headers = RingBuffer::new(CAPTURES);
    let parts = RingBuffer::new(3 * CAPTURES);
    let frames = RingBuffer::new(FRAMES);
    let interpreted = RingBuffer::new(FRAMES);
    let interpreted_bytes = RingBuffer::new(INTERPRETED_BYTES);
    let copies = RingBuffer::new(COPIES);
    let bytes = RingBuffer::new(BYTES);
    let polls = RingBuffer::new(POLLS);
    let file_path = RingBuffer::new(PATH_BYTES);
    (
        Sender {
            headers: headers.0,
            parts: parts.0,
            frames: frames.0,
            interpreted: interpreted.0,
            interpreted_bytes: interpreted_bytes.0,
            copies: copies.0,
            bytes: bytes.0,
            polls: polls.0,
            file_path: file_path.0,
        },
        Receiver {
            headers: headers.1,
            parts: parts.1,
            frames: frames.1,
            interpreted: interpreted.1,
            interpreted_bytes: interpreted_bytes.1,
            copies: copies.1,
            bytes: bytes.1,
            spent: 0,
            polls: polls.1,
            file_path: file_path.1,
        },
    )
}

impl Sender {
    /// Sends all of the capture, or for lack of room none of it.
    pub fn send(&mut self, capture: &Capture) -> bool {
        let Capture { header, parts, frames, interpreted, copies, bytes, polls, file_path } =
            capture;
        let lengths = [
            parts.len(),
            frames.len(),
            interpreted.frames.len(),
            interpreted.copied.0.len(),
            copies.len(),
            bytes.len(),
            polls.len(),
            file_path.len(),
        ];
        !self.headers.is_full()
            && fits(&self.parts, parts)
            && fits(&self.frames, frames)
            && fits(&self.interpreted, &interpreted.frames)
            && fits(&self.interpreted_bytes, &interpreted.copied.0)
            && fits(&self.copies, copies)
            && fits(&self.bytes, bytes)
            && fits(&self.polls, polls)
            && fits(&self.file_path, file_path)
            && put(&mut self.parts, parts)
            && put(&mut self.frames, frames)
            && put(&mut self.interpreted, &interpreted.frames)
            && put(&mut self.interpreted_bytes, &interpreted.copied.0)
            && put(&mut self.copies, copies)
            && put(&mut self.bytes, bytes)
            && put(&mut self.polls, polls)
            && put(&mut self.file_path, file_path)
            && self.headers.push((*header, lengths.map(|len| len as u32))).is_ok()
    }

    /// Whether the largest copies of a capture would fit.
    pub fn has_room_for_copies(&self) -> bool {
        self.copies.slots() >= Capture::MAX_PARTS
            && self.bytes.slots() >= Capture::MAX_PARTS * sgxprof_core::sampler::MAX_COPY_BYTES
    }

    /// Whether the collector should come before its next round is due.
    pub fn is_filling(&self) -> bool {
        self.headers.slots() < CAPTURES * 3 / 4
            || self.frames.slots() < FRAMES * 3 / 4
            || self.interpreted.slots() < FRAMES * 3 / 4
            || self.interpreted_bytes.slots() < INTERPRETED_BYTES * 3 / 4
            || self.bytes.slots() < BYTES * 3 / 4
            || self.file_path.slots() < PATH_BYTES * 3 / 4
    }
}

impl Receiver {
    pub fn peek(&self) -> Option<&CaptureHeader> {
        self.headers.peek().ok().map(|(header, _)| header)
    }

    /// Moves the oldest capture into `into`, if there is one.
    pub fn receive(&mut self, into: &mut Capture) -> bool {
        let Ok((header, lengths)) = self.headers.pop() else { return false };
        let [parts, frames, interpreted, interpreted_bytes, copies, bytes, polls, path] = lengths;
        into.header = header;
        take(&mut self.parts, parts, &mut into.parts);
        take(&mut self.frames, frames, &mut into.frames);
        take(&mut self.interpreted, interpreted, &mut into.interpreted.frames);
        take(&mut self.interpreted_bytes, interpreted_bytes, &mut into.interpreted.copied.0);
        take(&mut self.copies, copies, &mut into.copies);
        self.take_bytes(bytes as usize, &mut into.bytes);
        take(&mut self.polls, polls, &mut into.polls);
        take(&mut self.file_path, path, &mut into.file_path);
        true
    }

    fn take_bytes(&mut self, len: usize, into: &mut Vec<u8>) {
        into.clear();
        if len == 0 {
            return;
        }
        let mut chunk =
            self.bytes.read_chunk(self.spent + len).expect("they are sent before their header");
        let (first, second) = chunk.as_mut_slices();
        into.extend_from_slice(first.get(self.spent..).unwrap_or_default());
        into.extend_from_slice(&second[self.spent.saturating_sub(first.len())..]);
        self.spent += len;
        if self.spent >= RELEASED_AT_ONCE {
            release(first);
            release(second);
            chunk.commit_all();
            self.spent = 0;
        }
    }
}

/// Gives the whole pages of `bytes` back to the kernel, which makes them zeros.
fn release(bytes: &mut [u8]) {
    let skip = bytes.as_ptr().align_offset(PAGE as usize).min(bytes.len());
    let pages = bytes[skip..].as_chunks_mut::<{ PAGE as usize }>().0.as_flattened_mut();
    // SAFETY: the pages are private memory that we may write, and zeros are bytes like any other.
    unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTNEED) };
}

fn fits<T>(ring: &Producer<T>, items: &[T]) -> bool {
    items.is_empty() || items.len() <= ring.slots()
}

fn put<T: Copy>(ring: &mut Producer<T>, items: &[T]) -> bool {
    items.is_empty() || ring.push_entire_slice(items).is_ok()
}

fn take<T: Copy>(ring: &mut Consumer<T>, len: u32, into: &mut Vec<T>) {
    into.clear();
    if len == 0 {
        return;
    }
    let chunk = ring.read_chunk(len as usize).expect("the fields are sent before their header");
    let (first, second) = chunk.as_slices();
    into.extend_from_slice(first);
    into.extend_from_slice(second);
    chunk.commit_all();
}

#[cfg(test)]
mod tests {
    use sgxprof_core::addr::Addr;
    use sgxprof_core::unwind::Pc;

    use super::*;

    #[test]
    fn copies_arrive_whole_while_their_pages_are_released() {
        let ((mut sender, mut receiver), mut random) = (queue(), fastrand::Rng::with_seed(3));
        let (mut received, mut sent) = (Capture::default(), 0);
        while sent < 3 * BYTES {
            let copy = |_| Capture {
                bytes: vec![random.u8(1..); random.usize(..70_000)],
                ..Capture::default()
            };
            let captures = Vec::from_iter((0..5).map(copy));
            assert!(captures.iter().all(|capture| sender.send(capture)));
            for capture in captures {
                assert!(receiver.receive(&mut received) && received.bytes == capture.bytes);
                sent += capture.bytes.len();
            }
        }
    }

    #[test]
    fn a_full_queue_takes_nothing_of_a_capture() {
        let capture = Capture {
            parts: vec![StackPart {
                place: sgxprof_core::place::Place::Enclave,
                frames: 20,
                end: sgxprof_core::sampler::PartEnd::Whole,
            }],
            frames: (0..20).map(|at| Pc::Return(Addr(at)).into()).collect(),
            ..Capture::default()
        };
        let (mut sender, mut receiver) = queue();
        let sent =
            std::iter::repeat_with(|| sender.send(&capture)).take_while(|sent| *sent).count();
        let mut received = Capture::default();
        for _ in 0..sent {
            assert!(receiver.receive(&mut received));
            assert_eq!((&received.parts, &received.frames), (&capture.parts, &capture.frames));
        }
        assert!(sent > 1000 && !receiver.receive(&mut received));
    }
}
