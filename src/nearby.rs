//! Hash tables for keys with an address in them, in which neighbouring addresses lie side by side.
//!
//! A thread goes through its code in order. With a million sites, an ordinary table would miss the
//! processor's cache at every one.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasherDefault, Hasher};

pub type NearbyMap<K, V> = HashMap<K, V, BuildHasherDefault<NearbyHasher>>;
pub type NearbySet<K> = HashSet<K, BuildHasherDefault<NearbyHasher>>;

const NEIGHBOURHOOD: u64 = 1024;
/// The standard table chooses a slot by the low bits, and tells its neighbours apart by these.
const TAG: u64 = !(u64::MAX >> 7);

/// It takes a key's `u64` for the address.
#[derive(Default)]
pub struct NearbyHasher {
    address: u64,
    rest: u64,
}

fn mix(value: u64) -> u64 {
    const GOLDEN_RATIO: u128 = 0x9e37_79b9_7f4a_7c15;
    let product = u128::from(value) * GOLDEN_RATIO;
    product as u64 ^ (product >> 64) as u64
}

impl Hasher for NearbyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, value: usize) {
        self.rest = mix(self.rest ^ value as u64);
    }

    fn write_u64(&mut self, value: u64) {
        self.rest = mix(self.rest ^ std::mem::replace(&mut self.address, value));
    }

    fn finish(&self) -> u64 {
        let first_slot = mix(mix(self.rest ^ (self.address / NEIGHBOURHOOD)));
        // Sites are a few bytes apart at least.
        let slot = first_slot.wrapping_add(self.address % NEIGHBOURHOOD / 4);
        slot & !TAG | mix(self.rest ^ self.address) & TAG
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    fn slot(thread: usize, address: u64) -> u64 {
        BuildHasherDefault::<NearbyHasher>::default().hash_one((thread, address)) & !TAG
    }

    #[test]
    fn only_neighbours_with_the_same_other_parts_lie_side_by_side() {
        assert_eq!(slot(1, 0x4008) - slot(1, 0x4000), 2);
        assert!(slot(1, 0x8000).abs_diff(slot(1, 0x4000)) > NEIGHBOURHOOD);
        assert!(slot(2, 0x4000).abs_diff(slot(1, 0x4000)) > NEIGHBOURHOOD);
    }
}
