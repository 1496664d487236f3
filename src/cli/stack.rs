//! Chooses a stack and its roles, from the options and from what is installed.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;
use regtest_fwd::{Role, Search};

use super::TargetOptions;
use super::target::locate_here;
use crate::devices::Devices;
use crate::elf::Elf;
use crate::scenario::{Library, Scenario, stacks};

pub const ROCM_ROLES: [Role; 3] = [Role::Hip, Role::Hsa, Role::Roctx];
const CUDA_ROLES: [Role; 2] = [Role::Cuda, Role::Nvtx];
/// Called only if `--only` or `--lib` names them.
const FURTHER_CUDA_ROLES: [Role; 2] = [Role::Cudart, Role::Cupti];

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum StackChoice {
    /// Whichever of ROCm and CUDA is installed and has its device, ROCm first; else the built-in stack
    Auto,
    Rocm,
    Cuda,
    /// Stand-ins for HIP, HSA, ROCTx and rocprofiler-register
    Builtin,
}

impl TargetOptions {
    pub(super) fn stack_scenario(&self) -> Result<Scenario> {
        let mut named = Vec::new();
        let mut paths = Vec::new();
        for (name, path) in &self.lib {
            let role = parse_role(name)?;
            ensure!(!named.contains(&role), "--lib names two files for {role}");
            named.push(role);
            paths.push(locate_here(path)?);
        }
        let only: Vec<Role> = self
            .only
            .iter()
            .map(|name| parse_role(name))
            .try_collect()?;
        let stack = match (self.stack, self.fault) {
            (Some(StackChoice::Rocm | StackChoice::Cuda), Some(_)) => {
                bail!("--fault is a fault of the built-in stack, and needs --stack builtin")
            }
            (_, Some(_)) => Some(StackChoice::Builtin),
            _ if self.detects_stack() => Some(self.detect(&named, &only)),
            (stack, None) => stack,
        };

        let mut roles = roles_of(stack, &named);
        if stack == Some(StackChoice::Cuda) {
            let is_named = |role: &Role| named.contains(role) || only.contains(role);
            roles.extend(FURTHER_CUDA_ROLES.into_iter().filter(is_named));
        }
        if let Some(stranger) = named.iter().chain(&only).find(|role| !roles.contains(role)) {
            let roles = roles.iter().format(", ");
            bail!("{stranger} is not among the roles in use, which are {roles}");
        }
        if !only.is_empty() {
            roles.retain(|role| only.contains(role) || *role == Role::Register);
        }
        ensure!(
            roles.iter().any(|&role| role != Role::Register),
            "the register library alone has no first call to test; add --stack builtin"
        );

        let mut libraries = Vec::new();
        for role in roles {
            let position = named.iter().position(|&known| known == role);
            let path = position.map(|position| paths[position].clone());
            let builtin = path.is_none() && stack == Some(StackChoice::Builtin);
            libraries.push(Library {
                optional: path.is_none() && !builtin && only.is_empty(),
                builtin,
                path,
                ..stacks::library(role)
            });
        }
        Ok(stacks::scenario(name_of(stack, &named), libraries))
    }

    /// Chooses for `auto` without loading anything, so a stack that is there but broken is chosen too.
    fn detect(&self, named: &[Role], only: &[Role]) -> StackChoice {
        let variable = |name: &str| match self.env.iter().rfind(|(key, _)| key == name) {
            Some((_, value)) => Some(value.into()),
            None => std::env::var_os(name),
        };
        let preloads: Vec<Elf> = self
            .preloads()
            .iter()
            .filter_map(|path| Elf::open(Path::new(path)).ok())
            .collect();
        let present = |role: &Role| {
            let preloaded = preloads
                .iter()
                .any(|elf| role.first_call_names().any(|name| elf.exports(name)));
            preloaded || Search::with_environment(*role, variable).finds_something()
        };
        match (named.first(), only.first()) {
            (Some(role), _) | (None, Some(role)) if !role.is_rocm() => StackChoice::Cuda,
            (Some(&role), _) if role != Role::Register => StackChoice::Rocm,
            (None, None) if Devices::of_this_machine().prefers_cuda() && present(&Role::Cuda) => {
                StackChoice::Cuda
            }
            _ if ROCM_ROLES.iter().any(present) => StackChoice::Rocm,
            (None, None) if CUDA_ROLES.iter().any(present) => StackChoice::Cuda,
            _ => StackChoice::Builtin,
        }
    }
}

fn parse_role(name: &str) -> Result<Role> {
    name.trim().parse().map_err(|error: String| anyhow!(error))
}

/// Without a stack, the roles are just those that `--lib` has `named`.
fn roles_of(stack: Option<StackChoice>, named: &[Role]) -> Vec<Role> {
    let mut roles = match stack {
        None => return named.to_vec(),
        Some(StackChoice::Cuda) => return CUDA_ROLES.to_vec(),
        Some(StackChoice::Auto | StackChoice::Rocm | StackChoice::Builtin) => ROCM_ROLES.to_vec(),
    };
    if stack == Some(StackChoice::Builtin) || named.contains(&Role::Register) {
        roles.insert(0, Role::Register);
    }
    roles
}

fn name_of(stack: Option<StackChoice>, named: &[Role]) -> &'static str {
    match stack {
        Some(StackChoice::Builtin) => "builtin",
        Some(StackChoice::Cuda) => "cuda",
        Some(StackChoice::Auto | StackChoice::Rocm) => "rocm",
        None if named.iter().all(|role| role.is_rocm()) => "rocm",
        None if named.iter().any(|role| role.is_rocm()) => "custom",
        None => "cuda",
    }
}
