//! Runs a phase a second time under CUPTI, and counts its kernels' records.

use regtest_fwd::gpu::Result;
use serde_json::json;

use super::records::KernelRecorder;
use super::{Measured, PhaseFault};
use crate::finding::Kind;

/// Adds to `measured`, whose figures are of a run without CUPTI.
pub fn repeat(
    mut measured: Measured,
    recorder: KernelRecorder,
    run: impl FnOnce() -> Result<Measured>,
) -> Result<Measured> {
    recorder.cupti.start()?;
    let traced = run();
    recorder.cupti.stop()?;
    let (records, traced) = (recorder.collect()?, traced?);
    let (recorded, launches) = (records.kernels.len() as u64, traced.launches);
    let account = format!(
        "CUPTI recorded {recorded} of {launches} launches, and says that it dropped {}",
        records.dropped
    );
    measured.fault = match traced.fault {
        Some(PhaseFault { kind, summary }) => {
            Some(PhaseFault::new(kind, format!("under CUPTI, {summary}")))
        }
        None if recorded < launches => Some(PhaseFault::new(Kind::LostCall, account.clone())),
        None if recorded > launches => Some(PhaseFault::new(Kind::WrongResult, account.clone())),
        None => None,
    };
    measured.summary += &format!("; {account}");
    measured.figures["cupti_records"] = json!(recorded);
    measured.figures["cupti_dropped"] = json!(records.dropped);
    Ok(measured)
}

pub fn unwitnessed(mut measured: Measured, reason: &str) -> Measured {
    measured.summary += &format!("; not witnessed: {reason}");
    measured.figures["cupti_records"] = json!(null);
    measured
}
