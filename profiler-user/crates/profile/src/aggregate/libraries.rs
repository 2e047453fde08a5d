//! Tells a program's own code from that of its runtime and its standard library, by the file.

use std::path::Path;

use sgxprof_core::place::Place;

/// The names of files, up to their version or their first dot.
const IMAGES: &str = "[java] [jit] [kernel] [vdso] ego-enclave ego-host ftxsgx-runner ld ld-linux \
    ld-linux-x86-64 ld-musl-x86_64 libc libc++ libc++abi libdl libgcc_s libocclum-libos \
    libocclum-libos_sim libocclum-pal libocclum-pal_sim libpal libpthread librt \
    libsgx_enclave_common libsgx_uae_service libsgx_urts libsgx_urts_sim libstdc++ libsysdb occlum-run";
/// Gramine's program in the host.
const LOADER: &str = "loader";

const JVM_PACKAGES: [&str; 7] =
    ["java.", "javax.", "jdk.", "sun.", "com.sun.", "kotlin.", "scala."];
const PACKAGE_FOLDERS: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];

/// Whether `name` is one of the words of `names`.
pub(crate) fn lists(names: &str, name: &str) -> bool {
    names.split_ascii_whitespace().any(|listed| listed == name)
}

/// Whether the file is that of an enclave runtime or of a standard library.
pub(crate) fn is_runtime_image(image: &str, place: Place) -> bool {
    let is_listed = |stem| lists(IMAGES, stem);
    let stem = image.split('.').next().unwrap_or_default();
    let unversioned = stem.rsplit_once('-').filter(|(_, version)| version.parse::<u32>().is_ok());
    is_listed(stem)
        || unversioned.is_some_and(|(stem, _)| is_listed(stem))
        || place == Place::Host && image == LOADER
}

/// Where a function of an interpreted application comes from. Its author looks at the first first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CodeOrigin {
    Own,
    InstalledPackage,
    StandardLibrary,
}

impl CodeOrigin {
    pub fn of(name: &str, file: Option<&str>) -> Self {
        let file = file.unwrap_or_default();
        // A package's command, such as `bin/gunicorn`, does nothing but call the package.
        let is_launcher =
            name == "<module>" && file.contains("/bin/") && Path::new(file).extension().is_none();
        if is_launcher || file.split('/').any(|folder| PACKAGE_FOLDERS.contains(&folder)) {
            return Self::InstalledPackage;
        }
        let is_standard = ["<frozen ", "node:"].iter().any(|start| file.starts_with(start))
            || ["/lib/python3", "/lib64/python3"].iter().any(|folder| file.contains(folder))
            || !file.ends_with(".py") && JVM_PACKAGES.iter().any(|start| name.starts_with(start));
        if is_standard { Self::StandardLibrary } else { Self::Own }
    }
}

#[cfg(test)]
mod tests {
    use super::CodeOrigin::{self, InstalledPackage, Own, StandardLibrary};

    #[test]
    fn the_file_or_the_package_tells_whose_a_function_is() {
        for (name, file, expected) in [
            ("save", "/app/socket.py", Own),
            ("<module>", "<string>", Own),
            ("<module>", "/app/bin/serve.py", Own),
            ("sun.rise", "/app/sky.py", Own),
            ("shop.Till.add", "Till.java", Own),
            ("<module>", "/venv/bin/gunicorn", InstalledPackage),
            ("dot", "/usr/lib/python3/dist-packages/numpy/core.py", InstalledPackage),
            ("get", "/venv/lib/python3.13/site-packages/requests/api.py", InstalledPackage),
            ("send", "/app/node_modules/express/lib/response.js", InstalledPackage),
            ("SocketIO.write", "/usr/lib/python3.11/socket.py", StandardLibrary),
            ("get_data", "<frozen importlib._bootstrap_external>", StandardLibrary),
            ("writeSync", "node:fs", StandardLibrary),
            ("java.io.FileOutputStream.write", "FileOutputStream.java", StandardLibrary),
        ] {
            assert_eq!(CodeOrigin::of(name, Some(file)), expected, "{name} in {file}");
        }
    }
}
