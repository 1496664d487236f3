//! Which libraries are recorded, and from when.
//!
//! A program has far more code than could be recorded, and little of it runs on two threads.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use fnv::FnvHashMap;

use super::site::Site;
use super::trace::Trace;
use crate::elf::{Mapped, Module, Purpose};
use crate::scenario::{Hold, Layer};
use crate::supervise::calls::KnownWords;
use crate::workers::lock;

/// A library with more code than this has a start-up that is too long to record for nothing.
const LARGE: u64 = 2 << 20;
const ENVIRONMENT_WRITERS: [&str; 3] = ["setenv", "putenv", "unsetenv"];

/// A large library, and how many threads its process has started when it is first of interest. No hold
/// can reorder what came before.
pub type LargeLibrary = (&'static Module, usize);

/// The libraries that the user has named, as paths or names.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    /// If there are none, regtest chooses.
    pub only: Vec<String>,
    pub skipped: Vec<String>,
}

#[derive(Clone)]
pub struct Scope {
    pub choice: Choice,
    pub libraries: Libraries,
    /// Whether it is noted who enters the large libraries that are not recorded.
    pub watches_others: bool,
    /// Whether what a thread does to its own stack and thread-local variables is recorded too.
    pub has_own_data: bool,
    /// If set, only the user's own code and the libraries with these build ids are recorded.
    pub only_near: Option<Vec<String>>,
    /// Whether the Python code of installed packages is recorded, and not only the user's.
    pub has_packages: bool,
    /// `None` until a first recording of the files has been made. Without them no name can be trusted.
    pub known_words: Option<Arc<KnownWords>>,
    /// If processes share memory, the libraries that are recorded for that beside the user's own code.
    pub sharers: Option<Vec<&'static Module>>,
}

/// What regtest chooses.
#[derive(Clone)]
pub enum Libraries {
    /// All but the C runtime, unless that is among these files, which the scenario calls into.
    OfCallTest(Vec<String>),
    /// The small ones, and these large ones, which are known to run beside other threads.
    OfProgram(Vec<LargeLibrary>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Attention {
    Recorded,
    /// A later recording has it, if it runs beside another thread in this one.
    Watched,
    Ignored,
}

impl Choice {
    fn includes(&self, is_meant: impl Fn(&String) -> bool) -> bool {
        !self.skipped.iter().any(&is_meant)
            && (self.only.is_empty() || self.only.iter().any(is_meant))
    }

    pub fn includes_library(&self, module: &Module) -> bool {
        self.includes(|name| module.is_meant_by(name))
    }

    pub fn includes_script(&self, file: &str) -> bool {
        self.includes(|name| is_script_meant_by(file, name))
    }

    /// Whether the calls on files count that a process with these libraries makes.
    pub fn includes_process(&self, libraries: &[Mapped]) -> bool {
        let mut modules = libraries.iter().map(|library| library.module);
        let is_among =
            |names: &[String], module: &Module| names.iter().any(|name| module.is_meant_by(name));
        !modules
            .clone()
            .any(|module| module.is_program() && is_among(&self.skipped, module))
            && (self.only.is_empty() || modules.any(|module| is_among(&self.only, module)))
    }
}

/// A Python file goes by its path, its name, a link to it, or the name of a package or folder that it is in.
fn is_script_meant_by(file: &str, name: &str) -> bool {
    let (file, name) = (Path::new(file), Path::new(name.trim_start_matches("./")));
    let real_paths = || file.canonicalize().ok().zip(name.canonicalize().ok());
    file.ancestors().any(|path| path.ends_with(name))
        || name.extension().is_some() && real_paths().is_some_and(|(file, target)| file == target)
}

impl Scope {
    pub fn new(choice: Choice, libraries: Libraries) -> Self {
        Self {
            choice,
            libraries,
            watches_others: true,
            has_own_data: false,
            only_near: None,
            has_packages: false,
            known_words: None,
            sharers: None,
        }
    }

    pub(super) fn is_of_command(&self) -> bool {
        matches!(self.libraries, Libraries::OfProgram(_))
    }

    /// In a recording of what processes share.
    pub fn attention_for_sharing(&self, module: &'static Module) -> Attention {
        let may_share = module.is_users_own()
            || self
                .sharers
                .iter()
                .flatten()
                .any(|&sharer| sharer == module);
        let is_runtime = is_language_runtime(module);
        match may_share && !is_runtime && self.choice.includes_library(module) {
            true => Attention::Recorded,
            false => Attention::Ignored,
        }
    }

    /// `births` is how many threads the library's process has started.
    pub fn attention(&self, module: &Module, births: usize) -> Attention {
        let is_among = |names: &[String]| names.iter().any(|name| module.is_meant_by(name));
        let is_runtime = is_language_runtime(module);
        let is_recorded = match &self.libraries {
            _ if is_among(&self.choice.skipped) => false,
            _ if !self.choice.only.is_empty() => is_among(&self.choice.only),
            Libraries::OfCallTest(called) => {
                called.contains(&module.label) || !module.is_infrastructure()
            }
            Libraries::OfProgram(_) if is_runtime || always_matters(module) => !is_runtime,
            _ if self.has_large(module, births) => true,
            _ if self.watches_others => return Attention::Watched,
            Libraries::OfProgram(_) => false,
        };
        let is_near = |builds: &Vec<String>| {
            module.is_users_own() || builds.iter().any(|build| build == module.build_id())
        };
        if is_recorded && self.only_near.as_ref().is_none_or(is_near) {
            Attention::Recorded
        } else {
            Attention::Ignored
        }
    }

    /// Whether a large library is recorded once its process has started this many threads.
    pub fn has_large(&self, module: &Module, births: usize) -> bool {
        let Libraries::OfProgram(large) = &self.libraries else {
            return false;
        };
        (large.iter()).any(|&(known, start)| known == module && start <= births)
    }

    /// Whether a large library is not recorded, however many threads there are.
    pub fn lacks_large(&self, module: &Module) -> bool {
        !self.has_large(module, usize::MAX)
    }

    /// Whether it gets no attention, however many threads there are.
    pub fn ignores(&self, module: &Module) -> bool {
        self.attention(module, usize::MAX) == Attention::Ignored
    }

    /// Takes in what a recording has found, and the large libraries that are `wanted`. Says whether
    /// the next one of its layer will see more.
    pub fn widen(&mut self, trace: &Trace, wanted: &[LargeLibrary]) -> bool {
        match trace.layer {
            Layer::Native => {
                let has_more_data =
                    trace.has_lending && !std::mem::replace(&mut self.has_own_data, true);
                self.add_libraries(wanted) || has_more_data
            }
            Layer::Python => {
                trace.has_unfollowed_packages && !std::mem::replace(&mut self.has_packages, true)
            }
            Layer::Processes => {
                let is_first = self.known_words.is_none();
                self.known_words = self.known_words.take().or(trace.words.clone());
                let has_new_sharers = self.sharers.is_none() && trace.sharers.is_some();
                self.sharers = self.sharers.take().or(trace.sharers.clone());
                has_new_sharers || is_first && trace.visits().next().is_some()
            }
        }
    }

    /// Says whether any is new, or is to be recorded sooner than it was.
    pub fn add_libraries(&mut self, wanted: &[LargeLibrary]) -> bool {
        let mut has_more_code = false;
        for &(module, start) in wanted {
            if !self.has_large(module, start)
                && let Libraries::OfProgram(large) = &mut self.libraries
            {
                large.retain(|&(known, _)| known != module);
                large.push((module, start));
                has_more_code = true;
            }
        }
        has_more_code
    }

    /// For a recording from which no further one is planned.
    pub fn unwatched(&self) -> Self {
        Self {
            watches_others: false,
            ..self.clone()
        }
    }

    /// Without the large libraries that none of these holds is in or waits for.
    pub fn around(&self, holds: &[Hold]) -> Self {
        let mut narrow = self.clone();
        let mut sites = Site::around(holds);
        narrow.has_packages &= holds.is_empty() || sites.any(|site| !site.is_users_own());
        match &mut narrow.libraries {
            // An earlier recording of the same run has found them.
            Libraries::OfProgram(large) if holds.is_empty() => {
                narrow.watches_others &= large.is_empty();
            }
            Libraries::OfProgram(large) => {
                let builds = builds_of(holds);
                large.retain(|(module, _)| builds.iter().any(|build| build == module.build_id()));
            }
            Libraries::OfCallTest(_) => {}
        }
        narrow
    }

    /// Without the small ones too, unless they are the user's own.
    pub fn near(&self, holds: &[Hold]) -> Self {
        Self {
            only_near: Some(builds_of(holds)),
            ..self.around(holds)
        }
    }
}

fn builds_of(holds: &[Hold]) -> Vec<String> {
    let places = holds.iter().flat_map(Hold::sides);
    places.map(|place| place.build_id).collect()
}

fn is_language_runtime(module: &Module) -> bool {
    matches!(
        module.purpose(),
        Purpose::Interpreter | Purpose::Infrastructure
    )
}

/// These are recorded from the first run on, since races are likeliest there and cost little to see.
fn always_matters(module: &Module) -> bool {
    module.code_size() <= LARGE && !module.is_part_of_mpi()
        || module.is_program()
        || module.purpose() == Purpose::GpuStack
}

/// Such a library meets other threads even if only the main one enters it.
pub fn changes_environment(module: &'static Module) -> bool {
    static KNOWN: LazyLock<Mutex<FnvHashMap<&Module, bool>>> = LazyLock::new(Mutex::default);
    let look = || {
        !module.is_part_of_mpi()
            && ENVIRONMENT_WRITERS
                .iter()
                .any(|name| module.elf.links_to(name))
    };
    *lock(&KNOWN).entry(module).or_insert_with(look)
}
