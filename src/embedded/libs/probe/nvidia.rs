//! The probe as the injection library of NVTX and of the CUDA driver.

use core::ffi::{c_char, c_int, c_uint};
use core::ptr::null;
use core::sync::atomic::{AtomicUsize, Ordering::Release};

use crate::abi::{Api, Op};
use crate::sys::Depth;

/// NVTX leaves it to the tool to count depths.
pub static DEPTH: Depth = Depth::new();

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: c_int = 1;
const RANGE_PUSH_A: usize = 9;
const RANGE_POP: usize = 11;

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_int, *mut *const *const AtomicUsize, *mut c_uint) -> c_int,
}

extern "C" fn push(_name: *const c_char) -> c_int {
    crate::count(Op::NvtxPush);
    DEPTH.push()
}

extern "C" fn pop() -> c_int {
    crate::count(Op::NvtxPop);
    DEPTH.pop()
}

/// Non-zero is success.
///
/// # Safety
/// `export_table` is NVTX's.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    let (mut slots, mut count) = (null(), 0);
    // SAFETY: NVTX returns null or its callbacks, whose function fills in `count` slot addresses.
    unsafe {
        let Some(callbacks) = export_table(CALLBACKS_TABLE).as_ref() else {
            return 0;
        };
        if (callbacks.module_table)(CORE_MODULE, &mut slots, &mut count) == 0
            || count as usize <= RANGE_POP
        {
            return 0;
        }
        // Each library compiled with NVTX has slots of its own, which is what tells them apart.
        crate::registration(Api::Nvtx, slots as usize, 0, || {
            (**slots.add(RANGE_POP)).store(pop as *const () as usize, Release);
            (**slots.add(RANGE_PUSH_A)).store(push as *const () as usize, Release);
        });
    }
    1
}

#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    crate::registration(Api::Cuda, 0, 0, || {});
    1
}
