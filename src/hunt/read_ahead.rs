//! Finds the functions of a slow command's libraries while its first recordings are still starting up.
//!
//! A recorder would find them one library after another, with its program stopped and most cores idle.

use std::cmp::Reverse;

use anyhow::Result;

use super::first_runs::FirstRuns;
use super::pool::Pool;
use super::settings::Settings;
use crate::{elf, workers};

pub fn read_libraries(first_runs: &FirstRuns, settings: &Settings, pool: &Pool) -> Result<()> {
    let spare_workers = settings.jobs / 2;
    let is_recorded = first_runs.traced && first_runs.outcome.has_helpers;
    if spare_workers == 0 || !is_recorded || !first_runs.profile.is_slow_command() {
        return Ok(());
    }
    let (scope, mut libraries) = (first_runs.scope(settings), elf::known_modules());
    libraries.retain(|library| !scope.ignores(library));
    libraries.sort_by_key(|library| Reverse(library.code_size()));
    let read = |(): &mut (), library: &&elf::Module| {
        if pool.is_open() {
            library.functions();
        }
        Ok(())
    };
    workers::map(&libraries, spare_workers, || Ok(()), read).map(drop)
}
