//! Everything that depends on the processor. A port adds a module beside `x86_64`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("regtest supports Linux on x86-64 only");

pub mod forward;
pub mod nvtx;
mod x86_64;

pub use x86_64::*;

/// Why a trial stops itself for its supervisor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trap {
    /// A racing thread waits for its turn.
    Gate { thread: usize, round: usize },
    /// The process is about to end; this thread goes on when no other can.
    LastGate,
    /// The libraries are loaded, and every fork from here on is a trial.
    Ready,
    /// The process is calling `exit`.
    Exit { status: i32 },
}

impl Trap {
    fn encode(self) -> [u64; 3] {
        match self {
            Trap::Gate { thread, round } => [0, thread as u64, round as u64],
            Trap::LastGate => [1, 0, 0],
            Trap::Ready => [2, 0, 0],
            Trap::Exit { status } => [3, status as u64, 0],
        }
    }

    fn decode([kind, first, second]: [u64; 3]) -> Option<Self> {
        let gate = Trap::Gate {
            thread: first as usize,
            round: second as usize,
        };
        [
            gate,
            Trap::LastGate,
            Trap::Ready,
            Trap::Exit {
                status: first as i32,
            },
        ]
        .get(kind as usize)
        .copied()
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
}

/// What the next instruction of a stopped thread depends on.
#[derive(Debug, PartialEq)]
pub enum Inputs {
    /// Registers, and this memory as address and length.
    Memory(Vec<(u64, usize)>),
    Syscall {
        number: i64,
        arguments: [u64; 3],
    },
    /// A clock or a random source, or something that could not be decoded.
    Unknown,
}
