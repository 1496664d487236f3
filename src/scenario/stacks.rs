//! The stacks that regtest knows, as scenarios.

use regtest_fwd::Role;

use super::{Argument, Group, Library, Range, Returns, Scenario, Step, ThreadFact};

pub const FAT_BINARY_CALL: &str = "__hipRegisterFatBinary";

/// A scenario that races the roles of `libraries`.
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
        groups: roles.into_iter().filter_map(group).collect(),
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

fn group(role: Role) -> Option<Group> {
    let step = |call: &str| Step {
        library: role.name().into(),
        call: call.into(),
        ..Step::default()
    };
    let steps = match (role, role.range_calls()) {
        (Role::Register, _) => return None,
        (_, Some([push, pop])) => vec![
            Step {
                args: vec![Argument::Thread {
                    thread: ThreadFact::Name,
                }],
                range: Some(Range::Push),
                ..step(push)
            },
            Step {
                range: Some(Range::Pop),
                ..step(pop)
            },
        ],
        (_, None) => {
            let flags = if role == Role::Hsa {
                vec![]
            } else {
                vec![Argument::Integer(0)]
            };
            vec![Step {
                args: flags,
                no_device: role.no_device_codes().into(),
                ..step(role.first_call())
            }]
        }
    };
    Some(Group {
        steps,
        ..Group::default()
    })
}

/// Adds the call that code from hipcc makes in its constructors, if the scenario races HIP.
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
