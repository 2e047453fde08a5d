//! Tests of diff gate.
