//! Whose code a sample was running, and how its stacks are taken.

use crate::unwind::UnwindMethod;

/// Whose code a stack belongs to.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Enclave,
    Host,
    Kernel,
    /// Our own probes.
    Profiler,
    /// This and the next are in a virtual machine. Only perf's files have them.
    #[serde(rename = "guest_kernel")]
    GuestKernel,
    #[serde(rename = "guest_user")]
    GuestUser,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enclave => "enclave",
            Self::Host => "host",
            Self::Kernel => "kernel",
            Self::Profiler => "profiler",
            Self::GuestKernel => "guest kernel",
            Self::GuestUser => "guest user",
        }
    }
}

/// The top of a host stack that the kernel copies during the tick. It is of one moment with the
/// registers, so a chain that ends within it needs no confirmation.
const HOST_WINDOW_BYTES: u16 = 8 << 10;

/// `--call-graph`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    Unwind(UnwindMethod),
    /// Registers and this many bytes of stack, for perf to unwind.
    Dwarf(u16),
    None,
}

impl CallGraph {
    pub fn host_window_bytes(self) -> u16 {
        match self {
            Self::Unwind(_) => HOST_WINDOW_BYTES,
            Self::Dwarf(bytes) => bytes,
            Self::None => 0,
        }
    }

    pub fn method(self) -> UnwindMethod {
        match self {
            Self::Unwind(method) => method,
            Self::Dwarf(_) | Self::None => UnwindMethod::Auto,
        }
    }
}
