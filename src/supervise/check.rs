//! Runs the user's check after a trial.

use std::os::fd::AsFd;

use anyhow::{Result, bail};

use super::calls::Folders;
use super::family::Family;
use super::lineage::Lineage;
use super::output::Capture;
use super::session::{Ending, Session, Setting};
use super::{Job, Outcome, Runner};
use crate::checks::Fate;
use crate::scenario::Schedule;
use crate::tracee::{Child, Launch};

/// The shell's statuses for a program that it cannot run, and for one that it cannot find.
const CANNOT_RUN: [i32; 2] = [126, 127];

impl Runner {
    /// Adds the check's verdict to a trial that has passed so far.
    pub(super) fn check(&mut self, job: &Job, outcome: &mut Outcome) -> Result<()> {
        let has_passed = outcome.has_passed();
        let Some(check) = self.scenario.check_command.as_ref().filter(|_| has_passed) else {
            return Ok(());
        };
        let mut variables = self.scenario.env.clone();
        if let Some(folder) = &self.folder {
            folder.announce(&mut variables);
        }
        let (mut output, pipe) = Capture::new(false)?;
        let mut child = Child::start(&Launch {
            words: vec!["/bin/sh".into(), "-c".into(), check.into()],
            variables: &variables,
            unset: job.unset,
            directory: self.scenario.directory.as_deref(),
            output: pipe.as_fd(),
            inherited: None,
            traced: false,
            debuggable: false,
        })?;
        drop(pipe);
        let schedule = Schedule::default();
        let setting = Setting {
            detail: None,
            job: &Job {
                cut_off: job.cut_off,
                ..Job::new(&schedule)
            },
            race: None,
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
        let output = output.take();
        match observed.fate {
            Fate::Exited(0) => {}
            Fate::Exited(status) if CANNOT_RUN.contains(&status) => bail!(
                "the check command could not run (status {status}): {}",
                output.excerpt().join("; ")
            ),
            Fate::Exited(status) => outcome.fail_check(status, output),
            Fate::CutOff => outcome.cut_off(),
            Fate::Killed(..) => bail!("the check command was killed by a signal"),
            Fate::Hung(_) => bail!("the check command hangs"),
        }
        Ok(())
    }
}
