//! What readers and workers know of one Gramine process, beyond its images.
//!
//! The LibOS has a function for each operation on each kind of file, whose argument is the file. A
//! release build has symbols but no DWARF, so the argument is found by the machine code. The LibOS
//! also keeps the running program as an open file in `g_process`, and names the commit that it was
//! built from, which tells whether we know its structures.
//!
//! It keeps no names of threads, since it has neither `prctl` nor `/proc/self/task/*/comm`. Its own
//! threads are known by the functions that they run.

use std::ops::Range;
use std::sync::Arc;

use super::{DBGINFO, DBGINFO_TCSS, calls, paths};
use crate::addr::{Addr, ElfAddr, find_in_ranges};
use crate::file::{FILE_FUNCTIONS, FileArgument, MissingFile};
use crate::ids::{ProgramName, Task};
use crate::image::MappedImage;
use crate::memory::Memory;
use crate::place::Place;
use crate::runtime::boundary;
use crate::unwind::{FrameState, Holder, NativeFrame, Register, arguments};

/// The commits of v1.8 and v1.9. A build outside a repository states its version instead.
const KNOWN_BUILDS: [&[u8]; 4] = [
    b"8fc123d2ae5e79d4f1b4e3acd73462f74709d982\0",
    b"0d1a4b7607592dab4c8a720c962acee3de6b4ca8\0",
    b"1.8\0",
    b"1.9\0",
];

/// Where `g_process` has the handle of the program.
const PROCESS_EXEC: u64 = 40;

const DBGINFO_TIDS: u64 = 48;
/// A thread takes the first free slot, so few lie further on.
const SEARCHED_THREADS: usize = 256;

/// These call a file's function directly, and keep the file where that one may not.
const CALLERS: [&str; 14] = [
    "dentry_open",
    "do_handle_read",
    "do_handle_write",
    "libos_syscall_pread64",
    "libos_syscall_pwrite64",
    "libos_syscall_readv",
    "libos_syscall_writev",
    "libos_syscall_sendfile",
    "libos_syscall_fsync",
    "libos_syscall_fdatasync",
    "libos_syscall_ftruncate",
    "libos_syscall_unlink",
    "libos_syscall_unlinkat",
    "put_handle",
];

/// The functions of Gramine's own threads, and what those threads are called.
const HELPERS: [(&str, &str); 4] = [
    ("ipc_worker_wrapper", "gramine-ipc"),
    ("libos_async_worker", "gramine-async"),
    ("thread_handshake_func", "gramine-tls"),
    ("rpc_thread_loop", "gramine-rpc"),
];

/// A symbol of the PAL, and one of the LibOS.
const MARKS: [&str; 2] = ["load_entrypoint", "libos_syscall_entry"];

/// Gramine's functions are far shorter.
const MAX_FUNCTION_BYTES: u64 = 8 << 10;

#[derive(Clone, Debug)]
pub struct LibraryOs {
    /// The program that it runs, as far as the worker has seen.
    pub name: ProgramName,
    /// The part of a stack in which the LibOS runs. That of `gramine-direct` is the host's.
    pub place: Place,
    /// Whether the loader has built its enclave, and so lists its threads.
    pub has_enclave: bool,
    /// The loader's assembly that enters, resumes and serves OCALLs. The host's stack ends in it.
    pub entry_code: Range<Addr>,
    /// The word that points at the program's handle.
    executable: Option<Addr>,
    /// They are sorted.
    functions: Vec<(Range<Addr>, Purpose)>,
}

#[derive(Clone, Debug)]
enum Purpose {
    /// The places of its argument are absent in a version that we do not know.
    File(FileArgument, Option<Holders>),
    /// It has the places of the first and the second argument of its calls.
    Caller([Holders; 2]),
    Helper(&'static str),
}

/// They are sorted by the address of the instruction that comes next.
type Holders = Arc<[(Addr, Holder)]>;

fn register_of(argument: FileArgument) -> usize {
    usize::from(argument == FileArgument::SecondEntry)
}

const ARGUMENTS: [Register; 2] = [Register::RDI, Register::RSI];

impl LibraryOs {
    pub fn new(name: ProgramName, place: Place) -> Self {
        let (entry_code, executable, functions) = Default::default();
        Self { name, place, has_enclave: false, entry_code, executable, functions }
    }

    /// Takes note of one of Gramine's own images.
    pub fn add_image(&mut self, mapped: &MappedImage) {
        let (image, bias) = (&mapped.image, mapped.bias());
        if let Some(code) = calls::entry_code(mapped) {
            self.entry_code = code;
        }
        let [is_pal, is_libos] = MARKS.map(|mark| image.symbol(mark).is_some());
        let is_known = is_libos && is_known_build(mapped);
        if is_known {
            self.executable = mapped.address_of("g_process").map(|at| at.plus(PROCESS_EXEC));
        }
        let mut add = |name: &str, purpose: &dyn Fn(&[iced_x86::Instruction]) -> Purpose| {
            let is_short = |it: &Range<ElfAddr>| it.end <= it.start.plus(MAX_FUNCTION_BYTES);
            if let Some(function) = image.symbol(name).filter(is_short) {
                let purpose = purpose(&boundary::instructions(image, &function, bias));
                self.functions.push((bias.apply_range(&function), purpose));
            }
        };
        let of_pal = is_pal.then_some(&("load_entrypoint", FileArgument::Uri));
        for &(name, argument) in FILE_FUNCTIONS.iter().filter(|_| is_libos).chain(of_pal) {
            add(name, &|code| {
                let holders = || arguments::received(code, ARGUMENTS[register_of(argument)]).into();
                Purpose::File(argument, (is_known || is_pal).then(holders))
            });
        }
        for name in CALLERS.iter().filter(|_| is_known) {
            add(name, &|code| {
                Purpose::Caller(ARGUMENTS.map(|it| arguments::passed(code, it).into()))
            });
        }
        for (name, thread) in HELPERS {
            add(name, &|_| Purpose::Helper(thread));
        }
        self.functions.sort_by_key(|(range, _)| range.start);
    }

    fn purpose_at(&self, at: Addr) -> Option<&Purpose> {
        find_in_ranges(&self.functions, at, |(range, _)| range.clone()).map(|(_, it)| it)
    }

    /// What the thread is called, if this address lies in the function of one of Gramine's own.
    pub fn helper_at(&self, at: Addr) -> Option<&'static str> {
        if let Purpose::Helper(name) = self.purpose_at(at)? { Some(name) } else { None }
    }

    pub fn works_on_file(&self, at: Addr) -> bool {
        matches!(self.purpose_at(at), Some(Purpose::File(..)))
    }

    /// Reads the path of the file that a stack works on, if it does. `frames` go from the leaf on,
    /// and `registers` gives those of the frame with an index.
    pub fn read_file<'a>(
        &self,
        frames: &[NativeFrame],
        mut registers: impl FnMut(usize) -> Option<FrameState>,
        memory: &impl Memory,
        buffer: &'a mut paths::PathBuffer,
    ) -> Option<Result<&'a [u8], MissingFile>> {
        let purpose = |index: usize| self.purpose_at(frames.get(index)?.pc.for_lookup());
        let (index, argument, holders) =
            (0..frames.len()).find_map(|index| match purpose(index)? {
                Purpose::File(argument, holders) => Some((index, *argument, holders)),
                _ => None,
            })?;
        let Some(holders) = holders else { return Some(Err(MissingFile::UnknownVersion)) };
        let mut value = |index: usize, holders: &Holders| {
            let found = holders.binary_search_by_key(&frames[index].pc.addr(), |(at, _)| *at);
            holders[found.ok()?].1.read(&mut registers(index)?, memory).map(Addr)
        };
        let file = value(index, holders).or_else(|| match purpose(index + 1)? {
            Purpose::Caller(passed) => value(index + 1, &passed[register_of(argument)]),
            _ => None,
        });
        Some(file.ok_or(MissingFile::NotHeld).and_then(|file| match argument {
            FileArgument::Handle => paths::path(paths::dentry_of(file, memory)?, memory, buffer),
            FileArgument::Entry | FileArgument::SecondEntry => paths::path(file, memory, buffer),
            FileArgument::Uri => paths::path_in_uri(file, memory, buffer),
        }))
    }

    /// The handle of the program that runs now. `exec` replaces it.
    pub fn program(&self, memory: &impl Memory) -> Option<Addr> {
        memory.word(self.executable?).ok().filter(|handle| *handle != 0).map(Addr)
    }

    pub fn name_of(program: Addr, memory: &impl Memory) -> Option<ProgramName> {
        paths::file_name(program, memory)
    }

    /// The TCS that the loader lists for a thread. The ids are those of the process's own namespace,
    /// so in a container it can be another thread's.
    pub fn listed_tcs(&self, task: Task, memory: &impl Memory) -> Option<Addr> {
        self.has_enclave.then_some(())?;
        let mut slot = 0;
        if task.tid != task.pid.main_thread() {
            let mut tids = [[0; 4]; SEARCHED_THREADS];
            memory.read(DBGINFO.plus(DBGINFO_TIDS), tids.as_flattened_mut()).ok()?;
            slot = tids.iter().position(|tid| u32::from_le_bytes(*tid) == task.tid.0)? as u64;
        }
        memory.word(DBGINFO.plus(DBGINFO_TCSS + 8 * slot)).ok().filter(|tcs| *tcs != 0).map(Addr)
    }
}

fn is_known_build(libos: &MappedImage) -> bool {
    let Some(symbol) = libos.image.symbol("g_gramine_commit_hash") else { return false };
    let is_stated = |build: &&[u8]| {
        libos.image.bytes(symbol.start, build.len() as u64).is_some_and(|bytes| bytes == *build)
    };
    KNOWN_BUILDS.iter().any(is_stated)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::Bias;
    use crate::ids::{Pid, Tid};
    use crate::memory::fake::FakeMemory;
    use crate::runtime::assemble;
    use crate::unwind::Pc;

    const SOURCE: &str = r#"
        .macro done name; ret; .size \name, . - \name; .endm
        at libos_syscall_entry; ret
        at chroot_read; mov rbx, rdi; call rax; place reading; done chroot_read
        at chroot_flush; call rax; place flushing; done chroot_flush
        at libos_syscall_fsync; mov rdi, r15; call rax; place syncing; done libos_syscall_fsync
        at other; mov rdi, r15; call rax; place elsewhere; done other
        at ipc_worker_wrapper; call rax; place serving; done ipc_worker_wrapper
        .data; at g_process; .zero 64; at g_gramine_commit_hash; .asciz "BUILD"
    "#;

    fn libos(build: &str) -> (LibraryOs, MappedImage) {
        let image = assemble(&SOURCE.replace("BUILD", build), true);
        let mapped = MappedImage::new(image.into(), Bias::default());
        let mut os = LibraryOs::new(ProgramName::new(b"app"), Place::Enclave);
        os.add_image(&mapped);
        (os, mapped)
    }

    /// The file of a stack of these labels, whose last frame alone has the handle, in rbx and r15.
    fn file(
        libos: &(LibraryOs, MappedImage),
        labels: &[&str],
    ) -> Option<Result<String, MissingFile>> {
        let mut memory = FakeMemory::default();
        let handle = paths::tests::open(&mut memory, "/data", &["a"]);
        let pc = |label: &&str| Pc::Return(libos.1.address_of(label).unwrap());
        let frames = Vec::from_iter(labels.iter().map(pc).map(NativeFrame::from));
        let registers = |index: usize| {
            let value = if index + 1 == frames.len() { handle.0 } else { 0 };
            Some(
                FrameState::new(frames[index].pc)
                    .with(Register::RBX, value)
                    .with(Register::R15, value),
            )
        };
        let mut buffer = [0; _];
        let read = libos.0.read_file(&frames, registers, &memory, &mut buffer);
        read.map(|path| path.map(|path| String::from_utf8_lossy(path).into()))
    }

    #[test]
    fn a_file_is_the_argument_of_its_function_or_what_a_known_caller_passed() {
        let libos = libos("0d1a4b7607592dab4c8a720c962acee3de6b4ca8");
        assert_eq!(file(&libos, &["elsewhere", "reading"]), Some(Ok("/data/a".into())));
        assert_eq!(file(&libos, &["flushing", "syncing"]), Some(Ok("/data/a".into())));
        assert_eq!(file(&libos, &["flushing", "elsewhere"]), Some(Err(MissingFile::NotHeld)));
        assert_eq!(file(&libos, &["reading", "reading"]), Some(Err(MissingFile::Unreadable)));
        assert_eq!(file(&libos, &["elsewhere", "syncing"]), None);
    }

    #[test]
    fn the_structures_of_another_build_are_not_read() {
        for (build, is_known) in [("1.9", true), ("1.9post~UNRELEASED", false), ("0d1a4b76", false)]
        {
            let (libos, mut memory) = (libos(build), FakeMemory::default());
            let handle = paths::tests::open(&mut memory, "/bin", &["a-very-long-programs-name"]);
            memory.put_words(libos.1.address_of("g_process").unwrap().plus(40), &[handle.0]);
            let name = libos.0.program(&memory).and_then(|it| LibraryOs::name_of(it, &memory));
            assert_eq!(name, is_known.then(|| ProgramName::new(b"a-very-long-pro")));
            let why = file(&libos, &["reading"]).unwrap().err();
            assert_eq!(why, (!is_known).then_some(MissingFile::UnknownVersion));
            let serving = libos.1.address_of("serving").unwrap();
            assert_eq!(libos.0.helper_at(serving), Some("gramine-ipc"));
        }
    }

    #[test]
    fn the_loader_lists_each_threads_tcs() {
        let mut memory = FakeMemory::default();
        memory.put_words(DBGINFO.plus(DBGINFO_TIDS), &[1 | 9 << 32]);
        memory.put_words(DBGINFO.plus(DBGINFO_TCSS), &[0x5000, 0x6000]);
        let os = LibraryOs {
            has_enclave: true,
            ..LibraryOs::new(ProgramName::new(b""), Place::Enclave)
        };
        let found =
            [7, 9, 8].map(|tid| os.listed_tcs(Task { pid: Pid(7), tid: Tid(tid) }, &memory));
        assert_eq!(found, [Some(Addr(0x5000)), Some(Addr(0x6000)), None]);
    }
}
