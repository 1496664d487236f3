//! The probe's three faces on ROCm: profiler library, tool of the SDK, and legacy ROCTx callback.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::Relaxed;

use crate::abi::{Api, Op};
use crate::hooks::wrap;
use crate::sys;

/// Hooks a table. rocprofiler-register's mocks use the real names with smaller layouts.
///
/// # Safety
/// `table` is a table of `api`, real or mock.
unsafe fn receive(api: Api, table: *mut usize, instance: u64) {
    // SAFETY: every layout starts with a word that gives its size, and `wrap` stays within that.
    crate::registration(api, table as usize, instance, || unsafe {
        match (api, table.read()) {
            (Api::Hip, 16) => wrap(table, 16, 8, Op::HipInit),
            (Api::Hip, size) => {
                wrap(table, size, 1624, Op::HipInit);
                wrap(table, size, 2472, Op::HipLaunch);
            }
            (Api::Hsa, 16) => wrap(table, 16, 8, Op::HsaInit),
            // The size is the upper half of HSA's header, and `hsa_init` is in the core table.
            (Api::Hsa, header) if header >> 32 >= 24 => {
                if let Some(core) = NonNull::new(table.add(2).read() as *mut usize) {
                    wrap(core.as_ptr(), core.read() >> 32, 16, Op::HsaInit);
                }
            }
            (Api::Roctx, size) => {
                let push = if size == 24 { 8 } else { 16 };
                wrap(table, size, push, Op::RoctxPush);
                wrap(table, size, push + 8, Op::RoctxPop);
            }
            _ => {}
        }
    });
}

/// # Safety
/// `name` is a C string, and `tables` points at that runtime's tables.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_set_api_table(
    name: *const c_char,
    _version: u64,
    instance: u64,
    tables: *const *mut usize,
    _count: u64,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        match CStr::from_ptr(name).to_bytes() {
            b"hip" => receive(Api::Hip, *tables, instance),
            b"hsa" => receive(Api::Hsa, *tables, instance),
            b"roctx" => receive(Api::Roctx, *tables, instance),
            _ => {}
        }
    }
    0
}

const HSA_TABLE: c_int = 1;
const HIP_RUNTIME_TABLE: c_int = 2;
const MARKER_CORE_TABLE: c_int = 8;

type OnTable = unsafe extern "C" fn(c_int, u64, u64, *const *mut usize, u64, *mut c_void);
type Subscribe = unsafe extern "C" fn(OnTable, c_int, *mut c_void) -> c_int;

#[repr(C)]
struct ConfigureResult {
    size: usize,
    initialize: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
    finalize: extern "C" fn(*mut c_void),
    data: usize,
}

/// Joins the SDK by asking for its tables, which unlike its tracing records look the same in
/// every version.
#[unsafe(no_mangle)]
extern "C" fn rocprofiler_configure(
    _version: u32,
    _text: *const c_char,
    _priority: u32,
    _id: *mut c_void,
) -> Option<&'static ConfigureResult> {
    extern "C" fn initialize(_finalize: *mut c_void, _data: *mut c_void) -> c_int {
        0
    }
    extern "C" fn finalize(_data: *mut c_void) {}
    static RESULT: ConfigureResult = ConfigureResult {
        size: size_of::<ConfigureResult>(),
        initialize,
        finalize,
        data: 0,
    };

    let counts = crate::counts()?;
    let subscribe = sdk_symbol(c"rocprofiler_at_intercept_table_registration")?;
    // SAFETY: that is the SDK's declaration of the function.
    let status = unsafe {
        transmute::<NonNull<c_void>, Subscribe>(subscribe)(
            on_table,
            HSA_TABLE | HIP_RUNTIME_TABLE | MARKER_CORE_TABLE,
            null_mut(),
        )
    };
    counts.joined_sdk.store(status == 0, Relaxed);
    Some(&RESULT)
}

fn sdk_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    sys::global_symbol(name).or_else(|| {
        // SAFETY: RTLD_NOLOAD runs no code, and the names are C strings.
        [c"librocprofiler-sdk.so.1", c"librocprofiler-sdk.so.0"]
            .iter()
            .find_map(|library| unsafe {
                let handle = NonNull::new(sys::dlopen(
                    library.as_ptr(),
                    sys::RTLD_LAZY | sys::RTLD_NOLOAD,
                ))?;
                NonNull::new(sys::dlsym(handle.as_ptr(), name.as_ptr()))
            })
    })
}

/// # Safety
/// `tables` points at a table of the given kind.
unsafe extern "C" fn on_table(
    kind: c_int,
    _version: u64,
    instance: u64,
    tables: *const *mut usize,
    _count: u64,
    _data: *mut c_void,
) {
    let api = match kind {
        HSA_TABLE => Api::Hsa,
        HIP_RUNTIME_TABLE => Api::Hip,
        MARKER_CORE_TABLE => Api::Roctx,
        _ => return,
    };
    // SAFETY: the caller's contract.
    unsafe { receive(api, *tables, instance) }
}

#[unsafe(no_mangle)]
extern "C" fn regtest_probe_roctx_callback(
    domain: c_int,
    operation: u32,
    _data: *mut c_void,
) -> c_int {
    const ROCTX: c_int = 6;
    match (domain, operation) {
        (ROCTX, 1) => crate::count(Op::RoctxPush),
        (ROCTX, 2) => crate::count(Op::RoctxPop),
        _ => {}
    }
    0
}
