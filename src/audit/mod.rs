//! What an audit runs, and how it learns that a known fault is gone.

mod recheck;

use anyhow::{Result, bail};

pub use recheck::{Recheck, recheck};

use crate::report::Part;
use crate::scenario::{During, Scenario, Subject, stacks};

/// Each part, with its share of the time. What one leaves over goes to the later ones.
pub const PARTS: [(Part, u32); 6] = [
    (Part::CallTest, 0),
    (Part::Reload, 0),
    (Part::Hunt, 4),
    (Part::DuringConstructor, 2),
    (Part::DuringFork, 1),
    (Part::DuringExit, 1),
];

const RELOADS: u32 = 3;

/// The scenario as one part runs it. `Err` says why that part does not apply.
pub fn scenario_for(part: Part, given: &Scenario, is_stack: bool) -> Result<Scenario> {
    let mut scenario = given.clone();
    match part {
        Part::CallTest | Part::Hunt => return Ok(scenario),
        _ if scenario.subject() != Subject::CallTest => bail!("a command runs as it is"),
        Part::Reload => scenario.reload = Some(RELOADS),
        Part::DuringConstructor => scenario.during = Some(During::Constructor),
        Part::DuringFork => scenario.during = Some(During::Fork),
        Part::DuringExit => scenario.during = Some(During::Exit),
    }
    if part == Part::DuringConstructor && is_stack {
        stacks::add_fat_binary_call(&mut scenario);
    }
    // What is right after a whole call test is not after one that a thread has left, or after three.
    if part != Part::DuringConstructor {
        scenario.checks.clear();
        scenario.check_command = None;
    }
    scenario.validate()?;
    Ok(scenario)
}
