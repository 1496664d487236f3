//! The doctor's warnings: what is likely to leave a trace empty, though nothing failed.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::environment::{Named, Obstacle, REGISTER_LIBRARY, ROCP_TOOLS};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Warning {
    ToolDropped { tool: String },
    RegisterLibraryInherited { library: String },
    Obstacle(Obstacle),
    NeverLoaded(Named),
    LegacyRoctxShadows { legacy: String, sdk: String },
    TwoCopies { name: String, copies: [String; 2] },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Warning::ToolDropped { tool } => write!(
                f,
                "rocprofiler-sdk drops {tool}, the last entry of {ROCP_TOOLS}; \
                 end the list with a colon"
            ),
            Warning::RegisterLibraryInherited { library } => write!(
                f,
                "{REGISTER_LIBRARY} is inherited, so the runtimes' tables go to {library} \
                 whichever profiler you start; unset it unless you mean that"
            ),
            Warning::Obstacle(obstacle) => obstacle.fmt(f),
            Warning::NeverLoaded(Named { variable, entry }) => {
                write!(f, "{entry}, named in {variable}, never loaded")
            }
            Warning::LegacyRoctxShadows { legacy, sdk } => write!(
                f,
                "the legacy ROCTx {legacy} shadows the SDK's {sdk}, \
                 so ranges miss rocprofiler-sdk; preload the SDK's first"
            ),
            Warning::TwoCopies {
                name,
                copies: [one, other],
            } => write!(
                f,
                "two copies of {name} are loaded at once: {one} and {other}; \
                 that often works, but can clash"
            ),
        }
    }
}

/// A report's JSON gives a warning as its text.
impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
