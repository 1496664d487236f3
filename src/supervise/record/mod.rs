//! Records which sites a trial's threads reach, and what they touch there.
//!
//! Single-stepping is too slow for a real runtime's start-up. So the recorder marks the start of
//! every function, and the sites of a function only once a thread has entered it. A site that a
//! thread has passed often enough is left alone until another thread has the turn. In a large
//! trace, one stop serves for all the sites that the thread can be seen to come to next.

mod file_gaps;
mod files;
mod hidden;
mod lending;
mod recorder;
mod repeats;
mod scope;
mod sharing;
mod site;
mod sites;
mod touches;
mod trace;
mod visit_count;

pub use recorder::{Recorder, Recording};
pub use scope::{Choice, LargeLibrary, Libraries, Scope};
pub use site::{Location, Site};
pub use touches::variable_list;
pub use trace::{BlindSpot, Deed, Home, Touch, Trace, Visit, What};
#[cfg(test)]
pub use trace::{Event, TracedThread};
pub use visit_count::LOOP_VISITS;
