//! Little-endian fields at fixed offsets.

/// The offsets are constants of the architecture, so one that is out of range is a bug, and panics.
pub trait Fields {
    fn array<const N: usize>(&self, offset: usize) -> [u8; N];

    fn put(&mut self, offset: usize, value: &[u8]);

    fn is_zero(&self) -> bool;

    fn u16(&self, offset: usize) -> u16 {
        u16::from_le_bytes(self.array(offset))
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_le_bytes(self.array(offset))
    }

    fn u64(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.array(offset))
    }

    fn u128(&self, offset: usize) -> u128 {
        u128::from_le_bytes(self.array(offset))
    }

    fn put_words(&mut self, offset: usize, words: &[u64]) {
        for (index, word) in words.iter().enumerate() {
            self.put(offset + 8 * index, &word.to_le_bytes());
        }
    }
}

impl Fields for [u8] {
    fn array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self[offset..offset + N]);
        field
    }

    fn put(&mut self, offset: usize, value: &[u8]) {
        self[offset..offset + value.len()].copy_from_slice(value);
    }

    fn is_zero(&self) -> bool {
        self.iter().all(|&byte| byte == 0)
    }
}
