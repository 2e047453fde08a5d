//! x87 and SSE state, in the format of FXSAVE and XSAVE (SDM vol. 1, chapter 13).

use std::ops::Range;

use super::{Exception, Fields, Vector, require};

const CONTROL_WORD: usize = 0;
const STATUS_WORD: usize = 2;
const MXCSR: usize = 24;
const X87_ENVIRONMENT: Range<usize> = 0..24;
const X87_REGISTERS: Range<usize> = 32..160;
const XMM_REGISTERS: Range<usize> = 160..416;

const X87_COMPONENT: u64 = 1;
const SSE_COMPONENT: u64 = 2;

/// The part of an FXSAVE image that holds registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FxState(pub [u8; Self::SIZE]);

impl FxState {
    pub const SIZE: usize = XMM_REGISTERS.end;
    /// The components of the only XCR0, and so the only XFRM, that this CPU has.
    pub const COMPONENTS: u64 = X87_COMPONENT | SSE_COMPONENT;
    /// Where an XSAVE image has its header, which starts with the components that are in use.
    pub const XSAVE_HEADER: usize = 512;
    pub const XSAVE_SIZE: usize = 576;

    /// The state that an asynchronous exit leaves. It shows that an x87 or SIMD exception happened,
    /// and nothing else.
    pub fn synthetic(cause: Option<Vector>) -> Self {
        let (control, status, mxcsr): (u16, u16, u32) = match cause {
            Some(Vector::X87) => (0x037e, 0x8081, 0x1fb0),
            Some(Vector::SIMD) => (0x037f, 0, 0x1f01),
            _ => (0x037f, 0, 0x1fb0),
        };
        let mut image = [0; Self::SIZE];
        image.put(CONTROL_WORD, &control.to_le_bytes());
        image.put(STATUS_WORD, &status.to_le_bytes());
        image.put(MXCSR, &mxcsr.to_le_bytes());
        Self(image)
    }

    /// What XRSTOR would load from `image`, or its fault.
    pub fn from_xsave(image: &[u8; Self::XSAVE_SIZE]) -> Result<Self, Exception> {
        let in_use = image.u64(Self::XSAVE_HEADER);
        require(in_use & !Self::COMPONENTS == 0 && image.u128(Self::XSAVE_HEADER + 8) == 0)?;
        require(image.u32(MXCSR) >> 16 == 0)?;
        let (mut state, initial) = (Self(image.array(0)), Self::synthetic(None));
        for (component, part) in [
            (X87_COMPONENT, X87_ENVIRONMENT),
            (X87_COMPONENT, X87_REGISTERS),
            (SSE_COMPONENT, XMM_REGISTERS),
        ] {
            if in_use & component == 0 {
                state.0.put(part.start, &initial.0[part]);
            }
        }
        Ok(state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(in_use: u64, mxcsr: u32) -> [u8; FxState::XSAVE_SIZE] {
        let mut image = [0; FxState::XSAVE_SIZE];
        image[..FxState::SIZE].fill(0x11);
        image.put(MXCSR, &mxcsr.to_le_bytes());
        image.put_words(FxState::XSAVE_HEADER, &[in_use]);
        image
    }

    #[test]
    fn a_component_that_is_not_in_use_is_reset() {
        let state = FxState::from_xsave(&image(SSE_COMPONENT, 0x1f80)).unwrap().0;
        assert_eq!((state.u16(CONTROL_WORD), state.u32(MXCSR)), (0x037f, 0x1f80));
        assert!(state[X87_REGISTERS].is_zero());
        assert_eq!(state[XMM_REGISTERS], [0x11; 256]);
    }

    #[test]
    fn reserved_bits_fault() {
        for bad in [image(7, 0x1f80), image(3, 1 << 16)] {
            assert_eq!(FxState::from_xsave(&bad), Err(Exception::PROTECTION));
        }
    }
}
