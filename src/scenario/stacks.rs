//! The stacks that regtest knows, as scenarios.

use regtest_fwd::Role;
use regtest_fwd::gpu::Cupti;

use super::{Argument, Expect, Group, Library, Range, Returns, Scenario, Step, ThreadFact};

pub const FAT_BINARY_CALL: &str = "__hipRegisterFatBinary";

/// A scenario that calls the roles of `libraries`.
pub fn scenario(name: &str, mut libraries: Vec<Library>) -> Scenario {
    let mut roles: Vec<Role> = libraries
        .iter()
        .filter_map(|library| library.role)
        .collect();
    roles.sort();
    // A file that the user chose must be open before another library pulls in its namesake. Among
    // the rest HIP goes first, to bring the HSA that it was built with.
    libraries.sort_by_key(|library| {
        let rank = match (library.role, library.path.is_some()) {
            (Some(Role::Register), _) => 0,
            (Some(Role::Hsa), true) => 1,
            (_, true) => 2,
            (_, false) => 3,
        };
        (rank, library.role)
    });
    Scenario {
        name: name.into(),
        libraries,
        groups: roles.into_iter().flat_map(groups).collect(),
        ..Scenario::default()
    }
}

pub fn library(role: Role) -> Library {
    Library {
        name: role.name().into(),
        role: Some(role),
        ..Library::default()
    }
}

fn groups(role: Role) -> Vec<Group> {
    let step = |call: &str, args: Vec<Argument>| Step {
        library: role.name().into(),
        call: call.into(),
        args,
        no_device: role.no_device_codes().into(),
        ..Step::default()
    };
    let group = |steps: Vec<Step>| Group {
        steps,
        ..Group::default()
    };
    let first = role.first_call();
    match (role, role.range_calls()) {
        (Role::Register, _) => Vec::new(),
        (_, Some([push, pop])) => {
            let name = Argument::Thread {
                thread: ThreadFact::Name,
            };
            vec![group(vec![
                Step {
                    range: Some(Range::Push),
                    ..step(push, vec![name])
                },
                Step {
                    range: Some(Range::Pop),
                    ..step(pop, Vec::new())
                },
            ])]
        }
        (Role::Cupti, _) => {
            const CONCURRENT_KERNELS: i64 = 10;
            // The callback is never enabled, so any address will do for it.
            let word = Argument::Buffer { buffer: 8 };
            let subscribe = Step {
                expect: Some(Expect::AnyOf(vec![0, Cupti::TAKEN.into()])),
                ..step(first, vec![word.clone(), word, Argument::Integer(0)])
            };
            let enable = step(
                "cuptiActivityEnable",
                vec![Argument::Integer(CONCURRENT_KERNELS)],
            );
            vec![group(vec![subscribe]), group(vec![enable])]
        }
        (Role::Hsa, _) => vec![group(vec![step(first, Vec::new())])],
        _ => vec![group(vec![step(first, vec![Argument::Integer(0)])])],
    }
}

/// Adds the call that code from hipcc makes in its constructors, if the scenario calls HIP.
pub fn add_fat_binary_call(scenario: &mut Scenario) {
    // HIP registers its compiler table and then declines a wrapper without the magic number, so
    // that no device is ever asked to load this.
    const WRAPPER: &str = "this is no fat binary's wrapper";
    let library = Role::Hip.name();
    if scenario.steps().all(|step| step.library != library) {
        return;
    }
    let step = Step {
        library: library.into(),
        call: FAT_BINARY_CALL.into(),
        args: vec![Argument::Text(WRAPPER.into())],
        returns: Returns::Void,
        ..Step::default()
    };
    let group = Group {
        steps: vec![step],
        ..Group::default()
    };
    scenario.groups.insert(0, group);
}
