//! Watches a trial for a hang: the time-out, and the quicker verdicts that have proof.

mod proof;
mod spin;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

pub use proof::{Sample, Suspects};
pub use spin::{Loops, SpinProgress, state_of};

use crate::checks::Proof;
use crate::inspect::{self, EffortMeter, Outside, StallClock, Wait};
use crate::space::AddressSpace;
use crate::tracee::Stopped;

/// In a recording there is progress all the time, and a look would only slow it.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(500);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);

pub struct HangDetector {
    timeout: Duration,
    /// How long calls may take before it is worth stepping through them.
    usual: Duration,
    /// Whether every thread that could wake another is in the samples.
    sees_everybody: bool,
    may_be_slow: bool,
    stall: Stall,
    /// The longest that the trial has gone without progress, by the clock.
    pub longest_quiet: Duration,
}

/// All that is forgotten when the trial makes progress.
struct Stall {
    since: Instant,
    last_look: Instant,
    /// When the trial was last seen to compute.
    last_work: Instant,
    interval: Duration,
    clock: StallClock,
    meter: EffortMeter,
    suspicion: Option<Sleepers>,
    spin_check: Option<SpinProof>,
    next_spin_check: Duration,
    /// An alarm was set, so nothing is proven before the stall has lasted this long.
    no_proof_before: Duration,
}

/// Suspects, and how often each had woken when they were suspected.
#[derive(PartialEq)]
struct Sleepers {
    suspects: Suspects,
    wake_ups: Vec<u64>,
}

struct SpinProof {
    loops: Loops,
    blocked: Sleepers,
    outside: Surroundings,
}

/// How open each process is to the outside, read only when somebody asks.
struct Surroundings {
    /// A live thread of each process.
    members: BTreeMap<Pid, Pid>,
    known: BTreeMap<Pid, Outside>,
}

/// What the session is to do after a look, or with a thread that has stopped.
pub enum Advice {
    CarryOn,
    /// Single-step these threads, and show each stop to [`HangDetector::on_step`].
    Step(Vec<Pid>),
    Hung(Suspects),
}

impl Stall {
    fn new(may_be_slow: bool) -> Self {
        let now = Instant::now();
        Self {
            since: now,
            last_look: now,
            last_work: now,
            interval: Duration::ZERO,
            clock: StallClock::new(may_be_slow),
            meter: EffortMeter::default(),
            suspicion: None,
            spin_check: None,
            next_spin_check: Duration::ZERO,
            no_proof_before: Duration::ZERO,
        }
    }
}

impl Sleepers {
    /// `None` if one of them is awake.
    fn of(suspects: Suspects, samples: &[Sample]) -> Option<Self> {
        // Those wake only to find that the GIL is still taken.
        let wants_gil = |tid: &Pid| {
            samples
                .iter()
                .any(|sample| (sample.tid, sample.wait) == (*tid, Wait::Gil))
        };
        let sleepers = suspects
            .threads
            .iter()
            .copied()
            .filter(|tid| !wants_gil(tid));
        let wake_ups = sleepers.map(inspect::wake_ups);
        Some(Self {
            wake_ups: wake_ups.collect::<Option<_>>()?,
            suspects,
        })
    }
}

impl Surroundings {
    fn of(samples: &[Sample]) -> Self {
        let alive = samples.iter().filter(|sample| sample.wait != Wait::Gone);
        Self {
            members: alive.map(|sample| (sample.process, sample.tid)).collect(),
            known: BTreeMap::new(),
        }
    }

    fn get(&mut self, process: Pid) -> &Outside {
        self.known.entry(process).or_insert_with(|| {
            let trial: Vec<Pid> = self.members.values().copied().collect();
            Outside::of(*self.members.get(&process).unwrap_or(&process), &trial)
        })
    }
}

impl HangDetector {
    pub fn new(timeout: Duration, usual: Duration, traced: bool, may_be_slow: bool) -> Self {
        Self {
            timeout,
            usual,
            sees_everybody: traced,
            may_be_slow,
            stall: Stall::new(may_be_slow),
            longest_quiet: Duration::ZERO,
        }
    }

    pub fn note_progress(&mut self) {
        self.longest_quiet = self.longest_quiet.max(self.quiet());
        self.stall = Stall::new(self.may_be_slow);
    }

    pub fn quiet(&self) -> Duration {
        self.stall.since.elapsed()
    }

    /// How long a trial that has timed out was stuck. Silent work before it came to rest was no stall.
    pub fn stuck_for(&self) -> Duration {
        let (quiet, rest) = (self.quiet(), self.stall.last_work.elapsed());
        if rest > quiet / 2 { rest } else { quiet }
    }

    fn stalled(&self) -> Duration {
        self.stall.clock.stalled
    }

    /// Something has changed, so what the stepping has shown so far no longer holds.
    pub fn stop_stepping(&mut self) {
        self.stall.spin_check = None;
    }

    /// The trial is no longer traced.
    pub fn lose_sight(&mut self) {
        self.sees_everybody = false;
        self.note_progress();
    }

    /// A proof has failed on something that only the session could see.
    pub fn dismiss(&mut self) {
        self.stall.suspicion = None;
        self.stall.no_proof_before = self.quiet() * 2 + LONGEST_INTERVAL;
    }

    pub fn is_due(&self) -> bool {
        self.stall.last_look.elapsed() >= self.stall.interval.max(SHORTEST_INTERVAL)
    }

    /// `samples` are the threads that regtest does not keep waiting itself, and `printed` counts
    /// the bytes of their output.
    pub fn look(&mut self, samples: &[Sample], forked_child: Option<Pid>, printed: u64) -> Advice {
        let mut outside = Surroundings::of(samples);
        self.advance_clock(samples, &outside, printed);
        if self.stalled() >= self.timeout {
            return Advice::Hung(Suspects {
                proof: Proof::TimedOut,
                threads: samples.iter().map(|sample| sample.tid).collect(),
            });
        }
        let quiet = self.quiet();
        if quiet < self.stall.no_proof_before {
            return Advice::CarryOn;
        }
        let is_reachable = |sample: &Sample| {
            let needs_others = matches!(sample.wait, Wait::Input(_) | Wait::Child);
            needs_others && !self.sees_everybody || outside.get(sample.process).can_end(sample.wait)
        };
        let now = proof::suspects(samples, forked_child, is_reachable)
            .and_then(|suspects| Sleepers::of(suspects, samples));
        let earlier = std::mem::replace(&mut self.stall.suspicion, now);
        if let Some(earlier) = earlier
            && self.stall.suspicion.as_ref() == Some(&earlier)
        {
            return Advice::Hung(earlier.suspects);
        }
        // Stepping slows a thread that is merely busy, so it starts late and is tried ever more rarely.
        if self.sees_everybody
            && self.stall.spin_check.is_none()
            && quiet >= self.stall.next_spin_check.max(self.usual)
        {
            self.stall.next_spin_check = quiet * 3;
            return self.start_spin_check(samples, outside);
        }
        Advice::CarryOn
    }

    fn advance_clock(&mut self, samples: &[Sample], outside: &Surroundings, printed: u64) {
        let processes: Vec<Pid> = outside.members.keys().copied().collect();
        let wants_core = samples.iter().any(|sample| sample.wait == Wait::Running);
        let quiet = self.quiet();
        let stall = &mut self.stall;
        let effort = stall.meter.read(&processes, wants_core, printed);
        let elapsed = std::mem::replace(&mut stall.last_look, Instant::now()).elapsed();
        if effort.cpu > elapsed / 2 {
            stall.last_work = stall.last_look;
        }
        stall.clock.advance(elapsed, stall.interval, effort);
        stall.interval = (quiet / 8).min(LONGEST_INTERVAL);
    }

    fn start_spin_check(&mut self, samples: &[Sample], mut outside: Surroundings) -> Advice {
        let (mut looping, mut blocked) = (Vec::new(), Vec::new());
        for sample in samples.iter().filter(|sample| sample.wait != Wait::Gone) {
            let outside = outside.get(sample.process);
            match sample.wait {
                // A GPU writes to ordinary memory too.
                Wait::Running | Wait::Sleep if !outside.expects_signals && !outside.has_input() => {
                    looping.push(sample.tid);
                }
                wait if !outside.can_end(wait) => blocked.push(sample.tid),
                _ => return Advice::CarryOn,
            }
        }
        let blocked = Sleepers::of(
            Suspects {
                proof: Proof::Spinning,
                threads: blocked,
            },
            &[],
        );
        match blocked {
            Some(blocked) if !looping.is_empty() => {
                self.stall.spin_check = Some(SpinProof {
                    loops: Loops::of(looping.iter().copied()),
                    blocked,
                    outside,
                });
                Advice::Step(looping)
            }
            _ => Advice::CarryOn,
        }
    }

    pub fn is_stepping(&self, tid: Pid) -> bool {
        let check = self.stall.spin_check.as_ref();
        check.is_some_and(|check| check.loops.follows(tid))
    }

    /// Looks at a followed thread that is stopped before its next instruction.
    pub fn on_step(&mut self, thread: &Stopped, process: Pid, space: &AddressSpace) -> Advice {
        let Some(check) = &mut self.stall.spin_check else {
            return Advice::CarryOn;
        };
        let state = state_of(thread, space, check.outside.get(process));
        let progress = check.loops.observe(thread.tid(), state);
        if progress == SpinProgress::Undecided {
            return Advice::Step(vec![thread.tid()]);
        }
        let suspects = check.blocked.suspects.clone();
        let is_hung = progress == SpinProgress::Impossible
            && Sleepers::of(suspects.clone(), &[]).as_ref() == Some(&check.blocked);
        self.stop_stepping();
        if is_hung {
            Advice::Hung(suspects)
        } else {
            Advice::CarryOn
        }
    }
}
