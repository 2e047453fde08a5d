//! Tests of gramine findings.
