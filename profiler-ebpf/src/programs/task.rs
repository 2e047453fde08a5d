//! The running thread: its ids, its registers, and what the programs remember of it.

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_ANY, pt_regs};
use aya_ebpf::helpers::generated::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_current_task_btf, bpf_ktime_get_ns,
    bpf_task_pt_regs,
};
use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_user};
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use sgxprof_ebpf::kernel::{Field, MISSING, Offsets};
use sgxprof_ebpf::thread::BoundaryTracker;
use sgxprof_ebpf::{ExitRegisters, RESUME_FLAG};

use crate::boundary::Switchless;
use crate::counting::SETTINGS;
use crate::namespace;
use crate::paging::InDriver;

/// The key is the address of a task.
#[map]
pub static THREADS: LruHashMap<u64, Thread> = LruHashMap::with_max_entries(1, 0);

#[unsafe(no_mangle)]
static OFFSETS: Global<Offsets> = Global::new([MISSING; Field::COUNT]);

/// New values of maps are copied from here, since the stack has no room for the largest.
pub static ZEROS: [u64; 128] = [0; _];

#[repr(C)]
pub struct Thread {
    /// Tells it from an earlier task at its address.
    ids: u64,
    pub boundary: BoundaryTracker,
    pub switchless: Switchless,
    pub in_driver: InDriver,
    /// If the page of its present fault is to get a stack, this is how many pages that stands for.
    pub touch_weight: u32,
    /// Its process's id in our own PID namespace, once it has exited.
    pub pid_at_exit: u32,
}

impl Thread {
    #[inline(always)]
    pub fn kernel_pid(&self) -> u32 {
        (self.ids >> 32) as u32
    }
}

#[derive(Clone, Copy)]
pub struct Current {
    pub task: u64,
    ids: u64,
}

impl Current {
    #[inline(always)]
    pub fn get() -> Self {
        // SAFETY: these helpers take no argument, and every program may call them.
        unsafe { Self { task: bpf_get_current_task(), ids: bpf_get_current_pid_tgid() } }
    }

    /// Returns the process id in the initial PID namespace. It takes no read of the kernel's memory.
    #[inline(always)]
    pub fn kernel_pid(self) -> u32 {
        (self.ids >> 32) as u32
    }

    /// This and `tid` return ids in our own PID namespace.
    #[inline(always)]
    pub fn pid(self) -> u32 {
        if namespace::is_nested() { namespace::process_id(self.task) } else { self.kernel_pid() }
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        if namespace::is_nested() { namespace::thread_id(self.task) } else { self.ids as u32 }
    }

    #[inline(always)]
    pub fn known_thread(self) -> Option<&'static mut Thread> {
        existing(&THREADS, &self.task).filter(|thread| thread.ids == self.ids)
    }

    #[inline(always)]
    pub fn thread(self) -> Option<&'static mut Thread> {
        self.known_thread().or_else(|| {
            let thread = zeroed(&THREADS, &self.task)?;
            thread.ids = self.ids;
            Some(thread)
        })
    }
}

#[inline(always)]
pub fn existing<K, V>(map: &LruHashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: a value stays allocated while a program runs. All are plain integers, so another
    // program that writes one meanwhile does no harm to this one.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// Inserts a value of zeros for `key`, and returns it.
#[inline(always)]
pub fn zeroed<K, V>(map: &LruHashMap<K, V>, key: &K) -> Option<&'static mut V> {
    const { assert!(size_of::<V>() <= size_of::<[u64; 128]>()) };
    // SAFETY: there are enough zeros, and every value is plain integers.
    map.insert(key, unsafe { &*ZEROS.as_ptr().cast::<V>() }, BPF_ANY.into()).ok()?;
    existing(map, key)
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}

/// Registers that stay valid while the program runs.
#[derive(Clone, Copy)]
pub struct Registers(pub *const pt_regs);

/// Reads one register, or the bitwise OR of several.
macro_rules! register {
    ($registers:expr, $($name:ident)+) => {{
        let at = $registers.0;
        // SAFETY: see the type. The reads are volatile because the verifier accepts only whole
        // loads at constant offsets.
        unsafe { $((&raw const (*at).$name).read_volatile())|+ }
    }};
}
pub(crate) use register;

impl Registers {
    /// Returns the registers with which the running thread left user mode. This needs Linux 5.15 and BTF.
    #[inline(always)]
    pub fn of_user() -> Self {
        // SAFETY: the argument is the running task.
        Self(unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as *const pt_regs)
    }

    #[inline(always)]
    pub fn after_aex(self) -> bool {
        let exit = ExitRegisters {
            rax: register!(self, rax),
            rbx: register!(self, rbx),
            rcx: register!(self, rcx),
            rip: register!(self, rip),
            scrubbed: register!(self, rdx rsi rdi r8 r9 r10 r11 r12 r13 r14 r15),
        };
        exit.after_aex()
    }

    /// An AEX clears the resume flag, and our breakpoint at the AEP sets it. Whatever comes between
    /// that and the ERESUME finds the same registers, but has caused no exit.
    #[inline(always)]
    pub fn after_uncounted_aex(self) -> bool {
        self.after_aex() && register!(self, eflags) & RESUME_FLAG == 0
    }

    /// Copies the registers in the order of their DWARF numbers.
    #[inline(always)]
    pub fn copy_to(self, into: &mut [u64; 17]) {
        macro_rules! copy {
            ($($number:literal $name:ident)+) => { $(into[$number] = register!(self, $name);)+ };
        }
        copy!(0 rax 1 rdx 2 rcx 3 rbx 4 rsi 5 rdi 6 rbp 7 rsp 8 r8 9 r9 10 r10 11 r11 12 r12);
        copy!(13 r13 14 r14 15 r15 16 rip);
    }
}

/// Reads an integer from the host's memory. It fails if the page is not present.
#[inline(always)]
pub fn read_user<T>(at: u64) -> Option<T> {
    if SETTINGS.load().may_read == 0 {
        return None;
    }
    // SAFETY: the helper fails on a bad address, and every caller asks for integers.
    unsafe { bpf_probe_read_user(at as *const T) }.ok()
}

#[inline(always)]
pub fn read_kernel<T>(at: u64) -> Option<T> {
    // SAFETY: the helper fails on a bad address, and every caller asks for integers.
    unsafe { bpf_probe_read_kernel(at as *const T) }.ok()
}

#[inline(always)]
pub fn field<T>(object: u64, field: Field) -> Option<T> {
    read_kernel(address_of(object, field)?)
}

#[inline(always)]
pub fn address_of(object: u64, field: Field) -> Option<u64> {
    // SAFETY: a `Global` is its value, and the index is in it. The read is volatile because user
    // space sets the value.
    let offset = unsafe { (&raw const OFFSETS).cast::<u32>().add(field as usize).read_volatile() };
    (offset != MISSING).then(|| object.wrapping_add(offset.into()))
}
