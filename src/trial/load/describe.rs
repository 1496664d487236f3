//! Writes down which file supplied each library and each step.

use anyhow::Result;
use regtest_fwd::Role;

use super::Loaded;
use super::source::CallSource;
use crate::journal::{BoundStep, LoadedLibrary, Manifest};
use crate::note::TrialNote;
use crate::scenario::{Library, Returns, Scenario};

impl Loaded {
    pub(super) fn describe(&self, scenario: &Scenario) -> Result<Manifest> {
        let mut manifest = Manifest::default();
        for (step, bound) in scenario.steps().zip(&self.steps) {
            manifest.steps.push(bound.as_ref().map(|bound| BoundStep {
                symbol: bound.function.symbol().to_owned(),
                file: self.stand_ins.label(bound.function.file()),
                void: step.returns == Returns::Void || self.source_of(scenario, step).is_mock(),
            }));
        }

        let mut mocks = Vec::new();
        for (library, source) in scenario.libraries.iter().zip(&self.sources) {
            let first_step = steps_of(library, scenario, &manifest).next();
            let path = match (source, first_step) {
                (CallSource::Absent(_), _) => {
                    Err("not installed (-v lists the names tried)".to_owned())
                }
                (_, Some(step)) => Ok(step.file.clone()),
                (CallSource::Plain(library), None) => Ok(self.stand_ins.label(library.path())),
                (CallSource::Role(runtime), None) => {
                    let first_call = runtime.function(runtime.role().first_call())?;
                    Ok(self.stand_ins.label(first_call.file()))
                }
            };
            manifest.libraries.push(LoadedLibrary {
                name: library.name.clone(),
                role: library.role,
                path,
                stand_in: library.builtin || source.is_mock(),
            });
            if source.is_mock() {
                mocks.push(library.name.clone());
            }
        }
        if self.runtime(Role::Register).is_none()
            && let Some(register) = self.register()
        {
            manifest.libraries.push(LoadedLibrary {
                name: Role::Register.to_string(),
                role: Some(Role::Register),
                path: Ok(self.stand_ins.label(register.file())),
                stand_in: false,
            });
        }

        let mut notes = Vec::new();
        if !mocks.is_empty() {
            notes.push(TrialNote::Mocks { libraries: mocks });
        }
        for (library, loaded) in scenario.libraries.iter().zip(&manifest.libraries) {
            for step in steps_of(library, scenario, &manifest) {
                if loaded.path.as_ref() != Ok(&step.file) {
                    notes.push(TrialNote::SymbolFromElsewhere {
                        symbol: step.symbol.clone(),
                        file: step.file.clone(),
                    });
                }
            }
        }
        Ok(Manifest { notes, ..manifest })
    }
}

fn steps_of<'a>(
    library: &Library,
    scenario: &Scenario,
    manifest: &'a Manifest,
) -> impl Iterator<Item = &'a BoundStep> {
    scenario
        .steps()
        .zip(&manifest.steps)
        .filter(|(step, _)| step.library == library.name)
        .filter_map(|(_, bound)| bound.as_ref())
}
