//! Hears from ASan, LSan and TSan, which end a process by a system call of their own.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};
use regtest_fwd::{Function, Library};

use super::exits;
use crate::elf::Elf;
use crate::environment::variable;
use crate::journal::Journal;

static JOURNAL: OnceLock<&'static Journal> = OnceLock::new();
static TSAN: OnceLock<Option<Tsan>> = OnceLock::new();

/// The sanitizer's own way to print a summary, which knows where its log goes.
static PRINT_SUMMARY: OnceLock<Option<PrintSummary>> = OnceLock::new();

type PrintSummary = unsafe extern "C" fn(*const c_char);

unsafe extern "C" {
    fn dprintf(descriptor: std::ffi::c_int, format: *const c_char, ...) -> std::ffi::c_int;
}

struct Tsan {
    release: Function,
    acquire: Function,
}

/// From now on, the journal gets the summary of the first report.
pub fn record_reports(journal: &'static Journal) {
    JOURNAL.get_or_init(|| journal);
    // SAFETY: the symbol is absent, or has this type.
    PRINT_SUMMARY.get_or_init(|| unsafe {
        let next = libc::dlsym(
            libc::RTLD_NEXT,
            c"__sanitizer_report_error_summary".as_ptr(),
        );
        std::mem::transmute::<*mut c_void, Option<PrintSummary>>(next)
    });
    TSAN.get_or_init(|| {
        let process = Library::process();
        Some(Tsan {
            release: process.function("__tsan_release").ok()?,
            acquire: process.function("__tsan_acquire").ok()?,
        })
    });
}

/// Has a sanitizer call `callback` when it has printed all that it has to say, and is about to end
/// the process.
pub fn before_death(callback: extern "C" fn()) {
    if let Ok(set) = Library::process().function("__sanitizer_set_death_callback") {
        // SAFETY: every sanitizer declares it so.
        unsafe { set.cast::<unsafe extern "C" fn(extern "C" fn())>()(callback) };
    }
}

pub fn checks_leaks() -> bool {
    Library::process().function("__lsan_do_leak_check").is_ok()
}

/// LeakSanitizer asks before it traces the process, which it cannot while a supervisor does.
#[unsafe(no_mangle)]
extern "C" fn __lsan_is_turned_off() -> std::ffi::c_int {
    let journal = JOURNAL.get();
    journal
        .is_some_and(|journal| journal.skips_leak_check.load(Relaxed))
        .into()
}

/// Runs `wait`, at which all threads meet. TSan cannot see into Rust's barrier or a supervisor's
/// gate, and would take what the two sides do for a race. `round` tells the meetings apart.
pub fn meeting(journal: &Journal, round: usize, wait: impl FnOnce()) {
    let Some(Some(tsan)) = TSAN.get() else {
        return wait();
    };
    let mut arguments = regtest_fwd::Arguments::default();
    arguments[0] = (&raw const journal.slots[round]).addr();
    // SAFETY: it takes an address, which it uses only as a name.
    unsafe { tsan.release.call(&arguments) };
    wait();
    // SAFETY: as above.
    unsafe { tsan.acquire.call(&arguments) };
}

/// ASan ends a process in which it comes late, with a status that would look like a fault.
pub fn check_runtime_preloaded(library: &Path) -> Result<()> {
    let Ok(elf) = Elf::open(library) else {
        return Ok(());
    };
    let may_come_late = variable("ASAN_OPTIONS")
        .is_some_and(|options| options.contains("verify_asan_link_order=0"));
    for runtime in elf.needed() {
        let is_asan = runtime.starts_with("libasan.") || runtime.starts_with("libclang_rt.asan");
        if is_asan && !may_come_late && !Library::is_loaded(Path::new(&runtime)) {
            bail!(
                "{} is built with AddressSanitizer, which must be loaded first; add --preload {runtime}",
                library.display()
            );
        }
    }
    Ok(())
}

/// Every sanitizer calls this to print the last line of a report, holding locks of its own.
///
/// # Safety
/// `summary` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sanitizer_report_error_summary(summary: *const c_char) {
    static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the caller's contract.
    let line = unsafe { CStr::from_ptr(summary) }.to_bytes();
    if exits::is_watched()
        && let Some(journal) = JOURNAL.get()
        && !HAS_REPORTED.swap(true, Relaxed)
    {
        journal
            .sanitizer
            .post_bytes(line.strip_prefix(b"SUMMARY: ").unwrap_or(line));
    }
    // SAFETY: both take the C string.
    unsafe {
        match PRINT_SUMMARY.get() {
            Some(Some(print)) => print(summary),
            _ => _ = dprintf(libc::STDERR_FILENO, c"%s\n".as_ptr(), summary),
        }
    }
}

/// TSan carries on after a report, and calls this even where summaries are turned off.
#[unsafe(no_mangle)]
extern "C" fn __tsan_on_report(_report: *const c_void) {
    if exits::is_watched()
        && let Some(journal) = JOURNAL.get()
        && journal.sanitizer.is_empty()
    {
        journal
            .sanitizer
            .post_bytes(b"ThreadSanitizer made a report");
    }
}

/// Under `during = "exit"` nobody joins the test threads, which is no leak of the library's. They are
/// known by Rust's function that started them; our name is in the stacks of the library's threads too.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"thread:std*sys*Thread*new\n".as_ptr()
}
