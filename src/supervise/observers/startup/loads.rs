//! Works out at whose request each library was loaded.

use crate::elf::{Mapped, Module};
use crate::environment::preloads;
use crate::space::AddressSpace;
use crate::startup::{Load, Origin, ProcessHistory};

/// The libraries that have just been `added`, in the loader's order. `opener` is whose code is running.
pub fn explain(
    process: &ProcessHistory,
    space: &AddressSpace,
    added: &[Mapped],
    opener: Option<&'static Module>,
) -> Vec<Load> {
    let order = load_order(space);
    let mut added = added.to_vec();
    added.sort_by_key(|mapped| order.iter().position(|&bias| bias == mapped.bias));
    let wanted = wanted(process, space, &added);
    let is_at_start = process.loads().all(|load| load.origin == Origin::Program);
    let preload = match process.variables.get("LD_PRELOAD") {
        Some(list) if is_at_start => list.as_str(),
        _ => "",
    };
    let mut loads = Vec::new();
    for mapped in added {
        let module = mapped.module;
        let origin = if preloads(preload).any(|entry| module.answers_to(entry)) {
            Origin::Preloaded
        } else if let Some((by, _)) = wanted.iter().find(|(_, name)| module.answers_to(name)) {
            Origin::NeededBy(by)
        } else {
            Origin::OpenedBy(opener)
        };
        loads.push(load(mapped, origin));
    }
    loads
}

pub fn load(mapped: Mapped, origin: Origin) -> Load {
    Load {
        module: mapped.module,
        addresses: mapped.addresses(),
        origin,
        has_failed: false,
    }
}

/// The dependencies that were not met before `added` came, each with who needs it.
fn wanted(
    process: &ProcessHistory,
    space: &AddressSpace,
    added: &[Mapped],
) -> Vec<(&'static Module, String)> {
    let earlier: Vec<&'static Module> = (space.modules().iter())
        .filter(|mapped| !added.contains(mapped))
        .map(|mapped| mapped.module)
        .collect();
    // The loader may announce a `dlopen` twice: with the library itself, then with its dependencies.
    let latest = process.loads().last().map(|load| load.module);
    let mut wanted = Vec::new();
    for requester in latest
        .into_iter()
        .chain(added.iter().map(|mapped| mapped.module))
    {
        for name in requester.elf.needed() {
            if !earlier.iter().any(|module| module.answers_to(&name)) {
                wanted.push((requester, name));
            }
        }
    }
    wanted
}

/// The bias of each library in the loader's list, whose order decides who shadows whom.
fn load_order(space: &AddressSpace) -> Vec<u64> {
    const FIRST_LINK: u64 = 8;
    const NEXT_LINK: u64 = 24;
    let first = space
        .loader_state()
        .and_then(|state| space.memory.word(state + FIRST_LINK));
    std::iter::successors(first, |link| space.memory.word(link + NEXT_LINK))
        .take(2 * space.modules().len() + 8)
        .filter_map(|link| space.memory.word(link))
        .collect()
}
