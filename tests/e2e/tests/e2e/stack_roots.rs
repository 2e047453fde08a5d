//! Stacks that lead through generated or moved code, or end at an unusual root.
