//! Compiles the C file as its reader would, and counts how often it shows the fault.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Reproducer;
use crate::finding::Rate;
use crate::interrupt;

/// The C file's status for a run that tested nothing.
const REFUSED: i32 = 2;
/// The shell's, for a program that it may not run.
const CANNOT_RUN: i32 = 126;

pub fn measure(reproducer: &Reproducer, out: &Path, runs: u64) -> Result<Rate> {
    // Not in the temp folder, which may be noexec.
    let folder = tempfile::tempdir_in(out)?;
    for (name, text) in &reproducer.files {
        std::fs::write(folder.path().join(name), text)?;
    }
    let shell = |line: &str| {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("exec {line}")])
            .current_dir(folder.path())
            .stdin(Stdio::null());
        shell
    };
    let compiled = shell(reproducer.build.unwrap_or("cc -fsyntax-only reproducer.c"))
        .output()
        .context("sh cannot be run")?;
    ensure!(
        compiled.status.success(),
        "it does not compile here: {}",
        String::from_utf8_lossy(&compiled.stderr)
    );
    let mut rate = Rate::new(0, 0);
    while rate.trials < runs && !interrupt::requested() {
        let status = shell(reproducer.run)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()?;
        ensure!(status.code() != Some(CANNOT_RUN), "it cannot be run here");
        let has_shown = match status.code() {
            Some(code) => code != 0 && code != REFUSED,
            // A breakpoint that kills is the C file's own doing.
            None => ![Some(libc::SIGINT), Some(libc::SIGTRAP)].contains(&status.signal()),
        };
        rate = Rate::new(rate.failed + u64::from(has_shown), rate.trials + 1);
    }
    Ok(rate)
}
