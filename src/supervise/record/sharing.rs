//! Follows which memory processes have in common, and gives it the same addresses in each.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;
use nix::unistd::Pid;

use super::trace::{Home, Touch};
use crate::elf::{Module, file_name};
use crate::inspect::{self, SharedMapping};
use crate::supervise::stacks::RawStack;

/// Above all real addresses, and below those of files.
const FIRST_ADDRESS: u64 = 1 << 60;
const LARGEST_OBJECT: u64 = 1 << 44;

/// A file or an anonymous block that is mapped.
struct MappedObject {
    start: u64,
    name: String,
    path: Option<PathBuf>,
    processes: FnvHashSet<Pid>,
    /// The libraries that have mapped it for writing.
    mappers: Vec<&'static Module>,
}

#[derive(Default)]
pub struct Sharing {
    mappings: FnvHashMap<Pid, Vec<SharedMapping>>,
    objects: FnvHashMap<((i32, i32), u64), MappedObject>,
}

/// libc's named semaphores are locks, and no data.
fn is_semaphore(mapping: &SharedMapping) -> bool {
    let path = mapping.path.as_ref();
    path.is_some_and(|path| path.to_string_lossy().starts_with("/dev/shm/sem."))
}

impl Sharing {
    /// The thread `tid` has just mapped or unmapped something, from where `stack` shows.
    pub fn refresh(&mut self, process: Pid, tid: Pid, stack: &RawStack) -> Option<()> {
        let mut mappings = inspect::shared_mappings(tid)?;
        mappings.retain(|mapping| !is_semaphore(mapping));
        let mapper = stack.tested_frames().next().map(|(module, _)| module);
        for mapping in &mappings {
            let start = FIRST_ADDRESS + self.objects.len() as u64 * LARGEST_OBJECT;
            let object = self
                .objects
                .entry(mapping.object)
                .or_insert_with(|| MappedObject {
                    start,
                    name: match mapping
                        .path
                        .as_ref()
                        .filter(|path| !path.to_string_lossy().starts_with("/dev/zero"))
                    {
                        Some(path) => format!(
                            "the shared mapping of `{}`",
                            file_name(path).trim_end_matches(" (deleted)")
                        ),
                        None => "the shared memory".into(),
                    },
                    path: mapping.path.clone(),
                    processes: FnvHashSet::default(),
                    mappers: Vec::new(),
                });
            if object.processes.insert(process) && mapping.is_writable {
                object.mappers.extend(mapper);
            }
        }
        self.mappings.insert(process, mappings);
        Some(())
    }

    pub fn on_fork(&mut self, parent: Pid, child: Pid) {
        let mappings = self.mappings.get(&parent).cloned().unwrap_or_default();
        for mapping in &mappings {
            (self.objects.entry(mapping.object))
                .and_modify(|object| _ = object.processes.insert(child));
        }
        self.mappings.insert(child, mappings);
    }

    pub fn forget(&mut self, process: Pid) {
        self.mappings.remove(&process);
    }

    fn mapping_at(&self, process: Pid, address: u64) -> Option<&SharedMapping> {
        let mut mappings = self.mappings.get(&process)?.iter();
        mappings.find(|mapping| mapping.addresses.contains(&address))
    }

    pub fn has(&self, process: Pid, address: u64) -> bool {
        self.mapping_at(process, address).is_some()
    }

    /// `None` if the memory is the process's own.
    pub fn translate(&self, process: Pid, touch: &Touch) -> Option<Touch> {
        let (own, mapping) = (
            &touch.addresses,
            self.mapping_at(process, touch.addresses.start)?,
        );
        let start = self.objects[&mapping.object].start
            + mapping.offset
            + (own.start - mapping.addresses.start);
        Some(Touch {
            addresses: start..start + (own.end.min(mapping.addresses.end) - own.start),
            deed: touch.deed,
            home: Home::Shared,
        })
    }

    /// The libraries that mapped what several processes had and could write; `None` if there was no such memory.
    pub fn sharers(&self) -> Option<Vec<&'static Module>> {
        let shared = self
            .objects
            .values()
            .filter(|object| object.processes.len() > 1);
        let mut mappers = shared
            .flat_map(|object| object.mappers.iter().copied())
            .peekable();
        mappers.peek()?;
        // MPI's only carries messages, as a pipe does.
        Some(
            mappers
                .filter(|module| !module.is_part_of_mpi())
                .unique()
                .collect(),
        )
    }

    /// The files that a process could write through a mapping, each with all processes that mapped it.
    pub fn written_files(&self) -> impl Iterator<Item = (&PathBuf, &FnvHashSet<Pid>)> {
        let is_written =
            |object: &&MappedObject| object.mappers.iter().any(|module| !module.is_part_of_mpi());
        let written = self.objects.values().filter(is_written);
        written.filter_map(|object| Some((object.path.as_ref()?, &object.processes)))
    }

    pub fn names(&self) -> BTreeMap<u64, String> {
        self.objects
            .values()
            .map(|object| (object.start, object.name.clone()))
            .collect()
    }
}
