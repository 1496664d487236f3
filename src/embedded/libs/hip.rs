//! Stand-in for `libamdhip64`, with the table layout of HIP 6.2.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
pub mod runtime;
pub mod sys;

use core::ffi::{c_int, c_uint};

use runtime::Table;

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
