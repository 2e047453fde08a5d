//! HotSpot's numbers of one to five bytes, in which it writes line tables and scopes.

use super::layout::Jdk;

/// A byte from this value on is followed by another.
const CONTINUES: u8 = 192;

pub struct Numbers<B> {
    bytes: B,
    /// Later JDKs add 1 to each byte, so that none is zero.
    bias: u8,
}

impl<B: Iterator<Item = u8>> Numbers<B> {
    pub fn new(bytes: B, jdk: Jdk) -> Self {
        Self { bytes, bias: u8::from(jdk >= Jdk::V21) }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.next()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for place in 0..5 {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.bias)?) << (6 * place));
            if byte < CONTINUES {
                break;
            }
        }
        Some(sum)
    }

    /// The sign is in the lowest bit.
    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|number| (number >> 1) as i32 ^ -((number & 1) as i32))
    }
}

#[cfg(test)]
pub fn encode(mut number: u32, jdk: Jdk) -> Vec<u8> {
    let bias = u32::from(jdk >= Jdk::V21);
    let (single, mut bytes) = (u32::from(CONTINUES) - bias, Vec::new());
    while number >= single && bytes.len() < 4 {
        bytes.push(CONTINUES + ((number - single) % 64) as u8);
        number = (number - single) / 64;
    }
    bytes.push((number + bias) as u8);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_give_back_every_number() {
        let mut random = fastrand::Rng::with_seed(1);
        for jdk in [Jdk::V17, Jdk::V21] {
            for number in (0..500).chain((0..2000).map(|_| random.u32(..) >> random.u32(..32))) {
                let mut numbers = Numbers::new(encode(number, jdk).into_iter(), jdk);
                assert_eq!((numbers.unsigned(), numbers.byte()), (Some(number), None));
            }
        }
    }

    #[test]
    fn the_same_bytes_mean_less_in_a_later_jdk() {
        let read = |bytes: &[u8], jdk| Numbers::new(bytes.iter().copied(), jdk).unsigned();
        assert_eq!([Jdk::V17, Jdk::V21].map(|jdk| read(&[200, 2], jdk)), [Some(328), Some(263)]);
        assert_eq!([read(&[0], Jdk::V21), read(&[200], Jdk::V17)], [None, None]);
    }
}
