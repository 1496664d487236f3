//! Stand-in for `libhsa-runtime64`, with the table layout of ROCm 6.2.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
pub mod runtime;
pub mod sys;

use core::ffi::c_int;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use runtime::Table;
use sys::Mutex;

const INIT: usize = 16;
const SHUT_DOWN: usize = 24;

/// HSA's tables start with a major version and their size in bytes.
const fn header(major: usize, bytes: usize) -> usize {
    major | bytes << 32
}

static CORE: Table<127> = Table::new(
    header(2, 1016),
    &[(INIT, init as _), (SHUT_DOWN, shut_down as _)],
);
static ROOT: Table<8> = Table::new(header(3, 64), &[(16, CORE.as_ptr().cast())]);

static BOOTSTRAP: Mutex = Mutex::new();
static USERS: AtomicU32 = AtomicU32::new(0);
static REGISTERS: AtomicBool = AtomicBool::new(true);

/// Read before the call test, in which the real register library's `setenv` could upset a `getenv`.
#[unsafe(no_mangle)]
extern "C" fn regtest_read_settings() {
    // SAFETY: the name is a C string, and so is a value that is not null.
    let disabled = unsafe { sys::getenv(c"HSA_TOOLS_DISABLE_REGISTER".as_ptr()).as_ref() };
    REGISTERS.store(disabled.is_none_or(|&first| first as u8 != b'1'), Relaxed);
}

/// As in the real library, registration happens inside the call, so a profiler never sees that one.
extern "C" fn init() -> c_int {
    BOOTSTRAP.with(|| {
        if USERS.fetch_add(1, Relaxed) == 0 && REGISTERS.load(Relaxed) {
            runtime::register(c"hsa", 11400, &[ROOT.as_ptr()]);
        }
    });
    0
}

extern "C" fn shut_down() -> c_int {
    const NOT_INITIALIZED: c_int = 0x100B;
    BOOTSTRAP.with(|| {
        USERS
            .try_update(Relaxed, Relaxed, |users| users.checked_sub(1))
            .map_or(NOT_INITIALIZED, |_| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hsa_init() -> c_int {
    // SAFETY: the entry is `init`, or a profiler's wrapper of it.
    unsafe { CORE.entry::<extern "C" fn() -> c_int>(INIT)() }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_shut_down() -> c_int {
    // SAFETY: the entry is `shut_down`, or a profiler's wrapper of it.
    unsafe { CORE.entry::<extern "C" fn() -> c_int>(SHUT_DOWN)() }
}
