//! Launchers that have a daemon run the program, which is then no child of ours.

use std::path::Path;

use super::History;
use crate::elf::{Elf, Purpose, file_name};
use crate::lapses::Lapse;

const LAUNCHERS: [&str; 12] = [
    "srun", "sbatch", "flux", "qsub", "bsub", "jsrun", "aprun", "ssh", "rsh", "docker", "nerdctl",
    "kubectl",
];

impl History {
    /// Of a command with these words, which ran in `folder`.
    pub fn hand_off(&self, words: &[String], folder: &Path) -> Option<Lapse> {
        let mut names = self.processes.iter().map(|process| process.name());
        if let Some(launcher) = names.find(|name| LAUNCHERS.contains(&name.as_str())) {
            return Some(Lapse::HandedOff(launcher));
        }
        // A command that uses a GPU runtime itself is no mere launcher.
        if self
            .modules()
            .any(|module| module.purpose() == Purpose::GpuStack)
        {
            return None;
        }
        // Without a slash, a word such as `test` or `install` need not mean the program of that name.
        let mut paths = words.iter().skip(1).filter(|word| word.contains('/'));
        let never_ran = paths.find(|word| {
            let Ok(path) = folder.join(word).canonicalize() else {
                return false;
            };
            Elf::open(&path).is_ok_and(|elf| elf.is_runnable())
                && self
                    .modules()
                    .all(|module| module.name() != file_name(&path))
                && self
                    .processes
                    .iter()
                    .all(|process| process.name() != file_name(&path))
        });
        never_ran.cloned().map(Lapse::NeverRan)
    }
}
