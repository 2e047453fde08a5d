//! Names by which the functions of two builds of the C library are paired.
//!
//! A library OS brings its own C library. Its functions have other aliases than the system's, other
//! versions for the CPU, and other inner functions, and either library may be stripped.

use crate::model::Function;

const IMAGES: [&str; 6] = ["libc.so", "libc-2.", "libm.so", "libm-2.", "libpthread", "ld-musl-"];
/// What glibc puts before the name that programs call, apart from underscores.
const PREFIXES: [&str; 4] = ["GI_", "libc_", "IO_", "new_"];
/// How the part of a name begins that tells the kind of CPU, as in `__memcpy_avx_unaligned`.
const VERSIONS: [&str; 6] = ["_avx", "_evex", "_sse", "_ssse", "_erms", "_fma"];

/// It stands for the functions of which a stripped library has no names: those for each kind of CPU.
pub const UNNAMED: &str = "[C library: memcpy and the like]";

pub fn is_in_c_library(function: &Function) -> bool {
    IMAGES.iter().any(|start| function.image.starts_with(start))
}

pub fn is_version_for_cpu(name: &str) -> bool {
    VERSIONS.iter().any(|version| name.contains(version)) || name.starts_with("memcpy@")
}

/// The name by which a program calls the function, or one that all its aliases share.
pub fn plain_name(symbol: &str) -> &str {
    let mut name = symbol.split('@').next().unwrap_or(symbol).trim_start_matches('_');
    if name.starts_with("libc_start_") {
        return "__libc_start_main";
    }
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest.trim_start_matches('_');
    }
    let end = VERSIONS.iter().filter_map(|version| name.find(version)).min();
    match name[..end.unwrap_or(name.len())].trim_end_matches("64") {
        "" => symbol,
        // They are one piece of code.
        "memmove" => "memcpy",
        "cfree" => "free",
        name => name,
    }
}

#[cfg(test)]
mod tests {
    use super::plain_name;

    #[test]
    fn aliases_and_versions_share_the_name_that_a_program_calls() {
        for (plain, aliases) in [
            ("malloc", "malloc __libc_malloc __GI___libc_malloc"),
            ("pread", "pread64 __libc_pread __pread64 __libc_pread64"),
            ("memcpy", "__memmove_avx512_unaligned_erms __memcpy_sse2 memcpy@GLIBC_2.2.5"),
            ("pthread_mutex_lock", "___pthread_mutex_lock __GI___pthread_mutex_lock"),
            ("fclose", "_IO_new_fclose fclose@@GLIBC_2.2.5"),
            ("__", "__"),
        ] {
            for alias in aliases.split(' ') {
                assert_eq!(plain_name(alias), plain, "{alias}");
            }
        }
    }
}
