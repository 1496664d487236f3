//! What an audit runs, and how it learns that a known fault is gone.

mod recheck;

use anyhow::{Result, bail};

pub use recheck::{Recheck, recheck};

use crate::report::AuditPart;
use crate::scenario::{During, Scenario, Subject, stacks};

/// Each part, with its share of the time. What one leaves over goes to the later ones.
pub const PARTS: [(AuditPart, u32); 6] = [
    (AuditPart::CallTest, 0),
    (AuditPart::Reload, 0),
    (AuditPart::Hunt, 4),
    (AuditPart::DuringConstructor, 2),
    (AuditPart::DuringFork, 1),
    (AuditPart::DuringExit, 1),
];

const RELOADS: u32 = 3;

/// The scenario as one part runs it. `Err` says why that part does not apply.
pub fn scenario_for(part: AuditPart, given: &Scenario, is_stack: bool) -> Result<Scenario> {
    let mut scenario = given.clone();
    match part {
        AuditPart::CallTest | AuditPart::Hunt => return Ok(scenario),
        _ if scenario.subject() != Subject::CallTest => bail!("a command runs as it is"),
        AuditPart::Reload => scenario.reload = Some(RELOADS),
        AuditPart::DuringConstructor => scenario.during = Some(During::Constructor),
        AuditPart::DuringFork => scenario.during = Some(During::Fork),
        AuditPart::DuringExit => scenario.during = Some(During::Exit),
    }
    if part == AuditPart::DuringConstructor && is_stack {
        stacks::add_fat_binary_call(&mut scenario);
    }
    // What is right after a whole call test is not after one that a thread has left, or after three.
    if part != AuditPart::DuringConstructor {
        scenario.checks.clear();
        scenario.check_command = None;
    }
    scenario.validate()?;
    Ok(scenario)
}
