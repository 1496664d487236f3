//! Where reports go: stdout, and the files that the options name.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args};

use super::{Report, junit, text, trace};

#[derive(Debug, Args)]
pub struct OutputOptions {
    /// Print one JSON object on stdout, and whatever the libraries print on stderr
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Also write JUnit XML
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub junit: Option<PathBuf>,
    /// Also write a timeline that opens in Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub trace: Option<PathBuf>,
    /// Log what regtest does; twice for more. RUST_LOG works too
    #[arg(short, long, action = ArgAction::Count, help_heading = "Output")]
    pub verbose: u8,
}

pub struct Sink {
    json: bool,
    /// A copy of stdout, which stays ours when the libraries' stdout is pointed elsewhere.
    pub stdout: File,
    junit: Option<PathBuf>,
    trace: Option<PathBuf>,
}

impl Sink {
    /// Refuses a path that cannot be written, so that no work is lost to it later.
    pub fn open(output: &OutputOptions) -> Result<Self> {
        ensure!(
            output.junit.is_none() || output.junit != output.trace,
            "--junit and --trace name the same file"
        );
        let check = |path: &PathBuf| {
            check_writable(path).with_context(|| format!("cannot write {}", path.display()))
        };
        let sink = Self {
            json: output.json,
            stdout: io::stdout()
                .as_fd()
                .try_clone_to_owned()
                .context("stdout is closed")?
                .into(),
            junit: output.junit.as_ref().map(check).transpose()?,
            trace: output.trace.as_ref().map(check).transpose()?,
        };
        // A run that is killed writes nothing more, and must not leave an earlier run's pass.
        if let Some(path) = &sink.junit
            && path.is_file()
        {
            save_junit_error(path, "regtest ended before it had a report")?;
        }
        Ok(sink)
    }

    /// Writes the report in every format asked for, and gives the exit status.
    pub fn emit(&self, report: &Report) -> Result<i32> {
        let printed = if self.json {
            report.to_json()?
        } else {
            text::render(report)
        };
        let shown = write(self.stdout.try_clone()?, &printed);
        if let Some(path) = &self.junit {
            save(path, junit::render(report)?)?;
        }
        if let Some(path) = &self.trace {
            save(path, trace::render(report))?;
        }
        shown.map(|()| report.status())
    }
}

fn save(path: &Path, text: String) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

pub fn save_junit_error(path: &Path, message: &str) -> Result<()> {
    save(path, junit::render_error(message)?)
}

/// Leaves the file as it was. The path comes back absolute, since a library may change folder.
fn check_writable(path: &Path) -> io::Result<PathBuf> {
    let existed = path.symlink_metadata().is_ok();
    File::options().append(true).create(true).open(path)?;
    if !existed {
        std::fs::remove_file(path)?;
    }
    std::path::absolute(path)
}

/// Prints text that is no report, such as a scenario or a completion script.
pub fn print(text: &str) -> Result<()> {
    quiet_if_closed(
        io::stdout()
            .write_all(text.as_bytes())
            .and_then(|()| io::stdout().flush()),
    )
}

/// Colour survives only on a terminal.
fn write(stdout: File, text: &str) -> Result<()> {
    let mut stream = anstream::AutoStream::auto(stdout);
    quiet_if_closed(stream.write_all(text.as_bytes()))
}

fn quiet_if_closed(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}
