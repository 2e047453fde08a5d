//! Exceptions.

use super::Linear;

/// An exception's place in the interrupt descriptor table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector(pub u8);

impl Vector {
    pub const DIVIDE: Self = Self(0);
    pub const DEBUG: Self = Self(1);
    pub const BREAKPOINT: Self = Self(3);
    pub const BOUND: Self = Self(5);
    pub const INVALID_OPCODE: Self = Self(6);
    pub const PROTECTION: Self = Self(13);
    pub const PAGE_FAULT: Self = Self(14);
    pub const X87: Self = Self(16);
    pub const ALIGNMENT: Self = Self(17);
    pub const SIMD: Self = Self(19);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub vector: Vector,
    pub error_code: Option<u32>,
    /// For a page fault, the address that goes into CR2.
    pub address: Option<Linear>,
}

impl Exception {
    /// #UD.
    pub const INVALID_OPCODE: Self =
        Self { vector: Vector::INVALID_OPCODE, error_code: None, address: None };

    /// #GP(0).
    pub const PROTECTION: Self =
        Self { vector: Vector::PROTECTION, error_code: Some(0), address: None };

    pub fn page_fault(address: Linear, error_code: u32) -> Self {
        Self { vector: Vector::PAGE_FAULT, error_code: Some(error_code), address: Some(address) }
    }

    /// The same page fault, saying that paging allowed the access and SGX did not.
    pub fn blamed_on_sgx(self) -> Self {
        let (present, sgx) = (1, 1 << 15);
        Self { error_code: self.error_code.map(|code| code | present | sgx), ..self }
    }
}

/// Raises #GP(0) unless `condition` holds.
pub fn require(condition: bool) -> Result<(), Exception> {
    condition.then_some(()).ok_or(Exception::PROTECTION)
}
