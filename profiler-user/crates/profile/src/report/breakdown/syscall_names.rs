//! Which system call a handler serves, and which one a function of a C library makes.
//!
//! A handler that ends by jumping to another function leaves no frame. Gramine's `fdatasync` thus
//! looks like its `fsync`, and the kernel's `read` shows only `ksys_read`. The C library's function
//! that made the call is still on the stack, and settles it.

use crate::aggregate::lists;

/// Each of these functions makes the system call of its name and no other, in glibc and in musl.
const PLAIN_WRAPPERS: &str = "accept accept4 access alarm bind brk chdir chmod chown chroot \
    clock_getres clock_gettime clock_nanosleep close connect copy_file_range dup dup2 dup3 \
    epoll_create1 epoll_ctl epoll_pwait execve fallocate fchdir fchmod fchown fchownat fcntl \
    fdatasync flock fstatfs fsync ftruncate getcwd getdents64 getegid geteuid getgid getgroups \
    getitimer getpeername getpgid getpid getppid getpriority getrandom getrusage getsid getsockname \
    getsockopt gettid gettimeofday getuid ioctl kill link listen lseek madvise mincore mkdir mkdirat \
    mknodat mlock mmap mprotect mremap msync munlock munmap openat pipe2 poll ppoll prctl pread64 \
    preadv pwrite64 pwritev read readlink readlinkat readv recvfrom recvmmsg recvmsg rename renameat \
    rmdir sched_getaffinity sched_setaffinity sched_yield sendfile sendmmsg sendmsg sendto setitimer \
    setpgid setsid setsockopt shutdown sigaltstack socket socketpair statfs statx symlink sync sysinfo \
    times truncate umask uname unlink unlinkat utimensat vfork wait4 waitid write writev";

/// These make a system call of another name.
const RENAMED_WRAPPERS: [(&str, &str); 15] = [
    ("eventfd", "eventfd2"),
    ("futex_abstimed_wait_cancelable64", "futex"),
    ("futex_abstimed_wait_common", "futex"),
    ("futex_abstimed_wait_common64", "futex"),
    ("futex_wait", "futex"),
    ("futex_wake", "futex"),
    ("lll_lock_wait", "futex"),
    ("lll_lock_wait_private", "futex"),
    ("lll_lock_wake", "futex"),
    ("lll_lock_wake_private", "futex"),
    ("pread", "pread64"),
    ("pwrite", "pwrite64"),
    ("recv", "recvfrom"),
    ("send", "sendto"),
    ("sigaction", "rt_sigaction"),
];

/// These differ between the libraries: a function, its call in glibc, and its call in musl, which
/// is empty if it makes several.
const DIFFERING_WRAPPERS: [[&str; 3]; 11] = [
    ["Fork", "clone", "fork"],
    ["arch_fork", "clone", "fork"],
    ["creat", "creat", "open"],
    ["epoll_create", "epoll_create", "epoll_create1"],
    ["epoll_wait", "epoll_wait", "epoll_pwait"],
    ["fstatat", "newfstatat", ""],
    ["getdents", "getdents64", "getdents64"],
    ["getpgrp", "getpgrp", "getpgid"],
    ["mknod", "mknodat", "mknod"],
    ["open", "openat", "open"],
    ["pipe", "pipe2", "pipe"],
];

/// These make whichever system call their caller names.
const TRAMPOLINES: &str = "cp_begin cp_end internal_syscall_cancel syscall syscall_cancel \
    syscall_cancel_arch syscall_cancel_arch_end syscall_cancel_arch_start syscall_cp syscall_cp_asm \
    syscall_cp_c sccp";

/// The handlers of a library OS that others jump to. Each text names all the calls that end in one, its own
/// first.
const SHARED_HANDLERS: [&str; 15] = [
    "clone or fork or vfork",
    "epoll_create1 or epoll_create",
    "eventfd2 or eventfd",
    "faccessat or access",
    "fchmodat or chmod",
    "fchownat or chown",
    "fsync or fdatasync",
    "getpgid or getpgrp",
    "mkdirat or mkdir",
    "mknodat or mknod",
    "openat or open or creat",
    "pipe2 or pipe",
    "readlinkat or readlink",
    "renameat or rename",
    "unlinkat or unlink",
];

/// Gramine's functions that handlers jump to, and that are no handlers themselves.
const GRAMINE_HELPERS: [(&str, &str); 2] =
    [("do_getdents", "getdents64 or getdents"), ("do_waitid", "waitid")];

const GRAMINE_PREFIX: &str = "libos_syscall_";

/// Occlum's handlers whose names are not those of their calls.
const OCCLUM_NAMES: [(&str, &str); 10] = [
    ("fstatat", "newfstatat"),
    ("gettrlimit", "getrlimit"),
    ("madvice", "madvise"),
    ("pread", "pread64"),
    ("prlimit", "prlimit64"),
    ("pwrite", "pwrite64"),
    ("settrlimit", "setrlimit"),
    ("spawn_for_glibc", "spawn"),
    ("spawn_for_musl", "spawn"),
    ("umount", "umount2"),
];

const KERNEL_PREFIXES: [&str; 9] = [
    "__x64_sys_",
    "__ia32_sys_",
    "__ia32_compat_sys_",
    "__arm64_sys_",
    "__arm64_compat_sys_",
    "__se_sys_",
    "__do_sys_",
    "SyS_",
    "sys_",
];

/// The kernel's handlers whose names are not those of their calls.
const KERNEL_NAMES: [(&str, &str); 7] = [
    ("arm64_personality", "personality"),
    ("newfstat", "fstat"),
    ("newlstat", "lstat"),
    ("newstat", "stat"),
    ("newuname", "uname"),
    ("sendfile64", "sendfile"),
    ("umount", "umount2"),
];

/// The kernel's functions that the handler of one call jumps to.
const KERNEL_HELPERS: [(&str, &str); 12] = [
    ("__sys_recvmsg", "recvmsg"),
    ("__sys_sendmsg", "sendmsg"),
    ("do_faccessat", "faccessat2 or faccessat or access"),
    ("do_readv", "readv or preadv2"),
    ("do_sys_ftruncate", "ftruncate"),
    ("do_writev", "writev or pwritev2"),
    ("ksys_lseek", "lseek"),
    ("ksys_mmap_pgoff", "mmap"),
    ("ksys_pread64", "pread64"),
    ("ksys_pwrite64", "pwrite64"),
    ("ksys_read", "read"),
    ("ksys_write", "write"),
];

/// The kernel's functions through which every system call passes.
const KERNEL_ENTRIES: [&str; 10] = [
    "__do_fast_syscall_32",
    "do_el0_svc",
    "do_int80_",
    "do_syscall_64",
    "el0_svc",
    "entry_SYSCALL_",
    "entry_SYSRETQ_",
    "syscall_return_via_sysret",
    "system_call",
    "x64_sys_call",
];

const LIBRARY_OS_ENTRIES: &str = "__occlum_syscall_c_abi __occlum_syscall_linux_abi __occlum_sysret \
    _return_from_syscall libos_emulate_syscall libos_syscall_entry occlum_syscall return_from_syscall";

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
}

/// The calls in a text such as `fsync or fdatasync`.
pub fn choices(calls: &str) -> impl Iterator<Item = &str> {
    calls.split(" or ")
}

pub fn is_kernel_entry(name: &str) -> bool {
    KERNEL_ENTRIES.iter().any(|start| name.starts_with(start))
}

pub fn is_library_os_entry(name: &str) -> bool {
    lists(LIBRARY_OS_ENTRIES, name)
}

/// The calls that a function of the kernel may serve if it is the outermost of its kind.
pub fn served_by_kernel(name: &str) -> Option<&str> {
    let call = KERNEL_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix));
    let call = call.filter(|call| !matches!(*call, "ni_syscall" | "ni_posix_timers"));
    call.map(|call| look_up(&KERNEL_NAMES, call).unwrap_or(call)).or(look_up(&KERNEL_HELPERS, name))
}

/// The same for a function of Gramine.
pub fn served_by_gramine(name: &str) -> Option<&str> {
    let Some(call) = name.strip_prefix(GRAMINE_PREFIX) else {
        return look_up(&GRAMINE_HELPERS, name);
    };
    Some(with_sharers(call))
}

fn with_sharers(call: &str) -> &str {
    SHARED_HANDLERS.into_iter().find(|calls| choices(calls).next() == Some(call)).unwrap_or(call)
}

/// Gramine's C library has requests of its own, and Occlum handles exceptions and interrupts as calls.
pub fn is_no_call(name: &str) -> bool {
    let ends = ["::do_handle_exception", "::do_handle_interrupt"];
    name == "handle_libos_call" || ends.iter().any(|end| name.ends_with(end))
}

/// The same for Occlum, whose handlers are `do_NAME` in its modules `syscall` and `syscalls`.
pub fn served_by_occlum(name: &str) -> Option<&str> {
    let (module, call) = name.rsplit_once("::do_")?;
    let is_module = module.ends_with("::syscalls") || module.ends_with("::syscall");
    let is_handler = is_module && call != "syscall" && !call.contains(':');
    is_handler.then(|| with_sharers(look_up(&OCCLUM_NAMES, call).unwrap_or(call)))
}

/// A C library's name for a function, without what it adds for its aliases.
fn public_name(name: &str) -> &str {
    let name = name.trim_start_matches("__GI_").trim_start_matches('_');
    let name = name.strip_prefix("libc_").unwrap_or(name);
    name.trim_end_matches("_adjusted").trim_end_matches("_nocancel")
}

pub fn is_trampoline(name: &str) -> bool {
    lists(TRAMPOLINES, public_name(name))
}

fn made_in_any_library(name: &str) -> Option<&'static str> {
    let plain = PLAIN_WRAPPERS.split_ascii_whitespace().find(|listed| *listed == name);
    plain.or(look_up(&RENAMED_WRAPPERS, name))
}

/// The call that a function in `image` makes, if that is certain.
pub fn made_by(name: &str, image: &str) -> Option<&'static str> {
    let is_glibc = ["libc.so.6", "libc-2.", "ld-linux", "libpthread"];
    let is_glibc = is_glibc.iter().any(|start| image.starts_with(start));
    let is_musl = image == "libc.so" || image.starts_with("ld-musl");
    let made = |name: &str| {
        made_in_any_library(name).or_else(|| {
            let [_, in_glibc, in_musl] = DIFFERING_WRAPPERS.iter().find(|row| row[0] == name)?;
            (is_glibc.then_some(*in_glibc))
                .or(is_musl.then_some(*in_musl))
                .filter(|it| !it.is_empty())
        })
    };
    let name = public_name(name);
    made(name).or_else(|| made(name.strip_suffix("64")?))
}

/// The one of `calls` that a function is named after, as `syscall.Fdatasync` of Go and `unlinkat` are.
/// It is for functions that [`made_by`] does not know, whose names alone would not be enough.
pub fn named_after<'a>(name: &str, calls: &'a str) -> Option<&'a str> {
    let name = public_name(name.rsplit('.').next()?);
    let name = name.trim_end_matches("_internal").trim_end_matches("_nocancel");
    // A function of these names may well make the newer call.
    let is_sure = !DIFFERING_WRAPPERS.iter().any(|row| row[0].eq_ignore_ascii_case(name));
    choices(calls).find(|call| is_sure && call.eq_ignore_ascii_case(name))
}
