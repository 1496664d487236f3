//! Recognises GPU runtimes, marker libraries, profilers and LLVM.

use regtest_fwd::Role;

use crate::elf::Module;
use crate::embedded::PROBE;
use crate::environment::TOOL_VARIABLES;

pub const LEGACY_ROCTX: &str = "libroctx64";
pub const SDK_ROCTX: &str = "librocprofiler-sdk-roctx";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    /// It must register with rocprofiler-register to be traced.
    Registering,
    Profiler,
    Other,
}

#[derive(Debug, Clone)]
pub struct Family {
    pub name: &'static str,
    pub class: Class,
    /// Libraries with the same stem are copies of each other. An interposer or a stand-in has none.
    pub stem: Option<&'static str>,
    pub tolerates_copies: bool,
    pub can_register: Option<bool>,
}

/// Stem, name, class, and whether it is made to live beside another copy.
const KNOWN: &[(&str, &str, Class, bool)] = &[
    ("libamdhip64", "hip", Class::Registering, false),
    ("libhsa-runtime64", "hsa", Class::Registering, false),
    (SDK_ROCTX, "roctx", Class::Registering, false),
    (LEGACY_ROCTX, "roctx", Class::Registering, false),
    ("librccl", "rccl", Class::Registering, false),
    ("librocprofiler-register", "register", Class::Other, false),
    (
        "librocprofiler-sdk",
        "rocprofiler-sdk",
        Class::Profiler,
        false,
    ),
    ("librocprofiler64", "rocprofiler", Class::Profiler, false),
    ("libroctracer64", "roctracer", Class::Profiler, false),
    ("libcuda", "cuda", Class::Other, false),
    ("libcudart", "cudart", Class::Other, true),
    ("libcupti", "cupti", Class::Profiler, true),
    ("libnvToolsExt", "nvtx", Class::Other, true),
    ("libnvtx3interop", "nvtx", Class::Other, true),
    ("libhiprtc", "hiprtc", Class::Other, true),
    ("libamd_comgr", "comgr", Class::Other, true),
    ("libLLVM", "llvm", Class::Other, true),
    ("libclang-cpp", "clang", Class::Other, true),
];

impl Family {
    pub fn of(module: &Module) -> Option<Self> {
        let names = [module.elf.soname().unwrap_or_default(), module.name()];
        let by_name = KNOWN
            .iter()
            .find(|(stem, ..)| names.iter().any(|name| has_stem(name, stem)));
        let (stem, name, class, tolerates_copies) = match by_name {
            Some(&(stem, name, class, tolerates_copies)) => {
                (Some(stem), name, class, tolerates_copies)
            }
            None => Self::by_exports(module).map(|(name, class)| (None, name, class, true))?,
        };
        let can_register =
            (class == Class::Registering).then(|| module.elf.links_to(Role::Register.first_call()));
        Some(Self {
            name,
            class,
            stem,
            tolerates_copies,
            can_register,
        })
    }

    fn by_exports(module: &Module) -> Option<(&'static str, Class)> {
        if module.label == PROBE.label() {
            return None;
        }
        let mut entry_points = TOOL_VARIABLES
            .iter()
            .map(|&(_, entry)| entry)
            .chain(["rocprofiler_set_api_table", "HSA_AMD_TOOL_PRIORITY"]);
        if entry_points.any(|entry| module.elf.exports(entry)) {
            return Some(("tool", Class::Profiler));
        }
        let role = Role::ALL
            .iter()
            .find(|role| module.elf.exports(role.first_call()))?;
        Some((
            role.name(),
            if role.is_rocm() && *role != Role::Register {
                Class::Registering
            } else {
                Class::Other
            },
        ))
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
