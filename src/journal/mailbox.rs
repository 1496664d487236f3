//! One message in shared memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Writer and reader take turns. The bytes are atomic, so that if they do not, the worst that
/// comes of it is a garbled message.
#[repr(C)]
pub struct Mailbox<const BYTES: usize = { 8 << 20 }> {
    length: AtomicUsize,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> Mailbox<BYTES> {
    pub fn post(&self, message: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        ensure!(json.len() <= BYTES, "a message does not fit the journal");
        self.post_bytes(&json);
        Ok(())
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.read_bytes()?).ok()
    }

    /// Keeps as much as fits, and allocates nothing.
    pub fn post_bytes(&self, message: &[u8]) {
        self.clear();
        for (slot, &byte) in self.bytes.iter().zip(message) {
            slot.store(byte, Relaxed);
        }
        self.length.store(message.len().min(BYTES), Release);
    }

    pub fn read_bytes(&self) -> Option<Vec<u8>> {
        if self.is_empty() {
            return None;
        }
        let bytes = self.bytes.get(..self.length.load(Acquire))?;
        Some(bytes.iter().map(|byte| byte.load(Relaxed)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.length.load(Acquire) == 0
    }

    pub fn clear(&self) {
        self.length.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_does_not_fit_is_refused_and_the_last_one_stays() {
        let mailbox = Mailbox::<8> {
            length: AtomicUsize::new(0),
            bytes: Default::default(),
        };
        assert_eq!(mailbox.read::<String>(), None);
        mailbox.post(&"short").unwrap();
        assert!(mailbox.post(&"far too long").is_err());
        assert_eq!(mailbox.read::<String>().as_deref(), Some("short"));
        mailbox.post_bytes(b"far too long");
        assert_eq!(mailbox.read_bytes().unwrap(), b"far too ");
    }
}
