//! Open libraries, and the functions in them.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix as dl;

use crate::{Error, OpenMode, Scope};

/// The most arguments that [`Function::call`] passes.
pub const MAX_ARGUMENTS: usize = 8;

/// Integers and pointers, first to last. A function ignores those that it does not declare.
pub type Arguments = [usize; MAX_ARGUMENTS];

/// An open library. Dropping it leaves it loaded, because profilers keep pointers into runtimes.
#[derive(Debug)]
pub struct Library {
    handle: ManuallyDrop<dl::Library>,
    path: PathBuf,
}

impl Library {
    /// Opens a path, or a bare name on the loader's search path.
    ///
    /// # Safety
    /// The library's constructors run, and must be sound.
    pub unsafe fn open(name: &Path, mode: OpenMode) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the constructors.
        match unsafe { dl::Library::open(Some(name), mode.flags()) } {
            Ok(handle) => {
                let library = Self::from_handle(handle);
                log::debug!("opened {} ({mode})", library.path.display());
                Ok(library)
            }
            Err(error) => {
                let reason = match error.source() {
                    Some(reason) => reason.to_string(),
                    None => format!(
                        "{}: not loaded yet, and the open mode forbids loading it",
                        name.display()
                    ),
                };
                Err(Error::Open {
                    name: name.to_owned(),
                    reason,
                })
            }
        }
    }

    /// The global scope: the program, what was preloaded, and what was opened as global.
    pub fn process() -> Self {
        Self {
            handle: ManuallyDrop::new(dl::Library::this()),
            path: PathBuf::from("the process"),
        }
    }

    /// Whether the loader has `name` in this process already.
    pub fn is_loaded(name: &Path) -> bool {
        Self::peek(name).is_ok()
    }

    /// Whether the loader would find a file for `name`. Loads nothing.
    pub fn exists(name: &Path) -> bool {
        // RTLD_NOLOAD searches as usual: a file that is found but not loaded fails without a reason.
        let Err(error) = Self::peek(name) else {
            return true;
        };
        match error.source() {
            Some(reason) => !is_absence(name, &reason.to_string()),
            None => true,
        }
    }

    fn peek(name: &Path) -> Result<dl::Library, libloading::Error> {
        // SAFETY: RTLD_NOLOAD runs no constructor, and dropping the handle only undoes its count.
        unsafe { dl::Library::open(Some(name), OpenMode::lazy(Scope::NoLoad).flags()) }
    }

    fn from_handle(handle: dl::Library) -> Self {
        /// The public start of the loader's `struct link_map`.
        #[repr(C)]
        struct LinkMap {
            _address: usize,
            name: *const c_char,
        }
        let raw = handle.into_raw();
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: `raw` is a live handle, for which RTLD_DI_LINKMAP cannot fail and the name is a C string.
        unsafe {
            libc::dlinfo(raw, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            Self {
                path: real_path((*map).name),
                handle: ManuallyDrop::new(dl::Library::from_raw(raw)),
            }
        }
    }

    /// The file that the loader chose, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks `symbol` up in the library and its dependencies.
    pub fn function(&self, symbol: &str) -> Result<Function, Error> {
        // SAFETY: the symbol is only read as an address.
        let address = unsafe { self.handle.get::<*mut c_void>(symbol) }
            .ok()
            .map(dl::Symbol::into_raw);
        let Some(address) = address.filter(|address| !address.is_null()) else {
            return Err(Error::Symbol {
                file: self.path.clone(),
                names: vec![symbol.to_owned()],
            });
        };
        // SAFETY: `Dl_info` is plain data, and on success `dladdr` fills in a C string.
        let file = unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            if libc::dladdr(address, &mut info) == 0 {
                self.path.clone()
            } else {
                real_path(info.dli_fname)
            }
        };
        log::debug!("{symbol} comes from {}", file.display());
        Ok(Function {
            symbol: symbol.to_owned(),
            file,
            address: address as usize,
        })
    }

    /// Gives the handle back to the loader, which unloads the library if nothing else needs it.
    ///
    /// # Safety
    /// No [`Function`] of this library may be used afterwards, and its destructors must be sound.
    pub unsafe fn close(self) {
        drop(ManuallyDrop::into_inner(self.handle));
    }
}

/// Whether the loader's `reason` says that `name` itself is absent, and not one of its dependencies.
pub(crate) fn is_absence(name: &Path, reason: &str) -> bool {
    let about_name = reason.strip_prefix(&format!("{}: ", name.display()));
    // The loader skips files of another word size, such as a 32-bit driver, and names them last.
    about_name.is_some_and(|cause| {
        cause.starts_with("cannot open shared object file: No such file")
            || (cause.starts_with("wrong ELF class") && !name.is_absolute())
    })
}

/// # Safety
/// `name` is a C string.
unsafe fn real_path(name: *const c_char) -> PathBuf {
    // SAFETY: the caller's contract.
    let path = Path::new(OsStr::from_bytes(
        unsafe { CStr::from_ptr(name) }.to_bytes(),
    ));
    // A library loaded from memory has no file to resolve to.
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// A C function, and the file that really supplied it.
#[derive(Debug, Clone)]
pub struct Function {
    symbol: String,
    file: PathBuf,
    address: usize,
}

impl Function {
    pub fn symbol(&self) -> &str {
        &self.symbol
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The function as a pointer of type `F`.
    ///
    /// # Safety
    /// `F` is the `extern "C" fn` type that the library declares.
    pub unsafe fn cast<F: Copy>(&self) -> F {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes agree, and the caller vouches for the type.
        unsafe { mem::transmute_copy(&self.address) }
    }

    /// Calls the function. The result is meaningless if it returns `void`.
    ///
    /// # Safety
    /// The function takes only integers and pointers, and `arguments` are valid for it.
    #[inline]
    pub unsafe fn call(&self, arguments: &Arguments) -> c_int {
        // SAFETY: the caller's contract.
        unsafe { self.call_wide(arguments) as c_int }
    }

    /// Calls a function that returns a pointer or a 64-bit integer.
    ///
    /// # Safety
    /// As for [`Self::call`].
    #[inline]
    pub unsafe fn call_wide(&self, arguments: &Arguments) -> i64 {
        type Widest =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize) -> i64;
        let [a, b, c, d, e, f, g, h] = *arguments;
        // SAFETY: in the C calling convention the caller removes the arguments, so extra ones are harmless.
        unsafe { self.cast::<Widest>()(a, b, c, d, e, f, g, h) }
    }
}
