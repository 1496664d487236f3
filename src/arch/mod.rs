//! Everything that depends on the processor. A port adds a module beside `x86_64`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("regtest supports Linux on x86-64 only");

mod x86_64;

pub use x86_64::*;

use crate::file_call::FileCall;

/// What a trial tells its supervisor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Request {
    /// This thread is test thread number `thread`, and is about to wait for its turn.
    Gate { thread: usize, round: usize },
    /// The main thread has started every test thread, and is about to wait for them.
    MainGate,
    /// The exit handlers have run under the test threads' feet, and the process is about to end.
    ExitGate,
    /// The libraries are loaded, and every fork from here on is a trial.
    Ready,
    /// The process is calling `exit`.
    Exit { status: i32 },
    /// The process is about to trace itself, as LeakSanitizer does.
    StopTracing,
}

impl Request {
    fn encode(self) -> [u64; 2] {
        match self {
            Request::Gate { thread, round } => [0, (thread as u64) << 32 | round as u64],
            Request::MainGate => [1, 0],
            Request::ExitGate => [2, 0],
            Request::Ready => [3, 0],
            Request::Exit { status } => [4, status as u64],
            Request::StopTracing => [5, 0],
        }
    }

    fn decode([kind, value]: [u64; 2]) -> Option<Self> {
        Some(match kind {
            0 => Request::Gate {
                thread: (value >> 32) as usize,
                round: value as u32 as usize,
            },
            1 => Request::MainGate,
            2 => Request::ExitGate,
            3 => Request::Ready,
            4 => Request::Exit {
                status: value as i32,
            },
            5 => Request::StopTracing,
            _ => return None,
        })
    }
}

/// An instruction before which a hold can make a difference.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Access {
    pub address: u64,
    /// It stores or calls, where the rest only load.
    pub changes_things: bool,
    /// It goes through the frame pointer, and so may be private to the thread after all.
    pub via_frame: bool,
    /// It is known to reach the same address each time. For a call, that is its first argument.
    pub is_fixed: bool,
}

/// A fixed address in an instruction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reference {
    Branch(u64),
    /// It is read or written.
    Data(u64),
    /// It is only taken.
    Address(u64),
}

impl Reference {
    pub fn target(self) -> u64 {
        let (Self::Branch(target) | Self::Data(target) | Self::Address(target)) = self;
        target
    }
}

/// What the next instruction of a stopped thread does that other threads could tell.
#[derive(Debug, Default)]
pub struct Operands {
    pub memory: Vec<Operand>,
    pub branch: Option<CodeBranch>,
}

#[derive(Debug)]
pub struct Operand {
    pub address: u64,
    pub length: u64,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct CodeBranch {
    pub target: u64,
    /// The fixed address from which it takes the target, if it does.
    pub slot: Option<u64>,
    /// `None` for a jump.
    pub returns_to: Option<u64>,
}

/// What the next instruction of a stopped thread depends on.
#[derive(Debug, PartialEq)]
pub enum Inputs {
    /// Registers, and this memory as address and length.
    Memory(Vec<(u64, usize)>),
    Syscall(Syscall),
    /// A clock or a random source, or something that could not be decoded.
    Unknown,
}

/// A system call, as far as it bears on waiting.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Syscall {
    FutexWait {
        address: u64,
        value: u32,
        is_shared: bool,
        has_limit: bool,
    },
    FutexWake,
    Sleep,
    Yield,
    Read {
        descriptor: i32,
    },
    /// From a socket, and without `MSG_DONTWAIT`.
    Receive {
        descriptor: i32,
    },
    /// `poll`, `select` and `epoll_wait`.
    Poll {
        has_limit: bool,
    },
    WaitForChild,
    /// Only a signal handler ends it.
    Pause,
    WaitForSignal {
        has_limit: bool,
    },
    /// Installs the [`SignalAction`] at this address, unless that is null.
    SetSignalAction {
        signal: i32,
        action: u64,
    },
    /// Takes the lock of the file with this descriptor, or gives it back.
    LockFile(i32),
    /// Makes, changes or removes something that another process could want too: a file, a
    /// folder or a socket's address.
    Claim,
    /// Takes a connection.
    Accept,
    /// Starts or ends a thread, which takes only a moment.
    Lifecycle,
    /// The kernel is resuming a call with a time limit, and does not say which.
    Resumed,
    Other,
}

/// How a system call names a file.
#[derive(Debug, Clone, Copy)]
pub enum FileTarget {
    Descriptor(i32),
    /// `name` is the address of a path, which may be relative to the descriptor `folder`.
    Path {
        folder: i32,
        name: u64,
    },
}

/// A system call on a file, as its registers give it.
#[derive(Debug, Clone, Copy)]
pub struct FileRequest {
    pub call: FileCall,
    pub target: FileTarget,
    /// What it renames or copies.
    pub source: Option<FileTarget>,
    /// It makes the file only if there is none.
    pub keeps_old_file: bool,
    /// Where a lock on a part of the file begins.
    pub locked_byte: Option<u64>,
    /// The lock belongs to the open file, and so to all processes that have inherited that.
    pub locks_open_file: bool,
}

impl FileRequest {
    fn new(call: FileCall, target: FileTarget) -> Self {
        Self {
            call,
            target,
            source: None,
            keeps_old_file: false,
            locked_byte: None,
            locks_open_file: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_survive_the_registers() {
        let requests = [
            Request::Gate {
                thread: 1023,
                round: 70_000,
            },
            Request::MainGate,
            Request::ExitGate,
            Request::Ready,
            Request::Exit { status: -1 },
            Request::StopTracing,
        ];
        for request in requests {
            assert_eq!(Request::decode(request.encode()), Some(request));
        }
    }
}
