//! Compiles the C file as its reader would, and counts how often it shows the fault.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::finding::Rate;
use crate::interrupt;

/// The C file's status for a run that tested nothing.
const REFUSED: i32 = 2;

pub fn measure(source: &Path, runs: u64) -> Result<Rate> {
    // Beside the source, since the temp folder may be noexec.
    let folder = tempfile::tempdir_in(source.parent().unwrap_or(source))?;
    let program = folder.path().join("reproducer");
    let mut compiler = Command::new("cc");
    compiler
        .arg(source)
        .args(["-ldl", "-pthread", "-o"])
        .arg(&program);
    let compiled = compiler.output().context("cc cannot be run")?;
    ensure!(
        compiled.status.success(),
        "cc refused it: {}",
        String::from_utf8_lossy(&compiled.stderr)
    );
    let mut rate = Rate::new(0, 0);
    while rate.trials < runs && !interrupt::requested() {
        let mut run = Command::new(&program);
        run.stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let status = run.status().context("it cannot be run here")?;
        let has_shown = match status.code() {
            Some(code) => code != 0 && code != REFUSED,
            None => status.signal() != Some(libc::SIGINT),
        };
        rate = Rate::new(rate.failed + u64::from(has_shown), rate.trials + 1);
    }
    Ok(rate)
}
