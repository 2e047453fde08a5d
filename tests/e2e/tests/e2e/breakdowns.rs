//! Tests of breakdowns.
