//! Tests of stock perf.
