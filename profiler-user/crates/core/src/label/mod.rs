//! `--label` names a thread-local variable of an enclave, which is read with each sample.
//! docs/find-the-cause.md has the rules.
//!
//! Where the variable lies is worked out once for each enclave, and a reader follows that
//! [`LabelPlan`].

mod glibc;
mod locate;
mod plan;
mod spec;
#[cfg(test)]
mod tests;
mod value;

pub use locate::LabelLocator;
pub use plan::{LabelLocation, LabelPlan};
pub use spec::LabelSpec;
pub use value::LabelValue;

use crate::addr::Addr;

/// What a reader made of one thread's variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The entry point of the thread's TCS, which tells its enclave.
    pub entry: Addr,
    pub value: Result<LabelValue, MissingLabel>,
}

/// Why a sample has no label, in the order of how far the search for it got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MissingLabel {
    // The thread could not be read.
    Outside,
    Production,
    Simulated,
    Unconfirmed,
    // The variable's place is not known.
    NotReady,
    NotFound,
    NotThreadLocal,
    Ambiguous,
    WrongSize,
    UnknownLayout,
    // The thread has no value.
    NoStorage,
    NotSet,
    Unreadable,
}

impl MissingLabel {
    /// Its key in the JSON summary, and its text.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Outside => ("outside_enclave", "neither in an enclave nor in a known OCALL"),
            Self::Production => ("production_enclave", "in a production enclave"),
            Self::Simulated => ("simulated_enclave", "the enclave is simulated"),
            Self::Unconfirmed => ("unconfirmed", "the thread may have run while it was read"),
            Self::NotReady => ("not_ready", "the variable's place was still being worked out"),
            Self::NotFound => ("symbol_not_found", "no loaded image had the symbol"),
            Self::NotThreadLocal => ("not_thread_local", "the symbol is not thread-local"),
            Self::Ambiguous => ("ambiguous_symbol", "several variables have that name"),
            Self::WrongSize => ("wrong_size", "the variable's size does not fit the type"),
            Self::UnknownLayout => ("unknown_layout", "the variable's place could not be told"),
            Self::NoStorage => ("no_storage", "the thread had no copy of the variable yet"),
            Self::NotSet => ("not_set", "a null pointer or an empty string"),
            Self::Unreadable => ("unreadable", "the value lay in unreadable memory"),
        }
    }
}
