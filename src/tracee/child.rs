//! Starts a child, traced from its first instruction, and makes sure that it ends.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_char, c_void};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::ptrace::{self, Options};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg, signal};
use nix::unistd::{
    Pid, chdir, dup2_stderr, dup2_stdin, dup2_stdout, getpid, getppid, setpgid, write,
};

use super::wait_for_any;

/// For the child's few calls before `exec`.
const STACK: usize = 128 << 10;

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
}

/// A null-terminated list of C strings.
struct Strings {
    owners: Vec<CString>,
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
        Ok(Self { owners, pointers })
    }
}

impl Child {
    /// The standard library cannot do this: it returns only after `exec`, too late to seize.
    ///
    /// Until `exec` the child shares our memory. A `fork` would copy the tables of a large hunt's
    /// recordings, and make each of their pages fault again.
    pub fn start(launch: &Launch) -> Result<Self> {
        let (words, variables) = (Strings::new(&launch.words)?, launch.environment());
        let programs = Strings::new(places_of(&launch.words[0], &variables))?;
        let entries = variables.into_iter();
        let environment =
            Strings::new(entries.map(|(name, value)| [name, value].join(OsStr::new("="))))?;
        let directory = launch.directory.map(CString::new).transpose()?;
        let null = std::fs::File::open("/dev/null")?;
        let (go, mut say_go) = std::io::pipe()?;
        let (mut answers, answer) = std::io::pipe()?;
        let (parent, answer_number) = (getpid(), answer.as_raw_fd());
        // SAFETY: only the child calls this, and its copy of the descriptor stays open until `exec`.
        let say = |byte: u8| write(unsafe { BorrowedFd::borrow_raw(answer_number) }, &[byte]);

        let execute = || -> nix::Result<Infallible> {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH);
            }
            launch.set_up_process()?;
            dup2_stdin(&null)?;
            if let Some(directory) = &directory {
                chdir(directory.as_c_str())?;
            }
            // The terminal's signals no longer reach it, so none can stop it once it is traced.
            say(0)?;
            (&go).read_exact(&mut [0]).map_err(|_| Errno::EPIPE)?;
            Err(execute_first(&programs, &words, &environment))
        };
        let run: &dyn Fn() = &|| {
            let Err(errno) = execute();
            let _ = say(errno as u8);
            quit(Some(errno))
        };
        let mut stack = vec![0; STACK / size_of::<u128>()];
        let child = Self {
            // SAFETY: `run` only makes system calls. This function returns only when the child has
            // closed its pipe or has been reaped, and each of the two waits while the other works.
            pid: unsafe { start_in_our_memory(&run, &mut stack) }
                .context("cannot start a process")?,
            is_ours: true,
        };
        drop(answer);
        let mut said = vec![0];
        answers
            .read_exact(&mut said)
            .context("cannot start a process")?;
        if launch.traced && said == [0] {
            let options = Options::PTRACE_O_TRACECLONE
                | Options::PTRACE_O_TRACEFORK
                | Options::PTRACE_O_TRACEVFORK
                | Options::PTRACE_O_TRACEEXEC
                | Options::PTRACE_O_TRACESYSGOOD
                | Options::PTRACE_O_EXITKILL;
            ptrace::seize(child.pid, options).context("cannot trace a trial")?;
        }
        say_go.write_all(&[0])?;
        answers.read_to_end(&mut said)?;
        match said.into_iter().find(|&byte| byte != 0) {
            Some(errno) => Err(std::io::Error::from_raw_os_error(errno.into()))
                .with_context(|| format!("cannot run {}", launch.words[0].display())),
            None => Ok(child),
        }
    }
}

/// Starts a process that calls `run`, and shares our memory until it calls `exec`.
///
/// # Safety
/// `run` may not allocate or lock. Until its `exec` or its end, the caller must keep both arguments,
/// and must not depend on `errno`, which the two share.
unsafe fn start_in_our_memory(run: &&dyn Fn(), stack: &mut [u128]) -> nix::Result<Pid> {
    extern "C" fn begin(run: *mut c_void) -> i32 {
        // SAFETY: it is the reference from below, which the caller keeps.
        unsafe { (*run.cast::<&dyn Fn()>())() };
        0
    }
    let (top, run) = (
        stack.as_mut_ptr_range().end,
        std::ptr::from_ref(run).cast_mut(),
    );
    // SAFETY: the stack is aligned, and the caller keeps it.
    let pid = unsafe {
        libc::clone(
            begin,
            top.cast(),
            libc::CLONE_VM | libc::SIGCHLD,
            run.cast(),
        )
    };
    Errno::result(pid).map(Pid::from_raw)
}

/// Where a shell with these variables would look for the program. `execvp` would go by ours.
fn places_of(program: &OsStr, variables: &BTreeMap<OsString, OsString>) -> Vec<PathBuf> {
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return vec![program.into()];
    }
    let path = variables.get(OsStr::new("PATH"));
    let folders =
        std::env::split_paths(path.map_or(OsStr::new("/bin:/usr/bin"), OsString::as_os_str));
    let place = |folder: PathBuf| match folder.as_os_str().is_empty() {
        true => Path::new(".").join(program),
        false => folder.join(program),
    };
    folders.map(place).collect()
}

/// Returns only if none of the programs can be run, and says why.
fn execute_first(programs: &Strings, words: &Strings, environment: &Strings) -> Errno {
    let mut error = Errno::ENOENT;
    for program in &programs.owners {
        // SAFETY: both lists are null-terminated.
        unsafe {
            libc::execvpe(
                program.as_ptr(),
                words.pointers.as_ptr(),
                environment.pointers.as_ptr(),
            )
        };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR => {}
            Errno::EACCES => error = Errno::EACCES,
            other => return other,
        }
    }
    error
}

impl Launch<'_> {
    fn environment(&self) -> BTreeMap<OsString, OsString> {
        let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        for name in self.unset {
            variables.remove(OsStr::new(name));
        }
        for (name, value) in self.variables {
            variables.insert(name.into(), value.into());
        }
        variables
    }

    /// Runs in the child, before `exec`.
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
