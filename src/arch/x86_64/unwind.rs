//! Walks a stopped thread's stack.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, MayAllocateDuringUnwind, Unwinder as _};

use super::Registers;

const DEEPEST: usize = 96;

/// `mov rax, 15; sys...`: the start of the code to which a signal handler returns.
const SIGNAL_RETURN: u64 = u64::from_le_bytes([0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f]);

#[derive(Debug, Clone, Copy)]
pub struct Frame {
    /// In a caller, it points into the call.
    pub address: u64,
    /// A signal struck here, and the frames before this one are its handler's.
    pub was_interrupted: bool,
}

/// The frames, innermost first. `read` gives a word of the thread's memory.
pub fn unwind(
    registers: Registers,
    modules: Vec<framehop::Module<&'static [u8]>>,
    read: impl Fn(u64) -> Option<u64>,
) -> Vec<Frame> {
    let mut unwinder = UnwinderX86_64::new();
    for module in modules {
        unwinder.add_module(module);
    }
    let mut cache = CacheX86_64::<MayAllocateDuringUnwind>::new();
    let mut state = UnwindRegsX86_64::new(registers.0.rip, registers.0.rsp, registers.0.rbp);
    let mut frame = FrameAddress::from_instruction_pointer(state.ip());
    let mut caller_of = |frame: FrameAddress| {
        let sp = state.sp();
        match read(frame.address()) {
            // A call through a bad pointer has no frame yet, only the return address.
            None if !frame.is_return_address() => {
                state.set_sp(sp.checked_add(8)?);
                FrameAddress::from_return_address(read(sp)?)
            }
            // The kernel saved the interrupted registers in a `ucontext_t`, 40 bytes in.
            Some(SIGNAL_RETURN) => {
                let saved = |register: i32| read(sp.wrapping_add(40 + 8 * register as u64));
                state = UnwindRegsX86_64::new(
                    saved(libc::REG_RIP)?,
                    saved(libc::REG_RSP)?,
                    saved(libc::REG_RBP)?,
                );
                Some(FrameAddress::from_instruction_pointer(state.ip()))
            }
            _ => {
                let mut read = |address: u64| read(address).ok_or(());
                let caller = unwinder.unwind_frame(frame, &mut state, &mut cache, &mut read);
                FrameAddress::from_return_address(caller.ok()??)
            }
        }
    };
    let mut frames = Vec::new();
    loop {
        frames.push(Frame {
            address: frame.address_for_lookup(),
            was_interrupted: !frames.is_empty() && !frame.is_return_address(),
        });
        match caller_of(frame) {
            Some(caller) if frames.len() < DEEPEST => frame = caller,
            _ => return frames,
        }
    }
}
