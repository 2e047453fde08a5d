//! What the commands show of an application's frames, and of frames without names.
