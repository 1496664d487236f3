//! A folder that is empty as each of a runner's trials begins, and goes with the runner.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::caches;
use crate::environment::TRIAL_FOLDER;

pub struct TrialFolder {
    folder: TempDir,
    /// `None` where there is no shell.
    to_cleaner: Option<PipeWriter>,
}

/// Leaves a shell behind that removes the folder if the pipe closes with nothing said, as it does when
/// regtest is killed. That shell is no child of ours, since a tracer waits for any of those.
fn start_cleaner(folder: &Path) -> io::Result<PipeWriter> {
    const SCRIPT: &str = r#"exec 3<&0; (read -r line <&3 || rm -rf -- "$0") &"#;
    let (input, to_cleaner) = io::pipe()?;
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", SCRIPT])
        .arg(folder)
        .current_dir("/")
        .process_group(0);
    shell
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH"));
    shell
        .stdin(input)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    Ok(to_cleaner)
}

impl TrialFolder {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("regtest-trial-").tempdir();
        let folder = folder.context("cannot make a folder for a trial; set TMPDIR")?;
        Ok(Self {
            to_cleaner: start_cleaner(folder.path()).ok(),
            folder,
        })
    }

    pub fn announce(&self, variables: &mut BTreeMap<String, String>) {
        let path = self.folder.path().display().to_string();
        variables.insert(TRIAL_FOLDER.into(), path);
    }

    /// Each cache makes its folder as it needs it.
    pub fn take_in_caches(&self, variables: &mut BTreeMap<String, String>) {
        for variable in caches::variables() {
            let path = self.path().join("caches").join(variable.to_lowercase());
            variables.insert(variable.into(), path.display().to_string());
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(self.path()).is_ok_and(|mut entries| entries.next().is_none())
    }

    pub fn empty(&self) -> Result<()> {
        let path = self.folder.path();
        if path.exists() {
            fs::remove_dir_all(path)
                .with_context(|| format!("cannot empty the trial's folder {}", path.display()))?;
        }
        Ok(fs::create_dir(path)?)
    }
}

impl Drop for TrialFolder {
    fn drop(&mut self) {
        if let Some(pipe) = &mut self.to_cleaner {
            // If that fails, the shell has gone already.
            let _ = pipe.write_all(b"\n");
        }
    }
}
