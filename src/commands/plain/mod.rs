//! `regtest N`: one call test in this very process, so that debuggers and profilers see an ordinary program.

mod ending;
mod restart;
mod summary;
mod watchdog;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::single::{self, PROBE_DWELL_US};
use crate::embedded::abi::OPS;
use crate::journal::{Journal, SharedJournal};
use crate::note::Note;
use crate::phases::{self, Finished};
use crate::report::Sink;
use crate::scenario::{Plan, Scenario, Subject};
use crate::trial::fatal;
use crate::workers::lock;
use crate::{cli, sigpipe, trial};

struct PlainRun {
    scenario: Scenario,
    plan: Plan,
    is_crossed: bool,
    notes: Vec<Note>,
    journal: &'static Journal,
    /// The calls that the probe saw during the call test, before phases made more.
    seen_in_calls: OnceLock<[u64; OPS]>,
    phases: Mutex<Vec<Finished>>,
    /// Locked for good by whoever reports.
    sink: Mutex<Sink>,
}

static RUN: OnceLock<PlainRun> = OnceLock::new();

/// Returns only with an error; see [`ending`] for who prints the report.
pub fn run(scenario: Scenario, notes: Vec<Note>, options: &cli::CallTestOptions) -> Result<i32> {
    ensure!(
        scenario.subject() == Subject::CallTest,
        "this scenario runs a command; use it with hunt, orders or doctor"
    );
    let phases = options.phases.phases(&scenario)?;
    if scenario.check_command.is_some() || scenario.has_serial_check() {
        ensure!(
            phases.is_empty(),
            "--phase runs in regtest's own process, and so cannot have a check command or `serial`"
        );
        return super::report_on(&options.output, || {
            let mut report = single::run(&scenario, options.crossed)?;
            report.notes.extend(notes);
            Ok(report)
        });
    }
    let sink = Sink::open(&options.output)?;
    let sink = restart::prepare_process(&scenario, sink, options.output.json)?;
    let schedule = single::schedule(&scenario, options.crossed);
    let journal = SharedJournal::create()?.leak();
    journal.counts.dwell_us.store(PROBE_DWELL_US, Relaxed);
    let plan = Plan::new(&scenario, &schedule);
    let run = RUN.get_or_init(|| PlainRun {
        scenario,
        plan,
        is_crossed: options.crossed,
        notes,
        journal,
        seen_in_calls: OnceLock::new(),
        phases: Mutex::default(),
        sink: Mutex::new(sink),
    });

    ending::watch();
    fatal::announce_signals(&run.scenario, &run.plan, journal);
    // The watchdog inherits the mask, and must take no signal that a library is waiting for.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let watchdog = std::thread::Builder::new()
        .name("watchdog".into())
        .spawn(|| run.watch());
    mask.thread_set_mask()?;
    watchdog.context("cannot start the watchdog thread; raise ulimit -u or -v")?;
    sigpipe::restore()?;

    let mut loaded = trial::load(&run.scenario, journal);
    trial::make_calls(&run.scenario, &schedule, &run.plan, &mut loaded, journal);
    run.seen_in_calls
        .get_or_init(|| journal.record(&run.plan).seen);
    let keep = |finished: Finished| {
        let mut phases = lock(&run.phases);
        match phases
            .iter_mut()
            .find(|known| known.row.name == finished.row.name)
        {
            Some(known) => *known = finished,
            None => phases.push(finished),
        }
    };
    let worked = phases::run(&options.phases, &run.scenario, &loaded, journal, keep);
    trial::or_abandon(worked, journal);
    trial::finish(journal)
}
