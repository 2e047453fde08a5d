//! Frames that stand for a fact instead of for code.

use crate::place::Place;

/// A recording tells them by their positions here, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Marker {
    /// Enclave frames that could not be read.
    Enclave,
    /// The thread may have run during the read.
    Unconfirmed,
    /// Outer frames are missing here.
    Cut,
    /// The thread was entering the enclave.
    Eenter,
    /// The thread was leaving the enclave.
    Eexit,
    /// Code in an enclave that belongs to no image.
    Jit,
    /// The time that our own probes took.
    Profiler,
}

impl Marker {
    pub const ALL: [Self; 7] = [
        Self::Enclave,
        Self::Unconfirmed,
        Self::Cut,
        Self::Eenter,
        Self::Eexit,
        Self::Jit,
        Self::Profiler,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enclave => "[enclave]",
            Self::Unconfirmed => "[unconfirmed]",
            Self::Cut => "[cut]",
            Self::Eenter => "[eenter]",
            Self::Eexit => "[eexit]",
            Self::Jit => "[jit]",
            Self::Profiler => "[sgxprof]",
        }
    }

    /// Whose code it stands for.
    pub fn place(self) -> Place {
        match self {
            Self::Cut => Place::Host,
            Self::Profiler => Place::Profiler,
            _ => Place::Enclave,
        }
    }
}
