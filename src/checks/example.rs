//! Made-up trials, for the tests of the checks.

use regtest_fwd::Role;

use crate::journal::{BoundStep, CallRecord, Manifest, Record, Stage};
use crate::scenario::{Call, Scenario, stacks};

pub struct SampleTrial {
    pub scenario: Scenario,
    pub manifest: Manifest,
    pub record: Record,
}

impl SampleTrial {
    /// A call test through one role's usual steps. `results` has, for each thread, what its steps returned.
    pub fn of(role: Role, results: &[&[i32]]) -> Self {
        let scenario = stacks::scenario("example", vec![stacks::library(role)]);
        let mut manifest = Manifest::default();
        for step in scenario.steps() {
            manifest.steps.push(Some(BoundStep {
                symbol: step.call.clone(),
                file: "libexample.so".into(),
                void: false,
            }));
        }
        let mut record = Record {
            stage: Stage::Called,
            ..Record::default()
        };
        for (thread, results) in results.iter().enumerate() {
            record.tids.push(100 + thread as i32);
            for (step, &result) in results.iter().enumerate() {
                let call = Call {
                    thread,
                    step,
                    round: step,
                };
                record.calls.push(CallRecord {
                    call,
                    started: 1,
                    ended: Some(2),
                    result: result.into(),
                });
            }
        }
        Self {
            scenario,
            manifest,
            record,
        }
    }
}
