//! The versions that a vendor asks for first.

use std::ffi::CStr;
use std::fs::read_to_string;

use crate::report::Machine;

pub fn machine() -> Machine {
    let first_line = |path: &str| Some(read_to_string(path).ok()?.lines().next()?.to_owned());
    let release = read_to_string("/etc/os-release").unwrap_or_default();
    let system = release
        .lines()
        .find_map(|line| line.strip_prefix("PRETTY_NAME="));
    // SAFETY: it returns a static C string.
    let glibc = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    let amdgpu = || {
        let version = first_line("/sys/module/amdgpu/version");
        let is_loaded = std::path::Path::new("/sys/module/amdgpu").exists();
        is_loaded.then(|| format!("amdgpu {}", version.unwrap_or("of the kernel".into())))
    };
    let driver = first_line("/proc/driver/nvidia/version").or_else(amdgpu);
    Machine(vec![
        ("OS", system.unwrap_or("not known").trim_matches('"').into()),
        (
            "kernel",
            first_line("/proc/sys/kernel/osrelease").unwrap_or_default(),
        ),
        ("glibc", glibc.to_string_lossy().into_owned()),
        ("GPU driver", driver.unwrap_or("none is loaded".into())),
        ("regtest", env!("CARGO_PKG_VERSION").into()),
    ])
}
