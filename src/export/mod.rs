//! Turns a replay into something that runs without regtest.

mod machine;
mod source;
mod trial;

pub use machine::machine;
pub use source::source;
pub use trial::measure;

use crate::finding::Kind;
use crate::journal::Manifest;
use crate::scenario::{Scenario, Subject};

/// Why no C file can show a fault of this kind, if none can.
pub fn obstacle(scenario: &Scenario, manifest: &Manifest, kind: Kind) -> Option<&'static str> {
    if scenario.subject() != Subject::Race {
        Some("the fault is in a program, and not in a race of calls")
    } else if manifest.libraries.iter().any(|library| library.stand_in) {
        Some("the libraries are stand-ins")
    } else if scenario.during.is_some() || scenario.reload.is_some() {
        Some("it cannot do what --during and --reload do")
    } else if scenario.check_command.is_some() {
        Some("it cannot run a check command")
    } else if !matches!(
        kind,
        Kind::Crash | Kind::Hang | Kind::Exit | Kind::WrongResult
    ) {
        Some("only a profiler can see this kind of fault")
    } else {
        None
    }
}
