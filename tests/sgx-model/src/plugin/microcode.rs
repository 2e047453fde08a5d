//! Guest instructions that do for the model what the plugin interface cannot.
//!
//! They run in ring 0 with interrupts off, on the stack of the event's frame:
//!
//! ```text
//! frame.at        rip, cs, rflags, rsp, ss
//! frame.at - 8    an error code, or the turns of the delay
//! frame.at - 520  an FXSAVE image, whose last 48 bytes are free for our use
//! ```
//!
//! Their page is mapped in the range that Linux leaves to hypervisors and never looks at.

use std::sync::Once;

use super::frame::Frame;
use crate::arch::{AddressSpace, FxState, Linear, PAGE_SIZE, Physical};

const START: Linear = Linear(0xffff_8000_0000_0000);

#[rustfmt::skip]
const CODE: &[u8] = &[
    // RESTORE_STATE:
    0x48, 0x0f, 0xae, 0x0c, 0x24,                   // fxrstor64 [rsp]
    0x48, 0x8d, 0xa4, 0x24, 0x00, 0x02, 0x00, 0x00, // lea rsp, [rsp + 512]
    // DELAY:
    0x48, 0xff, 0x0c, 0x24,                         // dec qword ptr [rsp]
    0x75, 0xfa,                                     // jnz DELAY
    0x48, 0x8d, 0x64, 0x24, 0x08,                   // lea rsp, [rsp + 8]
    // RETURN:
    0x48, 0xcf,                                     // iretq
    // SAVE_STATE:
    0x48, 0x0f, 0xae, 0x04, 0x24,                   // fxsave64 [rsp]
    // STATE_SAVED:
    0x48, 0x0f, 0xae, 0x0c, 0x24,                   // fxrstor64 [rsp]
    0x48, 0x8b, 0xa4, 0x24, 0xf0, 0x01, 0x00, 0x00, // mov rsp, [rsp + NEXT_STACK]
    0xc3,                                           // ret
];

const RESTORE_STATE: Linear = START;
const DELAY: Linear = Linear(START.0 + 13);
const RETURN: Linear = Linear(START.0 + 24);
const SAVE_STATE: Linear = Linear(START.0 + 26);
/// The model takes the saved state here, and leaves the synthetic state in its place.
pub const STATE_SAVED: Linear = Linear(START.0 + 31);

const IMAGE_BELOW_FRAME: u64 = 520;
const NEXT_STACK: u64 = 496;
const INSTRUCTIONS_PER_TURN: u64 = 2;
/// Present and accessed; neither writable nor open to user mode.
const TABLE_ENTRY: u64 = 0x21;

/// Where the CPU goes on, and with which stack pointer.
pub struct Jump {
    pub rip: Linear,
    pub rsp: Linear,
}

/// Four pages of reserved RAM: the code, then the three page tables that lead to it.
pub struct Microcode {
    pages: Physical,
    loaded: Once,
}

impl Microcode {
    pub fn new(pages: Physical) -> Self {
        Self { pages, loaded: Once::new() }
    }

    /// Where `address` lies, if it is in the microcode.
    pub fn locate(&self, address: Linear) -> Option<Physical> {
        (address.page() == START).then(|| self.pages + address.offset_in_page())
    }

    /// Makes the code reachable from this address space.
    pub fn map(&self, kernel: &AddressSpace) {
        let page = |index: u64| self.pages + index * PAGE_SIZE;
        self.loaded.call_once(|| {
            kernel.memory.write(page(0), CODE);
            for table in 1..=3 {
                kernel.memory.set_word(page(table), page(table - 1).0 | TABLE_ENTRY);
            }
        });
        let (slot, entry) =
            (kernel.top_table() + (START.0 >> 39 & 511) * 8, page(3).0 | TABLE_ENTRY);
        match kernel.memory.word(slot) {
            0 => kernel.memory.set_word(slot, entry),
            found => assert_eq!(found, entry, "the guest uses the microcode's address"),
        }
    }
}

/// The word to put below a frame, for a delay of `instructions`.
pub fn delay_turns(instructions: u64) -> u64 {
    (instructions / INSTRUCTIONS_PER_TURN).max(1)
}

/// Returns through `frame` at once.
pub fn resume(frame: &Frame) -> Jump {
    Jump { rip: RETURN, rsp: frame.at }
}

/// Returns after the delay. Interrupts that fall due meanwhile are taken at the frame's rip.
pub fn delay_and_resume(frame: &Frame) -> Jump {
    Jump { rip: DELAY, rsp: frame.at - 8 }
}

/// Loads `state`, and goes on as [`delay_and_resume`].
pub fn restore_and_resume(kernel: &AddressSpace, frame: &Frame, state: &FxState) -> Jump {
    store(kernel, image(frame), &state.0);
    Jump { rip: RESTORE_STATE, rsp: image(frame) }
}

/// Saves x87 and SSE state, and comes to [`STATE_SAVED`].
pub fn save_state(frame: &Frame) -> Jump {
    Jump { rip: SAVE_STATE, rsp: image(frame) }
}

pub fn saved_state(kernel: &AddressSpace, frame: &Frame) -> FxState {
    FxState(kernel.read(image(frame)).expect("the CPU has just written this stack"))
}

/// From [`STATE_SAVED`], loads `state` and makes the jump. The frame must have been written.
pub fn restore_and_jump(kernel: &AddressSpace, frame: &Frame, state: &FxState, jump: Jump) {
    let return_address = jump.rsp - 8;
    store(kernel, image(frame), &state.0);
    store(kernel, image(frame) + NEXT_STACK, &return_address.0.to_le_bytes());
    store(kernel, return_address, &jump.rip.0.to_le_bytes());
}

fn image(frame: &Frame) -> Linear {
    frame.at - IMAGE_BELOW_FRAME
}

fn store(kernel: &AddressSpace, at: Linear, bytes: &[u8]) {
    kernel.write(at, bytes).expect("Linux's entry stacks are a page or more");
}
