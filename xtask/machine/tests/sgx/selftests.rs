//! Linux's own SGX selftests, built in the cache from Debian's linux-source.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use liblzma::read::XzDecoder;
use machine::debian::{Packages, Suite};
use machine::{Outcome, Vm, cached_folder};

const SOURCE: &str = "linux-source-6.12";
const TESTS: &str = "tools/testing/selftests/sgx";
const NEEDED: [&str; 5] = [
    TESTS,
    "tools/testing/selftests/kselftest.h",
    "tools/testing/selftests/kselftest_harness.h",
    "tools/include",
    "arch/x86/include",
];

/// The test that trims a heap as large as the EPC does not repeat an ioctl that fails with EAGAIN,
/// as one does when it overtakes the reclaimer. On one CPU, at a higher priority, that keeps ahead.
const RUN: &str = "
    reclaimer=$(grep -slx ksgxd /proc/[0-9]*/comm | cut -d/ -f3)
    chrt --fifo --pid 1 $reclaimer
    exec ./test_sgx";

/// The folder that holds `test_sgx` and its enclave.
fn build() -> Result<PathBuf> {
    let folder = cached_folder(&format!("selftests/{SOURCE}"), |folder| {
        unpack_source(folder)?;
        compile(&folder.join(SOURCE).join(TESTS))
    })?;
    Ok(folder.join(SOURCE).join(TESTS))
}

fn unpack_source(folder: &Path) -> Result<()> {
    let package = Packages::of(Suite::Trixie).newest(SOURCE).unpack()?;
    let file = File::open(package.path(&format!("usr/src/{SOURCE}.tar.xz")))?;
    let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 20, XzDecoder::new(file)));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let path = path.strip_prefix(SOURCE)?;
        if NEEDED.iter().any(|needed| path.starts_with(needed)) {
            entry.unpack_in(folder)?;
        }
    }
    Ok(())
}

fn compile(tests: &Path) -> Result<()> {
    // Bookworm's, so that it links with any C library from then on.
    let openssl = Packages::of(Suite::Bookworm).newest("libssl-dev").unpack()?;
    let cc = || {
        let mut cc = Command::new("cc");
        cc.current_dir(tests).args(["-I../../../include", "-z", "noexecstack"]);
        cc
    };
    let (mut host, mut enclave) = (cc(), cc());
    host.args(["-o", "test_sgx", "main.c", "load.c", "sigstruct.c", "call.S", "sign_key.S"])
        .arg(openssl.path("usr/lib/x86_64-linux-gnu/libcrypto.a"));
    for headers in ["usr/include", "usr/include/x86_64-linux-gnu"] {
        host.arg("-I").arg(openssl.path(headers));
    }
    enclave
        .args(["-o", "test_encl.elf", "test_encl.c", "test_encl_bootstrap.S"])
        .args(["-static-pie", "-fPIE", "-nostdlib", "-ffreestanding", "-fno-stack-protector"])
        .args(["-mrdrnd", "-Wl,-T,test_encl.lds,--build-id=none"]);
    for mut command in [host, enclave] {
        let output = command.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}

fn outcome() -> &'static Outcome {
    static OUTCOME: OnceLock<Result<Outcome>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| {
        Vm::new().count_instructions().epc_mib(8).current_dir(build()?).run(["sh", "-ec", RUN])
    });
    outcome.as_ref().unwrap_or_else(|error| panic!("{error:#}"))
}

/// What follows the name in the test's `ok` line: nothing, or why it was skipped.
fn remark(name: &str) -> String {
    let (outcome, full_name) = (outcome(), format!("enclave.{name}"));
    let report = outcome.stdout_text();
    let remark =
        report.lines().find_map(|line| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["ok", _, found, ref rest @ ..] if found == full_name => Some(rest.concat()),
            _ => None,
        });
    remark.unwrap_or_else(|| panic!("{name} did not pass: {outcome}"))
}

macro_rules! selftests {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "boots the emulated machine: run with cargo xtask test"]
        fn $name() {
            assert_eq!(remark(stringify!($name)), "");
        }
    )*};
}

selftests! {
    unclobbered_vdso
    unclobbered_vdso_oversubscribed
    clobbered_vdso
    clobbered_vdso_and_user_function
    tcs_entry
    pte_permissions
    unclobbered_vdso_oversubscribed_remove
    tcs_permissions
    epcm_permissions
    augment
    augment_via_eaccept
    tcs_create
    remove_added_page_no_eaccept
    remove_added_page_invalid_access
    remove_added_page_invalid_access_after_eaccept
    remove_untouched_page
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn none_is_skipped_and_the_kernel_does_not_warn() {
    let outcome = outcome();
    assert!(outcome.status.success() && !outcome.console.contains("WARNING"), "{outcome}");
    assert!(outcome.counters.evictions > 0 && outcome.counters.eenter > 0, "{}", outcome.counters);
    assert!(outcome.stdout_text().contains("pass:16 fail:0 xfail:0 xpass:0 skip:0"), "{outcome}");
}
