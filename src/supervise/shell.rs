//! Runs the user's shell commands: the client beside a trial, and the check after it.

use std::os::fd::AsFd;

use anyhow::{Result, bail, ensure};

use super::calls::Folders;
use super::family::Family;
use super::lineage::Lineage;
use super::output::{Capture, Output};
use super::session::{Ending, Session, Setting};
use super::{Job, Outcome, Runner};
use crate::checks::Fate;
use crate::finding::{Finding, Kind};
use crate::scenario::Schedule;
use crate::tracee::{Child, Launch};

/// The shell's statuses for a program that it cannot run, and for one that it cannot find.
pub const CANNOT_RUN: [i32; 2] = [126, 127];

pub struct Shell {
    pub child: Child,
    pub output: Capture,
}

/// Of a shell command that has exited with this status. `role` is what the reports call it.
pub fn failure_of(role: &str, status: i32, output: Output) -> Result<Option<(Finding, Output)>> {
    ensure!(
        !CANNOT_RUN.contains(&status),
        "the {role} could not run (status {status}): {}",
        output.excerpt().join("; ")
    );
    let summary = format!("the {role} exited with status {status}");
    Ok((status != 0).then(|| {
        (
            Finding::new(Kind::WrongResult, &summary, summary.clone()),
            output,
        )
    }))
}

impl Runner {
    pub(super) fn start_shell(&mut self, line: &str, job: &Job) -> Result<Shell> {
        let mut variables = self.scenario.env.clone();
        if let Some(folder) = &self.folder {
            folder.announce(&mut variables);
        }
        let (output, pipe) = Capture::new(false)?;
        let directory = self.scenario.directory.clone();
        let child = self.launch(&Launch {
            words: vec!["/bin/sh".into(), "-c".into(), line.into()],
            variables: &variables,
            unset: job.unset,
            directory: directory.as_deref(),
            output: pipe.as_fd(),
            inherited: None,
            traced: false,
            debuggable: false,
        })?;
        Ok(Shell { child, output })
    }

    /// Adds the check's verdict to a trial that has passed so far.
    pub(super) fn check(&mut self, job: &Job, outcome: &mut Outcome) -> Result<()> {
        let has_passed = outcome.has_passed();
        let Some(check) = self.scenario.check_command.clone().filter(|_| has_passed) else {
            return Ok(());
        };
        let Shell {
            mut child,
            mut output,
        } = self.start_shell(&check, job)?;
        let schedule = Schedule::default();
        let setting = Setting {
            detail: None,
            job: &Job {
                cut_off: job.cut_off,
                ..Job::new(&schedule)
            },
            call_test: None,
            client: None,
            folders: &Folders::default(),
            timeout: self.scenario.timeout,
            traced: false,
            tracer: &mut self.tracer,
            output: &mut output,
            should_stop: &|_| false,
        };
        let family = Family::new(child.pid, Lineage::new(), None);
        let ending = Session::new(setting, family).run(None)?;
        child.is_ours = false;
        let Ending::Trial(observed) = ending else {
            bail!("the check command offered to fork trials");
        };
        match observed.fate {
            Fate::Exited(status) => {
                outcome.add_failure(failure_of("check command", status, output.take())?)
            }
            Fate::CutOff => outcome.cut_off(),
            Fate::Killed(..) => bail!("the check command was killed by a signal"),
            Fate::Hung(_) => bail!("the check command hangs"),
        }
        Ok(())
    }
}
