//! Empty: only the archive that its dependency builds is wanted.
