//! Chooses, from a census, which of a program's libraries to survey.

use crate::elf::{Module, Purpose};
use crate::scenario::{Actor, Crowd, Hold};
use crate::supervise::{Entrance, Scope};

/// A library with more code than this has a start-up that is too long to survey for nothing.
const LARGE: u64 = 2 << 20;
const ENVIRONMENT_WRITERS: [&str; 3] = ["setenv", "putenv", "unsetenv"];

/// Adds the libraries that a second thread entered. Of those that only a main thread did, it adds
/// the ones that meet others all the same: in a profiler, in the environment, or in the program.
/// Says whether there was any.
pub fn widen(scope: &mut Scope, entrances: &[Entrance]) -> bool {
    let by_workers = entrances.iter().filter(|entrance| entrance.thread > 0);
    if by_workers.clone().next().is_none() && scope.libraries.is_empty() {
        return false;
    }
    let by_mains = entrances.iter().filter(|entrance| {
        let module = entrance.module;
        module.purpose() == Purpose::GpuStack
            || module.is_program()
            || scope.names(module)
            || ENVIRONMENT_WRITERS
                .iter()
                .any(|name| module.elf.links_to(name))
    });
    let chosen: Vec<&Entrance> = by_workers.chain(by_mains).collect();
    let known = scope.libraries.len();
    for entrance in chosen {
        if scope.start_of(entrance.module).is_none() {
            scope.libraries.push((entrance.module, start(entrance)));
        }
    }
    scope.libraries.len() > known
}

/// What the main thread did before it started the first thread to enter, no hold can reorder.
fn start(entrance: &Entrance) -> usize {
    if entrance.module.code_size() > LARGE {
        entrance.thread.max(1)
    } else {
        1
    }
}

/// Whether a survey sees every visit that a hold would count.
pub fn is_surveyed_from_the_start(scope: &Scope, module: &Module) -> bool {
    scope.start_of(module).is_none_or(|births| births == 1)
}

/// Holds for the main thread as it first enters each library. A thread that comes late then finds
/// the code cold, where a survey would otherwise have stopped watching it.
pub fn doors(entrances: &[Entrance]) -> Vec<Hold> {
    let by_mains = entrances.iter().filter(|entrance| entrance.thread == 0);
    by_mains
        .filter_map(|entrance| entrance.door)
        .map(|door| Hold {
            independent: true,
            ..door.hold(Actor::AnyOf(Crowd::Mains), 1)
        })
        .collect()
}
