//! Our own resource limits.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Our resource limits as we got them, which a command that we start must get too.
#[derive(Clone, Copy)]
pub struct Limits([(Resource, Option<(u64, u64)>); 2]);

impl Limits {
    /// Raises the limits as far as we may. Before Linux 5.11, eBPF maps count as locked memory;
    /// and we hold descriptors for each CPU, process and image.
    pub fn raise() -> Self {
        Self([Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE].map(|resource| {
            let before = getrlimit(resource).ok();
            if let Some((_, hard)) = before
                && setrlimit(resource, libc::RLIM_INFINITY, libc::RLIM_INFINITY).is_err()
            {
                // If the limit stays too low, the call that meets it says so.
                let _ = setrlimit(resource, hard, hard);
            }
            (resource, before)
        }))
    }

    pub fn restore(self) -> nix::Result<()> {
        for (resource, before) in self.0 {
            if let Some((soft, hard)) = before {
                setrlimit(resource, soft, hard)?;
            }
        }
        Ok(())
    }
}
