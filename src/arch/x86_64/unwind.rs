//! Walks a stopped thread's stack.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, MayAllocateDuringUnwind, Unwinder as _};

use super::Registers;

const DEEPEST: usize = 512;

/// `mov rax, 15; sys...`: the start of the code to which a signal handler returns.
const SIGNAL_RETURN: u64 = u64::from_le_bytes([0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f]);

/// `mov r11, rax`: what the loader's resolver does with the function that it has looked up.
const AFTER_LOOKUP: [u8; 3] = [0x49, 0x89, 0xc3];

/// An import that is being bound at its first call.
#[derive(Debug, Clone, Copy)]
pub struct LazyBinding {
    /// The address of the importing library's `link_map`.
    pub link_map: u64,
    /// Among the relocations of its PLT.
    pub index: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct UnwoundFrame {
    /// In a caller, it points into the call.
    pub address: u64,
    /// A signal struck here, and the frames before this one are its handler's.
    pub was_interrupted: bool,
    /// If it is the loader's resolver.
    pub binding: Option<LazyBinding>,
}

/// The resolver keeps the top of its frame in `rbx`, which the unwinder does not follow. Its callee
/// has pushed that register, and any others that point into the stack point further up.
fn resolver_frame(
    frame: FrameAddress,
    sp: u64,
    read: &impl Fn(u64) -> Option<u64>,
) -> Option<(u64, LazyBinding)> {
    const LARGEST_FRAME: u64 = 16 << 10;
    const MOST_IMPORTS: u64 = 1 << 24;
    let is_resolver = frame.is_return_address()
        && read(frame.address())?
            .to_le_bytes()
            .starts_with(&AFTER_LOOKUP);
    is_resolver.then_some(())?;
    let pushed = (2..8).filter_map(|slot| read(sp.checked_sub(8 * slot)?));
    let top = pushed
        .filter(|top| (1..LARGEST_FRAME).contains(&top.wrapping_sub(sp)))
        .min()?;
    let (link_map, index) = (read(top + 8)?, read(top + 16)?);
    (index < MOST_IMPORTS && read(link_map).is_some())
        .then_some((top, LazyBinding { link_map, index }))
}

/// The frames, innermost first. `read` gives a word of the thread's memory.
pub fn unwind(
    registers: Registers,
    modules: Vec<framehop::Module<&'static [u8]>>,
    read: impl Fn(u64) -> Option<u64>,
) -> Vec<UnwoundFrame> {
    let mut unwinder = UnwinderX86_64::new();
    for module in modules {
        unwinder.add_module(module);
    }
    let mut cache = CacheX86_64::<MayAllocateDuringUnwind>::new();
    let mut state = UnwindRegsX86_64::new(registers.0.rip, registers.0.rsp, registers.0.rbp);
    let mut frame = FrameAddress::from_instruction_pointer(state.ip());
    let mut caller_of = |frame: FrameAddress, binding: &mut Option<LazyBinding>| {
        let sp = state.sp();
        if let Some((top, found)) = resolver_frame(frame, sp, &read) {
            *binding = Some(found);
            state.set_sp(top + 32);
            return FrameAddress::from_return_address(read(top + 24)?);
        }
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
        let mut binding = None;
        let caller = caller_of(frame, &mut binding);
        frames.push(UnwoundFrame {
            address: frame.address_for_lookup(),
            was_interrupted: !frames.is_empty() && !frame.is_return_address(),
            binding,
        });
        match caller {
            Some(caller) if frames.len() < DEEPEST => frame = caller,
            _ => return frames,
        }
    }
}
