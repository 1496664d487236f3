//! Notices that a variable has changed although no recorded visit wrote it, and finds the calls that
//! may have done that. Without them, its readers would seem to be in no conflict.

use std::collections::BTreeSet;
use std::ops::Range;

use itertools::Itertools;

use super::touches::Callee;
use super::trace::{Deed, Home, Touch, Trace, What};
use crate::elf::{Mapped, Module, Purpose};
use crate::space::AddressSpace;

const WORD: u64 = 8;
/// A longer segment is mostly arrays, and would take too long to copy in every recording.
const LONGEST_COPY: u64 = 16 << 20;
/// Where loops are not followed, a library has more calls than could all be tried for each variable.
const MOST_SUSPECTS: usize = 8;

/// What a library's variables were when it was first recorded.
struct Contents {
    library: Mapped,
    start: u64,
    words: Vec<u64>,
    /// For each word, whether a recorded visit writes it.
    are_written: Vec<bool>,
}

/// A change that no visit explains.
pub struct HiddenWrite {
    pub module: &'static Module,
    addresses: Range<u64>,
}

/// Finds them in one process.
#[derive(Default)]
pub struct HiddenWrites {
    copies: Vec<Contents>,
    /// The addresses of the words that have been read, and not written.
    read: BTreeSet<u64>,
    /// By position, the calls of which it is not yet known where they led.
    new_calls: Vec<(usize, Callee)>,
    /// The positions of those that led into the C runtime or an interpreter, and into other code
    /// that is not recorded.
    runtime_calls: Vec<usize>,
    library_calls: Vec<usize>,
}

impl Contents {
    fn indices(&self, addresses: &Range<u64>) -> Range<usize> {
        let index = |address: u64| (address.saturating_sub(self.start) / WORD) as usize;
        let end = index(addresses.end.saturating_add(WORD - 1)).min(self.words.len());
        index(addresses.start).min(end)..end
    }

    fn has(&self, address: u64) -> bool {
        (self.start..self.start + WORD * self.words.len() as u64).contains(&address)
    }
}

impl HiddenWrites {
    /// Does nothing if the library has been copied. The loader must be done with it.
    pub fn copy(&mut self, space: &AddressSpace, library: Mapped) {
        if library.module.is_regtest || self.copies.iter().any(|copy| copy.library == library) {
            return;
        }
        for segment in library.module.variable_segments() {
            let start = library.bias + segment.start / WORD * WORD;
            let length = (library.bias + segment.end - start).next_multiple_of(WORD);
            let bytes = space.memory.read(start, length.min(LONGEST_COPY) as usize);
            let bytes = bytes.unwrap_or_default();
            let words = bytes.as_chunks().0.iter();
            let words = words.map(|&word| u64::from_ne_bytes(word)).collect_vec();
            self.copies.push(Contents {
                library,
                start,
                are_written: vec![false; words.len()],
                words,
            });
        }
    }

    pub fn forget(&mut self, gone: Mapped) {
        self.copies.retain(|copy| copy.library != gone);
        self.read.retain(|&address| !gone.contains(address));
    }

    pub fn note_call(&mut self, position: usize, callee: Callee) {
        self.new_calls.push((position, callee));
    }

    /// Takes in what a visit is about to touch.
    pub fn note_touch(&mut self, space: &AddressSpace, touch: &Touch) -> Option<HiddenWrite> {
        let start = touch.addresses.start;
        matches!(touch.home, Home::Global(_)).then_some(())?;
        let copy = self.copies.iter_mut().find(|copy| copy.has(start))?;
        let indices = copy.indices(&touch.addresses);
        if touch.deed != Deed::Read {
            copy.are_written[indices].fill(true);
            return None;
        }
        self.look_at(space, start / WORD * WORD)
    }

    /// Looks again at every word that has been read, since a change may also come after its readers.
    pub fn review(&mut self, space: &AddressSpace) -> Vec<HiddenWrite> {
        let addresses = self.read.iter().copied().collect_vec();
        let changes = addresses.into_iter();
        changes
            .filter_map(|address| self.look_at(space, address))
            .collect()
    }

    fn look_at(&mut self, space: &AddressSpace, address: u64) -> Option<HiddenWrite> {
        let copy = self.copies.iter_mut().find(|copy| copy.has(address))?;
        let addresses = address..address + WORD;
        let index = copy.indices(&addresses).start;
        if copy.are_written[index] {
            self.read.remove(&address);
            return None;
        }
        self.read.insert(address);
        let value = space.memory.word(address)?;
        (std::mem::replace(&mut copy.words[index], value) != value).then_some(HiddenWrite {
            module: copy.library.module,
            addresses,
        })
    }

    /// Adds the write to each call that may have made it, and says whether there is any. Unless the
    /// trace `is_whole`, a later round of a loop is likelier than the C runtime.
    pub fn blame(
        &mut self,
        space: &AddressSpace,
        is_recorded: impl Fn(Mapped) -> bool,
        write: &HiddenWrite,
        trace: &mut Trace,
        is_whole: bool,
    ) -> bool {
        self.sort_calls(space, is_recorded);
        let suspects = if is_whole {
            [&self.library_calls[..], &self.runtime_calls].concat()
        } else {
            let latest = self.library_calls.iter().rev().take(MOST_SUSPECTS);
            latest.copied().collect()
        };
        // Another run may not show this touch, so it is known by its site, as heap data is.
        let touch = Touch {
            addresses: write.addresses.clone(),
            deed: Deed::MayPass,
            home: Home::Elsewhere,
        };
        for &position in &suspects {
            if let What::Visit(call) = &mut trace.events[position].what
                && !call.touches.contains(&touch)
            {
                call.touches.push(touch.clone());
            }
        }
        !suspects.is_empty()
    }

    /// By now the loader has bound the slots that they went through.
    fn sort_calls(&mut self, space: &AddressSpace, is_recorded: impl Fn(Mapped) -> bool) {
        for (position, callee) in self.new_calls.drain(..) {
            let target = match callee {
                Callee::At(target) => Some(target),
                Callee::Behind(slot) => space.memory.word(slot),
            };
            match target.and_then(|target| space.module_at(target)) {
                Some(library) if is_recorded(library) => {}
                Some(Mapped { module, .. })
                    if module.is_runtime() || module.purpose() == Purpose::Interpreter =>
                {
                    self.runtime_calls.push(position)
                }
                _ => self.library_calls.push(position),
            }
        }
    }
}
