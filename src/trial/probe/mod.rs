//! Seats the probe wherever neither the user's profiler nor a library's own hook is sitting.

mod nvtx_hook;
pub mod offers;
mod sights;

use std::path::{Path, PathBuf};

use anyhow::Result;
use regtest_fwd::{Function, Library, OpenMode, Role};

use super::profiler::Profiler;
use super::set_variable;
use crate::elf::{Elf, file_name};
use crate::embedded::PROBE;
use crate::embedded::abi::Counts;
use crate::environment::{CUDA_INJECTION, NVTX_INJECTION, REGISTER_LIBRARY, variable};
use crate::journal::Journal;
use crate::scenario::Scenario;

/// A variable that names the one library to which some runtimes report.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Seat {
    Register,
    Nvtx,
    Cuda,
}

impl Seat {
    const ALL: [Seat; 3] = [Seat::Register, Seat::Nvtx, Seat::Cuda];

    fn of(role: Role) -> Self {
        match role {
            Role::Nvtx => Seat::Nvtx,
            Role::Cuda | Role::Cudart | Role::Cupti => Seat::Cuda,
            _ => Seat::Register,
        }
    }

    fn variable(self) -> &'static str {
        match self {
            Seat::Register => REGISTER_LIBRARY,
            Seat::Nvtx => NVTX_INJECTION,
            Seat::Cuda => CUDA_INJECTION,
        }
    }
}

/// A library that may name a hook of its own in a seat's variable, if it finds that unset.
struct Claim {
    seat: Seat,
    library: String,
}

pub struct Probe {
    path: PathBuf,
    attach: Function,
    roctx_callback: Function,
    claims: Vec<Claim>,
    /// The seats that the probe had when the libraries were loaded.
    seats: Vec<Seat>,
}

impl Probe {
    /// Loads the probe, and takes the free seats of the scenario's roles.
    pub fn install(scenario: &Scenario, journal: &'static Journal) -> Result<Self> {
        let path = PROBE.path_to_load(Profiler::may_be_sdk())?;
        // SAFETY: the probe is ours.
        let library = unsafe { Library::open(&path, OpenMode::default()) }?;
        let probe = Self {
            attach: library.function("regtest_probe_attach")?,
            roctx_callback: library.function("regtest_probe_roctx_callback")?,
            path,
            claims: claims(scenario),
            seats: Vec::new(),
        };
        probe.attach(journal);
        nvtx_hook::give_way_to_own_hooks(&library, journal)?;
        for role in scenario.libraries.iter().filter_map(|library| library.role) {
            probe.take_if_free(Seat::of(role))?;
        }
        Ok(probe)
    }

    /// Takes the other seats, now that the libraries' constructors have had the first choice.
    pub fn take_remaining_seats(&self) -> Result<()> {
        for seat in Seat::ALL {
            self.take_if_free(seat)?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn attach(&self, journal: &'static Journal) {
        // SAFETY: the probe declares it so, and the journal is never unmapped.
        unsafe { self.attach.cast::<unsafe extern "C" fn(*const Counts)>()(&journal.counts) }
    }

    /// A runtime that started after a library had put itself in the probe's seat reported to that.
    pub fn note_lost_seats(&self, journal: &Journal) {
        for &role in Role::ALL {
            let seat = Seat::of(role);
            if self.seats.contains(&seat) && !self.sits_in(seat) {
                journal.cede_hook(role);
            }
        }
    }

    fn sits_in(&self, seat: Seat) -> bool {
        variable(seat.variable()).is_some_and(|value| Path::new(&value) == self.path)
    }

    fn claimant(&self, seat: Seat) -> Option<&str> {
        let claim = self.claims.iter().find(|claim| claim.seat == seat)?;
        Some(&claim.library)
    }

    fn take_if_free(&self, seat: Seat) -> Result<()> {
        if variable(seat.variable()).is_some() || self.claimant(seat).is_some() {
            return Ok(());
        }
        let is_free = match seat {
            Seat::Register => Profiler::find(None, Some(&self.path))? == Profiler::Nobody,
            // A CUDA tool may claim NVTX when it starts, so it keeps both variables.
            Seat::Nvtx => {
                let has_cuda_tool = variable(CUDA_INJECTION).is_some() && !self.sits_in(Seat::Cuda);
                !has_cuda_tool && !process_injects_nvtx()
            }
            Seat::Cuda => true,
        };
        if is_free {
            set_variable(seat.variable(), self.path.to_str());
        }
        Ok(())
    }
}

fn process_injects_nvtx() -> bool {
    let process = Library::process();
    [
        "InitializeInjectionNvtx2_fnptr",
        "InitializeInjectionNvtx2Preinject",
    ]
    .iter()
    .any(|name| process.function(name).is_ok())
}

/// A runtime only reads its variable. Any other library that knows the name and can set variables may set it.
fn claims(scenario: &Scenario) -> Vec<Claim> {
    let mut claims = Vec::new();
    for library in &scenario.libraries {
        if library.role.is_none()
            && let Some(path) = &library.path
            && let Ok(elf) = Elf::open(Path::new(path))
            && (elf.links_to("setenv") || elf.links_to("putenv"))
        {
            for seat in Seat::ALL {
                if elf.mentions(seat.variable()) {
                    claims.push(Claim {
                        seat,
                        library: file_name(path),
                    });
                }
            }
        }
    }
    claims
}
