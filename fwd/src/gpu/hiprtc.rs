//! Compiles kernels for an AMD device, with the compiler that comes with HIP.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};

use super::table::calls;
use super::{Error, Raw, Result, Status, c_string, text};
use crate::{Library, OpenMode, Role, Runtime};

calls! {
    struct Hiprtc {
        create = "hiprtcCreateProgram"
            (*mut Raw, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
        build = "hiprtcCompileProgram" (Raw, c_int, *const *const c_char) -> c_int;
        destroy = "hiprtcDestroyProgram" (*mut Raw) -> c_int;
        log_size = "hiprtcGetProgramLogSize" (Raw, *mut usize) -> c_int;
        log = "hiprtcGetProgramLog" (Raw, *mut c_char) -> c_int;
        code_size = "hiprtcGetCodeSize" (Raw, *mut usize) -> c_int;
        code = "hiprtcGetCode" (Raw, *mut c_char) -> c_int;
    }
}

impl Hiprtc {
    /// The compiler of this very HIP: the library beside it, with or without a version in its name,
    /// else its own exports (before 7.0), else the loader's choice.
    ///
    /// # Safety
    /// What is found has hiprtc's signatures, and sound constructors.
    pub unsafe fn find(hip: &Runtime, major: c_int) -> Result<Self> {
        let name = format!("libhiprtc.so.{major}");
        let beside = hip
            .function(Role::Hip.first_call())?
            .file()
            .with_file_name(&name);
        // SAFETY: the caller's contract.
        unsafe {
            let from = |path: &Path| {
                Library::open(path, OpenMode::default())
                    .and_then(|library| Self::bind_calls(|name| library.function(name), 0))
            };
            Ok(from(&beside)
                .or_else(|_| from(&beside.with_file_name("libhiprtc.so")))
                .or_else(|_| Self::bind_calls(|name| hip.function(name), 0))
                .or_else(|_| from(Path::new(&name)))?)
        }
    }

    /// A code object for an architecture such as `gfx90a:sramecc+:xnack-`.
    pub fn compile(&self, source: &str, architecture: &str) -> Result<Vec<u8>> {
        let check = |(call, code): Status| match code {
            0 => Ok(()),
            _ => Err(Error::Unusable(format!(
                "cannot compile the kernels for {architecture}: {call} returned {code}"
            ))),
        };
        let (source, target) = (
            c_string(source)?,
            c_string(&format!("--offload-arch={architecture}"))?,
        );
        let options = [target.as_ptr(), c"-O3".as_ptr()];
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, and each buffer has the size that hiprtc asked for.
        unsafe {
            check(self.create.with(|call| {
                call(
                    &mut program,
                    source.as_ptr(),
                    c"kernels.cu".as_ptr(),
                    0,
                    null(),
                    null(),
                )
            }))?;
            let built = check(
                self.build
                    .with(|call| call(program, options.len() as c_int, options.as_ptr())),
            );
            let (size_of, read) = if built.is_ok() {
                (self.code_size, self.code)
            } else {
                (self.log_size, self.log)
            };
            let mut size = 0;
            let output = check(size_of.with(|call| call(program, &mut size))).and_then(|()| {
                let mut bytes = vec![0u8; size + 1];
                check(read.with(|call| call(program, bytes.as_mut_ptr().cast()))).map(|()| bytes)
            });
            check(self.destroy.with(|call| call(&mut program)))?;
            match built {
                Ok(()) => output,
                Err(error) => Err(Error::Unusable(format!(
                    "{error}\n{}",
                    text(&output.unwrap_or_default())
                ))),
            }
        }
    }
}
