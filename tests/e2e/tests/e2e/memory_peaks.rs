//! Tests of memory peaks.
