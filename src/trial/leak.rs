//! Memory that is never freed, because a library or libc may keep a pointer to it.

use std::sync::Mutex;

use crate::workers::lock;

/// Keeps each block reachable, or a leak checker would blame the library under test for it.
static BLOCKS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub fn forever<T: ?Sized>(block: Box<T>) -> *mut T {
    let pointer = Box::into_raw(block);
    lock(&BLOCKS).push(pointer.cast::<u8>() as usize);
    pointer
}
