//! The probe as the injection library of NVTX and of the CUDA driver.

use core::ffi::{c_char, c_int, c_uint};
use core::mem::transmute;
use core::ptr::null;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, Release};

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

type ExportTable = unsafe extern "C" fn(u32) -> *const Callbacks;
type Injection = unsafe extern "C" fn(ExportTable) -> c_int;
/// From an address in a copy of NVTX to the hook that its own library has for it.
type HookFinder = extern "C" fn(usize) -> Option<Injection>;

/// A [`HookFinder`], or 0 in a process that only inherited the probe through the environment.
static HOOK_FINDER: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
extern "C" fn regtest_probe_set_nvtx_hook_finder(finder: HookFinder) {
    HOOK_FINDER.store(finder as usize, Relaxed);
}

/// Passes the return address on to [`inject`].
///
/// # Safety
/// `export_table` is the caller's own.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(export_table: ExportTable) -> c_int {
    core::arch::naked_asm!(".cfi_startproc", "mov rsi, [rsp]", "jmp {}", ".cfi_endproc", sym inject)
}

/// Non-zero is success.
///
/// # Safety
/// `export_table` is that of the copy of NVTX to which `return_address` belongs.
unsafe extern "C" fn inject(export_table: ExportTable, return_address: usize) -> c_int {
    // SAFETY: the word is 0, or was stored as a `HookFinder`.
    let finder = unsafe { transmute::<usize, Option<HookFinder>>(HOOK_FINDER.load(Relaxed)) };
    if let Some(own_hook) = finder.and_then(|find| find(return_address)) {
        // SAFETY: this is the call that NVTX would have made without the probe.
        return unsafe { own_hook(export_table) };
    }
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
