//! One CPU's way through an event, from QEMU's callbacks to the model and back.

use std::mem;

use super::Machine;
use super::frame::{self, Frame};
use super::hardware::{Hardware, Register};
use super::microcode::{self, Jump};
use super::resume_flag::ResumeFlag;
use crate::arch::{AddressSpace, Exception, Linear, Privilege, Registers, Vector, flags};
use crate::sgx::{self, Completion, Thread};

/// ENCLS and ENCLU are these two bytes and one more.
const SGX_OPCODE: [u8; 2] = [0x0f, 0x01];
const ENCLS: u8 = 0xcf;
const ENCLU: u8 = 0xd7;
const SGX_LENGTH: u64 = 3;
const INT_N_LENGTH: u64 = 2;

/// A jump here faults, which yields an exact frame.
const NOWHERE: Linear = Linear(1 << 63);
/// In EFER. Without it SYSCALL raises #UD, as it does in an enclave.
const SYSCALL_ENABLE: u64 = 1;

const CPUID_OUTPUTS: [Register; 4] = [Register::RAX, Register::RBX, Register::RCX, Register::RDX];

/// What is left to do from an earlier callback.
#[derive(Default)]
enum Pending {
    #[default]
    Nothing,
    /// QEMU is running a CPUID or RDMSR, whose outputs are to be replaced by these.
    Answer([u64; 4]),
    /// QEMU is running a CPUID in an enclave. It is to be undone, and to raise #UD.
    Refusal { outputs: [u64; 4], rip: u64 },
    /// The kernel's handler is about to start.
    Delivery(Delivery),
    /// The microcode is saving x87 and SSE state for an asynchronous exit.
    Exit(Box<Event>),
}

#[derive(Clone, Copy)]
struct Delivery {
    handler: Linear,
    is_exception: bool,
    /// The CPUID that was undone just before.
    refused: Option<u64>,
}

/// An interrupt or exception that the kernel has yet to see.
struct Event {
    frame: Frame,
    /// The state of the code that was interrupted.
    registers: Registers,
    exception: Option<Exception>,
    /// Where QEMU delivered it.
    handler: Linear,
}

enum Fetched {
    Encls,
    Enclu,
    Other,
    /// Another CPU has unmapped the instruction since it ran.
    Gone,
}

pub struct Vcpu {
    machine: &'static Machine,
    hardware: Hardware,
    thread: Option<Thread>,
    pending: Pending,
    exception_raised: bool,
    resume_flag: ResumeFlag,
    /// [`sgx::Sgx::tlb_generation`] at the last flush.
    tlb_generation: u64,
}

impl Vcpu {
    pub fn new(machine: &'static Machine, hardware: Hardware) -> Self {
        Self {
            machine,
            hardware,
            thread: None,
            pending: Pending::Nothing,
            exception_raised: false,
            resume_flag: ResumeFlag::default(),
            tlb_generation: 0,
        }
    }

    /// Whether [`Self::attend`] must run before the next block, or after the present instruction.
    pub fn needs_attention(&self) -> bool {
        !matches!(self.pending, Pending::Nothing | Pending::Exit(_))
    }

    pub fn before_cpuid(&mut self, offset_in_page: u64) {
        let leaf = self.hardware.get(Register::RAX) as u32;
        if self.thread.is_some() {
            // rip is stale within a block, but in the right page.
            let rip = Linear(self.hardware.get(Register::RIP)).page() + offset_in_page;
            let outputs = CPUID_OUTPUTS.map(|register| self.hardware.get(register));
            self.pending = Pending::Refusal { outputs, rip: rip.0 };
        } else if sgx::answers_cpuid(leaf) {
            let answer = self.machine.sgx().cpuid(leaf, self.hardware.get(Register::RCX) as u32);
            self.pending = Pending::Answer(answer.map(u64::from));
        } else if let (super::clock::CPUID_LEAF, Some(rates)) = (leaf, self.machine.clock_rates) {
            self.pending = Pending::Answer(rates);
        }
    }

    pub fn before_rdmsr(&mut self) {
        let rcx = self.hardware.get(Register::RCX);
        if rcx as u32 == sgx::FEATURE_CONTROL_MSR && self.hardware.get(Register::CS) & 3 == 0 {
            let rbx = self.hardware.get(Register::RBX);
            self.pending = Pending::Answer([sgx::FEATURE_CONTROL.into(), rbx, rcx, 0]);
        }
    }

    pub fn before_iretq(&mut self) {
        let (kernel, rsp) = kernel_stack(&self.hardware);
        self.resume_flag.before_iretq(&kernel, rsp);
    }

    pub fn exception_raised(&mut self) {
        self.exception_raised = true;
    }

    /// The CPU has pushed a frame and stands at `handler`. QEMU would deliver an exception again if
    /// this callback jumped, so the work waits for [`Self::attend`].
    pub fn event_delivered(&mut self, handler: Linear) {
        let is_exception = mem::take(&mut self.exception_raised);
        // The firmware takes interrupts too, in real mode.
        if !is_exception && handler.is_in_upper_half() {
            let (kernel, rsp) = kernel_stack(&self.hardware);
            self.resume_flag.after_interrupt(&kernel, rsp);
        }
        let mut refused = None;
        match self.pending {
            Pending::Nothing => {}
            Pending::Answer(outputs) => self.set_outputs(outputs),
            Pending::Refusal { outputs, rip } => {
                self.set_outputs(outputs);
                refused = Some(rip);
            }
            // This is an NMI, and it will return to where the work stands.
            Pending::Delivery(_) | Pending::Exit(_) => return,
        }
        let may_be_sgx = || {
            is_exception && frame::handler(&self.kernel(), Vector::INVALID_OPCODE) == Some(handler)
        };
        self.pending = match self.thread.is_some() || may_be_sgx() {
            true => Pending::Delivery(Delivery { handler, is_exception, refused }),
            false => Pending::Nothing,
        };
    }

    /// Does what is pending, and returns where to jump, if anywhere.
    pub fn attend(&mut self) -> Option<Linear> {
        match self.pending {
            Pending::Answer(outputs) => {
                self.set_outputs(outputs);
                self.pending = Pending::Nothing;
                None
            }
            // CPUID has made TCG write its flags out, so they survive the jump.
            Pending::Refusal { .. } => Some(NOWHERE),
            Pending::Delivery(delivery)
                if self.hardware.get(Register::RIP) == delivery.handler.0 =>
            {
                self.pending = Pending::Nothing;
                let jump = self.handle(self.read_event(delivery))?;
                self.hardware.set(Register::RSP, jump.rsp.0);
                Some(jump.rip)
            }
            _ => None,
        }
    }

    /// The second half of an asynchronous exit, once the microcode has saved x87 and SSE state.
    pub fn finish_aex(&mut self) {
        let (Pending::Exit(mut event), Some(thread)) =
            (mem::take(&mut self.pending), self.thread.take())
        else {
            unreachable!("only an exit from an enclave saves state");
        };
        let (kernel, inside) = (self.kernel(), event.registers);
        let mut state = microcode::saved_state(&kernel, &event.frame);
        let Event { registers, exception, .. } = &mut *event;
        if let Some(fault) = exception {
            self.machine.sgx().attribute_fault(&thread, &kernel, fault);
        }
        self.machine.sgx().aex(thread, registers, &mut state, exception, &self.hardware);
        self.hardware.update(&inside, registers);
        self.match_syscall_to_mode();
        microcode::restore_and_jump(&kernel, &event.frame, &state, self.deliver(&event));
    }

    fn read_event(&self, delivery: Delivery) -> Event {
        let (kernel, live) = (self.kernel(), self.hardware.registers());
        let (frame, error_code) = Frame::read(&kernel, Linear(live.rsp));
        let mut registers = Registers {
            rip: delivery.refused.unwrap_or(frame.rip),
            rflags: frame.rflags,
            rsp: frame.rsp,
            ..live
        };
        let exception =
            delivery.is_exception.then(|| match frame::vector(&kernel, delivery.handler) {
                _ if delivery.refused.is_some() => Exception::INVALID_OPCODE,
                Some(vector) => Exception {
                    vector,
                    error_code,
                    address: (vector == Vector::PAGE_FAULT)
                        .then(|| Linear(self.hardware.get(Register::CR2))),
                },
                // INT 0x80, which an enclave may not use.
                None => {
                    registers.rip -= INT_N_LENGTH;
                    Exception::INVALID_OPCODE
                }
            });
        Event { frame, registers, exception, handler: delivery.handler }
    }

    /// Returns `None` for an event that is no business of SGX.
    fn handle(&mut self, mut event: Event) -> Option<Jump> {
        let privilege = event.frame.privilege();
        let in_enclave = self.thread.is_some() && privilege == Privilege::User;
        let fetched = match event.exception {
            Some(Exception::INVALID_OPCODE) => self.fetch(Linear(event.registers.rip)),
            _ => Fetched::Other,
        };
        let result = match (fetched, privilege) {
            (Fetched::Encls, Privilege::Kernel) | (Fetched::Enclu, Privilege::User) => {
                self.execute(&event)
            }
            (Fetched::Gone, _) => {
                event.frame.write(&self.kernel(), &event.registers, 0);
                Ok(microcode::resume(&event.frame))
            }
            _ if in_enclave => Err(event.exception),
            _ => return None,
        };
        self.machine.microcode.map(&self.kernel());
        Some(result.unwrap_or_else(|exception| {
            event.exception = exception;
            if !in_enclave {
                return self.deliver(&event);
            }
            let jump = microcode::save_state(&event.frame);
            self.pending = Pending::Exit(Box::new(event));
            jump
        }))
    }

    /// Runs the SGX instruction that raised `event`: ENCLS in the kernel, or else ENCLU.
    fn execute(&mut self, event: &Event) -> Result<Jump, Option<Exception>> {
        let (frame, mut registers) = (&event.frame, event.registers);
        registers.rip += SGX_LENGTH;
        registers.set_flags(flags::RESUME, 0);
        let space = address_space(&self.hardware, frame.privilege());
        let completion = match space.privilege {
            Privilege::Kernel => {
                self.machine.sgx().encls(&mut registers, &space).map(|()| Completion::Plain)
            }
            Privilege::User => self.machine.sgx().enclu(&mut self.thread, &mut registers, &space),
        }?;
        if self.thread.is_some() {
            let generation = self.machine.sgx().tlb_generation();
            if mem::replace(&mut self.tlb_generation, generation) != generation {
                self.hardware.flush_tlb();
            }
        }

        let kernel = AddressSpace { privilege: Privilege::Kernel, ..space };
        self.hardware.update(&event.registers, &registers);
        frame.write(&kernel, &registers, microcode::delay_turns(self.machine.transition_cost));
        if completion != Completion::Plain {
            self.match_syscall_to_mode();
        }
        Ok(match completion {
            Completion::Plain => microcode::resume(frame),
            Completion::Transition => microcode::delay_and_resume(frame),
            Completion::Resume(state) => microcode::restore_and_resume(&kernel, frame, &state),
        })
    }

    /// Leaves frame and CR2 as if the CPU had raised `event` itself, and returns the way to its
    /// handler. The exceptions that the model swaps for each other all use the same stack.
    fn deliver(&self, event: &Event) -> Jump {
        let (kernel, exception) = (self.kernel(), event.exception);
        let error_code = exception.and_then(|exception| exception.error_code);
        event.frame.write(&kernel, &event.registers, error_code.unwrap_or(0).into());
        if let Some(address) = exception.and_then(|exception| exception.address) {
            self.hardware.set(Register::CR2, address.0);
        }
        let handler = exception.and_then(|exception| frame::handler(&kernel, exception.vector));
        Jump {
            rip: handler.unwrap_or(event.handler),
            rsp: event.frame.at - if error_code.is_some() { 8 } else { 0 },
        }
    }

    /// Reads no further than the CPU did: the next page need not be mapped.
    fn fetch(&self, rip: Linear) -> Fetched {
        let kernel = self.kernel();
        let byte = |index: usize| kernel.read(rip + index as u64).map(|[byte]| byte);
        for (index, expected) in SGX_OPCODE.into_iter().enumerate() {
            match byte(index) {
                Ok(found) if found == expected => {}
                Ok(_) => return Fetched::Other,
                Err(_) => return Fetched::Gone,
            }
        }
        match byte(SGX_OPCODE.len()) {
            Ok(ENCLS) => Fetched::Encls,
            Ok(ENCLU) => Fetched::Enclu,
            Ok(_) => Fetched::Other,
            Err(_) => Fetched::Gone,
        }
    }

    fn match_syscall_to_mode(&self) {
        let others = self.hardware.get(Register::EFER) & !SYSCALL_ENABLE;
        let enable = if self.thread.is_some() { 0 } else { SYSCALL_ENABLE };
        self.hardware.set(Register::EFER, others | enable);
    }

    fn set_outputs(&self, values: [u64; 4]) {
        for (register, value) in CPUID_OUTPUTS.into_iter().zip(values) {
            self.hardware.set(register, value);
        }
    }

    fn kernel(&self) -> AddressSpace<'_> {
        address_space(&self.hardware, Privilege::Kernel)
    }
}

fn kernel_stack(hardware: &Hardware) -> (AddressSpace<'_>, Linear) {
    (address_space(hardware, Privilege::Kernel), Linear(hardware.get(Register::RSP)))
}

fn address_space(hardware: &Hardware, privilege: Privilege) -> AddressSpace<'_> {
    AddressSpace { memory: hardware, cr3: hardware.get(Register::CR3), privilege }
}
