//! Checks that an install which a variable names has the libraries that will be searched for.
//! Otherwise the machine's own would be tested in its place.

use anyhow::{Result, ensure};
use regtest_fwd::{Role, Search};

use super::TargetOptions;
use super::stack::{ROCM_ROLES, StackChoice};
use crate::note::{Note, TrialNote};
use crate::scenario::{Scenario, Subject};

impl TargetOptions {
    pub fn check_installs(&self, scenario: &Scenario) -> Result<Vec<Note>> {
        let variable = |name: &str| scenario.variable(name).filter(|value| !value.is_empty());
        let is_installed =
            |role: Role| Search::with_environment(role, variable).named_install_has_it();
        let is_searched_for = |role: Role| {
            let mut libraries = scenario.libraries.iter();
            libraries.any(|library| {
                library.role == Some(role) && library.path.is_none() && !library.builtin
            })
        };
        let mut notes = Vec::new();

        let wants_rocm = ROCM_ROLES.into_iter().any(is_searched_for);
        let counts = |role: &Role| !wants_rocm || is_searched_for(*role);
        let mut roots = ["ROCM_PATH", "ROCM_HOME"].into_iter();
        if let Some((name, root)) = roots.find_map(|name| Some((name, variable(name)?)))
            && !ROCM_ROLES.into_iter().filter(counts).any(is_installed)
        {
            let root = root.display().to_string();
            ensure!(
                !wants_rocm || self.stack != Some(StackChoice::Rocm),
                "{name} is {root}, which has no HIP, HSA or ROCTx library for this call test in lib, \
                 lib64 or a multiarch folder; correct it, or unset it to test the machine's own ROCm"
            );
            // `auto` may have gone on to another stack for this very reason.
            if wants_rocm || (self.detects_stack() && scenario.subject() == Subject::CallTest) {
                let variable = name.into();
                notes.push(TrialNote::EmptyRocmPath { variable, root }.into());
            }
        }

        // The driver is never part of a toolkit, and a toolkit need not have NVTX as a library.
        let parts = [Role::Nvtx, Role::Cudart, Role::Cupti].into_iter();
        for role in parts.filter(|&role| is_searched_for(role) && !is_installed(role)) {
            for name in ["CUDA_PATH", "CUDA_HOME"] {
                if let Some(root) = variable(name) {
                    let root = root.display().to_string();
                    notes.push(
                        TrialNote::ToolkitWithout {
                            role: role.name().to_uppercase(),
                            variable: name.into(),
                            root,
                        }
                        .into(),
                    );
                }
            }
        }
        Ok(notes)
    }
}
