//! Launchers that have a daemon run the program, which is then no child of ours.

use std::path::Path;

use super::{History, ProcessHistory};
use crate::elf::{Elf, Module, Purpose, file_name};
use crate::lapses::Lapse;

const LAUNCHERS: [&str; 15] = [
    "srun", "sbatch", "flux", "qsub", "qrsh", "pbsdsh", "bsub", "blaunch", "jsrun", "aprun", "ssh",
    "rsh", "docker", "nerdctl", "kubectl",
];

impl History {
    /// The lapse, if a command with these words, run in `folder`, may have left its program to a daemon.
    pub fn hand_off(&self, words: &[String], folder: &Path) -> Option<Lapse> {
        let programs = self.processes.iter().map(ProcessHistory::name);
        let mut names = programs.chain(words.first().map(file_name));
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
        let never_ran = |word: &&str| self.is_program_that_never_ran(word, folder);
        let mut arguments = words.iter().skip(1).map(String::as_str);
        if self.processes.iter().any(|process| process.has_threads) {
            return arguments
                .find(never_ran)
                .map(|word| Lapse::NeverRan(word.into()));
        }
        // With nothing of its own to search, weaker signs will do.
        let client = self.processes.iter().find(|process| process.has_connected);
        let named = arguments.flat_map(str::split_whitespace).find(never_ran);
        (named.map(|word| Lapse::NeverRan(word.into())))
            .or_else(|| Some(Lapse::HandedOff(client?.name())))
    }

    fn is_program_that_never_ran(&self, word: &str, folder: &Path) -> bool {
        // Without a slash, a word such as `test` or `install` need not mean the program of that name.
        let Some(path) = folder
            .join(word)
            .canonicalize()
            .ok()
            .filter(|_| word.contains('/'))
        else {
            return false;
        };
        let mut names = (self.modules().map(Module::name))
            .chain(self.processes.iter().map(ProcessHistory::name));
        Elf::open(&path).is_ok_and(|elf| elf.is_runnable())
            && !names.any(|name| name == file_name(&path))
    }
}
