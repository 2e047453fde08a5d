//! The registers and memory of the CPU whose callback is running.

use std::ffi::{CStr, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::{ptr, slice};

use super::api::{self, GArray};
use crate::arch::{Memory, Physical, Registers};

/// An index into [`NAMES`].
#[derive(Clone, Copy)]
pub struct Register(usize);

/// The general registers come first, in the order of their encoding.
const NAMES: [&str; 23] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "cs", "fs_base", "gs_base", "cr2", "cr3", "efer",
];

impl Register {
    pub const RAX: Self = Self(0);
    pub const RCX: Self = Self(1);
    pub const RDX: Self = Self(2);
    pub const RBX: Self = Self(3);
    pub const RSP: Self = Self(4);
    pub const RIP: Self = Self(16);
    pub const CS: Self = Self(17);
    const FS_BASE: Self = Self(18);
    const GS_BASE: Self = Self(19);
    pub const CR2: Self = Self(20);
    pub const CR3: Self = Self(21);
    pub const EFER: Self = Self(22);
}

/// Where guest RAM starts in QEMU's memory. The interface has no atomic access, so that goes here.
static RAM: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
/// If a q35 machine has RAM above 4 GiB, that follows its first 2 GiB in QEMU's memory.
const HIGH_RAM: u64 = 4 << 30;
const HOLE_BELOW_HIGH_RAM: u64 = 2 << 30;

/// Notes that the guest's address `at`, which is below 2 GiB, is QEMU's `host`.
pub fn learn_ram(at: Physical, host: *mut u8) {
    assert!(!host.is_null(), "the microcode is not in RAM");
    RAM.store(host.wrapping_sub(at.0 as usize), Ordering::Relaxed);
}

pub struct Hardware {
    handles: [*mut c_void; NAMES.len()],
    buffer: *mut GArray<u8>,
}

// SAFETY: the handles are plain numbers, and the buffer belongs to this value alone.
unsafe impl Send for Hardware {}

impl Hardware {
    /// This and all other methods must be called from a CPU's callback, which QEMU asserts.
    pub fn new() -> Self {
        // SAFETY: QEMU returns an array of descriptors, which we never free.
        let all = unsafe {
            let array = &*api::qemu_plugin_get_registers();
            slice::from_raw_parts(array.data, array.len as usize)
        };
        let handle = |name: &str| {
            // SAFETY: each descriptor's name is a C string that lives as long as QEMU.
            let found = all
                .iter()
                .find(|r| unsafe { CStr::from_ptr(r.name) }.to_bytes() == name.as_bytes());
            found.unwrap_or_else(|| panic!("QEMU's CPU has no register {name}")).handle
        };
        Self { handles: NAMES.map(handle), buffer: api::g_byte_array_new() }
    }

    pub fn get(&self, register: Register) -> u64 {
        self.fill(&[]);
        // SAFETY: the handle came from QEMU, and the buffer from GLib.
        let done = unsafe { api::qemu_plugin_read_register(self.handles[register.0], self.buffer) };
        assert!(done, "cannot read {}", NAMES[register.0]);
        let mut value = [0; 8];
        self.copy_out(&mut value);
        u64::from_le_bytes(value)
    }

    pub fn set(&self, register: Register, value: u64) {
        self.fill(&value.to_le_bytes());
        // SAFETY: as in `get`; no register in `NAMES` is wider than the buffer.
        let done =
            unsafe { api::qemu_plugin_write_register(self.handles[register.0], self.buffer) };
        assert!(done, "cannot write {}", NAMES[register.0]);
    }

    /// All but rip and rflags, which are exact only in an interrupt frame.
    pub fn registers(&self) -> Registers {
        Registers {
            fs_base: self.get(Register::FS_BASE),
            gs_base: self.get(Register::GS_BASE),
            ..Registers::from_general(std::array::from_fn(|index| self.get(Register(index))))
        }
    }

    /// Writes those that differ from `old`, except rip, rflags and rsp: they go into the frame.
    pub fn update(&self, old: &Registers, new: &Registers) {
        let general = old.general().into_iter().zip(new.general()).enumerate();
        let bases = [
            (Register::FS_BASE.0, (old.fs_base, new.fs_base)),
            (Register::GS_BASE.0, (old.gs_base, new.gs_base)),
        ];
        for (index, (old, new)) in general.chain(bases) {
            if old != new && index != Register::RSP.0 {
                self.set(Register(index), new);
            }
        }
    }

    /// QEMU does it for any write to CR3.
    pub fn flush_tlb(&self) {
        self.set(Register::CR3, self.get(Register::CR3));
    }

    fn fill(&self, bytes: &[u8]) {
        // SAFETY: the buffer came from GLib, and the pointer and length describe `bytes`.
        unsafe {
            api::g_byte_array_set_size(self.buffer, 0);
            api::g_byte_array_append(self.buffer, bytes.as_ptr(), bytes.len() as c_uint);
        }
    }

    /// Copies as much as both have room for.
    fn copy_out(&self, into: &mut [u8]) {
        // SAFETY: QEMU has just filled the buffer, and no more than its length is read.
        unsafe {
            let GArray { data, len } = *self.buffer;
            ptr::copy_nonoverlapping(data, into.as_mut_ptr(), into.len().min(len as usize));
        }
    }
}

/// As on a bus, an address with nothing behind it reads as zeros and ignores writes.
impl Memory for Hardware {
    fn read(&self, at: Physical, into: &mut [u8]) {
        // SAFETY: the buffer came from GLib, and QEMU sizes it.
        match unsafe { api::qemu_plugin_read_memory_hwaddr(at.0, self.buffer, into.len()) } {
            0 => self.copy_out(into),
            _ => into.fill(0),
        }
    }

    /// Going through QEMU also discards code that was translated from these bytes.
    fn write(&self, at: Physical, bytes: &[u8]) {
        self.fill(bytes);
        // SAFETY: the buffer came from GLib.
        unsafe { api::qemu_plugin_write_memory_hwaddr(at.0, self.buffer) };
    }

    fn replace_word(&self, at: Physical, old: u64, new: u64) -> bool {
        let ram = RAM.load(Ordering::Relaxed);
        // It is known from the first ENCLS on, long before there is an enclave.
        if ram.is_null() {
            return false;
        }
        let offset = if at.0 >= HIGH_RAM { at.0 - HOLE_BELOW_HIGH_RAM } else { at.0 };
        // SAFETY: `at` is an aligned entry of a page table that the guest's kernel made, so it lies
        // in RAM, which QEMU keeps in one mapping. Other CPUs change such entries atomically.
        let word = unsafe { AtomicU64::from_ptr(ram.add(offset as usize).cast()) };
        word.compare_exchange(old, new, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }
}
