//! The places at which threads are seen, and can be held.

use std::sync::{LazyLock, Mutex};

use fnv::FnvHashSet;

use crate::elf::{self, Module, file_name};
use crate::file_call::FileCall;
use crate::scenario::{Address, Hold, Place};
use crate::workers::lock;

/// How the name of a Python file begins that an installed package has.
const IN_A_PACKAGE: &str = "site-packages/";

/// An instruction or a variable of a library.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Location {
    pub module: &'static Module,
    pub offset: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Site {
    Instruction(Location),
    /// A line of Python, or a call on a file.
    Named(&'static Place),
}

impl Location {
    /// The call that a frame at this offset is in.
    pub fn of_call((module, offset): (&'static Module, u64)) -> Option<Self> {
        let sites = module.sites_around(offset);
        let offset = sites.iter().rfind(|site| site.address <= offset)?.address;
        Some(Self { module, offset })
    }

    /// The start of the function around it.
    pub fn function(self) -> Self {
        let function = self.module.function_at(self.offset);
        Self {
            offset: function.map_or(self.offset, |found| found.extent.start),
            ..self
        }
    }

    pub fn variable_name(self) -> String {
        self.module.variable_name(self.offset)
    }

    pub fn lasting_variable_name(self) -> String {
        format!("{} in {}", self.variable_name(), self.module.stem())
    }
}

impl From<Location> for Site {
    fn from(instruction: Location) -> Self {
        Self::Instruction(instruction)
    }
}

impl Site {
    /// Each place is kept once, for the life of regtest.
    pub fn named(place: Place) -> Self {
        static KNOWN: LazyLock<Mutex<FnvHashSet<&Place>>> = LazyLock::new(Mutex::default);
        let mut known = lock(&KNOWN);
        let kept = known.get(&place).copied();
        let kept = kept.unwrap_or_else(|| Box::leak(Box::new(place)));
        known.insert(kept);
        Self::Named(kept)
    }

    /// `None` if no trial has had its library.
    pub fn at(place: &Place) -> Option<Self> {
        let Address::Instruction(offset, build_id) = place.address() else {
            return Some(Self::named(place.clone()));
        };
        let module = elf::module_with_build_id(build_id)?;
        Some(Location { module, offset }.into())
    }

    pub fn of(hold: &Hold) -> Option<Self> {
        Self::at(&hold.place())
    }

    /// Where these holds are, and what they wait for.
    pub fn around(holds: &[Hold]) -> impl Iterator<Item = Self> {
        let places = holds.iter().flat_map(Hold::sides);
        places.filter_map(|place| Self::at(&place))
    }

    pub fn place(self) -> Place {
        match self {
            Self::Instruction(Location { module, offset }) => Place {
                file: module.name(),
                build_id: module.build_id().into(),
                offset,
                ..Place::default()
            },
            Self::Named(place) => place.clone(),
        }
    }

    pub fn address(self) -> Address<'static> {
        match self {
            Self::Instruction(Location { module, offset }) => {
                Address::Instruction(offset, module.build_id())
            }
            Self::Named(place) => place.address(),
        }
    }

    pub fn instruction(self) -> Option<Location> {
        match self {
            Self::Instruction(instruction) => Some(instruction),
            Self::Named(_) => None,
        }
    }

    pub fn module(self) -> Option<&'static Module> {
        Some(self.instruction()?.module)
    }

    /// The path of its library or Python file, or of the file that it is a call on.
    pub fn file(self) -> &'static str {
        match self {
            Self::Instruction(instruction) => &instruction.module.label,
            Self::Named(place) => &place.file,
        }
    }

    pub fn file_call(self) -> Option<FileCall> {
        match self {
            Self::Instruction(_) => None,
            Self::Named(place) => place.call,
        }
    }

    pub fn is_line(self) -> bool {
        matches!(self, Self::Named(place) if place.line.is_some())
    }

    /// Whether it is in code or on a file of the user's, and not a package's or the system's.
    pub fn is_users_own(self) -> bool {
        match self {
            Self::Instruction(instruction) => instruction.module.is_users_own(),
            Self::Named(place) if place.line.is_some() => !place.file.starts_with(IN_A_PACKAGE),
            Self::Named(place) => !place.file.starts_with('/'),
        }
    }

    pub fn is_in_libc(self) -> bool {
        self.module().is_some_and(Module::is_libc)
    }

    pub fn is_held_by(self, hold: &Hold) -> bool {
        self.address() == hold.address()
    }

    /// The start of the function around an instruction. Any other site stands for itself.
    pub fn function(self) -> Self {
        self.instruction()
            .map_or(self, |instruction| instruction.function().into())
    }

    /// Its function, or the file that it is a call on, in words that outlast a rebuild.
    pub fn lasting_name(self) -> String {
        match self {
            Self::Instruction(Location { module, offset }) => module.lasting_name(offset),
            Self::Named(Place {
                line: Some(line), ..
            }) => line.function.clone(),
            Self::Named(place) => place.file.clone(),
        }
    }

    /// `start_runtime+0x1c`, which lasts for as long as that function's code does.
    pub fn lasting_place(self) -> String {
        let distance = |site: Location| site.offset - site.function().offset;
        format!(
            "{}+{:#x}",
            self.lasting_name(),
            self.instruction().map_or(0, distance)
        )
    }

    /// `start_runtime, hip.c:12`
    pub fn origin(self) -> String {
        let place = match self {
            Self::Instruction(Location { module, offset }) => return module.origin(offset),
            Self::Named(place) => place,
        };
        let name = file_name(&place.file);
        match (&place.line, place.call) {
            (Some(line), _) => format!("{}, {name}:{}", line.function, line.number),
            (None, Some(call)) => format!("about to {} `{name}`", call.verb()),
            (None, None) => name,
        }
    }

    /// As a schedule is told: "at `start_runtime+0x12` (hip.c:12)"
    pub fn position(self) -> String {
        match self {
            Self::Instruction(Location { module, offset }) => {
                let source = module.source_line(offset).map(|line| format!(" ({line})"));
                format!(
                    "at `{}`{}",
                    module.place(offset),
                    source.unwrap_or_default()
                )
            }
            Self::Named(Place {
                line: Some(line), ..
            }) => {
                format!("at `{}` ({})", line.text, self.origin())
            }
            Self::Named(_) => format!("when {}", self.origin()),
        }
    }
}
