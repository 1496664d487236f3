//! Notices the ways out of a process that pass no exit function: `exec`, `daemon` and `syscall`.
//!
//! Each would leave a plain run with somebody else's status 0. The binary exports these functions,
//! as it does those of [`super::exits`].

use std::ffi::{CStr, OsStr, c_char, c_int, c_long};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::unistd::{AccessFlags, access};

use super::exits::{self, Moment};
use crate::arch::forward::{forward, forward_syscall};

#[derive(Debug, Clone)]
pub enum Departure {
    Exec { program: String },
    Daemon,
}

static WATCHER: OnceLock<fn(Departure)> = OnceLock::new();

/// Tells `watcher` before the process that [`exits::watch`] watches is replaced or left behind.
pub fn watch(watcher: fn(Departure)) {
    WATCHER.get_or_init(|| watcher);
}

/// The function that ours stands in front of.
struct Next {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Next {
    const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            address: AtomicUsize::new(0),
        }
    }

    fn address(&self) -> usize {
        if self.address.load(Relaxed) == 0 {
            // SAFETY: the name is a C string.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
            self.address.store(found as usize, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// Exports each function. `$departure` says, from its first argument, where the call would lead.
macro_rules! departures {
    ($($name:ident = $symbol:literal: $departure:ident,)*) => {
        $(mod $name {
            use super::*;

            pub static NEXT: Next = Next::new($symbol);

            /// # Safety
            /// `first` is the first argument of a call to the exported function.
            unsafe extern "C" fn before(first: *const c_char) -> usize {
                // A forked child, which is where `exec` belongs, gets no further than this test.
                if exits::is_watched() && let Some(watcher) = WATCHER.get() {
                    // SAFETY: the caller's contract.
                    if let Some(departure) = unsafe { $departure(first) } {
                        watcher(departure);
                    }
                }
                NEXT.address()
            }

            forward!($name, before);
        })*

        /// Looked up early, since a forked child may not take the loader's lock.
        pub(super) fn find_functions() {
            $($name::NEXT.address();)*
        }
    };
}

departures! {
    execve = c"execve": exec_of_file,
    execv = c"execv": exec_of_file,
    execl = c"execl": exec_of_file,
    execle = c"execle": exec_of_file,
    execvp = c"execvp": exec_on_path,
    execvpe = c"execvpe": exec_on_path,
    execlp = c"execlp": exec_on_path,
    fexecve = c"fexecve": exec_of_descriptor,
    daemon = c"daemon": to_background,
}

/// An `exec` that is bound to fail returns to its caller, which is no fault.
fn exec(file: &Path) -> Option<Departure> {
    if !file.is_file() || access(file, AccessFlags::X_OK).is_err() {
        return None;
    }
    Some(Departure::Exec {
        program: file.display().to_string(),
    })
}

/// # Safety
/// `name` is null, or a C string that outlives the result.
unsafe fn as_path<'a>(name: *const c_char) -> Option<&'a Path> {
    if name.is_null() {
        return None;
    }
    // SAFETY: the caller's contract.
    let name = unsafe { CStr::from_ptr(name) };
    Some(Path::new(OsStr::from_bytes(name.to_bytes())))
}

/// # Safety
/// `file` is null or a C string.
unsafe fn exec_of_file(file: *const c_char) -> Option<Departure> {
    // SAFETY: the caller's contract.
    exec(unsafe { as_path(file) }?)
}

/// # Safety
/// `name` is null or a C string.
unsafe fn exec_on_path(name: *const c_char) -> Option<Departure> {
    // SAFETY: the caller's contract.
    let name = unsafe { as_path(name) }?;
    if name.as_os_str().as_bytes().contains(&b'/') {
        return exec(name);
    }
    let folders = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    std::env::split_paths(&folders).find_map(|folder| exec(&folder.join(name)))
}

/// # Safety
/// None; it has the type of its siblings.
unsafe fn exec_of_descriptor(descriptor: *const c_char) -> Option<Departure> {
    exec(Path::new(&format!(
        "/proc/self/fd/{}",
        descriptor as usize as c_int
    )))
}

/// # Safety
/// None; it has the type of its siblings.
unsafe fn to_background(_: *const c_char) -> Option<Departure> {
    Some(Departure::Daemon)
}

static NEXT_SYSCALL: AtomicUsize = AtomicUsize::new(0);

/// Runs before any constructor, since nothing can call `syscall` until it has.
#[used]
#[unsafe(link_section = ".preinit_array")]
static FIND_SYSCALL: extern "C" fn() = {
    extern "C" fn find() {
        NEXT_SYSCALL.store(Next::new(c"syscall").address(), Relaxed);
    }
    find
};

extern "C" fn exit_by_syscall(_number: c_long, status: c_int) -> ! {
    exits::notify(Moment::Abrupt, status);
    exits::quit(status)
}

forward_syscall!(exit_by_syscall, NEXT_SYSCALL);
