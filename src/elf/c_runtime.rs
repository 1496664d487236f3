//! The C runtime in its several forms: glibc in one file or in many, musl, and linked into a program.

use object::elf::{DF_1_PIE, DT_FLAGS_1, PT_DYNAMIC, PT_INTERP};

use super::{Elf, Mapped, Module};
use crate::arch;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum CRuntime {
    Glibc,
    /// Before glibc 2.34, these have some of its functions, or their own versions of them.
    PartOfGlibc,
    GlibcLoader,
    /// One file is both its library and its loader.
    Musl,
    /// The compiler's or a sanitizer's.
    Support,
}

impl CRuntime {
    /// A bundle may have given the file another name than its own, and a user's library may have one of these.
    pub(super) fn of(file: &str, elf: &Elf) -> Option<Self> {
        const FIRST_GLIBC: &str = "GLIBC_2.2.5";
        match Self::named(file).or_else(|| Self::named(&elf.soname()?))? {
            Self::Support => Some(Self::Support),
            _ if elf.exports("_dl_debug_addr") => Some(Self::Musl),
            part => elf.defines_version(FIRST_GLIBC).then_some(part),
        }
    }

    /// By what comes before `.so` or a version.
    fn named(file: &str) -> Option<Self> {
        let stem = file.split_once(".so")?.0;
        Some(
            match stem.split_once("-2.").map_or(stem, |(name, _version)| name) {
                "libc" => Self::Glibc,
                "libpthread" | "libdl" | "librt" => Self::PartOfGlibc,
                "ld" | "ld-linux-x86-64" => Self::GlibcLoader,
                "ld-musl-x86_64" | "libc.musl-x86_64" => Self::Musl,
                "libgcc_s" | "libasan" | "liblsan" | "libtsan" | "libubsan" => Self::Support,
                _ => return None,
            },
        )
    }
}

impl Elf {
    pub fn is_runnable(&self) -> bool {
        self.segment(PT_INTERP).is_some() || self.segment(PT_DYNAMIC).is_none() || self.is_pie()
    }

    /// Whether it is a program that can be loaded at any address, with or without a loader.
    fn is_pie(&self) -> bool {
        self.dynamic_value(DT_FLAGS_1)
            .is_some_and(|flags| flags & DF_1_PIE.0 != 0)
    }
}

impl Module {
    pub fn is_libc(&self) -> bool {
        matches!(self.runtime, Some(CRuntime::Glibc | CRuntime::Musl))
    }

    pub fn is_loader(&self) -> bool {
        matches!(self.runtime, Some(CRuntime::GlibcLoader | CRuntime::Musl))
    }

    pub fn is_musl(&self) -> bool {
        self.runtime == Some(CRuntime::Musl)
    }

    /// Whether it is libc, its loader, or a part that older systems have apart.
    pub fn is_c_library(&self) -> bool {
        self.runtime
            .is_some_and(|runtime| runtime != CRuntime::Support)
    }

    /// Whether it is a program that has no loader, and so its own C library if any.
    pub fn is_static(&self) -> bool {
        self.is_program() && self.elf.segment(PT_INTERP).is_none()
    }

    /// Whether it is a glibc that never frees a list of variables which another thread may be reading.
    pub fn keeps_old_environments(&self) -> bool {
        self.is_libc() && self.elf.defines_version("GLIBC_2.41")
    }
}

impl Mapped {
    /// The address of a function of the C library, if this has one of its definitions.
    pub fn c_function(&self, name: &str) -> Option<u64> {
        if self.module.is_static() {
            return Some(self.bias + self.module.elf.function_named(name)?);
        }
        self.module.is_c_library().then(|| self.export(name))?
    }

    /// Where a thread ends its process, after the exit handlers. Its first argument is the status.
    pub fn exits(&self) -> Vec<u64> {
        let module = self.module;
        if !module.is_static() {
            return Vec::from_iter(self.c_function("_Exit"));
        }
        // It may have no symbols.
        let candidates = module
            .code_segments()
            .flat_map(|(start, code)| arch::exit_calls(code, start));
        let is_instruction = |&offset: &u64| {
            module
                .body_around(offset)
                .is_some_and(|body| body.contains(offset))
        };
        candidates
            .filter(is_instruction)
            .map(|offset| self.bias + offset)
            .collect()
    }

    /// If this is the loader: the empty function that it calls whenever libraries come or go.
    pub fn loader_hook(&self) -> Option<u64> {
        self.c_function("_dl_debug_state")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_only_begins_like_the_c_runtimes_is_another_librarys() {
        assert_eq!(CRuntime::named("libc.so.6"), Some(CRuntime::Glibc));
        assert_eq!(
            CRuntime::named("libpthread-2.28.so"),
            Some(CRuntime::PartOfGlibc)
        );
        assert_eq!(CRuntime::named("ld-musl-x86_64.so.1"), Some(CRuntime::Musl));
        for name in [
            "libpthreadpool.so",
            "libc-client.so.2007",
            "ld-tools.so",
            "librt-audio.so",
        ] {
            assert_eq!(CRuntime::named(name), None);
        }
    }
}
