//! Starts a child, traced from its first instruction, and makes sure that it ends.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io::{PipeReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::ptrace::{self, Options};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg, signal};
use nix::unistd::{
    ForkResult, Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, fork, getpid, getppid, setpgid,
};

use super::wait_for_any;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// What to start, and how.
pub struct Launch<'a> {
    /// The program, which is looked for as a shell would, and its arguments.
    pub words: Vec<OsString>,
    /// Set on top of our own.
    pub variables: &'a BTreeMap<String, String>,
    /// Those of our own that it is not to have.
    pub unset: &'a [String],
    pub directory: Option<&'a str>,
    /// Its stdout and stderr.
    pub output: BorrowedFd<'a>,
    /// A file that it is to find open.
    pub inherited: Option<BorrowedFd<'a>>,
    pub traced: bool,
    /// Whether any debugger may attach to it.
    pub debuggable: bool,
}

/// A child of ours. Dropping it ends it.
pub struct Child {
    pub pid: Pid,
    /// False once it has been reaped, when its id may pass to somebody else.
    pub is_ours: bool,
    /// Where it writes why it could not start.
    complaint: PipeReader,
}

/// A null-terminated list of C strings.
struct Strings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(strings: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self> {
        let mut owners = Vec::new();
        for string in strings {
            owners.push(CString::new(string.as_ref().as_bytes())?);
        }
        let mut pointers: Vec<*const c_char> = owners.iter().map(|owner| owner.as_ptr()).collect();
        pointers.push(std::ptr::null());
        Ok(Self {
            _owners: owners,
            pointers,
        })
    }
}

impl Child {
    /// The standard library cannot do this: it returns only after `exec`, too late to seize.
    pub fn start(launch: &Launch) -> Result<Self> {
        let words = Strings::new(&launch.words)?;
        let environment = Strings::new(launch.environment())?;
        let directory = launch.directory.map(CString::new).transpose()?;
        let null = std::fs::File::open("/dev/null")?;
        let (mut go, mut say_go) = std::io::pipe()?;
        let (complaint, mut complain) = std::io::pipe()?;
        let parent = getpid();

        let mut execute = || -> nix::Result<Infallible> {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH);
            }
            launch.set_up_process()?;
            dup2_stdin(&null)?;
            if let Some(directory) = &directory {
                chdir(directory.as_c_str())?;
            }
            go.read_exact(&mut [0]).map_err(|_| Errno::EPIPE)?;
            // SAFETY: the child has one thread, and both lists are null-terminated.
            unsafe {
                environ = environment.pointers.as_ptr();
                libc::execvp(words.pointers[0], words.pointers.as_ptr());
            }
            Err(Errno::last())
        };
        // SAFETY: the child only makes system calls, on memory that was prepared above.
        let pid = match unsafe { fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let Err(errno) = execute();
                let _ = complain.write_all(&(errno as i32).to_ne_bytes());
                quit(Some(errno))
            }
        };
        let child = Self {
            pid,
            is_ours: true,
            complaint,
        };
        if launch.traced {
            let options = Options::PTRACE_O_TRACECLONE
                | Options::PTRACE_O_TRACEFORK
                | Options::PTRACE_O_TRACEVFORK
                | Options::PTRACE_O_TRACEEXEC
                | Options::PTRACE_O_TRACESYSGOOD
                | Options::PTRACE_O_EXITKILL;
            ptrace::seize(pid, options).context("cannot trace a trial")?;
        }
        say_go.write_all(&[0])?;
        Ok(child)
    }

    /// Once it has ended: why it never got as far as its program, if it did not.
    pub fn failure_to_start(&mut self) -> Option<std::io::Error> {
        // Another worker's child may hold the pipe open for a moment.
        let _ = fcntl(
            &self.complaint,
            FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK),
        );
        let mut errno = [0; 4];
        self.complaint.read_exact(&mut errno).ok()?;
        Some(std::io::Error::from_raw_os_error(i32::from_ne_bytes(errno)))
    }
}

impl Launch<'_> {
    fn environment(&self) -> Vec<OsString> {
        let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        for name in self.unset {
            variables.remove(OsStr::new(name));
        }
        for (name, value) in self.variables {
            variables.insert(name.into(), value.into());
        }
        variables
            .into_iter()
            .map(|(name, value)| [name, value].join(OsStr::new("=")))
            .collect()
    }

    /// Runs in the child, between `fork` and `exec`.
    fn set_up_process(&self) -> nix::Result<()> {
        // In a group of its own, it does not get the terminal's Ctrl-C as if that were a fault.
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        // A limit of 1, unlike 0, also stops a core dump that is piped to a program.
        if setrlimit(Resource::RLIMIT_CORE, 1, 1).is_err() {
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
        }
        dup2_stdout(self.output)?;
        dup2_stderr(self.output)?;
        if let Some(file) = self.inherited {
            fcntl(file, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        SigSet::empty().thread_set_mask()?;
        // SAFETY: the default action needs no handler.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        if self.debuggable {
            // SAFETY: it takes integers. It fails only where Yama is absent, and is not needed there.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
        }
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.is_ours {
            return;
        }
        let _ = killpg(self.pid, Signal::SIGKILL);
        let _ = kill(self.pid, Signal::SIGKILL);
        // A leader is reaped only after its traced threads, so take whatever comes until then.
        while let Ok(event) = wait_for_any() {
            if event.is_some_and(|(tid, status)| tid == self.pid && !libc::WIFSTOPPED(status)) {
                break;
            }
        }
    }
}

/// Ends a forked copy of regtest, with the error as its status and without any exit handler.
pub(super) fn quit(error: Option<Errno>) -> ! {
    loop {
        // SAFETY: the system call takes a status, and does not return.
        unsafe { libc::syscall(libc::SYS_exit_group, error.map_or(0, |errno| errno as i32)) };
    }
}
