//! How a schedule and a report name a thread. These names are part of the replay file format.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Threads, of which a hold takes whichever gets there first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Crowd {
    Everybody,
    /// The first thread of each process.
    Mains,
    Workers,
}

impl Crowd {
    const ALL: [Self; 3] = [Self::Everybody, Self::Mains, Self::Workers];

    fn name(self) -> &'static str {
        match self {
            Self::Everybody => "any",
            Self::Mains => "any-main",
            Self::Workers => "any-worker",
        }
    }
}

/// Where a path of births begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Ancestor {
    Main,
    TestThread(usize),
    /// The process that a launcher such as `mpirun` has started as this rank.
    Rank(usize),
}

/// A thread, named so that the name means the same in the next trial.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Actor {
    TestThread(usize),
    /// Named by its path of births: `thread-0.2.1` is the first child of thread-0's second.
    Descendant {
        of: Ancestor,
        births: Vec<usize>,
    },
    /// Started by the libraries, and numbered in order of birth. Only older files have these.
    Helper(usize),
    /// Only a schedule names a thread so.
    AnyOf(Crowd),
}

impl Actor {
    /// The test thread that it is, or descends from.
    pub fn test_thread(&self) -> Option<usize> {
        match *self {
            Actor::TestThread(index)
            | Actor::Descendant {
                of: Ancestor::TestThread(index),
                ..
            } => Some(index),
            _ => None,
        }
    }

    pub fn is_in_rank(&self) -> bool {
        matches!(
            self,
            Actor::Descendant {
                of: Ancestor::Rank(_),
                ..
            }
        )
    }

    /// Whether a hold for this actor takes `thread`, which may be the first of its process.
    pub fn includes(&self, thread: &Actor, is_first: bool) -> bool {
        match self {
            Actor::AnyOf(Crowd::Everybody) => true,
            Actor::AnyOf(Crowd::Mains) => is_first,
            Actor::AnyOf(Crowd::Workers) => !is_first,
            named => named == thread,
        }
    }

    /// Whether this thread starts `other`, or one of its ancestors.
    pub fn is_ancestor_of(&self, other: &Actor) -> bool {
        let Actor::Descendant { of, births } = other else {
            return false;
        };
        let (ancestor, own) = match self {
            Actor::TestThread(index) => (Ancestor::TestThread(*index), &[][..]),
            Actor::Descendant { of, births } => (*of, &births[..]),
            Actor::Helper(_) | Actor::AnyOf(_) => return false,
        };
        // A rank's name does not say which of the launcher's threads starts it.
        ancestor == Ancestor::Main && other.is_in_rank()
            || ancestor == *of && own.len() < births.len() && births.starts_with(own)
    }

    pub fn is_main(&self) -> bool {
        matches!(self, Actor::Descendant { of: Ancestor::Main, births } if births.is_empty())
    }

    fn parse(name: &str) -> Option<Self> {
        if let Some(crowd) = Crowd::ALL.into_iter().find(|crowd| crowd.name() == name) {
            return Some(Actor::AnyOf(crowd));
        }
        let mut parts = name.split('.');
        let ancestor = parts.next()?;
        let births: Vec<usize> = parts.map(str::parse).collect::<Result<_, _>>().ok()?;
        let of = match ancestor.split_once(['-', ' ']) {
            None if ancestor == "main" => Ancestor::Main,
            Some(("thread", index)) => Ancestor::TestThread(index.parse().ok()?),
            Some(("rank", index)) => Ancestor::Rank(index.parse().ok()?),
            Some(("helper", index)) if births.is_empty() => {
                return index.parse().ok().map(Actor::Helper);
            }
            _ => return None,
        };
        Some(match of {
            Ancestor::TestThread(index) if births.is_empty() => Actor::TestThread(index),
            _ => Actor::Descendant { of, births },
        })
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Actor::TestThread(index) => write!(f, "thread-{index}"),
            Actor::Helper(index) => write!(f, "helper-{index}"),
            Actor::AnyOf(crowd) => f.write_str(crowd.name()),
            Actor::Descendant { of, births } => {
                match of {
                    Ancestor::Main => write!(f, "main")?,
                    Ancestor::TestThread(index) => write!(f, "thread-{index}")?,
                    Ancestor::Rank(index) => write!(f, "rank {index}")?,
                }
                births.iter().try_for_each(|birth| write!(f, ".{birth}"))
            }
        }
    }
}

impl From<Actor> for String {
    fn from(actor: Actor) -> String {
        actor.to_string()
    }
}

impl TryFrom<String> for Actor {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::parse(&name).ok_or_else(|| {
            format!(
                "`{name}` is no thread; write thread-N, main or rank N, then .K for its Kth child, \
                 or any, any-main or any-worker"
            )
        })
    }
}
