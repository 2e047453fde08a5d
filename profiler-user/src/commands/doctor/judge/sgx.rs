//! Whether enclaves can run here.

use std::io::ErrorKind;

use sgxprof_core::text::memory_size;
use sgxprof_loader::DEVICE;

use super::{Facts, SUDO, Verdict};
use crate::commands::doctor::machine::Processor;

const WITHOUT_SGX: &str =
    "Without SGX, sgxprof still profiles a runtime's simulation mode and ordinary processes.";

fn is_usable(cpu: &Processor) -> bool {
    cpu.has_sgx && cpu.has_sgx1 && cpu.epc_bytes > 0
}

pub fn cpu(facts: Facts) -> Verdict {
    let cpu = &facts.machine.cpu;
    if !is_usable(cpu) {
        let finding = match (cpu.has_sgx, cpu.has_sgx1) {
            (false, _) => "this CPU shows no SGX",
            (true, false) => "this CPU has SGX, but it is turned off",
            (true, true) => "this CPU has SGX, but no memory for enclaves (EPC)",
        };
        let fix = match (cpu.is_virtual, cpu.has_sgx) {
            (true, _) => "Use a virtual machine that is given SGX and an EPC, or its host.",
            (false, false) => "Use an Intel CPU that has SGX, and enable it in the firmware.",
            (false, true) => "In the firmware, set SGX to Enabled and give it memory.",
        };
        return Verdict::failed(finding, format!("{fix} {WITHOUT_SGX}"));
    }
    let versions = if cpu.has_sgx2 { "SGX1 and SGX2" } else { "SGX1 but not SGX2" };
    let finding = format!("{versions}, an EPC of {}", memory_size(cpu.epc_bytes));
    match cpu.has_flc {
        true => Verdict::ok(format!("{finding}, Flexible Launch Control")),
        false => Verdict::warning(
            format!("{finding}, no Flexible Launch Control"),
            "The in-kernel driver needs it. Enable it in the firmware, if the CPU has it.",
        ),
    }
}

pub fn driver(facts: Facts) -> Verdict {
    let (cpu, driver) = (&facts.machine.cpu, &facts.machine.driver);
    if let Some(module) = driver.out_of_tree {
        return Verdict::warning(
            format!("Intel's out-of-tree {module}, with which sgxprof has not been tested"),
            "Use the driver in Linux 5.11 or later, which `-e epc` needs too.",
        );
    }
    let missing = format!("there is no {DEVICE}");
    match driver.refusal {
        None | Some(ErrorKind::PermissionDenied) if driver.is_noexec => Verdict::failed(
            "/dev is mounted noexec, so no enclave's code can be mapped",
            "Run `mount -o remount,exec /dev` as root.",
        ),
        None => Verdict::ok(format!("the in-kernel driver is at {DEVICE}")),
        Some(ErrorKind::PermissionDenied) if !facts.machine.rights.is_root => Verdict::warning(
            format!("this user may not open {DEVICE}"),
            "To run enclaves without root, join the device's group, which is usually sgx.",
        ),
        Some(ErrorKind::NotFound) if driver.is_running => Verdict::warning(
            format!("the in-kernel driver is running, but here {missing}"),
            format!(
                "Recording does not need the device. To run enclaves in a container, add --device {DEVICE}."
            ),
        ),
        Some(ErrorKind::NotFound) if !is_usable(cpu) => {
            Verdict::failed(missing, "The driver starts only on a CPU with SGX.")
        }
        Some(ErrorKind::NotFound) => Verdict::failed(missing, why_not_started(facts)),
        Some(kind) => Verdict::failed(
            format!("cannot open {DEVICE}: {kind}"),
            "Allow the device in the container or the service, and in any security module.",
        ),
    }
}

fn why_not_started(facts: Facts) -> &'static str {
    if facts.machine.kernel.command_line.split(' ').any(|word| word == "nosgx") {
        "Take nosgx off the kernel's command line."
    } else if !facts.machine.cpu.has_flc {
        "Enable Flexible Launch Control in the firmware."
    } else {
        "Use Linux 5.11 or later, built with CONFIG_X86_SGX. On such a kernel, `dmesg | grep -i sgx` \
         says what the firmware has locked."
    }
}

pub fn enclave(facts: Facts) -> Verdict {
    let machine = facts.machine;
    match &facts.trials.enclave {
        Some(Ok(())) => Verdict::ok("a debug enclave was loaded, entered and read"),
        Some(Err(why)) if machine.driver.is_noexec => {
            Verdict::failed(why, "Fix the driver's mount first.")
        }
        Some(Err(why)) => Verdict::failed(
            why,
            "Look in `dmesg` for a cause. If other enclaves run here, report this as a bug.",
        ),
        None => {
            let is_denied = machine.driver.refusal == Some(ErrorKind::PermissionDenied);
            Verdict::not_checked(
                format!("loading a test enclave needs {DEVICE}"),
                if is_denied && !machine.rights.is_root { SUDO } else { "Fix the driver first." },
            )
        }
    }
}
