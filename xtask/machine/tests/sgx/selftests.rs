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
    let outcome =
        OUTCOME.get_or_init(|| Vm::new().epc_mib(32).current_dir(build()?).run(["./test_sgx"]));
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

macro_rules! sgx1 {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "boots the emulated machine: run with cargo xtask test"]
        fn $name() {
            assert_eq!(remark(stringify!($name)), "");
        }
    )*};
}

sgx1! {
    unclobbered_vdso
    unclobbered_vdso_oversubscribed
    clobbered_vdso
    clobbered_vdso_and_user_function
    tcs_entry
    pte_permissions
}

#[test]
#[ignore = "boots the emulated machine: run with cargo xtask test"]
fn the_rest_are_skipped_for_want_of_sgx2() {
    let outcome = outcome();
    assert!(outcome.status.success() && !outcome.console.contains("WARNING"), "{outcome}");
    assert!(outcome.counters.evictions > 0 && outcome.counters.eenter > 0, "{}", outcome.counters);
    let report = outcome.stdout_text();
    let skipped: Vec<_> = report.lines().filter(|line| line.contains(" # SKIP ")).collect();
    assert!(skipped.len() == 10 && skipped.iter().all(|line| line.contains("SGX2")), "{outcome}");
    // Not by `eprintln!`, which the test harness would hide.
    let notice = format!("Linux selftests that were skipped:\n{}\n", skipped.join("\n"));
    std::io::Write::write_all(&mut std::io::stderr(), notice.replace("\nok ", "\n  ").as_bytes())
        .unwrap();
}
