//! Notes on one trial. They travel through the journal, so they serialise as data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::environment::Named;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TrialNote {
    Mocks {
        libraries: Vec<String>,
    },
    SymbolFromElsewhere {
        symbol: String,
        file: String,
    },
    NeverLoaded(Named),
    RegistrationsOverlapped,
    HuntForDetails,
    EmptyRocmPath {
        variable: String,
        root: String,
    },
    ToolkitWithout {
        role: String,
        variable: String,
        root: String,
    },
}

impl fmt::Display for TrialNote {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            TrialNote::Mocks { libraries } => write!(
                f,
                "taken for rocprofiler-register's mocks, whose calls return no status: {}",
                libraries.join(", ")
            ),
            TrialNote::SymbolFromElsewhere { symbol, file } => {
                write!(f, "{symbol} comes from {file}")
            }
            TrialNote::NeverLoaded(Named { variable, entry }) => write!(
                f,
                "{entry}, named in {variable}, never loaded, so this run says nothing about it"
            ),
            TrialNote::RegistrationsOverlapped => write!(
                f,
                "two registrations ran at once, which a profiler must allow for; \
                 that alone is no fault"
            ),
            TrialNote::EmptyRocmPath { variable, root } => write!(
                f,
                "{variable} is {root}, which has no HIP, HSA or ROCTx library, \
                 so this run says nothing about that install"
            ),
            TrialNote::ToolkitWithout {
                role,
                variable,
                root,
            } => write!(
                f,
                "{variable} is {root}, which has no {role} library, \
                 so this run says nothing about that toolkit"
            ),
            TrialNote::HuntForDetails => write!(
                f,
                "for stacks, a rate and a replay file, run `regtest hunt` with the same target"
            ),
        }
    }
}
