//! What each counted thing is called. The names are part of the JSON summary.

use sgxprof_core::addr::Addr;
use sgxprof_core::event::Group;
use sgxprof_core::runtime::boundary;
use sgxprof_core::runtime::boundary::{CallNames, Callee};
use sgxprof_ebpf::convention::INDIRECT;
use sgxprof_ebpf::counters::{Event, Fault, Key, Kind, WAIT_AFTER_AEX, WAIT_IN_HOST};
use sgxprof_ebpf::thread::Cause;
use syscalls::x86_64::Sysno;

use crate::bpf::Counters;

/// Longer names of calls are cut.
const MAX_NAME_CHARS: usize = 200;

pub const FIRST_TOUCH: &str = "first touch";

/// The driver's requests, by their numbers. The first three build an enclave.
const REQUESTS: [&str; 8] = [
    "create",
    "add pages",
    "initialise",
    "provision",
    "remove all",
    "restrict permissions",
    "modify types",
    "remove pages",
];
const BUILDING_REQUESTS: u64 = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowName {
    pub event: Event,
    pub group: Group,
    pub name: String,
}

impl RowName {
    /// `None` for a row that counts something other than events.
    pub fn of(key: &Key, callee: Option<&Callee>) -> Option<Self> {
        let number = key.number;
        let (event, group, name) = match Kind::of(key.kind)? {
            Kind::Ecall => (Event::Ecall, Group::Call, call(number, callee)),
            Kind::Ocall => (Event::Ocall, Group::Call, call(number, callee)),
            Kind::SwitchlessEcall => (Event::Ecall, Group::Switchless, call(number, callee)),
            Kind::SwitchlessOcall => (Event::Ocall, Group::Switchless, call(number, callee)),
            Kind::Aex if number == Cause::OurTimer as u64 => {
                (Event::Aex, Group::Profiler, "timer".into())
            }
            Kind::Aex => (Event::Aex, Group::Exit, cause(number).into()),
            Kind::Fault => (Event::Epc, Group::Fault, fault(number).into()),
            Kind::Touch => (Event::Memory, Group::Fault, FIRST_TOUCH.into()),
            Kind::Request => {
                let group =
                    if number < BUILDING_REQUESTS { Group::Building } else { Group::Request };
                (Event::Epc, group, (*REQUESTS.get(number as usize).unwrap_or(&"other")).into())
            }
            Kind::Sleep => (Event::OffCpu, Group::Sleeping, wait(number)),
            Kind::Runnable => (Event::OffCpu, Group::Runnable, wait(number)),
            Kind::Displaced => (Event::OffCpu, Group::Profiler, "displaced".into()),
            _ => return None,
        };
        let name = if number == Counters::NO_NUMBER { "(no room for a name)".into() } else { name };
        Some(Self { event, group, name })
    }

    #[cfg(test)]
    fn title(&self) -> String {
        sgxprof_core::event::title(self.event, self.group, &self.name)
    }
}

pub fn kind_of_call(key: &Key) -> Option<boundary::CallKind> {
    Some(match Kind::of(key.kind)? {
        Kind::Ecall => boundary::CallKind::Ecall,
        Kind::Ocall => boundary::CallKind::Ocall,
        Kind::SwitchlessEcall => boundary::CallKind::SwitchlessEcall,
        Kind::SwitchlessOcall => boundary::CallKind::SwitchlessOcall,
        _ => return None,
    })
}

/// What the enclave's own names say comes before what those for any enclave do.
pub fn callee<'a>(names: &'a [CallNames], key: &Key) -> Option<&'a Callee> {
    let call = (kind_of_call(key)?, key.number);
    let is_own = |names: &&CallNames| {
        names.enclave.as_ref().is_some_and(|range| range.contains(&Addr(key.scope)))
    };
    let for_any = names.iter().filter(|names| names.enclave.is_none());
    names.iter().filter(is_own).chain(for_any).find_map(|names| names.calls.get(&call))
}

fn call(number: u64, callee: Option<&Callee>) -> String {
    match callee {
        Some(callee) => callee.name.chars().take(MAX_NAME_CHARS).collect(),
        None if number == u64::MAX => "(unreadable)".into(),
        None if number >= 2 * INDIRECT => Addr(number).to_string(),
        None => format!("#{}", number as i32),
    }
}

fn cause(number: u64) -> &'static str {
    match Cause::of(number) {
        Some(Cause::Timer | Cause::OurTimer) => "timer",
        Some(Cause::Interrupt) => "other interrupt",
        Some(Cause::PageFault) => "page fault",
        Some(Cause::Exception) => "exception",
        Some(Cause::Unknown) | None => "unknown",
    }
}

fn fault(number: u64) -> &'static str {
    match Fault::of(number) {
        Some(Fault::FirstTouch) => FIRST_TOUCH,
        Some(Fault::PageIn) => "page-in",
        Some(Fault::DynamicAdd) => "dynamic add",
        Some(Fault::Retry) | None => "retry",
    }
}

fn wait(number: u64) -> String {
    match (number, Sysno::new(number as usize)) {
        (WAIT_IN_HOST, _) => "host code".into(),
        (WAIT_AFTER_AEX, _) => "enclave code".into(),
        (_, Some(call)) => call.name().into(),
        (_, None) => format!("system call {number}"),
    }
}

/// The instruction that begins with `code`, if it is one that an enclave may not run.
pub fn illegal_instruction(code: [u8; 3]) -> Option<&'static str> {
    match code {
        [0x0f, 0xa2, _] => Some("CPUID"),
        [0x0f, 0x31, _] => Some("RDTSC"),
        [0x0f, 0x01, 0xf9] => Some("RDTSCP"),
        [0x0f, 0x05, _] => Some("SYSCALL"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(enclave: Option<std::ops::Range<Addr>>, name: &str) -> CallNames {
        let callee = Callee { name: name.into(), handler: None };
        CallNames { enclave, calls: [((boundary::CallKind::Ocall, 3), callee)].into() }
    }

    #[test]
    fn a_call_gets_its_own_enclaves_name_or_its_number() {
        let all = [
            names(Some(Addr(0x1000)..Addr(0x2000)), "one"),
            names(Some(Addr(0x2000)..Addr(0x3000)), "two"),
        ];
        let title = |kind, tcs, number| {
            let key = Key::new(7, kind, tcs, number);
            RowName::of(&key, callee(&all, &key)).unwrap().title()
        };
        assert_eq!(title(Kind::Ocall, 0x2000, 3), "ocall two");
        assert_eq!(title(Kind::Ocall, 0x3000, 3), "ocall #3");
        assert_eq!(title(Kind::Ecall, 0x1000, INDIRECT | 3), "ecall #3");
        assert_eq!(title(Kind::Ecall, 0x1000, u32::MAX.into()), "ecall #-1");
        assert_eq!(title(Kind::Sleep, 0, 202), "sleeping in futex");
    }
}
