//! Reads the reports of a job's parts, and makes sure that they belong together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;

use crate::finding::Kind;
use crate::report::{JSON_FORMAT, JobPart, Verdict};

/// More than any machine has, and few enough to list those that are missing.
const MOST_PARTS: usize = 1 << 24;

/// What is needed of a `--json` report.
#[derive(Deserialize)]
pub struct PartReport {
    format: u32,
    pub verdict: Verdict,
    pub part: JobPart,
    pub stack: String,
    pub stand_in: bool,
    pub trials: u64,
    pub libraries: Vec<LibraryPath>,
    pub findings: Vec<FindingRow>,
    /// Of a hunt.
    pub coverage: Option<ShardCoverage>,
    /// The rest are the doctor's.
    #[serde(default)]
    pub profilers: Vec<String>,
    #[serde(default)]
    pub has_listener: bool,
    #[serde(default)]
    pub losses: Vec<String>,
    #[serde(default)]
    pub processes: Vec<RankVariables>,
}

#[derive(Deserialize)]
pub struct LibraryPath {
    pub path: String,
}

#[derive(Deserialize)]
pub struct FindingRow {
    pub id: String,
    pub kind: Kind,
    pub summary: String,
    pub cause: Option<String>,
    pub advice: Option<String>,
    pub race: bool,
    pub replay: Option<PathBuf>,
    pub replay_command: Option<String>,
}

#[derive(Deserialize)]
pub struct ShardCoverage {
    pub complete: bool,
}

#[derive(Deserialize)]
pub struct RankVariables {
    pub variables: BTreeMap<String, String>,
}

fn read(path: &Path) -> Result<PartReport> {
    let text = std::fs::read_to_string(path)?;
    let report: PartReport = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("it is no report of one rank or shard, as `--reports` writes them")?;
    ensure!(
        report.format == JSON_FORMAT,
        "its format is {}, and this regtest reads {JSON_FORMAT}",
        report.format
    );
    let JobPart {
        kind, index, count, ..
    } = report.part;
    ensure!(
        index < count && count <= MOST_PARTS,
        "there is no {kind} {index} of {count}"
    );
    ensure!(
        report.verdict != Verdict::Fault || !report.findings.is_empty(),
        "it has a fault and no finding"
    );
    Ok(report)
}

/// A folder stands for the reports that `--reports` has put there.
fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path
        .read_dir()
        .with_context(|| format!("cannot read {}", path.display()))?;
    let mut files: Vec<PathBuf> = entries.map_ok(|entry| entry.path()).try_collect()?;
    files.retain(|file| {
        let name = crate::elf::file_name(file);
        name.ends_with(".json") && (name.starts_with("rank-") || name.starts_with("shard-"))
    });
    ensure!(
        !files.is_empty(),
        "{} has no report of a rank or a shard",
        path.display()
    );
    Ok(files)
}

/// At least one, in the order of their numbers.
pub fn parts(paths: &[PathBuf]) -> Result<Vec<PartReport>> {
    let mut reports = Vec::new();
    for path in paths {
        for file in files_in(path)? {
            let report = read(&file).with_context(|| format!("cannot use {}", file.display()))?;
            reports.push((file, report));
        }
    }
    reports.sort_by_key(|(_, report)| report.part.index);
    for ((one_file, one), (other_file, other)) in reports.iter().tuple_windows() {
        let (files, one, other) = (
            format!("{} and {}", one_file.display(), other_file.display()),
            &one.part,
            &other.part,
        );
        ensure!(
            (one.kind, one.count, &one.whole) == (other.kind, other.count, &other.whole),
            "{files} are not of the same job or hunt. One may be left from an earlier run; give each run a folder of its own"
        );
        ensure!(
            one.index != other.index,
            "{files} are both of {} {}",
            one.kind,
            one.index
        );
    }
    Ok(reports.into_iter().map(|(_, report)| report).collect())
}
