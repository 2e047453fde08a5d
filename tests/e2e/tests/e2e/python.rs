//! Python's frames, in CPython.
