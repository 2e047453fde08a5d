//! Debug information in the forms that compilers and distributions ship.
