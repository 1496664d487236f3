//! `regtest orders`: an experiment for each way of loading, and one report.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::cli::{self, ViaChoice};
use crate::environment::{Environment, fits_ld_preload, preloads, variable};
use crate::finding::{Finding, Kind, Rate, Seen};
use crate::interrupt;
use crate::journal::Failure;
use crate::note::Note;
use crate::orders::{
    self, Experiment, MOST_LIBRARIES, Order, OrderExplanation, OrderLab, Setup, ToolSighting, Via,
};
use crate::report::{
    Bar, CommandName, Details, OrderRow, Orders, Report, RuleRow, ViaRow, counted,
};
use crate::scenario::{Scenario, Schedule, Subject, locate};
use crate::supervise::{Outcome, Runner};
use crate::tracee::tracing_refused;
use crate::workers::{Shard, lock};

/// How many orders of a command are tried in search of one that loads its tool.
const MOST_CHECKED: usize = 6;

pub fn run(scenario: &Scenario, options: &cli::OrdersOptions) -> Result<Report> {
    let mut scenario = scenario.clone();
    let mut given = options.subject.target.preloads();
    if given.is_empty() {
        given = take_inherited_preloads(&mut scenario)?;
    }
    let (scenario, given) = (&scenario, &given);
    let vias: Vec<Via> = options
        .via
        .iter()
        .flat_map(|choice| choice.vias())
        .copied()
        .unique()
        .collect();
    let mut setup = set_up(scenario, given.len(), options, &vias)?;
    let mut notes = Vec::new();
    let early_fault = calibrate(scenario, &mut setup, &mut notes)?;

    let bar = Bar::new();
    let on_run = |share: f64| bar.show(share, "trying orders".into());
    let mut experiments = Vec::new();
    for &via in &vias {
        let mut lab = OrderLab::new(&setup, via, &on_run);
        let experiment = orders::experiment(&mut lab, options.work.seed, options.work.shard)?;
        ensure!(
            !experiment.planned.is_empty(),
            "shard {} has no order to try; use fewer shards",
            options.work.shard
        );
        experiments.push((lab, experiment));
    }
    let late_fault = check_something_loaded(&experiments, &mut notes)?;

    let example = experiments
        .iter()
        .find_map(|(lab, _)| lock(&lab.example).take());
    let mut report = Report::new(
        CommandName::Orders,
        example
            .as_ref()
            .map_or(&setup.scenario, |(scenario, _)| scenario),
        &example
            .as_ref()
            .map(|(_, outcome)| outcome.manifest.clone())
            .unwrap_or_default(),
    );
    if let Some((scenario, outcome)) = &example {
        // It is a run that has passed, if any has.
        outcome.require_use_of_server(scenario)?;
        report.observe(scenario, &outcome.manifest, &outcome.record);
        report.timeline = outcome.timeline(&setup.schedule());
    }
    let mut details = Orders::default();
    for (lab, experiment) in &experiments {
        add_findings(&mut report, lab);
        notes.extend(lab.collision.clone());
        add_details(
            &mut details,
            &mut notes,
            lab,
            experiment,
            given,
            options.work.shard,
        )?;
    }
    for fault in early_fault.into_iter().chain(late_fault) {
        if report.findings.iter().all(|known| known.kind != fault.kind) {
            report.findings.push(fault);
        }
    }
    ensure!(
        !interrupt::requested() || !report.findings.is_empty(),
        "interrupted before every order had run; none had failed so far"
    );
    if interrupt::requested() {
        notes.push(Note::Interrupted);
    }

    let subject = match scenario.subject() {
        Subject::Command(words) => super::shell_words(words),
        Subject::CallTest => format!("a call test of {}", counted(scenario.threads, "thread")),
    };
    report.headline = format!("load orders of {} libraries under {subject}", given.len());
    report.conclusion = format!("{} passed", counted(details.orders.len(), "order"));
    report.notes.extend(notes);
    report.details = Details::Orders(details);
    Ok(report)
}

impl ViaChoice {
    fn vias(self) -> &'static [Via] {
        match self {
            ViaChoice::Preload => &[Via::Preload],
            ViaChoice::Local => &[Via::Local],
            ViaChoice::Global => &[Via::Global],
            ViaChoice::All => &[Via::Preload, Via::Local, Via::Global],
        }
    }
}

/// Moves the entries of `LD_PRELOAD` to the end of the scenario's preloads, and gives them.
fn take_inherited_preloads(scenario: &mut Scenario) -> Result<Vec<String>> {
    const NAME: &str = "LD_PRELOAD";
    let given = scenario.env.insert(NAME.into(), String::new());
    let list = given.or_else(|| variable(NAME)).unwrap_or_default();
    let entries: Vec<String> = preloads(&list).map(String::from).collect();
    for entry in &entries {
        // The loader searches for a bare name, even if the current folder has such a file.
        let is_path = entry.contains('/');
        let path = if is_path {
            locate(entry, Path::new("."))?
        } else {
            entry.clone()
        };
        scenario.preload.push(path);
    }
    cli::check_files(scenario)?;
    Ok(entries)
}

/// The last `count` of the scenario's preloads are the ones to permute.
fn set_up(
    scenario: &Scenario,
    count: usize,
    options: &cli::OrdersOptions,
    vias: &[Via],
) -> Result<Setup> {
    ensure!(
        (2..=MOST_LIBRARIES).contains(&count),
        "give 2 to {MOST_LIBRARIES} libraries to permute, with --preload or in LD_PRELOAD"
    );
    ensure!(
        scenario.subject() == Subject::CallTest || vias == [Via::Preload],
        "a command can only be given libraries by preloading; drop --via"
    );
    if vias.contains(&Via::Preload) {
        Environment::of(scenario)?;
    }
    let mut base = scenario.clone();
    let libraries = base.preload.split_off(base.preload.len() - count);
    ensure!(
        base.libraries.len() + count <= crate::scenario::MAX_LIBRARIES,
        "the scenario and --preload together have too many libraries"
    );
    if let Some(twice) = libraries
        .iter()
        .duplicates_by(|library| Path::new(library).canonicalize().unwrap_or(library.into()))
        .next()
    {
        bail!("{twice} is given twice, and the loader would load it once");
    }
    Ok(Setup {
        scenario: base,
        libraries,
        runs: options.runs,
        jobs: options.work.jobs(),
        traced: tracing_refused().is_none(),
    })
}

/// Finds out whether a command can be traced. Gives the first fault that it had meanwhile.
fn calibrate(
    scenario: &Scenario,
    setup: &mut Setup,
    notes: &mut Vec<Note>,
) -> Result<Option<Finding>> {
    if scenario.subject() == Subject::CallTest {
        return Ok(None);
    }
    let mut runner = Runner::new(scenario)?;
    let calibration = match runner.calibrate(None) {
        // The given order may be one that does not load.
        Err(error) if error.is::<Failure>() => return Ok(None),
        result => result?,
    };
    setup.traced = runner.traced;
    notes.extend(calibration.note);
    notes.extend(calibration.runs[0].notes());
    Ok(calibration.runs.iter().find_map(fault_of))
}

fn fault_of(run: &Outcome) -> Option<Finding> {
    Some(run.illustrated(run.findings.first()?, &Schedule::default()))
}

/// This takes a further run of a command. Gives its fault, if it has one.
fn check_something_loaded(
    experiments: &[(OrderLab, Experiment)],
    notes: &mut Vec<Note>,
) -> Result<Option<Finding>> {
    let labs = || experiments.iter().map(|(lab, _)| lab);
    if !labs().any(|lab| matches!(*lock(&lab.tool), ToolSighting::Loaded)) {
        for lab in labs() {
            if let ToolSighting::Missing(missing) = &*lock(&lab.tool) {
                return Err(missing.clone().into());
            }
        }
    }
    let mut faults = Vec::new();
    for lab in labs() {
        faults.extend(lab.tallies().map(|(_, tally)| lab.finding(&tally.fault?)));
    }
    let is_load_error = |fault: &Finding| fault.kind == Kind::LoadError;
    if let Some(Some(first)) = faults.first()
        && faults
            .iter()
            .all(|fault| fault.as_ref().is_some_and(is_load_error))
    {
        bail!("the libraries load in no order: {}", first.summary);
    }
    let (lab, _) = &experiments[0];
    if lab.setup.scenario.subject() == Subject::CallTest {
        return Ok(None);
    }
    // One passing order in which the command loads them all is enough.
    let mut result = Ok(None);
    let mut runner = lab.runner()?;
    for (order, _) in lab
        .tallies()
        .filter(|(_, tally)| tally.failures == 0)
        .take(MOST_CHECKED)
    {
        runner.switch_to(&lab.setup.scenario_for(order, lab.via))?;
        result = runner.check_command_loads(notes);
        if result.is_ok() {
            break;
        }
    }
    Ok(result?.as_ref().and_then(fault_of))
}

fn add_findings(report: &mut Report, lab: &OrderLab) {
    report.trials += lab.tallies().map(|(_, tally)| tally.runs).sum::<u64>();
    let by_fault = lab
        .tallies()
        .filter_map(|(_, tally)| Some((tally.fault.clone()?, tally)))
        .into_group_map();
    for (id, tallies) in by_fault.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
        if report.findings.iter().all(|finding| finding.id != id) {
            report.findings.extend(lab.finding(&id));
        }
        for finding in report
            .findings
            .iter_mut()
            .filter(|finding| finding.id == id)
        {
            finding.race = tallies.iter().all(|tally| tally.is_flaky());
            finding.rates.push(Seen {
                strategy: lab.via.to_string(),
                rate: Rate::new(
                    tallies.iter().map(|tally| tally.failures).sum(),
                    tallies.iter().map(|tally| tally.runs).sum(),
                ),
                is_of_failing_orders: true,
            });
        }
    }
}

fn add_details(
    details: &mut Orders,
    notes: &mut Vec<Note>,
    lab: &OrderLab,
    experiment: &Experiment,
    given: &[String],
    shard: Shard,
) -> Result<()> {
    let via = lab.via;
    let paths = |order: &Order| {
        order
            .iter()
            .map(|&index| given[index].clone())
            .collect_vec()
    };
    for (order, tally) in lab.tallies() {
        let kind = tally
            .fault
            .and_then(|id| lab.finding(&id))
            .map(|finding| finding.kind);
        let row = OrderRow {
            via,
            order: paths(order),
            runs: tally.runs,
            failures: tally.failures,
            kind,
        };
        if experiment.planned.contains(order) {
            details.orders.push(row);
        } else {
            details.further_orders.push(row);
        }
    }
    let explanation = match &experiment.explanation {
        OrderExplanation::AllPass if shard != Shard::WHOLE => "every order of this shard passes",
        OrderExplanation::AllPass => "order makes no difference: every order passes",
        OrderExplanation::AllFail => {
            "order makes no difference: every order fails, always or now and then"
        }
        OrderExplanation::Unexplained => {
            "nothing explains the failures: no short rule held in further runs"
        }
        OrderExplanation::Rules(rules) => {
            for rule in rules {
                let causes = orders::causes(lab, rule).unwrap_or_else(|error| {
                    notes.push(Note::CauseNotSought {
                        error: format!("{error:#}"),
                    });
                    Vec::new()
                });
                let before = rule
                    .0
                    .iter()
                    .map(|&(first, second)| [given[first].clone(), given[second].clone()])
                    .collect();
                details.rules.push(RuleRow {
                    before,
                    via,
                    causes,
                });
            }
            "confirmed by further runs"
        }
    };
    let working = lab
        .tallies()
        .filter(|(_, tally)| tally.failures == 0)
        .min_by_key(|(_, tally)| std::cmp::Reverse(tally.runs))
        .map(|(order, _)| order);
    if let Some(order) = working.filter(|_| lab.via == Via::Preload) {
        let scenario = lab.setup.scenario_for(order, Via::Preload);
        match scenario.preload.iter().find(|path| !fits_ld_preload(path)) {
            Some(path) => notes.push(Note::NoPreloadLine { path: path.clone() }),
            None => {
                details.ld_preload = Environment::of(&scenario)?
                    .get("LD_PRELOAD")
                    .map(|list| format!("LD_PRELOAD={}", super::shell_words(&[list])))
            }
        }
    }
    details.exhaustive = experiment.is_exhaustive;
    details.experiments.push(ViaRow {
        via,
        explanation: explanation.into(),
        working_order: working.map(paths),
    });
    Ok(())
}
