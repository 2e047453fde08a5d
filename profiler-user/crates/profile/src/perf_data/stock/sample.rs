//! A sample's events, its frames and its copy of the stack.

use linux_perf_data::linux_perf_event_reader::{
    AttrFlags, CpuMode, EventRecord, RawEventRecord, RecordParseInfo, SampleFormat,
};
use perf_event_open_sys::bindings as sys;
use rustc_hash::FxHashMap;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Task, Tid, Time};
use sgxprof_core::sampler::record::Fields;
use sgxprof_core::unwind::FrameState;

use super::record::{bytes, task};
use super::{Facts, PerfEvent};
use crate::perf_data::read::raw_stack;

/// The fields that begin a sample. Each is one word. The crate misreads the counters that follow
/// them, and skips the branches.
const FIXED: SampleFormat = SampleFormat::IDENTIFIER
    .union(SampleFormat::IP)
    .union(SampleFormat::TID)
    .union(SampleFormat::TIME)
    .union(SampleFormat::ADDR)
    .union(SampleFormat::ID)
    .union(SampleFormat::STREAM_ID)
    .union(SampleFormat::CPU)
    .union(SampleFormat::PERIOD);

/// `perf record --off-cpu` gives its sums times from here on, so that they come last.
const AFTER_ALL: u64 = u64::MAX << 32;

const BRANCH_LEN: u64 = 24;
/// x86-64 has no more of the registers that a sample of user space can hold, and arm64 has 33.
const X86_REGISTERS: u32 = 24;

pub struct PerfSample<'a> {
    /// The index of each event that it counts for, with its period. The leader of a group can sample for all.
    pub periods: &'a [(usize, u64)],
    pub task: Task,
    pub time: Option<Time>,
    /// From the leaf on, and never empty. A caller's address lies within its call.
    pub frames: &'a [(CpuMode, Addr)],
    /// Whether outer frames are known to be missing from those.
    pub is_cut: bool,
    pub user_stack: UserStack<'a>,
}

pub enum UserStack<'a> {
    /// There is no copy, or no need for one.
    None,
    Copied(FrameState, &'a [u8]),
    /// It is of a 32-bit program or of another architecture.
    Foreign,
}

pub struct SampleDecoder<'a> {
    facts: &'a Facts,
    by_id: FxHashMap<u64, usize>,
    /// The latest value of each counter. One that children inherit counts for each thread.
    counters: FxHashMap<(u64, Tid), u64>,
    periods: Vec<(usize, u64)>,
    frames: Vec<(CpuMode, Addr)>,
}

impl<'f> SampleDecoder<'f> {
    pub fn new(facts: &'f Facts) -> Self {
        let events = facts.events.iter().enumerate();
        let by_id = events.flat_map(|(index, event)| event.ids.iter().map(move |id| (*id, index)));
        let (counters, periods, frames) = Default::default();
        Self { facts, by_id: by_id.collect(), counters, periods, frames }
    }

    pub fn decode<'a>(
        &'a mut self,
        index: usize,
        raw: &RawEventRecord<'a>,
    ) -> Option<PerfSample<'a>> {
        let (event, sample_format) =
            (&self.facts.events[index], raw.parse_info.sample_format & FIXED);
        let parse_info = RecordParseInfo { sample_format, ..raw.parse_info };
        let EventRecord::Sample(head) =
            RawEventRecord { parse_info, ..raw.clone() }.parse().ok()?
        else {
            return None;
        };
        let is_unknown = |id| id != 0 && !self.by_id.contains_key(&id);
        if self.facts.events.len() > 1 && head.id.is_some_and(is_unknown) {
            return None;
        }
        let task = task(head.pid.unwrap_or(-1), head.tid.unwrap_or(-1));
        let mut fields =
            Fields(bytes(raw.data).get(8 * sample_format.bits().count_ones() as usize..)?);
        self.periods.clear();
        if !event.has(SampleFormat::READ) || !self.read_counters(&mut fields, event, task.tid)? {
            self.periods.push((index, head.period.unwrap_or(event.period())));
        }
        let depth = if event.has(SampleFormat::CALLCHAIN) { fields.u64()? } else { 0 };
        let chain = fields.bytes(depth.checked_mul(8)?)?.as_chunks().0;
        self.frames.clear();
        self.frames.push((head.cpu_mode, Addr(head.ip.unwrap_or(0))));
        let mut is_cut = !self.add_chain(chain, event);
        if event.has(SampleFormat::RAW) {
            fields.u32().and_then(|len| fields.bytes(len.into()))?;
        }
        if event.has(SampleFormat::BRANCH_STACK) {
            is_cut |= self.add_branches(&mut fields, event)?;
        }
        let user_stack = self.user_stack(fields, event, raw.parse_info.sample_regs_user)?;
        let time = head.timestamp.filter(|time| *time < AFTER_ALL).map(Time);
        let (periods, frames) = (&self.periods, &self.frames);
        Some(PerfSample { periods, task, time, frames, is_cut, user_stack })
    }

    /// What each counter has gained is its period. It returns whether the counters have ids.
    fn read_counters(&mut self, fields: &mut Fields, event: &PerfEvent, tid: Tid) -> Option<bool> {
        let has = |flag: u32| event.read_format() & flag != 0;
        let words = |flags: u32| 8 * u64::from((event.read_format() & flags).count_ones());
        let times =
            words(sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING);
        let (count, times) = match has(sys::PERF_FORMAT_GROUP) {
            true => (fields.u64().filter(|_| fields.bytes(times).is_some())?, 0),
            false => (1, times),
        };
        let tid = if event.is(AttrFlags::INHERIT) { tid } else { Tid(0) };
        for _ in 0..count {
            let (value, _times) = (fields.u64()?, fields.bytes(times)?);
            let id = Fields(fields.bytes(words(sys::PERF_FORMAT_ID))?).u64();
            fields.bytes(words(sys::PERF_FORMAT_LOST))?;
            let Some((id, index)) = id.and_then(|id| self.by_id.get_key_value(&id)) else {
                continue;
            };
            let earlier = self.counters.insert((*id, tid), value).unwrap_or(0);
            // A smaller value is that of a new thread with an old one's id.
            let gain = value.checked_sub(earlier).unwrap_or(value);
            self.periods.extend((gain > 0).then_some((*index, gain)));
        }
        Some(has(sys::PERF_FORMAT_ID))
    }

    /// Returns whether the kernel got to the chain's end.
    fn add_chain(&mut self, chain: &[[u8; 8]], event: &PerfEvent) -> bool {
        let own = self.frames[0].0;
        let (mut mode, mut is_interrupted, mut depth) = (own, true, 0);
        for word in chain.iter().map(|word| u64::from_le_bytes(*word)) {
            if word >= sys::PERF_CONTEXT_MAX {
                is_interrupted = true;
                mode = match word {
                    sys::PERF_CONTEXT_KERNEL => CpuMode::Kernel,
                    sys::PERF_CONTEXT_USER => CpuMode::User,
                    sys::PERF_CONTEXT_HV => CpuMode::Hypervisor,
                    sys::PERF_CONTEXT_GUEST => mode,
                    sys::PERF_CONTEXT_GUEST_KERNEL => CpuMode::GuestKernel,
                    sys::PERF_CONTEXT_GUEST_USER => CpuMode::GuestUser,
                    _ => return false,
                };
                continue;
            }
            // The first repeats the sample's own address. Zero is how a root says that it has no caller.
            if word != 0 && (depth > 0 || mode != own) {
                self.frames.push((mode, Addr(word - u64::from(!is_interrupted))));
            }
            (is_interrupted, depth) = (false, depth + 1);
        }
        depth != event.max_depth()
    }

    /// With `--call-graph lbr`, the CPU keeps the latest calls of user space that have not returned.
    /// It returns whether these are the stack, which then has no known root.
    fn add_branches(&mut self, fields: &mut Fields, event: &PerfEvent) -> Option<bool> {
        let has = |flag: u32| event.branch_format() & flag != 0;
        let count = fields.u64()?;
        fields.bytes(if has(sys::PERF_SAMPLE_BRANCH_HW_INDEX) { 8 } else { 0 })?;
        let branches = fields.bytes(count.checked_mul(BRANCH_LEN)?)?;
        fields.bytes(if has(sys::PERF_SAMPLE_BRANCH_COUNTERS) { 8 * count } else { 0 })?;
        if !has(sys::PERF_SAMPLE_BRANCH_CALL_STACK) || count == 0 {
            return Some(false);
        }
        let calls = branches.chunks(BRANCH_LEN as usize).map(Fields);
        match self.frames.iter().position(|(mode, _)| *mode == CpuMode::User) {
            Some(interrupted) => self.frames.truncate(interrupted + 1),
            None => self.frames.push((CpuMode::User, Addr(Fields(&branches[8..]).u64()?))),
        }
        self.frames.extend(calls.filter_map(|mut call| Some((CpuMode::User, Addr(call.u64()?)))));
        Some(true)
    }

    fn user_stack<'a>(
        &self,
        mut fields: Fields<'a>,
        event: &PerfEvent,
        registers: u64,
    ) -> Option<UserStack<'a>> {
        let has_callers = self.frames[1..].iter().any(|(mode, _)| *mode == CpuMode::User);
        let is_hosts = matches!(self.frames[0].0, CpuMode::User | CpuMode::Kernel);
        let has_copy = event.has(SampleFormat::REGS_USER) && event.has(SampleFormat::STACK_USER);
        if !has_copy || has_callers || !is_hosts {
            return Some(UserStack::None);
        }
        let is_x86 = match &self.facts.arch {
            Some(arch) => arch == "x86_64",
            None => registers >> X86_REGISTERS == 0,
        };
        Some(match fields.u64()? as u32 {
            sys::PERF_SAMPLE_REGS_ABI_NONE => UserStack::None,
            sys::PERF_SAMPLE_REGS_ABI_64 if is_x86 => {
                let (frame, bytes) = raw_stack(fields, registers)?;
                UserStack::Copied(frame, bytes)
            }
            _ => UserStack::Foreign,
        })
    }
}
