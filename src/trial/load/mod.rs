//! Opens a scenario's libraries and binds its steps, through `fwd`.

mod describe;
mod reload;
mod source;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use regtest_fwd::{Function, Library, Role, Runtime};

use super::probe::{Probe, offers};
use super::profiler::Profiler;
use super::{set_variable, tools};
use crate::cores::Cores;
use crate::embedded::PLUGIN;
use crate::environment::HSA_NO_REGISTER;
use crate::journal::{Journal, Manifest};
use crate::scenario::stacks::FAT_BINARY_CALL;
use crate::scenario::{During, Range, Scenario, Step};
use source::{CallSource, StandIns};

pub struct Bound {
    pub function: Function,
    /// The mock ROCTx's pop wants the range's name.
    pub takes_thread_name: bool,
}

pub struct Loaded {
    pub manifest: Manifest,
    /// One for each step; `None` where its library is absent.
    pub steps: Vec<Option<Bound>>,
    /// One for each check.
    pub checks: Vec<Function>,
    /// The library for `during = "constructor"`, ready to be opened.
    pub plugin: Option<PathBuf>,
    /// As the libraries left them, and before a supervisor confines the process that forks the trials.
    pub cores: Cores,
    /// One for each of the scenario's libraries.
    sources: Vec<CallSource>,
    stand_ins: StandIns,
    probe: Option<Probe>,
}

impl Loaded {
    pub fn open(scenario: &Scenario, journal: &'static Journal) -> Result<Self> {
        tools::check_preloads_loaded()?;
        // Before the probe adds itself to the variables.
        let named_tools = tools::watch(scenario);
        let preloaded = roles_in_process();
        let mut loaded = Self {
            manifest: Manifest::default(),
            steps: Vec::new(),
            checks: Vec::new(),
            plugin: None,
            cores: Cores::default(),
            sources: Vec::new(),
            stand_ins: StandIns::materialise(scenario)?,
            probe: None,
        };
        if scenario.during == Some(During::Constructor) {
            loaded.plugin = Some(PLUGIN.path_to_load(Profiler::may_be_sdk())?);
        }
        // The probe comes first, because a constructor may make a runtime's first call.
        if scenario.probe {
            loaded.probe = Some(Probe::install(scenario, journal)?);
        }
        loaded.open_libraries(scenario, journal)?;
        if let Some(probe) = &loaded.probe {
            probe.take_remaining_variables()?;
            if loaded.can_reach_register() {
                offers::watch(journal);
            }
        }
        loaded.cores = Cores::allowed();
        loaded.manifest = loaded.describe(scenario)?;
        loaded.manifest.tools = named_tools;

        let profiler = loaded.find_profiler()?;
        loaded.configure_hsa_stand_in(&profiler)?;
        let mut probe = loaded.probe.take();
        let called = loaded.called_runtimes(scenario);
        loaded.manifest.sights = Probe::sights(probe.as_mut(), &called, &profiler, &preloaded);
        loaded.probe = probe;
        journal.manifest.post(&loaded.manifest)?;
        Ok(loaded)
    }

    pub fn runtime(&self, role: Role) -> Option<&Runtime> {
        self.runtimes().find(|runtime| runtime.role() == role)
    }

    /// The probe lets go of the journal at a fork, so a forked trial must hand it over again.
    pub fn attach_probe(&self, journal: &'static Journal) {
        if let Some(probe) = &self.probe {
            probe.attach(journal);
        }
    }

    /// Records the probe's tool variables that a library took over during the call test.
    pub fn note_lost_variables(&self, journal: &Journal) {
        if let Some(probe) = &self.probe {
            probe.note_lost_variables(journal);
            offers::note_other_takers(&self.manifest, journal);
        }
    }

    fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.sources.iter().filter_map(CallSource::runtime)
    }

    fn called_runtimes(&self, scenario: &Scenario) -> Vec<&Runtime> {
        let roles: Vec<Role> = scenario
            .steps()
            .filter_map(|step| scenario.role_of(step))
            .collect();
        self.runtimes()
            .filter(|runtime| roles.contains(&runtime.role()))
            // These two hand nothing to a profiler; the driver does that for both.
            .filter(|runtime| ![Role::Cudart, Role::Cupti].contains(&runtime.role()))
            .collect()
    }

    /// The registration function that the runtimes use, whoever loaded it.
    fn register(&self) -> Option<Function> {
        self.runtimes()
            .find_map(|runtime| runtime.function(Role::Register.first_call()).ok())
    }

    fn can_reach_register(&self) -> bool {
        let register = Role::Register.first_call();
        let mut sources = self.sources.iter();
        Library::process().function(register).is_ok()
            || sources.any(|source| matches!(source.function(register), Ok(Some(_))))
    }

    fn find_profiler(&self) -> Result<Profiler> {
        let real_register = match self.stand_ins.path(Role::Register) {
            Some(_) => None,
            None => self.register(),
        };
        Profiler::find(real_register.as_ref(), self.probe.as_ref().map(Probe::path))
    }

    fn configure_hsa_stand_in(&self, profiler: &Profiler) -> Result<()> {
        let (Some(hsa), Some(_)) = (self.runtime(Role::Hsa), self.stand_ins.path(Role::Hsa)) else {
            return Ok(());
        };
        if *profiler == Profiler::Sdk {
            // The SDK would ask the stand-in for the machine's GPUs, and abort.
            set_variable(HSA_NO_REGISTER, Some("1"));
        }
        let read_settings = hsa.function("regtest_read_settings")?;
        // SAFETY: the stand-in declares it without arguments.
        unsafe { read_settings.call(&Default::default()) };
        Ok(())
    }

    fn open_libraries(&mut self, scenario: &Scenario, journal: &Journal) -> Result<()> {
        for library in &scenario.libraries {
            self.sources
                .push(CallSource::open(scenario, library, &self.stand_ins)?);
            journal.beat();
        }
        for step in scenario.steps() {
            let source = self.source_of(scenario, step);
            let takes_thread_name = source.is_mock() && step.range == Some(Range::Pop);
            let function = match source.function(&step.call) {
                // Mocks lack it, and the rest of their calls are still worth running.
                Err(_) if step.call == FAT_BINARY_CALL && source.runtime().is_some() => None,
                found => found?,
            };
            let bound = function.map(|function| Bound {
                function,
                takes_thread_name,
            });
            self.steps.push(bound);
        }
        for check in &scenario.checks {
            let function = self.source_of(scenario, check).function(&check.call)?;
            let absent = || {
                format!(
                    "{} cannot be checked: {} is not installed",
                    check.call, check.library
                )
            };
            self.checks.push(function.with_context(absent)?);
        }
        if self.steps.iter().all(Option::is_none) {
            let reasons =
                itertools::join(self.sources.iter().filter_map(CallSource::absence), "\n");
            bail!(
                "no library of the {} stack is installed; \
                 name one with --lib ROLE=PATH, or try --stack builtin\n{reasons}",
                scenario.name
            );
        }
        Ok(())
    }

    fn source_of(&self, scenario: &Scenario, step: &Step) -> &CallSource {
        let index = scenario
            .libraries
            .iter()
            .position(|library| library.name == step.library);
        &self.sources[index.expect("a valid scenario names its libraries")]
    }
}

fn roles_in_process() -> Vec<Role> {
    let process = Library::process();
    let is_present = |role: &Role| {
        role.first_call_names()
            .any(|name| process.function(name).is_ok())
    };
    Role::ALL.iter().copied().filter(is_present).collect()
}
