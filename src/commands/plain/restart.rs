//! The loader reads its variables once, so a scenario that sets any makes regtest execute itself.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::environment::{Environment, variable};
use crate::report::Sink;
use crate::scenario::Scenario;
use crate::{sigpipe, trial};

/// Tells the executed copy of regtest that its environment is set, and where the real stdout is.
const STDOUT_VARIABLE: &str = "REGTEST_STDOUT_FD";

/// Returns in a process that has the scenario's variables.
pub fn prepare_process(scenario: &Scenario, mut sink: Sink, json: bool) -> Result<Sink> {
    if let Some(descriptor) =
        variable(STDOUT_VARIABLE).and_then(|value| value.parse::<RawFd>().ok())
    {
        trial::set_variable(STDOUT_VARIABLE, None);
        // SAFETY: the copy of regtest that executed this one left the descriptor open for us.
        sink.stdout = unsafe { File::from_raw_fd(descriptor) }.try_clone()?;
        return Ok(sink);
    }
    if json {
        nix::unistd::dup2_stdout(std::io::stderr())
            .context("cannot send the libraries' output to stderr")?;
    }
    let environment = Environment::of(scenario)?;
    if environment.variables.is_empty() {
        return Ok(sink);
    }
    let stdout = nix::unistd::dup(&sink.stdout)?.into_raw_fd();
    let mut again = Command::new(std::env::current_exe()?);
    again
        .args(std::env::args_os().skip(1))
        .envs(&environment.variables)
        .env(STDOUT_VARIABLE, stdout.to_string());
    // `exec` would reset SIGPIPE otherwise.
    // SAFETY: `exec` does not fork, and the closure only makes a system call.
    unsafe { again.pre_exec(|| Ok(sigpipe::restore()?)) };
    Err(again.exec()).context("cannot execute regtest again")
}
