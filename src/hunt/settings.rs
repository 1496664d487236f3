//! What the user asks of a hunt.

use std::time::Duration;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::known::KnownFaults;
use crate::scenario::Hold;
use crate::supervise::Choice;
use crate::workers::Shard;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Strategy {
    /// All threads make the same call together
    Lockstep,
    /// Threads make different first calls, with seeded offsets
    Crossed,
    /// A thread is parked at an instruction inside the libraries while others run
    Hold,
}

#[derive(Debug, Clone)]
pub struct Settings {
    /// The search ends at whichever limit comes first. The time also bounds what follows it.
    pub time: Option<Duration>,
    pub trials: Option<u64>,
    pub seed: u64,
    pub jobs: usize,
    pub strategies: Vec<Strategy>,
    pub keep_going: bool,
    /// Stop as soon as no obligation is open.
    pub until_complete: bool,
    /// A time limit excuses nothing.
    pub is_strict: bool,
    pub shard: Shard,
    pub choice: Choice,
    /// The search goes past these.
    pub known: KnownFaults,
    /// The holds of faults that were found before, perhaps in another build.
    pub earlier_holds: Vec<Hold>,
    /// Where the search keeps what it has done, if anywhere.
    pub state: Option<StateFile>,
}

#[derive(Debug, Clone)]
pub struct StateFile {
    pub path: std::path::PathBuf,
    /// Go on from what it holds.
    pub is_resumed: bool,
}

/// The random numbers of trial `index`, whichever worker or shard runs it.
pub fn randomness(seed: u64, index: u64) -> ChaCha8Rng {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    generator.set_stream(index);
    generator
}
