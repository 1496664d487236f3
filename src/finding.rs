//! A fault in the libraries under test, and the evidence for it. Every command reports this type.

use std::fmt;
use std::hash::Hasher;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Crash,
    Hang,
    Exit,
    WrongResult,
    LostRegistration,
    DoubleRegistration,
    LostCall,
    LoadError,
    DuplicateLibrary,
}

impl Kind {
    /// Whether it is a fault of a hand-over to the profiler, after which a program runs on.
    pub fn is_of_registration(self) -> bool {
        matches!(self, Kind::LostRegistration | Kind::DoubleRegistration)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    /// Equal for equal faults, whatever the addresses and thread numbers, and on any machine.
    pub id: String,
    pub kind: Kind,
    pub summary: String,
    /// Which data or lock, who touched it where, and in what order. `None` if that is not known.
    pub cause: Option<String>,
    /// What the cause says that the threads met in, by names that outlast a rebuild.
    pub data: Vec<String>,
    /// What to do about it, where that follows from the cause.
    pub advice: Option<String>,
    /// False if it fails on one thread too.
    pub race: bool,
    pub replay: Option<PathBuf>,
    pub replay_command: Option<String>,
    pub replay_rate: Option<Rate>,
    pub rates: Vec<Seen>,
    /// The smallest schedule that still fails, in words.
    pub schedule: Option<String>,
    pub stacks: Vec<Stack>,
    /// The last lines that the libraries printed.
    pub output: Vec<String>,
    /// In an audit: why it does not fail the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excuse: Option<Excuse>,
    #[serde(skip)]
    pub timeline: Vec<Span>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Excuse {
    InBaseline,
    CallerMayBeAtFault,
    /// No schedule forces it, and the run has a known race that may well be behind it.
    MayBeKnownRace,
}

impl fmt::Display for Excuse {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Excuse::InBaseline => "the baseline has it too",
            Excuse::CallerMayBeAtFault => "the caller may be at fault; --strict counts it",
            Excuse::MayBeKnownRace => {
                "it came by luck, beside a race that the baseline has; --strict counts it"
            }
        })
    }
}

impl Finding {
    /// `signature` tells this fault from others of its kind, and holds no address or thread number.
    pub fn new(kind: Kind, signature: &str, summary: String) -> Self {
        Self {
            id: format!("{kind}-{:08x}", stable_hash(signature.as_bytes()) as u32),
            kind,
            summary,
            cause: None,
            data: Vec::new(),
            advice: None,
            race: true,
            replay: None,
            replay_command: None,
            replay_rate: None,
            rates: Vec::new(),
            schedule: None,
            stacks: Vec::new(),
            output: Vec::new(),
            excuse: None,
            timeline: Vec::new(),
        }
    }

    pub fn explained(self, cause: String, advice: Option<String>) -> Self {
        Self {
            cause: Some(cause),
            advice,
            ..self
        }
    }

    pub fn without_race(self) -> Self {
        Self {
            race: false,
            ..self
        }
    }
}

/// What a finding's `data` begins with if it has no name. The instruction that changes it follows.
pub const UNNAMED_DATA: &str = "the memory that is changed at ";

/// A hash that is the same in every build, unlike the standard library's.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}

pub fn hash_in_hex(bytes: impl AsRef<[u8]>) -> String {
    format!("{:016x}", stable_hash(bytes.as_ref()))
}

/// How often a fault showed under one strategy.
#[derive(Debug, Clone, Serialize)]
pub struct Seen {
    pub strategy: String,
    #[serde(flatten)]
    pub rate: Rate,
    /// The trials are those of the load orders that have the fault.
    #[serde(skip)]
    pub is_of_failing_orders: bool,
}

/// `failed` of `trials`, with the 95% Wilson interval of that share.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Rate {
    pub failed: u64,
    pub trials: u64,
    pub low: f64,
    pub high: f64,
}

impl Rate {
    pub fn new(failed: u64, trials: u64) -> Self {
        const Z: f64 = 1.96;
        let (k, n) = (failed as f64, trials.max(1) as f64);
        let centre = (k + Z * Z / 2.0) / (n + Z * Z);
        let half = Z / (n + Z * Z) * (k * (n - k) / n + Z * Z / 4.0).sqrt();
        Self {
            failed,
            trials,
            low: (centre - half).max(0.0),
            high: (centre + half).min(1.0),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Stack {
    pub thread: String,
    /// What the thread was doing, such as the lock that it waits for and who holds it.
    pub state: String,
    pub frames: Vec<Frame>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Frame {
    pub function: String,
    pub library: String,
    /// `file:line`, where there is debug information.
    pub source: Option<String>,
    /// It is the C runtime's or the loader's.
    #[serde(skip)]
    pub is_runtime: bool,
    /// It is in the user's own code, and no package's.
    #[serde(skip)]
    pub is_own: bool,
}

/// Something that took time on one thread, in nanoseconds of the monotonic clock.
#[derive(Debug, Clone)]
pub struct Span {
    pub thread: String,
    pub activity: Activity,
    pub name: String,
    pub started: u64,
    /// `None` if the trial ended first.
    pub ended: Option<u64>,
    pub result: Option<i64>,
    /// A call that returned what it should not have.
    pub has_failed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Call,
    Registration,
    Hold,
    /// A moment, such as the `exit` or `fork` of `--during`.
    Lifecycle,
    Phase,
    Load,
    Variable,
    Trial,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_matches_published_wilson_values() {
        let rounded = |rate: Rate| ((rate.low * 1e3).round(), (rate.high * 1e3).round());
        assert_eq!(rounded(Rate::new(81, 263)), (255.0, 366.0));
        assert_eq!(rounded(Rate::new(0, 20)), (0.0, 161.0));
        assert_eq!(rounded(Rate::new(20, 20)), (839.0, 1000.0));
    }
}
