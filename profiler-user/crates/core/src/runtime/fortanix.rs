//! Fortanix EDP runs Rust programs in an enclave.
//!
//! Its runner is given a `.sgxs` file, and nothing on the host names the ELF file that was
//! converted to it. cargo's runner adds the suffix to that file's path.
//!
//! A usercall is an exit with its number in rdi. Before the exit, the thread pushes its registers
//! and keeps its rsp in the page at its GS base. The runner serves the usercall on another thread,
//! and any of its workers enters with the result.

use super::boundary::{
    BoundarySites, CallKind, CallNames, Callee, Convention, HostFrame, Match, SuspendedThread,
};
use super::{Hints, HostProcess, Runtime};
use crate::addr::Addr;
use crate::enclave::Tcs;
use crate::memory::Memory;
use crate::unwind::{FrameState, Pc, Register};

const NAME: &str = "fortanix-edp";

/// No entry has a reason, and an exception ends the enclave.
const CONVENTION: Convention = Convention {
    returns: Match { mask: u64::MAX, value: 0 },
    handles: Match::NEVER,
    numbers_are_fixed: 1,
    ocalls_change_thread: 1,
    ..Convention::UNKNOWN
};

/// They are in the order of the ABI's numbers, which begin at 1.
const USERCALLS: &str = "read read_alloc write flush close bind_stream accept_stream \
    connect_stream launch_thread exit wait send insecure_time alloc free async_queues";

/// Where a thread's page at its GS base has the rsp of a usercall, or else 0.
const GS_SAVED_RSP: u64 = 16;
/// Above that rsp lie a word of floating-point state, rbx, rbp, r12 to r15, and the return address.
const SAVED_RETURN_ADDRESS: u64 = 56;

pub struct Fortanix;

impl Runtime for Fortanix {
    fn inspect(&self, host: &HostProcess) -> Option<Hints> {
        let converted = host
            .arguments
            .iter()
            .filter(|path| path.extension().is_some_and(|suffix| suffix == "sgxs"));
        let mut files: Vec<_> = converted.clone().map(|path| path.with_extension("")).collect();
        // Somebody who converts by hand may keep both under other names, but side by side.
        files.extend(
            converted.flat_map(|path| ["elf", "so"].map(|suffix| path.with_extension(suffix))),
        );
        (!files.is_empty()).then(|| Hints { runtime: NAME, files, ..Hints::default() })
    }

    fn names(&self) -> &'static [&'static str] {
        &[NAME]
    }

    fn boundary_sites(&self, _host: &HostProcess) -> Option<BoundarySites> {
        let no_ecalls = Some("a Fortanix EDP thread enters once, and stays until it ends");
        Some(BoundarySites { uses_vdso: true, no_ecalls, ..BoundarySites::new(CONVENTION) })
    }

    fn call_names(&self, _host: &HostProcess) -> Vec<CallNames> {
        let callees = USERCALLS.split(' ').map(|name| Callee { name: name.into(), handler: None });
        let calls = (1..).map(|number| (CallKind::Ocall, number)).zip(callees).collect();
        vec![CallNames { enclave: None, calls }]
    }

    fn suspended(&self, tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
        let thread = Tcs::read_uninterrupted(tcs, &memory)?.located_by_ssa(tcs);
        let saved = memory.word(thread.gs_base.plus(GS_SAVED_RSP)).ok()?;
        let saved = (saved != 0).then_some(Addr(saved))?;
        let returns_by = saved.plus(SAVED_RETURN_ADDRESS);
        let frame = FrameState::new(Pc::Return(Addr(memory.word(returns_by).ok()?)))
            .with(Register::RSP, returns_by.plus(8).0)
            .with_saved(Register::callee_saved(), saved.plus(8));
        // Its thread-local variables lie on the heap, and no FS base leads to them.
        Some(SuspendedThread {
            frame,
            entry: thread.entry,
            fs_base: None,
            entered_from: HostFrame::Gone,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::memory::fake::FakeMemory;
    use crate::runtime::fake::FakeHost;

    #[test]
    fn the_elf_file_is_found_from_the_converted_one() {
        let arguments = vec!["ftxsgx-runner", "--signature", "dummy", "out/my.app.sgxs"];
        let hints = FakeHost { arguments, ..FakeHost::default() }.inspect().unwrap();
        assert_eq!((hints.runtime, &*hints.files[0]), ("fortanix-edp", Path::new("out/my.app")));
        assert_eq!(
            FakeHost { arguments: vec!["cat", "sgxs"], ..FakeHost::default() }.inspect(),
            None
        );
    }

    #[test]
    fn an_exit_is_a_usercall_by_its_number_or_else_a_return() {
        let host = FakeHost { arguments: vec!["ftxsgx-runner", "a.sgxs"], ..FakeHost::default() };
        let module = host.inspect().unwrap().module().unwrap();
        let convention = module.boundary_sites(&host.host()).unwrap().convention;
        let calls = module.call_names(&host.host()).remove(0).calls;
        let name = |rdi| Some(&*calls.get(&(CallKind::Ocall, convention.number(rdi)))?.name);
        let expected = [Some("read"), Some("connect_stream"), Some("wait"), Some("async_queues")];
        assert_eq!([1, 8, 11, 16].map(name), expected);
        // An application's own usercalls have the top bit set.
        assert_eq!([0, 17, 0x8000_0001].map(name), [None; 3]);
        assert_eq!(
            [0, 1, 0x8000_0000].map(|rdi| convention.returns.fits(rdi)),
            [true, false, false]
        );
    }

    const BASE: Addr = Addr(0x7f00_0000_0000);
    const TCS: Addr = Addr(BASE.0 + 0x9000);
    const SAVED: Addr = Addr(BASE.0 + 0x7000);

    fn thread(exits: u64, saved: Addr) -> FakeMemory {
        let mut memory = FakeMemory::default();
        memory.put_words(TCS.plus(16), &[0xa000, 1 << 32 | exits, 0x1234, 0, 0, 0x8000]);
        memory.put_words(BASE.plus(0x8000 + 16), &[saved.0]);
        memory.put_words(saved, &[100, 101, 102, 103, 104, 105, 106, 107]);
        memory
    }

    #[test]
    fn a_usercall_has_saved_its_caller() {
        let memory = thread(0, SAVED);
        let SuspendedThread { mut frame, entry, .. } = Fortanix.suspended(TCS, &memory).unwrap();
        assert_eq!((frame.pc, entry), (Pc::Return(Addr(107)), BASE.plus(0x1234)));
        let saved = [Register::RBX, Register::RBP, Register::R15, Register::RSP];
        let expected = [101, 102, 106, SAVED.0 + 64];
        assert_eq!(saved.map(|register| frame.value(register, &memory).unwrap()), expected);
    }

    #[test]
    fn a_running_an_interrupted_and_a_production_thread_are_in_no_usercall() {
        for memory in [thread(0, Addr(0)), thread(1, SAVED), FakeMemory::default()] {
            assert_eq!(Fortanix.suspended(TCS, &memory), None);
        }
    }
}
