//! Stand-in for `librocprofiler-sdk-roctx`, with the three tables of ROCm 7.0.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
pub mod runtime;
pub mod sys;

use core::ffi::{c_char, c_int};

use runtime::Table;
use sys::Depth;

const PUSH: usize = 16;
const POP: usize = 24;

static CORE: Table<7> = Table::new(56, &[(PUSH, push as _), (POP, pop as _)]);
static CONTROL: Table<3> = Table::new(24, &[]);
static NAME: Table<5> = Table::new(40, &[]);
static DEPTH: Depth = Depth::new();

constructor!(create_depth);

extern "C" fn create_depth() {
    DEPTH.create();
}

extern "C" fn push(_name: *const c_char) -> c_int {
    DEPTH.push()
}

extern "C" fn pop() -> c_int {
    DEPTH.pop()
}

fn register() {
    runtime::register(
        c"roctx",
        10000,
        &[CORE.as_ptr(), CONTROL.as_ptr(), NAME.as_ptr()],
    );
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangePushA(name: *const c_char) -> c_int {
    runtime::start(register);
    // SAFETY: the entry is `push`, or a profiler's wrapper of it.
    unsafe { CORE.entry::<extern "C" fn(*const c_char) -> c_int>(PUSH)(name) }
}

#[unsafe(no_mangle)]
extern "C" fn roctxRangePop() -> c_int {
    runtime::start(register);
    // SAFETY: the entry is `pop`, or a profiler's wrapper of it.
    unsafe { CORE.entry::<extern "C" fn() -> c_int>(POP)() }
}
