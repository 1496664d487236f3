//! What a thread will have stored.

use super::{LoadMemory, Value, mask};
use crate::nearby::NearbyMap;

/// Eight bytes, at an address that is a multiple of eight.
#[derive(Clone, Copy, Default)]
struct Word {
    bits: u64,
    /// Which of the bits have been stored, and which of those are not known.
    stored: u64,
    unknown: u64,
}

#[derive(Default)]
pub struct Stores(NearbyMap<u64, Word>);

/// The words that have a part of this many bytes, each with how far its bits lie above the first one's.
fn words_of(address: u64, bytes: usize) -> impl Iterator<Item = (u64, u32)> {
    let count = (address as usize % 8 + bytes).div_ceil(8) as u32;
    (0..count).map(move |index| {
        (
            (address & !7).wrapping_add(8 * u64::from(index)),
            64 * index,
        )
    })
}

impl Stores {
    pub fn has(&self, address: u64) -> bool {
        self.0.contains_key(&(address & !7))
    }

    /// Memory is asked only for what has not been stored.
    pub fn load(&self, address: u64, bytes: usize, load: LoadMemory) -> Value {
        (1..=8).contains(&bytes).then_some(())?;
        let mut fields = [0u128; 3];
        for (start, shift) in words_of(address, bytes) {
            let word = self.0.get(&start).copied().unwrap_or_default();
            for (all, part) in fields
                .iter_mut()
                .zip([word.bits, word.stored, word.unknown])
            {
                *all |= u128::from(part) << shift;
            }
        }
        let [bits, stored, unknown] =
            fields.map(|all| (all >> (address % 8 * 8)) as u64 & mask(bytes));
        match unknown {
            0 if stored == mask(bytes) => Some(bits),
            0 => Some(load(address, bytes)? & !stored | bits),
            _ => None,
        }
    }

    /// A value that is known has at most eight bytes.
    pub fn store(&mut self, address: u64, bytes: usize, value: Value) {
        if bytes > 8 {
            self.store(address.wrapping_add(8), bytes - 8, None);
        }
        let bytes = bytes.min(8);
        for (start, shift) in words_of(address, bytes) {
            let part = |bits: u64| (u128::from(bits) << (address % 8 * 8) >> shift) as u64;
            let (word, covered) = (self.0.entry(start).or_default(), part(mask(bytes)));
            word.bits = word.bits & !covered | part(value.unwrap_or(0)) & covered;
            word.stored |= covered;
            word.unknown = word.unknown & !covered | if value.is_none() { covered } else { 0 };
        }
    }
}
