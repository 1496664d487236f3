//! Notices every way in which the process can exit, so that a library's `exit(0)` is no pass.
//!
//! The binary exports `exit`, `_exit`, `_Exit` and `quick_exit`, which libraries bind to in place of libc's.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Moment {
    /// `exit` was called, and the exit handlers are still to run.
    Begun,
    /// `_exit` or the like was called.
    Abrupt,
    /// Every exit handler and destructor has run.
    Last,
}

type Exit = unsafe extern "C" fn(c_int) -> !;

static WATCHER: OnceLock<fn(Moment, c_int)> = OnceLock::new();
/// A library's forked child inherits the watcher, but its exit is its own business.
static WATCHED_PID: AtomicU32 = AtomicU32::new(0);
static NEXT: OnceLock<NextExits> = OnceLock::new();
static HAS_TOLD_OF_QUICK_EXIT: AtomicBool = AtomicBool::new(false);

/// The functions that ours stand in front of: a profiler's, or libc's.
struct NextExits {
    exit: Exit,
    abrupt: Exit,
    quick: Exit,
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    safe fn at_quick_exit(handler: extern "C" fn()) -> c_int;
}

/// Tells `watcher` of this process's exit. Call it again after a fork.
pub fn watch(watcher: fn(Moment, c_int)) {
    /// For a caller that is bound straight to libc. The handler is not told the status.
    extern "C" fn quick() {
        if !HAS_TOLD_OF_QUICK_EXIT.load(Relaxed) {
            notify(Moment::Abrupt, 0);
        }
    }
    WATCHER.get_or_init(|| {
        next();
        super::departures::find_functions();
        at_quick_exit(quick);
        watcher
    });
    WATCHED_PID.store(std::process::id(), Relaxed);
}

/// Ends the process at once, telling the watcher but running no exit handler.
pub fn abandon() -> ! {
    notify(Moment::Abrupt, 2);
    quit(2)
}

/// Ends the process at once, telling nobody.
pub fn quit(status: c_int) -> ! {
    crate::arch::forward::exit_group(status)
}

/// Our own id, from before the first preloaded constructor until `main`.
static PID_BEFORE_MAIN: AtomicU32 = AtomicU32::new(0);
static EARLY_WATCHER: OnceLock<fn(c_int) -> c_int> = OnceLock::new();

/// Tells `watcher` if a preload exits before `main`. It gives the status to exit with.
pub fn watch_before_main(watcher: fn(c_int) -> c_int) {
    EARLY_WATCHER.get_or_init(|| watcher);
    PID_BEFORE_MAIN.store(std::process::id(), Relaxed);
}

pub fn note_main_reached() {
    PID_BEFORE_MAIN.store(0, Relaxed);
}

/// Whether this is the process whose exit is watched, and not a child of it.
pub fn is_watched() -> bool {
    WATCHED_PID.load(Relaxed) == std::process::id()
}

pub(super) fn notify(moment: Moment, status: c_int) {
    if PID_BEFORE_MAIN.load(Relaxed) == std::process::id()
        && let Some(watcher) = EARLY_WATCHER.get()
    {
        quit(watcher(status));
    }
    if is_watched()
        && let Some(watcher) = WATCHER.get()
    {
        watcher(moment, status & 0xff);
    }
}

/// Looked up early, since at exit a stuck thread may hold the loader's lock.
fn next() -> &'static NextExits {
    // SAFETY: libc defines each symbol, with this type.
    let find = |name: &CStr| unsafe {
        std::mem::transmute::<*mut c_void, Exit>(libc::dlsym(libc::RTLD_NEXT, name.as_ptr()))
    };
    NEXT.get_or_init(|| NextExits {
        exit: find(c"exit"),
        abrupt: find(c"_exit"),
        quick: find(c"quick_exit"),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn exit(status: c_int) -> ! {
    notify(Moment::Begun, status);
    // SAFETY: this is the call that the caller meant to make.
    unsafe { (next().exit)(status) }
}

#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    notify(Moment::Abrupt, status);
    // SAFETY: this is the call that the caller meant to make.
    unsafe { (next().abrupt)(status) }
}

#[unsafe(no_mangle)]
extern "C" fn quick_exit(status: c_int) -> ! {
    HAS_TOLD_OF_QUICK_EXIT.store(true, Relaxed);
    notify(Moment::Abrupt, status);
    // SAFETY: this is the call that the caller meant to make.
    unsafe { (next().quick)(status) }
}

#[unsafe(export_name = "_Exit")]
extern "C" fn exit_as_in_c99(status: c_int) -> ! {
    _exit(status)
}

/// The program's destructors run before the libraries', and a handler that is added during them
/// runs after them all.
#[used]
#[unsafe(link_section = ".fini_array")]
static QUEUE_LAST_HANDLER: extern "C" fn() = {
    extern "C" fn last(status: c_int, _: *mut c_void) {
        notify(Moment::Last, status);
    }
    extern "C" fn queue() {
        // SAFETY: the handler ignores its data.
        unsafe { on_exit(last, std::ptr::null_mut()) };
    }
    queue
};
