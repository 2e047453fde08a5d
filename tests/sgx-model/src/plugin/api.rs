//! The part of QEMU's plugin interface that the model uses, and of GLib, in whose types it speaks.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use crate::arch::Linear;

/// The interface of QEMU 11.1. QEMU refuses the plugin if it does not offer this version.
pub const VERSION: c_int = 7;

pub const INTERRUPT: c_int = 1;
pub const EXCEPTION: c_int = 2;
const MAY_WRITE_REGISTERS_AND_PC: c_int = 3;
const IF_NOT_EQUAL: c_int = 3;

pub type PluginId = u64;
pub type Callback = extern "C" fn(cpu: c_uint, data: *mut c_void);
type EventCallback = extern "C" fn(cpu: c_uint, kind: c_int, from: u64, to: u64, data: *mut c_void);

#[repr(C)]
pub struct Info {
    target_name: *const c_char,
    versions: [c_int; 2],
    system_emulation: bool,
    smp_vcpus: c_int,
    pub max_vcpus: c_int,
}

/// A block that is being translated.
#[repr(C)]
pub struct Block([u8; 0]);

#[repr(C)]
pub struct Instruction([u8; 0]);

#[repr(C)]
pub struct RegisterDescriptor {
    pub handle: *mut c_void,
    pub name: *const c_char,
    feature: *const c_char,
    is_read_only: bool,
}

/// The visible fields of a `GArray` or `GByteArray`.
#[repr(C)]
pub struct GArray<T> {
    pub data: *mut T,
    pub len: c_uint,
}

/// A word for each CPU, which translated code can test without calling the plugin.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attention {
    scoreboard: *mut c_void,
    offset: usize,
}

// SAFETY: the scoreboard is never freed, and each CPU touches only its own word.
unsafe impl Send for Attention {}
// SAFETY: as above.
unsafe impl Sync for Attention {}

unsafe extern "C" {
    pub fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: PluginId,
        callback: extern "C" fn(&Block, *mut c_void),
        data: *mut c_void,
    );
    pub fn qemu_plugin_register_vcpu_discon_cb(
        id: PluginId,
        kinds: c_int,
        callback: EventCallback,
        data: *mut c_void,
    );
    pub fn qemu_plugin_set_pc(address: u64) -> !;

    pub fn qemu_plugin_get_registers() -> *mut GArray<RegisterDescriptor>;
    pub fn qemu_plugin_read_register(handle: *mut c_void, append_to: *mut GArray<u8>) -> bool;
    pub fn qemu_plugin_write_register(handle: *mut c_void, value: *mut GArray<u8>) -> bool;
    pub fn qemu_plugin_read_memory_hwaddr(at: u64, into: *mut GArray<u8>, length: usize) -> c_int;
    pub fn qemu_plugin_write_memory_hwaddr(at: u64, bytes: *mut GArray<u8>) -> c_int;

    pub safe fn g_byte_array_new() -> *mut GArray<u8>;
    pub fn g_byte_array_set_size(array: *mut GArray<u8>, length: c_uint) -> *mut GArray<u8>;
    pub fn g_byte_array_append(
        array: *mut GArray<u8>,
        bytes: *const u8,
        length: c_uint,
    ) -> *mut GArray<u8>;

    safe fn qemu_plugin_tb_n_insns(block: &Block) -> usize;
    safe fn qemu_plugin_tb_get_insn(block: &Block, index: usize) -> Option<&Instruction>;
    safe fn qemu_plugin_insn_size(instruction: &Instruction) -> usize;
    safe fn qemu_plugin_insn_vaddr(instruction: &Instruction) -> u64;
    safe fn qemu_plugin_insn_haddr(instruction: &Instruction) -> *mut u8;
    fn qemu_plugin_insn_data(instruction: &Instruction, into: *mut u8, length: usize) -> usize;
    safe fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: &Instruction,
        callback: Callback,
        rights: c_int,
        data: *mut c_void,
    );
    safe fn qemu_plugin_register_vcpu_insn_exec_cond_cb(
        instruction: &Instruction,
        callback: Callback,
        rights: c_int,
        condition: c_int,
        word: Attention,
        compared_with: u64,
        data: *mut c_void,
    );
    safe fn qemu_plugin_scoreboard_new(size_per_cpu: usize) -> *mut c_void;
    safe fn qemu_plugin_u64_set(word: Attention, cpu: c_uint, value: u64);
}

impl Attention {
    pub fn new() -> Self {
        let scoreboard = qemu_plugin_scoreboard_new(size_of::<u64>());
        Self { scoreboard, offset: 0 }
    }

    pub fn set(&self, cpu: c_uint, wanted: bool) {
        qemu_plugin_u64_set(*self, cpu, wanted.into());
    }
}

impl Block {
    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        (0..qemu_plugin_tb_n_insns(self)).filter_map(|index| qemu_plugin_tb_get_insn(self, index))
    }
}

impl Instruction {
    pub fn address(&self) -> Linear {
        Linear(qemu_plugin_insn_vaddr(self))
    }

    /// Where its bytes lie in QEMU's own memory.
    pub fn host_address(&self) -> *mut u8 {
        qemu_plugin_insn_haddr(self)
    }

    /// Its bytes, if it has exactly so many.
    pub fn opcode<const LENGTH: usize>(&self) -> Option<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        (qemu_plugin_insn_size(self) == bytes.len()).then(|| {
            // SAFETY: the pointer and length describe `bytes`.
            unsafe { qemu_plugin_insn_data(self, bytes.as_mut_ptr(), bytes.len()) };
            bytes
        })
    }

    /// Has `callback` run before each execution, with `data` for its pointer.
    pub fn call(&self, callback: Callback, data: usize) {
        let data = ptr::without_provenance_mut(data);
        qemu_plugin_register_vcpu_insn_exec_cb(self, callback, MAY_WRITE_REGISTERS_AND_PC, data);
    }

    /// Has `callback` run before each execution by a CPU that wants attention.
    pub fn call_on(&self, attention: &Attention, callback: Callback) {
        let (rights, data) = (MAY_WRITE_REGISTERS_AND_PC, ptr::null_mut());
        qemu_plugin_register_vcpu_insn_exec_cond_cb(
            self,
            callback,
            rights,
            IF_NOT_EQUAL,
            *attention,
            0,
            data,
        );
    }
}
