//! What watches a trial's stops. Each observer knows nothing of the others.

mod census;
mod entrances;
mod exits;
mod holds;
mod moving_list;
mod program_holds;
mod program_survey;
mod recorder;
mod startup;
mod survey;
mod variables;

use nix::unistd::Pid;

pub use census::{Census, CensusTaker, Entrance};
pub use entrances::{Entrances, Queue};
pub use exits::Exits;
pub use holds::Holds;
pub use moving_list::MovingList;
pub use program_holds::{Held, ProgramHolds};
pub use program_survey::ProgramSurveyor;
pub use startup::{Detail, StartUps};
pub use survey::Surveyor;
pub use variables::Variables;

use super::family::Family;
use super::lineage::ThreadId;
use crate::arch::Registers;
use crate::space::{Change, Owners};
use crate::tracee::Stopped;

/// A thread that is about to run the instruction under a breakpoint.
pub struct Hit {
    pub tid: Pid,
    pub id: ThreadId,
    pub process: Pid,
    pub registers: Registers,
    pub owners: Owners,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reaction {
    Pass,
    /// The thread has got somewhere new, so the time that the stop took is not held against it.
    News,
    /// It has entered `realloc`, which is to give it this many bytes.
    Enlarge(u64),
    /// It is to stay stopped, and will hit the breakpoint again if that is still there.
    Park,
    /// The same, for one of the schedule's holds.
    Hold {
        is_last: bool,
    },
}

/// A turning point in the schedule.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cue {
    /// Every racer is at its first gate.
    Begin,
    /// Every hold has caught its thread; with none, this follows `Begin` at once.
    AllHeld,
    /// A racer, or a thread that was held, is about to run.
    Turn(ThreadId),
}

#[expect(unused_variables, reason = "the names document the defaults")]
pub trait Observer {
    fn on_cue(&mut self, family: &mut Family, cue: Cue) {}

    fn on_held(&mut self, family: &mut Family, hit: &Hit) {}

    fn on_exec(&mut self, family: &mut Family, process: Pid) {}

    fn on_fork(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {}

    /// A process has ended with this wait status, and is about to be forgotten.
    fn on_exit(&mut self, family: &mut Family, process: Pid, status: i32) {}

    /// `parent` has started `child` in its own process.
    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {}

    /// A thread has ended. The last of a process to do so has the process's id.
    fn on_end(&mut self, tid: Pid) {}

    /// `thread` is in the loader, or at the very start of its program.
    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {}

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        Reaction::Pass
    }
}
