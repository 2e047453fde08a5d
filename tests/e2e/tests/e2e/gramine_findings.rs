//! Start-up, forks and the findings, on Debian's programs under Gramine. Each finding's remedy is
//! applied, and must help. docs/gramine.md has the figures that these tests print.

mod gramine {
    mod installed;
}
