//! Checks what the probe saw against what the threads did.

use itertools::Itertools;
use regtest_fwd::Role;
use serde::Serialize;

use super::hand_over::{lost_table, ranges_lost_to_legacy, table_given_twice};
use super::is_in_forked_child;
use crate::elf::file_name;
use crate::embedded::abi::Op;
use crate::environment::Named;
use crate::finding::{Finding, Kind};
use crate::journal::{CallRecord, Expectation, Manifest, Record, SeenRegistration, Sight};
use crate::scenario::{Scenario, Step};
use crate::startup::{Entry, Happening, Runtime, code};

/// What the probe saw of one role.
#[derive(Debug, Clone, Serialize)]
pub struct Witness {
    #[serde(with = "crate::as_text")]
    pub role: Role,
    /// Whether the probe was in a position to see the role.
    pub witnessed: bool,
    /// Why not.
    pub reason: Option<String>,
    /// The user's profiler, if the role was seen to reach it. Its calls are counted only if `witnessed`.
    pub handed_to: Option<String>,
    pub registrations: usize,
    /// The init calls or range pushes that went through the probe's entries in the table, and that
    /// the threads made. A tool behind the probe may have recorded fewer.
    pub calls: u64,
    pub calls_made: u64,
    pub pops: u64,
    pub pops_made: u64,
    /// Whether one of its registrations ran at the same time as another.
    pub overlapped: bool,
    #[serde(skip)]
    must_register: bool,
    /// The user's profiler is known to get none of its calls.
    #[serde(skip)]
    pub is_unheard: bool,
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

/// One for each role that was called, that registered, or that the probe left to a library's own hook.
pub fn witnesses(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Witness> {
    let mut witnesses = Vec::new();
    for &role in Role::ALL {
        let sight = manifest.sights.iter().find(|sight| sight.role == role);
        let has_registered = record.registrations.iter().any(|entry| entry.role == role);
        let is_ceded = record.hooks_ceded.contains(&role);
        // Any library may have NVTX compiled in, without the scenario naming that role.
        let expectation = if is_ceded && (sight.is_some() || has_registered || role == Role::Nvtx) {
            Expectation::Blind("a library put a hook of its own in the probe's place".into())
        } else if let Some(sight) = sight {
            sight.expectation.clone()
        } else if has_registered {
            Expectation::Registration
        } else {
            continue;
        };
        let calls = calls_to(role, scenario, manifest, record);
        let mut witness = witness(role, &expectation, &calls, record);
        if let Expectation::Tool(tool) = &expectation {
            witness.handed_to = witness
                .handed_to
                .or_else(|| tool_seen_from_inside(tool, &calls, manifest, record));
        }
        witnesses.push(witness);
    }
    witnesses
}

/// With no tracer, what shows is that the runtime has opened the tool. NVTX closes one that declines,
/// and has a result of its own for a push that no tool takes.
fn tool_seen_from_inside(
    tool: &Named,
    calls: &[ReturnedCall],
    manifest: &Manifest,
    record: &Record,
) -> Option<String> {
    const NO_TOOL: i64 = -2;
    let was_traced = record.history.modules().next().is_some();
    let is_opened = manifest
        .tools
        .iter()
        .zip(record.tools.named)
        .any(|(named, is_loaded)| named == tool && is_loaded);
    let is_heard = calls.iter().any(|call| call.result != NO_TOOL);
    (!was_traced && is_opened && is_heard).then(|| file_name(&tool.entry))
}

/// A call that returned, where the probe could have seen it.
struct ReturnedCall<'a> {
    symbol: &'a str,
    succeeded: bool,
    result: i64,
}

fn calls_to<'a>(
    role: Role,
    scenario: &'a Scenario,
    manifest: &Manifest,
    record: &Record,
) -> Vec<ReturnedCall<'a>> {
    let steps: Vec<&Step> = scenario.steps().collect();
    let mut calls = Vec::new();
    for CallRecord { call, result, .. } in record.finished_calls() {
        // The probe does not follow a fork.
        if !is_in_forked_child(scenario, *call) && scenario.role_of(steps[call.step]) == Some(role)
        {
            let is_void = manifest.steps[call.step]
                .as_ref()
                .is_some_and(|step| step.void);
            calls.push(ReturnedCall {
                symbol: &steps[call.step].call,
                succeeded: is_void || *result == 0,
                result: *result,
            });
        }
    }
    calls
}

/// Whether the runtime must have registered by the end of `call`.
fn starts(role: Role, call: &ReturnedCall) -> bool {
    match (role, role.range_calls()) {
        // HSA registers late in its first successful start, so never without a GPU.
        (Role::Hsa, _) => call.symbol == role.first_call() && call.succeeded,
        (Role::Hip, _) => Runtime::Hip.is_started_by(call.symbol),
        (_, Some(range_calls)) => range_calls.contains(&call.symbol),
        (_, None) => call.symbol == role.first_call(),
    }
}

fn witness(
    role: Role,
    expectation: &Expectation,
    calls: &[ReturnedCall],
    record: &Record,
) -> Witness {
    let own: Vec<&SeenRegistration> = record
        .registrations
        .iter()
        .filter(|entry| entry.role == role)
        .collect();
    let reason = why_unwitnessed(role, expectation, calls, record);
    let witnessed = reason.is_none();
    let made = |symbol: &str| calls.iter().filter(|call| call.symbol == symbol).count() as u64;
    let [seen_calls, seen_pops] = ops(role).map(|op| op.map_or(0, |op| record.seen[op as usize]));
    let mut pairs = own.iter().cartesian_product(&record.registrations);
    Witness {
        role,
        witnessed,
        reason,
        handed_to: recipient(role, witnessed, record),
        registrations: own.len(),
        calls: seen_calls,
        calls_made: made(role.first_call()),
        pops: seen_pops,
        pops_made: role.range_calls().map_or(0, |[_, pop]| made(pop)),
        overlapped: pairs.any(|(one, other)| overlap(one, other)),
        is_unheard: matches!(
            expectation,
            Expectation::Unheard(_) | Expectation::Shadows { .. }
        ),
        must_register: witnessed && *expectation != Expectation::Callback,
    }
}

/// `None` if the probe was in a position to see the role.
fn why_unwitnessed(
    role: Role,
    expectation: &Expectation,
    calls: &[ReturnedCall],
    record: &Record,
) -> Option<String> {
    let has_registered = record.registrations.iter().any(|entry| entry.role == role);
    let started = calls.iter().any(|call| starts(role, call));
    match expectation {
        Expectation::Blind(reason) | Expectation::Unheard(reason) => Some(reason.clone()),
        Expectation::Tool(tool) => Some(format!("{} names your tool", tool.variable)),
        Expectation::Shadows { legacy, .. } => Some(format!(
            "{legacy} never registers, so your tool gets no ranges"
        )),
        Expectation::Callback => None,
        _ if has_registered => None,
        _ if record.has_more_registrations => {
            Some("there were more registrations than the probe can note".into())
        }
        Expectation::Uncertain(_) | Expectation::RegistrationThroughSdk
            if is_refused(role, record) =>
        {
            Some("register refused its table".into())
        }
        Expectation::Uncertain(reason) => Some(reason.clone()),
        _ if !started && role == Role::Hsa => {
            Some("HSA registers only once hsa_init has succeeded".into())
        }
        _ if !started => Some("no call that starts it returned".into()),
        Expectation::RegistrationThroughSdk if !record.joined_sdk => Some(
            "rocprofiler-sdk did not take the probe on; it may have chosen its tools before main"
                .into(),
        ),
        Expectation::Registration | Expectation::RegistrationThroughSdk => None,
    }
}

fn is_refused(role: Role, record: &Record) -> bool {
    record
        .history
        .events()
        .any(|event| event.registers() == Some(role.name()) && event.result == Some(code::OVERLAP))
}

/// Who besides the probe was handed the role.
fn recipient(role: Role, is_witnessed: bool, record: &Record) -> Option<String> {
    let mut events = record.history.events();
    let attached = events.find_map(|event| match (&event.what, role) {
        (Happening::Deliver { name, .. }, _) if name == role.name() => event.attached(),
        (_, Role::Cuda) => event.attached_by(Entry::CudaInjection.function()),
        (
            Happening::Attach {
                entry: Entry::NvtxInjection { .. },
                ..
            },
            Role::Nvtx,
        ) => event.attached(),
        _ => None,
    });
    // From inside, all that shows is that register found a taker.
    let mut processes = record.history.processes.iter();
    let is_taken = !is_witnessed && processes.any(|process| process.has_delivered(role.name()));
    match attached {
        Some(profiler) => Some(profiler.name()),
        None => is_taken.then(|| "your profiler".into()),
    }
}

/// Whether the profiler library, be it the probe or not, was handed two tables at once.
pub fn registrations_overlapped(record: &Record) -> bool {
    let mut pairs = record.registrations.iter().array_combinations();
    pairs.any(|[one, other]| overlap(one, other)) || record.history.has_overlapping_deliveries()
}

/// Only ROCm's registrations go to one profiler library.
fn overlap(one: &SeenRegistration, other: &SeenRegistration) -> bool {
    one.role.is_rocm()
        && other.role.is_rocm()
        && one.tid != other.tid
        && one.started < other.ended
        && other.started < one.ended
}

pub fn check(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Finding> {
    let mut findings = double_registrations(record);
    for witness in witnesses(scenario, manifest, record) {
        if witness.witnessed {
            findings.extend(loss(&witness));
        }
    }
    for Sight { role, expectation } in &manifest.sights {
        if let Expectation::Shadows { legacy, shadowed } = expectation
            && calls_to(*role, scenario, manifest, record)
                .iter()
                .any(|call| starts(*role, call))
        {
            let cause = format!(
                "The ranges went to the legacy {legacy}, which comes before {shadowed} and never registers."
            );
            findings.push(ranges_lost_to_legacy(cause, shadowed));
        }
    }
    findings
}

fn loss(witness: &Witness) -> Option<Finding> {
    let role = witness.role;
    if witness.must_register && witness.registrations == 0 {
        return Some(lost_table(role.name()));
    }
    let lost = |symbol: &str, seen: u64, made: u64| {
        if seen >= made {
            return None;
        }
        let summary =
            format!("only {seen} of {made} calls of {symbol} went through the profiler's table");
        Some(Finding::new(Kind::LostCall, role.name(), summary))
    };
    match role.range_calls() {
        Some([push, pop]) => lost(push, witness.calls, witness.calls_made)
            .or_else(|| lost(pop, witness.pops, witness.pops_made)),
        None if role == Role::Hip => lost(role.first_call(), witness.calls, witness.calls_made),
        // Calls to HSA that were under way when it registered are unseen by design, and the
        // driver's calls do not pass through an injection library.
        None => None,
    }
}

/// Register may send a table again, as the same instance. After a shutdown, which HIP may make too,
/// HSA rightly registers its table as a new one. So the probe can tell nothing of HSA.
fn double_registrations(record: &Record) -> Vec<Finding> {
    let mut findings = Vec::new();
    for &role in Role::ALL.iter().filter(|&&role| role != Role::Hsa) {
        let mut own = Vec::from_iter(
            record
                .registrations
                .iter()
                .filter(|entry| entry.role == role),
        );
        if role.is_rocm() {
            own = own
                .into_iter()
                .unique_by(|entry| (entry.table, entry.instance))
                .collect();
        }
        let counts = own.iter().counts_by(|entry| entry.table);
        if let Some(times @ 2..) = counts.into_values().max() {
            findings.push(table_given_twice(role.name(), times));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::example::SampleTrial;
    use crate::scenario::During;

    impl SampleTrial {
        /// Two threads whose calls succeed, and a probe that has seen nothing yet.
        fn watched(role: Role, expectation: Expectation) -> Self {
            let results: &[i32] = if role.range_calls().is_some() {
                &[0, 0]
            } else {
                &[0]
            };
            let mut trial = SampleTrial::of(role, &[results, results]);
            trial.manifest.sights.push(Sight { role, expectation });
            trial
        }

        fn register(&mut self, role: Role, table: usize, instance: u64) {
            let tid = 100 + self.record.registrations.len() as i32;
            self.record.registrations.push(SeenRegistration {
                role,
                tid,
                table,
                instance,
                started: 1,
                ended: 2,
            });
        }

        fn kinds(&self) -> Vec<Kind> {
            let findings = check(&self.scenario, &self.manifest, &self.record);
            findings.iter().map(|finding| finding.kind).collect()
        }

        fn witness(&self) -> Witness {
            witnesses(&self.scenario, &self.manifest, &self.record).remove(0)
        }
    }

    #[test]
    fn a_runtime_must_register_and_then_show_every_call() {
        let mut trial = SampleTrial::watched(Role::Hip, Expectation::Registration);
        assert_eq!(trial.kinds(), [Kind::LostRegistration]);
        trial.register(Role::Hip, 8, 0);
        trial.record.seen[Op::HipInit as usize] = 1;
        assert_eq!(trial.kinds(), [Kind::LostCall]);
        trial.record.seen[Op::HipInit as usize] = 2;
        assert_eq!(trial.kinds(), []);
        assert!(trial.witness().witnessed);
    }

    #[test]
    fn silence_is_no_fault_and_no_pass_where_the_probe_cannot_see() {
        let mut ceded = SampleTrial::watched(Role::Nvtx, Expectation::Registration);
        ceded.record.hooks_ceded.push(Role::Nvtx);
        let mut no_gpu = SampleTrial::watched(Role::Hsa, Expectation::Registration);
        for call in &mut no_gpu.record.calls {
            call.result = Role::Hsa.no_device_codes()[0].into();
        }
        let mut overflown = SampleTrial::watched(Role::Hip, Expectation::Registration);
        overflown.record.has_more_registrations = true;
        let mut unstarted = SampleTrial::watched(Role::Hip, Expectation::Registration);
        unstarted.scenario.groups[0].steps[0].call = "hipRegisterTracerCallback".into();
        let trials = [
            overflown,
            unstarted,
            SampleTrial::watched(Role::Hip, Expectation::Blind("taken".into())),
            SampleTrial::watched(Role::Cuda, Expectation::Uncertain("closed".into())),
            SampleTrial::watched(Role::Hip, Expectation::RegistrationThroughSdk),
            ceded,
            no_gpu,
        ];
        for trial in trials {
            assert_eq!(trial.kinds(), []);
            assert!(!trial.witness().witnessed);
        }
    }

    #[test]
    fn a_callback_needs_no_registration_but_every_pop() {
        let mut trial = SampleTrial::watched(Role::Roctx, Expectation::Callback);
        trial.record.seen[Op::RoctxPush as usize] = 2;
        trial.record.seen[Op::RoctxPop as usize] = 1;
        assert_eq!(trial.kinds(), [Kind::LostCall]);
        trial.record.seen[Op::RoctxPop as usize] = 2;
        assert_eq!(trial.kinds(), []);
    }

    #[test]
    fn the_calls_of_a_forked_child_are_not_missed() {
        let mut trial = SampleTrial::watched(Role::Hip, Expectation::Registration);
        trial.scenario.during = Some(During::Fork);
        trial.register(Role::Hip, 8, 0);
        trial.record.seen[Op::HipInit as usize] = 1;
        assert_eq!(trial.kinds(), []);
    }

    #[test]
    fn a_table_that_is_sent_again_has_not_registered_twice() {
        let mut trial = SampleTrial::watched(Role::Hip, Expectation::Registration);
        trial.record.seen[Op::HipInit as usize] = 2;
        trial.register(Role::Hip, 8, 0);
        assert!(!trial.witness().overlapped);
        trial.register(Role::Hip, 8, 0);
        trial.register(Role::Hip, 16, 1);
        assert_eq!(trial.kinds(), []);
        assert!(trial.witness().overlapped);
        trial.register(Role::Hip, 8, 2);
        assert_eq!(trial.kinds(), [Kind::DoubleRegistration]);
    }
}
