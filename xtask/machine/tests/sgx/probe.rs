//! A small enclave around the routines in `probe.s`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::{io, ptr, slice};

use enclave_host::{
    Access, Arguments, Enclave, EntryFunction, Exit, Leaf, Offset, PAGE, Placement, Plan, Region,
    Tcs, TcsFields, sigstruct,
};

std::arch::global_asm!(include_str!("probe.s"), gpr = const FIRST_GPR - FS.0);

/// The place in the enclave of a label in `probe.s`.
macro_rules! label {
    ($name:ident) => {{
        unsafe extern "C" {
            safe static $name: u8;
        }
        $crate::probe::place_of(&raw const $name)
    }};
}
pub(crate) use label;

unsafe extern "C" {
    safe static probe_start: u8;
    safe static probe_end: u8;
}

/// High enough for an enclave at base 0.
pub const CODE: Offset = Offset(0x1_0000);
pub const FS: Offset = Offset(0x1_1000);
pub const GS: Offset = Offset(0x1_2000);
pub const DATA: Offset = Offset(0x4_0000);
const THREADS: u64 = 2;
const FIRST_TCS: u64 = 0x1_3000;
const FIRST_SSA: u64 = 0x2_0000;
const SSA_FRAMES: u32 = 2;
const FRAME_PAGES: u64 = 3;
const FIRST_GPR: u64 = FIRST_SSA + FRAME_PAGES * PAGE - 184;

pub const INVALID_OPCODE: u16 = 6;
pub const PROTECTION: u16 = 13;
pub const PAGE_FAULT: u16 = 14;

pub fn place_of(label: *const u8) -> Offset {
    Offset(CODE.0 + (label.addr() - (&raw const probe_start).addr()) as u64)
}

/// A debug enclave whose threads all start at [`CODE`].
pub fn plan(data_pages: u64) -> Plan {
    let length = place_of(&raw const probe_end).0 - CODE.0;
    // SAFETY: these are the bytes between two labels in one read-only section.
    let code = unsafe { slice::from_raw_parts(&raw const probe_start, length as usize) };
    let mut regions = vec![Region::new(CODE, Access::ReadExecute, code)];
    let ssa_pages = u64::from(SSA_FRAMES) * FRAME_PAGES;
    for thread in 0..THREADS {
        let ssa = Offset(FIRST_SSA + thread * ssa_pages * PAGE);
        let fields =
            TcsFields { entry: CODE, ssa, ssa_frames: SSA_FRAMES, fs_base: FS, gs_base: GS };
        regions.push(Region::tcs(Offset(FIRST_TCS + thread * PAGE), &fields));
        regions.push(Region::scratch(ssa, ssa_pages));
    }
    regions.push(Region::scratch(DATA, data_pages));
    Plan { debug: true, ssa_frame_pages: FRAME_PAGES as u32, regions }
}

/// Signing takes seconds on an emulated CPU, so each plan is signed once.
pub fn signed(plan: &Plan) -> [u8; 1808] {
    type Identity = (bool, [u8; 32]);
    static SIGNED: Mutex<BTreeMap<Identity, [u8; 1808]>> = Mutex::new(BTreeMap::new());
    let mut signed = SIGNED.lock().unwrap();
    *signed.entry((plan.debug, plan.measurement())).or_insert_with(|| sigstruct(plan))
}

/// GPRSGX, by the offsets of the SDM.
#[derive(Clone, Copy, Debug)]
pub struct Saved([u64; 23]);

impl Saved {
    pub fn rax(&self) -> u64 {
        self.0[0]
    }

    pub fn rsp(&self) -> u64 {
        self.0[4]
    }

    pub fn rflags(&self) -> u64 {
        self.0[16]
    }

    pub fn rip(&self) -> u64 {
        self.0[17]
    }

    pub fn host_stack(&self) -> [u64; 2] {
        [self.0[18], self.0[19]]
    }

    pub fn exit_info(&self) -> u32 {
        self.0[20] as u32
    }

    pub fn bases(&self) -> [u64; 2] {
        [self.0[21], self.0[22]]
    }
}

#[derive(Clone, Copy)]
pub enum Step {
    /// With these in rdi and rsi.
    Enter(u64, u64),
    /// Enters a second time, to move the saved rip past an instruction of two bytes.
    SkipInstruction,
    Resume,
}

pub struct Probe {
    pub enclave: Enclave,
    pub entry_function: EntryFunction,
    routine: Offset,
    memory: File,
}

impl Probe {
    pub fn new(routine: Offset) -> Self {
        Self::load(routine, &plan(1), Placement::Anywhere)
    }

    pub fn load(routine: Offset, plan: &Plan, placement: Placement) -> Self {
        Self {
            enclave: Enclave::load_signed(plan, placement, &signed(plan)).unwrap(),
            routine,
            entry_function: EntryFunction::vdso().unwrap(),
            memory: File::options().read(true).write(true).open("/proc/self/mem").unwrap(),
        }
    }

    pub fn address(&self, offset: Offset) -> u64 {
        self.enclave.address(offset)
    }

    /// The first thread, which is used where no other is named.
    pub fn tcs(&self) -> Tcs {
        self.enclave.threads()[0]
    }

    /// Enters with `shared` in rsi, which must be as large as the routine expects.
    pub fn enter<T>(&self, rdi: u64, shared: &T) -> Exit {
        self.enter_thread(self.tcs(), rdi, ptr::from_ref(shared) as u64)
    }

    pub fn enter_thread(&self, tcs: Tcs, rdi: u64, rsi: u64) -> Exit {
        let mut exit = Exit::Left;
        self.run(tcs, &[Step::Enter(rdi, rsi)], |last| exit = last);
        exit
    }

    /// Takes all steps from one stack frame: a resumed routine leaves on the stack of its entry.
    pub fn run(&self, tcs: Tcs, steps: &[Step], mut after_each: impl FnMut(Exit)) {
        let rdx = self.address(self.routine);
        for step in steps {
            let (leaf, rdi, rsi) = match *step {
                Step::Enter(rdi, rsi) => (Leaf::Enter, rdi, rsi),
                Step::SkipInstruction => (Leaf::Enter, self.gpr() + 136, 0),
                Step::Resume => (Leaf::Resume, 0, 0),
            };
            // SAFETY: a routine writes only to the enclave, the free stack and the atomics at rsi.
            after_each(unsafe {
                self.entry_function.enter(tcs, leaf, Arguments { rdi, rsi, rdx })
            });
        }
    }

    /// Reads with EDBGRD.
    pub fn read<const N: usize>(&self, address: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> u64 {
        u64::from_le_bytes(self.read(address).unwrap())
    }

    /// Writes with EDBGWR.
    pub fn set_tcs_flags(&self, flags: u64) {
        self.memory.write_all_at(&flags.to_le_bytes(), self.tcs().0 + 8).unwrap();
    }

    pub fn cssa(&self) -> u32 {
        self.word(self.tcs().0 + 24) as u32
    }

    /// The start of the first SSA frame.
    pub fn xsave(&self) -> u64 {
        self.address(Offset(FIRST_SSA))
    }

    pub fn saved(&self) -> Saved {
        let bytes: [u8; 184] = self.read(self.gpr()).unwrap();
        Saved(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    fn gpr(&self) -> u64 {
        self.address(Offset(FIRST_GPR))
    }
}

pub fn vector(exit: Exit) -> Option<u16> {
    match exit {
        Exit::Left => None,
        Exit::Exception { vector, .. } => Some(vector),
    }
}
