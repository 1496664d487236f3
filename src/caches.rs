//! The caches in which GPU stacks keep what they have compiled.

/// The variable that moves each, and a part of the paths that it has by default.
const CACHES: [(&str, &str); 10] = [
    ("TRITON_CACHE_DIR", "/.triton/cache/"),
    ("TORCHINDUCTOR_CACHE_DIR", "/torchinductor_"),
    ("TORCH_EXTENSIONS_DIR", "/torch_extensions/"),
    ("CUPY_CACHE_DIR", "/.cupy/kernel_cache/"),
    ("CUDA_CACHE_PATH", "/.nv/ComputeCache/"),
    ("MIOPEN_CUSTOM_CACHE_DIR", "/.cache/miopen/"),
    ("MIOPEN_USER_DB_PATH", "/.config/miopen/"),
    ("AMD_COMGR_CACHE_DIR", "/.cache/comgr/"),
    ("POCL_CACHE_DIR", "/pocl/kcache/"),
    ("NUMBA_CACHE_DIR", ".nbi"),
];

pub fn variables() -> impl Iterator<Item = &'static str> {
    CACHES.into_iter().map(|(variable, _)| variable)
}

/// Whether a file is in one of them, at its usual place or where regtest's own variables put it.
pub fn contain(path: &str) -> bool {
    CACHES.into_iter().any(|(variable, usual)| {
        let moved = std::env::var_os(variable).filter(|folder| !folder.is_empty());
        path.contains(usual)
            || moved.is_some_and(|folder| std::path::Path::new(path).starts_with(folder))
    })
}
