//! What watches a trial's stops. Each observer knows nothing of the others.

mod claims;
mod fork_points;
mod moving_list;
mod segments;
mod startup;
mod variables;
mod waits;

pub use claims::Claims;
pub use fork_points::{ForkGoal, ForkPoint, ForkPoints};
pub use moving_list::MovingList;
pub use segments::Segments;
pub use startup::{Detail, StartUps};
pub use variables::Variables;
pub use waits::{Overrun, WaitCounter, Waits};

use super::observer::{Hit, Observer, Reaction};
