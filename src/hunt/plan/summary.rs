//! What the planner has to say at the end of a hunt.

use anyhow::{Result, bail};

use super::Planner;
use super::obligations::Obligation;
use crate::note::Note;
use crate::report::Coverage;
use crate::supervise::{BlindSpot, Choice};

impl Planner {
    /// Fills in all that depends on holds.
    pub fn describe(&self, coverage: &mut Coverage) {
        coverage.complete = self.obligations.is_complete();
        // Only the orders of machine code are walked through.
        coverage.depth = self.covered_depth().filter(|_| !self.has_other_conflicts);
        coverage.unsettled = self.obligations.unsettled();
        (coverage.unsettled).extend(self.postponed.unrecorded(&self.scope));
        coverage.libraries = self.tally.libraries(&self.obligations);
        coverage.holds = Some(
            self.tally
                .holds(self.queue.is_exhausted() && self.running.is_empty()),
        );
    }

    /// The `names` that stand for nothing which loaded, or only for what is `skipped`. None before the
    /// first recording.
    fn unmatched<'n>(
        &self,
        names: &'n [String],
        skipped: &[String],
    ) -> impl Iterator<Item = &'n String> {
        let is_unmatched = move |name: &&String| self.files_meant_by(name, skipped) == 0;
        let known = names.iter().filter(|_| self.shapes[0].size.is_some());
        known.filter(is_unmatched)
    }

    /// How many of the libraries and Python files that loaded go by this name, and are not `skipped`.
    fn files_meant_by(&self, name: &str, skipped: &[String]) -> usize {
        let choice = Choice {
            only: vec![name.into()],
            skipped: skipped.into(),
        };
        let (libraries, scripts) = (self.tally.loaded.iter(), self.tally.scripts.iter());
        libraries
            .filter(|module| choice.includes_library(module))
            .count()
            + scripts.filter(|file| choice.includes_script(file)).count()
    }

    /// What is to be said of `--in` and `--skip`, whatever the hunt has found.
    pub fn notes_on_names(&self) -> Vec<Note> {
        let Choice { only, skipped } = &self.settings.choice;
        let unmatched = self
            .unmatched(only, &[])
            .chain(self.unmatched(skipped, &[]));
        let mut notes =
            Vec::from_iter(unmatched.map(|name| Note::NameMatchesNothing { name: name.clone() }));
        if !only.is_empty() {
            notes.push(Note::SearchNarrowed {
                libraries: only.clone(),
            });
        }
        if !skipped.is_empty() {
            let with_count = |name: &String| match self.files_meant_by(name, &[]) {
                0 | 1 => name.clone(),
                count => format!("the {count} files that go by {name}"),
            };
            notes.push(Note::LibrariesSkipped {
                libraries: skipped.iter().map(with_count).collect(),
            });
        }
        notes
    }

    /// For a hunt that found no fault. It fails if that hunt cannot have searched what it was to.
    pub fn notes(&self) -> Result<Vec<Note>> {
        let Choice { only, skipped } = &self.settings.choice;
        if let Some(entry) = self.unmatched(only, &[]).next() {
            bail!(
                "{entry}, given with --in, never loaded, or is Python with no line at which threads \
                 could meet, so nothing of it was searched; `regtest doctor -- COMMAND` lists what loads"
            );
        }
        if let Some(entry) = self.unmatched(only, skipped).next() {
            bail!("--skip leaves out all of {entry}, which --in asks for");
        }
        let (mut notes, mut programs) = (self.tally.notes(), Vec::new());
        let (mut caches, mut libraries) = (Vec::new(), Vec::new());
        notes.extend(self.tally.older_glibc_note.clone());
        for (obligation, standing) in self.obligations.iter() {
            match obligation {
                Obligation::Sight(BlindSpot::Closed(program)) => programs.push(program.clone()),
                Obligation::Sight(BlindSpot::FilledCache(file)) => caches.push(file.clone()),
                Obligation::Sight(BlindSpot::Interpreter(core)) if core.is_python() => {
                    notes.push(Note::PythonNotFollowed)
                }
                Obligation::Sight(BlindSpot::Interpreter(core)) => {
                    notes.push(Note::InterpreterLeftOut { core: core.name() });
                }
                Obligation::Library(module) if !standing.is_settled() => {
                    libraries.push(module.name())
                }
                Obligation::Lapse(lapse) => notes.push(Note::Unseen(lapse.clone())),
                _ => {}
            }
        }
        notes.extend(
            caches
                .into_iter()
                .min()
                .map(|file| Note::FilledCache { file }),
        );
        libraries.sort();
        notes.extend((!libraries.is_empty()).then_some(Note::LibrariesUnrecorded { libraries }));
        programs.sort();
        if !programs.is_empty() {
            notes.push(Note::ProgramsClosed { programs });
        } else if self.shapes[0].schedule.is_of_command()
            && !self.obligations.has_open()
            && !notes.iter().any(|note| matches!(note, Note::Unseen(_)))
            && !self.tally.has_second_thread
        {
            notes.push(Note::NoSecondThread);
        }
        Ok(notes)
    }
}
