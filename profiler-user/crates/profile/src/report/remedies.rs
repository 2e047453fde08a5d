//! What each finding advises. docs/commands.md gives the sources.
//!
//! Nothing here may weaken an enclave without saying so. Gramine's exitless mode is left out for that
//! reason: its manual calls it insecure.

use crate::model::Profile;

/// The runtimes whose manuals offer switchless calls for short and frequent ones.
const WITH_SWITCHLESS: [&str; 2] = ["intel-sgx-sdk", "open-enclave"];

pub const PAGING: &str = "Work through the data in smaller blocks, or get a larger EPC. Data that \
    you move out of the enclave loses its protection: it needs authenticated encryption and a check \
    against replay, and the host sees which parts are used.";
pub const POSSIBLE_PAGING: &str =
    "Record with -e cpu,epc to see whether the working set is larger than the EPC.";
pub const CPUID: &str = "Ask for the CPU's features once, and keep the answer.";
pub const RDTSC: &str = "Read the time less often, or use a CPU that allows it in an enclave, such as Ice Lake or later.";
pub const SYSCALL: &str = "Make system calls through the runtime's own C library.";
pub const EXCEPTIONS: &str = "The usual cause is CPUID, RDTSC or SYSCALL in a loop. A debug enclave \
    shows which, but it protects nothing, so give it no real secrets.";
pub const LOCK: &str = "Hold the lock for less time, or split it. In an enclave, each wait for it also costs two OCALLs.";

pub fn short_ocalls(profile: &Profile) -> String {
    format!("Batch or buffer them in the enclave.{}", switchless(profile))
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
            for remedy in [short_ocalls(&profile), short_ecalls(&profile)] {
                assert_eq!(remedy.contains("switchless"), is_advised, "{runtimes:?}");
                assert!(!remedy.contains("exitless"));
            }
        }
    }
}
