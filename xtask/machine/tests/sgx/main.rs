//! Tests of the SGX model, with a probe enclave on the real driver.

mod counters;
mod exits;
mod guest;
mod notify;
mod probe;
mod sampler;
mod selftests;
mod strictness;
mod transitions;
