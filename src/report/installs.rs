//! Which install of ROCm or CUDA a call test took its libraries from, and which others there are.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use regtest_fwd::{Install, Search};
use serde::Serialize;

use super::LibraryRow;
use crate::scenario::Scenario;

#[derive(Debug, Serialize)]
pub struct InstallRow {
    pub source: &'static str,
    /// `None` for the loader's search path.
    pub path: Option<PathBuf>,
    pub taken: bool,
}

/// For the roles that were left to the search.
pub fn rows(scenario: &Scenario, libraries: &[LibraryRow]) -> Vec<InstallRow> {
    let variable = |name: &str| scenario.variable(name);
    let mut searches = Vec::new();
    let mut files = Vec::new();
    for library in &scenario.libraries {
        if let Some(role) = library
            .role
            .filter(|_| library.path.is_none() && !library.builtin)
        {
            searches.push(Search::with_environment(role, variable));
            let row = libraries.iter().find(|row| row.role == library.name);
            files.extend(row.map(|row| Path::new(&row.path)));
        }
    }
    let installs = searches.iter().flat_map(Search::installs);
    let installs = installs
        .unique_by(|install| install.root.canonicalize().ok())
        .collect_vec();
    let mut rows = Vec::new();
    for install in &installs {
        rows.push(InstallRow {
            source: install.source,
            path: Some(install.root.clone()),
            taken: files.iter().any(|file| supplies(install, file)),
        });
    }
    let is_from_loader = |file: &&Path| !installs.iter().any(|install| supplies(install, file));
    let taken = files.iter().any(is_from_loader);
    if taken || searches.iter().any(Search::loader_has_it) {
        rows.push(InstallRow {
            source: "the loader's search path",
            path: None,
            taken,
        });
    }
    rows
}

fn supplies(install: &Install, file: &Path) -> bool {
    install
        .root
        .canonicalize()
        .is_ok_and(|root| file.starts_with(root))
}

impl InstallRow {
    pub(super) fn cells(&self) -> Vec<String> {
        let place = match &self.path {
            Some(path) => format!("{} ({})", path.display(), self.source),
            None => self.source.into(),
        };
        vec![if self.taken { "taken" } else { "also seen" }.into(), place]
    }
}
