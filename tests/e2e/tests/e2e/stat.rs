//! Tests of stat.
