//! Stand-in for `libamdhip64`, with the table layout of HIP 6.2.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
pub mod runtime;
pub mod sys;

use core::ffi::{c_int, c_uint, c_void};
use core::ptr::null;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use runtime::Table;
use sys::Mutex;

const BYTES: usize = 3624;
const INIT: usize = 1624;

static TABLE: Table<{ BYTES / 8 }> = Table::new(BYTES, &[(INIT, init as _)]);

extern "C" fn init(flags: c_uint) -> c_int {
    const INVALID_VALUE: c_int = 1;
    if flags == 0 { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn hipInit(flags: c_uint) -> c_int {
    runtime::start(|| runtime::register(c"hip", 60200, &[TABLE.as_ptr()]));
    // SAFETY: the entry is `init`, or a profiler's wrapper of it.
    unsafe { TABLE.entry::<extern "C" fn(c_uint) -> c_int>(INIT)(flags) }
}

/// Like the real one, it has a table and a guard of its own.
#[unsafe(no_mangle)]
extern "C" fn __hipRegisterFatBinary(_wrapper: *const c_void) -> *const c_void {
    static COMPILER_TABLE: Table<10> = Table::new(80, &[]);
    static GUARD: Mutex = Mutex::new();
    static HAS_REGISTERED: AtomicBool = AtomicBool::new(false);
    GUARD.with(|| {
        if !HAS_REGISTERED.swap(true, Relaxed) {
            runtime::register(c"hip_compiler", 60200, &[COMPILER_TABLE.as_ptr()]);
        }
    });
    null()
}
