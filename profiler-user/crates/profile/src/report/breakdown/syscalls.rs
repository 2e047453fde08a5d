//! The system call of the application that a stack lies in.
//!
//! Under a library OS that is the call which entered the library OS, whatever the host then asks of
//! the kernel. Elsewhere it is the call which entered the kernel.

use sgxprof_core::marker::Marker;
use sgxprof_core::place::Place;

use super::runtime_code::{Runtimes, is_library_os, is_library_os_host, is_transition, plain_name};
use super::syscall_names as names;
use crate::aggregate::{StackFrame, is_runtime_image};
use crate::model::{Function, FunctionId, Profile, StackId, Stacks};

/// A stripped C library has up to so many functions without names between a wrapper and its call.
const MAX_HIDDEN_FRAMES: usize = 3;
/// Parts of the names of the host's functions that have entered an enclave, or serve one.
const SERVING: [&str; 5] = ["ocall", "ecall", "async_exit_pointer", "sgx_raise", "rpc_thread_loop"];
/// Go's functions that make whichever system call their caller names.
const GO_TRAMPOLINE: &str = "Syscall";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Syscall<'a> {
    /// Such as `pread64`. Calls that the stack cannot tell apart read `fsync or fdatasync`.
    Named(&'a str),
    /// It is in a system call, but no frame says in which.
    Unnamed,
    /// The program's own code.
    Outside,
    /// What a library OS and its host do by themselves, such as starting up.
    Runtime,
    /// A program that runs beside a library OS, such as the script that starts it.
    OtherProgram,
    /// The stack is cut or unreadable where it would tell.
    Unknown,
    Profiler,
}

impl<'a> Syscall<'a> {
    pub fn name(self) -> &'a str {
        match self {
            Self::Named(name) => name,
            Self::Unnamed => "[unnamed system call]",
            Self::Outside => "[no system call]",
            Self::Runtime => "[runtime, no system call]",
            Self::OtherProgram => "[other programs]",
            Self::Unknown => "[unknown]",
            Self::Profiler => Marker::Profiler.name(),
        }
    }
}

/// What a function says about the system call of its stacks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role<'a> {
    /// Every system call passes through it.
    Entry,
    /// It serves one of these calls.
    Handler(&'a str),
    /// It is entered as a system call is, but serves none.
    NoCall,
    /// It stands for frames that are missing.
    Gap,
    Other,
}

pub struct Syscalls<'a> {
    stacks: &'a Stacks,
    roles: Vec<Role<'a>>,
    is_library_os: Vec<bool>,
    has_library_os: bool,
    has_stacks: bool,
}

impl<'a> Syscalls<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let functions = profile.stacks.functions();
        Self {
            stacks: &profile.stacks,
            roles: functions.iter().map(role).collect(),
            is_library_os: functions.iter().map(is_library_os).collect(),
            has_library_os: Runtimes::of(profile).has_library_os,
            has_stacks: profile.origin.has_stacks,
        }
    }

    pub fn of(&self, stack: StackId) -> Syscall<'a> {
        // The compiler may have copied a handler into its caller, so inlined functions count.
        let is_code = |id: &FunctionId| !self.stacks[*id].is_event_marker();
        let frames = Vec::from_iter(self.stacks.calls(stack).filter(is_code));
        let Some(leaf) = frames.first().map(|id| &self.stacks[*id]) else {
            return Syscall::Unknown;
        };
        let in_kernel = frames.iter().take_while(|id| self.place(**id) == Place::Kernel).count();
        let (kernel, user) = frames.split_at(in_kernel);
        if leaf.place == Place::Profiler {
            Syscall::Profiler
        } else if leaf.place == Place::GuestKernel {
            Syscall::Unknown
        } else if self.has_library_os {
            self.of_library_os(user)
        } else if user.last().is_some_and(|root| self.is_unread(*root)) {
            // An SDK's host would be its caller, so this may be a library OS.
            Syscall::Unknown
        } else if let Some(call) = self.of_wait(stack) {
            call
        } else {
            self.of_kernel(kernel, user)
        }
    }

    fn place(&self, id: FunctionId) -> Place {
        self.stacks[id].place
    }

    fn role(&self, id: FunctionId) -> Role<'a> {
        self.roles[id.index()]
    }

    fn is_unread(&self, id: FunctionId) -> bool {
        self.role(id) == Role::Gap && self.place(id) == Place::Enclave
    }

    fn of_library_os(&self, user: &[FunctionId]) -> Syscall<'a> {
        let is_inside = |id: &FunctionId| {
            let function = &self.stacks[*id];
            self.is_library_os[id.index()]
                || function.place == Place::Enclave && !is_transition_marker(function)
        };
        let Some(inside) = user.iter().position(is_inside) else { return self.of_host(user) };
        let frames = &user[inside..];
        let len = frames.iter().take_while(|id| self.is_library_os[id.index()]).count();
        let (library_os, callers) = frames.split_at(len);
        if let Some(call) = self.of_handlers(library_os, callers) {
            return call;
        }
        if callers.first().is_some_and(|caller| self.role(*caller) == Role::Gap) {
            return Syscall::Unknown;
        }
        let Some(outermost) = library_os.last() else { return Syscall::Outside };
        // The way in and out is the same for every call, and an OCALL's way has lost its caller.
        let is_on_the_way = library_os.iter().all(|id| is_transition(&self.stacks[*id], false));
        let is_blind = !self.has_stacks || self.stacks[*outermost].is_nameless();
        if is_on_the_way || is_blind { Syscall::Unknown } else { Syscall::Runtime }
    }

    /// The host works for itself while it builds the enclave or starts a thread. Once it has entered,
    /// only the enclave's frames tell whom it works for.
    fn of_host(&self, user: &[FunctionId]) -> Syscall<'a> {
        let is_gap =
            |id: &FunctionId| self.role(*id) == Role::Gap || self.place(*id) == Place::Enclave;
        let may_serve = |it: &Function| SERVING.iter().any(|part| plain_name(it).contains(part));
        let in_runtime =
            user.iter().map(|id| &self.stacks[*id]).filter(|it| is_library_os_host(it));
        let is_blind = !self.has_stacks || user.is_empty();
        match in_runtime.clone().next() {
            _ if is_blind || user.iter().any(is_gap) => Syscall::Unknown,
            None => Syscall::OtherProgram,
            Some(_) if in_runtime.clone().all(StackFrame::is_nameless) => Syscall::Unknown,
            Some(_) if in_runtime.clone().any(may_serve) => Syscall::Unknown,
            Some(_) => Syscall::Runtime,
        }
    }

    fn of_kernel(&self, kernel: &[FunctionId], user: &[FunctionId]) -> Syscall<'a> {
        let Some(root) = kernel.last() else { return Syscall::Outside };
        let is_blind = !self.has_stacks || self.stacks[*root].is_nameless();
        let unless_found = if is_blind { Syscall::Unknown } else { Syscall::Outside };
        self.of_handlers(kernel, user).unwrap_or(unless_found)
    }

    /// The recorder has noted the system call of a wait, whose stack has no frames of the kernel.
    fn of_wait(&self, stack: StackId) -> Option<Syscall<'a>> {
        let marker = self.stacks.leaf(stack).filter(|leaf| leaf.is_event_marker())?;
        let starts = ["[sleeping in ", "[waiting for a CPU in "];
        let rest = starts.iter().find_map(|start| marker.identity.name.strip_prefix(start))?;
        Some(match rest.strip_suffix(']')? {
            "host code" | "enclave code" => Syscall::Outside,
            call if call.starts_with('(') => Syscall::Unknown,
            call => Syscall::Named(call),
        })
    }

    /// `served` are the frames of a kernel or a library OS, from the leaf on. The result is absent if
    /// they hold no entry of a system call.
    fn of_handlers(&self, served: &[FunctionId], callers: &[FunctionId]) -> Option<Syscall<'a>> {
        let entry = served.iter().position(|id| self.role(*id) == Role::Entry)?;
        if served[..entry].iter().any(|id| self.role(*id) == Role::NoCall) {
            return Some(Syscall::Runtime);
        }
        // One handler may call another, so the outermost is the application's.
        let handler = served[..entry].iter().rev().find_map(|id| match self.role(*id) {
            Role::Handler(calls) => Some(calls),
            _ => None,
        });
        if let Some(call) = handler.filter(|calls| names::choices(calls).count() == 1) {
            return Some(Syscall::Named(call));
        }
        let wrapper = self.wrapper(callers);
        let made = wrapper.and_then(|it| names::made_by(plain_name(it), &it.image));
        let Some(calls) = handler else {
            return Some(made.map_or(Syscall::Unnamed, Syscall::Named));
        };
        let made = made.filter(|made| names::choices(calls).any(|call| call == *made));
        let named = || names::named_after(wrapper?.identity.name.split('@').next()?, calls);
        Some(Syscall::Named(made.or_else(named).unwrap_or(calls)))
    }

    /// The function that chose the system call.
    fn wrapper(&self, callers: &[FunctionId]) -> Option<&'a Function> {
        let stacks = self.stacks;
        let is_passed = |function: &&Function| {
            let name = &*function.identity.name;
            let is_gos = name.contains("syscall") && name.contains(GO_TRAMPOLINE);
            is_gos || names::is_trampoline(plain_name(function)) && !name.starts_with("syscall.")
        };
        let mut functions = callers.iter().map(|id| &stacks[*id]).skip_while(is_passed).peekable();
        let first = *functions.peek()?;
        if !first.is_nameless() || !is_runtime_image(&first.image, first.place) {
            return Some(first);
        }
        let in_library = functions.take_while(|function| function.image == first.image);
        in_library.take(MAX_HIDDEN_FRAMES + 1).find(|function| !function.is_nameless())
    }
}

fn is_transition_marker(function: &Function) -> bool {
    function.is_marker && [Marker::Eenter.name(), Marker::Eexit.name()].contains(&&*function.name)
}

fn role(function: &Function) -> Role<'_> {
    let name = plain_name(function);
    let gaps = [Marker::Cut, Marker::Enclave, Marker::Unconfirmed].map(Marker::name);
    let (is_entry, calls) = match function.place {
        Place::Kernel => (names::is_kernel_entry(name), names::served_by_kernel(name)),
        _ if function.is_marker && gaps.contains(&name) => return Role::Gap,
        _ if function.image.is_empty() && !function.is_marker => return Role::Gap,
        _ if is_library_os(function) && names::is_no_call(name) => return Role::NoCall,
        _ if is_library_os(function) => (
            names::is_library_os_entry(name),
            names::served_by_gramine(name).or(names::served_by_occlum(name)),
        ),
        _ => (false, None),
    };
    if is_entry { Role::Entry } else { calls.map_or(Role::Other, Role::Handler) }
}
