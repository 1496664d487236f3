//! Compiles the C file as its reader would, and counts how often it shows the fault.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::Reproducer;
use crate::finding::Rate;
use crate::interrupt;

/// The C file's status for a run that tested nothing.
const NOT_TESTED: i32 = 2;
/// The shell's, for a program that it may not run.
const NOT_EXECUTABLE: i32 = 126;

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
    let (mut rate, mut has_tested, log) = (Rate::new(0, 0), false, folder.path().join("messages"));
    while rate.trials < runs && !interrupt::requested() {
        // Not a pipe, which a process that it leaves behind would keep open.
        let messages = File::create(&log)?;
        let status = shell(reproducer.run)
            .stdout(Stdio::null())
            .stderr(messages)
            .status()?;
        has_tested |= status.code() != Some(NOT_TESTED);
        ensure!(
            status.code() != Some(NOT_EXECUTABLE),
            "it cannot be run here"
        );
        let has_shown = match status.code() {
            Some(code) => code != 0 && code != NOT_TESTED,
            // A breakpoint that kills is the C file's own doing.
            None => ![Some(libc::SIGINT), Some(libc::SIGTRAP)].contains(&status.signal()),
        };
        rate = Rate::new(rate.failed + u64::from(has_shown), rate.trials + 1);
    }
    if !has_tested && rate.trials > 0 {
        let messages = std::fs::read(log)?;
        bail!(
            "{}",
            String::from_utf8_lossy(&messages)
                .lines()
                .last()
                .unwrap_or("it tested nothing")
        );
    }
    Ok(rate)
}
