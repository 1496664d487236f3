//! Opens a scenario's libraries and binds its steps, through `fwd`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use regtest_fwd::{Error, Function, Library, OpenMode, Role, Runtime, Scope};

use super::probe::{HSA_NO_REGISTER, Probe, set_variable};
use super::tools::{self, Profiler};
use crate::cores::Cores;
use crate::embedded::{Embedded, PLUGIN};
use crate::environment::variable;
use crate::journal::{BoundStep, Journal, LoadedLibrary, Manifest, Record};
use crate::note::TrialNote;
use crate::scenario::{self, During, Range, Returns, Scenario};

enum Source {
    Role(Runtime),
    Plain(Library),
    /// An optional library that is not installed, and the names that were tried.
    Absent(Error),
}

impl Source {
    fn function(&self, symbol: &str) -> Result<Option<Function>, Error> {
        match self {
            Source::Role(runtime) => runtime.function(symbol).map(Some),
            Source::Plain(library) => library.function(symbol).map(Some),
            Source::Absent(_) => Ok(None),
        }
    }

    fn is_mock(&self) -> bool {
        matches!(self, Source::Role(runtime) if runtime.is_mock())
    }
}

pub struct Bound {
    pub function: Function,
    /// The mock ROCTx's pop wants the range's name.
    pub takes_thread_name: bool,
}

pub struct Loaded {
    pub manifest: Manifest,
    /// One for each step; `None` where its library is absent.
    pub steps: Vec<Option<Bound>>,
    /// The library for `during = "constructor"`, ready to be opened.
    pub plugin: Option<PathBuf>,
    /// As the libraries left them, and before a supervisor confines the process that forks the trials.
    pub cores: Cores,
    /// The user's tools, each with the variable that names it.
    pub inherited_tools: Vec<(&'static str, String)>,
    sources: Vec<Source>,
    stand_ins: HashMap<Role, PathBuf>,
    probe: Option<Probe>,
}

impl Loaded {
    pub fn open(scenario: &Scenario, journal: &'static Journal) -> Result<Self> {
        tools::check_preloads_loaded()?;
        let process = Library::process();
        let in_process = |role: &Role| {
            role.first_call_names()
                .any(|name| process.function(name).is_ok())
        };
        let preloaded: Vec<Role> = Role::ALL.iter().copied().filter(in_process).collect();

        let mut stand_ins = HashMap::new();
        for role in scenario
            .libraries
            .iter()
            .filter(|library| library.builtin)
            .filter_map(|library| library.role)
        {
            stand_ins.insert(
                role,
                Embedded::stand_in(role)
                    .context("no such stand-in")?
                    .materialise()?,
            );
        }
        let mut loaded = Self {
            manifest: Manifest::default(),
            steps: Vec::new(),
            plugin: (scenario.during == Some(During::Constructor))
                .then(|| PLUGIN.materialise())
                .transpose()?,
            cores: Cores::default(),
            inherited_tools: tools::named_tools(),
            sources: Vec::new(),
            stand_ins,
            // The probe comes first, because a constructor may make a runtime's first call.
            probe: scenario
                .probe
                .then(|| Probe::install(journal))
                .transpose()?,
        };
        loaded.open_libraries(scenario, journal)?;
        loaded.cores = Cores::allowed();
        loaded.manifest = loaded.describe(scenario, &preloaded)?;

        let real_register = loaded
            .register()
            .filter(|_| !loaded.stand_ins.contains_key(&Role::Register));
        let profiler = Profiler::find(
            real_register.as_ref(),
            loaded.probe.as_ref().map(Probe::path),
        )?;
        if let Some(hsa) = loaded
            .runtime(Role::Hsa)
            .filter(|_| loaded.stand_ins.contains_key(&Role::Hsa))
        {
            if profiler == Profiler::Sdk {
                // The SDK would ask the stand-in for the machine's GPUs, and abort.
                set_variable(HSA_NO_REGISTER, Some("1"));
            }
            // SAFETY: the stand-in declares it without arguments.
            unsafe {
                hsa.function("regtest_read_settings")?
                    .call(&Default::default())
            };
        }
        let is_raced = |role: Role| {
            scenario
                .steps()
                .any(|step| scenario.role_of(step) == Some(role))
        };
        let raced: Vec<&Runtime> = loaded
            .runtimes()
            .filter(|runtime| is_raced(runtime.role()))
            .collect();
        loaded.manifest.sights =
            Probe::sights(loaded.probe.as_ref(), &raced, &profiler, &preloaded);
        journal.manifest.post(&loaded.manifest)?;
        Ok(loaded)
    }

    pub fn runtime(&self, role: Role) -> Option<&Runtime> {
        self.runtimes().find(|runtime| runtime.role() == role)
    }

    fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.sources.iter().filter_map(|source| {
            if let Source::Role(runtime) = source {
                Some(runtime)
            } else {
                None
            }
        })
    }

    /// The registration function that the runtimes use, whoever loaded it.
    fn register(&self) -> Option<Function> {
        self.runtimes()
            .find_map(|runtime| runtime.function(Role::Register.first_call()).ok())
    }

    /// The probe lets go of the journal at a fork, so a forked trial must hand it over again.
    pub fn attach_probe(&self, journal: &'static Journal) {
        if let Some(probe) = &self.probe {
            probe.attach(journal);
        }
    }

    fn open_libraries(&mut self, scenario: &Scenario, journal: &Journal) -> Result<()> {
        for library in &scenario.libraries {
            self.sources.push(self.open_library(scenario, library)?);
            journal.beat();
        }
        for step in scenario.steps() {
            let source = self.source_of(scenario, step);
            let takes_thread_name = source.is_mock() && step.range == Some(Range::Pop);
            let bound = source.function(&step.call)?.map(|function| Bound {
                function,
                takes_thread_name,
            });
            self.steps.push(bound);
        }
        if self.steps.iter().all(Option::is_none) {
            let reasons = self.sources.iter().filter_map(|source| {
                if let Source::Absent(why) = source {
                    Some(why)
                } else {
                    None
                }
            });
            let reasons = itertools::join(reasons, "\n");
            bail!(
                "no library of the {} stack is installed; name one with --lib ROLE=PATH, or try --stack builtin\n{reasons}",
                scenario.name
            );
        }
        Ok(())
    }

    fn source_of(&self, scenario: &Scenario, step: &scenario::Step) -> &Source {
        let index = scenario
            .libraries
            .iter()
            .position(|library| library.name == step.library);
        &self.sources[index.expect("a valid scenario names its libraries")]
    }

    fn open_library(&self, scenario: &Scenario, library: &scenario::Library) -> Result<Source> {
        let inherited = variable(OpenMode::TEST_VARIABLE).filter(|_| !library.builtin);
        let mut mode = library
            .open
            .or(inherited.as_deref().map(OpenMode::from_test_variable))
            .unwrap_or_default();
        let stand_in = library.role.and_then(|role| self.stand_ins.get(&role));
        let path = stand_in
            .map(PathBuf::as_path)
            .or(library.path.as_deref().map(Path::new));
        let Some(role) = library.role else {
            // SAFETY: running the libraries that the user named is the job.
            return Ok(Source::Plain(unsafe {
                Library::open(path.context("a library has no path")?, mode)
            }?));
        };
        if role == Role::Register {
            // The stand-ins bind to whichever register library is in the global scope.
            mode.scope = Scope::Global;
        }
        // SAFETY: as above.
        let runtime = match unsafe { Runtime::resolve(role, path, mode) } {
            Err(absent @ Error::NotFound { .. }) if library.optional => {
                return Ok(Source::Absent(absent));
            }
            result => result?,
        };
        if role == Role::Register {
            runtime.function(role.first_call())?;
        }
        if library.builtin {
            let configure = runtime.function("regtest_configure")?;
            // SAFETY: every stand-in declares it so.
            unsafe {
                configure.cast::<extern "C" fn(u32)>()(
                    scenario.fault.map_or(0, |fault| fault as u32),
                )
            };
        }
        Ok(Source::Role(runtime))
    }

    fn label(&self, file: &Path) -> String {
        let stand_in = self
            .stand_ins
            .iter()
            .find(|(_, path)| *path == file)
            .and_then(|(&role, _)| Embedded::stand_in(role));
        stand_in.map_or_else(|| file.display().to_string(), Embedded::label)
    }

    fn describe(&self, scenario: &Scenario, preloaded: &[Role]) -> Result<Manifest> {
        let mut manifest = Manifest::default();
        for (step, bound) in scenario.steps().zip(&self.steps) {
            manifest.steps.push(bound.as_ref().map(|bound| BoundStep {
                symbol: bound.function.symbol().to_owned(),
                file: self.label(bound.function.file()),
                void: step.returns == Returns::Void || self.source_of(scenario, step).is_mock(),
            }));
        }
        for (library, source) in scenario.libraries.iter().zip(&self.sources) {
            let first_step = scenario
                .steps()
                .zip(&manifest.steps)
                .find(|(step, _)| step.library == library.name);
            let path = match (source, first_step) {
                (Source::Absent(_), _) => {
                    Err("not installed (-v lists the names tried)".to_owned())
                }
                (_, Some((_, Some(step)))) => Ok(step.file.clone()),
                (Source::Plain(library), _) => Ok(self.label(library.path())),
                (Source::Role(runtime), _) => {
                    Ok(self.label(runtime.function(runtime.role().first_call())?.file()))
                }
            };
            let preloaded = library.path.is_none()
                && library.role.is_some_and(|role| preloaded.contains(&role));
            manifest.libraries.push(LoadedLibrary {
                name: library.name.clone(),
                path,
                stand_in: library.builtin || source.is_mock(),
                preloaded,
            });
        }
        let mocks = scenario
            .libraries
            .iter()
            .zip(&self.sources)
            .filter(|(_, source)| source.is_mock());
        let libraries: Vec<String> = mocks.map(|(library, _)| library.name.clone()).collect();
        if !libraries.is_empty() {
            manifest.notes.push(TrialNote::Mocks { libraries });
        }
        if let Some(register) = self
            .register()
            .filter(|_| self.runtime(Role::Register).is_none())
        {
            let path = Ok(self.label(register.file()));
            manifest.libraries.push(LoadedLibrary {
                name: Role::Register.to_string(),
                path,
                stand_in: false,
                preloaded: false,
            });
        }
        for (step, bound) in scenario.steps().zip(manifest.steps.iter()) {
            let library = manifest
                .libraries
                .iter()
                .find(|library| library.name == step.library);
            if let Some(bound) = bound.as_ref().filter(|bound| {
                library.is_some_and(|library| library.path.as_ref() != Ok(&bound.file))
            }) {
                manifest.notes.push(TrialNote::SymbolFromElsewhere {
                    symbol: bound.symbol.clone(),
                    file: bound.file.clone(),
                });
            }
        }
        Ok(manifest)
    }

    /// Shuts the runtimes down, closes every library, notes which of them stayed, and opens them again.
    pub fn reopen(
        &mut self,
        scenario: &Scenario,
        record: &Record,
        journal: &Journal,
    ) -> Result<()> {
        if let Some(shut_down) = self
            .runtime(Role::Hsa)
            .and_then(|hsa| hsa.function("hsa_shut_down").ok())
        {
            let mut users = 0;
            for record in record.finished_calls().filter(|record| record.result == 0) {
                match self.steps[record.call.step]
                    .as_ref()
                    .map(|bound| bound.function.symbol())
                {
                    Some("hsa_init") => users += 1,
                    Some("hsa_shut_down") => users -= 1,
                    _ => {}
                }
            }
            for _ in 0..users {
                // SAFETY: it takes no arguments, and undoes one `hsa_init` that succeeded.
                unsafe { shut_down.call(&Default::default()) };
            }
        }
        self.steps.clear();
        for source in self.sources.drain(..).rev() {
            // SAFETY: the functions were dropped above, and the race is over.
            unsafe {
                match source {
                    Source::Role(runtime) => runtime.close(),
                    Source::Plain(library) => library.close(),
                    Source::Absent(_) => {}
                }
            }
        }
        for (index, (library, loaded)) in scenario
            .libraries
            .iter()
            .zip(&self.manifest.libraries)
            .enumerate()
        {
            let stand_in = library
                .role
                .and_then(|role| self.stand_ins.get(&role))
                .map(PathBuf::as_path);
            if stand_in
                .or(loaded.path.as_deref().ok().map(Path::new))
                .is_some_and(Library::is_loaded)
            {
                journal.stayed_loaded.fetch_or(1 << index, Relaxed);
            }
        }
        self.open_libraries(scenario, journal)
    }
}
