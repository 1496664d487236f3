//! Stand-in for `librocprofiler-register`: passes the tables of each runtime to the profiler library.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
pub mod sys;

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use abi::fault;
use sys::Mutex;

type SetApiTable = unsafe extern "C" fn(*const c_char, u64, u64, *mut *mut c_void, u64) -> c_int;

const SUCCESS: c_int = 0;
const NO_TOOLS: c_int = 1;
const DEADLOCK: c_int = 2;
const BAD_API_TABLE_LENGTH: c_int = 3;
const UNSUPPORTED_API: c_int = 4;
const ROCPROFILER_ERROR: c_int = 6;

const ENTRY_POINT: &CStr = c"rocprofiler_set_api_table";
const NAMES: [&CStr; 4] = [c"hsa", c"hip", c"roctx", c"hip_compiler"];

static FAULT: AtomicU32 = AtomicU32::new(0);
static PROFILER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static INSTANCES: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];
static CALLERS: AtomicU32 = AtomicU32::new(0);
static TOOLS_LOCK: Mutex = Mutex::new();
static TABLES_LOCK: Mutex = Mutex::new();

/// Finds the profiler now, because asking the loader under a runtime's guard can deadlock.
#[unsafe(no_mangle)]
extern "C" fn regtest_configure(fault: u32) {
    FAULT.store(fault, Relaxed);
    PROFILER.store(find_profiler().map_or(null_mut(), NonNull::as_ptr), Relaxed);
}

fn find_profiler() -> Option<NonNull<c_void>> {
    sys::global_symbol(ENTRY_POINT).or_else(|| {
        // SAFETY: the names are C strings, and the user chose the library.
        unsafe {
            let path = sys::getenv(c"ROCPROFILER_REGISTER_LIBRARY".as_ptr()).as_ref()?;
            let library = NonNull::new(sys::dlopen(path, sys::RTLD_LAZY))?;
            NonNull::new(sys::dlsym(library.as_ptr(), ENTRY_POINT.as_ptr()))
        }
    })
}

/// # Safety
/// `name` is a C string, `tables` points at `count` tables, and `id` is writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_register_library_api_table(
    name: *const c_char,
    _import: *const c_void,
    version: u32,
    tables: *mut *mut c_void,
    count: u64,
    id: *mut u64,
) -> c_int {
    // SAFETY: the caller's contract.
    let (api, id) = unsafe { (CStr::from_ptr(name), &mut *id) };
    let Some(index) = NAMES.iter().position(|&known| known == api) else {
        return UNSUPPORTED_API;
    };
    if count == 0 {
        return BAD_API_TABLE_LENGTH;
    }
    let mut deliver = || {
        let instance = INSTANCES[index].fetch_add(1, Relaxed);
        *id = 8 * index as u64 + instance;
        let Some(profiler) = NonNull::new(PROFILER.load(Relaxed)) else {
            return NO_TOOLS;
        };
        // SAFETY: the address is that of a `rocprofiler_set_api_table`, and the tables are the caller's.
        let status = unsafe {
            transmute::<NonNull<c_void>, SetApiTable>(profiler)(
                name,
                version.into(),
                instance,
                tables,
                count,
            )
        };
        if status == 0 {
            SUCCESS
        } else {
            ROCPROFILER_ERROR
        }
    };
    match FAULT.load(Relaxed) {
        fault::REFUSED_OVERLAP => {
            // A check for re-entry that cannot tell one thread from another.
            let status = if CALLERS.fetch_add(1, SeqCst) == 0 {
                deliver()
            } else {
                DEADLOCK
            };
            CALLERS.fetch_sub(1, SeqCst);
            status
        }
        // One runtime takes the two locks the other way round.
        fault::LOCK_ORDER if api == c"roctx" => TABLES_LOCK.with(|| TOOLS_LOCK.with(deliver)),
        fault::LOADER_LOCK => {
            // The runtime's guard is held here, and a constructor may be waiting for it.
            find_profiler();
            TOOLS_LOCK.with(deliver)
        }
        _ => TOOLS_LOCK.with(|| TABLES_LOCK.with(deliver)),
    }
}
