//! The records that the kernel writes for our perf events (see perf_event_open(2)).

use perf_event_open_sys::bindings as sys;
use sgxprof_ebpf::counters::Kind;
use sgxprof_ebpf::events::{Poll, RawEvent, WaitRecord};
use sgxprof_ebpf::{ExitRegisters, RESUME_FLAG};

use crate::addr::Addr;
use crate::enclave::Aex;
use crate::ids::{Pid, Task, Tid, Time};
use crate::memory::CopiedMemory;
use crate::unwind::{FrameState, Pc, Register};

/// perf's mask for the general registers and rip.
pub const USER_REGISTERS: u64 = 0xff_01ff;

/// The same with rflags, which comes after rip.
pub const SAMPLED_REGISTERS: u64 = USER_REGISTERS | 1 << 9;

/// The registers of [`USER_REGISTERS`] in perf's order; `None` is rip.
pub fn user_register_order() -> impl Iterator<Item = Option<Register>> {
    use Register as R;
    let low = [R::RAX, R::RBX, R::RCX, R::RDX, R::RSI, R::RDI, R::RBP, R::RSP];
    low.map(Some).into_iter().chain([None]).chain(R::numbered().map(Some))
}

/// One tick of the timer, or another event whose stack is wanted.
#[derive(Clone, Copy, Debug)]
pub struct RawSample<'a> {
    pub task: Task,
    pub time: Time,
    pub in_kernel: bool,
    pub ip: Addr,
    pub kernel_chain: &'a [[u8; 8]],
    /// It is absent for a kernel thread, and for one that has given up its memory on exit.
    pub user: Option<UserState<'a>>,
    /// It is absent for a tick.
    pub event: Option<RawEvent>,
    /// The bytes of a [`WaitRecord`], if it has a poll. One is too large to pass along with each tick.
    pub with_poll: Option<&'a [u8]>,
}

/// A thread as it last left user mode.
#[derive(Clone, Copy, Debug)]
pub struct UserState<'a> {
    pub frame: FrameState,
    /// The asynchronous exit that the registers show, if they do.
    pub aex: Option<Aex>,
    /// Whether the registers are those that an EEXIT leaves.
    pub after_eexit: bool,
    pub is_32_bit: bool,
    /// Whether it has just been through a breakpoint or a fault at this instruction.
    pub has_resume_flag: bool,
    /// The top of the stack, which the kernel copied during the tick, up to the first absent page.
    pub stack: CopiedMemory<'a>,
}

impl RawSample<'_> {
    pub fn is(&self, kind: Kind) -> bool {
        self.event.is_some_and(|event| event.key.kind == kind as u32)
    }

    /// The kernel deals with a breakpoint with interrupts off, so a tick that falls due meanwhile comes
    /// on the way back, at the instruction that has the breakpoint.
    pub fn trapped_at(&self) -> Option<Addr> {
        let is_user_tick = !self.in_kernel && self.event.is_none();
        self.user
            .as_ref()
            .filter(|user| is_user_tick && user.has_resume_flag)
            .map(|user| user.frame.pc.addr())
    }

    /// The kernel frames, innermost first.
    pub fn kernel_frames(&self) -> impl Iterator<Item = Addr> {
        let entries = self.kernel_chain.iter().map(|entry| u64::from_le_bytes(*entry));
        entries.filter(|entry| *entry < sys::PERF_CONTEXT_MAX).map(Addr)
    }
}

impl<'a> UserState<'a> {
    /// Describes a 64-bit thread without the resume flag.
    #[inline(always)]
    pub fn new(frame: FrameState, stack: CopiedMemory<'a>) -> Self {
        use Register as R;
        let value = |register| frame.known(register).unwrap_or_default();
        let scrubbed = [R::RDX, R::RSI, R::RDI].into_iter().chain(R::numbered());
        let registers = ExitRegisters {
            rax: value(R::RAX),
            rbx: value(R::RBX),
            rcx: value(R::RCX),
            rip: frame.pc.addr().0,
            scrubbed: scrubbed.fold(0, |bits, register| bits | value(register)),
        };
        let aex = registers.after_aex().then(|| Aex {
            tcs: Addr(registers.rbx),
            host_sp: value(R::RSP),
            host_bp: value(R::RBP),
        });
        let after_eexit = registers.after_eexit();
        Self { frame, aex, after_eexit, is_32_bit: false, has_resume_flag: false, stack }
    }
}

/// A record of the timer's ring.
#[expect(clippy::large_enum_variant, reason = "a reader must not allocate")]
pub enum TimerRecord<'a> {
    Sample(RawSample<'a>),
    /// The kernel has paused the timer, because of `kernel.perf_event_max_sample_rate`.
    Throttled,
    /// So many records before this one found the ring full.
    Lost(u64),
}

impl<'a> TimerRecord<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (kind, misc, mut fields) = Fields::of(bytes)?;
        match kind {
            sys::PERF_RECORD_SAMPLE => {}
            sys::PERF_RECORD_THROTTLE => return Some(Self::Throttled),
            sys::PERF_RECORD_LOST => {
                let (_id, count) = (fields.u64()?, fields.u64()?);
                return Some(Self::Lost(count));
            }
            _ => return None,
        }
        let in_kernel = misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL;
        let (ip, task, time) = (Addr(fields.u64()?), fields.task()?, Time(fields.u64()?));
        let chain_len = fields.u64()?.checked_mul(8)?;
        let kernel_chain = fields.bytes(chain_len)?.as_chunks().0;
        let raw_len = fields.u32()?;
        let raw = fields.bytes(raw_len.into())?;
        let user = match fields.u64()? as u32 {
            sys::PERF_SAMPLE_REGS_ABI_NONE => None,
            abi => Some(fields.user_state(abi == sys::PERF_SAMPLE_REGS_ABI_32)?),
        };
        let (event, with_poll) = (None, None);
        let tick = RawSample { task, time, in_kernel, ip, kernel_chain, user, event, with_poll };
        Some(Self::Sample(if raw.len() < size_of::<RawEvent>() {
            tick
        } else {
            tick.described_by(raw)
        }))
    }
}

/// `raw` holds the record, or its start.
fn wait_record(raw: &[u8]) -> WaitRecord {
    let mut bytes = [0; size_of::<WaitRecord>()];
    let len = raw.len().min(bytes.len());
    bytes[..len].copy_from_slice(&raw[..len]);
    bytemuck::must_cast(bytes)
}

impl<'a> RawSample<'a> {
    pub fn poll(&self) -> Option<Poll> {
        self.with_poll.map(|raw| wait_record(raw).poll)
    }

    fn described_by(mut self, raw: &'a [u8]) -> Self {
        let WaitRecord { event, registers, is_32_bit, .. } = wait_record(raw);
        (self.in_kernel, self.event) = (false, Some(event));
        if raw.len() >= size_of::<WaitRecord>() {
            self.with_poll = Some(raw);
        } else if raw.len() >= std::mem::offset_of!(WaitRecord, poll) {
            // The kernel's own fields are those of the thread that has made way.
            self.task = Task { pid: Pid(event.key.pid), tid: Tid(event.tid) };
            let [values @ .., rip] = registers;
            let frame = FrameState::with_values(Pc::Interrupted(Addr(rip)), values);
            let stack = CopiedMemory { start: Addr(registers[Register::RSP.index()]), bytes: &[] };
            self.user =
                Some(UserState { is_32_bit: is_32_bit != 0, ..UserState::new(frame, stack) });
        }
        self
    }
}

/// The fields of a record that have not been read yet.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// A record's type, its `misc` bits and its fields.
    pub fn of(record: &'a [u8]) -> Option<(u32, u32, Self)> {
        let mut fields = Self(record);
        Some((fields.u32()?, fields.u32()? & 0xffff, fields))
    }

    pub fn bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..len as usize)
    }

    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(4)?.first_chunk()?))
    }

    pub fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes(8)?.first_chunk()?))
    }

    pub fn task(&mut self) -> Option<Task> {
        Some(Task { pid: Pid(self.u32()?), tid: Tid(self.u32()?) })
    }

    pub fn text(&self) -> &'a [u8] {
        self.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    fn user_state(&mut self, is_32_bit: bool) -> Option<UserState<'a>> {
        let words: &[[u8; 8]; Register::COUNT + 2] =
            self.bytes(8 * (Register::COUNT as u64 + 2))?.as_chunks().0.try_into().ok()?;
        let [rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, rip, rflags, numbered @ ..] =
            words.map(u64::from_le_bytes);
        let [r8, r9, r10, r11, r12, r13, r14, r15] = numbered;
        let values = [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15];
        let frame = FrameState::with_values(Pc::Interrupted(Addr(rip)), values);
        let room = self.u64()?;
        let bytes = self.bytes(room)?;
        let filled = if room == 0 { 0 } else { self.u64()? };
        let start = Addr(rsp);
        let stack = CopiedMemory { start, bytes: bytes.get(..filled as usize)? };
        let has_resume_flag = rflags & RESUME_FLAG != 0;
        Some(UserState { is_32_bit, has_resume_flag, ..UserState::new(frame, stack) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, misc: u32, words: &[u64]) -> Vec<u8> {
        let header = u64::from(kind) | u64::from(misc) << 32 | (words.len() as u64 + 1) << 51;
        [header].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect()
    }

    fn kernel_sample_after_aex() -> Vec<u8> {
        let header = [0xffff_ffff_8100_0010, 7 | 8 << 32, 99];
        let chain = [2, sys::PERF_CONTEXT_KERNEL, 0xffff_ffff_8100_0010];
        let no_raw_data = [4];
        let registers = [2, 3, 0x9000, 0x4010, 0, 0, 0, 0x7f10, 0x7f00, 0x4010, 0x202];
        let words =
            [&header[..], &chain, &no_raw_data, &registers, &[0; 8], &[16, 11, 12, 8]].concat();
        record(sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_KERNEL, &words)
    }

    #[test]
    fn a_kernel_sample_carries_the_exit_that_led_to_it() {
        let bytes = kernel_sample_after_aex();
        let Some(TimerRecord::Sample(sample)) = TimerRecord::parse(&bytes) else { panic!() };
        assert_eq!((sample.task, sample.time), (Task { pid: Pid(7), tid: Tid(8) }, Time(99)));
        assert!(sample.in_kernel);
        assert_eq!(sample.kernel_frames().collect::<Vec<_>>(), [sample.ip]);
        let user = sample.user.unwrap();
        assert_eq!(user.aex, Some(Aex { tcs: Addr(0x9000), host_sp: 0x7f00, host_bp: 0x7f10 }));
        assert_eq!((user.stack.start, user.stack.bytes), (Addr(0x7f00), &11u64.to_le_bytes()[..]));
    }

    #[test]
    fn a_wait_is_of_the_thread_in_its_raw_data() {
        let bytes = kernel_sample_after_aex();
        let Some(TimerRecord::Sample(other)) = TimerRecord::parse(&bytes) else { panic!() };
        let mut raw = [0; std::mem::offset_of!(WaitRecord, poll) + 4];
        raw[std::mem::offset_of!(RawEvent, tid)] = 9;
        raw[std::mem::offset_of!(WaitRecord, registers) + 8 * Register::COUNT] = 0x40;
        let wait = other.described_by(&raw);
        let user = wait.user.unwrap();
        assert_eq!((wait.task.tid, user.frame.pc.addr()), (Tid(9), Addr(0x40)));
        assert!(user.stack.bytes.is_empty() && !wait.in_kernel && wait.poll().is_none());
    }

    #[test]
    fn a_cut_sample_is_refused_and_a_damaged_one_never_panics() {
        let whole = kernel_sample_after_aex();
        assert!((0..whole.len()).all(|len| TimerRecord::parse(&whole[..len]).is_none()));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = whole.clone();
            bytes[0] = random.u8(..12);
            bytes[random.usize(..whole.len())] = random.u8(..);
            if let Some(TimerRecord::Sample(RawSample { user: Some(user), .. })) =
                TimerRecord::parse(&bytes)
            {
                assert!(user.stack.bytes.len() < bytes.len());
            }
        }
    }
}
