//! How a 64-bit CPU enters the kernel: the frame that it pushes, and the table of handlers.

use crate::arch::{AddressSpace, Fields, Linear, Privilege, Registers, Vector};

/// Linux keeps its interrupt descriptor table here, with or without KASLR. A plugin cannot read IDTR.
const IDT: Linear = Linear(0xffff_fe00_0000_0000);
const GATE_SIZE: usize = 16;
const EXCEPTION_VECTORS: u8 = 32;

/// What IRETQ pops.
#[derive(Clone, Debug)]
pub struct Frame {
    /// Where it lies. An error code comes below that.
    pub at: Linear,
    pub rip: u64,
    pub rflags: u64,
    pub rsp: u64,
    cs: u64,
    ss: u64,
}

impl Frame {
    /// The frame that was just pushed, and its error code.
    pub fn read(kernel: &AddressSpace, rsp: Linear) -> (Self, Option<u32>) {
        // The CPU aligns the stack to 16 bytes, and pushes five words or six.
        let has_code = rsp.0.is_multiple_of(16);
        let at = rsp + if has_code { 8 } else { 0 };
        let bytes: [u8; 48] = kernel.read(at - 8).expect("the CPU has just written this stack");
        let [code, rip, cs, rflags, rsp, ss] = std::array::from_fn(|index| bytes.u64(8 * index));
        (Self { at, rip, rflags, rsp, cs, ss }, has_code.then_some(code as u32))
    }

    /// Makes the frame return to `registers`, and puts `below` under it.
    pub fn write(&self, kernel: &AddressSpace, registers: &Registers, below: u64) {
        let words = [below, registers.rip, self.cs, registers.rflags, registers.rsp, self.ss];
        let written = kernel.write(self.at - 8, words.map(u64::to_le_bytes).as_flattened());
        written.expect("the CPU has just written this stack");
    }

    pub fn set_rflags(&self, kernel: &AddressSpace, rflags: u64) {
        let written = kernel.write(self.at + 16, &rflags.to_le_bytes());
        written.expect("the CPU has just written this stack");
    }

    /// The privilege of the code that was interrupted.
    pub fn privilege(&self) -> Privilege {
        if self.cs & 3 == 3 { Privilege::User } else { Privilege::Kernel }
    }
}

/// The kernel's handler for `vector`, or `None` until Linux has set up its table.
pub fn handler(kernel: &AddressSpace, vector: Vector) -> Option<Linear> {
    let gate: [u8; GATE_SIZE] = kernel.read(IDT + u64::from(vector.0) * GATE_SIZE as u64).ok()?;
    Some(target(&gate))
}

/// The exception that `handler` serves.
pub fn vector(kernel: &AddressSpace, handler: Linear) -> Option<Vector> {
    let gates: [u8; GATE_SIZE * EXCEPTION_VECTORS as usize] = kernel.read(IDT).ok()?;
    let index = gates.as_chunks().0.iter().position(|gate| target(gate) == handler)?;
    Some(Vector(index as u8))
}

fn target(gate: &[u8; GATE_SIZE]) -> Linear {
    Linear(u64::from(gate.u16(0)) | u64::from(gate.u16(6)) << 16 | u64::from(gate.u32(8)) << 32)
}
