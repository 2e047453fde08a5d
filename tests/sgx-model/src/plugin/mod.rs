//! The model's side of QEMU: the entry point and the callbacks.
//!
//! A plugin sees an exact CPU only between translated blocks. Within one, rip and the arithmetic
//! flags are stale; a write to rflags misses the flags that TCG computes lazily; and the x87 tags
//! cannot be reached at all. So the model never works in the middle of a block:
//!
//! 1. The event takes its ordinary course. ENCLS and ENCLU raise #UD, since TCG does not know them,
//!    and the CPU pushes an exact [`frame`] as it does for any interrupt.
//! 2. Before the first instruction of the kernel's handler, [`vcpu`] runs the model.
//! 3. A few instructions of [`microcode`] finish the work, and then either return through the
//!    frame or go on to the handler. The kernel never learns of a #UD that was an SGX instruction.

mod api;
mod clock;
mod config;
mod frame;
mod hardware;
mod host_work;
mod microcode;
mod resume_flag;
mod vcpu;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, OnceLock};

use self::api::Attention;
use self::clock::Clock;
use self::config::Config;
use self::hardware::Hardware;
use self::microcode::Microcode;
use self::vcpu::Vcpu;
use crate::arch::Linear;
use crate::sgx::Sgx;

const CPUID: [u8; 2] = [0x0f, 0xa2];
const HLT: [u8; 1] = [0xf4];
const IRETQ: [u8; 2] = [0x48, 0xcf];
const RDMSR: [u8; 2] = [0x0f, 0x32];

/// What all CPUs share.
struct Machine {
    sgx: Mutex<Sgx>,
    microcode: Microcode,
    transition_cost: u64,
    /// The answer to [`clock::CPUID_LEAF`], unless the clock is the host's.
    clock_rates: Option<[u64; 4]>,
    counts_instructions: bool,
    attention: Attention,
    /// By number and not by thread: with counted instructions, one thread runs them all.
    cpus: Vec<OnceLock<Mutex<Vcpu>>>,
}

static MACHINE: OnceLock<Machine> = OnceLock::new();

impl Machine {
    fn get() -> &'static Self {
        MACHINE.get().expect("callbacks are registered after the machine is set")
    }

    fn sgx(&self) -> MutexGuard<'_, Sgx> {
        self.sgx.lock().expect("a panic ends QEMU")
    }
}

/// Runs `work` on the CPU that is calling, and asks for [`on_attention`] if it has more to do.
fn with_cpu<T>(index: c_uint, work: impl FnOnce(&mut Vcpu) -> T) -> T {
    let machine = Machine::get();
    let cpu =
        machine.cpus[index as usize].get_or_init(|| Vcpu::new(machine, Hardware::new()).into());
    let mut cpu = cpu.lock().expect("a panic ends QEMU");
    let result = work(&mut cpu);
    machine.attention.set(index, cpu.needs_attention());
    result
}

#[unsafe(export_name = "qemu_plugin_version")]
static VERSION: c_int = api::VERSION;

/// # Safety
///
/// The arguments must be those that QEMU passes when it loads a plugin.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: api::PluginId,
    info: &api::Info,
    argc: c_int,
    argv: *const *const c_char,
) -> c_int {
    // SAFETY: `argv` holds `argc` C strings.
    let args = (0..argc as usize).map(|index| unsafe { CStr::from_ptr(*argv.add(index)) });
    let machine = Config::parse(args.map(CStr::to_bytes)).and_then(|config| {
        Ok(Machine {
            sgx: Sgx::new(config.epc, config.epc_size, config.open_counters()?).into(),
            microcode: Microcode::new(config.microcode),
            transition_cost: config.transition_cost,
            clock_rates: config.clock.map(Clock::cpuid),
            counts_instructions: matches!(config.clock, Some(Clock::Instructions)),
            attention: Attention::new(),
            cpus: (0..info.max_vcpus).map(|_| OnceLock::new()).collect(),
        })
    });
    match machine.and_then(|machine| MACHINE.set(machine).or(Err("it is loaded twice".into()))) {
        // SAFETY: `id` is this plugin's, and the callbacks use no data pointer.
        Ok(()) => unsafe {
            api::qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation, ptr::null_mut());
            let events = api::INTERRUPT | api::EXCEPTION;
            api::qemu_plugin_register_vcpu_discon_cb(id, events, on_event, ptr::null_mut());
            0
        },
        Err(problem) => {
            eprintln!("SGX model: {problem}");
            1
        }
    }
}

extern "C" fn on_translation(block: &api::Block, _: *mut c_void) {
    let machine = Machine::get();
    // Work that is pending is done before a block, and after an instruction that is watched.
    let mut may_be_pending = true;
    for instruction in block.instructions() {
        if may_be_pending {
            instruction.call_on(&machine.attention, on_attention);
        }
        // A block is reused wherever its page is mapped, so only the offset in the page holds.
        let offset = instruction.address().offset_in_page() as usize;
        let watcher: Option<api::Callback> = match instruction.opcode() {
            Some(CPUID) => Some(on_cpuid),
            Some(IRETQ) => Some(on_iretq),
            Some(RDMSR) => Some(on_rdmsr),
            _ => None,
        };
        if let Some(watcher) = watcher {
            instruction.call(watcher, offset);
        }
        may_be_pending = watcher.is_some();
        if machine.counts_instructions && instruction.opcode() == Some(HLT) {
            instruction.call(on_halt, 0);
        }

        if let Some(at) = machine.microcode.locate(instruction.address()) {
            hardware::learn_ram(at, instruction.host_address());
            if instruction.address() == microcode::STATE_SAVED {
                instruction.call(on_state_saved, 0);
            }
        }
    }
}

/// QEMU reports an exception when it is raised. Once that, or an interrupt, has been delivered, it
/// reports an interrupt.
extern "C" fn on_event(cpu: c_uint, kind: c_int, _from: u64, to: u64, _: *mut c_void) {
    with_cpu(cpu, |cpu| match kind {
        api::EXCEPTION => cpu.exception_raised(),
        _ => cpu.event_delivered(Linear(to)),
    });
}

extern "C" fn on_attention(cpu: c_uint, _: *mut c_void) {
    if let Some(next) = with_cpu(cpu, Vcpu::attend) {
        // SAFETY: this long-jumps out of the callback, which holds no lock and has nothing to drop.
        unsafe { api::qemu_plugin_set_pc(next.0) }
    }
}

extern "C" fn on_cpuid(cpu: c_uint, offset_in_page: *mut c_void) {
    with_cpu(cpu, |cpu| cpu.before_cpuid(offset_in_page.addr() as u64));
}

extern "C" fn on_rdmsr(cpu: c_uint, _: *mut c_void) {
    with_cpu(cpu, Vcpu::before_rdmsr);
}

extern "C" fn on_iretq(cpu: c_uint, _: *mut c_void) {
    with_cpu(cpu, Vcpu::before_iretq);
}

extern "C" fn on_halt(_cpu: c_uint, _: *mut c_void) {
    host_work::wait();
}

extern "C" fn on_state_saved(cpu: c_uint, _: *mut c_void) {
    with_cpu(cpu, Vcpu::finish_aex);
}
