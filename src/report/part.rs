//! Which part of a job a report is of, and the folder in which a job's reports are collected.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Report;
use crate::ranks::{self, Rank};
use crate::workers::Shard;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PartKind {
    Rank,
    Shard,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobPart {
    pub kind: PartKind,
    /// Counted from 0.
    pub index: usize,
    pub count: usize,
    pub host: String,
    /// The same for all parts that belong together: a rank's job, or a shard's target and options.
    pub whole: Option<String>,
    /// Of a shard: a hash of the builds that it ran.
    pub builds: Option<String>,
    /// Of a complete shard: a hash of the user's Python files that it searched.
    pub scripts: Option<String>,
}

impl fmt::Display for PartKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl JobPart {
    fn new(kind: PartKind, index: usize, count: usize) -> Self {
        Self {
            kind,
            index,
            count,
            host: (std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default())
                .trim()
                .into(),
            whole: None,
            builds: None,
            scripts: None,
        }
    }

    /// The rank that regtest runs as.
    pub fn of_rank() -> Option<Self> {
        let Rank { index, count } = Rank::own()?;
        Some(Self {
            whole: ranks::job_name(),
            ..Self::new(PartKind::Rank, index, count)
        })
    }

    pub fn of_shard(shard: Shard) -> Self {
        Self::new(PartKind::Shard, shard.index as usize, shard.count as usize)
    }
}

/// Where one part's report goes.
pub struct PartFile(PathBuf);

impl PartFile {
    /// A part that is killed must be missing from the folder, and not have an earlier run's report there.
    pub fn claim(folder: &Path, part: &JobPart) -> Result<Self> {
        let path = std::path::absolute(folder)?.join(format!("{}-{}.json", part.kind, part.index));
        let prepare = || {
            std::fs::create_dir_all(folder)?;
            tempfile::tempfile_in(folder)?;
            if path.exists() {
                std::fs::remove_file(&path)
            } else {
                Ok(())
            }
        };
        prepare().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self(path))
    }

    /// Whoever reads it meanwhile finds all of it or nothing.
    pub fn write(&self, report: &Report) -> Result<()> {
        let unfinished = self.0.with_extension("unfinished");
        let write = || -> Result<()> {
            std::fs::write(&unfinished, report.to_json()?)?;
            Ok(std::fs::rename(&unfinished, &self.0)?)
        };
        write().with_context(|| format!("cannot write {}", self.0.display()))
    }
}
