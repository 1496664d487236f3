//! The breakpoints of one address space, which several owners can share.

use crate::arch::{BREAKPOINT, PAGE};
use crate::inspect::Memory;
use crate::nearby::NearbyMap;

/// What a breakpoint is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Owner {
    Loader,
    /// Where a thread changes its signal mask or a handler.
    Signals,
    /// A hold, the other side of its conflict, or an entrance.
    Schedule,
    /// Where a process ends.
    Exit,
    FunctionEntry,
    Site,
    /// Where a recorded call returns to.
    Return,
    /// Where a variable of the environment is looked up.
    Lookup,
    /// Where a variable is added to the environment.
    Setting,
    /// The `realloc` by which the list of variables then grows.
    Growing,
    /// A function whose call is an event of the start-up, and where such a call returns to.
    StartUpCall,
    StartUpReturn,
    /// Where a command might be forked.
    ForkPoint,
    /// Where a file may be created.
    Creation,
    /// Where a call of MPI returns to.
    MpiReturn,
    /// Where a thread that Python did not start asks for the GIL.
    PythonCallback,
}

/// A bit for each [`Owner`]. All sixteen are taken.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Owners(u16);

impl From<Owner> for Owners {
    fn from(owner: Owner) -> Self {
        Self(1 << owner as u16)
    }
}

impl Owners {
    pub const ALL: Self = Self(u16::MAX);

    pub fn has(self, owner: Owner) -> bool {
        self.0 & Self::from(owner).0 != 0
    }

    pub fn without(self, owner: Owner) -> Self {
        Self(self.0 & !Self::from(owner).0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// It stays known after its last owner has gone, because a thread may have hit it already.
#[derive(Clone, Copy)]
struct Point {
    original: u8,
    owners: Owners,
}

#[derive(Clone, Default)]
pub struct Breakpoints(NearbyMap<u64, Point>);

impl Breakpoints {
    pub fn owners(&self, address: u64) -> Option<Owners> {
        self.0.get(&address).map(|point| point.owners)
    }

    pub fn set(&mut self, memory: &Memory, owner: Owner, addresses: Vec<u64>) {
        self.0.reserve(addresses.len());
        patch(memory, addresses, |address, byte| {
            // A breakpoint of the program's own must stay the program's.
            if *byte == BREAKPOINT && !self.0.contains_key(&address) {
                return;
            }
            let point = self.0.entry(address).or_insert(Point {
                original: *byte,
                owners: Owners::default(),
            });
            if *byte != BREAKPOINT {
                // The program may have rewritten its code since we were last here.
                point.original = *byte;
            }
            point.owners.0 |= Owners::from(owner).0;
            *byte = BREAKPOINT;
        });
    }

    pub fn clear(&mut self, memory: &Memory, owners: Owners, address: u64) {
        if let Some(point) = self.0.get_mut(&address)
            && point.owners.0 & owners.0 != 0
        {
            point.owners.0 &= !owners.0;
            self.restore_if_unowned(memory, address);
        }
    }

    pub fn clear_all(&mut self, memory: &Memory, owners: Owners) {
        self.clear_each(memory, owners, self.0.keys().copied().collect());
    }

    pub fn clear_each(&mut self, memory: &Memory, owners: Owners, mut addresses: Vec<u64>) {
        addresses.retain(|address| {
            self.0.get_mut(address).is_some_and(|point| {
                let was_owned = !point.owners.is_empty();
                point.owners.0 &= !owners.0;
                was_owned && point.owners.is_empty()
            })
        });
        patch(memory, addresses, |address, byte| {
            if *byte == BREAKPOINT {
                *byte = self.0[&address].original;
            }
        });
    }

    pub fn restore_if_unowned(&self, memory: &Memory, address: u64) {
        if let Some(point) = self.0.get(&address)
            && point.owners.is_empty()
        {
            memory.write(address, &[point.original]);
        }
    }

    /// For code that has been unmapped.
    pub fn forget(&mut self, is_gone: impl Fn(u64) -> bool) {
        self.0.retain(|&address, _| !is_gone(address));
    }

    /// Puts the original bytes into `code`, which was read at `start`.
    pub fn hide(&self, start: u64, code: &mut [u8]) {
        for (address, byte) in (start..).zip(code) {
            if *byte == BREAKPOINT
                && let Some(point) = self.0.get(&address)
            {
                *byte = point.original;
            }
        }
    }
}

/// Changes the byte at each address, with one read and one write for each page.
fn patch(memory: &Memory, mut addresses: Vec<u64>, mut change: impl FnMut(u64, &mut u8)) {
    addresses.sort_unstable();
    for page in addresses.chunk_by(|a, b| a / PAGE == b / PAGE) {
        let (first, last) = (page[0], page[page.len() - 1]);
        let Some(mut bytes) = memory.read_code(first, (last - first) as usize + 1) else {
            continue;
        };
        for &address in page {
            change(address, &mut bytes[(address - first) as usize]);
        }
        memory.write(first, &bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three bytes of our own memory, the last a breakpoint that is not ours.
    fn code() -> (Memory, u64) {
        let bytes = Box::leak(Box::new([0x90u8, 0x91, BREAKPOINT]));
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        (Memory::of(nix::unistd::getpid()), address)
    }

    #[test]
    fn a_breakpoint_stays_until_its_last_owner_has_gone() {
        let ((memory, start), mut breakpoints) = (code(), Breakpoints::default());
        breakpoints.set(&memory, Owner::Site, vec![start, start + 1]);
        breakpoints.set(&memory, Owner::Schedule, vec![start]);
        breakpoints.clear_all(&memory, Owner::Site.into());
        let mut bytes = memory.read(start, 2).unwrap();
        assert_eq!(bytes, [BREAKPOINT, 0x91]);
        breakpoints.hide(start, &mut bytes);
        assert_eq!(bytes, [0x90, 0x91]);

        breakpoints.clear(&memory, Owner::Schedule.into(), start);
        assert_eq!(memory.read_array(start), Some([0x90]));
        assert_eq!(breakpoints.owners(start), Some(Owners::default()));
    }

    #[test]
    fn the_programs_own_breakpoint_is_never_taken_for_ours() {
        let ((memory, start), mut breakpoints) = (code(), Breakpoints::default());
        breakpoints.set(&memory, Owner::Site, vec![start + 2]);
        assert_eq!(breakpoints.owners(start + 2), None);
    }
}
