//! The installs themselves. Each is a release build; they take turns in one target folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use e2e::{Lab, counted};
use machine::debian::{Packages, Suite, Tree};
use machine::workspace_root;
use tempfile::TempDir;
use xtask::dist;
use xtask::process::{Run, cargo, on_path};

use super::CRATES;
use crate::shares::whole_in_enclave;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// `main_job NAME PROGRAM` records an enclave with that program, and reports on it.
const MAIN_JOB: &str = r#"
    main_job() {
        "$2" record -F 1999 -e cpu,aex -o $1.data -- enclave-host "$ENCLAVE" shares --seconds 0.2
        "$2" report -i $1.data >$1.txt
        "$2" report -i $1.data -o $1.html
    }
"#;

fn take_turn() -> MutexGuard<'static, ()> {
    static FOLDER: Mutex<()> = Mutex::new(());
    FOLDER.lock().unwrap_or_else(PoisonError::into_inner)
}

#[track_caller]
fn expect_main_job(lab: &Lab, name: &str) {
    let workers = lab.profile(&format!("{name}.data")).event("cpu-clock").workers().at_least(300);
    workers.expect(95.0, &format!("{name}: whole"), whole_in_enclave);
    let report = lab.read(&format!("{name}.txt"));
    assert!(report.contains("share_60") && report.contains("by sgxprof"), "{report}");
    let page = lab.read(&format!("{name}.html"));
    assert!(page.contains("share_60") && page.contains("class Tree"));
}

/// `cargo install --locked` into the lab, from a folder outside the checkout. PATH has only the
/// toolchain and a linker, and there is no compiler for C.
fn install(lab: &Lab, outside: &Path) -> Command {
    let tools = outside.join("tools");
    fs::create_dir(&tools).unwrap();
    symlink(Path::new(env!("CARGO")).with_file_name("rustc"), tools.join("rustc")).unwrap();
    for name in ["cc", "ld"] {
        symlink(on_path(name).unwrap(), tools.join(name)).unwrap();
    }
    // Cargo takes a git checkout for unchanged, and would install an earlier build of our own crates.
    let mut clean = cargo();
    clean.args(["clean", "--release"]).args(CRATES.map(|(name, _)| format!("--package={name}")));
    clean.env("CARGO_TARGET_DIR", dist::build_folder()).run().unwrap();

    let mut command = cargo();
    command.current_dir(outside).env("PATH", tools).env("CC", "none").env_remove("RUSTC_BOOTSTRAP");
    command.env("CARGO_TARGET_DIR", dist::build_folder());
    command.args(["install", "--locked", "--root"]).arg(lab.path("root"));
    command
}

fn expect_the_installed_one_to_work(lab: &Lab) {
    let programs = fs::read_dir(lab.path("root/bin")).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(Vec::from_iter(programs), ["sgxprof"]);
    lab.in_guest(counted(), &[MAIN_JOB, "main_job installed root/bin/sgxprof"].concat());
    expect_main_job(lab, "installed");
}

/// A repository whose one commit has the checkout's files as they are now.
fn repository() -> PathBuf {
    // Cargo keeps a copy for each URL that it has seen.
    let repository = dist::build_folder().join("sgxprof.git");
    let _ = fs::remove_dir_all(&repository);
    Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository).run().unwrap();
    for line in ["add --all", "-c user.name=test -c user.email= commit --quiet --message=test"] {
        let mut git = Command::new("git");
        git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", workspace_root());
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(workspace_root());
        git.args(line.split(' ')).run().unwrap();
    }
    repository
}

#[test]
#[ignore = "makes a release build: run with cargo xtask test --long"]
fn cargo_installs_it_from_a_git_url() {
    let (_turn, lab, outside) = (take_turn(), Lab::new(), TempDir::new().unwrap());
    let url = format!("file://{}", repository().display());
    install(&lab, outside.path()).args(["--git", &url, "sgxprof"]).run().unwrap();
    expect_the_installed_one_to_work(&lab);
}

#[test]
#[ignore = "makes a release build: run with cargo xtask test --long"]
fn cargo_installs_it_from_its_packages() {
    let (_turn, lab, outside) = (take_turn(), Lab::new(), TempDir::new().unwrap());
    let package = ["package", "--locked", "--allow-dirty", "--no-verify"];
    cargo().args(package).env("CARGO_TARGET_DIR", outside.path()).run().unwrap();
    let mut install = install(&lab, outside.path());
    for (name, _) in CRATES {
        let file = format!("package/{name}-{VERSION}.crate");
        Command::new("tar").args(["xf", &file]).current_dir(&outside).run().unwrap();
        match name {
            "sgxprof" => install.arg("--path").arg(format!("{name}-{VERSION}")),
            _ => install.arg(format!("--config=patch.crates-io.{name}.path='{name}-{VERSION}'")),
        };
    }
    install.run().unwrap();
    expect_the_installed_one_to_work(&lab);
}

fn debians(package: &str) -> Tree {
    Packages::of(Suite::Trixie).newest(package).with_dependencies().unpack().unwrap()
}

#[test]
#[ignore = "makes a release build: run with cargo xtask test --long"]
fn the_static_binary_and_its_packages_install_work_and_go_away() {
    let (_turn, dist) = (take_turn(), dist::build().unwrap());
    let (dpkg, rpm) = (debians("dpkg"), debians("rpm"));
    let lab = (Lab::new().with("STATIC", dist.binary).with("ARCHIVE", dist.archive))
        .with("DEB", dist.deb)
        .with("RPM_FILE", dist.rpm)
        .with("DPKG", dpkg.command_line("usr/bin/dpkg").join(" ".as_ref()))
        .with("RPM", rpm.command_line("usr/bin/rpm").join(" ".as_ref()))
        .with("RPM_CONFIGDIR", rpm.path("usr/lib/rpm"));
    let script = r#"
        mkdir -p /run/{deb/var/lib/dpkg,rpm,archive,tools,home,empty}
        # dpkg runs its helpers by name.
        for tool in dpkg-deb dpkg-split; do
            printf '#!/bin/sh\nexec %s "$@"\n' "${DPKG%dpkg}$tool" | install /dev/stdin /run/tools/$tool
        done
        dpkg() { PATH=/run/tools:$PATH $DPKG --root /run/deb --log /dev/null "$@" 2>>complaints; }
        rpm() { $RPM --root /run/rpm --dbpath /db "$@" 2>>complaints; }
        dpkg --install "$DEB"
        rpm --install "$RPM_FILE"
        rpm --verify sgxprof
        tar xf "$ARCHIVE" -C /run/archive --transform 's,^[^/]*,usr,'
        for form in deb rpm archive; do
            find /run/$form/usr -type f -printf '%m %U %P\n' >$form.files
            main_job $form /run/$form/usr/bin/sgxprof
        done
        zcat /run/deb/usr/share/man/man1/sgxprof.1.gz >manual
        cp /run/rpm/usr/share/doc/sgxprof/THIRD-PARTY .
        dpkg --purge sgxprof
        rpm --erase sgxprof
        find /run/deb /run/rpm -path '*sgxprof*' >left

        # It needs no other file, and loads no module of the name service.
        cp "$STATIC" /run/empty
        chroot /run/empty /sgxprof --version >version
        printf '#!/bin/sh\necho "remote:x:4321:4321::/run/home:/bin/sh"\n' | install /dev/stdin /run/tools/getent
        mount --bind /run/tools/getent /usr/bin/getent
        chown 4321 /run/home
        SUDO_UID=4321 SUDO_GID=4321 "$STATIC" record -o /run/home/perf.data -- program shares 0.05
        test -d /run/home/.debug/.build-id
        main_job static "$STATIC"
    "#;
    lab.in_guest(counted(), &[MAIN_JOB, script].concat());
    ["deb", "rpm", "archive", "static"].iter().for_each(|form| expect_main_job(&lab, form));
    for (form, zsh) in
        [("deb", "vendor-completions"), ("rpm", "site-functions"), ("archive", "site-functions")]
    {
        let files = lab.read(&format!("{form}.files"));
        for wanted in [
            "755 0 bin/sgxprof",
            "644 0 share/man/man1/sgxprof.1.gz",
            "644 0 share/bash-completion/completions/sgxprof",
            "644 0 share/fish/vendor_completions.d/sgxprof.fish",
            &format!("644 0 share/zsh/{zsh}/_sgxprof"),
            "644 0 share/doc/sgxprof/LICENSE-MIT",
            "644 0 share/doc/sgxprof/LICENSE-APACHE",
        ] {
            assert!(files.lines().any(|line| line == wanted), "{form} lacks {wanted}:\n{files}");
        }
    }
    assert!(lab.read("manual").starts_with(".TH SGXPROF 1"));
    assert!(["\naya v", "\naya-ebpf v"].iter().all(|it| lab.read("THIRD-PARTY").contains(it)));
    assert_eq!(lab.read("version"), format!("sgxprof {VERSION}\n"));
    assert_eq!([lab.read("complaints"), lab.read("left")], ["", ""]);
}
