//! What the stand-in runtimes share: a dispatch table, and the lazy start that registers it.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute_copy;
use core::ptr::{null, null_mut, without_provenance_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use crate::abi::fault;
use crate::sys::Mutex;

unsafe extern "C" {
    fn rocprofiler_register_library_api_table(
        name: *const c_char,
        import: *const c_void,
        version: u32,
        tables: *const *const c_void,
        count: u64,
        id: *mut u64,
    ) -> c_int;
}

static FAULT: AtomicU32 = AtomicU32::new(0);
static GUARD: Mutex = Mutex::new();
static READY: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn regtest_configure(fault: u32) {
    FAULT.store(fault, Relaxed);
}

/// A dispatch table, which a profiler edits in place.
#[repr(transparent)]
pub struct Table<const WORDS: usize>([AtomicPtr<()>; WORDS]);

impl<const WORDS: usize> Table<WORDS> {
    /// A table that starts with the word `header`, and has `entries` at the given byte offsets.
    pub const fn new(header: usize, entries: &[(usize, *const ())]) -> Self {
        let mut words = [const { AtomicPtr::new(null_mut()) }; WORDS];
        words[0] = AtomicPtr::new(without_provenance_mut(header));
        let mut index = 0;
        while index < entries.len() {
            words[entries[index].0 / 8] = AtomicPtr::new(entries[index].1.cast_mut());
            index += 1;
        }
        Self(words)
    }

    pub const fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// The entry at `offset` is a function of type `F`.
    pub unsafe fn entry<F>(&self, offset: usize) -> F {
        // SAFETY: the caller's contract.
        unsafe { transmute_copy(&self.0[offset / 8].load(Acquire)) }
    }
}

/// Registers `tables`. Like the real runtimes, it ignores a refusal and never tries again.
pub fn register(name: &'static CStr, version: u32, tables: &[*const c_void]) {
    let mut id = 0;
    // SAFETY: the name and the tables are static, and the import function may be null.
    unsafe {
        rocprofiler_register_library_api_table(
            name.as_ptr(),
            null(),
            version,
            tables.as_ptr(),
            tables.len() as u64,
            &mut id,
        )
    };
}

/// Runs `set_up` on the first call while other callers wait, unless a fault says otherwise.
#[inline(always)]
pub fn start(set_up: impl FnOnce()) {
    if READY.load(Acquire) {
        return;
    }
    let fault = FAULT.load(Relaxed);
    if fault == fault::DOUBLE_REGISTRATION {
        // Nothing keeps a second thread out.
        set_up();
        return READY.store(true, Release);
    }
    GUARD.with(|| {
        if READY.load(Relaxed) {
            return;
        }
        if fault == fault::EARLY_PUBLISH {
            // Other threads now call through a table that the profiler has not wrapped yet.
            READY.store(true, Release);
        }
        set_up();
        READY.store(true, Release);
    });
}
