//! Paths in a file are relative to it where they can be, so that a project can commit the file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::{Scenario, locate};

/// Stands for the file's folder in a variable or a word of the command, where a bare relative
/// path would mean something else.
const FOLDER: &str = "${REGTEST_FILE_DIR}";

impl Scenario {
    fn files(&mut self) -> impl Iterator<Item = &mut String> {
        let libraries = self
            .libraries
            .iter_mut()
            .filter_map(|library| library.path.as_mut());
        libraries.chain(&mut self.preload).chain(&mut self.tool)
    }

    fn words(&mut self) -> impl Iterator<Item = &mut String> {
        self.env.values_mut().chain(&mut self.command)
    }

    /// Makes the paths of a file in `folder` independent of the current folder.
    pub(super) fn resolve_paths(&mut self, folder: &Path) -> Result<()> {
        for file in self.files() {
            *file = locate(file, folder)?;
        }
        if let Some(directory) = &mut self.directory {
            *directory = locate(&format!("{directory}/"), folder)?;
        }
        for word in self.words() {
            *word = word.replace(FOLDER, &folder.to_string_lossy());
        }
        Ok(())
    }

    /// The copy for a file in `folder`, which exists. What is outside the project stays absolute.
    pub(super) fn with_relative_paths(&self, folder: &Path) -> Result<Self> {
        let (folder, here) = (folder.canonicalize()?, std::env::current_dir()?);
        let mut copy = self.clone();
        let project = here
            .ancestors()
            .find(|ancestor| folder.starts_with(ancestor));
        let Some(project) = project.filter(|project| project.parent().is_some()) else {
            return Ok(copy);
        };
        let relative = |path: &str| relative(Path::new(path), project, &folder);
        for file in copy.files() {
            *file = relative(file).unwrap_or_else(|| file.clone());
        }
        if let Some(directory) = &mut copy.directory {
            *directory = relative(directory).unwrap_or_else(|| directory.clone());
        }
        for word in copy.words() {
            let mut entries = word.split(':').map(|entry| match relative(entry) {
                Some(path) => format!("{FOLDER}/{path}"),
                None => entry.to_owned(),
            });
            *word = entries.join(":");
        }
        Ok(copy)
    }
}

/// The way from `folder` to `path`, if both are inside `project`.
fn relative(path: &Path, project: &Path, folder: &Path) -> Option<String> {
    path.strip_prefix(project).ok()?;
    let (steps_up, rest) = (folder.ancestors().enumerate())
        .find_map(|(steps, ancestor)| Some((steps, path.strip_prefix(ancestor).ok()?)))?;
    // It starts with a dot, since a bare name would be left to the loader if the file were missing.
    let start: PathBuf = match steps_up {
        0 => ".".into(),
        steps => std::iter::repeat_n("..", steps).collect(),
    };
    Some(start.join(rest).to_str()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_inside_the_project_become_relative() {
        let from = |path: &str| {
            relative(
                Path::new(path),
                Path::new("/p"),
                Path::new("/p/tests/races"),
            )
        };
        assert_eq!(from("/p/build/a.so").unwrap(), "../../build/a.so");
        assert_eq!(from("/p/tests/races/a.so").unwrap(), "./a.so");
        assert_eq!((from("/usr/lib/a.so"), from("a.so")), (None, None));
    }
}
