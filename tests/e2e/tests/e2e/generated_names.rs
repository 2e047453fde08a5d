//! Names of generated code, from perf maps and jitdump files.
