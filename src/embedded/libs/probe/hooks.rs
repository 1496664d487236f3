//! Wraps entries of a dispatch table. Each entry gets a wrapper of its own, because two copies of
//! a runtime have two originals.

use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::abi::Op;

type Word = usize;

/// As wide as `hipModuleLaunchKernel`. For a narrower function the extra words are read from the
/// caller's registers and stack, passed on, and ignored.
type Entry =
    unsafe extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> Word;

const SLOTS: usize = 8;
const WRAPPED: usize = Op::RoctxPop as usize + 1;

static ORIGINALS: [[AtomicUsize; SLOTS]; WRAPPED] =
    [const { [const { AtomicUsize::new(0) }; SLOTS] }; WRAPPED];

macro_rules! wrappers {
    ($($op:ident),*) => {
        [$({
            unsafe extern "C" fn wrapper<const SLOT: usize>(
                a: Word, b: Word, c: Word, d: Word, e: Word, f: Word, g: Word, h: Word, i: Word, j: Word, k: Word,
            ) -> Word {
                crate::count(Op::$op);
                let original = ORIGINALS[Op::$op as usize][SLOT].load(Acquire);
                // SAFETY: the original was stored before this wrapper went into a table.
                unsafe { transmute::<usize, Entry>(original)(a, b, c, d, e, f, g, h, i, j, k) }
            }
            [wrapper::<0>, wrapper::<1>, wrapper::<2>, wrapper::<3>, wrapper::<4>, wrapper::<5>, wrapper::<6>, wrapper::<7>]
        }),*]
    };
}

/// In the order of [`Op`].
static WRAPPERS: [[Entry; SLOTS]; WRAPPED] =
    wrappers!(HipInit, HipLaunch, HsaInit, RoctxPush, RoctxPop);

/// Makes the entry at `offset` count as `op`, unless it is empty, wrapped already or beyond `size`.
///
/// # Safety
/// `table` points at `size` writable bytes, and the word at `offset` is a function or null.
pub unsafe fn wrap(table: *mut usize, size: usize, offset: usize, op: Op) {
    if offset + 8 > size || crate::counts().is_none() {
        return;
    }
    // SAFETY: the caller's contract.
    let entry = unsafe { AtomicUsize::from_ptr(table.byte_add(offset)) };
    let original = entry.load(Acquire);
    let wrappers = &WRAPPERS[op as usize];
    if original == 0 || wrappers.iter().any(|&wrapper| wrapper as usize == original) {
        return;
    }
    let claim = |slot: &AtomicUsize| {
        slot.compare_exchange(0, original, AcqRel, Relaxed)
            .err()
            .is_none_or(|owner| owner == original)
    };
    if let Some(slot) = ORIGINALS[op as usize].iter().position(claim) {
        entry.store(wrappers[slot] as usize, Release);
    }
}
