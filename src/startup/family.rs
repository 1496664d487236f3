//! Recognises GPU runtimes, marker libraries, profilers and LLVM.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use regtest_fwd::Role;

use crate::elf::Module;
use crate::environment::{HSA_TOOLS, TOOL_VARIABLES};
use crate::workers::lock;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    /// It must register with rocprofiler-register to be traced.
    Registering,
    Profiler,
    Other,
}

#[derive(Debug, Clone)]
pub struct LibraryFamily {
    pub name: &'static str,
    role: Option<Role>,
    pub class: Class,
    /// Libraries with the same stem are copies of each other. An interposer or a stand-in has none.
    pub stem: Option<&'static str>,
    pub tolerates_copies: bool,
    pub can_register: Option<bool>,
}

/// The libraries that play no role, whose names `fwd` therefore does not have.
const OTHERS: [LibraryFamily; 8] = [
    LibraryFamily::single("librccl", "rccl", Class::Registering),
    LibraryFamily::single("librocprofiler-sdk", "rocprofiler-sdk", Class::Profiler),
    LibraryFamily::single("librocprofiler64", "rocprofiler", Class::Profiler),
    LibraryFamily::single("libroctracer64", "roctracer", Class::Profiler),
    LibraryFamily::copyable("libhiprtc", "hiprtc", Class::Other),
    LibraryFamily::copyable("libamd_comgr", "comgr", Class::Other),
    LibraryFamily::copyable("libLLVM", "llvm", Class::Other),
    LibraryFamily::copyable("libclang-cpp", "clang", Class::Other),
];

impl LibraryFamily {
    /// A library of which a process must have only one copy.
    const fn single(stem: &'static str, name: &'static str, class: Class) -> Self {
        Self {
            name,
            role: None,
            class,
            stem: Some(stem),
            tolerates_copies: false,
            can_register: None,
        }
    }

    const fn copyable(stem: &'static str, name: &'static str, class: Class) -> Self {
        Self {
            tolerates_copies: true,
            ..Self::single(stem, name, class)
        }
    }

    fn of_role(role: Role, stem: Option<&'static str>) -> Self {
        let class = match role {
            Role::Hip | Role::Hsa | Role::Roctx => Class::Registering,
            Role::Cupti => Class::Profiler,
            _ => Class::Other,
        };
        Self {
            name: role.name(),
            role: Some(role),
            class,
            stem,
            tolerates_copies: stem.is_none()
                || [Role::Nvtx, Role::Cudart, Role::Cupti].contains(&role),
            can_register: None,
        }
    }

    /// Each library is read once, however many processes have it.
    pub fn of(module: &'static Module) -> Option<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<&'static Module, Option<LibraryFamily>>>> =
            LazyLock::new(Mutex::default);
        let mut known = lock(&KNOWN);
        known
            .entry(module)
            .or_insert_with(|| Self::find(module))
            .clone()
    }

    fn find(module: &Module) -> Option<Self> {
        let mut family = Self::by_name(module).or_else(|| Self::by_exports(module))?;
        if family.class == Class::Registering {
            family.can_register = Some(module.elf.links_to(Role::Register.first_call()));
        }
        Some(family)
    }

    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.stem.is_some() && self.stem == other.stem
    }

    pub fn is_legacy_roctx(&self) -> bool {
        self.stem == Some(Role::LEGACY_ROCTX_STEM)
    }

    pub fn is_sdk_roctx(&self) -> bool {
        self.role == Some(Role::Roctx) && self.stem.is_some() && !self.is_legacy_roctx()
    }

    fn by_name(module: &Module) -> Option<Self> {
        let names = [module.elf.soname().unwrap_or_default(), module.name()];
        let matches = |stem: &str| names.iter().any(|name| has_stem(name, stem));
        for &role in Role::ALL {
            for file_name in role.file_names() {
                if let Some((stem, _)) = file_name.split_once(".so")
                    && matches(stem)
                {
                    return Some(Self::of_role(role, Some(stem)));
                }
            }
        }
        OTHERS
            .into_iter()
            .find(|family| family.stem.is_some_and(matches))
    }

    fn by_exports(module: &Module) -> Option<Self> {
        if module.is_probe() {
            return None;
        }
        // Any plugin may have a function that is called `OnLoad`.
        let mut entry_points = TOOL_VARIABLES
            .iter()
            .filter(|&&(variable, _)| variable != HSA_TOOLS)
            .map(|&(_, entry)| entry)
            .chain(["rocprofiler_set_api_table", "HSA_AMD_TOOL_PRIORITY"]);
        if entry_points.any(|entry| module.elf.exports(entry)) {
            return Some(Self {
                name: "tool",
                role: None,
                class: Class::Profiler,
                stem: None,
                tolerates_copies: true,
                can_register: None,
            });
        }
        let role = Role::ALL
            .iter()
            .find(|role| module.elf.exports(role.first_call()))?;
        Some(Self::of_role(*role, None))
    }
}

/// A version or a wheel's hash may follow the stem, as in `libLLVM-15.so` or `libamdhip64-0a1b2c3d.so`.
fn has_stem(file_name: &str, stem: &str) -> bool {
    let suffix = file_name
        .split_once(".so")
        .and_then(|(base, _)| base.strip_prefix(stem));
    let is_tag = |tag: &str| {
        tag.starts_with(|c: char| c.is_ascii_digit()) || tag.chars().all(|c| c.is_ascii_hexdigit())
    };
    suffix.is_some_and(|suffix| suffix.is_empty() || suffix.strip_prefix('-').is_some_and(is_tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_and_hashes_keep_the_stem_and_other_libraries_do_not() {
        assert!(
            has_stem("libLLVM-15.so.1", "libLLVM")
                && has_stem("libamdhip64-fe1b2c3d.so", "libamdhip64")
        );
        assert!(
            !has_stem("libcudart.so.12", "libcuda")
                && !has_stem("libhiprtc-builtins.so.6", "libhiprtc")
        );
        assert!(!has_stem(
            "librocprofiler-sdk-roctx.so.1",
            "librocprofiler-sdk"
        ));
    }
}
