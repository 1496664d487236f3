//! Makes files data like any other, by giving each one's name, contents and locks addresses.
//!
//! The names in one folder lie side by side, so that listing it reads them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::trace::{Deed, Event, Home, Touch, Trace, What};
use crate::arch::FileTarget;
use crate::file_call::FileCall;
use crate::inspect;
use crate::supervise::calls::FileUse;

/// No real address is this high.
const FIRST_ADDRESS: u64 = 1 << 62;
const MOST_PARTS: u64 = 1 << 24;

/// What of a file is touched, besides its name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum FilePart {
    Contents,
    /// While it is open for writing, it cannot be run.
    Writers,
    /// Of the whole file, or from this byte on.
    Lock(Option<u64>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum AddressGroup {
    NamesIn(String),
    PartsOf(String),
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum GroupMember {
    Name(String),
    Part(FilePart),
}

#[derive(Default)]
pub struct Files {
    /// Each with its first address, and the addresses of its members.
    groups: FnvHashMap<AddressGroup, (u64, FnvHashMap<GroupMember, u64>)>,
    /// What each address stands for.
    pub names: BTreeMap<u64, String>,
    /// The locks that processes have, each with the name of its file.
    locks: Vec<(Pid, String, Touch)>,
    /// The name of what each descriptor stands for that a process has opened itself.
    opened: FnvHashMap<(Pid, i32), String>,
    /// By device and inode, the first of each file's names.
    first_names: FnvHashMap<(u64, u64), String>,
}

fn touch(addresses: Range<u64>, deed: Deed) -> Touch {
    Touch {
        addresses,
        deed,
        home: Home::File,
    }
}

impl Files {
    fn group(&mut self, group: AddressGroup) -> &mut (u64, FnvHashMap<GroupMember, u64>) {
        let start = FIRST_ADDRESS + self.groups.len() as u64 * MOST_PARTS;
        self.groups
            .entry(group)
            .or_insert_with(|| (start, FnvHashMap::default()))
    }

    fn member(
        &mut self,
        name: &str,
        group: AddressGroup,
        member: GroupMember,
        deed: Deed,
    ) -> Touch {
        let (start, members) = self.group(group);
        let next = *start + 1 + members.len() as u64;
        let address = *members.entry(member).or_insert(next);
        self.names.entry(address).or_insert_with(|| name.into());
        touch(address..address + 1, deed)
    }

    fn name(&mut self, name: &str, deed: Deed) -> Touch {
        let folder = Path::new(name).parent().unwrap_or(Path::new(""));
        let group = AddressGroup::NamesIn(folder.display().to_string());
        self.member(name, group, GroupMember::Name(name.into()), deed)
    }

    fn part(&mut self, name: &str, part: FilePart, deed: Deed) -> Touch {
        self.member(
            name,
            AddressGroup::PartsOf(name.into()),
            GroupMember::Part(part),
            deed,
        )
    }

    fn listing(&mut self, folder: &str) -> Touch {
        let start = self.group(AddressGroup::NamesIn(folder.into())).0;
        self.names.entry(start).or_insert_with(|| folder.into());
        touch(start..start + MOST_PARTS, Deed::Read)
    }

    /// The name under which all hard links to the file have their contents.
    fn first_name(&mut self, file: &FileUse) -> String {
        let Some(found) = file.path.metadata().ok().filter(|found| found.is_file()) else {
            return file.name.clone();
        };
        let first = self
            .first_names
            .entry((found.dev(), found.ino()))
            .or_default();
        if found.nlink() == 1 || first.is_empty() {
            first.clone_from(&file.name);
        }
        first.clone()
    }

    /// Such a lock does not keep out the other processes that have the same open file.
    fn is_lock_inherited(&self, process: Pid, file: &FileUse) -> bool {
        let is_own = |number: i32| self.opened.get(&(process, number)) == Some(&file.name);
        file.request.locks_open_file
            && !matches!(file.request.target, FileTarget::Descriptor(number) if is_own(number))
    }

    /// What a call of the thread `tid` touches if it succeeds. The first is what matters most.
    pub fn touches(&mut self, process: Pid, tid: Pid, file: &FileUse) -> Vec<Touch> {
        use Deed::{Read, Synchronise, Write};
        let (name, request, whole) = (&file.name, file.request, &self.first_name(file));
        let is_kept = request.keeps_old_file && file.path.exists();
        let mut touches = match request.call {
            FileCall::Create if is_kept => vec![self.name(name, Read)],
            FileCall::Open => vec![self.name(name, Read)],
            FileCall::Create | FileCall::Rename => {
                vec![
                    self.name(name, Write),
                    self.part(whole, FilePart::Contents, Write),
                ]
            }
            FileCall::Remove => vec![self.name(name, Write)],
            FileCall::Look | FileCall::Read => vec![self.part(whole, FilePart::Contents, Read)],
            FileCall::Run => vec![
                self.part(whole, FilePart::Contents, Read),
                self.part(name, FilePart::Writers, Read),
            ],
            FileCall::Write | FileCall::Change => vec![self.part(whole, FilePart::Contents, Write)],
            FileCall::List => vec![self.listing(name)],
            FileCall::Close => self.closing(process, tid, file),
            FileCall::Lock | FileCall::LockShared | FileCall::TryLock | FileCall::Unlock => {
                let deed = if self.is_lock_inherited(process, file) {
                    Write
                } else {
                    Synchronise
                };
                vec![self.part(whole, FilePart::Lock(request.locked_byte), deed)]
            }
        };
        if let Some(source) = &file.source {
            touches.push(match request.call {
                FileCall::Rename => self.name(source, Write),
                _ => self.part(source, FilePart::Contents, Read),
            });
        }
        if let FileTarget::Path { .. } = request.target {
            // The way to it must be there.
            let stops = std::iter::once(name).chain(&file.links);
            let folders = stops
                .flat_map(|stop| Path::new(stop).ancestors())
                .filter_map(Path::to_str);
            touches.extend(folders.map(|folder| self.name(folder, Read)));
        }
        touches
    }

    /// Closing a file gives its lock back.
    fn closing(&mut self, process: Pid, tid: Pid, file: &FileUse) -> Vec<Touch> {
        let is_own = |lock: &mut (Pid, String, Touch)| (lock.0, &lock.1) == (process, &file.name);
        let lock = self.locks.extract_if(.., is_own).last();
        match (lock, file.request.target) {
            (Some((.., lock)), _) => vec![lock],
            (None, FileTarget::Descriptor(number)) if inspect::is_open_for_writing(tid, number) => {
                vec![self.part(&file.name, FilePart::Writers, Deed::Write)]
            }
            _ => Vec::new(),
        }
    }

    /// The call has returned. One that failed has only looked.
    pub fn note_result(
        &mut self,
        process: Pid,
        file: &FileUse,
        touches: &mut [Touch],
        result: i64,
    ) {
        if result < 0 {
            let writes = touches.iter_mut().filter(|touch| touch.deed == Deed::Write);
            return writes.for_each(|touch| touch.deed = Deed::Read);
        }
        if matches!(file.request.call, FileCall::Open | FileCall::Create) {
            self.opened
                .insert((process, result as i32), file.name.clone());
        }
        let Some(lock) = touches
            .first()
            .filter(|touch| touch.deed == Deed::Synchronise)
        else {
            return;
        };
        self.locks
            .retain(|(owner, _, other)| (*owner, other) != (process, lock));
        if !matches!(file.request.call, FileCall::Unlock | FileCall::Close) {
            self.locks.push((process, file.name.clone(), lock.clone()));
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.names.values().map(String::as_str)
    }
}

/// Who has made a touch: a process, and how many messages it had read from pipes by then. A message
/// may be a task, which another worker of a pool could have got.
type Task = (Pid, usize);

fn touches_by_task(trace: &Trace) -> Vec<(Task, &Touch)> {
    let mut messages: FnvHashMap<Pid, usize> = FnvHashMap::default();
    let mut touches = Vec::new();
    for event in &trace.events {
        let thread = &trace.threads[&event.thread];
        let count = messages.entry(thread.process).or_default();
        match &event.what {
            What::Received { .. } if !thread.actor.is_main() => *count += 1,
            What::Visit(visit) | What::Held(visit) => {
                let task = (thread.process, *count);
                touches.extend(visit.touches.iter().map(|touch| (task, touch)));
            }
            _ => {}
        }
    }
    touches
}

/// Takes out the visits that touch nothing which one task changes and another uses. A thread's
/// next visit after one that does stays, since it is held there for "just after".
pub fn keep_what_processes_share(trace: &mut Trace) {
    let touches = touches_by_task(trace);
    let changes = touches.iter().filter(|(_, touch)| touch.deed != Deed::Read);
    let changes: BTreeSet<(u64, Task)> = changes
        .map(|&(task, touch)| (touch.addresses.start, task))
        .collect();
    let mut contested = BTreeSet::new();
    for (task, Touch { addresses, .. }) in touches {
        let first = |address: u64| (address, (Pid::from_raw(0), 0));
        let inside = changes.range(first(addresses.start)..first(addresses.end));
        contested.extend(
            inside
                .filter(|(_, changer)| *changer != task)
                .map(|(address, _)| *address),
        );
    }
    // Memory is touched at any address and length, and has been sifted as it was recorded.
    let is_wanted = |touch: &Touch| {
        touch.home != Home::File || contested.range(touch.addresses.clone()).next().is_some()
    };

    let (mut stacks, mut follows_wanted) = (std::mem::take(&mut trace.stacks), BTreeSet::new());
    for (position, mut event) in std::mem::take(&mut trace.events).into_iter().enumerate() {
        let Event { thread, what } = &mut event;
        if let What::Visit(visit) = what {
            visit.touches.retain(is_wanted);
            let is_next = follows_wanted.remove(thread);
            if !visit.touches.is_empty() {
                follows_wanted.insert(*thread);
            } else if !is_next {
                continue;
            }
        }
        trace.stacks.extend(
            stacks
                .remove(&position)
                .map(|stack| (trace.events.len(), stack)),
        );
        trace.events.push(event);
    }
}
