//! Tests of gramine files.
