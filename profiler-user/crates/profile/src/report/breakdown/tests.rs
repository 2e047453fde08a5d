//! The views of profiles whose stacks are written out.

use serde_json::json;

use super::*;
use crate::aggregate::ShownFrames;
use crate::export;
use crate::schema::EventTotals;

/// Stacks go from the root to the leaf. `L:` is Gramine's LibOS, `P:` its PAL, `H:` its host, `C:` the
/// C library in the enclave, and `O:` Occlum.
fn spelled(stack: &str) -> Vec<String> {
    let frame = |name: &str| match name.split_at_checked(2) {
        Some(("L:", name)) => format!("e:{name}@libsysdb.so"),
        Some(("P:", name)) => format!("e:{name}@libpal.so"),
        Some(("C:", name)) => format!("e:{name}@libc.so.6"),
        Some(("O:", name)) => format!("e:{name}@libocclum-libos.signed.so"),
        Some(("H:", name)) => format!("{name}@loader"),
        _ => name.into(),
    };
    let stack = stack
        .replace("SYSCALL", "L:libos_syscall_entry;L:libos_emulate_syscall")
        .replace("KERNEL", "k:entry_SYSCALL_64_after_hwframe;k:do_syscall_64");
    stack.split(';').map(frame).collect()
}

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(|name| &**name).collect()
}

/// Stack N has N + 1 samples.
fn profile_of<'a>(stacks: impl IntoIterator<Item = &'a str>) -> Profile {
    let names = Vec::from_iter(stacks.into_iter().map(spelled));
    let names = Vec::from_iter(names.iter().map(|names| borrowed(names)));
    let stacks = Vec::from_iter(names.iter().map(|names| &names[..]).zip(1..));
    let mut profile = Profile::example(Event::Cpu, &stacks);
    profile.origin.has_stacks = true;
    profile
}

/// All stacks are in one recording. No choice of frames may change their rows.
#[track_caller]
fn expect(by: By, cases: &[(&str, &str)]) {
    for frames in [ShownFrames::Mixed, ShownFrames::App, ShownFrames::Native] {
        let mut profile = profile_of(cases.iter().map(|case| case.0));
        profile.show(frames);
        let (cpu, name_of) = (&profile.events[&Event::Cpu], by.row_names(&profile).unwrap());
        for cell in &cpu.cells {
            let (stack, expected) = cases[cell.weight.samples as usize - 1];
            assert_eq!(name_of(cell.stack), expected, "{stack}");
        }
        for most in [1, usize::MAX] {
            let view = Breakdown::new(&profile, Event::Cpu, by, Weighting::Own).limited(most);
            let sum: Weight = view.rows.iter().map(|row| row.total).chain([view.omitted]).sum();
            assert_eq!([sum, view.total], [cpu.total; 2]);
        }
    }
}

#[test]
fn gramines_layers_go_by_its_files() {
    let cases = [
        ("e:main@db;e:sort@db", "application"),
        ("[cut];e:db+0x10@db", "application"),
        ("e:main@db;e:enclave_entry_count@db", "application"),
        ("e:main@db;e:[jit]", "application"),
        ("e:main@db;C:memcpy", "libraries"),
        ("e:main@db;e:libz.so.1+0x10@libz.so.1", "libraries"),
        ("e:main@static;e:__memmove_avx_unaligned@static", "libraries"),
        ("C:read;SYSCALL;L:memcpy", "library OS"),
        ("C:read;SYSCALL;P:ocall_read", "library OS"),
        ("pal_main@libpal.so", "library OS"),
        ("C:read;SYSCALL;P:ocall_read;P:sgx_ocall", "transitions"),
        ("P:ocall_read;e:[eenter]", "transitions"),
        ("H:async_exit_pointer", "transitions"),
        ("P:ocall_read;H:sgx_ocall_read", "host"),
        ("H:main;malloc@libc.so.6", "host"),
        ("P:ocall_read;H:sgx_ocall_read;KERNEL;k:vfs_read", "kernel"),
        ("H:sgx_ecall;e:[enclave];e:[unconfirmed]", "enclave, not split"),
        ("[cut]", "unknown"),
        ("C:memset;e:[heap];e:[epc first touch]", "libraries"),
    ];
    expect(By::Layer, &cases);
}

#[test]
fn a_runtime_in_the_enclaves_one_image_goes_by_names() {
    let intel = [
        ("main;e:enclave_entry;e:do_ecall;e:sum", "application"),
        ("main;e:enclave_entry;e:do_ecall;e:oe_table", "application"),
        ("main;e:enclave_entry;e:do_ecall", "transitions"),
        ("main;e:sum;e:sgx_ocall", "transitions"),
        ("main;sgx_ecall@libsgx_urts.so.2", "transitions"),
        ("main;__vdso_sgx_enter_enclave@[vdso]", "transitions"),
        ("main;e:sum;e:sgx_is_outside_enclave", "library OS"),
        ("main;e:sum;e:sgx_thread_mutex_lock", "library OS"),
        ("main;e:sum;e:malloc;e:dlmalloc;e:sys_alloc", "libraries"),
        ("main;e:sum;e:sgx_sha256_msg;e:l9_UpdateSHA256", "libraries"),
        ("main;e:sum;e:sgx_mm_alloc;e:search_ema", "library OS"),
        ("main;e:sgx_mm_alloc;e:internal_handle_exception;e:on_fault", "application"),
        ("main;e:trts_ecall;e:sgx_sum", "transitions"),
        ("main;e:trts_ecall;e:sgx_sum;e:sgx_main", "application"),
        ("main;e:sum;e:_intel_fast_memcpy", "libraries"),
        ("main;e:enclave_entry;e:enclave.so+0x10", "enclave, not split"),
        ("main;e:sum;e:sgx_ocall;ocall_print", "host"),
        ("main;do_ecall", "host"),
    ];
    expect(By::Layer, &intel);
    let open_enclave = [
        ("main;e:oe_enter;e:sum", "application"),
        ("main;e:oe_enter;e:sum;e:oe_ocall", "transitions"),
        ("main;e:sum;e:oe_ocall;e:.execute_eexit", "transitions"),
        ("main;oe_ecall;_do_eenter", "transitions"),
        ("main;e:oe_enter;e:sum;e:write;e:_hostfs_write", "library OS"),
        ("main;e:oe_enter;e:sum;e:strlen", "libraries"),
    ];
    expect(By::Layer, &open_enclave);
    let occlum = [
        ("e:main@db;C:read;O:occlum_syscall;O:memcpy", "library OS"),
        ("O:enclave_entry", "transitions"),
        ("e:main@db;C:read", "libraries"),
        ("O:enclave_entry;e:main@db", "application"),
    ];
    expect(By::Layer, &occlum);
}

#[test]
fn an_ordinary_process_has_no_host_and_an_interpreter_follows_its_function() {
    let script = "eval@libpython3.so;main@/srv/app.py:3";
    let in_package = format!("{script};get@/v/site-packages/web.py:4;add@libpython3.so");
    let cases = [
        ("main;do_ecall", "application"),
        ("main;qsort@libc.so.6", "libraries"),
        ("main;write@libc.so.6;KERNEL", "kernel"),
        ("main;app+0x10", "application"),
        (script, "application"),
        (&format!("{script};add@libpython3.so"), "application"),
        (&format!("{script};call@libpython3.so;deflate@libz.so.1"), "libraries"),
        (&format!("{script};write@libc.so.6;KERNEL"), "kernel"),
        (&in_package, "libraries"),
        ("main;collect@libpython3.so", "libraries"),
    ];
    expect(By::Layer, &cases);
}

#[test]
fn a_production_enclave_gets_no_zeros_for_what_cannot_be_seen() {
    let stacks = ["H:sgx_ecall;e:[enclave]", "H:sgx_ecall;H:sgx_ocall_pread;KERNEL;k:ksys_pread64"];
    let view = Breakdown::new(&profile_of(stacks), Event::Cpu, By::Layer, Weighting::Own);
    let names = Vec::from_iter(view.rows.iter().map(|row| &row.name));
    assert_eq!(names, ["transitions", "enclave, not split", "host", "kernel"]);
    assert!(view.notes[0].starts_with("33.3% was in an enclave, but cannot be split"));
    expect(By::Syscall, &stacks.map(|stack| (stack, "[unknown]")));
    expect(By::Syscall, &[("e:[enclave]", "[unknown]"), ("main;e:[enclave]", "[no system call]")]);
}

#[test]
fn the_c_library_tells_the_calls_that_gramines_handlers_share() {
    let host = "P:ocall_pread;H:sgx_ocall_pread;KERNEL;k:__x64_sys_pread64";
    let cases = [
        (&*format!("C:read;SYSCALL;L:libos_syscall_read;{host}"), "read"),
        ("C:stat;SYSCALL;L:libos_syscall_newfstatat;L:libos_syscall_fstat", "newfstatat"),
        ("C:fsync;C:__syscall_cancel;SYSCALL;L:libos_syscall_fsync", "fsync"),
        ("C:fdatasync;C:__syscall_cancel;SYSCALL;L:libos_syscall_fsync", "fdatasync"),
        ("C:fdatasync;C:libc.so.6+0x10;SYSCALL;L:libos_syscall_fsync.cold", "fdatasync"),
        ("e:syscall.Fdatasync;e:syscall.Syscall;SYSCALL;L:libos_syscall_fsync", "fdatasync"),
        ("e:main;C:syscall;SYSCALL;L:libos_syscall_fsync", "fsync or fdatasync"),
        ("[cut];SYSCALL;L:libos_syscall_fsync", "fsync or fdatasync"),
        ("C:__GI___open64_nocancel;SYSCALL;L:libos_syscall_openat", "openat"),
        ("e:open@ld-musl-x86_64.so.1;SYSCALL;L:libos_syscall_openat", "open"),
        ("e:open@static;SYSCALL;L:libos_syscall_openat", "openat or open or creat"),
        ("C:_Fork;SYSCALL;L:libos_syscall_clone", "clone"),
        ("C:clone;SYSCALL;L:libos_syscall_clone", "clone"),
        ("C:vfork;SYSCALL;L:libos_syscall_clone", "vfork"),
        ("C:__GI___access;SYSCALL;L:libos_syscall_faccessat", "access"),
        ("C:faccessat;SYSCALL;L:libos_syscall_faccessat", "faccessat"),
        ("C:__getdents64;SYSCALL;L:do_getdents", "getdents64"),
        ("C:__libc_pread64;SYSCALL;L:_return_from_syscall", "pread64"),
        ("C:__GI___fstatat64;L:libos_syscall_entry", "newfstatat"),
        ("C:getppid;L:libos_syscall_entry", "getppid"),
        ("e:main;C:syscall;SYSCALL", "[unnamed system call]"),
        ("e:main;C:read", "[no system call]"),
        ("C:read;SYSCALL;L:libos_syscall_read;e:on_signal", "[no system call]"),
        ("[cut];e:sort;k:asm_exc_page_fault", "[no system call]"),
        ("L:libos_start;L:libos_init", "[runtime, no system call]"),
        ("C:gramine_call;SYSCALL;L:handle_libos_call", "[runtime, no system call]"),
        ("H:main;H:add_pages_to_enclave;KERNEL;k:__x64_sys_ioctl", "[runtime, no system call]"),
        ("main@bash;read@libc.so.6;KERNEL;k:ksys_read", "[other programs]"),
        ("[cut];L:libos_syscall_fstat", "[unknown]"),
        ("H:sgx_ecall;P:enclave_entry;e:[eenter]", "[unknown]"),
        ("H:rpc_thread_loop;H:sgx_ocall_read;KERNEL;k:ksys_read", "[unknown]"),
    ];
    expect(By::Syscall, &cases);
    let occlum = [
        ("C:pread;O:occlum_syscall;O:libos::fs::syscalls::do_pread", "pread64"),
        ("C:fdatasync;O:occlum_syscall;O:libos::syscall::do_syscall;O:flush", "fdatasync"),
        (
            "C:read;O:occlum_syscall;O:libos::interrupt::do_handle_interrupt",
            "[runtime, no system call]",
        ),
    ];
    expect(By::Syscall, &occlum);
}

#[test]
fn the_kernels_frames_tell_the_call_of_an_ordinary_process() {
    let cases = [
        ("main;KERNEL;k:__x64_sys_newfstatat;k:__do_sys_newfstatat", "newfstatat"),
        ("main;KERNEL;k:__do_sys_newfstat", "fstat"),
        ("main;KERNEL;k:ksys_read;k:vfs_read", "read"),
        ("main;k:el0_svc;k:__arm64_sys_futex", "futex"),
        ("main;writev@libc.so.6;KERNEL;k:do_writev", "writev"),
        ("main;__libc_sendmsg@libc.so.6;KERNEL;k:syscall_exit_to_user_mode", "sendmsg"),
        ("main;KERNEL;k:syscall_exit_to_user_mode", "[unnamed system call]"),
        ("main;read@libc.so.6;k:asm_exc_page_fault", "[no system call]"),
        ("main;read@libc.so.6", "[no system call]"),
        ("main;read@libc.so.6;k:[unknown]@[kernel]", "[unknown]"),
        ("main;[sleeping in futex]", "futex"),
        ("main;[waiting for a CPU in host code]", "[no system call]"),
    ];
    expect(By::Syscall, &cases);
}

#[test]
fn an_image_is_that_of_the_running_code_and_becomes_the_root_of_its_stacks() {
    let cases = [
        ("main;qsort@libc.so.6", "libc.so.6"),
        ("main;pack@/a.py:1;e:libz.so+0x10@libz.so", "libz.so"),
        ("main;e:[enclave]", "[enclave]"),
        ("main;e:sum;e:[aex timer]", "enclave.so"),
    ];
    expect(By::Image, &cases);
    let (mut profile, mut out) = (profile_of(["main;e:sum", "main"]), Vec::new());
    By::Layer.put_at_roots(&mut profile, Event::Cpu);
    export::folded(&profile, Event::Cpu, &mut out).unwrap();
    assert_eq!(out, b"[application];main;sum_[e] 1000000\n[host];main 2000000\n");
}

#[test]
fn samples_divide_the_exact_count_of_each_kind_of_ocall() {
    let below = |call: &str| spelled(&format!("C:{call};SYSCALL;L:libos_syscall_{call};P:ocall"));
    let [read, mmap, write] = ["read", "mmap", "write"].map(below);
    let [read, mmap, write] = [&read, &mmap, &write].map(|names| borrowed(names));
    let call = |name, weight| json!({"kind": "call", "name": name, "weight": weight, "nanos": 10});
    let samples = [
        (&read[..], 0, call("pread", 30)),
        (&mmap[..], 0, call("pread", 10)),
        (&write[..], 0, call("pwrite", 64)),
    ];
    let row =
        |name, count: u64| json!({"kind": "call", "name": name, "count": count, "nanos": count});
    let rows = [row("pread", 101), row("pwrite", 70), row("close", 2)];
    let totals: EventTotals = serde_json::from_value(json!({"count": 173, "rows": rows})).unwrap();
    let profile = profile_of(["e:main"]).with_samples(Event::Ocall, &samples, Some(&totals));
    let view = Breakdown::new(&profile, Event::Ocall, By::Syscall, Weighting::Count);
    let table = view.section();
    let rows = Vec::from_iter(table.rows.iter().map(|row| row[1..].join("|")));
    let expected = [
        "~76|~76 ns|read|pread",
        "~70|~70 ns|write|pwrite",
        "~25|~25 ns|mmap|pread",
        "~2|~2 ns|[unknown]|close",
    ];
    assert_eq!((rows, view.total.value), (expected.map(String::from).into(), 173));
    assert!(table.notes.iter().any(|note| note.contains("estimates (~): 3 samples divide")));
}
