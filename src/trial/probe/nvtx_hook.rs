//! Leaves a copy of NVTX to the hook that its own library has for it.
//!
//! NVTX prefers the library in its variable to `InitializeInjectionNvtx2_fnptr`. That pointer is
//! hidden, and may be set at any time before the first call. So when a copy of NVTX calls the probe,
//! the probe asks here for the pointer, and calls what it holds in its own place.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use regtest_fwd::{Library, Role};

use crate::arch::nvtx::{self, Segment};
use crate::journal::Journal;

static JOURNAL: OnceLock<&'static Journal> = OnceLock::new();

pub fn give_way_to_own_hooks(probe: &Library, journal: &'static Journal) -> Result<()> {
    type Finder = extern "C" fn(usize) -> usize;
    JOURNAL.get_or_init(|| journal);
    if journal.may_fork.load(Relaxed) {
        nvtx::prepare();
    }
    let set_finder = probe.function("regtest_probe_set_nvtx_hook_finder")?;
    // SAFETY: the probe declares it so.
    unsafe { set_finder.cast::<extern "C" fn(Finder)>()(own_hook) };
    Ok(())
}

/// The hook that the copy of NVTX at `return_address` would have called without the probe, or 0.
extern "C" fn own_hook(return_address: usize) -> usize {
    let mut search = Search {
        return_address,
        hook: 0,
    };
    // SAFETY: `visit` takes this data. NVTX has just used the loader, so its lock is no new wait.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    if search.hook != 0
        && let Some(journal) = JOURNAL.get()
    {
        journal.cede_hook(Role::Nvtx);
    }
    search.hook
}

struct Search {
    return_address: usize,
    hook: usize,
}

/// # Safety
/// `info` is the loader's, and `search` points at a [`Search`].
unsafe extern "C" fn visit(
    info: *mut libc::dl_phdr_info,
    _size: usize,
    search: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<Search>()) };
    // SAFETY: the loader gives the headers with their count.
    let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let segments = headers
        .iter()
        .filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_R != 0)
        .map(|header| {
            let start = (info.dlpi_addr + header.p_vaddr) as usize;
            Segment {
                addresses: start..start + header.p_memsz as usize,
                is_writable: header.p_flags & libc::PF_W != 0,
            }
        });
    if !segments
        .clone()
        .any(|segment| segment.addresses.contains(&search.return_address))
    {
        return 0;
    }
    // SAFETY: the segments are mapped and readable, and stay so while the library's code is calling us.
    search.hook = unsafe { nvtx::static_hook(segments, search.return_address) }.unwrap_or(0);
    1
}
