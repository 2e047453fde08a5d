//! What one refresh shows.

use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Pid;
pub use sgxprof_profile::aggregate::Function;

/// A number, or why it is not measured.
pub type Figure = Result<f64, String>;

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The time since the start.
    pub elapsed: Duration,
    pub frequency: u32,
    /// It is absent if the CPU has no SGX.
    pub epc_bytes: Option<u64>,
    /// There is one for each process.
    pub rows: Vec<Row>,
    pub notices: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId {
    pub pid: Pid,
    /// The base of one of a process's several enclaves.
    pub part: Option<Addr>,
}

/// A process with its enclaves, or one of them if it has several. Rates are per second.
#[derive(Clone, Debug)]
pub struct Row {
    pub id: RowId,
    pub process: String,
    pub container: Option<String>,
    pub runtime: Option<&'static str>,
    pub mode: Mode,
    /// This and the next are percentages of one CPU.
    pub cpu: Figure,
    pub inside: Figure,
    pub exits: Figure,
    pub ocalls: Figure,
    pub ecalls: Figure,
    pub page_ins: Figure,
    /// This and the next are bytes.
    pub size: Figure,
    pub resident: Figure,
    pub hot: HotFunctions,
    pub parts: Vec<Row>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Debug,
    Production,
    Simulation,
    /// The process's enclaves have different modes.
    Mixed,
    Unknown,
}

/// The functions of the recent samples.
#[derive(Clone, Debug, Default)]
pub struct HotFunctions {
    /// How far the samples go back.
    pub span: Duration,
    pub samples: u64,
    pub functions: Vec<FunctionShare>,
    /// The advice on code that has no names.
    pub missing_names: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct FunctionShare {
    pub function: Arc<Function>,
    /// Percent of the samples' time that is its own, and in which it was on the stack.
    pub own: f64,
    pub total: f64,
    /// The hottest line of an interpreted function, or else its image.
    pub source: String,
    /// The native code below it that has the largest part of its own time.
    pub part: Option<String>,
}

#[cfg(test)]
pub mod example {
    use sgxprof_core::image::Identity;
    use sgxprof_core::place::Place;

    use super::*;

    pub fn row(pid: u32, process: &str, cpu: f64) -> Row {
        let share = |name: &str, place, image: &str, own, total| {
            let function = Arc::new(Function::new(Identity::named(name), place, image.into()));
            FunctionShare { function, own, total, source: image.into(), part: None }
        };
        let functions = vec![
            share("main", Place::Host, "app", 0.0, 100.0),
            share("seal", Place::Enclave, "enclave.so", 75.0, 75.0),
            share("write\x1b[2J", Place::Host, "libc.so.6", 25.0, 25.0),
        ];
        Row {
            id: RowId { pid: Pid(pid), part: None },
            process: process.into(),
            container: None,
            runtime: Some("gramine"),
            mode: Mode::Debug,
            cpu: Ok(cpu),
            inside: Ok(cpu * 0.75),
            exits: Ok(250.0),
            ocalls: Ok(12_345.6),
            ecalls: Ok(0.5),
            page_ins: Ok(0.0),
            size: Ok(f64::from(1 << 30)),
            resident: Ok(f64::from(3 << 19)),
            hot: HotFunctions {
                span: Duration::from_secs(10),
                samples: 4990,
                functions,
                missing_names: Vec::new(),
            },
            parts: Vec::new(),
        }
    }

    /// A busy process, an idle production one of an unknown runtime, and one in between.
    pub fn snapshot() -> Snapshot {
        let idle = Row {
            runtime: None,
            mode: Mode::Production,
            exits: Ok(0.0),
            ocalls: Err("the runtime is unknown".into()),
            ecalls: Err("the runtime is unknown".into()),
            hot: HotFunctions { span: Duration::from_secs(10), ..HotFunctions::default() },
            ..row(7, "idle\x07", 0.0)
        };
        Snapshot {
            elapsed: Duration::from_secs(75),
            frequency: 499,
            epc_bytes: Some(93 << 20),
            rows: vec![idle, row(20, "redis", 40.0), row(300, "python3", 180.0)],
            notices: Vec::new(),
        }
    }
}
