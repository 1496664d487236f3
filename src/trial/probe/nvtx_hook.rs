//! Leaves a copy of NVTX to the hook that its own library has for it.
//!
//! NVTX prefers the library in its variable to `InitializeInjectionNvtx2_fnptr`. That pointer is
//! hidden, and may be set at any time before the first call. So when a copy of NVTX calls the probe,
//! the probe asks here for the pointer, and calls what it holds in its own place.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use libc::Elf64_Phdr;
use regtest_fwd::{Library, Role};

use crate::arch::nvtx;
use crate::elf::Elf;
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
    let mut search = CallerSearch {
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

struct CallerSearch {
    return_address: usize,
    hook: usize,
}

/// # Safety
/// `info` is the loader's, and `search` points at a [`CallerSearch`].
unsafe extern "C" fn visit(
    info: *mut libc::dl_phdr_info,
    _size: usize,
    search: *mut c_void,
) -> c_int {
    // SAFETY: the caller's contract.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<CallerSearch>()) };
    // SAFETY: the loader gives the headers with their count.
    let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let Some(offset) = (search.return_address as u64).checked_sub(info.dlpi_addr) else {
        return 0;
    };
    if segment_at(headers, offset).is_none() {
        return 0;
    }
    // SAFETY: the loader gives a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes());
    if let Some(pointer) = hook_pointer(Path::new(path), headers, offset) {
        // SAFETY: it is an aligned word of a library that stays loaded while its code is calling us.
        let pointer = unsafe { AtomicUsize::from_ptr((info.dlpi_addr + pointer) as *mut usize) };
        search.hook = pointer.load(Relaxed);
    }
    1
}

fn segment_at(headers: &[Elf64_Phdr], offset: u64) -> Option<&Elf64_Phdr> {
    headers.iter().find(|header| {
        header.p_type == libc::PT_LOAD
            && (header.p_vaddr..header.p_vaddr + header.p_memsz).contains(&offset)
    })
}

/// The code is read from the library's file, since in memory it may have breakpoints.
fn hook_pointer(path: &Path, headers: &[Elf64_Phdr], near: u64) -> Option<u64> {
    let file = Elf::open(path).ok()?;
    let is_writable = |header: &&Elf64_Phdr| header.p_flags & libc::PF_W != 0;
    let constant_from = |offset: usize| {
        let header = segment_at(headers, offset as u64).filter(|header| !is_writable(header))?;
        let start = offset - header.p_vaddr as usize + header.p_offset as usize;
        file.bytes
            .get(start..(header.p_offset + header.p_filesz) as usize)
    };
    let pointer = nvtx::hook_pointer(constant_from, near as usize)? as u64;
    segment_at(headers, pointer)
        .filter(is_writable)
        .map(|_| pointer)
}
