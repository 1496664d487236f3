//! Starts a child, waits for what it and its threads do, and makes sure that it ends.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, kill, killpg, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::sys::{prctl, ptrace};
use nix::time::ClockId;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid, gettid};

use super::output::Capture;
use crate::environment::Environment;
use crate::scenario::Scenario;
use crate::trial;

/// Why this machine does not let us trace our own children, if it does not.
pub fn tracing_refused() -> Option<Errno> {
    static REFUSAL: OnceLock<Option<Errno>> = OnceLock::new();
    // SAFETY: the child makes two system calls and nothing else.
    *REFUSAL.get_or_init(|| match unsafe { fork() } {
        Ok(ForkResult::Child) => {
            trial::exits::quit(ptrace::traceme().map_or_else(|errno| errno as i32, |()| 0))
        }
        Ok(ForkResult::Parent { child }) => match waitpid(child, None) {
            Ok(WaitStatus::Exited(_, errno)) => (errno != 0).then(|| Errno::from_raw(errno)),
            _ => Some(Errno::EPERM),
        },
        Err(errno) => Some(errno),
    })
}

/// A child of ours. Dropping it ends it.
pub struct Process {
    pub pid: Pid,
    pub traced: bool,
    /// It forks the trials, and between them it is stopped.
    pub is_server: bool,
    /// False once its id may belong to somebody else.
    pub is_ours: bool,
    pub output: Capture,
}

impl Process {
    pub fn spawn(
        scenario: &Scenario,
        environment: &Environment,
        journal: &File,
        traced: bool,
        debuggable: bool,
    ) -> Result<Self> {
        let journal = (!scenario.is_command()).then(|| journal.as_raw_fd());
        let mut command = Command::new(
            scenario
                .command
                .first()
                .map_or_else(std::env::current_exe, |program| Ok(program.into()))?,
        );
        match journal {
            Some(descriptor) => command.args([trial::child::ARGUMENT, &descriptor.to_string()]),
            None => command.args(&scenario.command[1..]),
        };
        if let Some(directory) = &scenario.directory {
            anyhow::ensure!(
                std::path::Path::new(directory).is_dir(),
                "the command's folder {directory} does not exist"
            );
            command.current_dir(directory);
        }
        let (output, pipe) = Capture::new()?;
        // In a group of its own, the child does not get the terminal's Ctrl-C as if it were a fault.
        command
            .envs(&environment.variables)
            .stdin(Stdio::null())
            .stdout(pipe.try_clone()?)
            .stderr(pipe)
            .process_group(0);
        let parent = getpid();
        let prepare = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(Errno::ESRCH.into());
            }
            // A limit of 1, unlike 0, also stops a core dump that is piped to a program.
            setrlimit(Resource::RLIMIT_CORE, 1, 1)
                .or_else(|_| setrlimit(Resource::RLIMIT_CORE, 0, 0))?;
            if let Some(descriptor) = journal {
                // SAFETY: the runner keeps the journal's file open.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            if debuggable {
                // SAFETY: it takes integers. It fails only where Yama is absent, and is not needed there.
                unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
            }
            Ok(if traced { ptrace::traceme() } else { Ok(()) }?)
        };
        // SAFETY: `prepare` only makes system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self {
            pid: Pid::from_raw(child.id() as i32),
            traced,
            is_server: false,
            is_ours: true,
            output,
        })
    }

    /// Lets it live on. It still dies with the thread that started it.
    pub fn release(mut self) {
        self.is_ours = false;
        // Under a debugger it may print again, and must not find the pipe closed.
        std::mem::forget(self);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_ours {
            let _ = killpg(self.pid, Signal::SIGKILL).or_else(|_| kill(self.pid, Signal::SIGKILL));
            // A leader is reaped only after its traced threads, so take whatever comes until then.
            while !matches!(next_event(), Ok(Some((pid, Event::Ended(_)))) if pid == self.pid)
                && kill(self.pid, None).is_ok()
            {}
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    /// With this wait status.
    Ended(i32),
    /// Stopped before this signal is delivered.
    Signal(i32),
    NewThread,
    NewProcess,
    Exec,
}

/// The next event of this thread's children and tracees, or `None` if the ticker came first.
pub fn next_event() -> nix::Result<Option<(Pid, Event)>> {
    let mut status = 0;
    // SAFETY: `status` is writable. nix's wrapper would lose events that carry real-time signals.
    let pid = match Errno::result(unsafe {
        libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD)
    }) {
        Err(Errno::EINTR) => return Ok(None),
        result => Pid::from_raw(result?),
    };
    let event = match status >> 16 {
        _ if !libc::WIFSTOPPED(status) => Event::Ended(status),
        libc::PTRACE_EVENT_CLONE => Event::NewThread,
        libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => Event::NewProcess,
        libc::PTRACE_EVENT_EXEC => Event::Exec,
        _ => Event::Signal(libc::WSTOPSIG(status)),
    };
    Ok(Some((pid, event)))
}

/// Interrupts this thread's [`next_event`] at intervals.
pub struct Ticker {
    timer: Timer,
    interval: Duration,
}

impl Ticker {
    pub fn new() -> Result<Self> {
        extern "C" fn interrupt(_: i32) {}
        // SAFETY: the handler does nothing. Without SA_RESTART, that is enough to end a wait.
        unsafe {
            sigaction(
                Signal::SIGALRM,
                &SigAction::new(
                    SigHandler::Handler(interrupt),
                    SaFlags::empty(),
                    SigSet::empty(),
                ),
            )
        }?;
        SigSet::from(Signal::SIGALRM).thread_unblock()?;
        let notify = SigevNotify::SigevThreadId {
            signal: Signal::SIGALRM,
            thread_id: gettid().as_raw(),
            si_value: 0,
        };
        let timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))
            .context("cannot create a timer")?;
        Ok(Self {
            timer,
            interval: Duration::ZERO,
        })
    }

    pub fn every(&mut self, interval: Duration) {
        if std::mem::replace(&mut self.interval, interval) != interval {
            // It fails only for a time that is out of range.
            let _ = self.timer.set(
                Expiration::Interval(interval.into()),
                TimerSetTimeFlags::empty(),
            );
        }
    }

    pub fn stop(&mut self) {
        self.every(Duration::ZERO);
    }
}
