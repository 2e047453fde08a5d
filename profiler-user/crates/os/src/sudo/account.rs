//! Looks users up. A static build must not ask glibc, which would load the machine's modules for the
//! name service, and those are made for another glibc.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use nix::unistd::{Uid, User};

pub struct Account {
    pub name: String,
    pub home: PathBuf,
}

impl Account {
    pub fn of(uid: Uid) -> Option<Self> {
        if !cfg!(target_feature = "crt-static") {
            return User::from_uid(uid).ok()?.map(|user| Self { name: user.name, home: user.dir });
        }
        let local = Self::among(&fs::read("/etc/passwd").unwrap_or_default(), uid);
        local.or_else(|| {
            let mut getent = Command::new("/usr/bin/getent");
            Self::among(&getent.args(["passwd", &uid.to_string()]).output().ok()?.stdout, uid)
        })
    }

    /// The lines are as in passwd(5).
    fn among(lines: &[u8], uid: Uid) -> Option<Self> {
        let uid = uid.to_string();
        lines.split(|byte| *byte == b'\n').find_map(|line| {
            match Vec::from_iter(line.split(|byte| *byte == b':'))[..] {
                [name, _, id, _, _, home, _] if id == uid.as_bytes() => Some(Self {
                    name: String::from_utf8_lossy(name).into(),
                    home: OsStr::from_bytes(home).into(),
                }),
                _ => None,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_is_found_by_its_user_id_alone() {
        let lines = b"+\nsvc:x:10:1:::\napp:x:1:10:\xff:/srv/app:/bin/sh\n";
        let home = |uid| Account::among(lines, Uid::from_raw(uid)).map(|account| account.home);
        assert_eq!([home(1), home(0)], [Some("/srv/app".into()), None]);
    }
}
