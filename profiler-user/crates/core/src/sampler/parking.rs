//! What the sampler asks in order to know that a thread stood still while its memory was read.

/// Why the thread may have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhyUnconfirmed {
    /// It ran on before the reader got to the sample.
    Late,
    Migrated,
    /// The reader slept or was preempted.
    SwitchedOut,
    /// It is real-time itself, so no reader preempts it.
    Realtime,
    /// The reader is on another CPU.
    Elsewhere,
}

pub trait Parking {
    /// Whether the thread has not returned to user mode between the tick and the present watch.
    /// If it has, what is read now is sound but belongs to a later moment than the registers.
    fn since_the_tick(&self) -> bool;

    /// The cause that is known without a read, and that no second try can mend.
    fn lost(&self) -> Option<WhyUnconfirmed>;

    /// Whether the thread has stood still since the watch began. After `SwitchedOut`, a new
    /// watch begins.
    fn confirm(&mut self) -> Result<(), WhyUnconfirmed>;
}
