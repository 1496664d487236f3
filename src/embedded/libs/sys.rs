//! The little of libc that the embedded libraries use. They have no `std`, so that they stay
//! small and bring no start-up code of their own into a race.

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char, c_int, c_long, c_uint, c_void};
use core::ptr::{NonNull, null_mut, without_provenance};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub const RTLD_LAZY: c_int = 1;
pub const RTLD_NOLOAD: c_int = 4;

#[link(name = "c")]
#[link(name = "dl")]
#[link(name = "pthread")]
unsafe extern "C" {
    pub safe fn abort() -> !;
    pub safe fn usleep(microseconds: c_uint) -> c_int;
    pub safe fn pthread_atfork(
        before: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> c_int;
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    pub fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn syscall(number: c_long, ...) -> c_long;
    fn clock_gettime(clock: c_int, time: *mut [i64; 2]) -> c_int;
    fn pthread_mutex_lock(mutex: *mut c_void) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut c_void) -> c_int;
    fn pthread_key_create(key: *mut c_uint, destructor: *const c_void) -> c_int;
    safe fn pthread_getspecific(key: c_uint) -> *mut c_void;
    safe fn pthread_setspecific(key: c_uint, value: *const c_void) -> c_int;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}

pub fn tid() -> i32 {
    const SYS_GETTID: c_long = 186;
    // SAFETY: gettid takes no arguments. glibc has a wrapper for it only from 2.30.
    unsafe { syscall(SYS_GETTID) as i32 }
}

/// Nanoseconds of `CLOCK_MONOTONIC`.
pub fn now() -> u64 {
    let mut time = [0; 2];
    // SAFETY: `time` has the layout of a `timespec`.
    unsafe { clock_gettime(1, &mut time) };
    (time[0] * 1_000_000_000 + time[1]) as u64
}

/// Looks a symbol up in the global scope, which takes the loader's lock.
pub fn global_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: a null handle is RTLD_DEFAULT.
    NonNull::new(unsafe { dlsym(null_mut(), name.as_ptr()) })
}

/// A real `pthread_mutex_t`, so that a hang report can name its holder.
pub struct Mutex(UnsafeCell<[u64; 8]>);

// SAFETY: the storage is only touched by the pthread functions.
unsafe impl Sync for Mutex {}

impl Default for Mutex {
    fn default() -> Self {
        Self::new()
    }
}

impl Mutex {
    pub const fn new() -> Self {
        Self(UnsafeCell::new([0; 8]))
    }

    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: zeroes are PTHREAD_MUTEX_INITIALIZER, and the storage is large enough.
        unsafe { pthread_mutex_lock(self.0.get().cast()) };
        let result = work();
        // SAFETY: locked above, by this thread.
        unsafe { pthread_mutex_unlock(self.0.get().cast()) };
        result
    }
}

/// Each thread's count of open ranges. Unusable until [`Depth::create`] has run.
#[derive(Default)]
pub struct Depth(AtomicU32);

impl Depth {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn create(&self) {
        // SAFETY: the key is writable, and no destructor is asked for.
        unsafe { pthread_key_create(self.0.as_ptr(), null_mut()) };
    }

    /// The depth before the push.
    pub fn push(&self) -> c_int {
        let depth = self.get();
        self.set(depth + 1);
        depth as c_int
    }

    /// The depth after the pop, or -1 if no range was open.
    pub fn pop(&self) -> c_int {
        let Some(depth) = self.get().checked_sub(1) else {
            return -1;
        };
        self.set(depth);
        depth as c_int
    }

    fn get(&self) -> usize {
        pthread_getspecific(self.0.load(Relaxed)).addr()
    }

    fn set(&self, depth: usize) {
        pthread_setspecific(self.0.load(Relaxed), without_provenance(depth));
    }
}

/// Runs a function when the library is loaded.
#[macro_export]
macro_rules! constructor {
    ($function:path) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = $function;
    };
}
