//! Reads single fields and names, with as few words as each takes.

use bytemuck::Pod;

use crate::addr::Addr;
use crate::memory::Memory;

/// The longest name of a type, a field or a stub.
const MAX_NAME_BYTES: usize = 128;

/// Where a field lies in its structure, or how large a structure is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offset(pub u32);

impl Offset {
    pub fn of(self, structure: Addr) -> Addr {
        structure.plus(self.0.into())
    }

    pub fn plus(self, inner: Self) -> Self {
        Self(self.0.saturating_add(inner.0))
    }
}

pub fn read<T: Pod>(at: Addr, memory: &dyn Memory) -> Option<T> {
    let mut value = T::zeroed();
    memory.read(at, bytemuck::bytes_of_mut(&mut value)).ok().map(|()| value)
}

/// A null pointer gives `None`.
pub fn pointer(at: Addr, memory: &dyn Memory) -> Option<Addr> {
    memory.word(at).ok().filter(|word| *word != 0).map(Addr)
}

/// Refuses more than `most` bytes.
pub fn bytes(at: Addr, len: u64, most: u64, memory: &dyn Memory) -> Option<Vec<u8>> {
    let mut bytes = (len <= most).then(|| vec![0; len as usize])?;
    (len == 0 || memory.read(at, &mut bytes).is_ok()).then_some(bytes)
}

/// A string of C.
pub fn name(at: Addr, memory: &dyn Memory) -> Option<String> {
    let mut text = Vec::new();
    while text.len() < MAX_NAME_BYTES {
        let next = at.plus(text.len() as u64);
        let piece = &mut [0; 32][..next.left_in_page().min(32) as usize];
        memory.read(next, piece).ok()?;
        text.extend(piece.iter().take_while(|byte| **byte != 0));
        if piece.contains(&0) {
            return Some(String::from_utf8_lossy(&text).into_owned());
        }
    }
    None
}
