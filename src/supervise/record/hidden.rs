//! Notices that a variable has changed although no recorded visit wrote it, and finds the calls that
//! may have done that. Without them, its readers would seem to be in no conflict.

use std::collections::BTreeSet;
use std::ops::Range;

use super::touches::Callee;
use super::trace::{Deed, Home, Touch, Trace};
use crate::elf::{Mapped, Module, Purpose};
use crate::space::AddressSpace;

/// A longer segment is mostly arrays, and would take too long to copy in every recording.
const LONGEST_COPY: u64 = 16 << 20;
/// Of a longer read, only this much is compared.
const LONGEST_LOOK: u64 = 4096;
/// Where loops are not followed, a library has more calls than could all be tried for each variable.
const MOST_SUSPECTS: usize = 8;

/// What some of a library's variables were when they were last looked at.
struct Contents {
    library: Mapped,
    start: u64,
    bytes: Vec<u8>,
    /// For each byte, whether a recorded visit writes it.
    are_written: Vec<bool>,
}

/// A change that no visit explains.
#[derive(Debug)]
pub struct HiddenWrite {
    pub module: &'static Module,
    addresses: Range<u64>,
}

/// Finds them in one process.
#[derive(Default)]
pub struct HiddenWrites {
    copies: Vec<Contents>,
    /// The start and the end of everything that has been read, and not written.
    read: BTreeSet<(u64, u64)>,
    /// By position, the calls of which it is not yet known where they led.
    new_calls: Vec<(usize, Callee)>,
    /// The positions of those that led into the C runtime or an interpreter, and into other code
    /// that is not recorded, with its library if it has one.
    runtime_calls: Vec<usize>,
    library_calls: Vec<(usize, Option<Mapped>)>,
}

impl Contents {
    fn has(&self, address: u64) -> bool {
        (self.start..self.start + self.bytes.len() as u64).contains(&address)
    }

    /// `addresses` begin inside.
    fn indices(&self, addresses: &Range<u64>) -> Range<usize> {
        let index = |address: u64| (address - self.start).min(self.bytes.len() as u64) as usize;
        index(addresses.start)..index(addresses.end)
    }
}

impl HiddenWrites {
    /// Does nothing if the library has been copied. The loader must be done with it.
    pub fn copy(&mut self, space: &AddressSpace, library: Mapped) {
        if library.module.is_regtest || self.copies.iter().any(|copy| copy.library == library) {
            return;
        }
        for segment in library.module.variable_segments() {
            let (start, length) = (library.bias + segment.start, segment.end - segment.start);
            let bytes = space.memory.read(start, length.min(LONGEST_COPY) as usize);
            let bytes = bytes.unwrap_or_default();
            self.copies.push(Contents {
                library,
                start,
                are_written: vec![false; bytes.len()],
                bytes,
            });
        }
    }

    pub fn forget(&mut self, gone: Mapped) {
        self.copies.retain(|copy| copy.library != gone);
        self.read.retain(|&(start, _)| !gone.contains(start));
    }

    pub fn note_call(&mut self, position: usize, callee: Callee) {
        self.new_calls.push((position, callee));
    }

    /// Takes in what a visit is about to touch.
    pub fn note_touch(&mut self, space: &AddressSpace, touch: &Touch) -> Option<HiddenWrite> {
        let Range { start, end } = touch.addresses;
        match (touch.home, touch.deed) {
            (Home::Global(_), Deed::Read) => {
                self.look_at(space, start..end.min(start + LONGEST_LOOK))
            }
            (Home::Global(_), _) => {
                let copy = self.copies.iter_mut().find(|copy| copy.has(start))?;
                let indices = copy.indices(&touch.addresses);
                copy.are_written[indices].fill(true);
                None
            }
            _ => None,
        }
    }

    /// Looks again at all that has been read, since a change may also come after its readers.
    pub fn review(&mut self, space: &AddressSpace) -> Vec<HiddenWrite> {
        let read = std::mem::take(&mut self.read).into_iter();
        read.filter_map(|(start, end)| self.look_at(space, start..end))
            .collect()
    }

    fn look_at(&mut self, space: &AddressSpace, addresses: Range<u64>) -> Option<HiddenWrite> {
        let copy = self
            .copies
            .iter_mut()
            .find(|copy| copy.has(addresses.start))?;
        let indices = copy.indices(&addresses);
        if copy.are_written[indices.clone()].contains(&true) {
            return None;
        }
        self.read.insert((addresses.start, addresses.end));
        let now = space.memory.read(addresses.start, indices.len())?;
        let before = &mut copy.bytes[indices][..now.len()];
        if *before == now {
            return None;
        }
        before.copy_from_slice(&now);
        Some(HiddenWrite {
            module: copy.library.module,
            addresses,
        })
    }

    /// The positions of the calls so far that led into code which is not recorded.
    pub fn unrecorded_calls(
        &mut self,
        space: &AddressSpace,
        is_recorded: impl Fn(Mapped) -> bool,
    ) -> Vec<usize> {
        self.sort_calls(space, is_recorded);
        let into_libraries = self.library_calls.iter().map(|&(position, _)| position);
        into_libraries
            .chain(self.runtime_calls.iter().copied())
            .collect()
    }

    /// Those of them that led into a library other than the C runtime or an interpreter.
    pub fn calls_into_libraries(&self) -> impl Iterator<Item = (usize, Mapped)> {
        let calls = self.library_calls.iter();
        calls.filter_map(|&(position, library)| Some((position, library?)))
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
        let suspects = if is_whole {
            self.unrecorded_calls(space, is_recorded)
        } else {
            self.sort_calls(space, is_recorded);
            let latest = self.library_calls.iter().rev().take(MOST_SUSPECTS);
            latest.map(|&(position, _)| position).collect()
        };
        // Which of the calls made it is not known, so none is said to set the variable.
        let touch = Touch {
            addresses: write.addresses.clone(),
            deed: Deed::MayPass,
            home: Home::Elsewhere,
        };
        for &position in &suspects {
            let writes = trace.suspected_writes.entry(position).or_default();
            writes.insert(touch.clone());
        }
        !suspects.is_empty()
    }

    /// By now the loader has bound the slots that they went through.
    fn sort_calls(&mut self, space: &AddressSpace, is_recorded: impl Fn(Mapped) -> bool) {
        for (position, callee) in self.new_calls.drain(..) {
            let target = match callee {
                Callee::At(target) => Some(target),
                Callee::Behind(slot) => space.memory.word(slot),
                Callee::Kernel => {
                    self.runtime_calls.push(position);
                    continue;
                }
            };
            match target.and_then(|target| space.module_at(target)) {
                Some(library) if is_recorded(library) => {}
                Some(Mapped { module, .. })
                    if module.is_runtime() || module.purpose() == Purpose::Interpreter =>
                {
                    self.runtime_calls.push(position)
                }
                library => self.library_calls.push((position, library)),
            }
        }
    }
}
