//! Java's frames, in HotSpot.
