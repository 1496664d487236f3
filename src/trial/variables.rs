//! Changes this process's environment while threads of the libraries may be reading it.
//!
//! `setenv` may free the array that a `getenv` is walking. Here the array is replaced and the old
//! one left alone, so a reader sees one or the other. libc takes the new array for the one that
//! the process started with, so a race between the libraries' own `setenv` calls stays as it was.

use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::leak;
use crate::workers::lock;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// `None` removes the variable.
///
/// # Panics
/// If the name or the value has a NUL in it.
pub fn set_variable(name: &str, value: Option<&str>) {
    static WRITER: Mutex<()> = Mutex::new(());
    let _one_at_a_time = lock(&WRITER);
    // SAFETY: `environ` is an aligned pointer that lasts as long as the process.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };

    let prefix = format!("{name}=");
    let mut entries = Vec::new();
    let mut cursor = current.load(Acquire);
    // SAFETY: it is null, or an array of C strings that a null ends. This is the walk that
    // `getenv` makes, and whoever changes the array must allow for that.
    unsafe {
        while !cursor.is_null() && !(*cursor).is_null() {
            if !CStr::from_ptr(*cursor)
                .to_bytes()
                .starts_with(prefix.as_bytes())
            {
                entries.push(*cursor);
            }
            cursor = cursor.add(1);
        }
    }
    if let Some(value) = value {
        let entry = CString::new(prefix + value).expect("a variable has no NUL");
        entries.push(leak::forever(entry.into_boxed_c_str()).cast());
    }
    entries.push(std::ptr::null_mut());
    current.store(leak::forever(entries.into_boxed_slice()).cast(), Release);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::variable;

    #[test]
    fn a_reader_never_misses_a_variable_that_stays() {
        set_variable("REGTEST_STAYS", Some("a=b"));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for round in 0..500 {
                    set_variable("REGTEST_STAY", Some(&round.to_string()));
                }
            });
            while !writer.is_finished() {
                assert_eq!(variable("REGTEST_STAYS").as_deref(), Some("a=b"));
            }
        });
        assert_eq!(variable("REGTEST_STAY").as_deref(), Some("499"));
        set_variable("REGTEST_STAY", None);
        assert_eq!(variable("REGTEST_STAY"), None);
        assert_eq!(variable("REGTEST_STAYS").as_deref(), Some("a=b"));
    }
}
