//! A user without root, user namespaces, perf, bpf-linker or Debian's tools.
//!
//! Under root the tests become `nobody`. Root's toolchain is closed to others, and a copy would mean
//! compiling everything again, so that user keeps one capability: to read any file. It writes only
//! to its own copies of the target folder and the cache.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use xtask::privilege::is_root;
use xtask::process::{Run, on_path};

use crate::Lab;

const NOBODY: &str = "65534";
const MISSING: [&str; 9] = [
    "perf",
    "bpf-linker",
    "sudo",
    "unshare",
    "apt",
    "dpkg",
    "mmdebstrap",
    "qemu-system",
    "micromamba",
];

pub struct OtherUser<'a>(&'a Lab);

impl<'a> OtherUser<'a> {
    /// Gives the lab to the user, as home and working folder.
    pub fn new(lab: &'a Lab) -> Self {
        link_programs(&lab.path("bin"));
        if is_root() {
            fs::create_dir(lab.path("target")).unwrap();
            let target = machine::target_dir();
            copy_tree(&target.join("release"), &lab.path("target/release"));
            copy_tree(&target.join("debug"), &lab.path("target/debug"));
            copy_tree(&machine::cache_dir().unwrap(), &lab.path("cache"));
        }
        give_to_other_user(lab);
        Self(lab)
    }

    /// `cargo`, as this user.
    pub fn cargo(&self) -> Command {
        let (lab, cargo) = (self.0, Path::new(env!("CARGO")));
        let mut command = without_root(&Command::new(cargo));
        let (mut target, mut cache) = (machine::target_dir(), machine::cache_dir().unwrap());
        if is_root() {
            (target, cache) = (lab.path("target"), lab.path("cache"));
        }
        // These describe the test's package, and build scripts that watch them would run again.
        let own =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        command.env_clear().envs(env::vars_os().filter(|(name, _)| !own(&name.to_string_lossy())));
        let home = env::home_dir().unwrap();
        for (name, folder) in [("CARGO_HOME", ".cargo"), ("RUSTUP_HOME", ".rustup")] {
            command.env(name, env::var_os(name).map_or(home.join(folder), PathBuf::from));
        }
        command
            .current_dir(lab.path(""))
            .env("HOME", lab.path(""))
            .env("PATH", lab.path("bin"))
            .env("CARGO_TARGET_DIR", target)
            .env("SGXPROF_CACHE", cache);
        // SAFETY: the hook makes two system calls and allocates nothing.
        unsafe { command.pre_exec(forbid_user_namespaces) };
        command
    }
}

/// Makes this user the owner of the lab's files.
pub fn give_to_other_user(lab: &Lab) {
    if is_root() {
        // A hard link's owner is that of the original, so it stays as it is.
        let copies = format!("( -type d -o -type f -links 1 ) -exec chown {NOBODY} {{}} +");
        Command::new("find").arg(lab.path("")).args(copies.split(' ')).run().unwrap();
    }
}

/// The same command line, for this user.
pub fn without_root(wanted: &Command) -> Command {
    let mut command = Command::new(wanted.get_program());
    if is_root() {
        command = Command::new(on_path("setpriv").expect("util-linux has setpriv"));
        command
            .args(["--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"])
            .args(["--securebits", "+no_setuid_fixup"])
            .args(["--inh-caps", "-all,+dac_read_search", "--ambient-caps", "+dac_read_search"])
            .arg(wanted.get_program());
    }
    command.args(wanted.get_args());
    command
}

/// Fills `folder` with links to the programs on PATH, less the missing ones.
fn link_programs(folder: &Path) {
    fs::create_dir(folder).unwrap();
    let path = env::var_os("PATH").unwrap();
    for program in env::split_paths(&path).flat_map(fs::read_dir).flatten().flatten() {
        let (name, link) = (program.file_name(), folder.join(program.file_name()));
        let missing =
            MISSING.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
        if !missing && !link.is_symlink() {
            symlink(program.path(), link).unwrap();
        }
    }
}

/// Copies the small files, some of which cargo rewrites in place, and links the large ones.
fn copy_tree(from: &Path, to: &Path) {
    const SMALL: u64 = 64 << 10;
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().flatten() {
        let (name, from, metadata) = (entry.file_name(), entry.path(), entry.metadata().unwrap());
        let to = to.join(&name);
        if metadata.is_symlink() {
            symlink(fs::read_link(from).unwrap(), to).unwrap();
        } else if metadata.is_dir() {
            if name != "incremental" {
                copy_tree(&from, &to);
            }
        } else if metadata.len() <= SMALL || fs::hard_link(&from, &to).is_err() {
            fs::copy(from, &to).unwrap();
            File::open(to).unwrap().set_modified(metadata.modified().unwrap()).unwrap();
        }
    }
}

/// Makes `unshare` and `clone` refuse CLONE_NEWUSER. A filter cannot see the flags of `clone3`, so
/// that call goes missing, and the C library uses `clone`.
fn forbid_user_namespaces() -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ERRNO};
    const NUMBER: u32 = 0;
    const FIRST_ARGUMENT: u32 = 16;
    let step = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, NUMBER, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        step(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_unshare as u32, 1, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_clone as u32, 0, 3),
        step(BPF_LD | BPF_W | BPF_ABS, FIRST_ARGUMENT, 0, 0),
        step(BPF_JMP | BPF_JSET, libc::CLONE_NEWUSER as u32, 0, 1),
        step(BPF_RET, SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `filter` and `steps` are live, and the kernel copies them.
    let done = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) == 0
    };
    if done { Ok(()) } else { Err(io::Error::last_os_error()) }
}
