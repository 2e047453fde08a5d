//! One sample as `perf script` prints it, and the parts of its chain.

/// The frames of `enclave-host` between a thread's start and the function that holds the ENCLU.
const HOST_CALLERS: [&str; 3] = ["host_thread", "host_ecall", "call_door"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuMode {
    User,
    Kernel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub address: u64,
    pub name: String,
    pub file: String,
}

impl Frame {
    /// Parses `ADDRESS NAME (FILE)`. Both the name and the file may hold spaces.
    fn parse(text: &str) -> Option<Self> {
        let (address, rest) = text.trim().split_once(' ')?;
        let (name, file) = rest.strip_suffix(')')?.rsplit_once(" (")?;
        let address = u64::from_str_radix(address, 16).ok()?;
        Some(Self { address, name: name.trim().to_owned(), file: file.to_owned() })
    }

    pub fn is_kernel(&self) -> bool {
        self.address >> 63 == 1 || self.file.starts_with("[kernel.")
    }
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub command: String,
    /// Like the thread's id, -1 in the last moments of an exit, when the kernel has taken it back.
    pub pid: i32,
    pub tid: i32,
    pub cpu: u32,
    pub mode: CpuMode,
    pub seconds: f64,
    /// For `aex`, a count.
    pub period_ns: u64,
    pub event: String,
    /// From the root to the leaf.
    pub frames: Vec<Frame>,
}

impl Sample {
    /// Parses `COMMAND PID/TID [CPU] MODE TIME: PERIOD EVENT:`. Without a chain, the frame follows on that line.
    pub(crate) fn parse_header(line: &str) -> Option<Self> {
        let (before, after) = line.split_once(": ")?;
        let mut words = before.split_whitespace().rev();
        let seconds = words.next()?.parse().ok()?;
        let mode = match words.next()? {
            "U" => CpuMode::User,
            "K" => CpuMode::Kernel,
            _ => return None,
        };
        let cpu = words.next()?.trim_matches(['[', ']']).parse().ok()?;
        let (pid, tid) = words.next()?.split_once('/')?;
        let (period, rest) = after.trim().split_once(' ')?;
        let (event, frame) = rest.trim().split_once(':')?;
        Some(Self {
            command: words.rev().collect::<Vec<_>>().join(" "),
            pid: pid.parse().ok()?,
            tid: tid.parse().ok()?,
            cpu,
            mode,
            seconds,
            period_ns: period.parse().ok()?,
            event: event.to_owned(),
            frames: Frame::parse(frame).into_iter().collect(),
        })
    }

    /// perf prints a chain from the leaf up.
    pub(crate) fn parse_caller(&mut self, line: &str) -> Option<()> {
        self.frames.insert(0, Frame::parse(line)?);
        Some(())
    }

    /// Whether a frame has this name.
    pub fn has(&self, name: &str) -> bool {
        self.frames.iter().any(|frame| frame.name == name)
    }

    /// Whether the user frames have these names in this order, with any others between them.
    pub fn passes(&self, names: &str) -> bool {
        let mut chain = self.user_chain().into_iter();
        names.split(' ').all(|name| chain.any(|it| it == name))
    }

    /// The names of the frames below the kernel's.
    pub fn user_chain(&self) -> Vec<&str> {
        let user = self.frames.iter().take_while(|frame| !frame.is_kernel());
        user.map(|frame| frame.name.as_str()).collect()
    }

    pub fn user_leaf(&self) -> &str {
        self.user_chain().last().copied().unwrap_or_default()
    }

    /// The user frames from the outermost one called `root`. Empty if there is none.
    pub fn chain_from(&self, root: &str) -> Vec<&str> {
        self.user_chain().into_iter().skip_while(|&name| name != root).collect()
    }

    /// The user frames above the ENCLU, if those of `enclave-host` lead to it with no cut.
    pub fn above_whole_host_chain(&self) -> Option<Vec<&str>> {
        let chain = self.chain_from(HOST_CALLERS[0]);
        let above = chain.strip_prefix(&HOST_CALLERS)?.get(1..)?;
        (self.frames[0].name != "[cut]").then(|| above.to_vec())
    }

    /// Whether the chain is whole from the host's thread, through the enclave's entry, to the end of
    /// `path`: names with spaces between them.
    pub fn is_whole(&self, path: &str) -> bool {
        let expected = ["enclave_entry", "enclave_main"].into_iter().chain(path.split(' '));
        self.above_whole_host_chain().is_some_and(|chain| chain.into_iter().eq(expected))
    }
}
