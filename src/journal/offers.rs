//! The tables that runtimes offered to rocprofiler-register, as a call test saw that from inside.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU64, AtomicUsize};

use super::now;
use crate::startup::{Happening, StartupEvent};

const MOST_OFFERS: usize = 64;
const LONGEST_NAME: usize = 24;

#[repr(C)]
pub struct Offers {
    /// May exceed [`MOST_OFFERS`]; the excess is not recorded.
    count: AtomicUsize,
    offers: [Offer; MOST_OFFERS],
}

/// `started` is written after what it is about, and `ended` after the result.
#[repr(C)]
pub struct Offer {
    name: [AtomicU8; LONGEST_NAME],
    table: AtomicU64,
    tid: AtomicI32,
    result: AtomicI32,
    started: AtomicU64,
    ended: AtomicU64,
}

impl Offers {
    /// Neither allocates nor locks, since a runtime calls it under its guard.
    pub fn begin(&self, name: &[u8], table: u64) -> Option<&Offer> {
        let offer = self.offers.get(self.count.fetch_add(1, Relaxed))?;
        for (index, byte) in offer.name.iter().enumerate() {
            byte.store(name.get(index).copied().unwrap_or(0), Relaxed);
        }
        offer.table.store(table, Relaxed);
        offer.tid.store(nix::unistd::gettid().as_raw(), Relaxed);
        offer.started.store(now(), Release);
        Some(offer)
    }

    /// In the order in which they began, on threads that have yet to be named.
    pub fn read(&self) -> Vec<StartupEvent> {
        let mut events: Vec<StartupEvent> = self.offers.iter().filter_map(Offer::read).collect();
        events.sort_by_key(|event| event.started);
        events
    }

    pub(super) fn clear(&self) {
        for offer in self.offers.iter().take(self.count.swap(0, Relaxed)) {
            offer.started.store(0, Relaxed);
            offer.ended.store(0, Relaxed);
        }
    }
}

impl Offer {
    pub fn end(&self, result: i32) {
        self.result.store(result, Relaxed);
        self.ended.store(now(), Release);
    }

    fn read(&self) -> Option<StartupEvent> {
        let (ended, started) = (self.ended.load(Acquire), self.started.load(Acquire));
        if started == 0 {
            return None;
        }
        let bytes = self.name.iter().map(|byte| byte.load(Relaxed));
        let name: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        let what = Happening::Register {
            name: String::from_utf8_lossy(&name).into_owned(),
            table: self.table.load(Relaxed),
            version: None,
        };
        Some(StartupEvent {
            ended: (ended > 0).then_some(ended),
            result: (ended > 0).then(|| self.result.load(Relaxed)),
            ..StartupEvent::new(what, self.tid.load(Relaxed), started)
        })
    }
}
