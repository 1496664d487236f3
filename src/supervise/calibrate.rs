//! The first runs: does tracing change how the subject ends, and does a command load what it was given?

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use itertools::Itertools;

use super::observers::ForkGoal;
use super::{Job, LoaderLog, Outcome, Runner, StallRules};
use crate::checks::{self, Fate};
use crate::cores::{Cores, THIS_THREAD};
use crate::elf::file_name;
use crate::environment::Named;
use crate::interrupt;
use crate::journal::Failure;
use crate::note::Note;
use crate::scenario::Schedule;
use crate::startup::ProcessHistory;

/// A flaky command differs now and then; tracing is to blame only if it differs this often in a row.
const ROUNDS: u32 = 15;
const ROUNDS_OF_A_SLOW_COMMAND: u32 = 5;
const QUICK_RUN: Duration = Duration::from_millis(300);
const SLOW_RUN: Duration = Duration::from_secs(1);

pub struct Calibration {
    /// Every run that counts as a trial, in order. There is at least one.
    pub runs: Vec<Outcome>,
    pub note: Option<Note>,
    /// If tracing only keeps a failure away: a traced run, which passed.
    pub traced_pass: Option<Outcome>,
    /// The command is slow and has passed, so its untraced run is better made beside other work.
    pub owes_untraced_run: bool,
}

impl Calibration {
    fn unchanged(runs: Vec<Outcome>) -> Self {
        Self {
            runs,
            note: None,
            traced_pass: None,
            owes_untraced_run: false,
        }
    }
}

/// Whether no untraced run could show that tracing is to blame for it.
fn is_beyond_doubt(fate: &Fate) -> bool {
    match fate {
        // Untraced, a child's crash goes unseen, so there is nothing to compare it with.
        Fate::Killed(_, place) => place.child.is_some(),
        // Tracing may have delayed a thread, but the locks that they wait for are their own.
        Fate::Hung(hang) => hang.is_circle,
        _ => false,
    }
}

impl Runner {
    /// Stops tracing if that is what makes the command fail or pass, as under LeakSanitizer.
    /// If the first run passes, the others end at the `deadline`.
    pub fn calibrate(&mut self, deadline: Option<Instant>) -> Result<Calibration> {
        let schedule = Schedule::default();
        let can_trace = self.traced;
        let first = self.run(Job {
            fork_goal: Some(ForkGoal::FindLatest),
            ..Job::new(&schedule)
        })?;
        let kind = Outcome::kind_seen_untraced;
        let rounds = if first.elapsed < QUICK_RUN {
            ROUNDS
        } else {
            ROUNDS_OF_A_SLOW_COMMAND
        };
        let is_settled = is_beyond_doubt(&first.fate) || first.fate == Fate::CutOff;
        let (traced_kind, stall) = (kind(&first), first.stall_rules_after());
        let mut runs = vec![first];
        if can_trace && runs[0].has_passed() && runs[0].elapsed > SLOW_RUN {
            return Ok(Calibration {
                owes_untraced_run: true,
                ..Calibration::unchanged(runs)
            });
        }
        if !can_trace || is_settled {
            return Ok(Calibration::unchanged(runs));
        }
        for round in 0..rounds {
            self.traced = round % 2 == 1;
            // Tracing also delays threads, which can set a race off. So can a single core, without it.
            let is_on_one_core = traced_kind.is_some() && round % 4 == 2;
            let cores = Cores::allowed();
            if is_on_one_core {
                cores.confine(THIS_THREAD, cores.current());
            }
            let outcome = self.run(Job {
                stall,
                cut_off: &|_| {
                    interrupt::requested()
                        || traced_kind.is_none() && deadline.is_some_and(|end| Instant::now() > end)
                },
                ..Job::new(&schedule)
            });
            cores.release();
            let outcome = outcome?;
            let is_cut_off = outcome.fate == Fate::CutOff;
            let follows_tracing = (kind(&outcome) == traced_kind) == self.traced;
            if !is_cut_off {
                runs.push(outcome);
            }
            if is_cut_off || !follows_tracing {
                self.traced = true;
                return Ok(Calibration::unchanged(runs));
            }
        }
        self.traced = false;
        let (mut traced, untraced): (Vec<_>, _) = runs.into_iter().partition(|run| run.was_traced);
        Ok(Calibration {
            runs: untraced,
            owes_untraced_run: false,
            note: Some(Note::TracingChangesOutcome),
            traced_pass: traced.pop().filter(|_| traced_kind.is_none()),
        })
    }

    /// Whether a call test that has failed steadily passes untraced and fails traced, as a library
    /// that uses ptrace itself does.
    pub fn tracing_causes(&mut self, schedule: &Schedule, failed: &Outcome) -> Result<bool> {
        if !self.traced || failed.kind_seen_untraced().is_none() || is_beyond_doubt(&failed.fate) {
            return Ok(false);
        }
        let suspicious = Some(failed.suspicious_stall());
        let stall = StallRules {
            shortened: suspicious,
            ..failed.stall_rules_after()
        };
        for round in 0..ROUNDS {
            self.traced = round % 2 == 1;
            let outcome = self.run(Job {
                stall,
                ..Job::new(schedule)
            });
            let has_traced = std::mem::replace(&mut self.traced, true);
            if outcome?.kind_seen_untraced().is_none() == has_traced {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs the command once more if it was given a tool or preloads, and fails unless they load
    /// or the run has a fault, which may have come first.
    pub fn check_command_loads(&mut self, notes: &mut Vec<Note>) -> Result<Option<Outcome>> {
        let scenario = self.scenario.clone();
        let named = |variable: &str, entry: &String| Named {
            variable: variable.into(),
            entry: entry.clone(),
        };
        let preloads = scenario
            .preload
            .iter()
            .map(|entry| named("--preload", entry));
        let tool = scenario.tool.iter().map(|entry| named("--tool", entry));
        let wanted: Vec<Named> = preloads.chain(tool).collect();
        if wanted.is_empty() {
            return Ok(None);
        }
        let schedule = Schedule::default();
        let (outcome, missing);
        if self.traced {
            self.watches_hand_overs = true;
            outcome = self.run(Job::new(&schedule))?;
            let images = &outcome.record.history.processes;
            let lacks_preloads = |image: &&ProcessHistory| {
                !scenario.preload.iter().all(|entry| image.has_loaded(entry))
            };
            // A launcher may load them, and then replace itself with a program that does not.
            let first = images.first().map(|image| image.pid);
            let last = images.iter().rfind(|image| Some(image.pid) == first);
            missing = checks::never_loaded(&wanted, |entry| match last {
                Some(last) if scenario.preload.iter().any(|preload| preload == entry) => {
                    last.has_loaded(entry)
                }
                _ => images.iter().any(|image| image.has_loaded(entry)),
            });
            let others = images.iter().filter(lacks_preloads);
            let programs = others
                .map(|image| file_name(&image.program))
                .unique()
                .collect_vec();
            if !programs.is_empty() {
                notes.push(Note::PreloadsDropped { programs });
            }
        } else {
            let log;
            (log, outcome) = LoaderLog::of(self, &scenario, &schedule, "files,libs")?;
            missing = checks::never_loaded(&wanted, |entry| log.has_loaded(entry));
        }
        if let Some(Named { variable, entry }) = missing.first()
            && outcome.findings.is_empty()
            && outcome.fate != Fate::CutOff
        {
            bail!(Failure {
                is_load_error: true,
                message: format!(
                    "{entry}, given with {variable}, never loaded in the command, \
                     so a pass would say nothing about it; a program that is linked statically or \
                     runs with other privileges ignores it, and a tool loads only if a runtime asks"
                ),
            });
        }
        Ok(Some(outcome).filter(|outcome| outcome.fate != Fate::CutOff))
    }
}
