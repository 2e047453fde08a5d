//! What each finding advises. docs/commands.md gives the sources.
//!
//! Nothing here may weaken an enclave without saying so. Gramine's exitless mode is left out for that
//! reason: its manual calls it insecure.

use sgxprof_core::text::memory_size;

use super::GRAMINE;
use crate::model::Profile;

/// The runtimes whose manuals offer switchless calls for short and frequent ones.
const WITH_SWITCHLESS: [&str; 2] = ["intel-sgx-sdk", "open-enclave"];

pub const PAGING: &str = "Work through the data in smaller blocks, or get a larger EPC: raise the PRM \
    size in the firmware's settings, or take a larger virtual machine. Data that you move out of the \
    enclave loses its protection: it needs authenticated encryption and a check against replay, and \
    the host sees which parts are used.";
pub const POSSIBLE_PAGING: &str =
    "Record with -e cpu,epc to see whether the working set is larger than the EPC.";
pub const CPUID: &str = "Ask for the CPU's features once, and keep the answer.";
pub const RDTSC: &str = "Read the time less often, or use a CPU that allows it in an enclave, such as Ice Lake or later.";
pub const EXCEPTIONS: &str = "The usual cause is CPUID, RDTSC or SYSCALL in a loop. A debug enclave \
    shows which, but it protects nothing, so give it no real secrets.";
pub const LOCK: &str = "Hold the lock for less time, or split it. In an enclave, each wait for it also costs two OCALLs.";

pub fn syscall(is_gramine: bool) -> &'static str {
    match is_gramine {
        true => {
            "Make system calls through Gramine's own C library: link the program dynamically, mount \
             `gramine.runtimedir()`, and put that path first in `loader.env.LD_LIBRARY_PATH`."
        }
        false => "Make system calls through the runtime's own C library.",
    }
}

pub fn short_ocalls(profile: &Profile, is_gramines_file_call: bool) -> String {
    let files = match is_gramines_file_call {
        true => " Temporary files need none in an entry of `fs.mounts` with `type = \"tmpfs\"`.",
        false => "",
    };
    format!("Batch or buffer them in the enclave.{files}{}", switchless(profile))
}

pub fn short_ecalls(profile: &Profile) -> String {
    format!("Pass more work in each ECALL.{}", switchless(profile))
}

/// Switchless calls are advised only if every enclave's runtime is known to have them.
fn switchless(profile: &Profile) -> &'static str {
    let enclaves = profile.totals.as_ref().map_or(&[][..], |totals| &totals.enclaves);
    let mut runtimes =
        enclaves.iter().map(|enclave| enclave.runtime.as_deref().unwrap_or_default());
    match !enclaves.is_empty() && runtimes.all(|runtime| WITH_SWITCHLESS.contains(&runtime)) {
        true => {
            " Or make them switchless with `transition_using_threads` in the EDL file, which keeps \
             worker threads busy on other CPUs."
        }
        false => "",
    }
}

const UNPROTECTED: &str = "Only for data that needs no protection, list the file in \
    `sgx.allowed_files`";

fn sqlite(profile: &Profile, advice: &str) -> String {
    let is_used = profile.stacks.functions().iter().any(|it| it.name.starts_with("sqlite3"));
    if is_used { format!(" (in SQLite, {advice})") } else { String::new() }
}

pub fn encrypted_files(profile: &Profile, is_mostly_writing: bool) -> String {
    let first = match is_mostly_writing {
        true => format!(
            "Each flush encrypts every changed block and the blocks that vouch for it, so write in \
             larger batches and sync less often{}.",
            sqlite(profile, "put many changes into one transaction")
        ),
        false => format!(
            "Gramine keeps only 192 KiB of an open file decrypted, so keep it open, and keep what \
             is read often in the program's memory{}.",
            sqlite(profile, "raise `PRAGMA cache_size`")
        ),
    };
    format!(
        "{first} Give temporary files an entry in `fs.mounts` with `type = \"tmpfs\"`, which stays \
         in the enclave. {UNPROTECTED} and take `type = \"encrypted\"` off its mount: the host can \
         then read and change it."
    )
}

/// What most of the hashing of trusted files is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hashing {
    Loading,
    Opening,
    Reading,
}

pub fn trusted_files(profile: &Profile, mostly: Hashing) -> String {
    let first = match mostly {
        Hashing::Loading => {
            return "Each process hashes the program and its libraries from `sgx.trusted_files` \
                    anew, with their debug information. Strip them, link fewer, and start less often."
                .into();
        }
        Hashing::Opening => "Each process hashes the whole of a file in `sgx.trusted_files` when it \
             first looks at it, so split a large file of which little is read. In an entry of \
             `fs.mounts` with `type = \"encrypted\"`, only the blocks that are read are checked, but \
             the host can then put an older version in its place."
            .into(),
        Hashing::Reading => format!(
            "Each read of a file in `sgx.trusted_files` hashes all 16 KiB blocks that it touches \
             again. Read it once and keep it in the program's memory{}, or copy it to an entry of \
             `fs.mounts` with `type = \"tmpfs\"`.",
            sqlite(profile, "raise `PRAGMA cache_size`")
        ),
    };
    format!("{first} {UNPROTECTED} instead: the host can then change it.")
}

pub fn smaller_enclave(runtime: Option<&str>, setting: Option<&str>, bytes: u64) -> String {
    let size = memory_size(bytes);
    let check = "if this run needed as much memory as any other will";
    match (runtime, setting) {
        (Some(GRAMINE), _) => format!(
            "Set `sgx.enclave_size = \"{}M\"` and sign again, {check}. Or set \
             `sgx.edmm_enable = true`, which adds pages as they are needed, and needs SGX2 and Linux 6.0.",
            bytes >> 20
        ),
        (_, Some(setting)) => format!("Lower `{setting}` to give {size} and sign again, {check}."),
        _ => format!("Build the enclave with {size}, {check}."),
    }
}

/// `building` is the part of the forks' time that goes to building enclaves.
pub fn fork(building: f64) -> String {
    let fewer = "Fork less often: use threads, workers that stay, or a shell's built-in commands.";
    let smaller = "Lower `sgx.enclave_size`, or set `sgx.edmm_enable = true`";
    let lighter = "Fork before the program has allocated much, and map few files of \
                   `sgx.trusted_files`, since each child hashes them again.";
    match building {
        0.33.. => format!("{smaller}, so that each child is built sooner. {fewer}"),
        0.01.. => format!(
            "{fewer} {lighter} {smaller}, to shorten the {:.0}% that goes to building enclaves.",
            building * 100.0
        ),
        _ => format!("{fewer} {lighter}"),
    }
}

pub fn memory_growth(is_gramine: bool, gives_back: bool) -> String {
    if !is_gramine {
        return "Add the pages when the enclave is built, which makes it start more slowly. With the \
                Intel SGX SDK, raise `HeapMinSize` to the heap's peak."
            .into();
    }
    let fixed = "`sgx.edmm_enable = false` with an `sgx.enclave_size` that holds the peak. The \
                 enclave then starts more slowly, and all of its heap is writable and executable, \
                 which makes a bug easier to exploit.";
    match gives_back {
        true => format!(
            "Keep freed memory in the program. For glibc, set `loader.env.MALLOC_TRIM_THRESHOLD_` \
             and `loader.env.MALLOC_MMAP_THRESHOLD_` to a large number of bytes, such as \
             \"1073741824\". Or set {fixed}"
        ),
        false => format!(
            "Allocate less, or map memory that is seldom touched with MAP_NORESERVE. Or set {fixed}"
        ),
    }
}

pub fn gramine_threads(least: u64) -> String {
    format!(
        "Raise `sgx.max_threads` to the program's threads plus 3 for Gramine's own, which is at \
         least {least}, and sign again. With `sgx.edmm_enable = true`, slots are added as they are \
         needed."
    )
}

pub fn more_threads(setting: &str) -> String {
    format!("Raise `{setting}` to the number of threads that call in at once, and sign again.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Totals;

    #[test]
    fn switchless_calls_are_advised_only_where_the_runtimes_manual_does() {
        for (runtimes, is_advised) in [
            (&["intel-sgx-sdk", "open-enclave"][..], true),
            (&["gramine"], false),
            (&["open-enclave", "gramine"], false),
            (&["ego"], false),
            (&["occlum"], false),
            (&["fortanix-edp"], false),
            (&[], false),
        ] {
            let enclave = |runtime| serde_json::json!({"pid": 7, "runtime": runtime});
            let enclaves = Vec::from_iter(runtimes.iter().map(enclave));
            let json = serde_json::json!({"version": 1, "enclaves": enclaves}).to_string();
            let totals = Some(Totals::parse(json.as_bytes()).unwrap());
            let profile = Profile { totals, ..Profile::default() };
            for remedy in [short_ocalls(&profile, true), short_ecalls(&profile)] {
                assert_eq!(remedy.contains("switchless"), is_advised, "{runtimes:?}");
                assert!(!remedy.contains("exitless"));
            }
        }
    }
}
