//! Checks what the probe saw against what the threads did.

use itertools::Itertools;
use regtest_fwd::Role;
use serde::Serialize;

use crate::embedded::abi::Op;
use crate::finding::{Finding, Kind};
use crate::journal::{CallRecord, Expectation, Manifest, Record, Registration};
use crate::scenario::{During, Scenario};

/// What the probe saw of one role.
#[derive(Debug, Clone, Serialize)]
pub struct Witness {
    #[serde(with = "crate::as_text")]
    pub role: Role,
    /// Whether the probe was in a position to see the role.
    pub witnessed: bool,
    /// Why not.
    pub reason: Option<String>,
    pub registrations: usize,
    /// The init calls or range pushes that the probe saw, and that the threads made.
    pub calls: u64,
    pub calls_made: u64,
    pub pops: u64,
    pub pops_made: u64,
    /// Whether one of its registrations ran at the same time as another.
    pub overlapped: bool,
    #[serde(skip)]
    must_register: bool,
}

/// The role's first call and its pop, as the probe counts them.
fn ops(role: Role) -> [Option<Op>; 2] {
    match role {
        Role::Hip => [Some(Op::HipInit), None],
        Role::Hsa => [Some(Op::HsaInit), None],
        Role::Roctx => [Some(Op::RoctxPush), Some(Op::RoctxPop)],
        Role::Nvtx => [Some(Op::NvtxPush), Some(Op::NvtxPop)],
        _ => [None, None],
    }
}

/// One for each role that was raced or that registered.
pub fn witnesses(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Witness> {
    let unasked = Expectation::Uncertain(String::new());
    let witness = |&role: &Role| {
        let sight = manifest
            .sights
            .iter()
            .find(|sight| sight.role == role)
            .map(|sight| &sight.expectation);
        let registered = record
            .registrations
            .iter()
            .any(|registration| registration.role == role);
        Some(witness(
            role,
            sight.or(registered.then_some(&unasked))?,
            scenario,
            manifest,
            record,
        ))
    };
    Role::ALL.iter().filter_map(witness).collect()
}

fn witness(
    role: Role,
    expectation: &Expectation,
    scenario: &Scenario,
    manifest: &Manifest,
    record: &Record,
) -> Witness {
    let steps: Vec<&crate::scenario::Step> = scenario.steps().collect();
    // The probe does not follow a fork.
    let in_child =
        |record: &CallRecord| scenario.during == Some(During::Fork) && record.call.thread == 0;
    let calls: Vec<(&str, &CallRecord)> = (record.finished_calls())
        .filter(|record| {
            !in_child(record) && scenario.role_of(steps[record.call.step]) == Some(role)
        })
        .map(|record| (steps[record.call.step].call.as_str(), record))
        .collect();
    let made = |symbol: &str| calls.iter().filter(|(name, _)| *name == symbol).count() as u64;
    let (calls_made, pops_made) = (
        made(role.first_call()),
        role.range_calls().map_or(0, |[_, pop]| made(pop)),
    );
    let started = match role {
        // HSA registers late in its first successful start, so never without a GPU.
        Role::Hsa => calls.iter().any(|(name, record)| {
            *name == role.first_call()
                && (record.result == 0
                    || manifest.steps[record.call.step]
                        .as_ref()
                        .is_some_and(|step| step.void))
        }),
        // Any function of HIP's runtime API starts it; hiprtc's do not.
        Role::Hip => calls
            .iter()
            .any(|(name, _)| name.starts_with("hip") && !name.starts_with("hiprtc")),
        _ => calls_made + pops_made > 0,
    };

    let own: Vec<&Registration> = record
        .registrations
        .iter()
        .filter(|registration| registration.role == role)
        .collect();
    let reason = match expectation {
        Expectation::Blind(reason) => Some(reason.as_str()),
        Expectation::Callback => None,
        _ if !own.is_empty() => None,
        Expectation::Uncertain(reason) => Some(reason.as_str()),
        _ if !started && role == Role::Hsa => {
            Some("HSA registers only once hsa_init has succeeded")
        }
        _ if !started => Some("no call that starts it returned"),
        Expectation::RegistrationThroughSdk if !record.joined_sdk => Some(
            "rocprofiler-sdk did not take the probe on; it may have chosen its tools before main",
        ),
        Expectation::Registration | Expectation::RegistrationThroughSdk => None,
    };
    let [calls, pops] = ops(role).map(|op| op.map_or(0, |op| record.seen[op as usize]));
    let overlaps = |a: &Registration, b: &Registration| {
        a.tid != b.tid && a.started < b.ended && b.started < a.ended
    };
    Witness {
        role,
        witnessed: reason.is_none(),
        reason: reason.map(str::to_owned),
        registrations: own.len(),
        calls,
        calls_made,
        pops,
        pops_made,
        overlapped: own
            .iter()
            .cartesian_product(&record.registrations)
            .any(|(a, b)| b.role.is_rocm() && role.is_rocm() && overlaps(a, b)),
        must_register: reason.is_none() && *expectation != Expectation::Callback,
    }
}

pub fn check(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Finding> {
    let mut findings = Vec::from_iter(double_registrations(scenario, record));
    for witness in witnesses(scenario, manifest, record)
        .iter()
        .filter(|witness| witness.witnessed)
    {
        let role = witness.role;
        let name = role.name();
        if witness.must_register && witness.registrations == 0 {
            let summary = format!(
                "{name} was called but its table never reached the profiler, so it runs untraced"
            );
            findings.push(Finding::new(Kind::LostRegistration, name, summary));
            continue;
        }
        // Calls to HSA that were under way when it registered are unseen by design, and the
        // driver's calls do not pass through an injection library.
        let counts = match role.range_calls() {
            Some([push, pop]) => {
                vec![
                    (push, witness.calls, witness.calls_made),
                    (pop, witness.pops, witness.pops_made),
                ]
            }
            None if role == Role::Hip => {
                vec![(role.first_call(), witness.calls, witness.calls_made)]
            }
            None => vec![],
        };
        if let Some((symbol, seen, made)) = counts.into_iter().find(|(_, seen, made)| seen < made) {
            findings.push(Finding::new(
                Kind::LostCall,
                name,
                format!("the profiler saw {seen} of {made} calls of {symbol}"),
            ));
        }
    }
    findings
}

fn double_registrations(scenario: &Scenario, record: &Record) -> Vec<Finding> {
    if scenario
        .steps()
        .any(|step| step.call == "rocprofiler_register_invoke_all_registrations")
    {
        return Vec::new();
    }
    // After a shutdown, which HIP may make too, HSA rightly registers its table again as a new instance.
    let identity = |entry: &Registration| {
        (
            entry.role,
            entry.table,
            (entry.role == Role::Hsa).then_some(entry.instance),
        )
    };
    let repeated = record
        .registrations
        .iter()
        .map(identity)
        .counts()
        .into_iter()
        .filter(|&(_, times)| times > 1);
    let worst = repeated
        .map(|((role, ..), times)| (role, times))
        .sorted()
        .rev()
        .unique_by(|&(role, _)| role)
        .sorted();
    worst
        .map(|(role, times)| {
            Finding::new(
                Kind::DoubleRegistration,
                role.name(),
                format!("{role} handed the same table to the profiler {times} times"),
            )
        })
        .collect()
}
